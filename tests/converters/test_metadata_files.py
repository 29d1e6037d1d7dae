"""Metadata in a file beside the model: whose it is, and what Ultralytics finds in it."""

from pathlib import Path

import onnx
import pytest
import yaml

import mconv
from helpers.commands import names_in, refusal
from helpers.ncnn_models import write_graph
from helpers.onnx_models import write_model
from helpers.runtimes import signed

pytestmark = pytest.mark.usefixtures("in_own_folder")
EXPORT = {
    "task": "pose", "stride": "32", "batch": "1", "imgsz": "[64, 96]", "names": "{0: 'cat', 1: 'Bär: 1'}",
    "kpt_shape": "[17, 3]", "args": "{'dynamic': False, 'nms': False}", "version": "8.4",
}  # fmt: skip


def described(name, metadata):
    model = onnx.load(write_model(Path(name), {"x": signed((1, 3, 64, 96))}, "y = Tanh(x)"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, name)
    return name


def convert(source, target, **options):
    return mconv.convert(source, target, check=False, **options)


def metadata_of(source):
    return {entry.key: entry.value for entry in onnx.load(convert(source, "back.onnx").files[0]).metadata_props}


@pytest.mark.parametrize("target", ["m/model.ncnn.param", "m/model.xml"])
def test_ultralytics_gets_its_file_with_the_size_that_was_fixed(target):
    conversion = convert(described("a.onnx", EXPORT), target, input_shapes="1,3,32,64")
    assert conversion.files[2:] == [Path("m/metadata.yaml")]
    data = yaml.safe_load(conversion.files[2].read_text(encoding="utf-8"))
    assert (data["names"], data["imgsz"], data["stride"], data["version"]) == (
        {0: "cat", 1: "Bär: 1"},
        [32, 64],
        32,
        "8.4",
    )
    assert metadata_of("m") == EXPORT | {"imgsz": "[32, 64]"}


def test_other_metadata_goes_by_the_name_of_the_model_and_leaves_with_it():
    metadata = {"labels": "a\nb: c", "threshold": "0.5"}
    assert convert(described("a.onnx", metadata), "m/net.param").files[2] == Path("m/net.metadata.yaml")
    assert metadata_of("m/net.param") == metadata
    convert(described("a.onnx", {}), "m/net.param")
    assert names_in(Path("m")) == ["net.bin", "net.param"]


def test_models_in_one_folder_keep_their_own():
    for name in ("one", "two", "one"):
        conversion = convert(described("a.onnx", EXPORT | {"task": name}), f"m/{name}.param")
        assert any("a folder of its own" in note for note in conversion.notes) == (name == "two")
    convert(described("a.onnx", {}), "m/three.param")
    assert [metadata_of(f"m/{name}.param").get("task") for name in ("one", "two", "three")] == ["one", "two", None]


def test_files_of_the_user_stay():
    for name in ("metadata.yaml", "net.metadata.yaml"):
        Path(name).write_text("mine: 1")
    assert len(convert(described("a.onnx", EXPORT), "net.param").files) == 2
    assert {Path(name).read_text() for name in ("metadata.yaml", "net.metadata.yaml")} == {"mine: 1"}


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "yolo_ncnn_model").mkdir()
    write_graph(folder / "model.ncnn.param", ["Input in0 0 1 in0", "TanH t 1 1 in0 out0"])
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_of_ultralytics_gives_the_input_size(encoding, export):
    content = "task: detect\r\nimgsz:\r\n- 64\r\n- 96\r\nnames:\r\n  0: Bär\r\nchannels: 1\r\n"
    (export / "metadata.yaml").write_bytes(content.encode(encoding))
    convert(export, export / "lean.param")
    assert mconv.convert(export / "model.ncnn.param", "b.onnx").inputs[0].shape == (1, 1, 64, 96)
    assert metadata_of(export / "model.ncnn.param")["names"] == "{0: 'Bär'}"


BOMB = "a0: &a0 [text, text]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
LATER = '# Written by mconv, version 2, for "model.ncnn.param"\na: 1'


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a: [1", "broken YAML"),
        ("!!python/name:os.system", "broken YAML"),
        ("1", "no table"),
        (LATER, "a later"),
        (BOMB, "more than"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_used_is_named(content, words, export):
    (export / "metadata.yaml").write_text(content)
    assert any(words in note for note in convert(export, "b.onnx", input_shapes="1,3,4,5").notes)
    assert words in refusal(f"convert {export} b.onnx")
