"""The checker's measures, and its verdicts on models that are wrong in one way each."""

import numpy as np
import pytest
from openvino import opset13 as ops

import mconv
from helpers.ir_models import const, save
from helpers.ncnn_models import one_layer, with_weights, write_graph
from helpers.onnx_models import write_model
from helpers.runtimes import signed
from mconv.checker.compare.detections import compare_detections
from mconv.checker.compare.measures import compare_tensors
from mconv.checker.specs import Tolerance

X = signed((4, 50))


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_errors_are_relative_to_the_output(scale):
    assert not compare_tensors(X * scale, X * scale * 1.0001).is_too_large
    assert compare_tensors(X * scale, X * scale * 1.01).is_too_large


@pytest.mark.parametrize(
    "got",
    [X.T, X[:3], np.where(X > 1.9, np.nan, X), np.where(X > 1.9, np.inf, X)],
    ids=["transposed", "short", "NaN", "inf"],
)
def test_what_never_matches(got):
    assert all(compare_tensors(X, got, Tolerance(precision)).is_too_large for precision in ("fp32", "int8"))


def test_a_mask_value_hides_no_error():
    masked = np.where(X > 1, np.float32(-3e38), X)
    assert compare_tensors(masked, np.where(X > 1, -np.inf, X)).error == 0
    assert compare_tensors(masked, np.where(X > 1, masked, 0)).is_too_large


def test_detections_are_sets():
    rows = np.column_stack([np.arange(8) % 3, np.linspace(0.9, 0.2, 8), signed((8, 4), 0, 0, 1)])
    table = np.vstack([np.pad(rows[::-1], [(0, 0), (1, 0)]), [[-1, 0, 0, 0, 0, 0, 0]], np.ones((3, 7))])[None, None]
    assert compare_detections(table, rows).error == 0
    assert compare_detections(table, rows[:6]).is_too_large
    assert compare_detections(table, rows + np.eye(6)[0]).is_too_large


@pytest.mark.parametrize(
    "wrong",
    [
        ops.abs,
        lambda x: ops.transpose(ops.reshape(ops.transpose(x, [0, 1, 3, 2]), ops.shape_of(x), False), [0, 1, 2, 3]),
        lambda x: [x, ops.relu(x)],
        lambda x: ops.slice(x, [0], [67], [1], [2]),
    ],
    ids=["right for positive inputs", "axes swapped", "one output more", "right at the first size"],
)
def test_wrong_models(wrong, tmp_path):
    first = save(tmp_path / "first.xml", lambda x: ops.multiply(x, const(1.0)), [(1, 3, -1, -1)])
    assert mconv.check(first, save(tmp_path / "second.xml", wrong, [(1, 3, -1, -1)])).verdict == "different"


def test_other_input_ranges_are_tried_where_the_first_gives_nothing(tmp_path):
    first, second = (
        save(tmp_path / f"{limit}.xml", lambda x, limit=limit: ops.relu(ops.subtract(x, const(limit))), [(1, 40)])
        for limit in (100.0, 110.0)
    )
    assert (mconv.check(first, first).verdict, mconv.check(first, second).verdict) == ("equivalent", "different")


def test_a_source_that_is_unsteady_itself_decides_nothing(tmp_path):
    first, second = (
        save(tmp_path / f"{index}.xml", lambda x, factor=factor: ops.sin(ops.multiply(x, const(factor))), [(1, 40)])
        for index, factor in enumerate((1e7, 1.0000001e7))
    )
    check = mconv.check(first, second)
    assert (check.verdict, check.outputs[0].detail) == ("undecided", "ill-conditioned")


def test_int8_inputs_are_nudged_until_a_code_tips(tmp_path):
    def build(x, factor):
        return ops.sin(ops.multiply(ops.round(x, "half_to_even"), const(factor)))

    first, second = (
        save(tmp_path / f"{index}.xml", lambda x, factor=factor: build(x, factor), [(1, 40)])
        for index, factor in enumerate((1e7, 1.0000001e7))
    )
    between_the_steps = np.arange(80, dtype="float32").reshape(2, 1, 40)
    check = mconv.check(first, second, tolerance="int8", inputs={"in0": between_the_steps})
    assert (check.verdict, check.outputs[0].detail) == ("undecided", "ill-conditioned")


def test_a_runtime_that_crashes_gives_a_verdict(tmp_path):
    good = with_weights(
        tmp_path, [*one_layer("Sigmoid", 1), "Split s 1 2 out0 a b", "TanH t 1 1 a y", "AbsVal u 1 1 b z"]
    )
    without_split = write_graph(
        tmp_path / "bad.param", [*one_layer("Sigmoid", 1), "TanH t 1 1 out0 y", "AbsVal u 1 1 out0 z"]
    )
    assert mconv.check(good, without_split, input_shapes="1,3,4,5").verdict == "different"


def test_a_runtime_that_hangs_decides_nothing(tmp_path):
    body = (
        "e = Identity(x) y = Loop(n, yes, e) <body = b (int64 i, bool c, float[1,4] v) => (bool d, "
        "float[1,4] w) { d = Identity(c) w = Neg(v) }>"
    )
    source = write_model(tmp_path / "endless.onnx", {"x": signed((1, 4))}, body, n=np.int64(2**60), yes=True)
    check = mconv.check(source, source, timeout=3)
    assert check.verdict == "undecided" and "took more than 3 s" in check.reason


def test_a_band_between_two_inputs_is_opened(tmp_path):
    body = """above = GreaterOrEqual(pitches, low) below = LessOrEqual(pitches, high) band = And(above, below)
        inside = Where(band, x, nothing) y = Slice(inside, start, end, axis)"""
    inputs = {"x": signed((1, 40)), "low": np.array(50, "float32"), "high": np.array(900, "float32")}
    weights = {"pitches": np.arange(50, 850, 20, "float32"), "nothing": np.float32(0)}
    source = write_model(tmp_path / "a.onnx", inputs, body, **weights, start=[30], end=[40], axis=[1])
    assert mconv.convert(source, tmp_path / "b.onnx").check.verdict == "equivalent"


def test_the_sizes_give_several_frames(tmp_path):
    body = "y = AveragePool<kernel_shape=[1], strides=[100]>(x)"
    source = write_model(tmp_path / "a.onnx", {"x": signed((1, 2, 50))}, body)
    check = mconv.convert(source, tmp_path / "b.onnx", input_shapes={"x": (1, 2, "T")}).check
    assert check.verdict == "equivalent" and check.input_shapes[0]["x"][2] > 100


def test_a_chaotic_output_is_undecided_and_not_different(tmp_path):
    body = "p = Mul(x, gain) s = Sin(p) t = Mul(s, height) y = Exp(t)"
    inputs, height = {"x": signed((1, 3000))}, np.float32(20)
    source, other = (
        write_model(tmp_path / f"{at}.onnx", inputs, body, gain=np.float32(gain), height=height)
        for at, gain in enumerate((1e9, 1.0000001e9))
    )
    assert mconv.check(source, other).verdict == "undecided"
