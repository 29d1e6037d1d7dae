"""OpenVINO computes integers in 32 bits and ncnn in float32. A port's range says up to where that is enough."""

import shlex

import numpy as np
import pytest

import mconv
from helpers.onnx_models import SUFFIXES, first_result, write_model
from helpers.runtimes import assert_close, run_converted, signed

WEIGHTS = {
    "prime": np.array(50021), "buckets": np.array(1000), "small": np.array(7), "medium": np.array(1009),
    "huge": np.array(2**40 + 1), "axis": np.array(1), "table": (50000, 2), "last": np.array(49999), "zero": np.array(0),
}  # fmt: skip
IDS = np.array([[49999, 45001, 3, 47123]])
# A body, and the targets that cannot compute it on IDS.
CASES = {
    "hash": ("t = Mul(x, prime) y = Mod(t, buckets)", "ir ncnn"),
    "square": ("y = Mul(x, x)", "ir ncnn"),
    "beyond float32": ("y = Mul(x, medium)", "ncnn"),
    "small factor": ("t = Mul(x, small) y = Add(t, small)", ""),
    "running sum": ("y = CumSum(x, axis)", ""),
    "lookup": ("y = Gather(table, x)", ""),
    "quotient": ("y = Div(x, small)", ""),
    "sum": ("y = ReduceSum(x)", ""),
    "large threshold": ("y = Less(x, huge)", ""),
}


def convert(folder, body, to, x=IDS, **options):
    source = write_model(folder / "source.onnx", {"x": x}, body, **WEIGHTS)
    return mconv.convert(source, folder / f"model{SUFFIXES[to]}", check=False, **options)


def assert_exact(folder, conversion, body, x):
    want = first_result(folder / "fixed.onnx", {"x": x}, body, **WEIGHTS)
    assert run_converted(conversion, [x])[0].ravel().tolist() == want.ravel().tolist()


@pytest.mark.parametrize("to", ["ir", "ncnn"])
@pytest.mark.parametrize(("body", "too_narrow"), CASES.values(), ids=CASES)
def test_the_result_is_exact_to_both_ends_of_the_range(body, too_narrow, to, tmp_path):
    stated = None
    if to in too_narrow.split():
        with pytest.raises(mconv.ModelError, match=r"\(Mul\): integers there may reach") as refusal:
            convert(tmp_path, body, to)
        words = shlex.split(refusal.value.hint.partition(";")[0])
        stated = words[words.index("--input-range") + 1]
    conversion = convert(tmp_path, body, to, input_ranges=stated)
    low, high = conversion.inputs[0].range
    assert stated or low <= 0 < IDS.max() <= high
    if "table" in body:  # beyond it, the source does not run
        low, high = max(low, -50000), min(high, 49999)
    for x in ([low, low + 1, low + 1, low], [high, high - 1, high, high - 1]):
        assert_exact(tmp_path, conversion, body, np.array([x]))


@pytest.mark.parametrize("to", ["ir", "ncnn"])
def test_a_constant_beyond_the_type_is_refused(to, tmp_path):
    with pytest.raises(mconv.ModelError, match=r"integers there may reach 1\.1e\+12"):
        convert(tmp_path, "y = Add(x, huge)", to)


def test_onnx_needs_no_range(tmp_path):
    conversion = convert(tmp_path, CASES["hash"][0], "onnx")
    assert conversion.inputs[0].range is None
    assert_exact(tmp_path, conversion, CASES["hash"][0], IDS)


def test_ids_lie_inside_their_table_unless_the_user_counts_from_its_end(tmp_path):
    body, x = CASES["lookup"][0], np.array([[0, -1, 49999, -50000]])
    assert convert(tmp_path, body, "ncnn").inputs[0].range == (0, 49999)
    conversion = convert(tmp_path, body, "ncnn", input_ranges="-50000..49999")
    assert conversion.inputs[0].range == (-50000, 49999)
    assert_exact(tmp_path, conversion, body, x)


def test_ids_that_are_clipped_for_a_lookup_keep_their_other_values(tmp_path):
    body = "c = Clip(x, zero, last) g = Gather(table, c) n = Less(x, zero) u = Unsqueeze(n, two) y = Where(u, pad, g)"
    body = f"two = Constant<value=int64[1] {{2}}>() pad = Constant<value=float {{9}}>() {body}"
    assert_exact(tmp_path, convert(tmp_path, body, "ncnn"), body, np.array([[4, -1, 50007, 0]]))


def test_a_size_gets_a_bound_where_it_becomes_an_exact_integer(tmp_path):
    body = "n = Size(x) r = Range(zero, n, axis) y = Mul(r, small)"
    conversion = convert(tmp_path, body, "ncnn", signed((1, 5)), input_shapes="1,L")
    assert conversion.inputs[0].bounds == {"L": (1, 2**21)}
    assert_exact(tmp_path, conversion, body, signed((1, 2**21)))
    with pytest.raises(mconv.ModelError, match="integers there may reach"):
        convert(tmp_path, body, "ncnn", signed((1, 5)), input_shapes="1,1..9000000")


@pytest.mark.parametrize("to", ["ir", "ncnn"])
def test_arithmetic_on_sizes_needs_no_bounds(to, tmp_path):
    body, x = "s = Shape(x) n = ReduceProd(s) f = Cast<to=1>(n) y = Div(x, f)", signed((1, 3, 4, 5))
    conversion = convert(tmp_path, body, to, x, input_shapes="1,3,H,W")
    assert_close(run_converted(conversion, [x])[0], x / 60)
    assert conversion.inputs[0].range is None


@pytest.mark.parametrize("to", ["ir", "ncnn", "onnx"])
def test_a_size_that_the_source_scales_in_float32_is_exact_up_to_its_bound(to, tmp_path):
    body = """k = Constant<value=float {0.7}>() n = Size(x) f = Cast<to=1>(n) s = Mul(f, k) r = Floor(s)
        y = Cast<to=7>(r)"""
    conversion = convert(tmp_path, body, to, signed((1, 5)), input_shapes="1,L")
    ((_, most),) = conversion.inputs[0].bounds.values()
    assert most >= 2**20
    for length in (10, most - most % 10, most):
        assert_exact(tmp_path, conversion, body, np.zeros((1, length), "float32"))


def test_an_integer_that_comes_from_weights_has_the_range_of_its_type(tmp_path):
    source = write_model(tmp_path / "a.onnx", {"x": signed((1, 64))}, "m = MatMul(x, w) y = Cast<to=7>(m)", w=(64, 64))
    assert mconv.convert(source, to="ir", check=False).outputs[0].range == (-(2**31), 2**31 - 1)
