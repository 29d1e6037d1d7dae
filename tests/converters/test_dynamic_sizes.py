"""Models with a dynamic length must be right at every length, in each target that can hold them."""

import math
from fractions import Fraction

import numpy as np
import pytest

import mconv
from helpers.onnx_models import assert_right_at, write_model
from helpers.runtimes import signed
from mconv.ir import dims
from mconv.ir.ops.arithmetic import simple_ratio

ALL, WITH_INTEGERS = ("ncnn", "ir", "onnx"), ("ir", "onnx")
WEIGHTS = {"zero": [0], "one": [1], "two": [2], "at": np.array(0), "none": [0, 0, 0]}


def floats(*values):
    return np.float32(values)


def test_an_upper_bound_is_tight():
    size = dims.maximum(dims.symbol("L"), 256)
    assert dims.upper_bound(dims.ceil_divide(size, 256) * 256 - size + 512) == 767
    assert dims.upper_bound(300 - size) == 44
    assert dims.upper_bound(size) is None


def test_a_simple_ratio_rounds_as_float32_does():
    sizes = np.arange(1, 2**16)
    ratios = {Fraction(top, bottom) for top in (1, 2, 7, 127) for bottom in (*range(3, 30), 100, 160, 300, 441)}
    found = 0
    for ratio in ratios:
        factor = np.float32(float(ratio))
        products = sizes.astype("float32") * factor
        if simple_ratio(float(factor), may_exceed=True) == ratio:
            found += 1
            assert np.array_equal(np.floor(products), sizes * ratio.numerator // ratio.denominator)
        if simple_ratio(float(factor)) == ratio:
            assert np.array_equal(np.ceil(products), -(-sizes * ratio.numerator // ratio.denominator))
    assert found > 0.8 * len(ratios)
    assert simple_ratio(float(np.float32(math.pi))) is None


COUNTS = {
    "a quotient rounded up": ("q = Div(f, k) r = Ceil(q)", floats(3)),
    "frames": ("q = Div(f, k) s = Add(q, unit) r = Floor(s)", floats(5)),
    "a product with a tenth": ("q = Mul(f, k) r = Ceil(q)", floats(0.1)),
    "ties to even": ("q = Mul(f, k) s = Round(q) r = Max(s, unit)", floats(0.5)),
    "clipped": ("r = Clip(f, , k)", np.float32(7)),
}


@pytest.mark.parametrize(("body", "k"), COUNTS.values(), ids=COUNTS)
def test_sizes_that_pass_through_floats(body, k, tmp_path):
    body = f"n = Shape<start=1>(x) f = Cast<to=1>(n) {body} c = Cast<to=7>(r) y = Slice(x, zero, c, one)"
    cases = [{"x": signed((1, length))} for length in (1, 3, 5, 9, 10, 11, 30)]
    assert_right_at(tmp_path, body, "1,L", cases, ALL, **WEIGHTS, k=k, unit=floats(1))


PADS = {
    "to a whole hop": """m = Max(n, hop) a = Add(m, less) b = Div(a, hop) c = Mul(b, hop) more = Sub(c, n)
        tail = Concat<axis=0>(none, more) pads = Add(tail, margin) y = Pad(x, pads)""",
    "by its own length": "pads = Concat<axis=0>(zero, n, zero, n) y = Pad(x, pads, fill)",
    "with edges": 'more = Sub(n, one) pads = Concat<axis=0>(zero, two, zero, more) y = Pad<mode="edge">(x, pads)',
    "or cut to a length": "more = Sub(hop, n) pads = Concat<axis=0>(none, more) y = Pad(x, pads)",
}


@pytest.mark.parametrize("body", PADS.values(), ids=PADS)
def test_dynamic_pads(body, tmp_path):
    weights = {"hop": [8], "less": [7], "margin": [0, 300, 0, 300], "fill": np.float32(-3)}
    cases = [{"x": signed((1, length))} for length in (1, 8, 9, 21)]
    assert_right_at(tmp_path, f"n = Shape<start=1>(x) {body}", "1,L", cases, ["ncnn"], **WEIGHTS, **weights)


@pytest.mark.parametrize(
    ("first", "second", "targets"), [(300, 1 / 300, ALL), (1, 0.7, ALL), (2, 1 / math.e, WITH_INTEGERS)]
)
def test_resizing_by_a_rounded_factor(first, second, targets, tmp_path):
    body = 'b = Resize<mode="nearest">(x, , up) y = Resize<mode="linear">(b, , down)'
    if first == 300:  # ncnn enlarges by other factors than powers of two in its own way only
        body = body.replace('"nearest"', '"nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"')
    cases = [{"x": signed((1, 2, length))} for length in (3, 10, 11)]
    assert_right_at(tmp_path, body, "1,2,L", cases, targets, up=floats(1, 1, first), down=floats(1, 1, second))


CONVOLUTIONS = {
    "signals": ("Conv<strides=[2], pads=[1,2]>", (2, 7), (3, 2, 3)),
    "images": ("Conv<strides=[2,1], pads=[1,0,2,1], dilations=[2,1]>", (2, 7, 4), (3, 2, 3, 2)),
    "a stride above the kernel": ("Conv<strides=[3,1]>", (2, 7, 4), (3, 2, 1, 2)),
    "volumes": ("Conv<pads=[1,0,0,1,0,0]>", (2, 3, 4, 2), (3, 2, 3, 2, 1)),
    "transposed signals": ("ConvTranspose<strides=[2], pads=[1,0], output_padding=[1]>", (2, 4), (2, 3, 3)),
    "transposed": ("ConvTranspose<strides=[2,1], pads=[1,0,2,1], output_padding=[1,0]>", (2, 3, 4), (2, 3, 5, 2)),
    "transposed with gaps": ("ConvTranspose<strides=[3,1], output_padding=[2,0]>", (2, 3, 4), (2, 3, 2, 2)),
}


@pytest.mark.parametrize(("op", "shape", "kernel"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_convolution_of_each_step_in_time(op, shape, kernel, tmp_path):
    body, cases = f"c = {op}(x, w, bias) y = CumSum(c, at)", [{"x": signed((steps, *shape))} for steps in (1, 4, 5)]
    stated = ",".join(map(str, ("T", *shape)))
    assert_right_at(tmp_path, body, stated, cases, ["ncnn"], **WEIGHTS, w=kernel, bias=(3,))


@pytest.mark.parametrize(
    ("op", "direction", "states"),
    [("LSTM", "forward", ", h, c"), ("LSTM", "bidirectional", ""), ("GRU", "bidirectional", ", h")],
)
def test_sequences_that_end_early(op, direction, states, tmp_path):
    count, rows, outputs = 1 + (direction != "forward"), 4 * len(op), "y last cell" if op == "LSTM" else "y last"
    attributes = f'hidden_size=4, direction="{direction}"' + (", linear_before_reset=1" if op == "GRU" else "")
    body = f"{outputs.replace(' ', ', ')} = {op}<{attributes}>(x, w, r, bias, lengths{states})"
    weights = {"w": (count, rows, 3), "r": (count, rows, 4), "bias": (count, 2 * rows)}
    weights |= dict.fromkeys("hc", (count, 2, 4))
    cases = [{"x": signed((steps, 2, 3)), "lengths": np.int32([steps, 2])} for steps in (2, 6)]
    assert_right_at(tmp_path, body, {"x": "T,2,3"}, cases, ["ncnn", "ir"], outputs=outputs, **weights)
    if not states:
        batches = [{"x": signed((5, size, 3)), "lengths": np.int32([3, 5, 1][:size])} for size in (1, 3)]
        assert_right_at(tmp_path, body, {"x": "5,N,3", "lengths": "N"}, batches, ["ir"], outputs=outputs, **weights)


def test_a_batch_on_the_second_axis_of_a_state(tmp_path):
    body = "h = Gather(state, at) m = MatMul(x, w) s = Add(m, h) u = Unsqueeze(s, two) y = Conv(u, k)"
    cases = [{"x": signed((1, 8)), "state": signed((2, 1, 4), 1)}]
    stated = {"x": "?,8", "state": "2,?,4"}
    (conversion,) = assert_right_at(tmp_path, body, stated, cases, ["ncnn"], **WEIGHTS, w=(8, 4), k=(2, 4, 1))
    assert [port.shape for port in conversion.inputs] == [(8,), (2, 1, 4)]


def test_mirroring_by_any_length_is_refused_for_ncnn(tmp_path):
    body = """n = Shape<start=1>(x) more = Sub(n, one) pads = Concat<axis=0>(none, more)
        y = Pad<mode="reflect">(x, pads)"""
    source = write_model(tmp_path / "source.onnx", {"x": signed((1, 5))}, body, **WEIGHTS)
    with pytest.raises(mconv.ModelError, match="mirrors L-1 elements"):
        mconv.convert(source, to="ncnn", check=False, input_shapes="1,L")
