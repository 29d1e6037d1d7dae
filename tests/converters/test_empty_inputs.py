"""A dynamic size may be 0, as that of a cache is on the first call."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import first_result, write_model
from helpers.runtimes import assert_close, run_converted, signed

WEIGHTS = {"zero": [0], "one": [1], "pairs": [1, -1, 2]}
BRANCHES = """y = If(first) <then_branch = t () => (float[1,2,4] a) { a = Neg(x) },
    else_branch = e () => (float[1,2,4] b) { m = ReduceMean<axes=[1]>(past) b = Add(x, m) }>"""
LENGTH = "n = Shape<start=1, end=2>(past)"
BODIES = {
    "equal": f"{LENGTH} first = Equal(n, zero) {BRANCHES}",
    "less": f"{LENGTH} first = Less(n, one) {BRANCHES}",
    "cast": f"{LENGTH} some = Cast<to=9>(n) first = Not(some) {BRANCHES}",
    "size": f"n = Size(past) first = Equal(n, zero) {BRANCHES}",
    "where": f"{LENGTH} some = Greater(n, zero) m = Neg(x) y = Where(some, x, m)",
    "minimum": f"{LENGTH} k = Min(n, one) f = Cast<to=1>(k) y = Mul(x, f)",
    "first row": "s = Slice(past, zero, one, one) y = Concat<axis=1>(s, x)",
    "reshaped": "c = Concat<axis=1>(past, x) y = Reshape(c, pairs)",
}


def inputs(length):
    return {"past": signed((1, length, 4)), "x": signed((1, 2, 4), 1)}


def converted(folder, body, name):
    source = write_model(folder / "source.onnx", inputs(3), body, **WEIGHTS)
    return mconv.convert(source, folder / name, input_shapes={"past": (1, "P", 4)}, check=False)


def expected(folder, body, case):
    return first_result(folder / "fixed.onnx", case, body, **WEIGHTS)


@pytest.mark.parametrize("name", ["model.onnx", "model.xml"])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_nothing_is_folded_as_if_a_size_were_above_0(body, name, tmp_path):
    conversion = converted(tmp_path, body, name)
    for case in map(inputs, (0, 1, 3)):
        assert_close(run_converted(conversion, [*case.values()])[0], expected(tmp_path, body, case))


@pytest.mark.parametrize("size", ["?", "0..8", "..8"])
def test_a_branch_survives_the_way_back_from_openvino(size, tmp_path):
    path = converted(tmp_path, BODIES["equal"], "model.xml").files[0]
    assert 'shape="1,?,4"' in path.read_text()
    path.write_text(path.read_text().replace('shape="1,?,4"', f'shape="1,{size},4"'))
    back, case = mconv.convert(tmp_path / "model.xml", tmp_path / "back.onnx", check=False), inputs(0)
    assert_close(run_converted(back, [*case.values()])[0], -case["x"])


def test_an_empty_size_wins_a_broadcast_against_1(tmp_path):
    body = "s = Add(past, x) n = Shape(s) y = Cast<to=1>(n)"
    source = write_model(tmp_path / "source.onnx", inputs(2), body)
    shapes = {"past": (1, "P", 4), "x": (1, "T", 4)}
    conversion = mconv.convert(source, tmp_path / "model.onnx", input_shapes=shapes, check=False)
    for lengths, want in (((0, 1), 0), ((1, 0), 0), ((1, 3), 3)):
        got = run_converted(conversion, [signed((1, length, 4)) for length in lengths])[0]
        np.testing.assert_array_equal(got, [1, want, 4])


def test_ncnn_has_no_empty_tensors_and_a_note_says_so(tmp_path):
    conversion, case = converted(tmp_path, BODIES["equal"], "model.param"), inputs(3)
    assert any("loses its branch for an empty input" in note for note in conversion.notes)
    got = run_converted(conversion, [array[0] for array in case.values()])[0]
    assert_close(got, expected(tmp_path, BODIES["equal"], case))


def test_a_cut_by_the_size_of_another_input_needs_bounds_in_ncnn(tmp_path):
    body = f"{LENGTH} end = Shape<start=1, end=2>(x) y = Slice(x, n, end, one)"
    source, x = write_model(tmp_path / "a.onnx", inputs(1), body, **WEIGHTS), signed((1, 9, 4))
    with pytest.raises(mconv.ModelError, match="empty"):
        mconv.convert(source, tmp_path / "b.param", input_shapes={"x": "1,T,4", "past": "1,P,4"}, check=False)
    conversion = mconv.convert(source, tmp_path / "b.param", input_shapes={"x": "1,9..,4", "past": "1,1..8,4"})
    assert_close(run_converted(conversion, [x[:, :8], x])[0], x[:, 8:])
