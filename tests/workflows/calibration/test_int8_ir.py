"""int8 IR is right under OpenVINO's default transformations, with and without VNNI."""

import platform

import numpy as np
import pytest
from openvino import opset13 as ops

import mconv
from helpers.ir_models import const, save
from helpers.ncnn_models import write_graph
from helpers.onnx_models import write_model
from helpers.quantized_models import (
    as_users_run_ir,
    convolved,
    depthwise,
    dequantized,
    error_of,
    levels,
    ncnn_layers,
    rounded,
    without_vnni,
)
from helpers.runtimes import run, run_converted, signed, whole

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are the kernels of x86")
IMAGE, STEP = (1, 8, 9, 14), 0.0117
X = signed(IMAGE)
ONES, ZEROS = [1, 1], [0, 0]


def transposed(x, weights=None):
    return ops.convolution_backprop_data(x, weights or dequantized(levels(8, 6, 3, 2), axis=1), [2, 1])


def grouped(x, count, outputs, inputs):
    return ops.group_convolution(x, dequantized(levels(count, outputs, inputs, 3, 3)), ONES, ONES, ONES, ONES)


def volume(x):
    y = rounded(ops.reshape(x, [1, 8, 3, 3, 14], False), STEP, 128)
    return ops.group_convolution(y, dequantized(levels(8, 1, 1, 2, 2, 3)), *[[1] * 3] * 4)


def narrow(x):
    ends = const(-127 * STEP), const(127 * STEP)
    return convolved(ops.fake_quantize(x, *ends, *ends, 255), 5)


def attending(x):
    return ops.matmul(rounded(x, 0.004), rounded(ops.multiply(ops.sin(x), const(2.0)), STEP, 128), False, True)


def normalized(x):
    """The variance is near epsilon."""
    y = ops.convolution(rounded(x, STEP, 128), dequantized(levels(5, 8, 1, 1)), ONES, ZEROS, ZEROS, ONES)
    return ops.mvn(y, [2, 3], True, 1.0, "inside_sqrt")


def largest(x):
    return ops.relu(ops.max_pool(x, ONES, ONES, ZEROS, ONES, [2, 2]).output(0))


def padded_mean(x):
    return ops.avg_pool(x, ONES, ONES, ONES, [2, 2], False)


UNSIGNED = whole((8, 6, 3, 2), 0, 256, "uint8")
# Each with its products on int8 kernels.
MODELS = {
    "unsigned": (lambda x: convolved(rounded(x, 0.004), 5), 1),
    "signed": (lambda x: convolved(rounded(x, STEP, 128), 16), 1),
    "an odd zero point": (lambda x: convolved(rounded(convolved(x, 8), STEP, 37), 5, (2, 3), (2, 1)), 1),
    "255 levels": (narrow, 1),
    "no level at 0": (lambda x: convolved(rounded(x, STEP, 100.3), 5), 0),
    "depthwise": (lambda x: depthwise(rounded(x, STEP, 128)), 1),
    "depthwise with a step for each channel": (lambda x: depthwise(rounded(x, signed(8, 1, 0.003, 0.006))), 1),
    "depthwise with two outputs": (lambda x: grouped(rounded(x, STEP, 128), 8, 2, 1), 0),
    "grouped": (lambda x: grouped(rounded(x, STEP, 128), 2, 3, 4), 0),
    "3-D": (volume, 0),
    "transposed": (lambda x: transposed(rounded(x, 0.004)), 1),
    "transposed and signed": (lambda x: transposed(ops.relu(rounded(x, STEP, 128))), 0),
    "transposed with a zero point": (lambda x: transposed(rounded(x, 0.004), dequantized(UNSIGNED, 1, [100] * 6)), 0),
    "dense": (lambda x: ops.matmul(rounded(x, STEP, 128), dequantized(levels(90, 14)), False, True), 1),
    "two activations": (attending, 0),
    "pooled": (lambda x: convolved(largest(rounded(x, 0.004)), 5), 1),
    "a relu after a zero point": (lambda x: convolved(largest(rounded(x, STEP, 90)), 5), 0),
    "channels of two scales": (lambda x: convolved(ops.concat([rounded(x, 0.05, 90), rounded(x, 0.004)], 1), 5), 2),
    "a padded mean": (lambda x: convolved(padded_mean(rounded(x, STEP, 200)), 5), 0),
    "a clamp between levels": (lambda x: convolved(ops.clamp(rounded(x, 0.1, 128), -0.34, 0.26), 5), 0),
    "normalised": (normalized, 1),
}


def from_ir(folder, build):
    source = save(folder / "a.xml", build, [IMAGE])
    return source, run(source, [X])[0], {}


def from_onnx(folder):
    body = """q = QuantizeLinear(x, s, even) a = QLinearConv<pads=[1,0,1,2]>(q, s, even, u, t, o, s, odd)
        d = DequantizeLinear(a, s, odd) w = DequantizeLinear(v, t, o) y = Conv(d, w)"""
    weights = {"u": whole((16, 8, 3, 3), 0, 256, "uint8"), "v": whole((6, 16, 1, 1), 0, 256, "uint8")}
    numbers = {"s": np.float32(STEP), "t": np.float32(0.0011), "even": np.uint8(140), "odd": np.uint8(151)}
    source = write_model(folder / "a.onnx", {"x": X}, body, o=np.uint8(128), **weights, **numbers)
    return source, run(source, [X], [mconv.Port("x", IMAGE, "float32")])[0], {}


def from_ncnn(folder):
    weights, scales = np.maximum(levels(6, 8, 3, 3), -127), np.float32([*signed(6, 1, 500, 900), 1 / STEP])
    (folder / "a.bin").write_bytes((0x000D4B38).to_bytes(4, "little") + weights.tobytes() + scales.tobytes())
    source = write_graph(folder / "a.param", ["Input x 0 1 x 0=14 1=9 2=8", "Convolution c 1 1 x y 0=6 1=3 6=432 8=1"])
    return source, run(source, [X[0]], [mconv.Port("x", IMAGE[1:], "float32")], ["y"])[0], {}


def by_calibration(folder):
    body = "c = Conv(x, v) r = Relu(c) y = Conv(r, w)"
    source = write_model(folder / "a.onnx", {"x": X}, body, v=(16, 8, 3, 3), w=(5, 16, 1, 1))
    want = run(source, [X], [mconv.Port("x", IMAGE, "float32")])[0]
    return source, want, {"precision": "int8", "calibrate": {"x": X}}


SOURCES = {name: (lambda folder, build=build: from_ir(folder, build), count) for name, (build, count) in MODELS.items()}
SOURCES |= {"ONNX": (from_onnx, 2), "ncnn": (from_ncnn, 1), "calibrated": (by_calibration, 2)}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each source: its result, the target, and what that gives here and without VNNI."""
    wanted, targets = [], []
    for make, _ in SOURCES.values():
        folder = tmp_path_factory.mktemp("int8")
        source, want, options = make(folder)
        wanted.append(want)
        targets.append(mconv.convert(source, folder / "b.xml", check=False, **options).files[0])
    here = [as_users_run_ir(target, X) for target in targets]
    return dict(zip(SOURCES, zip(wanted, targets, here, without_vnni([(target, X) for target in targets]))))


@pytest.mark.parametrize("name", SOURCES)
def test_right_by_default(results, name):
    want, _, *runs = results[name]
    for got, kernels in runs:
        assert error_of(got, want) < (0.02 if name == "calibrated" else 0.001) and kernels == SOURCES[name][1]


def test_calibrated_layers_need_no_split(results):
    assert "Concat" not in results["calibrated"][1].read_text()


def test_split_weights_are_stored_once(results):
    assert results["signed"][1].with_suffix(".bin").stat().st_size < 1.15 * 16 * 8 * 3 * 3


@pytest.mark.parametrize(("choice", "kernels"), [("fast", 1), ("exact", 0)])
def test_other_forms_on_request(results, tmp_path, choice, kernels):
    want, target, *_ = results["signed"]
    conversion = mconv.convert(target.with_stem("a"), tmp_path / "b.xml", check=False, compressed_weights=choice)
    got, count = as_users_run_ir(tmp_path / "b.xml", X)
    assert count == kernels and "Concat" not in conversion.files[0].read_text()
    assert "VNNI" in conversion.notes[0] if choice == "fast" else error_of(got, want) < 0.001


@pytest.mark.parametrize("name", ["signed", "unsigned"])
def test_a_split_layer_reads_back_as_one(results, tmp_path, name):
    want, target, *_ = results[name]
    conversion = mconv.convert(target, tmp_path / "b.param", check=False)
    assert [layer.weight_data_size // layer.num_output for layer in ncnn_layers(conversion)] == [8 * 3 * 3]
    assert error_of(run_converted(conversion, [X])[0], want) < 0.001


@pytest.mark.usefixtures("as_users_run_it")
def test_the_check_runs_a_target_with_the_transformations(results):
    """The source's own file stands for a target that they miscompute, on every processor."""
    _, target, *_ = results["transposed with a zero point"]
    mconv.convert(target.with_stem("a"), "a.onnx", check=False, compressed_weights="exact")
    check = mconv.check("a.onnx", target.with_stem("a"))
    assert check.verdict == "different"
    assert mconv.check("a.onnx", target).verdict == "equivalent"
