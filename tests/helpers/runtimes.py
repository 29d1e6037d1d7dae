"""Runs model files in the real runtimes, in this process, and compares arrays strictly."""

import tempfile
from pathlib import Path

import numpy as np

import mconv
from mconv.checker.compare.detections import compare_detections, detection_rows
from mconv.checker.runtimes.runner import open_runner
from mconv.checker.specs import ModelFile
from mconv.converters.registry import BY_SUFFIX

TOLERANCE = 1e-4  # of the largest expected value


def signed(shape, seed=0, low=-2.0, high=2.0):
    """Random floats of both signs."""
    return np.random.default_rng(seed).uniform(low, high, shape).astype("float32")


def whole(shape, low, high, dtype="int32", seed=0):
    """Random integers."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def as_arrays(inputs):
    """A tuple stands for signed floats of that shape."""
    return [signed(item, seed) if isinstance(item, tuple) else item for seed, item in enumerate(inputs)]


def run(path, arrays, inputs=None, outputs=()):
    prefix = "unnamed" if path.suffix == ".xml" else "in"  # OpenVINO then takes them in the order of the file
    inputs = inputs or [mconv.Port(f"{prefix}{at}", array.shape, array.dtype.name) for at, array in enumerate(arrays)]
    model = ModelFile(BY_SUFFIX[path.suffix].key, path, path.with_suffix(".bin"), inputs, outputs, is_small=True)
    with tempfile.TemporaryDirectory() as scratch:
        return open_runner(model, Path(scratch)).run([[arrays]])[0]


def run_converted(conversion, arrays):
    return run(conversion.files[0], arrays, conversion.inputs, [port.name for port in conversion.outputs])


def assert_close(got, want, tolerance=TOLERANCE):
    assert np.isfinite(want).all(), "the case itself is faulty"
    assert np.squeeze(got).shape == np.squeeze(want).shape or (want.ndim > 4 and got.size == want.size)
    np.testing.assert_allclose(
        got.astype(float).ravel(),
        want.astype(float).ravel(),
        rtol=0,
        atol=tolerance * np.abs(want.astype(float)).max(initial=0) + 1e-7,
    )


def assert_same_detections(got, want):
    assert len(detection_rows(got)) == len(detection_rows(want)) > 2
    assert compare_detections(want, got).error == 0


def assert_declared(conversion, results):
    """The reported interface must be that of the file."""
    for port, result in zip(conversion.outputs, results, strict=True):
        assert (len(port.shape), port.dtype) == (result.ndim, result.dtype.name)
        assert all(isinstance(size, str) or size == actual for size, actual in zip(port.shape, result.shape))


def takes(conversion, arrays):
    """A model may fix a size that was stated as dynamic, or tie two together. Its interface then says so."""
    known = {}
    sizes = (
        pair for port, array in zip(conversion.inputs, arrays) for pair in zip(port.shape[::-1][:3], array.shape[::-1])
    )
    return all(
        known.setdefault(declared, actual) == actual if isinstance(declared, str) else declared == actual
        for declared, actual in sizes
    )
