"""A dynamically quantised model keeps its roundings in ncnn, in few layers and without sums of integers."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole


def quantized_layer(op, x, y):
    return f"""q{y}, s{y}, z{y} = DynamicQuantizeLinear({x}) i{y} = {op}(q{y}, w{y}, z{y}, zero)
        f{y} = Cast<to=1>(i{y}) k{y} = Mul(s{y}, scale) m{y} = Mul(f{y}, k{y}) {y} = Add(m{y}, bias)"""


@pytest.mark.parametrize(
    ("op", "shape", "weights", "channels"),
    [
        ("ConvInteger<pads=[1,0,0,0]>", (1, 8, 3, 5), (8, 8, 2, 1), (8, 1, 1)),
        ("MatMulInteger", (1, 3, 40), (40, 40), (40,)),
    ],
)
def test_scales_and_biases_join_the_layers(op, shape, weights, channels, tmp_path):
    x = signed(shape)
    body = " ".join(
        [quantized_layer(op, "x", "a"), "r = Relu(a)", *(quantized_layer(op, *pair) for pair in ("rb", "by"))]
    )
    constants = {f"w{name}": whole(weights, 0, 256, "uint8", seed) for seed, name in enumerate("aby")}
    constants |= {"zero": np.uint8(120), "scale": np.float32(0.004), "bias": channels}
    source = write_model(tmp_path / "m.onnx", {"x": x}, body, **constants)
    conversion = mconv.convert(source, tmp_path / "m.param", check=False)
    for case in x, np.zeros_like(x), -np.abs(x):
        (want,) = run(source, [case], [mconv.Port("x", shape, "float32")])
        assert_close(run_converted(conversion, [case])[0], want)
    text = conversion.files[0].read_text()
    assert text.count("\nReduction ") == 5  # nothing after a ReLU is negative
    assert not any(word in text for word in ("31=23", "\nMemoryData ", " 0=19"))  # fp32, a bias, truncation
    assert conversion.files[1].stat().st_size < 3 * (np.prod(weights) + 1500)
