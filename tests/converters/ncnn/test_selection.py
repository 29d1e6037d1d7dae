"""TopK, gathers and scatters in ncnn, against onnxruntime. Moving elements must be exact."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import assert_right_at, write_model
from helpers.runtimes import run, run_converted, signed, whole


def assert_exact(tmp_path, inputs, body, outputs="y", shapes=None, tolerance=0, **weights):
    source = write_model(tmp_path / "a.onnx", inputs, body, 18, outputs, **weights)
    conversion = mconv.convert(source, tmp_path / "a.param", input_shapes=shapes, check=False)
    ports = [mconv.Port(name, array.shape, array.dtype.name) for name, array in inputs.items()]
    arrays = [*inputs.values()]
    for got, want in zip(run_converted(conversion, arrays), run(source, arrays, ports), strict=True):
        np.testing.assert_allclose(got.reshape(want.shape), want, rtol=0, atol=tolerance)
    return conversion


MAX = np.finfo("float32").max
SCORES = {
    "distinct": lambda shape: signed(shape),
    "many ties": lambda shape: signed(shape, 1, -9, 9).round(),
    "all equal": lambda shape: np.full(shape, -3, "float32"),
    "mostly masked": lambda shape: np.where(signed(shape) > 1.99, signed(shape, 1), -np.inf).astype("float32"),
    "all scales": lambda shape: signed(shape) * 10 ** signed(shape, 1, -20, 38),
    "infinities": lambda shape: np.float32([-np.inf, -MAX, MAX, np.inf])[whole(shape, 0, 4)],
    "tiny neighbours": lambda shape: (whole(shape, 0, 30) + 2**24).view("float32") * np.sign(signed(shape)),
    "best last": lambda shape: np.sort(signed(shape)),
}


@pytest.mark.parametrize(
    "shape, axis, k, largest, dynamic",
    [
        ((1, 8400), 1, 300, 1, None),
        ((1, 1001), 1, 5, 0, None),
        ((3, 9, 2), 1, 9, 1, None),
        ((2, 3, 700), 2, 40, 1, None),
        ((2, 613), 1, 7, 1, "2,L"),
        ((2, 7), 1, 7, 0, "2,L"),
    ],
)
def test_top_k(shape, axis, k, largest, dynamic, tmp_path):
    body = f"y, i = TopK<axis={axis}, largest={largest}>(x, k)"
    conversion = assert_exact(tmp_path, {"x": signed(shape)}, body, "y i", dynamic and {"x": dynamic}, k=[k])
    assert conversion.files[1].stat().st_size < 50_000
    for make in SCORES.values():
        x = make(shape)
        order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
        values, indices = (result.reshape(order.shape) for result in run_converted(conversion, [x]))
        np.testing.assert_array_equal(indices, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, axis))


def test_k_is_at_most_a_dynamic_length(tmp_path):
    body = "n = Shape<start=1>(x) k = Min(n, most) y, i = TopK(x, k)"
    for length in (5, 40):
        assert_exact(tmp_path, {"x": signed((1, length))}, body, "y i", {"x": "1,L"}, most=[12])


def test_an_end_to_end_detection_head(tmp_path):
    body = """boxes, scores = Split<axis=2>(x, parts) peaks = ReduceMax<keepdims=0>(scores, last)
        v, at = TopK(peaks, k) i = Unsqueeze(at, last) wide = Tile(i, classes) s = GatherElements<axis=1>(scores, wide)
        flat = Flatten(s) best, j = TopK(flat, k) label = Mod(j, count) row = Div(j, count)
        anchor = GatherElements<axis=1>(at, row) a = Squeeze(anchor, first) y = Gather<axis=1>(boxes, a)"""
    weights = {"parts": [4, 91], "last": [-1], "first": [0], "k": [50], "classes": [1, 1, 91], "count": 91}
    assert_exact(tmp_path, {"x": signed((1, 2100, 95))}, body, "y best label", **weights)


WITH_INFINITIES = np.where(signed((2, 9, 4), 1) > 1.5, -np.inf, signed((2, 9, 4))).astype("float32")


@pytest.mark.parametrize("shapes", [None, {"x": "2,H,W"}])
@pytest.mark.parametrize("axis", range(3))
def test_gathers(axis, shapes, tmp_path):
    x, size = WITH_INFINITIES, WITH_INFINITIES.shape[axis]
    inputs = {"x": x, "i": whole((1, 3), -size, size), "j": whole((2, 5, 3), -size, size, "int64")}
    body = f"y = Gather<axis={axis}>(x, i) e = GatherElements<axis={axis}>(x, j) c = Gather<axis={axis}>(x, many)"
    assert_exact(tmp_path, inputs, body, "y e c", shapes, many=whole((50,), -size, size))


@pytest.mark.parametrize("size", [2**21, 2**21 + 5])
def test_a_gather_finds_each_element_of_a_very_long_axis(size, tmp_path):
    indices = np.concatenate([whole((3000,), 0, size), np.arange(size - 3000, size, dtype="int32")])
    assert_exact(tmp_path, {"x": np.arange(size, dtype="float32"), "i": indices}, "y = Gather(x, i)")


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_scatters(reduction, is_constant, tmp_path):
    """With "none", the last update of a place wins in onnxruntime too."""
    indices = {
        "i": whole((2, 6, 3), -5, 5, "int64"),
        "j": np.array([[1, -1], [0, 2], [2, 0], [1, 4]]),
        "k": np.array([[3], [0], [-2]]),
    }
    inputs = {"x": signed((3, 5, 4)), "u": signed((2, 6, 3), 1), "v": signed((4, 4), 2), "t": signed((3, 3, 4), 3)}
    body = f"""y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)
        n = ScatterND<reduction="{reduction}">(x, j, v)
        rows = Expand(k, all) r = ScatterElements<axis=1, reduction="{reduction}">(x, rows, t)"""
    weights = {"all": [3, 3, 4]} | (indices if is_constant else {})
    tolerance = 1e-5 if reduction in ("add", "mul") else 0
    assert_exact(tmp_path, inputs | ({} if is_constant else indices), body, "y n r", tolerance=tolerance, **weights)


def test_a_cache_is_updated_row_by_row(tmp_path):
    """cache[:, positions] = u has an index for each element, and too many pairs of them and places."""
    body = """a = Expand(heads, grid) b = Reshape(p, tall) c = Expand(b, grid) d = Expand(features, grid)
        i = Concat<axis=3>(a, c, d) y = ScatterND(x, i, u)"""
    inputs = {"x": signed((8, 256, 64)), "u": signed((8, 2, 64), 1), "p": np.array([200, 7])}
    heads, features = np.arange(8).reshape(8, 1, 1, 1), np.arange(64).reshape(64, 1)
    assert_exact(tmp_path, inputs, body, grid=[8, 2, 64, 1], tall=[2, 1, 1], heads=heads, features=features)


@pytest.mark.parametrize(
    "body, weights", [("y, i = TopK(x, k)", {"k": [9000]}), ("i = Cast<to=7>(x) y = ScatterElements(x, i, x)", {})]
)
def test_too_many_pairs_are_refused(body, weights, tmp_path):
    source = write_model(tmp_path / "a.onnx", {"x": signed((20_000,))}, body, **weights)
    with pytest.raises(mconv.ModelError, match="all pairs"):
        mconv.convert(source, tmp_path / "a.param", check=False)


def test_an_assignment_by_a_mask(tmp_path):
    """As PyTorch exports y[mask] = log(x[mask]). The other elements would give NaN."""
    body = """mask = Greater(x, nothing) found = NonZero(mask) places = Transpose(found) picked = GatherND(x, places)
        new = Log(picked) again = NonZero(mask) targets = Transpose(again) count = Shape<end=1>(targets)
        used = Slice(new, first, count) y = ScatterND(x, targets, used)"""
    cases = [{"x": signed((2, 7))}, {"x": signed((2, 1), 0, -2, -1)}, {"x": signed((2, 4), 0, 1, 2)}]
    assert_right_at(tmp_path, body, {"x": (2, "T")}, cases, ["ncnn"], nothing=np.float32(0), first=[0])
