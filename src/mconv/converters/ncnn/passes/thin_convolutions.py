"""Rules for convolutions with few channels, which ncnn's vector kernels would leave mostly empty."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mconv.converters.ncnn.kernels import MAX_DIRECT_CHANNELS
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.passes.op_patterns import Conv
from mconv.passes.patterns import ANY, CONSTANT, optional, rule
from mconv.passes.rules.layer_inputs import may_read

_TILE = 3  # the side of the kernel for which ncnn has Winograd's method
_MAX_COLOURS = 4
_MAX_ADDED_WEIGHTS = 2**13  # the zeros that fill up the tiles
_MIN_STRIP_WORK = 20  # products for each term; with fewer, adding up the terms costs what they save
_MIN_TILED_SIDE, _MIN_TILED_PIXELS = 5, 32 * 32
_BLOCK, _MAX_BLOCK_INPUTS, _MAX_BLOCK_OUTPUTS, _MIN_BLOCK_PIXELS = 4, 7, 3, 128 * 128

_DENSE = Conv(ANY, CONSTANT, optional(CONSTANT), dilations=(1, 1), group=1, int8=None)


def _is_plain(node: ops.Conv, min_pixels: int) -> bool:
    if node.x.shape[0] != 1 or not node.has_plain_pads() or not may_read(node.weight) or node.weight.use_count > 1:
        return False
    return not dims.at_most(dims.product(node.y.shape[2:]), min_pixels - 1)


@rule(Conv(ANY, CONSTANT, optional(CONSTANT), strides=(1, 1), group=1, int8=None))
def tile_large_kernel(b: Builder, node: ops.Conv) -> Value | None:
    """A kernel is a sum of shifted tiles. Each gets filters of its own, whose results are shifted and added."""
    if not _is_plain(node, _MIN_TILED_PIXELS):
        return None
    assert node.weight.const
    outputs, inputs, *kernel = node.weight.const.shape
    is_winograd = node.dilations == (1, 1) and _gains_by_winograd(outputs, inputs, kernel)
    if not (tile := (_TILE, _TILE) if is_winograd else _strip(outputs, inputs, kernel)):
        return None
    down, across = (math.ceil(size / side) for size, side in zip(kernel, tile))
    missing = [(0, -size % side) for size, side in zip(kernel, tile)]
    stored = b.pad(b.const(node.weight.const.storage_form), missing)  # fp16 stays fp16
    tiles = b.reshape(stored, (outputs, inputs, down, tile[0], across, tile[1]))
    pads = tuple((before, after + more) for (before, after), (_, more) in zip(node.pads, missing))
    cuts = [(axis, parts) for axis, parts in ((2, down), (3, across)) if parts > 1]

    def shifted(x: Value, axis: int, at: int, parts: int) -> Value:
        step = tile[axis - 2] * node.dilations[axis - 2]
        return b.slice(x, axis, at * step, x.shape[axis] - (parts - 1 - at) * step)

    count = across * down * outputs
    bias = b.pad(node.bias, [(0, count - outputs)]) if node.bias else None
    filters = b.cast(b.reshape(b.transpose(tiles, (4, 2, 0, 1, 3, 5)), (count, -1, *tile)), node.weight.dtype)
    y = b.rebuild(node, node.x, filters, bias, pads=pads)
    for axis, parts in reversed(cuts):
        y = reduce(b.add, [shifted(term, axis, at, parts) for at, term in enumerate(b.split(y, parts, 1))])
    return y


def _gains_by_winograd(outputs: int, inputs: int, kernel: Sequence[int]) -> bool:
    """A first layer would gain too, but in fp16 the method loses too many digits of raw pixels."""
    tiles = math.prod(math.ceil(size / _TILE) for size in kernel)
    if min(kernel) < _MIN_TILED_SIDE or outputs > _MAX_COLOURS or inputs < MAX_DIRECT_CHANNELS:
        return False
    return inputs * outputs * (tiles * _TILE**2 - math.prod(kernel)) <= _MAX_ADDED_WEIGHTS


def _strip(outputs: int, inputs: int, kernel: Sequence[int]) -> tuple[int, int] | None:
    """A row or column of the kernel, if that leaves enough outputs for ncnn to take a matrix product."""
    height, width = kernel
    if inputs > MAX_DIRECT_CHANNELS or not outputs < MAX_DIRECT_CHANNELS < outputs * min(kernel):
        return None
    has_full_packs = inputs % 8 == outputs % 8 == 0  # then the direct kernels are about as quick
    if has_full_packs or max(kernel) < _MIN_TILED_SIDE or inputs * max(kernel) < _MIN_STRIP_WORK:
        return None
    return (height, 1) if height > width else (1, width)


@rule(_DENSE)
def compute_blocks_of_pixels(b: Builder, node: ops.Conv) -> Value | None:
    """Each pixel of a block gets its own filters, in a wider kernel. That is four times the work, in full vectors."""
    if node.kernel_shape() != (3, 3) or node.strides != (1, 1) or not _is_plain(node, _MIN_BLOCK_PIXELS):
        return None
    outputs, inputs, _, _ = node.weight.shape
    is_thin = dims.at_most(inputs, _MAX_BLOCK_INPUTS) and dims.at_most(outputs, _MAX_BLOCK_OUTPUTS)
    if not is_thin or not dims.is_static(node.y.shape):
        return None
    weights, places = node.weight.array(), [(at, _BLOCK - 1 - at) for at in range(_BLOCK)]
    moved = np.stack([np.pad(weights, [(0, 0), (0, 0), row, column]) for row in places for column in places], 1)
    filters = b.const(moved.reshape(-1, *moved.shape[2:]))
    bias = b.const(node.bias.array().repeat(_BLOCK**2)) if node.bias else None
    pads = tuple((before, after + -size % _BLOCK) for (before, after), size in zip(node.pads, node.y.shape[2:]))
    blocks = b.rebuild(node, node.x, filters, bias, strides=(_BLOCK, _BLOCK), pads=pads)
    y = b.op(ops.DepthToSpace, blocks, blocksize=_BLOCK, mode="CRD")
    return b.slice(b.slice(y, 2, 0, node.y.shape[2]), 3, 0, node.y.shape[3])


RULES = (tile_large_kernel, compute_blocks_of_pixels)
