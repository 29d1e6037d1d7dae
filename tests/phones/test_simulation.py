"""The simulation of a phone's fp16, and its repairs. The tests marked `device` hold them against ARM and Vulkan."""

import json
import subprocess
import sys
from pathlib import Path

import ncnn
import numpy as np
import pytest

import mconv
from helpers.checking import model
from helpers.commands import json_of, mconv_command, refusal
from helpers.devices import arm_python, run_on
from helpers.fp16_cases import layers_of, masks_of
from helpers.ncnn_models import one_layer, with_weights
from helpers.runtimes import assert_close, run, run_converted, signed
from mconv.checker.specs import ModelFile
from mconv.phones.layers import layer_specs
from mconv.phones.replay import Replay
from mconv.phones.specs import Mode

pytestmark = pytest.mark.usefixtures("as_users_run_it")
IMAGE = (1, 3, 16, 16)


def drifting():
    """Long sums of positive terms lose digits, and the difference of two shows it. The first layer is harmless."""
    graph = """(float[1,4,6,5] x) => (y) { [first] f = Conv(x, w)  r = Abs(f)
        [left] a = Conv<pads=[2,2,2,2]>(r, u)  [right] b = Conv<pads=[2,2,2,2]>(r, v)  y = Sub(a, b) }"""
    sums = {name: signed((8, 256, 5, 5), seed, 0, 0.03) for seed, name in enumerate("uv")}
    return model("a", graph, w=signed((256, 4, 1, 1)), **sums), signed((1, 4, 6, 5))


def with_winograd():
    """The difference of two similar layers shows the error of Winograd's method, but not that of plain sums."""
    graph = """(float[1,32,18,24] x) => (y) { [left] a = Conv<pads=[1,1,1,1]>(x, u)
        [right] b = Conv<pads=[1,1,1,1]>(x, v)  y = Sub(a, b) }"""
    filters = signed((32, 32, 3, 3))
    return model("a", graph, u=filters, v=filters + 0.2 * signed((32, 32, 3, 3), 1)), signed((1, 32, 18, 24))


def overflowing(activation="Relu", gain=300):
    graph = f"(float[1,3,16,16] x) => (y) {{ [up] a = Conv(x, u, c)  r = {activation}(a)  [down] y = Conv(r, v) }}"
    weights = {"u": gain * signed((8, 3, 1, 1)), "c": gain * signed(8, 1), "v": signed((4, 8, 1, 1), 2) / gain}
    return model("a", graph, **weights), signed(IMAGE, 0, 0, 255)


def squaring():
    """It is meant for small values, as its bias shows, and no factor can move through its square."""
    graph = "(float[1,3,16,16] x) => (y) { a = Conv(x, u, c)  s = Mul(a, a)  y = Conv(s, v) }"
    return model("a", graph, u=3 * signed((8, 3, 1, 1)), c=3 * signed(8, 1), v=(4, 8, 1, 1)), signed(IMAGE)


def for_pixels():
    """Its bias shows that it takes pixels, and on those it overflows."""
    graph = "(float[1,3,16,16] x) => (y) { a = Conv(x, u, c)  s = Mul(a, a)  y = Sqrt(s) }"
    return model("a", graph, u=signed((8, 3, 1, 1), 0, 1, 2), c=signed(8, 1, 100, 200)), signed(IMAGE, 0, 0, 255)


def with_misleading_bias():
    """Its bias suggests pixels, but it overflows only on the negative values that it really gets."""
    graph = """(float[1,3,16,16] x) => (y) { a = Conv(x, u, c)  n = Neg(x)  r = Relu(n)  b = Conv(r, v)
        [square] s = Mul(b, b)  q = Sqrt(s)  y = Add(a, q) }"""
    weights = {"u": signed((8, 3, 1, 1), 0, 1, 2), "c": signed(8, 1, 9e3, 1e4), "v": signed((8, 3, 1, 1), 2, 400, 500)}
    return model("a", graph, **weights), signed(IMAGE)


def log_spectrogram():
    """Audio may come as 16-bit integers, whose power lies far beyond fp16."""
    graph = """(float[1,1,400] x) => (y) { a = Conv(x, u)  b = Conv(x, v)  p = Mul(a, a)  q = Mul(b, b)
        s = Add(p, q)  e = Add(s, eps)  y = Log(e) }"""
    filters = {"u": signed((5, 1, 16)), "v": signed((5, 1, 16), 1), "eps": np.float32(1e-4)}
    return model("a", graph, **filters), 30000 * signed((1, 1, 400))


def wide_warp():
    graph = """(float[1,3,4,1920] x, float[1,4,1920,2] flow) => (y) { d = Div(flow, half)  grid = Add(d, base)
        y = GridSample<padding_mode="border", align_corners=1>(x, grid) }"""
    base = np.stack(np.meshgrid(np.linspace(-1, 1, 1920), np.linspace(-1, 1, 4)), -1)[None].astype("float32")
    source = model("a", graph, base=base, half=np.float32([959.5, 1.5]))
    return source, signed((1, 3, 4, 1920)), signed((1, 4, 1920, 2), 1)


REPAIRED = [drifting, with_winograd, overflowing, for_pixels, with_misleading_bias, log_spectrogram, wide_warp]


def without_fp16(conversion):
    return {layer.name for layer in layers_of(conversion) if layer.params["_featmask"] & 1}


def source_result(source, arrays):
    ports = mconv.inspect(source).inputs
    return run(Path(source), arrays, ports)[0]


def test_a_harmless_model_stays_as_it_is():
    source = model("a", "(float[1,3,16,16] x) => (y) { a = Conv(x, u, c) y = Relu(a) }", u=(8, 3, 3, 3), c=(8,))
    checked, unchecked = mconv.convert(source, "b.param"), mconv.convert(source, "c.param", check=False)
    assert [path.read_bytes() for path in checked.files] == [path.read_bytes() for path in unchecked.files]
    simulation = checked.check.simulation
    assert (simulation.verdict, simulation.share_without_fp16, checked.inputs[0].range) == ("equivalent", 0, None)
    assert 1e-4 < simulation.outputs[0].error < 1e-2 and "values from 0 to 255" in simulation.exercised


@pytest.mark.parametrize("make", REPAIRED)
def test_a_repair_passes_the_simulation_and_changes_nothing_in_fp32(make):
    source, *arrays = make()
    conversion = mconv.convert(source, "b.param")
    assert mconv.check(source, "b.param").simulation.verdict == "equivalent"
    assert_close(run_converted(conversion, arrays)[0], source_result(source, arrays), 1e-3)


@pytest.mark.device
@pytest.mark.parametrize("device", ["arm", "vulkan"])
@pytest.mark.parametrize("make", REPAIRED)
def test_a_repaired_model_is_right_on_the_device(make, device):
    source, *arrays = make()
    want = source_result(source, arrays)
    conversions = [mconv.convert(source, f"{check}.param", check=check) for check in (False, True)]
    before, after = (
        np.abs(got.ravel() - want.ravel()).max() / np.ptp(want) for got in run_on(device, conversions, arrays)
    )
    assert after < 0.02
    assert not before < 0.02 or (make in (drifting, with_winograd) and device == "vulkan")  # which adds in fp32


def test_only_the_layers_that_drift_leave_fp16():
    conversion = mconv.convert(drifting()[0], "b.param")
    assert {"left", "right"} <= without_fp16(conversion) and "first" not in without_fp16(conversion)
    assert 0.9 < conversion.check.simulation.share_without_fp16 < 1


def test_a_layer_loses_winograds_method_before_it_leaves_fp16():
    conversion = mconv.convert(with_winograd()[0], "b.param")
    masks = {layer.name: layer.params["_featmask"] for layer in layers_of(conversion)}
    assert (masks["left"], masks["right"], conversion.check.simulation.share_without_fp16) == (64, 64, 0)
    assert any('Winograd\'s method is off for "left", "right"' in note for note in conversion.notes)


def test_a_run_that_resumes_gives_what_a_whole_run_gives():
    graph = "(float[1,8,6,5] x) => (y, z) { a = Conv(x, u)  z = Sin(a)  b = Conv(a, u)  c = Cos(b)  y = Mul(c, a) }"
    conversion = mconv.convert(model("a", graph, u=(8, 8, 1, 1)), "b.param", check=False)
    net, (param, weights) = ncnn.Net(), conversion.files[:2]
    net.load_param(str(param))
    net.load_model(str(weights))
    numbers = {blob.name: at for at, blob in enumerate(net.blobs())}
    specs, outputs = layer_specs(ModelFile("ncnn", param, weights)), [numbers["y"], numbers["z"]]

    def surveyed():
        (replay := Replay(net, specs, {numbers["x"]: signed((8, 6, 5))}, outputs)).survey()
        return replay

    used = surveyed()
    for step in [*used.steps, *used.steps[::-1]]:
        resumed, whole = (replay.run({step: Mode.FP16}, outputs) for replay in (used, surveyed()))
        np.testing.assert_array_equal(resumed, whole)
        assert 0 < np.abs(np.subtract(resumed, used.exact_results(outputs))).max() < 0.05


def test_an_overflow_is_moved_away_for_nothing():
    conversion = mconv.convert(overflowing()[0], "b.param")
    assert not masks_of(layers_of(conversion)) and conversion.inputs[0].range is None
    assert any('powers of 2 move between "up", "down"' in note for note in conversion.notes)


def test_no_factor_moves_through_a_function_that_it_would_change():
    source, x = overflowing("Elu")
    conversion = mconv.convert(source, "b.param", input_ranges="0..255")
    assert {"up", "down"} <= without_fp16(conversion)
    assert_close(run_converted(conversion, [x])[0], source_result(source, [x]), 1e-4)


def test_a_model_for_small_values_is_not_slowed_for_pixels_and_states_its_range():
    source, _ = squaring()
    conversion = mconv.convert(source, "b.param")
    assert not without_fp16(conversion) and conversion.inputs[0].range == (-4, 4)
    assert "values from 0 to 255" in conversion.check.simulation.not_exercised[0]
    assert "values -4..4" in mconv_command("convert a.onnx b.param").stdout


@pytest.mark.parametrize("option", ["--input-range 0..255", "--input pixels.npy"])
def test_what_the_user_says_of_the_inputs_decides(option):
    squaring()
    np.save("pixels.npy", signed(IMAGE, 0, 0, 255))
    assert json_of(f"convert a.onnx b.param {option}")["check"]["simulation"]["share_without_fp16"] > 0


def test_pixels_are_not_dropped_because_they_overflow():
    conversion = mconv.convert(for_pixels()[0], "b.param")
    assert without_fp16(conversion) and conversion.check.simulation.exercised == ["values from 0 to 255"]


def test_a_smaller_range_that_overflows_is_repaired_whatever_the_bias_suggests():
    assert "square" in without_fp16(mconv.convert(with_misleading_bias()[0], "b.param"))


def test_a_detector_that_finds_nothing_is_simulated():
    lines = [
        "Input x 0 1 x 0=12 1=9 2=3",
        "Convolution c 1 1 x a 0=16 1=1 6=48",
        "Yolov3DetectionOutput d 1 1 a y 0=3 1=2 2=0.9 3=0.45 -23304=4,10.0,14.0,23.0,27.0"
        " -23305=2,0.0,1.0 -23306=1,32.0",
    ]
    source = with_weights(Path(), lines)
    assert mconv.check(source, source, input_shapes="1,3,9,12").simulation.outputs


def test_check_tells_that_another_file_fails_on_a_phone_and_its_advice_works():
    source, _ = for_pixels()
    mconv.convert(source, "b.param", fp32_only=True)
    report = json_of("check a.onnx b.param", 1)
    assert report["outputs"][0]["verdict"] == "equivalent" and report["simulation"]["verdict"] == "different"
    assert 'mostly through "s"' in report["reason"] and "NaN or infinity" in report["reason"]
    assert json_of("check a.onnx b.param --fp32-only")["simulation"] is None
    mconv.convert("b.param", "c.param")
    assert mconv.check(source, "c.param").verdict == "equivalent"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Permute 0=1", (8, 3, 5)),
        ("Permute 0=3", (8, 3, 5, 7)),
        ("Interp 0=1 3=50 4=75", (3, 25, 38)),
        ("ConvolutionDepthWise 0=8 1=3 3=2 4=1 6=72 7=8", (8, 9, 12)),
    ],
)
def test_check_knows_the_faults_of_single_layers(layer, shape):
    source, shapes = with_weights(Path(), one_layer(layer, 1)), {"in0": (1, *shape)}
    assert mconv.check(source, source, input_shapes=shapes).verdict == "different"
    mconv.convert(source, "b.param", input_shapes=shapes, check=False)
    assert mconv.check(source, "b.param", input_shapes=shapes).verdict == "equivalent"


def test_an_error_within_the_doubt_of_the_simulation_decides_nothing():
    source, _ = drifting()
    mconv.convert(source, "b.param", fp32_only=True)
    error = mconv.check(source, "b.param").simulation.outputs[0].error
    verdicts = [mconv.check(source, "b.param", tolerance=error * share).verdict for share in (0.6, 1.1)]
    assert verdicts == ["undecided", "equivalent"]


@pytest.mark.posix
def test_fp32_only_in_a_batch_and_not_beside_a_device():
    source, _ = for_pixels()
    Path("options.toml").write_text('[models."*"]\nfp32-only = true\n')
    for out, options in {"flag": "--fp32-only", "file": "--options options.toml", "neither": ""}.items():
        json_of(f"batch {source} --to ncnn --out {out} --jobs 1 {options}")
        assert ("31=" in Path(out, "a.param").read_text()) == (out == "neither")
    assert "give one of them" in refusal("convert a.onnx b.param --fp32-only --device arm", 2)


@pytest.mark.device
def test_the_snippet_carries_a_state_into_an_island_on_arm():
    graph = """(float[1,3] x, float[1,3] state) => (float[1,3] y, float[1,3] new_state) {
      n = ReduceL2<axes=[1]>(state)  h = Add(x, n)  g = Gemm(h, w, b)  new_state = Tanh(g)  y = Sigmoid(g) }"""
    mconv.convert(model("a", graph, w=(3, 3), b=(3,)), "b.param")
    snippet = mconv.inspect("b.param", snippet="python").snippet
    Path("s.py").write_text(snippet + "import json; print(json.dumps(outputs[0].tolist()))\n")
    here, on_arm = (
        json.loads(subprocess.run([python, "s.py"], capture_output=True, text=True, check=True).stdout.splitlines()[-1])
        for python in (sys.executable, arm_python())
    )
    assert_close(np.array(on_arm), np.array(here), 0.01)
