"""ncnn's binary param as a target, and the headers that embed it."""

import re
import subprocess
from pathlib import Path

import ncnn
import numpy as np
import pytest

import mconv
from helpers.commands import names_in, refusal
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, signed

pytestmark = pytest.mark.usefixtures("in_own_folder")
X = signed((1, 3, 9, 12))


@pytest.fixture
def source():
    """Its layers have integers, floats, arrays of both, and a string."""
    body = """c = Conv(x, w) maps = LeakyRelu<alpha=0.3>(c) s = Slice(maps, starts, ends, axes)
        t = Transpose<perm=[0,3,1,2]>(s) sizes = Shape<start=2>(x)
        like = Concat<axis=0>(lead, sizes) y = Reshape(x, like)"""
    numbers = {"starts": [1, 1], "ends": [3, -1], "axes": [1, 3], "lead": [3, 1]}
    weights = {name: np.int64(each) for name, each in numbers.items()}
    return write_model(Path("a.onnx"), {"x": X}, body, outputs="t y maps", w=(4, 3, 3, 3), **weights)


def extracted(conversion, x):
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    assert not net.load_param_bin(str(conversion.files[0])) and not net.load_model(str(conversion.files[1]))
    extractor = net.create_extractor()
    extractor.input(conversion.inputs[0].index, ncnn.Mat(x[0]).clone())
    return [np.array(extractor.extract(port.index)[1]) for port in conversion.outputs]


def test_it_computes_what_the_source_does_and_its_ports_come_first(source):
    conversion = mconv.convert(source, "net.param.bin", input_shapes="1,3,H,W")
    assert conversion.status == "ok" and conversion.files == [Path("net.param.bin"), Path("net.bin")]
    assert [(port.name, port.index) for port in conversion.outputs] == [("t", 1), ("y", 2), ("maps", 3)]
    for got, want in zip(
        extracted(conversion, X), run(source, [X], [mconv.Port("x", X.shape, "float32")]), strict=True
    ):
        assert_close(got, want)
    assert mconv.convert(source, "net.param.bin").status == "ok"
    assert mconv.check(source, "net.param.bin").verdict == "equivalent"


def test_it_is_repaired_for_phones_as_the_text_is():
    body = "big = Mul(x, gain) squared = Mul(big, big) root = Sqrt(squared) y = Div(root, gain)"
    source = write_model(Path("a.onnx"), {"x": X}, body, gain=np.float32(3000))
    text, binary = (mconv.convert(source, name).check.simulation for name in ("t.param", "b.param.bin"))
    assert binary.verdict == "equivalent" and binary.share_without_fp16 == text.share_without_fp16 > 0
    assert mconv.check(source, "b.param.bin").simulation.verdict == "equivalent"


def test_the_weights_of_a_text_param_stay(source):
    mconv.convert(source, "net.param", check=False)
    assert "such as net.ncnn.param.bin" in refusal("convert a.onnx net.param.bin", 2)


@pytest.mark.posix
def test_the_headers_compile_and_hold_the_files(source):
    conversion = mconv.convert(source, "2nd net.param.bin", c_headers=True, rename="y=a/b", check=False)
    assert [path.name for path in conversion.files[2:]] == ["2nd net.id.h", "2nd net.mem.h"]
    Path("main.cpp").write_text(
        '#include <cstdio>\n#include "2nd net.id.h"\n#include "2nd net.mem.h"\n#include "2nd net.id.h"\n'
        "int main() { fwrite(_2nd_net_param_bin, 1, sizeof _2nd_net_param_bin, stdout);\n"
        "fwrite(_2nd_net_bin, 1, sizeof _2nd_net_bin, stdout); return _2nd_net_param_id::BLOB_a_b; }"
    )
    subprocess.run(["c++", "-Wall", "-Werror", "main.cpp"], check=True)
    done = subprocess.run(["./a.out"], capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"".join(path.read_bytes() for path in conversion.files[:2]))
    assert re.search(r"const int LAYER_x = 0;", conversion.files[2].read_text())


def test_headers_replace_only_their_own_and_do_not_outlive_their_model(source, tmp_path):
    mconv.convert(source, "out/net.param.bin", c_headers=True, check=False)
    mconv.convert(source, "out/net.param.bin", check=False)
    assert names_in(tmp_path / "out") == ["net.bin", "net.param.bin"]
    Path("out/net.id.h").write_text("// mine")
    assert "would overwrite out/net.id.h" in refusal("convert a.onnx out/net.param.bin --c-headers", 2)
    assert "NAME.param.bin" in refusal("convert a.onnx b.param --c-headers", 2)
