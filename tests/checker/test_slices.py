"""Each part of an output is judged at its own scale, and each output alone."""

import numpy as np
import pytest

import mconv
from helpers.checking import assert_told_apart, model
from helpers.onnx_models import write_model
from helpers.runtimes import signed
from mconv.checker.inputs.perturbation import Perturbations
from mconv.checker.specs import InputSpec, Tolerance

pytestmark = pytest.mark.usefixtures("as_users_run_it")
HEAD = """(float[1,3,9,14] x) => (float[1,C,9,14] y) {
    a = Conv(x, wa) b = Sigmoid(a) boxes = Mul(b, pixels) c = Conv(x, wc, bias) s = Sigmoid(c) t = ?
    y = Concat<axis=1>(boxes, t) }"""


def head_weights(classes):
    bias, order = np.full(classes, -5.0), np.roll(np.arange(classes), 1)
    return {"wa": (4, 3, 1, 1), "wc": (classes, 3, 1, 1), "bias": bias, "pixels": 2000.0, "order": order, "half": 0.5}


@pytest.mark.parametrize("tolerance", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("classes", "wrong"), [(1, "Sub(s, s)"), (30, "Sub(s, s)"), (30, "Relu(c)")])
def test_scores_do_not_hide_behind_boxes(classes, wrong, tolerance):
    assert_told_apart(HEAD, "Identity(s)", wrong, {"tolerance": tolerance}, **head_weights(classes))


@pytest.mark.parametrize("wrong", ["Gather<axis=1>(s, order)", "Mul(s, half)"])
def test_the_report_names_the_slice(wrong):
    _, failed = assert_told_apart(HEAD, "Identity(s)", wrong, **head_weights(30))
    assert "of axis 1, on values from -1 to 1" in failed.outputs[0].detail


@pytest.mark.parametrize("tolerance", ["fp32", "fp16"])
def test_features_do_not_hide_behind_an_outlier(tolerance):
    text = "(float[1,12] x) => (float[1,40] y) { a = MatMul(x, w) b = ?(a) y = Add(b, outlier) }"
    outlier = 3e4 * (np.arange(40) == 7)
    assert_told_apart(text, "Identity", "Relu", {"tolerance": tolerance}, w=(12, 40), outlier=outlier)


@pytest.mark.parametrize("options", [{"tolerance": "int8"}, {"min_cosine": 0.99}])
def test_a_dead_channel_does_not_hide_under_the_cosine(options):
    text = "(float[1,3,10,13] x) => (float[1,300,10,13] y) { a = Conv(x, w) y = ? }"
    alive = (np.arange(300) != 41).astype("float32").reshape(-1, 1, 1)
    assert_told_apart(text, "Identity(a)", "Mul(a, alive)", options, w=(300, 3, 1, 1), alive=alive)


def test_a_quantised_source_is_held_to_its_own_noise():
    text = """(float[1,3,20,26] x) => (float[1,40,18,24] y) {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) a = Conv(d, w) y = ? }"""
    gains = np.where(np.arange(40) == 3, 0.7, 1).reshape(-1, 1, 1)
    assert_told_apart(text, "Identity(a)", "Mul(a, gains)", step=0.01, zero=np.int8(0), w=(40, 3, 3, 3), gains=gains)


@pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"])
def test_rounded_weights_pass_in_slices_near_zero(suffix):
    """Of many features some are nearly 0 by chance, or barely switched on, and are then far off at their own scale."""
    text = "(float[1,64] x) => (float[1,3000] y, float[1,3000] z) { y = Gemm(x, w, b) z = Relu(y) }"
    assert mconv.convert(model("a", text, w=(64, 3000), b=(3000,)), f"b{suffix}", precision="fp16").status == "ok"


def test_rounded_weights_pass_where_no_input_can_be_perturbed():
    text = "(int64[1,5] ids) => (float[1,900] y) { e = Gather(w, ids) y = ReduceMean<axes=[1], keepdims=0>(e) }"
    assert mconv.convert(model("a", text, w=(50, 900)), "b.xml", precision="fp16").status == "ok"


def test_a_saturated_output_is_moved_by_other_inputs():
    text = "(float[1,20] x) => (float[1,50] y, float[1,20] z) { a = Gemm(x, ?, b) y = Softmax(a) z = Neg(x) }"
    weights = {"w": signed((20, 50), 1) / 20, "v": signed((20, 50), 2) / 20, "b": 25.0 * (np.arange(50) == 3)}
    assert_told_apart(text, "w", "v", **weights)


def test_an_output_that_nothing_moves_is_undecided_beside_a_live_one():
    text = "(float[1,20] x) => (float[1,20] y, float[1,20] z) { a = Tanh(x) c = Add(a, b) y = Softmax(c) z = Neg(x) }"
    source = model("a", text, b=40.0 * (np.arange(20) == 3))
    check = mconv.check(source, source)
    assert [output.verdict for output in check.outputs] == ["undecided", "equivalent"] and check.verdict == "undecided"


def test_a_constant_label_passes_only_beside_its_own_scores():
    text = "(float[1,6] x) => (int64[1,1] label, float[1,4] y) { s = Gemm(x, w, b) label = ArgMax<axis=1>(s) y = ? }"
    for scores, verdict in (("Identity(s)", "equivalent"), ("MatMul(x, w)", "undecided")):
        source = model("a", text.replace("?", scores), w=(6, 4), b=[0, 0, 9e3, 0])
        assert mconv.check(source, source).verdict == verdict


def test_a_fault_below_the_noise_of_a_quantised_source_is_found():
    """The target's inputs to a coarse quantiser are a little off, so its values tip in other places."""
    text = """(float[1,3,30,36] x) => (y) { t = Sin(x) a = Conv(t, w) b = Add(a, shift) c = Mul(b, fast) s = Sin(c)
        q = QuantizeLinear(s, step, zero) d = DequantizeLinear(q, step, zero) n = Mul(d, small)
        e = Add(a, n) f = Mul(e, gain) y = Add(f, offset) }"""
    weights = {"w": (8, 3, 3, 3), "fast": 3000.0, "step": 0.01, "zero": np.int8(0), "small": 0.1, "gain": 1.0}
    source = model("a", text, **weights, shift=0.0, offset=0.0)
    noisy, biased = (model(name, text, **weights, shift=1e-3, offset=by) for name, by in (("b", 0.0), ("c", 0.12)))
    assert mconv.check(source, noisy).verdict == "equivalent"
    assert "systematic" in mconv.check(source, biased).outputs[0].detail


def test_overflow_is_not_warned_of_for_a_range_that_the_model_need_not_be_meant_for():
    text = "(float[1,30] x) => (y) { a = MatMul(x, w) y = Mul(a, a) }"
    warnings = [
        mconv.convert(model("a", text, w=signed((30, 9)) * gain), "b.xml", precision="fp16").check.warnings
        for gain in (1, 100)
    ]
    assert not warnings[0] and "pass fp16's limit" in warnings[1][0]


def test_a_quantised_source_is_perturbed_until_every_sample_moves():
    """The first sample lies at a threshold, and the second so far from one that 1% flips nothing."""
    samples = [[np.full((1, 40), value, "float32")] for value in (2.5, 2.0)]

    def run(sequences, seed=0):
        return [[np.round(case[0])] for (case,) in sequences]

    sequences, specs = [[case] for case in samples], [InputSpec("x", (1, 40), "float32")]
    perturbations = Perturbations(run, sequences, run(sequences), specs)
    for copy in perturbations.outputs(Tolerance("int8"), 2):
        assert all((moved[0] != np.round(sample[0])).any() for moved, sample in zip(copy, samples))


def test_one_token_raises_no_alarm_in_fp16(tmp_path):
    body = "e = Gather(table, ids) y = MatMul(e, w)"
    source = write_model(tmp_path / "a.onnx", {"ids": np.zeros((1, 1), "int64")}, body, table=(9, 64), w=(64, 4000))
    assert mconv.convert(source, tmp_path / "b.onnx", precision="fp16").status == "ok"


@pytest.mark.parametrize("seed", [0, 1])
def test_a_fault_below_the_noise_of_a_few_quantised_scores_is_found(seed):
    text = """(float[1,24] x) => (y) { t = Sin(x) a = MatMul(t, w) b = Add(a, shift) c = Mul(b, fast) s = Sin(c)
        q = QuantizeLinear(s, step, zero) d = DequantizeLinear(q, step, zero) n = Mul(d, small)
        e = Add(a, n) y = Add(e, offset) }"""
    weights = {"w": (24, 10), "fast": 3000.0, "step": 0.01, "zero": np.int8(0), "small": 0.2}
    source = model("a", text, **weights, shift=0.0, offset=0.0)
    noisy, biased = (model(name, text, **weights, shift=1e-3, offset=by) for name, by in (("b", 0.0), ("c", 0.2)))
    assert mconv.check(source, noisy, seed=seed).verdict == "equivalent"
    assert "systematic" in mconv.check(source, biased, seed=seed).outputs[0].detail


def test_a_fault_below_the_noise_of_quantised_labels_is_found():
    """The fault favours one class by less than the noise moves the scores, so each label that it changes is tied."""
    text = """(float[1,3,60,70] x) => (y) { t = Sin(x) a = Conv(t, w) b = Add(a, shift) c = Mul(b, fast) s = Sin(c)
        q = QuantizeLinear(s, step, zero) d = DequantizeLinear(q, step, zero) n = Mul(d, small)
        e = Add(a, n) f = Add(e, offset) y = ArgMax<axis=1>(f) }"""
    weights = {"w": (3, 3, 1, 1), "fast": 3000.0, "step": 0.01, "zero": np.int8(0), "small": 0.1}
    source = model("a", text, **weights, shift=0.0, offset=0.0)
    noisy, biased = (
        model(name, text, **weights, shift=1e-3, offset=np.reshape([by, 0.0, 0.0], (3, 1, 1)))
        for name, by in (("b", 0.0), ("c", 0.15))
    )
    assert mconv.check(source, noisy).verdict == "equivalent"
    assert "systematic" in mconv.check(source, biased).outputs[0].detail


def test_a_map_of_one_label_does_not_make_the_perturbation_grow():
    sequences = [[[np.full((1, 20, 20), value, "float32")]] for value in (2.5, 2.0)]

    def run(sequences, seed=0):
        return [[np.round(case[0] + np.eye(20) * (case[0] > 2.4)).astype("int64")] for (case,) in sequences]

    perturbations = Perturbations(run, sequences, run(sequences), [InputSpec("x", (1, 20, 20), "float32")])
    for changed, _ in perturbations.with_inputs(Tolerance("int8"), 2):
        assert np.abs(changed[1][0][0] - 2).max() < 0.05
