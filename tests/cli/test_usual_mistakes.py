"""Each gets a message that names it."""

import gzip
import io
import pickle
import struct
import zipfile

import pytest

import mconv
from helpers.commands import json_of, refusal
from helpers.ir_models import save, small_net
from helpers.ncnn_models import SMALL_NET, with_weights
from mconv.support.selection import parse_shapes

pytestmark = pytest.mark.usefixtures("as_users_run_it")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"
PAGE = b"\n\n<!DOCTYPE html><html><body>" + b"<p>model</p>" * 1000


def archive(name, content=b""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


OTHER_FILES = {
    "is empty": b"",
    "git lfs pull": POINTER,
    "a web page": PAGE,
    "download the raw file": b'<html><script>{"rawLines":"7767517 1 1 Input a 0 1 a"}</script>',
    "a PyTorch checkpoint": archive("model/data.pkl"),
    "torch.export.save": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "no whole TFLite file": b"\x1c\0\0\0TFL3\x14\0 \0",
    "a safetensors file": struct.pack("<Q", 20) + b'{"__metadata__":{}} ',
    "an archive": archive("m.param", b"\n7767517\n1 1\nInput a 0 1 a\n"),
    "unpack it": gzip.compress(b"model", mtime=0),
    "name the .ncnn.param": b"7767517\n2 1\npnnx.Input pnnx_input_0 0 1 0 #0=(1,3)f32\npnnx.Output out 1 0 0\n",
    "is not an OpenVINO IR, ncnn, ONNX, TFLite, PyTorch or Paddle model": bytes(range(256)),
    "cut off or damaged": b"\x08\x08\x12\x04test\x3a\xff\x7f\x0a",
    'line 5: layer 3 of 3 cannot be read at "ReLU"': b"7767517\n3 3\nInput a 0 1 a\nReLU b 1 1 a b\nReLU c 1",
    'line 4, layer "ReLU b": "5.1.2"': b"7767517\n2 2\nInput a 0 1 a\nReLU b 1 1 a b 0=0,5.1.2\n",
    "is IR v7": b'<net name="old" version="7"><layers><layer id="0" type="Input"/></layers></net>',
}


@pytest.mark.parametrize("words", OTHER_FILES)
def test_something_else_in_the_place_of_the_graph(words, tmp_path):
    (tmp_path / "file").write_bytes(OTHER_FILES[words])
    assert words in refusal("convert file out.onnx")


@pytest.mark.parametrize("words", ["git lfs pull", "a web page", "a PyTorch checkpoint", "a safetensors file"])
def test_inspect_does_not_take_it_for_a_pipeline(words, tmp_path):
    (tmp_path / "file").write_bytes(OTHER_FILES[words])
    assert words in refusal("inspect file")


@pytest.fixture(params=["ncnn", "ir"])
def graph(request, tmp_path):
    if request.param == "ncnn":
        return with_weights(tmp_path, SMALL_NET)
    return save(tmp_path / "model.xml", small_net, [(1, 3, 9, 12)])


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda data: POINTER, "Git LFS"), (lambda data: PAGE, "a web page"), (lambda data: data[:-40], "run out in")],
)
def test_something_else_in_the_place_of_the_weights(change, words, graph):
    weights = graph.with_suffix(".bin")
    weights.write_bytes(change(weights.read_bytes()))
    assert words in refusal(f"convert {graph.name} out.onnx")


def test_missing_weights(graph):
    graph.with_suffix(".bin").unlink()
    assert "--weights" in refusal(f"convert {graph.name} out.onnx")


def test_weights_in_the_place_of_the_graph(graph):
    assert f"hint: name {graph.name}" in refusal("convert model.bin out.onnx")


def test_ir_weights_that_are_too_long_get_a_warning(tmp_path):
    weights = save(tmp_path / "model.xml", small_net, [(1, 3, 9, 12)]).with_suffix(".bin")
    weights.write_bytes(weights.read_bytes() + bytes(400))
    assert "may belong to another model" in json_of("ir2onnx model.xml --no-check")["notes"][0]


def test_a_mistyped_name_gets_the_nearest(graph):
    wrong, right = ("OUT", "out") if graph.suffix == ".param" else ("rleu", "relu")
    assert f'did you mean "{right}"' in refusal(f"convert {graph.name} out.onnx --output-tensor {wrong}")


def test_upper_case_suffixes_in_a_chinese_folder(graph, tmp_path):
    (folder := tmp_path / "我的 模型").mkdir()
    for path in (graph.with_suffix(".bin"), graph):
        source = path.rename(folder / path.name.upper())
    for name in ("A.ONNX", "B.PARAM", "C.XML"):
        conversion = mconv.convert(source, folder / name)
        source = conversion.files[0]
        assert (conversion.status, source) == ("ok", folder / name)


@pytest.mark.parametrize(
    "text", ["1,3,H,224", "1x3xHx224", "1X3XHX224", "[1, 3, H, 224]", "(1,3,H,224,)", "1 3 H 224", "1 x 3 x H x 224"]
)
def test_shapes_as_people_type_them(text):
    assert parse_shapes([text, f"in={text}"]) == dict.fromkeys(("", "in"), (1, 3, "H", 224))


def test_a_name_with_an_x_is_one_size():
    assert parse_shapes(["a=max_length", "b=1,max_length"]) == {"a": ("max_length",), "b": (1, "max_length")}
