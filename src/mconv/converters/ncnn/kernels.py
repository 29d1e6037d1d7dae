"""Steers ncnn's choice among its kernels for a convolution."""

from __future__ import annotations

from mconv.analysis.ranges import Ranges
from mconv.converters.ncnn import quirks
from mconv.converters.ncnn.assembly import NO_FP16_ARITHMETIC, NO_SGEMM, NO_WINOGRAD
from mconv.converters.profile import Findings, Profile
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Value
from mconv.ir.tensors import Tensor

MAX_DIRECT_CHANNELS = 16  # up to here ncnn does not turn a convolution into a matrix product
KERNEL_BITS = NO_SGEMM | NO_WINOGRAD
_MAX_TINY_PIXELS, _MIN_UNCACHED_PIXELS, _AVX512_PACK = 16, 2**16, 16
_MAX_INT8, _MAX_WINOGRAD_SUM = 127, 2**31 // 576


def slow_kernels(node: ops.Convolution) -> int:
    """The feature mask that turns off kernels which ncnn would prefer, and which are slower here."""
    if not isinstance(node, ops.Conv) or node.group > 1 or set(node.dilations) != {1}:
        return 0
    outputs, inputs, *kernel = node.weight.shape
    if kernel != [3, 3] or not isinstance(outputs, int) or not isinstance(inputs, int):
        return 0
    is_dense = tuple(node.strides) == (1, 1)
    if not node.int8 and inputs <= 3 and outputs % 8 == 0:
        # ncnn has kernels of their own for an image, but uses them only for few outputs. For packs of 16 it has none.
        if outputs > MAX_DIRECT_CHANNELS and outputs % _AVX512_PACK and (is_dense or tuple(node.strides) == (2, 2)):
            return NO_SGEMM | NO_WINOGRAD
        return NO_WINOGRAD if is_dense and outputs > 8 else 0
    if not node.int8 and inputs <= 4 and outputs >= _AVX512_PACK:  # transforming the result is most of the work
        return NO_WINOGRAD if is_dense and dims.at_most(_MIN_UNCACHED_PIXELS, dims.product(node.y.shape[2:])) else 0
    return NO_WINOGRAD if is_dense and inputs > MAX_DIRECT_CHANNELS and _fills_no_tiles(*node.y.shape[2:]) else 0


def _fills_no_tiles(height: Dim, width: Dim) -> bool:
    """Winograd's method has larger weights, and pays off only where they serve many whole tiles."""
    if not isinstance(height, int) or not isinstance(width, int):
        return False
    return height * width <= _MAX_TINY_PIXELS or (min(height, width) <= 2 and height * width <= 2 * _MAX_TINY_PIXELS)


def unsafe_kernels(node: ops.Convolution, graph: Graph, profile: Profile, findings: Findings) -> int:
    """The feature mask that turns off kernels which would spoil the sums of a quantised layer."""
    if node.int8 is None:
        # The source adds exactly. Sums in fp16 miss by a good part of the scale, alike over all of a flat area.
        stands_for_int8 = node.group > 1 and findings.inexact_layers
        return NO_FP16_ARITHMETIC if stands_for_int8 else 0
    has_winograd = node.group == 1 and node.kernel_shape() == (3, 3) and node.strides == node.dilations == (1, 1)
    if not has_winograd or not profile.has(quirks.INT8_WINOGRAD_OVERFLOWS):
        return 0
    return NO_WINOGRAD if _may_wrap_around(node.int8.values, node.x, graph) else 0


def _may_wrap_around(filters: Tensor, x: Value, graph: Graph) -> bool:
    """Whether any input takes a sum beyond what Winograd's method holds."""
    length, of_all, of_one_sign = filters.size // filters.shape[0], 0, 0
    for chunk in filters.chunks(length):
        rows = chunk.reshape(-1, length).astype("int32")
        positive, negative = rows.clip(min=0).sum(axis=1), -rows.clip(max=0).sum(axis=1)
        of_all = max(of_all, (positive + negative).max())
        of_one_sign = max(of_one_sign, positive.max(), negative.max())
    limit = _MAX_WINOGRAD_SUM / _MAX_INT8
    return of_one_sign > limit or (of_all > limit and Ranges(graph)[x].low < 0)
