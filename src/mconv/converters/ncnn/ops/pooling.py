"""Pooling in one to three dimensions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.ncnn import layout, quirks
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import choose, require_rank, with_rank
from mconv.converters.ncnn.ops.convolution import SUFFIXES, axes_of, per_axis, read_same_pads, same_mode, stated_pads
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops import windows
from mconv.ir.ops.pooling import adaptive_pool
from mconv.schemas.ncnn_layers import UNSET

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_OPS: tuple[type[ops.Pool], ...] = (ops.MaxPool, ops.AveragePool)
_PAD_MODES = ("ceil", "floor", "upper", "lower")
_MIN_SEPARATED = 5  # the size of a window from which rows and columns are quicker one after the other


@reads("Pooling", "Pooling1D", "Pooling3D")
def read_pooling(b: Builder, layer: Layer, x: Value) -> Value:
    axes, op = axes_of(layer), choose(_OPS, layer.pooling_type, "kind of pooling")
    require_rank(x, len(axes) + 1)  # at other ranks the result depends on ncnn's packing
    if layer.global_pooling:
        return b.reshape(b.reduce(op.reduction, x, range(2, x.rank)), x.shape[:2])
    if layer.adaptive_pooling:
        sizes = [size if count == UNSET else count for size, count in zip(x.shape[2:], layer.per_axis("out", axes))]
        return adaptive_pool(b, op, x, sizes)
    kernel, strides, pads = layer.per_axis("kernel", axes), layer.per_axis("stride", axes), stated_pads(layer)
    mode, count_pads = choose(_PAD_MODES, layer.pad_mode, "pad mode"), bool(layer.avgpool_count_include_pad)
    if min(*kernel, *strides) < 1 or (mode in ("ceil", "floor") and min(map(min, pads)) < 0):  # type: ignore[arg-type,operator]
        raise Unsupported("its kernel and stride must be positive, and its pads not negative")
    if mode == "ceil":
        places = [size + sum(pair) + 1 - span for size, pair, span in zip(x.shape[2:], pads, kernel)]
        if any(dims.at_most(count, 0) for count in places):
            raise Unsupported("its input is smaller than its kernel, for which ncnn makes up a window of padding")
        b.graph.positive_sizes += [count for count in places if not dims.at_most(1, count)]
        pads = windows.ceil_pads(x.shape[2:], kernel, strides, pads)
    elif mode != "floor":
        if layer.pooling_type and not count_pads and any(amount > 0 for pair in pads for amount in pair):  # type: ignore[operator]
            raise Unsupported("it has both pads and a SAME pad mode, which makes ncnn skip real pixels")
        pads, count_pads = read_same_pads(b, x, kernel, strides, mode == "upper"), True
    dilations = (1,) * len(kernel)
    if layer.pooling_type:
        return b.op(
            ops.AveragePool, x, kernel=kernel, strides=strides, dilations=dilations, pads=pads, count_pads=count_pads
        )
    return b.op(ops.MaxPool, x, kernel=kernel, strides=strides, dilations=dilations, pads=pads)


@writes(*_OPS)
def write_pooling(w: NcnnWriter, node: ops.Pool) -> Rewritten:
    count, mode = len(node.kernel), "floor" if node.has_static_pads() else same_mode(w, node)
    if count not in SUFFIXES:
        raise Unsupported(f"ncnn has no pooling over {count} axes")
    if set(node.dilations) != {1} or mode is None:
        return w.expand(node)
    excludes_pads = isinstance(node, ops.AveragePool) and not node.count_pads
    if mode != "floor" and excludes_pads and w.profile.has(quirks.AVERAGE_COUNTS_SAME_PADS):
        return w.expand(node)
    if mode == "floor" and (faster := _faster_pooling(w.b, node)):
        return faster
    pads = node.pads if mode == "floor" else windows.no_pads(count)
    before, after = zip(*pads)
    params = per_axis(count, kernel=node.kernel, stride=node.strides, pad_begin=before, pad_end=after)
    params |= {
        "pooling_type": _OPS.index(type(node)),
        "pad_mode": _PAD_MODES.index(mode),
        "avgpool_count_include_pad": int(isinstance(node, ops.AveragePool) and node.count_pads),
    }
    blob = w.blob(node.x, layout.planes(node.x.shape, count))
    return w.finish(node, f"Pooling{SUFFIXES[count]}", [blob], layout.planes(node.y.shape, count), **params)


def _faster_pooling(b: Builder, node: ops.Pool) -> Value | None:
    x = node.x
    if x.rank == 4 and tuple(node.kernel) == x.shape[2:] and node.pads == windows.no_pads(2):
        return b.reduce(node.reduction, x, (2, 3))  # a global pooling also adds in fp32 on phones
    if x.rank == 3 and isinstance(channels := dims.product(x.shape[:2]), int) and channels % 4 == 0:
        # Pooling1D has neither vector kernels nor a shader.
        window = {"kernel": (1, *node.kernel), "strides": (1, *node.strides), "pads": ((0, 0), *node.pads)}
        return b.rebuild(node, b.unsqueeze(x, 2), dilations=(1, 1), **window)
    is_wide = x.rank == 4 and all(isinstance(size, int) and size >= _MIN_SEPARATED for size in node.kernel)
    if is_wide and isinstance(node, ops.MaxPool) and set(node.strides) == {1}:
        rows = b.rebuild(node, x, kernel=(1, node.kernel[1]), pads=((0, 0), node.pads[1]))
        return b.rebuild(node, rows, kernel=(node.kernel[0], 1), pads=(node.pads[0], (0, 0)))
    return None


@reads("StatisticsPooling")
def read_statistics(b: Builder, layer: Layer, x: Value) -> Value:
    x = with_rank(b, x, max(x.rank - 1, 3))
    space = range(2, x.rank)
    parts = [b.reduce(ops.ReduceMean, x, space)]
    if layer.include_stddev:
        centred = b.sub(x, parts[0])
        parts.append(b.op(ops.Sqrt, b.reduce(ops.ReduceMean, b.mul(centred, centred), space)))
    return b.reshape(b.concat(parts, 1), (1, -1))
