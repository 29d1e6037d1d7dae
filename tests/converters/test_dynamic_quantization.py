"""A dynamically quantised model keeps its roundings: in ncnn without sums of integers, and in ONNX with its ops."""

import numpy as np
import onnx
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole


def quantized_layer(op, x, y):
    return f"""q{y}, s{y}, z{y} = DynamicQuantizeLinear({x}) i{y} = {op}(q{y}, w{y}, z{y}, zero)
        f{y} = Cast<to=1>(i{y}) k{y} = Mul(s{y}, scale) m{y} = Mul(f{y}, k{y}) {y} = Add(m{y}, bias)"""


LAYERS = pytest.mark.parametrize(
    ("op", "shape", "weights", "channels"),
    [
        ("ConvInteger<pads=[1,0,0,0]>", (1, 8, 3, 5), (8, 8, 2, 1), (8, 1, 1)),
        ("MatMulInteger", (1, 3, 40), (40, 40), (40,)),
    ],
)


def converted(op, shape, weights, channels, target):
    """Three layers, whose result is compared with the source's."""
    x = signed(shape)
    body = " ".join(
        [quantized_layer(op, "x", "a"), "r = Relu(a)", *(quantized_layer(op, *pair) for pair in ("rb", "by"))]
    )
    constants = {f"w{name}": whole(weights, 0, 256, "uint8", seed) for seed, name in enumerate("aby")}
    constants |= {"zero": np.uint8(120), "scale": np.float32(0.004), "bias": channels}
    source = write_model(target.with_name("source.onnx"), {"x": x}, body, **constants)
    conversion = mconv.convert(source, target, check=False)
    for case in x, np.zeros_like(x), -np.abs(x):
        (want,) = run(source, [case], [mconv.Port("x", shape, "float32")])
        assert_close(run_converted(conversion, [case])[0], want)
    return conversion


@LAYERS
def test_onnx_keeps_its_integer_ops(op, shape, weights, channels, tmp_path):
    conversion = converted(op, shape, weights, channels, tmp_path / "m.onnx")
    kinds = [node.op_type for node in onnx.load(conversion.files[0]).graph.node]
    assert (kinds.count("DynamicQuantizeLinear"), kinds.count(op.partition("<")[0]), "Round" in kinds) == (3, 3, False)


@LAYERS
def test_scales_and_biases_join_the_layers(op, shape, weights, channels, tmp_path):
    conversion = converted(op, shape, weights, channels, tmp_path / "m.param")
    text = conversion.files[0].read_text()
    assert text.count("\nReduction ") == 5  # nothing after a ReLU is negative
    assert not any(word in text for word in ("31=23", "\nMemoryData ", " 0=19"))  # fp32, a bias, truncation
    assert conversion.files[1].stat().st_size < 3 * (np.prod(weights) + 1500)
