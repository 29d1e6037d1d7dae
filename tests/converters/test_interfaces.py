"""A conversion keeps every output in its place, and every input that has a default."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted, signed

X = signed((1, 6))
LEVEL = np.float32([0.5])


def session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def names(ports):
    return [port.name for port in ports]


def assert_outputs_survive_ncnn(source, outputs):
    there = mconv.convert(source, source.with_name("there.param"), check=False)
    back = mconv.convert(there.files[0], source.with_name("back.onnx"), input_shapes={"x": X.shape}, check=False)
    assert names(there.outputs) == names(back.outputs) == outputs
    for conversion in (there, back):
        for got, want in zip(run_converted(conversion, [X]), session(source).run(None, {"x": X}), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("outputs", [*itertools.permutations(["features", "scores", "y"])], ids=" ".join)
def test_outputs_that_feed_layers_survive_ncnn_in_their_order(outputs, tmp_path):
    body = "features = Tanh(x) scores = MatMul(features, w) y = Softmax(scores)"
    source = write_model(tmp_path / "m.onnx", {"x": X}, body, outputs=" ".join(outputs), w=(6, 4))
    assert_outputs_survive_ncnn(source, list(outputs))


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Tanh(x) twin = Identity(y)", "twin y"),
        ("copy = Identity(x) y = Tanh(x)", "y copy"),
        ("fixed = Identity(w) y = Add(x, w)", "fixed y"),
        ("a, unused, b = Split<axis=1>(x) y = Tanh(a)", "b y"),
        ("a, b = Split<axis=1>(x)", "b a"),
    ],
)
def test_outputs_without_a_layer_of_their_own_survive_ncnn(body, outputs, tmp_path):
    source = write_model(tmp_path / "m.onnx", {"x": X}, body, outputs=outputs, w=(1, 6))
    assert_outputs_survive_ncnn(source, outputs.split())


def with_defaults(folder, body, listed, **weights):
    return write_model(folder / "m.onnx", {"x": X} | {name: weights[name] for name in listed}, body, **weights)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_an_input_with_a_default_can_be_fed_or_left_out(precision, tmp_path):
    body = "h = MatMul(x, w) twice = Add(level, level) y = Sub(h, twice)"
    source = with_defaults(tmp_path, body, ["level"], level=LEVEL, w=(6, 4))
    conversion = mconv.convert(source, tmp_path / "out.onnx", precision=precision)
    assert (conversion.status, conversion.notes) == ("ok", [])
    for feeds in ({"x": X}, {"x": X, "level": np.float32([-3])}):
        got, want = (session(path).run(None, feeds)[0] for path in (conversion.files[0], source))
        assert_close(got, want, 1e-4 if precision == "keep" else 2e-3)


@pytest.mark.parametrize("target", ["out.xml", "out.param"])
def test_other_formats_fix_a_default_and_say_so(target, tmp_path):
    source = with_defaults(tmp_path, "y = Sub(x, level)", ["level"], level=LEVEL)
    fixed = mconv.convert(source, tmp_path / target, check=False)
    assert any('"level"' in note and "--input-tensor" in note for note in fixed.notes)
    assert_close(run_converted(fixed, [X])[0], X - 0.5)
    fed = mconv.convert(source, tmp_path / target, input_tensors=["level"])
    assert (fed.status, names(fed.inputs)) == ("ok", ["level", "x"])
    assert_close(run_converted(fed, [np.float32([-3]), X])[0], X + 3)


def test_only_the_default_that_must_be_constant_is_fixed(tmp_path):
    body = "h = Sub(x, level) y = Unsqueeze(h, axes)"
    source = with_defaults(tmp_path, body, ["axes", "level"], axes=np.int64([1]), level=LEVEL)
    conversion = mconv.convert(source, tmp_path / "out.onnx", check=False)
    assert names(onnx.load(conversion.files[0]).graph.input) == ["x", "level"]
    assert ['"axes"' in note and '"level"' not in note for note in conversion.notes] == [True]
    assert_close(session(conversion.files[0]).run(None, {"x": X, "level": np.float32([-3])})[0], X + 3)


@pytest.mark.parametrize(("version", "note_count"), [(3, 0), (8, 1)])
def test_weights_that_are_listed_as_inputs_become_constants(version, note_count, tmp_path):
    """Before IR version 4 they had to be listed, and could not be fed."""
    source = with_defaults(tmp_path, "h = MatMul(x, w) y = Add(h, b)", "wb", w=signed((6, 4), 1), b=signed((4,), 2))
    model = onnx.load(source)
    model.ir_version = version
    onnx.save(model, source)
    conversion = mconv.convert(source, tmp_path / "out.onnx", check=False)
    assert names(onnx.load(conversion.files[0]).graph.input) == ["x"]
    assert ['"w", "b"' in note for note in conversion.notes] == [True] * note_count
    assert_close(run_converted(conversion, [X])[0], session(source).run(None, {"x": X})[0])
