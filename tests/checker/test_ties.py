"""An integer or a detection may differ only where there is evidence of a tie or a threshold."""

import numpy as np
import pytest

import mconv
from helpers.checking import assert_told_apart, model
from helpers.ncnn_models import with_weights
from helpers.runtimes import signed
from mconv.checker.compare.detections import compare_detections, highest_unstable_score
from mconv.checker.compare.selections import compare_selections
from mconv.checker.specs import Choice, Tolerance

pytestmark = pytest.mark.usefixtures("as_users_run_it")
LABELS = "(float[1,3,300,40] x) => (int64[1,1,300,40] y) { a = Conv(x, w) s = ? y = ArgMax<axis=1>(s) }"
ROWS = np.column_stack([np.arange(200) % 3, np.linspace(0.9, 0.2, 200), signed((200, 4), 0, 0, 1)])


@pytest.mark.parametrize("tolerance", ["fp32", "fp16", "int8"])
def test_a_wiped_row_of_labels_never_passes(tolerance):
    rows = (np.arange(300) != 299).astype("float32")[:, None]
    assert_told_apart(LABELS, "Identity(a)", "Mul(a, rows)", {"tolerance": tolerance}, w=(7, 3, 1, 1), rows=rows)


def test_labels_may_differ_where_scores_tie():
    source = model("a", LABELS.replace("?", "Identity(a)"), w=(7, 3, 1, 1))
    (output,) = mconv.convert(source, "b.onnx", precision="fp16").check.outputs
    assert output.verdict == "equivalent" and output.error == 0


def quantised_labels(target_flips, greatest_lead=20):
    """Two samples, in which another class leads. The source's copy flips the labels that lead by less than 6."""
    lead = np.linspace(0.5, greatest_lead, 40)
    scores = [np.stack([50 + sign * lead, 50 + 0 * lead, 0 * lead]) for sign in (1, -1)]
    wanted = [each.argmax(0) for each in scores]
    got, copies = (
        [np.where(flips(lead), 1 - each, each) for each in wanted] for flips in (target_flips, lambda x: x < 6)
    )
    choice = Choice("scores", 0, 1, largest=True, is_output=True, entry_axis=0)
    return compare_selections(wanted, got, Tolerance("int8"), [[each] for each in copies], [(choice, scores)])


def test_a_quantised_label_may_lose_as_much_score_as_that_of_a_copy():
    close, far = quantised_labels(lambda lead: lead < 9), quantised_labels(lambda lead: lead == lead[-1])
    assert (close.is_wrong, close.doubt, far.is_wrong) == (False, "", True)


def test_labels_that_all_tie_are_not_informative():
    assert quantised_labels(lambda lead: lead < 3, greatest_lead=9).doubt


def test_one_wrong_integer_fails():
    text = "(float[1,5000] x) => (int32[1,5000] y) { a = Mul(x, ten) b = Cast<to=6>(a) y = ? }"
    assert_told_apart(text, "Identity(b)", "Add(b, one)", ten=10.0, one=(np.arange(5000) == 77).astype("int32"))


@pytest.mark.parametrize("last", ["Floor(a)", "Cast<to=6>(a)"])
def test_values_at_a_threshold_may_fall_either_way(last):
    text = f"(float[1,40000] x) => (y) {{ a = Mul(x, factor) y = {last} }}"
    check = mconv.check(model("a", text, factor=50.0), model("b", text, factor=50.00002))
    assert check.verdict == "equivalent"


def test_picks_among_equal_scores_are_not_compared():
    text = """(float[1,30] x) => (float[1,3] y) { s = Sign(x) t = ? v, i = TopK(t, k)
        y = GatherElements<axis=1>(x, i) }"""
    weights = {"k": [3], "slope": np.arange(30) * 1e-7}
    first, second = (
        model(name, text.replace("?", op), **weights) for name, op in zip("ab", ("Identity(s)", "Add(s, slope)"))
    )
    check = mconv.check(first, second)
    assert (check.verdict, check.outputs[0].detail) == ("undecided", "picked among tied scores")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(
    "got",
    [ROWS[1:], ROWS[:-1], ROWS[[0, *range(200)]], ROWS[[1, *range(1, 200)]]],
    ids=["best", "last", "twice", "both"],
)
def test_no_detection_may_be_lost_or_doubled(got, precision):
    assert compare_detections(ROWS, got, Tolerance(precision)).is_too_large


def test_detections_are_not_compared_up_to_the_score_at_which_they_are_unstable():
    level = highest_unstable_score(ROWS, [ROWS, ROWS[:-2]], Tolerance())
    assert not compare_detections(ROWS, ROWS[:-1], Tolerance(), level).is_too_large
    assert compare_detections(ROWS, np.delete(ROWS, 150, 0), Tolerance(), level).is_too_large


def test_a_detector_with_another_threshold_is_different(tmp_path):
    def detector(name, threshold):
        (folder := tmp_path / name).mkdir()
        lines = [
            "Input x 0 1 x 0=12 1=9 2=3",
            "Convolution c 1 1 x a 0=16 1=1 6=48",
            f"Yolov3DetectionOutput d 1 1 a y 0=3 1=2 2={threshold} 3=0.45 -23304=4,10.0,14.0,23.0,27.0"
            " -23305=2,0.0,1.0 -23306=1,32.0",
        ]
        return with_weights(folder, lines)

    source = detector("a", 0.2)
    verdicts = [mconv.check(source, other, input_shapes="1,3,9,12").verdict for other in (source, detector("b", 0.22))]
    assert verdicts == ["equivalent", "different"]


def test_a_saturated_score_may_tie_with_a_suppressed_box():
    saturated = np.vstack([[1, 1.0, 0.1, 0.2, 0.5, 0.7], ROWS])
    assert (
        highest_unstable_score(ROWS, [ROWS], Tolerance()) < 0 < 1 <= highest_unstable_score(saturated, [], Tolerance())
    )
