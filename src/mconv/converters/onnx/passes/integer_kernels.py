"""What onnxruntime's integer kernels take."""

from __future__ import annotations

from mconv.analysis.quantizers import MAX_LEVELS, Grid, simplest
from mconv.ir import ops
from mconv.ir.dtypes import Array
from mconv.passes.quantized import MAX_PRODUCT

TOP_LEVEL = MAX_LEVELS - 1
MIN_CHANNELS = 8  # on fewer, the float kernels are faster


def zero_point_of(grid: Grid) -> Array:
    return simplest((-grid.lowest).clip(min=0))


def fits_uint8(grid: Grid) -> bool:
    zero_point = zero_point_of(grid)
    ends = simplest(grid.lowest + zero_point), simplest(grid.highest + zero_point)
    is_inside = (zero_point <= TOP_LEVEL).all() and (ends[1] <= TOP_LEVEL).all()
    return bool(is_inside and not grid.offset.any() and not any(end.ndim for end in ends))


def signed_limit(grid: Grid) -> int:
    """The largest weight in int8 that is safe on this input."""
    return min(int(MAX_PRODUCT // max(zero_point_of(grid) + max(grid.highest, 0), 1)), 127)


def has_enough_channels(layer: ops.Conv) -> bool:
    outputs, inputs = layer.weight.shape[:2]
    channels = layer.group if (layer.group, 1) == (outputs, inputs) else inputs
    return isinstance(channels, int) and channels >= MIN_CHANNELS
