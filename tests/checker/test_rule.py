"""Nothing excuses an element but its own evidence, and each output has the precision of its own ancestors."""

import numpy as np
import pytest

import mconv
from helpers.checking import assert_told_apart, model
from helpers.commands import mconv_command
from helpers.runtimes import signed
from mconv.checker.compare.systematic import systematic_error

pytestmark = pytest.mark.usefixtures("as_users_run_it")


def test_tied_picks_keep_their_values():
    """On large inputs all scores are 1. Only there is the limit of 9 reached."""
    text = """(float[24,5] x) => (float[24,5] y) { m = ReduceMax<axes=[1], keepdims=0>(x) s = Sigmoid(m)
        v, i = TopK(s, k) r = ? y = Gather(r, i) }"""
    assert_told_apart(text, "Identity(x)", "Min(x, nine)", k=[24], nine=9.0)


def test_made_up_inputs_do_not_stand_in_for_the_users():
    source = model("a", "(float[3,7] x) => (float[3,7] y) { y = Relu(x) }")
    check = mconv.check(source, source, inputs={"x": -1 - np.abs(signed((4, 3, 7)))})
    assert check.verdict == "undecided" and "give others with --input" in check.reason


def test_a_nan_of_the_target_alone_fails_beside_an_overflow():
    text = "(float[2,9] x) => (float[4,9] y) { e = Exp(x) d = Sub(limit, x) ? y = Concat<axis=0>(e, r) }"
    _, failed = assert_told_apart(text, "r = Abs(d)", "s = Sqrt(d) r = Mul(s, s)", limit=200.0)
    assert "NaN" in failed.outputs[0].detail


def test_a_quantiser_loosens_only_what_follows_it():
    text = """(float[5,11] x) => (float[5,11] rough, float[5,11] y) { t = Tanh(x) y = Mul(t, ?)
        q = QuantizeLinear(t, scale) rough = DequantizeLinear(q, scale) }"""
    passed, failed = assert_told_apart(text, "one", "more", scale=0.01, one=1.0, more=1.01)
    assert [output.limit for output in passed.outputs] == [0.02, 0.001]
    assert [output.verdict for output in failed.outputs] == ["equivalent", "different"]


def test_a_target_with_fp16_weights_needs_no_tolerance():
    text = "(float[3,40] x) => (float[3,50] y, float[3,40] z) { w32 = Cast<to=1>(w) y = MatMul(x, w32) z = Neg(x) }"
    weights = signed((40, 50))
    check = mconv.check(model("a", text, w=weights), model("b", text, w=weights.astype("float16")))
    assert check.verdict == "equivalent" and [output.limit for output in check.outputs] == [0.02, 0.001]
    assert "fp16" in " ".join(check.exercised + check.warnings)


def test_a_reference_holds_the_noise_of_its_source():
    text = "(float[30,6] x) => (float[30,6] y) { f = Mul(x, fast) c = Cos(f) n = Mul(c, amount) y = Add(x, n) }"
    source, noisy = (model(name, text, fast=3e5, amount=amount) for name, amount in (("a", 0.0), ("b", 0.05)))
    mconv.check(source, save_reference="a.npz")
    assert [mconv.check("a.npz", target).verdict for target in (source, noisy)] == ["equivalent", "different"]


LOG_ENERGY = "(float[2,90] x) => (y) { p = Mul(x, x) m = ReduceMean<axes=[1]>(p) a = Add(m, ?) y = Log(a) }"
SHARES = "(float[2,90] x) => (y) { m = ReduceL1<axes=[1]>(x) d = ? y = Div(x, d) }"


@pytest.mark.parametrize(
    ("inputs", "text", "right", "wrong"),
    [
        ("quiet", LOG_ENERGY, "tiny", "small"),
        ("silence", SHARES, "Max(m, tiny)", "Abs(m)"),
        ("sizes", "(float[B,6] x) => (y) { y = Slice(x, start, ?, start) }", "far", "three"),
        ("sizes", "(float[1,T,6] x) => (y) { y = Slice(x, start, ?, second) }", "far", "thousand"),
    ],
    ids=["quiet", "silence", "batch", "length"],
)
def test_ordinary_inputs_are_tried(text, right, wrong, inputs):
    sizes = {"start": [0], "second": [1], "three": [3], "thousand": [1000], "far": [2**31]}
    _, failed = assert_told_apart(text, right, wrong, tiny=1e-12, small=1e-5, **sizes)
    assert inputs in failed.outputs[0].detail


def test_openvino_is_the_reference_where_onnxruntime_has_no_kernel():
    source = model("a", "(int16[4,7] x) => (int16[4,7] y) { y = Relu(x) }")
    check = mconv.convert(source, "b.xml").check
    assert check.verdict == "equivalent" and "OpenVINO's result for it is the reference" in check.warnings[0]


def test_details_are_shown_only_on_request():
    model("a", "(float[N,6] x) => (float[N,6] y) { y = Mul(x, gains) }", gains=[1.0, 0, 2, 3, -4, 5])
    quiet, verbose = (mconv_command(f"check a.onnx a.onnx {flag}").output for flag in ("", "--verbose"))
    assert "stay constant" in verbose and "stay constant" not in quiet


def test_a_few_values_at_a_threshold_excuse_no_others():
    text = "(float[1,700] x) => (float[1,700] y) { q = Mul(x, half) ? }"
    assert_told_apart(text, "y = Round(q)", "d = Sub(q, half) y = Ceil(d)", half=0.5)


def test_an_error_that_all_perturbed_copies_share_stands_out_from_noise():
    rng = np.random.default_rng(0)
    want, fault = signed((5, 2, 6, 40, 30)), 0.1 * rng.standard_normal((2, 6, 40, 30))
    noisy = want + 0.1 * rng.standard_normal(want.shape)
    assert systematic_error(want, noisy, 0.02).error == 0
    assert systematic_error(want, noisy + fault, 0.02).error == pytest.approx(0.1 / want.std(), rel=0.1)
    assert systematic_error(want + 20, noisy + fault + 20, 0.02).is_too_large  # an offset hides nothing
