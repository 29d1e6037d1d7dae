"""A runtime is asked in its other configurations before a target is called wrong."""

import platform
from pathlib import Path

import numpy as np
import pytest
from openvino import opset13 as ops

import mconv
from helpers.ir_models import save
from helpers.ncnn_models import write_graph
from helpers.onnx_models import write_model
from helpers.runtimes import signed
from mconv.checker.runtimes.process import call
from mconv.checker.specs import EXACT_SUMS, ModelFile

pytestmark = pytest.mark.usefixtures("as_users_run_it")


def quantised_in_float16(x, gain=1.0):
    """Without its int8 transformations, OpenVINO gets the scale and shift before the last FakeQuantize wrong."""

    def constant(values):
        return ops.constant(np.asarray(values, "float16"))

    def rounded(value, low, high):
        return ops.fake_quantize(value, *map(constant, (low, high, low, high)), 256)

    y = ops.convolution(ops.convert(x, "f16"), constant(signed((16, 3, 3, 3)) / 15), [1, 1], [1, 1], [1, 1], [1, 1])
    y = ops.max_pool(rounded(y, 0, 0.5), [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]).output(0)
    y = ops.multiply(y, constant(gain * signed((1, 16, 1, 1), 1, 1, 8)))
    return ops.convert(rounded(ops.add(y, constant(signed((1, 16, 1, 1), 2))), -4.2, 4.1), "f32")


def rotary_attention(q, k, v, mask, gain=1.0):
    """With as many heads as tokens, OpenVINO's snippets mix the two axes up."""

    def rotated(x):
        low, high = ops.split(x, 3, 2).outputs()
        turned = ops.concat([ops.multiply(high, np.float32(-1)), low], -1)
        return ops.add(ops.multiply(x, signed((2, 1, 16, 12), 3)), ops.multiply(turned, signed((2, 1, 16, 12), 4)))

    q, k, v = (ops.transpose(x, [0, 2, 1, 3]) for x in (q, k, ops.multiply(v, np.float32(gain))))
    return ops.transpose(ops.scaled_dot_product_attention(rotated(q), rotated(k), v, mask), [0, 2, 1, 3])


@pytest.mark.parametrize(
    ("build", "shapes", "words"),
    [
        (quantised_in_float16, [(1, 3, 16, 20)], "default optimisations"),
        (rotary_attention, [*[(2, 16, 16, 12)] * 3, (2, 1, 16, 16)], "SNIPPETS_MODE=DISABLE"),
    ],
)
def test_a_source_that_openvino_miscomputes(build, shapes, words):
    check = mconv.convert(save(Path("a.xml"), build, shapes), "a.onnx").check
    assert check.verdict == "equivalent" and "disagrees with itself" in check.warnings[0] and words in check.warnings[0]
    mconv.convert(save(Path("b.xml"), lambda *xs: build(*xs, gain=0.6), shapes), "b.onnx", check=False)
    assert mconv.check("a.xml", "b.onnx").verdict == "different"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only the x86 kernel estimates")
def test_an_int8_depthwise_layer_that_estimates_its_scales():
    """Its input saturates, and its results lie just beside a tie."""

    def written(name, level):
        int8, ones = (0x000D4B38).to_bytes(4, "little") + bytes([1] * 16), np.ones(1, "float32")
        weight_scales = np.float32(127 / (level + np.resize([0.002, -0.002], 16)))
        first = int8 + weight_scales.tobytes() + 2 * ones.tobytes()
        Path(f"{name}.bin").write_bytes(first + int8 + np.ones(17, "float32").tobytes())
        lines = [
            "Input x 0 1 x 0=7 1=5 2=16",
            "Split fork 1 2 x x0 x1",
            "Clip high 1 1 x0 h 0=200.0 1=201.0",
            "ConvolutionDepthWise rounded 1 1 h r 0=16 1=1 6=16 7=16 8=101",
            "ConvolutionDepthWise floats 1 1 r f 0=16 1=1 6=16 7=16 8=1",
            "BinaryOp rest 1 1 f d 0=1 1=1 2=100.0",
            "BinaryOp sum 2 1 d x1 y",
        ]
        return write_graph(Path(f"{name}.param"), lines)

    check = mconv.convert(written("a", 100.5), "a.onnx").check
    assert check.verdict == "equivalent" and "use_packing_layout" in check.warnings[0]
    mconv.convert(written("b", 101.5), "b.onnx", check=False)
    assert mconv.check("a.param", "b.onnx").verdict == "different"


def test_a_source_that_loses_digits_in_a_large_sum():
    """Around 0, the input of the normalisation is nearly flat. A fault must still show in the other ranges."""

    def write(name, offset, gain, is_centred=False):
        flat = "t = Add(x, offset) s = Sub(t, offset)" if is_centred else "s = Add(x, offset)"
        body = f"{flat} y = InstanceNormalization(s, scale, bias)"
        weights = {"offset": np.float32(offset), "scale": np.float32([gain]), "bias": np.float32([0.5])}
        return write_model(Path(name), {"x": signed((1, 1, 400, 400))}, body, **weights)

    assert mconv.convert(write("a.onnx", 200, 1), "a.xml").check.verdict == "equivalent"
    for offset in (200, 50_000):  # how soon digits are lost depends on the processor
        # On some processors OpenVINO loses them too, so the target takes the offset off first.
        mconv.convert(write("centred.onnx", offset, 1, is_centred=True), "a.xml", check=False)
        assert mconv.check(write("a.onnx", offset, 1), "a.xml").verdict == "equivalent"
        assert mconv.check(write("b.onnx", offset, 1.01), "a.xml").verdict == "different"
    x, path = signed((1, 1, 400, 400)), Path("a.onnx")
    exact = ModelFile("onnx", path, path, [mconv.Port("x", x.shape, "float32")], ["y"], configuration=EXACT_SUMS)
    sums = (x + np.float32(offset)).astype("float64")
    want = (sums - sums.mean()) / np.sqrt(sums.var() + 1e-5) + 0.5
    np.testing.assert_allclose(call(exact, 60, "run", [[[x]]])[0][0], want, atol=1e-4)


def test_the_noise_of_a_quantised_model_of_token_ids_is_measured(tmp_path):
    """Each sum lies at a tie, so the last digit decides a whole step."""
    body = "e = Gather(table, ids) s = Add(e, bias) q = QuantizeLinear(s, one, zero) y = DequantizeLinear(q, one, zero)"
    table = np.round(signed((50, 64)) * 20)
    table[:, 0] = np.sign(table[:, 0])

    def write(name, first_bias):
        weights = {"table": table, "bias": np.float32([first_bias] + [0.25] * 63), "one": np.float32(1)}
        return write_model(tmp_path / name, {"ids": np.zeros((1, 9), "int64")}, body, zero=np.int8(0), **weights)

    source = write("a.onnx", 0.499999)
    assert mconv.check(source, write("b.onnx", 0.500001)).verdict == "equivalent"
    assert mconv.check(source, write("c.onnx", 12)).verdict == "different"
