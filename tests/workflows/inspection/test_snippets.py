"""The code that `inspect` prints runs, and computes what the source computes in onnxruntime or OpenVINO."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import mconv
from helpers.commands import mconv_command, refusal
from helpers.decoders import Decoder, calls, source_logits
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, signed
from helpers.snippets import ramp, run_cpp, run_python

pytestmark = pytest.mark.usefixtures("as_users_run_it")
every_format = pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"])
PICTURE = (1, 3, 5, 7)
STEPS = {"mean": [1.5, 3, -2], "scale": [2, 0.5, 3], "reverse_channels": True}


@pytest.fixture(params=["python", pytest.param("cpp", marks=pytest.mark.cpp)])
def run(request):
    def run(path, **options):
        code = mconv.inspect(path, snippet=request.param, **options).snippet
        return {"python": run_python, "cpp": run_cpp}[request.param](code, Path(path))

    return run


def converted(source, suffix, **options):
    return mconv.convert(source, f"it's b{suffix}", check=False, **options).files[0]


def assert_same(results, source, inputs):
    for got, wanted in zip(results, onnxruntime.InferenceSession(source).run(None, inputs), strict=True):
        assert np.ptp(wanted) > 0
        assert_close(got, wanted.ravel())


@every_format
def test_several_inputs_with_ids_and_a_mask(run, suffix):
    inputs = {
        "ids": ramp((1, 5), "int64"),
        "mask": np.ones((1, 5), "int64"),
        "x": ramp((1, 2, 3, 5), "float32"),  # ncnn pads each channel of 15 elements
    }
    body = """e = Gather(table, ids) m = Cast<to=1>(mask) u = Unsqueeze(m, last) kept = Mul(e, u)
        total = ReduceSum(m) words = Div(kept, total) y = Conv(x, w)"""
    source = write_model(Path("a.onnx"), inputs, body, outputs="words y", table=(9, 4), last=[2], w=(3, 2, 1, 1))
    assert_same(run(converted(source, suffix))[0], source, inputs)


@pytest.mark.parametrize("suffix", [".xml", ".onnx"])
def test_other_types_and_values_that_must_not_be_zero(run, suffix):
    inputs = {
        "half": ramp((2, 3), "float16"),
        "bytes": ramp((2, 3), "uint8"),
        "keep": np.ones((2, 3), bool),
        "rate": np.array(16000),
    }
    body = """a = Cast<to=1>(half) b = Cast<to=1>(bytes) c = Mul(a, b) d = Where(keep, c, a)
        is_known = Equal(rate, known) y = Where(is_known, d, b)"""
    source = write_model(Path("a.onnx"), inputs, body, known=16000)
    assert_same(run(converted(source, suffix))[0], source, inputs)


@every_format
def test_state_is_carried(run, suffix):
    inputs = {"x": ramp((1, 2, 3, 5), "float32"), "state": np.zeros((1, 2, 3, 5), "float32")}
    body = "old = Conv(state, w) sum = Add(old, x) state_out = Sin(sum) y = Sub(state_out, old)"
    source = write_model(Path("a.onnx"), inputs, body, outputs="y state_out", w=(2, 2, 1, 1))
    session = onnxruntime.InferenceSession(source)
    for _ in range(8):
        wanted, inputs["state"] = session.run(None, inputs)
    assert_close(run(converted(source, suffix))[0][0], wanted.ravel())


@pytest.mark.cpp
@pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx", None])
def test_a_decoder_generates_in_cpp(suffix):
    source = Decoder().ir(Path("a.xml"))
    path = converted(source, suffix) if suffix else source
    _, tokens = run_cpp(mconv.inspect(path, snippet="cpp").snippet, path)
    for count in (3, 10):
        (feed,) = calls([count], padding=0)
        assert source_logits(source, [feed | {"input_ids": np.array([tokens[:count]])}]).argmax() == tokens[count]


@pytest.fixture
def picture_model(as_users_run_it):
    return write_model(Path("a.onnx"), {"x": signed(PICTURE)}, "y = Conv(x, w)", w=(4, 3, 2, 2))


def normalised(planes):
    mean, scale = (np.float32(STEPS[key]).reshape(3, 1, 1) for key in ("mean", "scale"))
    return {"x": (planes[:, ::-1] - mean) / scale}


def pixels_as_planes():
    return ramp((1, 5, 7, 3), "float32").transpose(0, 3, 1, 2)


@every_format
def test_built_in_preprocessing_is_not_done_twice(run, suffix, picture_model):
    planes = pixels_as_planes() if suffix == ".param" else ramp(PICTURE, "float32")
    assert_same(run(converted(picture_model, suffix, **STEPS))[0], picture_model, normalised(planes))


def test_preprocessing_in_the_application(run, picture_model):
    assert_same(run(converted(picture_model, ".param"), **STEPS)[0], picture_model, normalised(pixels_as_planes()))


def test_the_numbers_of_the_preprocessing_are_shown(picture_model):
    mconv.convert(picture_model, "plain.param", check=False)
    code = mconv_command("inspect plain.param --snippet python --mean 127.5 --scale 2,4,8").stdout
    assert "substract_mean_normalize([127.5, 127.5, 127.5], [0.5, 0.25, 0.125])" in code
    mconv.convert(picture_model, "first.param", check=False, mean=127.5, scale=[2, 4, 8])
    assert mconv.convert("first.param", "raw.param").inputs[0].name == "x"
    code = mconv.inspect("raw.param", snippet="cpp").snippet
    assert "do not call substract_mean_normalize" in code and "norm 0.5, 0.25, 0.125" in code
    assert "would get it twice" in refusal("inspect raw.param --snippet cpp --scale 255", 2)
    assert "gets it twice" in mconv.convert("raw.param", "twice.param", check=False, scale=255).notes[0]
    assert "It does what" not in mconv.inspect("twice.param", snippet="cpp").snippet


def test_a_snippet_that_would_not_run_is_refused(picture_model):
    assert "cannot cut it" in refusal("inspect a.onnx --snippet python --output-tensor y", 2)
    assert "only as [1, 3, 5, 7]" in refusal("inspect a.onnx --snippet python --input-shape 1,3,8,8", 2)
    assert "does no preprocessing" in refusal("inspect a.onnx --snippet python --mean 3", 2)
    assert "only in a snippet" in refusal("inspect a.onnx --mean 3", 2)
    for suffix in (".param", ".xml"):
        (path,) = mconv.convert(picture_model, f"{suffix[1:]}/b{suffix}", check=False).files[:1]
        path.write_text(f"My model\n{path.read_text()}")
        assert "needs repairs" in refusal(f"inspect {path} --snippet python")
    write_model(Path("last.onnx"), {"x": signed((1, 5, 7, 3))}, "y = Abs(x)")
    mconv.convert("last.onnx", "last.param", check=False)
    assert "needs channels, height and width" in refusal("inspect last.param --snippet cpp --mean 1,2,3", 2)
