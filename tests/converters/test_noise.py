"""Random ops stay random, or become inputs in ncnn. The check gives both sides the same noise."""

import numpy as np
import openvino
import pytest

import mconv
from helpers.checking import model
from helpers.onnx_models import SUFFIXES
from helpers.runtimes import assert_close, run_converted, signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")

KINDS = """(float[1,L] x) => (float[1,L] a, float[1,L] b, float[1,L] c) {
    n = RandomNormalLike<mean=1.0, scale=2.0>(x) m = RandomNormalLike(x) u = RandomUniformLike<low=-1.0, high=3.0>(x)
    a = Add(x, n) b = Mul(x, m) c = Sub(x, u) }"""
IN_A_LOOP = """(float[1,4] x) => (float[1,4] y) { y = Loop(three, "", x) <body = b (int64 i, bool c, float[1,4] h)
    => (bool go, float[1,4] next) { go = Identity(c) n = RandomNormal<shape=[1,4]>()
    s = Add(h, n) next = Tanh(s) }> }"""
CHOICES = """(float[2,5] x) => (int64[2,40] y, float[2,5] z) {
    y = Multinomial<sample_size=40, dtype=7>(x) p = Sigmoid(x) heads = Bernoulli(p) z = Add(x, heads) }"""


@pytest.mark.parametrize("to", ["onnx", "ir"])
def test_noise_keeps_its_distribution(to):
    conversion = mconv.convert(model("source", KINDS), to + SUFFIXES[to], check=False)
    a, b, c = (result[0] for result in run_converted(conversion, [np.ones((1, 40_000), "float32")]))
    np.testing.assert_allclose([a.mean(), a.std(), b.mean(), b.std()], [2, 2, 0, 1], atol=0.06)
    np.testing.assert_allclose([(np.abs(b) < 1).mean(), c.min(), c.max(), c.mean()], [0.683, -2, 2, 0], atol=0.04)
    assert np.abs(np.corrcoef([a, b, c]) - np.eye(3)).max() < 0.04


def test_noise_of_a_fixed_shape_is_new_on_each_call():
    conversion = mconv.convert(model("source", KINDS), "fixed.xml", check=False, input_shapes="1,8")
    compiled, x = openvino.Core().compile_model(conversion.files[0], "CPU"), signed((1, 8))
    first, second = ([result.copy() for result in compiled([x]).values()] for _ in range(2))
    assert not any(map(np.array_equal, first, second))


def test_in_ncnn_the_noise_is_fed():
    conversion = mconv.convert(model("source", KINDS), to="ncnn", check=False)
    assert [port.name for port in conversion.inputs] == ["x", "noise", "noise_1", "noise_2"]
    assert any('standard normal noise on each call to "noise", "noise_1"' in note for note in conversion.notes)
    x, n, m, u = (signed((7,), seed) for seed in range(4))
    for got, want in zip(run_converted(conversion, [x, n, m, u]), (x + 1 + 2 * n, x * m, x + 1 - 4 * u)):
        assert_close(got, want)


@pytest.mark.parametrize("to", SUFFIXES)
def test_the_check_tells_models_with_noise_apart(to):
    source = model("source", KINDS)
    conversion = mconv.convert(source, to + SUFFIXES[to])
    assert conversion.check.verdict == "equivalent"
    for right, wrong in (("scale=2.0", "scale=2.1"), ("Mul(x, m)", "Mul(x, n)")):
        other = model("other", KINDS.replace(right, wrong))
        assert mconv.check(other, conversion.files[0]).verdict == "different"
    assert mconv.check(source, conversion.files[0]).verdict == "equivalent"


@pytest.mark.parametrize(("text", "to"), [(IN_A_LOOP, "ncnn"), (IN_A_LOOP, "ir"), (CHOICES, "ir")])
def test_noise_in_loops_and_choices(text, to):
    conversion = mconv.convert(model("source", text, three=3), to + SUFFIXES[to])
    assert conversion.check.verdict == "equivalent"
    assert len(conversion.inputs) == (4 if to == "ncnn" else 1)


def test_openvino_noise_is_read():
    written = mconv.convert(model("source", KINDS), "first.xml", check=False)
    assert mconv.convert(written.files[0], "back.onnx").check.verdict == "equivalent"


def test_a_model_without_inputs_draws_new_noise_or_is_refused():
    text = "() => (float[8] y) { n = RandomNormal<shape=[8], mean=1.0>() y = %s(k, n) }"
    compiled = openvino.Core().compile_model(
        mconv.convert(model("a", text % "Mul", k=2.0), "a.xml", check=False).files[0], "CPU"
    )
    assert not np.array_equal(*(compiled([])[0].copy() for _ in range(2)))
    with pytest.raises(mconv.ModelError, match="only once"):
        mconv.convert(model("b", text % "Sub", k=2.0), "b.xml", check=False)
