"""int8 and int4 weights stay compressed, and run on the kernels that the runtimes have for them."""

import re
from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest

import mconv
from helpers.decoders import Decoder, calls, source_logits, target_logits
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole
from mconv.converters.ncnn.ops import compressed
from mconv.workflows.conversion import rounding


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")

    @cache
    def make(weights):
        path = Decoder("gpt2", weights).ir(folder / f"{weights}.xml")
        return path, source_logits(path, calls())

    return make


def size_ratio(conversion, path):
    return conversion.files[-1].stat().st_size / path.with_suffix(".bin").stat().st_size


def ops_as_run(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(("suffix", "max_size"), [(".onnx", 1.2), (".param", 2.1)])
def test_a_decoder_gets_the_fast_kernels(weights, suffix, max_size, source, tmp_path):
    path, wanted = source(weights)
    conversion = mconv.convert(path, tmp_path / f"out{suffix}", check=False)
    assert any("--compressed-weights exact" in note for note in conversion.notes)
    assert size_ratio(conversion, path) < max_size
    assert_close(target_logits(conversion, calls()), wanted, tolerance=0.05)  # 8-bit activations
    if suffix == ".onnx":
        found = ops_as_run(conversion.files[0])
        assert (found["MatMulNBits"], found["DequantizeLinear"], found["MatMul"]) == (13, 0, 0)
    else:
        whole_rows = re.findall(r" 9=(\d+) .* 18=800 22=\1\b", conversion.files[0].read_text())
        assert len(whole_rows) == 13 and conversion.oldest_release == 20261020


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(("suffix", "opset"), [(".onnx", None), (".onnx", 17), (".param", None)])
def test_exact_keeps_float_arithmetic(weights, suffix, opset, source, tmp_path):
    path, wanted = source(weights)
    conversion = mconv.convert(path, tmp_path / f"out{suffix}", compressed_weights="exact", opset=opset, check=False)
    assert_close(target_logits(conversion, calls()), wanted)
    needs_vendor_op = (weights, suffix, opset) == ("int4", ".onnx", None)
    assert any("MatMulNBits" in note for note in conversion.notes) == needs_vendor_op
    assert (b"com.microsoft" in conversion.files[0].read_bytes()) == needs_vendor_op


def test_an_old_release_of_ncnn_gets_fp16(source, tmp_path):
    path, wanted = source("int8")
    conversion = mconv.convert(path, tmp_path / "out.param", ncnn_release=20260113, check=False)
    assert any("stored as fp16" in note for note in conversion.notes)
    assert_close(target_logits(conversion, calls()), wanted, tolerance=3e-3)


LEVELS = whole((14, 96), 0, 256, "uint8")
STORED = {
    "rows, asymmetric": ("a = Cast<to=1>(q) c = Sub(a, z) m = Mul(c, s) w = Transpose(m)", LEVELS, (14, 1), 100),
    "columns, signed": ("a = Cast<to=1>(q) w = Mul(s, a)", LEVELS.T.astype("int8"), (14,), None),
    "groups of columns": (
        "a = Cast<to=1>(q) c = Sub(a, z) m = Mul(c, s) w = Reshape(m, shape)",
        LEVELS.reshape(3, 32, 14), (3, 1, 14), 131,
    ),
    "one scale": ("w = DequantizeLinear(q, s)", LEVELS.T.copy(), (), None),
}  # fmt: skip


@pytest.mark.parametrize("suffix", [".onnx", ".param"])
@pytest.mark.parametrize("form", STORED)
def test_any_model_gets_the_fast_kernels_on_request(form, suffix, tmp_path):
    body, levels, shape, zero = STORED[form]
    constants = {"q": levels, "s": signed(shape, 3) / 100, "z": np.float32(zero or 0), "shape": np.array([96, 14])}
    x = signed((2, 5, 96))
    path = write_model(tmp_path / "a.onnx", {"x": x}, f"{body} y = MatMul(x, w)", **constants)
    (wanted,) = run(path, [x], [mconv.Port("x", x.shape, "float32")])
    usual = mconv.convert(path, tmp_path / f"usual{suffix}", check=False)
    assert not any("round" in note for note in usual.notes)
    fast = mconv.convert(path, tmp_path / f"fast{suffix}", compressed_weights="fast", check=False)
    assert any("round" in note for note in fast.notes)
    assert_close(run_converted(fast, [x])[0], wanted, tolerance=0.02 if suffix == ".param" else 1e-5)


def test_blocks_that_fit_int8_are_exact_and_are_read_back(tmp_path):
    levels, scales = whole((18, 64), 30, 200, "uint8"), signed((18, 1)) / 100
    scales[2] = 0
    x, body = signed((3, 64)), "a = Cast<to=1>(q) c = Sub(a, z) w = Mul(c, s) y = Gemm<transB=1>(x, w)"
    path = write_model(tmp_path / "a.onnx", {"x": x}, body, q=levels, s=scales, z=np.float32(100))
    blocks = mconv.convert(path, tmp_path / "b.param", compressed_weights="fast", check=False)
    assert " 18=800" in blocks.files[0].read_text()
    back = mconv.convert(blocks.files[0], tmp_path / "c.onnx", check=False)
    assert_close(run_converted(back, [x])[0], x @ ((levels - 100.0) * scales).T, tolerance=1e-6)


@pytest.mark.parametrize("suffix", [".onnx", ".param"])
def test_the_check_runs_float_arithmetic_and_then_the_kernels(suffix, source, tmp_path):
    path = source("int4")[0]
    conversion = mconv.convert(path, tmp_path / f"out{suffix}")
    (output,) = conversion.check.outputs
    assert conversion.status == "ok" and "float arithmetic first" in conversion.check.exercised[0]
    assert output.cosine < 1 - 1e-6, "the kernels have not run"
    assert sorted(tmp_path.iterdir()) == sorted(conversion.files)
    assert mconv.check(path, conversion.files[0]).verdict == "equivalent"


def test_a_fault_below_the_noise_of_the_kernels_is_caught(source, tmp_path, monkeypatch):
    monkeypatch.setattr(mconv.ir.ops.Attention, "scale", property(lambda node: 0.49, lambda *_: None), raising=False)
    with pytest.raises(mconv.NotEquivalentError, match="logits"):
        mconv.convert(source("int8")[0], tmp_path / "out.param")


def test_a_fault_in_the_blocks_is_caught(source, tmp_path, monkeypatch):
    monkeypatch.setattr(compressed, "_INT8_MAX", 200)  # they overflow
    with pytest.raises(mconv.NotEquivalentError, match="logits"):
        mconv.convert(source("int8")[0], tmp_path / "out.param", compressed_weights="fast")
    conversion = mconv.convert(source("int8")[0], tmp_path / "out.param")  # its own choice is mconv's to undo
    assert conversion.status == "ok" and any("keep float arithmetic" in note for note in conversion.notes)


def test_the_fallback_is_the_same_as_asking_for_exact_weights(source, tmp_path, monkeypatch):
    path = source("int4")[0]
    mconv.convert(path, tmp_path / "asked.onnx", compressed_weights="exact", check=False)
    monkeypatch.setattr(rounding, "as_users_run_it", lambda plan, first: plan)  # with the tolerance of floats
    conversion = mconv.convert(path, tmp_path / "fallen.onnx")
    assert any("check failed on the kernels" in note for note in conversion.notes)
    assert ops_as_run(tmp_path / "fallen.onnx") == ops_as_run(tmp_path / "asked.onnx")


def test_an_unknown_choice_is_refused(tmp_path):
    with pytest.raises(mconv.UsageError, match="no way to compute"):
        mconv.convert(tmp_path / "a.onnx", tmp_path / "b.param", compressed_weights="quick")
