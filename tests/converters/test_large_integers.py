"""OpenVINO computes integers in 32 bits and ncnn in float32. A note must tell where that may not be enough."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import first_result, write_model
from helpers.runtimes import run_converted, signed, whole

WEIGHTS = {
    "prime": np.array(50021), "buckets": np.array(1000), "small": np.array(7), "medium": np.array(1009),
    "huge": np.array(2**40 + 1), "axis": np.array(1), "table": (50000, 2),
}  # fmt: skip
IDS = np.array([[49999, 45001, 3, 47123]])
# A body, and the targets that miscompute it on IDS.
CASES = {
    "hash": ("t = Mul(x, prime) y = Mod(t, buckets)", "ir ncnn"),
    "square": ("y = Mul(x, x)", "ir ncnn"),
    "large constant": ("y = Add(x, huge)", "ir ncnn"),
    "beyond float32": ("y = Mul(x, medium)", "ncnn"),
    "small factor": ("t = Mul(x, small) y = Add(t, small)", ""),
    "running sum": ("y = CumSum(x, axis)", ""),
    "lookup": ("y = Gather(table, x)", ""),
}


def warns(conversion):
    return any("integers may reach" in note for note in conversion.notes)


@pytest.mark.parametrize("to", ["ir", "ncnn", "onnx"])
@pytest.mark.parametrize(("body", "too_narrow"), CASES.values(), ids=CASES)
def test_a_note_comes_exactly_where_the_runtime_goes_wrong(body, too_narrow, to, tmp_path):
    source = write_model(tmp_path / "source.onnx", {"x": IDS}, body, **WEIGHTS)
    target = tmp_path / {"ir": "model.xml", "ncnn": "model.param", "onnx": "model.onnx"}[to]
    conversion = mconv.convert(source, target, check=False)
    port = conversion.inputs[0]
    got = run_converted(conversion, [IDS.reshape(port.shape).astype(port.dtype)])[0]
    is_right = got.ravel().tolist() == first_result(source, {"x": IDS}, body, **WEIGHTS).ravel().tolist()
    assert warns(conversion) == (to in too_narrow.split()) == (not is_right)


def test_the_note_names_the_layer(tmp_path):
    source = write_model(tmp_path / "source.onnx", {"x": whole((1, 4), 0, 9, "int64")}, CASES["hash"][0], **WEIGHTS)
    (note,) = mconv.convert(source, to="ir", check=False).notes
    assert "(Mul)" in note and "32 bits" in note


@pytest.mark.parametrize("to", ["ir", "ncnn"])
def test_arithmetic_on_sizes_gets_no_note(to, tmp_path):
    body = "s = Shape(x) n = ReduceProd(s) f = Cast<to=1>(n) y = Div(x, f)"
    source = write_model(tmp_path / "source.onnx", {"x": signed((1, 3, 4, 5))}, body)
    conversion = mconv.convert(source, to=to, input_shapes="1,3,H,W")
    assert conversion.status == "ok" and not warns(conversion)
