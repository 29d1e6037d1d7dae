"""Rules that give a convolution the image on which ncnn runs it fastest, and keep its activation with it."""

from __future__ import annotations

import math

from mconv.converters.ncnn.kernels import MAX_DIRECT_CHANNELS
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.passes.op_patterns import Clip, Conv, HardSwish, LeakyRelu, Relu
from mconv.passes.patterns import ANY, CONSTANT, optional, rule

_MAX_BORDER_FACTOR = 1.6  # by which the borders of the phases may enlarge the image
_DYNAMIC_SIZE = 24  # what one is taken to be; larger ones gain more
_MIN_PIXELS = 256
_MOVES = ops.Reshape, ops.Transpose, ops.Slice, ops.DepthToSpace


_DENSE = Conv(ANY, CONSTANT, optional(CONSTANT), strides=(1, 1), group=1, int8=None)


@rule(_DENSE)
def remove_dilation(b: Builder, node: ops.Conv) -> Value | None:
    return _on_phases(b, node) if dims.is_static(node.x.shape) and _gains_by_winograd(node) else None


@rule(_DENSE)
def remove_dilation_at_any_size(b: Builder, node: ops.Conv) -> Value | None:
    """That takes shape expressions."""
    return _on_phases(b, node) if _gains_by_winograd(node) else None


def _on_phases(b: Builder, node: ops.Conv) -> Value:
    """A dilated kernel only ever meets pixels of one phase. With the phases side by side, Winograd's method applies."""
    x, (down, across) = node.x, node.dilations
    rows, columns = (dims.ceil_divide(size, step) + 2 for size, step in zip(node.y.shape[2:], node.dilations))
    wanted = rows * down, columns * across
    pads = [(before, full - size - before) for (before, _), size, full in zip(node.pads, x.shape[2:], wanted)]
    phases = b.transpose(b.reshape(b.pad(x, pads), (x.shape[1], rows * down, columns, across)), (0, 1, 3, 2))
    image = b.reshape(phases, (1, x.shape[1], rows, down * across * columns))
    # The last two windows of each phase reach into the next, and are cropped.
    y = b.rebuild(node, image, node.weight, node.bias, dilations=(1, 1), pads=((0, 0), (0, 2)))
    y = b.transpose(b.reshape(y, (y.shape[1], (rows - 2) * down, across, columns)), (0, 1, 3, 2))
    y = b.reshape(y, (1, *y.shape[:2], columns * across))
    return b.slice(b.slice(y, 2, 0, node.y.shape[2]), 3, 0, node.y.shape[3])


def _gains_by_winograd(node: ops.Conv) -> bool:
    if node.kernel_shape() != (3, 3) or node.dilations == (1, 1) or node.x.shape[0] != 1 or not node.has_plain_pads():
        return False
    if not all(dims.at_most(MAX_DIRECT_CHANNELS, channels) for channels in node.weight.shape[:2]):
        return False
    sizes = [size if isinstance(size, int) else _DYNAMIC_SIZE for size in node.y.shape[2:]]
    rows, columns = (math.ceil(size / step) for size, step in zip(sizes, node.dilations))
    computed = rows * (columns + 2) * math.prod(node.dilations)
    return math.prod(sizes) >= _MIN_PIXELS and computed <= _MAX_BORDER_FACTOR * math.prod(sizes)


@rule(Relu | LeakyRelu | Clip | HardSwish)
def activate_before_moving(b: Builder, node: Node) -> Value | None:
    """There it joins the convolution."""
    moves = node.x.steps_back(*_MOVES, where=lambda move: move.y.use_count == 1)
    x = moves[-1].x if moves else node.x
    layer = x.before(ops.Relu, ops.Clip) if isinstance(node, ops.Clip) else x  # the two then become one
    is_moved = not all(isinstance(move, ops.Reshape) for move in moves)
    if not is_moved or x.use_count > 1 or not layer.produced_by(ops.Convolution):
        return None
    y = b.rebuild(node, x)
    for step in reversed(moves):
        b.origins = step.origins
        y = b.rebuild(step, y)
    return y
