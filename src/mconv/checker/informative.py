"""Whether a match of an output proves anything. It does only where the output follows the inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.checker.compare import HUGE, SIGMOID_NOISE, compare_tensors, relative_limit
from mconv.checker.detections import compare_detections, detection_rows
from mconv.checker.plan import Array, OutputSpec, Tolerance
from mconv.checker.slices import compare_slices

CONSTANT, IGNORES_INPUT = "constant", "the same for different inputs"
# A saturated output still trembles in its last digits.
_MIN_MOVEMENT = 100 * SIGMOID_NOISE


def why_uninformative(results: Sequence[Array], spec: OutputSpec, tolerance: Tolerance) -> str:
    """For the source's results of one output, on inputs of one size. Empty if they are informative."""
    if spec.is_constant:
        return ""
    if spec.is_detection:
        if not any(len(detection_rows(result)) for result in results):
            return "without clear detections"
        return "" if any(compare_detections(results[0], other).error for other in results[1:]) else IGNORES_INPUT
    if not any(result.size for result in results):
        return "empty"
    results = [result for result in results if (np.abs(result.astype("float32")) < HUGE).any()]
    if not results:
        return "NaN or infinite"
    ordinary = [result[np.abs(result.astype("float32")) < HUGE] for result in results]
    low, high = min(float(values.min()) for values in ordinary), max(float(values.max()) for values in ordinary)
    if high - low <= (_MIN_MOVEMENT if low >= -SIGMOID_NOISE and high <= 1 + SIGMOID_NOISE else 0):
        return CONSTANT
    limit = min(relative_limit(tolerance), relative_limit(Tolerance("fp16")))
    has_moved = any(_tells_apart(results[0], other, Tolerance(relative_error=limit)) for other in results[1:])
    return "" if has_moved else IGNORES_INPUT


def _tells_apart(first: Array, second: Array, tolerance: Tolerance) -> bool:
    """Whether the comparison would notice one of these results in the place of the other."""
    if compare_tensors(first, second, tolerance).is_too_large:
        return True
    if first.dtype.kind != "f" or first.shape != second.shape:
        return False
    with np.errstate(invalid="ignore"):
        clearly_moved = np.where(np.abs(second - first) > _MIN_MOVEMENT, second, first)
    return compare_slices(first[None], clearly_moved[None], tolerance) is not None
