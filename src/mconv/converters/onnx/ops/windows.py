"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Pads
from mconv.ir.graph import Value, static_shape
from mconv.ir.ops import windows
from mconv.ir.ops.convolution import col2im
from mconv.ir.ops.pooling import max_pool_indices, unpool


def _window(w: OnnxWriter, node: ops.Windowed) -> dict[str, Any] | None:
    """The attributes that describe the node's windows, or None if no attributes do."""
    attrs: dict[str, Any] = {"kernel_shape": node.kernel_shape(), "strides": node.strides}
    is_dilated = set(node.dilations) != {1}
    if is_dilated:
        attrs["dilations"] = node.dilations
    if node.has_static_pads():
        before, after = zip(*node.pads)
        return attrs | {"pads": before + after} if node.has_plain_pads() else None
    if isinstance(node, ops.ConvTranspose) or not (mode := node.same_mode()):
        return None
    if is_dilated and w.profile.has(quirks.SAME_PADS_IGNORE_DILATION):
        return None
    skips_elements = any(size < stride for size, stride in zip(node.kernel_shape(), node.strides))
    if skips_elements and w.profile.has(quirks.SAME_PADS_GO_NEGATIVE):
        return None
    return attrs | {"auto_pad": f"SAME_{mode.upper()}"}


@writes(ops.Conv)
def write_conv(w: OnnxWriter, node: ops.Conv) -> Rewritten:
    window = _window(w, node)
    return w.finish(node, "Conv", *node.inputs, group=node.group, **window) if window else w.expand(node)


@writes(ops.ConvTranspose)
def write_conv_transpose(w: OnnxWriter, node: ops.ConvTranspose) -> Rewritten:
    window = _window(w, node)
    limits = node.strides
    if not w.profile.has(quirks.OUTPUT_PADDING_BELOW_STRIDE):
        limits = tuple(map(max, node.strides, node.dilations))
    if not window or any(padding >= limit for padding, limit in zip(node.output_padding, limits)):
        return w.expand(node)
    return w.finish(node, node.op_type, *node.inputs, group=node.group, output_padding=node.output_padding, **window)


@writes(ops.MaxPool, ops.AveragePool)
def write_pool(w: OnnxWriter, node: ops.MaxPool | ops.AveragePool) -> Rewritten:
    window = _window(w, node)
    if not window:
        return w.expand(node)
    has_large_pads = any(pad >= size for pad, size in zip(window.get("pads", ()), node.kernel * 2))
    if has_large_pads and w.profile.has(quirks.POOL_PADS_BELOW_KERNEL):
        return w.expand(node)
    if isinstance(node, ops.MaxPool):
        return w.finish(node, node.op_type, node.x, **window)
    if "dilations" in window:  # AveragePool has them only from opset 19
        return w.expand(node)
    return w.finish(node, node.op_type, node.x, count_include_pad=int(node.count_pads), **window)


# Reading


def _strides_and_dilations(op: SourceNode, count: int) -> dict[str, Any]:
    return {key: op.get(key, ()) or (1,) * count for key in ("strides", "dilations")}


def _auto_pad(op: SourceNode) -> str:
    return op.choice("auto_pad", ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")


def _stated_pads(op: SourceNode, count: int) -> Pads:
    amounts = op.get("pads", ()) or (0,) * 2 * count
    if _auto_pad(op) == "VALID":
        return windows.no_pads(count)
    return tuple(zip(amounts[:count], amounts[count:], strict=True))


def _pads(op: SourceNode, x: Value, kernel: Sequence[Any], spacing: dict[str, Any]) -> Pads:
    stated = _stated_pads(op, len(kernel))
    if _auto_pad(op).startswith("SAME"):
        return windows.same_pads(
            x.shape[2:],
            windows.extents(kernel, spacing["dilations"]),
            spacing["strides"],
            _auto_pad(op) == "SAME_UPPER",
        )
    return stated


@reads("Conv")
def read_conv(b: Importer, op: SourceNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    op.ignore("kernel_shape")
    kernel, spacing = static_shape(filters.shape[2:], "its kernel"), _strides_and_dilations(op, x.rank - 2)
    return b.op(ops.Conv, x, filters, bias, pads=_pads(op, x, kernel, spacing), group=op.get("group", 1), **spacing)


@reads("ConvTranspose")
def read_conv_transpose(b: Importer, op: SourceNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    op.ignore("kernel_shape")
    count = x.rank - 2
    spacing, pads = _strides_and_dilations(op, count), _stated_pads(op, count)
    output_padding = op.get("output_padding", ()) or (0,) * count
    full = windows.spread_sizes(
        x.shape[2:], windows.extents(filters.shape[2:], spacing["dilations"]), spacing["strides"], output_padding
    )
    wanted = op.get("output_shape", ())[-count:]
    if wanted or _auto_pad(op).startswith("SAME"):
        if not wanted:
            # onnxruntime only crops, so a kernel below its stride gives less than the specification says.
            wanted = [
                dims.minimum(size * step, most) for size, step, most in zip(x.shape[2:], spacing["strides"], full)
            ]
        crops = [size - new for size, new in zip(full, wanted)]
        odd = 0 if _auto_pad(op) == "SAME_UPPER" else 1
        starts = [dims.maximum(crop + odd, 0) // 2 for crop in crops]
        pads = tuple((start, crop - start) for start, crop in zip(starts, crops))
    return b.op(
        ops.ConvTranspose,
        x,
        filters,
        bias,
        pads=pads,
        output_padding=output_padding,
        group=op.get("group", 1),
        **spacing,
    )


@reads("DeformConv")
def read_deform_conv(
    b: Importer,
    op: SourceNode,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    op.ignore("kernel_shape")
    if x.rank != 4:
        raise Unsupported("mconv handles it for images only")
    groups = {name: op.get(name, 1) for name in ("group", "offset_group")}
    return b.op(
        ops.DeformConv,
        x,
        filters,
        offsets,
        bias,
        mask,
        pads=_stated_pads(op, 2),
        **groups,
        **_strides_and_dilations(op, 2),
    )


def _pool_window(op: SourceNode, x: Value) -> tuple[Pads, dict[str, Any]]:
    """The pads as they are stated, and the attributes of the window, with what rounding up adds to the pads."""
    kernel = op.get("kernel_shape")
    spacing = _strides_and_dilations(op, len(kernel))
    pads = stated = _pads(op, x, kernel, spacing)
    if op.get("ceil_mode", 0) and not _auto_pad(op).startswith("SAME"):
        pads = windows.ceil_pads_within(
            x.shape[2:], windows.extents(kernel, spacing["dilations"]), spacing["strides"], stated
        )
    return stated, {"kernel": kernel, "pads": pads, **spacing}


@reads("MaxPool")
def read_max_pool(b: Importer, op: SourceNode, x: Value) -> list[Value]:
    _, window = _pool_window(op, x)
    floats, is_column_major = b.cast(x, "float32"), op.get("storage_order", 0)
    results = [b.cast(b.op(ops.MaxPool, floats, **window), x.dtype)]
    if op.has_output(1):
        order = [0, 1, *range(x.rank - 1, 1, -1)] if is_column_major else list(range(x.rank))
        positions = b.transpose(
            b.reshape(b.iota(dims.product(x.shape), "int64"), [x.shape[axis] for axis in order]), order
        )
        results.append(max_pool_indices(b, floats, positions, **window))
        if not is_column_major and (pool := results[0].produced_by(ops.MaxPool)):
            b.pools[results[1]] = pool
    return results


@reads("MaxUnpool")
def read_max_unpool(b: Importer, op: SourceNode, x: Value, indices: Value, shape: Value | None = None) -> Value:
    """As in onnxruntime, the indices count the elements of the result, whether its shape is given or not."""
    kernel = op.get("kernel_shape")
    strides, pads = op.get("strides", (1,) * len(kernel)), _stated_pads(op, len(kernel))
    spread = windows.spread_sizes(x.shape[2:], kernel, strides, (0,) * len(kernel))
    sizes = [*x.shape[:2], *(size - before - after for size, (before, after) in zip(spread, pads))]
    if shape:
        sizes = b.as_sizes(shape, low=1)
    if (pool := b.pools.get(indices)) and pool in b.graph.nodes and _is_undone(pool, x, sizes):
        return unpool(b, x, pool)
    zeros = b.full((dims.product(sizes),), 0, x.dtype)
    return b.reshape(b.op(ops.ScatterND, zeros, b.reshape(indices, (-1, 1)), b.reshape(x, (-1,))), sizes)


def _is_undone(pool: ops.MaxPool, x: Value, sizes: Sequence[dims.Dim]) -> bool:
    """Whether its windows tile its input, into which `x` goes back. No index is needed then."""
    tiled = (*x.shape[:2], *(count * side for count, side in zip(x.shape[2:], pool.kernel)))
    is_plain = pool.kernel == pool.strides and set(pool.dilations) == {1} and set(pool.pads) == {(0, 0)}
    return is_plain and (x.shape, x.dtype) == (pool.y.shape, "float32") and tuple(sizes) == tiled == pool.x.shape


@reads("AveragePool")
def read_average_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    stated, window = _pool_window(op, x)
    count_pads = bool(op.get("count_include_pad", 0))
    if count_pads and window["pads"] != stated:  # the stated pads count, but not those of rounding up
        x, count_pads = b.pad(x, stated), False
        window["pads"] = tuple((0, dims.maximum(wider[1] - pair[1], 0)) for wider, pair in zip(window["pads"], stated))
    return b.op(ops.AveragePool, x, count_pads=count_pads, **window)


@reads("LpPool")
def read_lp_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    (_, window), power = _pool_window(op, x), op.get("p", 2)
    mean = b.op(ops.AveragePool, b.apply(ops.Pow, b.op(ops.Abs, x), power), count_pads=True, **window)
    return b.apply(ops.Pow, b.mul(mean, dims.product(window["kernel"])), 1 / power)


@reads("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def read_global_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    kind: type[ops.Reduction] = ops.ReduceMean if op.type == "GlobalAveragePool" else ops.ReduceMax
    if op.type == "GlobalLpPool":
        if (power := op.get("p", 2)) not in (1, 2):
            total = b.reduce(ops.ReduceSum, b.apply(ops.Pow, b.op(ops.Abs, x), power), range(2, x.rank))
            return b.apply(ops.Pow, total, 1 / power)
        kind = ops.ReduceL1 if power == 1 else ops.ReduceL2
    return b.reduce(kind, x, range(2, x.rank))


@reads("Col2Im")
def read_col2im(b: Importer, op: SourceNode, x: Value, sizes: Value, kernel: Value) -> Value:
    block = kernel.integers("its block shape")
    return col2im(
        b,
        x,
        tuple(b.as_sizes(sizes, low=1)),
        block,
        pads=_stated_pads(op, len(block)),
        **_strides_and_dilations(op, len(block)),
    )
