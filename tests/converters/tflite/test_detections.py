"""TFLite_Detection_PostProcess keeps its four outputs in every target."""

import numpy as np
import pytest

import mconv
from helpers.runtimes import assert_close, run_converted
from helpers.tflite_models import detector, run_in_litert


@pytest.mark.parametrize("name", ["b.onnx", "b.xml", "b.param"])
@pytest.mark.parametrize("is_per_class", [False, True])
@pytest.mark.parametrize(("threshold", "counts"), [(-20.0, [12]), (0.865, range(2, 12)), (0.99, [0])])
def test_the_detections_are_those_of_litert(threshold, counts, is_per_class, name, tmp_path):
    source, arrays = detector(tmp_path / "a.tflite", nms_score_threshold=threshold, use_regular_nms=is_per_class)
    conversion = mconv.convert(source, tmp_path / name, check=False)
    *wanted, count = run_in_litert(source, [arrays])[0]
    *got, own_count = run_converted(conversion, arrays)
    assert own_count.item() == count.item() and int(count.item()) in counts
    for own, want in zip(got, wanted, strict=True):
        want[:, int(count.item()) :] = 0  # LiteRT may leave the rest unset
        assert_close(own, want)
    assert name != "b.param" or ("DetectionOutput" in conversion.files[0].read_text()) == is_per_class


def test_of_equal_scores_the_first_wins_in_ncnn(tmp_path):
    source, (offsets, scores) = detector(tmp_path / "a.tflite", nms_score_threshold=0.5)
    conversion, arrays = mconv.convert(source, tmp_path / "b.param", check=False), [offsets, np.round(scores)]
    for got, want in zip(run_converted(conversion, arrays), run_in_litert(source, [arrays])[0], strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("is_per_class", [False, True])
def test_the_check_compares_them_as_a_set_of_rows(is_per_class, tmp_path):
    options = {"nms_score_threshold": 0.6, "use_regular_nms": is_per_class}
    conversion = mconv.convert(detector(tmp_path / "a.tflite", **options)[0], tmp_path / "b.param")
    assert conversion.status == "ok" and {each.measure for each in conversion.check.outputs} == {"unmatched share"}
    other, _ = detector(tmp_path / "c.tflite", nms_iou_threshold=0.1, **options)
    assert mconv.check(other, conversion.files[0]).verdict == "different"
