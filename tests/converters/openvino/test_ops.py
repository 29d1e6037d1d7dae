"""Every OpenVINO op against OpenVINO itself, on every route from IR and ONNX, with fixed and dynamic sizes."""

import numpy as np
import pytest

import mconv
from cases.openvino import CASES
from helpers.ir_models import parameter, save
from helpers.refusals import convert_unless_listed
from helpers.runtimes import as_arrays, assert_close, assert_declared, assert_same_detections, run, run_converted
from mconv.converters.openvino.importer import OPS


def compare(case, conversion, arrays, wanted):
    results = run_converted(conversion, arrays)
    assert_declared(conversion, results)
    for got, want in zip(results, wanted, strict=True):
        if conversion.files[0].suffix != ".param":
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if case.detects:
            assert_same_detections(got, want)
        else:
            assert_close(got, want, case.tolerance)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op(case, tmp_path):
    arrays = [np.asarray(array) for array in as_arrays(case.inputs)]
    source = save(
        tmp_path / "source.xml", case.build, [array.shape for array in arrays], [array.dtype for array in arrays]
    )
    wanted = run(source, arrays)
    as_onnx = mconv.convert(source, tmp_path / "fixed.onnx", check=False)
    stated = case.options(arrays)
    compare(case, as_onnx, arrays, wanted)
    for start in (source, as_onnx.files[0]):
        compare(case, mconv.convert(start, tmp_path / "fixed.xml", check=False, **stated), arrays, wanted)
    compare(case, mconv.convert(as_onnx.files[0], tmp_path / "again.onnx", check=False), arrays, wanted)
    if case.ncnn:
        # In ONNX a detection head is spelled out with NonMaxSuppression, which ncnn lacks.
        for start in (source, as_onnx.files[0])[: 1 if case.detects else 2]:
            compare(case, mconv.convert(start, tmp_path / "for-ncnn.param", check=False, **stated), arrays, wanted)
    else:
        with pytest.raises(mconv.ModelError, match="cannot be written as ncnn"):
            mconv.convert(source, tmp_path / "for-ncnn.param", check=False)

    dynamic = {
        f"in{index}": (*array.shape[:2], *"?" * (array.ndim - 2))
        for index, array in enumerate(arrays)
        if array.ndim > 2
    }
    for name, options in (
        ("old.onnx", {"opset": 13}),
        ("new.onnx", {"opset": 21}),
        *[
            (f"dynamic-{suffix[1:]}{suffix}", {"input_shapes": dynamic})
            for suffix in (".onnx", ".param", ".xml")
            if dynamic
        ],
    ):
        if conversion := convert_unless_listed(case.name, source, tmp_path / name, arrays, **options):
            compare(case, conversion, arrays, wanted)


def test_every_op_has_a_case():
    tested = {"readvalue", "assign", "randomuniform"}  # in test_files.py and test_noise.py
    for case in CASES:
        arrays = [np.asarray(array) for array in as_arrays(case.inputs)]
        results = case.build(*(parameter(array.shape, array.dtype) for array in arrays))
        waiting = [
            item if hasattr(item, "get_type_name") else item.get_node()
            for item in (results if isinstance(results, list) else [results])
        ]
        while waiting:
            node = waiting.pop()
            tested.add(node.get_type_name().lower().replace("constant", "const"))
            waiting += [port.get_node() for port in node.input_values()]
    assert set(OPS) <= tested


def test_ops_declared_impossible_in_ncnn_have_no_working_case():
    working = {case.name.split("-")[0].lower() for case in CASES if case.ncnn}
    assert not [name for name, entry in OPS.items() if entry.is_sized_by_data and name in working]
