"""Each quirk against ncnn itself: the installed release has the fault exactly if the quirk says so.

To see the faults that are fixed, put an older release first on PYTHONPATH.
"""

import sys
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import pytest

import mconv
from helpers.ncnn_models import one_layer, write_graph
from helpers.quantized_models import as_users_run_ncnn
from helpers.runtime_faults import is_in_release
from helpers.runtimes import assert_close, run, run_converted, signed
from mconv.checker.runtimes.runner import Refused
from mconv.converters.ncnn import quirks
from mconv.converters.profile import Profile, Quirk

NOT_ON_WINDOWS = {quirks.DIVISION_IS_APPROXIMATE, quirks.INFINITIES_GET_LOST, quirks.ROI_POOLING_MISSES_EDGES}
INSTALLED = tuple(map(int, version("ncnn").split(".")))


@dataclass
class Case:
    """One layer, its inputs, and the result that it promises."""

    quirk: Quirk
    layer: str
    inputs: list
    promised: object
    weights: bytes = b""
    tolerance: float = 1e-3

    def __str__(self):
        return f"{self.quirk.name}: {self.layer}"

    def arrays(self):
        return [np.ascontiguousarray(values, "float32") for values in self.inputs]

    def write(self, folder):
        (folder / "model.bin").write_bytes(self.weights)
        return write_graph(folder / "model.param", one_layer(self.layer, len(self.inputs)))


def normalized(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.001)


def grid(*columns):
    """Positions in the first row of an image."""
    return [[[column, -1] for column in columns]]


def int8_weights(values):
    """With scales of 1."""
    return (
        (0x000D4B38).to_bytes(4, "little") + values.astype("int8").tobytes() + np.ones(len(values) + 1, "f").tobytes()
    )


COUNT, EXPONENTS = np.arange(1.0, 257), np.arange(16.0)
IMAGE, VOLUME = signed((8, 5, 7)), signed((8, 3, 5, 7))
RAMP = np.tile(np.arange(5), (1, 2, 1))
CASES = [
    Case(quirks.THRESHOLD_PASSES_NAN, "Threshold 0=0.0", [[np.nan, -1, 2]], [0, 0, 1]),
    Case(quirks.DIVISION_IS_APPROXIMATE, "BinaryOp 0=3", [7 * COUNT, COUNT], np.full(256, 7), tolerance=0),
    Case(quirks.FUNCTIONS_MISS_WHOLE_RESULTS, "BinaryOp 0=6", [np.full(16, 2), EXPONENTS], 2**EXPONENTS, tolerance=0),
    Case(quirks.POW_NEEDS_POSITIVE_BASE, "BinaryOp 0=6", [1 - COUNT, np.full(256, 2)], (1 - COUNT) ** 2),
    Case(quirks.INFINITIES_GET_LOST, "UnaryOp 0=15", [COUNT * np.inf], np.zeros(256)),
    Case(quirks.SINE_LEAVES_ITS_RANGE, "UnaryOp 0=9", [COUNT * 2**24], np.sin(COUNT * 2**24), tolerance=2),
    Case(
        quirks.ROI_POOLING_MISSES_EDGES,
        "ROIPooling 0=7 1=7 2=1.0",
        [-COUNT.reshape(1, 16, 16), [0, 0, 13, 13]],
        -COUNT.reshape(1, 16, 16)[:, :14:2, :14:2],
    ),
    Case(quirks.HARD_SIGMOID_MUST_RISE, "HardSigmoid 0=-0.25 1=0.5", [[-1, 0, 1]], [0.75, 0.5, 0.25]),
    Case(quirks.SAME_PADS_GO_NEGATIVE, "Pooling 1=1 11=3 2=2 12=1 5=3", [RAMP[..., :4]], [[[0, 2], [0, 2]]]),
    Case(quirks.SOFTPLUS_OVERFLOWS, "Softplus", [COUNT], np.logaddexp(0, COUNT)),
    Case(quirks.LOG_SUM_EXP_OVERFLOWS, "Reduction 0=10", [COUNT], [np.logaddexp.reduce(COUNT)]),
    Case(quirks.RESHAPE_COPIES_PACKED_CHANNELS, "Reshape 0=-1 1=15 2=0", [VOLUME], VOLUME.reshape(8, 15, 7)),
    Case(quirks.AVERAGE_COUNTS_SAME_PADS, "Pooling 0=1 1=3 5=2 6=0", [np.ones((1, 4, 5))], np.ones((1, 4, 5))),
    Case(quirks.NEAREST_MISSES_PIXEL, "Interp 0=1 3=1 4=82", [[[[0, 1]]]], [[np.arange(82) * 2 // 82]]),
    Case(quirks.GRID_SAMPLE_REFLECTS_ONCE, "GridSample 1=3 2=1", [RAMP, grid(1.5, 3.5, 5.5, -5.5)], [[[3, 1, 3, 1]]]),
    Case(
        quirks.GRID_SAMPLE_ROUNDS_HALF_UP,
        "GridSample 0=2 2=1",
        [RAMP, grid(-0.75, -0.25, 0.25, 0.75)],
        [[[0, 2, 2, 4]]],
    ),
    Case(
        quirks.DETECTION_SKIPS_DECODING,
        "DetectionOutput 0=2 4=0.5",
        [[1, 2, 0, 0], [0.9, 0.8], [[0.1, 0.2, 0.5, 0.7], [0.1, 0.1, 0.2, 0.2]]],
        [[1, 0.8, 0.14, 0.3, 0.54, 0.8]],
    ),
    Case(
        quirks.INT8_PAD_SPILLS_SIGN,
        "Convolution 0=8 1=1 4=1 6=64 8=1 18=-5.0",
        [np.full((8, 2, 3), -5)],
        np.full((8, 4, 5), -5),
        weights=int8_weights(np.eye(8)),
    ),
    Case(
        quirks.INT8_WINOGRAD_OVERFLOWS,
        "Convolution 0=16 1=3 6=4608 8=1",
        [np.full((32, 6, 6), 127)],
        np.full((16, 4, 4), 288 * 127 * 127),
        weights=int8_weights(np.full((16, 288), 127)),
    ),
    Case(quirks.TILE_IGNORES_DEPTH, "Tile -23302=4,1,2,1,1", [VOLUME], np.tile(VOLUME, (1, 2, 1, 1))),
    Case(quirks.STRING_NEEDS_COMMA, 'Crop 19="1" 20="//(0w,2)" 21="2"', [IMAGE], IMAGE[:, :, 1:3]),
    Case(quirks.ELEMENTWISE_IGNORES_DEPTH, "AbsVal", [VOLUME], np.abs(VOLUME)),
    Case(quirks.ELEMENTWISE_IGNORES_DEPTH, "Threshold", [VOLUME], VOLUME > 0),
    Case(
        quirks.PRELU_SKIPS_VOLUMES,
        "PReLU 0=8",
        [VOLUME],
        np.maximum(VOLUME, VOLUME * np.arange(8).reshape(8, 1, 1, 1) / 8),
        weights=(np.arange(8, dtype="float32") / 8).tobytes(),
    ),
    Case(
        quirks.LAYER_NORM_SKIPS_VOLUMES,
        "LayerNorm 0=7 2=0",
        [VOLUME],
        normalized(VOLUME - VOLUME.mean(-1, keepdims=True)),
    ),
    Case(quirks.LAYER_NORM_SKIPS_VOLUMES, "RMSNorm 0=7 2=0", [VOLUME], normalized(VOLUME)),
    Case(quirks.ALIGNED_INTERP_DIVIDES_BY_ZERO, "Interp 0=3 3=1 4=7 6=1", [IMAGE], IMAGE[:, :1]),
    Case(quirks.LONG_FRACTION_OVERFLOWS, "BinaryOp 0=2 1=1 2=0.1234567891", [COUNT], COUNT * 0.1234567891),
]


def result_of(case, folder):
    if case.quirk is quirks.INT8_WINOGRAD_OVERFLOWS:
        return as_users_run_ncnn(case.write(folder), *case.arrays())
    return run(case.write(folder), case.arrays(), outputs=["out0"])[0]


def keeps_promise(case, folder):
    try:
        result = result_of(case, folder)
    except Refused:
        if case.quirk is not quirks.STRING_NEEDS_COMMA:  # the others give a result, unless the case is mistyped
            raise
        return False
    promised = np.array(case.promised, "float32")
    return result.shape == promised.shape and np.allclose(result, promised, case.tolerance, case.tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_fault_shows_until_it_is_fixed(case, tmp_path):
    quirk, release = case.quirk, INSTALLED
    if quirk in NOT_ON_WINDOWS and sys.platform == "win32":
        pytest.skip("it depends on the compiler of ncnn")
    if quirk is quirks.THRESHOLD_PASSES_NAN and sys.platform != "win32":
        assert keeps_promise(case, tmp_path), f"{quirk.name} shows with this system's compiler too"
    elif is_in_release(quirk, release):
        assert not keeps_promise(case, tmp_path), f"ncnn has fixed {quirk.name}: set its fixed_in={release}"
    else:
        assert keeps_promise(case, tmp_path), f"ncnn {release} still has {quirk.name}: correct its fixed_in"


def test_every_quirk_has_a_case():
    elsewhere = {quirks.PACKED_CROSS_CACHE_CRASHES}  # in test_decoders.py, and the others in the tests of devices
    elsewhere |= {quirks.INTERP_ROUNDS_COORDINATES, quirks.PERMUTE_MISREADS_ODD_AREAS}
    elsewhere |= {quirks.INTERP_READS_BEFORE_ONE_PIXEL, quirks.DEPTHWISE_MISREADS_A_ROW}
    elsewhere |= {quirks.GROUP_NORM_FAILS_ON_LARGE_AREAS}
    declared = {quirk for quirk in vars(quirks).values() if isinstance(quirk, Quirk)}
    assert {case.quirk for case in CASES} | elsewhere == declared


@pytest.mark.parametrize("case", [case for case in CASES if case.quirk.fixed_in], ids=str)
def test_a_fixed_fault_needs_no_workaround(case, tmp_path, monkeypatch):
    has = Profile.has
    monkeypatch.setattr(Profile, "has", lambda profile, quirk: has(profile, quirk) and is_in_release(quirk, INSTALLED))
    (x,) = case.arrays()
    shape = (1, *x.shape[:-1], "?" if case.quirk is quirks.STRING_NEEDS_COMMA else x.shape[-1])
    # From ncnn to ncnn the layer would stay as it is.
    mconv.convert(case.write(tmp_path), tmp_path / "model.onnx", input_shapes={"in0": shape}, check=False)
    conversion = mconv.convert(tmp_path / "model.onnx", tmp_path / "back.param", check=False)
    assert "Reshape" not in conversion.files[0].read_text()
    assert_close(run_converted(conversion, [x])[0], np.array(case.promised))
