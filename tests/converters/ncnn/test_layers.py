"""Every ncnn layer against ncnn itself: on every route from ncnn, and back from ONNX."""

import re

import ncnn
import numpy as np
import pytest

import mconv
from cases.ncnn import CASES
from helpers.ncnn_models import one_layer, with_weights
from helpers.refusals import convert_unless_listed
from helpers.runtimes import (
    as_arrays,
    assert_close,
    assert_declared,
    assert_same_detections,
    run,
    run_converted,
    signed,
)
from mconv.converters.ncnn.ops import READERS
from mconv.schemas import ncnn_weights
from mconv.schemas.ncnn_layers import LAYER_TYPES, NOT_BUILT


def compare(case, conversion, arrays, wanted):
    results = run_converted(conversion, arrays)
    assert_declared(conversion, results)
    for got, want in zip(results, wanted, strict=True):
        if case.detects:
            assert_same_detections(got, want)
        else:
            assert got.shape == ((1, *want.shape) if conversion.files[0].suffix != ".param" else want.shape)
            assert_close(got, want, case.tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer(case, tmp_path):
    arrays = as_arrays(case.inputs)
    source = with_weights(tmp_path, one_layer(case.text, len(arrays), case.outputs))
    wanted = run(source, arrays, outputs=[f"out{index}" for index in range(case.outputs)])
    fixed = {f"in{index}": (1, *array.shape) for index, array in enumerate(arrays)}
    for name in ("fixed.onnx", "fixed.xml", "again.param"):
        if name in case.refused:
            with pytest.raises(mconv.ModelError, match="cannot be written"):
                mconv.convert(source, tmp_path / name, input_shapes=fixed, check=False)
        else:
            compare(case, mconv.convert(source, tmp_path / name, input_shapes=fixed, check=False), arrays, wanted)

    dynamic = {
        name: (1, shape[1], *"?" * (len(shape) - 2)) if name == "in0" else shape for name, shape in fixed.items()
    }
    for start, name, shapes in (
        (source, "dynamic.onnx", dynamic),
        (source, "dynamic.param", dynamic),
        (tmp_path / "fixed.onnx", "back.param", None),
    ):
        if conversion := convert_unless_listed(str(case), start, tmp_path / name, arrays, input_shapes=shapes):
            compare(case, conversion, arrays, wanted)


def has_checked_weights(text):
    """ncnn does not notice when int8 scales or pad values are missing."""
    kind = text.split()[0]
    return LAYER_TYPES[kind].weights is not ncnn_weights.none and not re.search(
        r"^Padding|-233$| (8|18)=(2|1|10.)$| 8=2 | (19|28)=1$", text
    )


@pytest.mark.parametrize(
    "text",
    sorted({case.text for case in CASES if case.text.split()[0] in LAYER_TYPES and has_checked_weights(case.text)}),
)
def test_ncnn_reads_as_many_bytes_as_the_table_says(text, tmp_path):
    source = with_weights(tmp_path, one_layer(text, 1))
    data = source.with_suffix(".bin").read_bytes()
    trials = [(len(data), 0)]
    if data:
        trials.append((len(data) - 1, -1))
    for length, code in trials:
        (tmp_path / "cut.bin").write_bytes(data[:length])
        net = ncnn.Net()
        assert net.load_param(str(source)) == 0
        assert net.load_model(str(tmp_path / "cut.bin")) == code


def test_every_built_layer_converts_and_has_a_case():
    built = set(LAYER_TYPES) - set(NOT_BUILT)
    assert len(built) == 108
    assert built - {"Input"} <= set(READERS)
    assert built - {"Input"} <= {case.text.split()[0] for case in CASES}


def test_layer_numbers_are_those_of_ncnn():
    for number, name in enumerate(LAYER_TYPES):
        assert ncnn.layer_to_index(name) == number


@pytest.mark.parametrize(
    ("text", "fresh", "cache"),
    [
        ("MultiHeadAttention 0=8 1=2 2=64 7=1", [(3, 8)], (2, 0, 4)),
        ("MultiHeadAttention 0=8 1=2 2=64 7=1", [(3, 8), (5, 8)], (2, 0, 4)),
        ("SDPA 7=1", [(4, 3, 6), (2, 3, 6), (2, 3, 6)], (2, 0, 6)),
    ],
)
def test_caches_carry_over_between_calls(text, fresh, cache, tmp_path):
    source = with_weights(tmp_path, one_layer(text, len(fresh) + 2, outputs=3))
    conversion = mconv.convert(
        source, tmp_path / "model.onnx", input_shapes={f"in{index}": (1, *shape) for index, shape in enumerate(fresh)}
    )
    assert conversion.status == "ok"
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.load_param(str(source))
    net.load_model(str(source.with_suffix(".bin")))
    theirs, ours = [], [np.zeros(cache, "float32")] * 2
    for step in range(3):
        arrays = [signed(shape, 10 * step + index) for index, shape in enumerate(fresh)]
        extractor = net.create_extractor()
        for index, mat in enumerate([*(ncnn.Mat(array).clone() for array in arrays), *theirs]):
            extractor.input(f"in{index}", mat)
        # Type 1 leaves a cache in ncnn's own layout.
        want, *theirs = (extractor.extract(f"out{index}", type=int(index > 0))[1] for index in range(3))
        got, *ours = run_converted(conversion, arrays + ours)
        assert_close(got, np.array(want))
