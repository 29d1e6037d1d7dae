"""fp16 and int8, in the real runtimes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from openvino import opset13 as ops

import mconv
from helpers.commands import json_of, refusal
from helpers.ir_models import const, save
from helpers.ncnn_models import SMALL_NET, with_weights
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import run_converted, signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")
EACH_TARGET = pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"])


def stored_weights(suffix, values):
    """What a dense layer holds after fp16, read off by feeding it ones."""
    weights = np.resize(np.float32(values), (1, 32))
    source = write_model(Path("a.onnx"), {"x": signed((1, 1))}, "y = MatMul(x, w)", w=weights)
    conversion = mconv.convert(source, f"b{suffix}", precision="fp16", check=False)
    return run_converted(conversion, [np.ones((1, 1), "float32")])[0].ravel()[: len(values)].tolist(), conversion.notes


def int8_layers(path):
    return [line.split()[1] for line in Path(path).read_text().splitlines() if " 8=1" in line]


@EACH_TARGET
def test_fp16_rounds_to_the_nearest_even_and_keeps_subnormals(suffix):
    values = [1 + 2**-11, 1 + 3 * 2**-11, -(1 + 2**-11 + 2**-20), 2**-24, -3 * 2**-24, 65504]
    assert stored_weights(suffix, values) == ([1, 1 + 2**-9, -(1 + 2**-10), 2**-24, -3 * 2**-24, 65504], [])


@EACH_TARGET
@pytest.mark.parametrize("values", [[70000.5, -1.0001], [3e-9, -2e-8]], ids=["overflow", "vanish"])
def test_what_does_not_suit_fp16_stays(suffix, values):
    got, notes = stored_weights(suffix, values)
    assert got == np.float32(values).tolist() and "does not suit fp16" in notes[0]


def test_activations_beyond_fp16_get_no_warning_where_they_are_spared():
    body = "a = Mul(x, k) square = Mul(a, a) total = ReduceSum(square, axes) y = Sqrt(total)"
    write_model(Path("a.onnx"), {"x": signed((1, 64, 8, 8))}, body, k=np.float32(200), axes=[1])
    assert json_of("convert a.onnx a.param --precision fp16 --keep-float total")["check"]["warnings"] == []
    assert [line.split()[0] for line in Path("a.param").read_text().splitlines() if "31=23" in line] == [
        "UnaryOp",
        "Reduction",
        "UnaryOp",
    ]


@EACH_TARGET
def test_calibrated_int8(suffix):
    classifier(Path("a.onnx"))
    np.save("samples.npy", signed((16, 3, 20, 24)))
    report = json_of(f"convert a.onnx b{suffix} --precision int8 --calibrate samples.npy --keep-float c3_layer")
    assert report["check"]["samples"] == 2
    assert all(0.999 < output["cosine"] < 1 - 1e-7 for output in report["check"]["outputs"])
    if suffix == ".param":
        assert int8_layers("b.param") == ["c1_layer", "c2_layer", "y_layer"]
    elif suffix == ".onnx":
        assert [node.op_type for node in onnx.load("b.onnx").graph.node].count("QuantizeLinear") == 3
    else:
        assert Path("b.xml").read_text().count('type="FakeQuantize"') == 3


@pytest.mark.parametrize("suffix", [".param", ".onnx"])
def test_int8_weights_take_a_quarter(suffix):
    x = signed((1, 7, 90))
    source = write_model(
        Path("a.onnx"), {"x": x}, "a = MatMul(x, v) b = Relu(a) y = MatMul(b, w)", v=(90, 200), w=(200, 70)
    )
    conversion = mconv.convert(source, f"b{suffix}", precision="int8", calibrate={"x": signed((4, 7, 90))})
    assert conversion.status == "ok" and conversion.files[-1].stat().st_size < 0.28 * source.stat().st_size


def test_groups_share_a_scale_in_ncnn():
    source = with_weights(Path(), [*SMALL_NET[:-1], "ConvolutionDepthWise groups 1 1 c y 0=6 1=3 6=216 7=2"])
    conversion = mconv.convert(source, "b.param", precision="int8", calibrate={"data": signed((4, 3, 21, 30))})
    assert conversion.status == "ok" and int8_layers("b.param") == ["first", "depth", "groups"]


def test_a_layer_that_cannot_bear_int8_stays_float():
    """One channel is huge but has no weight, so a common step for all would wipe out the others."""
    gains = np.float32([3000, *[1] * 15])
    blind = signed((16, 16)) * (gains == 1)[:, None]
    body = "a = MatMul(x, u) r = Relu(a) m = Mul(r, gains) b = MatMul(m, blind) s = Relu(b) y = MatMul(s, w)"
    source = write_model(Path("a.onnx"), {"x": signed((1, 16))}, body, u=(16, 16), gains=gains, blind=blind, w=(16, 9))
    conversion = mconv.convert(source, "b.param", precision="int8", calibrate={"x": signed((64, 16))})
    assert int8_layers("b.param") == ["a", "y"] and 'too much accuracy: "b"' in conversion.notes[0]


@pytest.mark.parametrize("low", [0.0, -1.0], ids=["as a ReLU", "signed"])
def test_a_quantised_source_needs_no_samples(low):
    def rounded(x, low, high):
        return ops.fake_quantize(x, const(low), const(high), const(low), const(high), 256)

    def convolved(x, *shape):
        codes = ops.constant(np.round(signed(shape) * 30).astype("int8"))
        return ops.convolution(x, ops.multiply(ops.convert(codes, "f32"), const(0.004)), [1, 1], [1, 0], [0, 1], [1, 1])

    def net(x):
        return convolved(rounded(convolved(rounded(x, -1.0, 1.0), 8, 3, 3, 2), low, 1.0), 5, 8, 3, 3)

    source = save(Path("a.xml"), net, [(1, 3, 20, 24)])
    for name in ("b.param", "b.onnx"):
        assert mconv.convert(source, name, precision="int8").check.outputs[0].cosine > 0.9995
    assert len(int8_layers("b.param")) == 2 == Path("b.param").read_text().count("\n") - 4
    assert mconv.convert("b.onnx", "c.param", precision="int8").status == "ok" and len(int8_layers("c.param")) == 2


def test_int8_asks_for_what_it_needs():
    classifier(Path("a.onnx"))
    assert "--calibrate" in refusal("onnx2ncnn a.onnx --precision int8", 2)
    assert "--precision int8" in refusal("onnx2ncnn a.onnx --calibrate .", 2)
    assert '"c1_layer"' in refusal("onnx2ncnn a.onnx --precision fp16 --keep-float c1_layr")
