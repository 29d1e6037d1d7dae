"""Zeros, infinities and empty tensors inside a model whose inputs and outputs are ordinary."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import assert_right_at, write_model
from helpers.runtimes import signed, whole

EVERYWHERE = ["onnx", "ir", "ncnn"]
# Its last elements are negative, as kernels treat those apart from their vectors.
X = np.concatenate([signed((1, 2, 7)), -np.abs(signed((1, 3, 7), 1))], 1)
NUMBERS = {"zero": np.float32(0), "lowest": np.float32(-np.inf), "nine": np.float32(9)}
BODIES = {
    "a root is compared": "s = Sqrt(x) c = Greater(s, zero) y = Cast<to=1>(c)",
    "a root is at least 0": "s = Sqrt(x) c = GreaterOrEqual(s, zero) y = Cast<to=1>(c)",
    "a remainder by 0": "m = Mod<fmod=1>(x, zero) c = Equal(m, nine) y = Cast<to=1>(c)",
    "masked rows are cleared": "c = Greater(x, zero) s = Where(c, x, lowest) p = Softmax(s) y = Where(c, p, zero)",
    "the best of a masked row": "c = Greater(x, zero) s = Where(c, x, lowest) y = ArgMax<axis=-1>(s)",
    "the size of -0": "r = Relu(x) n = Neg(r) a = Abs(n) s = Sqrt(a) q = Reciprocal(s) y = Min(q, nine)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_result_is_that_of_onnxruntime(body, tmp_path):
    assert_right_at(tmp_path, body, None, [{"x": X}], EVERYWHERE, **NUMBERS)


def test_an_edge_is_repeated_and_cropped_where_there_is_none(tmp_path):
    body = 's = Slice(x, two, end, one) y = Pad<mode="edge">(s, pads)'
    numbers = {"one": [1], "two": [2], "end": [99], "pads": [0, 1, 0, -1]}
    cases = [{"x": signed((3, width))} for width in (6, 2)]
    weights = {name: np.int64(each) for name, each in numbers.items()}
    assert_right_at(tmp_path, body, "3,W", cases, ["onnx", "ir"], **weights)


def test_a_quantised_vector_stays_a_vector(tmp_path):
    body = """q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) m = MatMul(d, w)
        a = Abs(m) y = GatherElements(a, at)"""
    weights = {"step": np.float32(0.25), "zero": np.int8(0), "at": np.int64([2])}
    assert_right_at(tmp_path, body, None, [{"x": signed(1)}], ["ir"], w=(1, 4), **weights)


def test_a_quantiser_takes_in_no_constant_for_each_row_of_a_product(tmp_path):
    body = """t = Transpose<perm=[0,2,1]>(x) m = MatMul(x, t) r = LeakyRelu<alpha=1.5>(m) s = Add(r, rows)
        q = QuantizeLinear(s, step, zero) y = DequantizeLinear(q, step, zero)"""
    weights = {"rows": np.float32([[1], [-2], [3]]), "step": np.float32(0.5), "zero": np.uint8(128)}
    assert_right_at(tmp_path, body, "1,3,W", [{"x": whole((1, 3, 4), -2, 3, "float32")}], ["ir"], **weights)


def test_a_model_that_numbers_its_samples_keeps_their_axis(tmp_path):
    body = "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) y = Cast<to=1>(r) z = Tanh(x)"
    numbers = {"zero": np.int64(0), "one": np.int64(1)}
    source = write_model(tmp_path / "a.onnx", {"x": signed((2, 3))}, body, outputs="y z", **numbers)
    assert mconv.convert(source, to="ncnn", input_shapes="N,3").inputs[0].shape == ("N", 3)


OVERFLOWS = {
    "a reciprocal": "e = Exp(x) t = Transpose<perm=[2,0,1]>(e) s = Add(t, nine) y = Reciprocal(s)",
    "a quotient": "s = ReduceMax<axes=[1]>(x) e = Exp(s) y = Div(x, e)",
    "a remainder": "c = Cosh(x) m = Min(c, huge) y = Mod<fmod=1>(m, one)",
    "a quantiser": """a = Abs(x) p = ReduceProd(a) q = QuantizeLinear(p, step, byte)
        y = DequantizeLinear(q, step, byte)""",
}


@pytest.mark.parametrize("body", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_overflow_becomes_finite_again(body, tmp_path):
    x = np.float32(100 + 5 * signed((1, 5, 7)))
    numbers = {"one": np.float32(1), "huge": np.float32(1e34), "step": np.float32(0.05), "byte": np.uint8(128)}
    assert_right_at(tmp_path, body, None, [{"x": x}], ["ncnn"], **NUMBERS, **numbers)


def test_a_scalar_has_a_slope(tmp_path):
    assert_right_at(
        tmp_path, "s = ReduceMin<keepdims=0>(x) y = PRelu(s, nine)", None, [{"x": X}], EVERYWHERE, **NUMBERS
    )


def test_guarded_attention_takes_a_scalar_mask(tmp_path):
    body = """t = Transpose<perm=[0,2,1]>(x) m = MatMul(x, t) a = Add(m, nine) p = Softmax(a) n = IsNaN(p)
        g = Where(n, zero, p) y = MatMul(g, x)"""
    assert_right_at(tmp_path, body, None, [{"x": X}], EVERYWHERE, **NUMBERS)


def test_a_product_takes_in_no_constant_for_each_channel(tmp_path):
    body = "m = MatMul(x, w) s = Add(m, rows) y = ArgMin<axis=3>(s)"
    assert_right_at(tmp_path, body, "N,3,6,4", [{"x": signed((2, 3, 6, 4))}], ["ir"], w=(4, 4), rows=(3, 1, 1))


@pytest.mark.parametrize(
    "rest",
    [
        "y = SpaceToDepth<blocksize=2>(s)",
        "t = Transpose<perm=[0,1,3,2]>(s) m = MatMul(s, t) y = Abs(m)",
        "c = Clip(s, zero, nine) i = Cast<to=7>(c) y = ReduceMin<axes=[3]>(i)",
    ],
)
def test_openvino_gets_bounds_before_a_layer_that_fails_on_an_empty_tensor(rest, tmp_path):
    numbers = {"four": np.int64([4]), "end": np.int64([2**62]), "axis": np.int64([3])}
    body, cases = f"s = Slice(x, four, end, axis) {rest}", [{"x": signed((1, 2, 4, 8))}]
    (conversion,) = assert_right_at(tmp_path, body, "1,2,4,W", cases, ["ir"], **NUMBERS, **numbers)
    assert conversion.inputs[0].bounds["W"][0] == 5


def test_the_last_column_of_a_convolution_sees_only_padding(tmp_path):
    body = """c = Conv<strides=[3,2],dilations=[2,1]>(x, first) m = Tanh(c)
        d = Conv<strides=[2,1],dilations=[2,1],pads=[1,0,1,1]>(m, second) y = Sigmoid(d)"""
    assert_right_at(
        tmp_path, body, None, [{"x": signed((1, 16, 10, 4))}], EVERYWHERE, first=(3, 16, 2, 2), second=(8, 3, 3, 1)
    )


IN_OPENVINO = {
    "no score is NaN": "s = LogSoftmax(x) n = IsNaN(s) y = Where(n, zero, s)",
    "the maximum by itself": "p = MatMul(x, w) m = ReduceMax<axes=[2]>(p) q = Div(p, m) y = Floor(q)",
    "a norm of one column is widened": "c = ReduceMax<axes=[2]>(x) n = LayerNormalization(c, one) y = Mul(n, w)",
}


@pytest.mark.parametrize("body", IN_OPENVINO.values(), ids=IN_OPENVINO)
def test_openvino_gives_the_result_of_onnxruntime(body, tmp_path):
    weights = {"w": (7, 3) if "MatMul" in body else (1, 4), "one": np.float32([1])}
    assert_right_at(tmp_path, body, None, [{"x": signed((8, 5, 7))}], ["ir"], **NUMBERS, **weights)


def test_one_column_of_a_transposed_convolution_is_sliced(tmp_path):
    body, cases = "d = ConvTranspose(x, w) y = Slice(d, one, end, two)", [{"x": signed((1, 4, 7, 1))}]
    numbers = {"one": np.int64([1]), "end": np.int64([2**62]), "two": np.int64([2])}
    assert_right_at(tmp_path, body, "1,4,H,W", cases, ["ir"], w=(4, 1, 2, 1), **numbers)
