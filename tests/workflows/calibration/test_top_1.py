"""The best class, which is what the user of a classifier cares about."""

from pathlib import Path

import numpy as np
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import run, run_converted, signed

pytestmark = pytest.mark.usefixtures("in_own_folder")
SAMPLES, WEIGHTS = signed((60, 1, 32)), signed((32, 10), 1) / 8


def scores(name, weights, offset=-40):
    body, weights = "m = MatMul(x, w) y = Add(m, offset)", {"w": weights, "offset": np.float32(offset)}
    return write_model(Path(name), {"x": SAMPLES[0]}, body, **weights)


def test_a_shared_offset_does_not_flatter_the_cosine():
    other = WEIGHTS + signed((32, 10), 2) / 40
    check = mconv.check(scores("a.onnx", WEIGHTS), scores("b.onnx", other), inputs={"x": SAMPLES}, tolerance="int8")
    want, got = SAMPLES[:, 0] @ WEIGHTS, SAMPLES[:, 0] @ other
    a, b = (side - want.mean(1, keepdims=True) for side in (want, got))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert check.verdict == "different" and check.outputs[0].cosine == pytest.approx(cosines.min(), abs=1e-4)


@pytest.mark.parametrize("classes", [2, 10])
def test_the_share_decides_and_names_its_samples(classes):
    weights = WEIGHTS[:, :classes]
    other = weights + signed((32, classes), 2) / 20
    agreed = int(((SAMPLES @ weights).argmax(-1) == (SAMPLES @ other).argmax(-1)).sum())
    pair, options = (scores("a.onnx", weights), scores("b.onnx", other)), {"inputs": {"x": SAMPLES}, "min_cosine": 0}
    check = mconv.check(*pair, min_top_1=agreed / 60, **options)
    assert check.verdict == "equivalent" and f"top-1 agrees on {agreed} of 60" in str(check.outputs[0].ranking)
    assert mconv.check(*pair, min_top_1=(agreed + 0.5) / 60, **options).verdict == "different"


def test_without_class_scores_there_is_no_verdict():
    source = write_model(Path("a.onnx"), {"x": signed((1, 3, 4, 5))}, "y = Tanh(x)")
    assert "no output holds class scores" in mconv.check(source, source, min_top_1=0.9).reason


@pytest.mark.parametrize("name", ["b.param", "b.onnx", "b.xml"])
def test_int8_keeps_layers_in_float_until_the_share_is_met(name):
    """Two classes are nearly alike, so that the last layer's rounding decides between them."""
    last = signed((32, 10), 3) / 4
    last[:, 1] = last[:, 0] + np.resize([1, -1], 32) / 2000
    body = "a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) d = Relu(c) e = MatMul(d, w3) y = Add(e, lead)"
    weights = {"w1": signed((32, 32), 1) / 4, "w2": signed((32, 32), 2) / 4, "lead": np.float32([9, 9, *[0] * 8])}
    source = write_model(Path("a.onnx"), {"x": SAMPLES[0]}, body, w3=last, **weights)

    def share(**options):
        conversion = mconv.convert(source, name, precision="int8", calibrate={"x": SAMPLES}, **options)
        pairs = (
            (run(source, [x], [mconv.Port("x", x.shape, "float32")])[0], run_converted(conversion, [x])[0])
            for x in SAMPLES
        )
        return np.mean([want.argmax() == got.argmax() for want, got in pairs])

    assert share() < 0.85 <= share(min_top_1=0.85)
