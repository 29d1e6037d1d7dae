"""Files that ask for too much, reach outside their folder, or carry code in their names."""

import json
import os
import pickle
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnx
import pytest
from lxml import etree
from onnx import TensorProto, helper

import mconv
from helpers.commands import mconv_command, names_in, refusal
from helpers.ir_models import save, small_net
from helpers.ncnn_models import one_layer, write_graph
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import signed
from mconv.support import limits

pytestmark = pytest.mark.usefixtures("as_users_run_it")
TOO_MANY = limits.MAX_LAYERS + 1
X = {"x": signed((2, 3))}
# The limit on processor time only turns a hang into a failure.
CAPPED = (
    "import resource as r; r.setrlimit(r.RLIMIT_AS, (2**31,) * 2); r.setrlimit(r.RLIMIT_CPU, (60, 60)); "
    "from mconv.cli import main; main()"
)


def file_of(data):
    return lambda path: path.write_bytes(data)


def layer(text, sizes="0=5 1=6 2=4"):
    def write(path):
        write_graph(path, [f"Input in0 0 1 in0 {sizes}", one_layer(text, 1)[1]])
        path.with_suffix(".bin").write_bytes(bytes(64 * ("volution" in text)))

    return write


def sparse(path):
    with path.open("wb") as file:
        file.write(b"7767517\n1 1\n")
        file.truncate(limits.MAX_TEXT_BYTES + 1)


def edited_ir(old, new):
    def write(path):
        clean = save(path.with_suffix(".xml"), small_net, [(1, 3, 9, 12)]).read_text()
        assert old in clean
        path.write_text(clean.replace(old, new))

    return write


def edited_onnx(edit):
    def write(path):
        model = onnx.load(write_model(path, X, "y = Add(x, w)", w=(3,)))
        edit(model.graph)
        path.write_bytes(model.SerializeToString())

    return write


def functions(count, calls, last="y = Relu(x)"):
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    bodies = [" ".join(f"{name} = local.f{at + 1}(x)" for name in "yabc"[:calls]) for at in range(count)]
    text = "".join(f"{header} f{at} (x) => (y) {{ {body} }}" for at, body in enumerate([*bodies, last]))
    return lambda path: write_model(path, X, "y = local.f0(x)", functions=text)


def nested_loops(path):
    body = "v0 = Relu(c1)"
    for level in range(1, 5):
        signature = f"g (int64 i{level}, bool go{level}, c{level}) => (go{level}, v{level - 1})"
        body = f"v{level} = Loop<body = {signature} {{ {body} }}>(n, , {f'c{level + 1}' if level < 4 else 'x'})"
    write_model(path, X, f"{body} y = Identity(v4)", n=np.int64(100))


NESTED_XML = '<layer id="0" type="Loop"><body><layers>' * 40 + "</layers></body></layer>" * 40
TOO_MUCH = {
    "bytes": (sparse, "bytes, and mconv takes up to"),
    "declared layers": (file_of(b"7767517\n2000000000 2\nInput a 0 1 a\n"), "counts 2,000,000,000 layers"),
    "binary layers": (file_of(struct.pack("<3i", 7767517, 2**31 - 1, 1)), "layers, and mconv takes up to"),
    "binary array": (file_of(struct.pack("<9i", 7767517, 1, 1, 16, 0, 1, 0, -23300, 2**31 - 1)), "ends inside"),
    "ncnn weights": (layer("InnerProduct 0=1000000 2=2000000000"), "bytes run out"),
    "kernel": (layer("Unfold 1=30000000"), "separate pieces"),
    "window": (layer("LRN 1=30000000"), "separate pieces"),
    "cells": (layer("Pooling 7=1 8=30000001 18=2"), "separate pieces"),
    "spectrum": (layer("Spectrogram 0=30000000", "0=64"), "computed table"),
    "stride": (layer("Deconvolution 0=3 1=1 3=0 6=15", "0=5 1=6 2=5"), "must be positive"),
    "formula": (layer(f'Reshape 6="{"neg(" * 40}1{")" * 40}"'), "nested more than"),
    "number in a formula": (layer('Reshape 6="1e999999999"'), "cannot be worked out"),
    "IR layers": (edited_ir("<layers>", "<layers>" + "<layer/>" * TOO_MANY), "layers, and mconv takes up to"),
    "IR nesting": (edited_ir("<layers>", f"<layers>{NESTED_XML}"), "levels of sub-graphs"),
    "IR rank": (edited_ir('shape="1,3,9,12"', f'shape="{"1," * 40}1"'), "41 axes"),
    "IR constant": (edited_ir('shape="8, 3, 3, 3"', 'shape="8000000, 3000, 3, 3"'), "its shape needs"),
    "open comments": (edited_ir("</layers>", "<!--" * 500_000), "is cut off"),
    "blank lines": (file_of(b"1 1" + b"\n" * 900_000 + b"x"), "is not an OpenVINO IR"),
    "ONNX layers": (edited_onnx(lambda graph: graph.node.extend([onnx.NodeProto()] * TOO_MANY)), "layers or more"),
    "ONNX rank": (edited_onnx(lambda graph: graph.initializer[0].dims.extend([1] * 20)), "21 axes"),
    "ONNX constant": (edited_onnx(lambda graph: graph.initializer[0].dims.extend([10**6] * 2)), "too few bytes"),
    "endless number": (file_of(b"\x08\x08\x28" + b"\xff" * 2_000_000), "damaged"),
    "functions that multiply": (functions(25, 4), "layers, and mconv takes up to"),
    "functions without end": (functions(1, 1, "y = local.f0(x)"), "levels of sub-graphs and functions"),
    "loops that multiply": (nested_loops, "written out"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("kind", TOO_MUCH)
def test_too_much_is_refused_in_two_gibibytes(kind, tmp_path):
    write, words = TOO_MUCH[kind]
    write(tmp_path / "model")
    command = [sys.executable, "-c", CAPPED, "convert", "model", "out/m.param", "--no-check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr, "hint: " in done.stderr) == (3, True, True), done.stderr


@pytest.mark.parametrize("target", ["out.onnx", "out.param", "out.xml"])
def test_a_huge_constant_is_left_to_the_runtime(target, tmp_path):
    rows = 2000 if target == "out.param" else 10**6  # ncnn counts elements in an int32
    source = write_model(tmp_path / "m.onnx", X, "y = ConstantOfShape(s)", s=np.int64([rows, 10**6]))
    assert sum(path.stat().st_size for path in mconv.convert(source, target, check=False).files) < 5 * 10**6  # one row


@pytest.fixture
def server():
    """The address of a server of our own, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{own.server_port}", asked
        own.shutdown()


def test_no_entity_or_dtd_is_followed(server, tmp_path):
    address, asked = server
    (tmp_path / "secret").write_text("private words")
    source = save(tmp_path / "m.xml", small_net, [(1, 3, 9, 12)])
    clean = source.read_text()
    for value in (f'SYSTEM "{address}/entity"', f'SYSTEM "{(tmp_path / "secret").as_uri()}"', '"text"'):
        source.write_text(clean.replace("<net", f"<!DOCTYPE net [<!ENTITY e {value}>]><net").replace("relu", "&e;"))
        for line in ("ir2onnx m.xml", "inspect m.xml", "check m.xml m.xml"):
            assert "declares XML entities" in refusal(line)
    source.write_text(clean.replace("<net", f'<!DOCTYPE net SYSTEM "{address}/net.dtd"><net'))
    assert (mconv.convert(source, to="onnx").status, asked) == ("ok", [])


def with_external_data(path, location):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = onnx.load(write_model(path, X, "y = Add(x, w)", w=(3,)))
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../secret", "{folder}/secret", "..\\secret", "link", "up/secret"])
@pytest.mark.posix
def test_external_data_stays_inside_the_folder(location, tmp_path):
    signed(3).tofile("secret")
    with_external_data(tmp_path / "in/m.onnx", location.format(folder=tmp_path))
    (tmp_path / "in/link").symlink_to(tmp_path / "secret")
    (tmp_path / "in/up").symlink_to(tmp_path)
    for line in ("convert in/m.onnx out.xml", "inspect in/m.onnx", "check in/m.onnx in/m.onnx"):
        assert "outside its folder" in refusal(line)


@pytest.mark.posix
def test_a_download_cache_may_link_model_and_data_to_one_folder(tmp_path):
    blob = with_external_data(tmp_path / "blobs/1", "m.data")
    signed(3).tofile("blobs/2")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to(blob)
    (tmp_path / "snapshot/m.data").symlink_to(tmp_path / "blobs/2")
    assert mconv.convert("snapshot/m.onnx", "out.param").status == "ok"


@pytest.mark.posix
def test_a_link_in_the_place_of_an_output_is_replaced_and_not_followed(tmp_path):
    (tmp_path / "precious").write_text("mine")
    for name in ("out.param", "out.bin"):
        (tmp_path / name).symlink_to("precious")
    with pytest.raises(mconv.UsageError, match=r"would overwrite out\.bin"):
        mconv.convert(classifier(tmp_path / "m.onnx"), "out.param", check=False)
    (tmp_path / "out.bin").unlink()
    mconv.convert("m.onnx", "out.param", check=False)
    assert ((tmp_path / "precious").read_text(), (tmp_path / "out.param").is_symlink()) == ("mine", False)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_nothing_is_unpickled(tmp_path):
    classifier(tmp_path / "m.onnx")
    trap = np.array([Trap()], object)
    np.save("x.npy", trap)
    np.savez("x.npz", x=trap, manifest=trap)
    (tmp_path / "m.pt").write_bytes(pickle.dumps(Trap()))
    for line in ("onnx2ir m.onnx --input x.npy", "onnx2ir m.onnx --input x.npz", "check x.npz m.onnx", "inspect m.pt"):
        refusal(line)
    assert "sprung" not in names_in(tmp_path)


NAME = "a\"' b\n<b>&amp;\\\x1b[31m[red]{0}%s$(x),*/ 0=1\u202e"


@pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"])
def test_names_stay_text(suffix, tmp_path):
    ports = [[helper.make_tensor_value_info(f"{NAME}{side}", TensorProto.FLOAT, [1, 3])] for side in "xy"]
    node = helper.make_node("Tanh", [f"{NAME}x"], [f"{NAME}y"], NAME)
    graph = helper.make_graph([node], NAME, *ports)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "m.onnx")
    lines = f"convert m.onnx out{suffix} --report r.html --junit j.xml", f"inspect out{suffix} --layers"
    for result in map(mconv_command, lines):
        assert result.exit_code == 0, result.output
        assert not {"\x1b", "\u202e"} & set(result.output)
    assert "<b>&amp;" not in (tmp_path / "r.html").read_text()
    assert etree.parse("j.xml").xpath("count(//testcase)") == 1 + (suffix == ".param")  # for the simulated phone
    for language in ("cpp", "python"):
        code = json.loads(mconv_command(f"inspect out{suffix} --snippet {language} --json").stdout)["snippet"]
        assert all(line.isprintable() for line in code.splitlines())
    subprocess.run([sys.executable, "-c", code], check=True)
