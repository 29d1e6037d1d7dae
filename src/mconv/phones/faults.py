"""Imitates the faults that single layers have on a device. A conversion avoids them, but other files may hold them."""

from __future__ import annotations

import numpy as np

from mconv.checker.specs import Array
from mconv.phones.specs import LayerSpec, Mode


def add_fault(spec: LayerSpec, mode: Mode, shape: tuple[int, ...], y: Array) -> None:
    """Changes the result `y` in place. The layer's input has that `shape`."""
    least_rank = {"odd areas": 3, "odd volumes": 4}.get(spec.fault)
    if least_rank and y.ndim >= least_rank and len(y) % 4 == 0 and y[0].size % 2:
        y[...] = np.roll(y, 1, axis=0)
    elif spec.fault == "last columns" and mode is Mode.FP16 and len(y) % 8 == 0 and y.shape[-1] % 4 >= 2:
        # One of the nine terms of this column takes another pixel.
        column = y.shape[-1] // 4 * 4 + 1
        y[..., column] += (np.roll(y[..., column], 1, axis=1) - y[..., column]) / 3
    elif spec.fault in ("nearest", "linear") and mode is Mode.FP16 and y.ndim == len(shape) > 1:
        for axis in range(1, y.ndim):
            _round_coordinates(y.swapaxes(axis, -1), shape[axis], spec.fault == "nearest")


def _round_coordinates(y: Array, size: int, is_nearest: bool) -> None:
    """Moves each pixel along the last axis by as much as its coordinate in an input of that `size` is rounded."""
    count = y.shape[-1]
    places, step = np.arange(count, dtype="float32") + 0.5 * (not is_nearest), np.float32(size / count)
    exact, rounded = places * step, (places.astype("float16") * np.float16(step)).astype("float32")
    if np.array_equal(exact, rounded):
        return
    if is_nearest:
        y[...] = y[..., np.minimum(np.searchsorted(np.floor(exact), np.floor(rounded)), count - 1)]
    elif count > 1:
        y += np.gradient(y, axis=-1) * (rounded - exact) / step
