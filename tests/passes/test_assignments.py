"""Assignments to slices, in each form that exporters give them, become crops and concatenations."""

import numpy as np
import pytest
from openvino import opset16 as ov_ops

import mconv
from helpers.ir_models import const, make, save
from helpers.onnx_models import write_model
from helpers.runtimes import run, run_converted, signed

SHAPE = (2, 5, 7)
SLICES = {
    "the end of an axis": np.s_[:, :, 4:],
    "a box": np.s_[1:, 1:3, 2:6],
    "every second": np.s_[:, :, 1::2],
    "strides that overhang": np.s_[:, ::2, 3::3],
    "backwards": np.s_[:, 3:0:-1, ::-2],
    "one element": np.s_[1:, 4:, :1],
}
PICKING = {"ScatterND", "ScatterElements", "ScatterNDUpdate", "ScatterElementsUpdate", "Gather", "MatMul", "GridSample"}


def places(where):
    return np.moveaxis(np.indices(SHAPE), 0, -1)[where]


def assert_assigns(source, arrays, wanted, suffixes=(".onnx", ".xml", ".param"), **options):
    for suffix in suffixes:
        conversion = mconv.convert(source, source.with_name(f"{suffix[1:]}{suffix}"), check=False, **options)
        np.testing.assert_array_equal(run_converted(conversion, arrays)[0].reshape(wanted.shape), wanted)
        kinds = {layer.type for layer in mconv.inspect(conversion.files[0]).layers}
        assert not kinds & (PICKING - {"Gather"} if options else PICKING)  # a dynamic size is gathered from a shape


@pytest.mark.parametrize("form", ["coordinates", "transposed", "flat"])
@pytest.mark.parametrize("name", SLICES)
def test_constant_indices(name, form, tmp_path):
    x, indices = signed(SHAPE), places(SLICES[name])
    updates, wanted = signed(indices.shape[:-1], 1), x.copy()
    wanted[SLICES[name]] = updates
    if form == "transposed":
        indices, updates = indices.transpose(2, 0, 1, 3) - SHAPE, updates.transpose(2, 0, 1).copy()
    elif form == "flat":
        x, indices, updates = x.ravel(), (indices @ [35, 7, 1]).reshape(-1, 1), updates.ravel()
    source = write_model(tmp_path / "a.onnx", {"x": x, "u": updates}, "y = ScatterND(x, i, u)", i=indices)
    assert_assigns(source, [x, updates], wanted, (".onnx", ".xml", ".param") if form == "coordinates" else (".onnx",))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_scatter_elements(reduction, tmp_path):
    arrays = [signed(SHAPE), signed((2, 2, 6), 1)]
    body = f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)'
    indices = np.broadcast_to([[1], [4]], (2, 2, 6))
    source = write_model(tmp_path / "a.onnx", dict(zip("xu", arrays)), body, 18, i=indices)
    ports = [mconv.Port(name, None, "float32") for name in "xu"]
    assert_assigns(source, arrays, run(source, arrays, ports)[0], (".param",))


@pytest.mark.parametrize("start, step", [(2, 1), (1, 2), (0, 3)])
def test_indices_from_dynamic_sizes(start, step, tmp_path):
    """x[:, start::step] = -x[:, start::step], as PyTorch exports it."""
    body = """s = Shape(x) h = Gather(s, zero) w = Gather(s, one) rows = Range(zero, h, one) all = Range(zero, w, one)
        columns = Slice(all, start, end, first, step) r = Reshape(rows, tall) both = Add(r, columns) grid = Shape(both)
        a = Expand(r, grid) b = Expand(columns, grid) c = Unsqueeze(a, last) d = Unsqueeze(b, last)
        i = Concat<axis=-1>(c, d) old = Slice(x, start, end, last, step) u = Neg(old) y = ScatterND(x, i, u)"""
    constants = {"zero": 0, "one": 1, "start": [start], "end": [2**62], "first": [0], "last": [-1], "step": [step]}
    source = write_model(tmp_path / "a.onnx", {"x": signed((3, 8))}, body, tall=[-1, 1], **constants)
    for width in (3, 8):
        wanted = signed((3, width))
        wanted[:, start::step] *= -1
        assert_assigns(source, [signed((3, width))], wanted, input_shapes={"x": "3,W"})


@pytest.mark.parametrize("shapes", [None, {"in0": "2,5,W", "in1": "2,2,W"}])
@pytest.mark.parametrize("kind", ["SliceScatter", "ScatterUpdate"])
def test_openvinos_scatters(kind, shapes, tmp_path):
    def build(x, updates):
        if kind == "SliceScatter":
            return make(15, kind, x, updates, [1], [5], [2], [1])
        return ov_ops.scatter_update(x, const([1, 3]), updates, const(1))

    arrays = [signed(SHAPE), signed((2, 2, 7), 1)]
    source = save(tmp_path / "a.xml", build, [array.shape for array in arrays], ["float32"] * 2)
    assert_assigns(source, arrays, run(source, arrays)[0], **{"input_shapes": shapes} if shapes else {})


@pytest.mark.parametrize(
    "body",
    [
        'c = ScatterElements<axis=1, reduction="add">(a, i, u)',
        'c = ScatterND<reduction="max">(a, i, v)',
        "g = GatherElements<axis=1>(a, i) c = Pad(g, pads)",
        "g = GatherND<batch_dims=1>(a, j) c = Mul(g, a)",
        "best, at = TopK<largest=0>(a, k) f = Cast<to=1>(at) c = Add(best, f)",
        "at = ArgMax<axis=1>(a) c = Cast<to=1>(at)",
    ],
)
def test_constants_fold(body, tmp_path):
    constants = {"a": (2, 3), "i": [[1, -1], [0, 0]], "j": [[[2]], [[-3]]], "u": (2, 2), "v": (2,)}
    x = signed((2, 3))
    source = write_model(
        tmp_path / "a.onnx", {"x": x}, f"{body} y = Sub(x, c)", 18, pads=[0, 0, 0, 1], k=[3], **constants
    )
    assert_assigns(source, [x], run(source, [x], [mconv.Port("x", None, "float32")])[0], (".onnx",))
    assert [layer.type for layer in mconv.inspect(tmp_path / "onnx.onnx").layers] == ["Sub"]
