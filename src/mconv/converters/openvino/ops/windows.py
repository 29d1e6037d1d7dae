"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.ops.shapes import index_type
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Pads
from mconv.ir.graph import Value, static, static_shape
from mconv.ir.node import Node
from mconv.ir.ops import windows
from mconv.ir.ops.convolution import col2im
from mconv.ir.ops.pooling import adaptive_max_indices, adaptive_pool, max_pool_indices

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter


def _auto_pad(layer: Layer) -> str:
    return layer.choice("auto_pad", ("explicit", "valid", "same_upper", "same_lower"), "explicit")


def _strides_and_dilations(layer: Layer, count: int) -> dict[str, Any]:
    return {key: layer.ints(key, "") or (1,) * count for key in ("strides", "dilations")}


def _stated_pads(layer: Layer, count: int) -> Pads:
    if _auto_pad(layer) != "explicit":
        return windows.no_pads(count)
    return tuple(zip(*(layer.ints(key, "") or (0,) * count for key in ("pads_begin", "pads_end"))))


def _pads(layer: Layer, x: Value, kernel: Sequence[Any], spacing: dict[str, Any]) -> Pads:
    if _auto_pad(layer).startswith("same"):
        return windows.same_pads(
            x.shape[2:],
            windows.extents(kernel, spacing["dilations"]),
            spacing["strides"],
            _auto_pad(layer) == "same_upper",
        )
    return _stated_pads(layer, len(kernel))


def _ungrouped(b: Builder, layer: Layer, filters: Value) -> tuple[Value, int]:
    if not layer.kind.startswith("group"):
        return filters, 1
    return b.reshape(filters, (-1, *filters.shape[2:])), static(filters.shape[0], "the number of groups")


@reads("Convolution", "GroupConvolution")
def read_convolution(b: Builder, layer: Layer, x: Value, filters: Value) -> Value:
    filters, groups = _ungrouped(b, layer, filters)
    spacing = _strides_and_dilations(layer, x.rank - 2)
    if x.dtype != "float32":
        raise Unsupported(f"its input is {x.dtype}")
    kernel = static_shape(filters.shape[2:], "its kernel")
    return b.op(ops.Conv, x, filters, None, pads=_pads(layer, x, kernel, spacing), group=groups, **spacing)


@reads("ConvolutionBackpropData", "GroupConvolutionBackpropData")
def read_backprop(b: Builder, layer: Layer, x: Value, filters: Value, output_shape: Value | None = None) -> Value:
    count = x.rank - 2
    filters, groups = _ungrouped(b, layer, filters)
    spacing, pads = _strides_and_dilations(layer, count), _stated_pads(layer, count)
    output_padding = layer.ints("output_padding", "") or (0,) * count
    if output_shape:
        full = windows.spread_sizes(
            x.shape[2:], windows.extents(filters.shape[2:], spacing["dilations"]), spacing["strides"], output_padding
        )
        crops = [size - wanted for size, wanted in zip(full, b.as_sizes(output_shape, low=1), strict=True)]
        # With same_upper the odd element is cut at the start, the reverse of ONNX.
        mode = _auto_pad(layer)
        if mode.startswith("same"):
            odd = 1 if mode == "same_upper" else 0
            starts = [dims.maximum(crop + odd, 0) // 2 for crop in crops]
        else:
            starts = [before for before, _ in pads]
        pads = tuple((start, crop - start) for start, crop in zip(starts, crops))
    return b.op(ops.ConvTranspose, x, filters, None, pads=pads, output_padding=output_padding, group=groups, **spacing)


@reads("DeformableConvolution", limits="bilinear_interpolation_pad=true")
def read_deformable(
    b: Builder, layer: Layer, x: Value, offsets: Value, filters: Value, mask: Value | None = None
) -> Value:
    if not layer.flag("bilinear_interpolation_pad", False):
        raise Unsupported("without bilinear_interpolation_pad it treats the border in a way of its own")
    spacing = _strides_and_dilations(layer, 2)
    group, offset_group = layer.integer("group", 1), layer.integer("deformable_group", 1)
    return b.op(
        ops.DeformConv,
        x,
        filters,
        offsets,
        None,
        mask,
        pads=_pads(layer, x, filters.shape[2:], spacing),
        group=group,
        offset_group=offset_group,
        **spacing,
    )


def _rounded_pads(layer: Layer, x: Value, kernel: Sequence[int], spacing: dict[str, Any], pads: Pads) -> Pads:
    rounding = layer.choice("rounding_type", ("floor", "ceil", "ceil_torch"), "floor")
    spans = windows.extents(kernel, spacing["dilations"])
    # SAME pads leave nothing to round, unless the windows have gaps between them.
    has_gaps = any(span < stride for span, stride in zip(spans, spacing["strides"]))
    if rounding == "floor" or (_auto_pad(layer).startswith("same") and not has_gaps):
        return pads
    if rounding == "ceil":
        return windows.ceil_pads(x.shape[2:], spans, spacing["strides"], pads)
    return windows.ceil_pads_within(x.shape[2:], spans, spacing["strides"], pads)


@reads("MaxPool")
def read_max_pool(b: Builder, layer: Layer, x: Value) -> list[Value]:
    kernel = layer.ints("kernel")
    spacing = _strides_and_dilations(layer, len(kernel))
    pads = _rounded_pads(layer, x, kernel, spacing, _pads(layer, x, kernel, spacing))
    floats = b.cast(x, "float32")
    y = b.cast(b.op(ops.MaxPool, floats, kernel=kernel, pads=pads, **spacing), x.dtype)
    if len(layer.outputs) < 2 or not layer.outputs[1].is_used:
        return [y]
    counted = x.shape[b.axis(x, layer.integer("axis", 0)) :]
    indices = max_pool_indices(
        b, floats, b.reshape(b.iota(dims.product(counted), "int64"), counted), kernel, pads, **spacing
    )
    return [y, b.cast(indices, index_type(layer, "index_element_type"))]


@reads("AvgPool")
def read_avg_pool(b: Builder, layer: Layer, x: Value) -> Value:
    kernel = layer.ints("kernel")
    spacing = _strides_and_dilations(layer, len(kernel))
    stated = _pads(layer, x, kernel, spacing)
    # Without any pads, the CPU plugin does not count what rounding up adds either.
    count_pads = not layer.flag("exclude-pad", True) and stated != windows.no_pads(len(kernel))
    return b.op(
        ops.AveragePool,
        x,
        kernel=kernel,
        pads=_rounded_pads(layer, x, kernel, spacing, stated),
        count_pads=count_pads,
        **spacing,
    )


@reads("AdaptiveAvgPool")
def read_adaptive_average_pool(b: Builder, layer: Layer, x: Value, sizes: Value) -> Value:
    return adaptive_pool(b, ops.AveragePool, x, b.as_sizes(sizes, low=1))


@reads("AdaptiveMaxPool")
def read_adaptive_max_pool(b: Builder, layer: Layer, x: Value, sizes: Value) -> list[Value]:
    counts = b.as_sizes(sizes, low=1)
    indices = b.cast(adaptive_max_indices(b, x, counts), index_type(layer, "index_element_type", "i64"))
    return [adaptive_pool(b, ops.MaxPool, x, counts), indices]


@reads("ExtractImagePatches")
def read_image_patches(b: Builder, layer: Layer, x: Value) -> Value:
    kernel, spacing = layer.ints("sizes"), {"strides": layer.ints("strides"), "dilations": layer.ints("rates")}
    return b.concat(windows.taps(b, b.pad(x, _pads(layer, x, kernel, spacing)), kernel, **spacing), 1)


@reads("Col2Im")
def read_col2im(b: Builder, layer: Layer, x: Value, sizes: Value, kernel: Value) -> Value:
    columns = b.reshape(x, (-1, *x.shape[-2:]))
    y = col2im(
        b,
        columns,
        tuple(b.as_sizes(sizes, low=1)),
        kernel.integers("its kernel"),
        pads=_stated_pads(layer, 2),
        **_strides_and_dilations(layer, 2),
    )
    return b.reshape(y, (*x.shape[:-2], *y.shape[1:]))


# Writing


def _window(node: ops.Windowed) -> dict[str, Any] | None:
    """The attributes that describe the node's windows, or None if no attributes do."""
    if node.has_plain_pads():
        pads, auto_pad = node.pads, "explicit"
    elif not isinstance(node, ops.ConvTranspose) and (mode := node.same_mode()):
        pads, auto_pad = windows.no_pads(len(node.pads)), f"same_{mode}"
    else:
        return None
    before, after = zip(*pads)
    return {"strides": node.strides, "pads_begin": before, "pads_end": after, "auto_pad": auto_pad}


def _ends_in_pad(node: Node | None) -> bool:
    """Whether the last layer that is written for it is a Pad."""
    if isinstance(node, ops.ConvTranspose):
        return any(padding >= stride for padding, stride in zip(node.output_padding, node.strides))
    return isinstance(node, ops.Pad)


def _sees_only_padding(node: Node) -> bool:
    """Whether the first or last window of a convolution may lie in its padding, as it may for a pointwise one."""
    if not isinstance(node, ops.Conv):
        return False
    spans = ((size - 1) * dilation + 1 for size, dilation in zip(node.kernel_shape(), node.dilations))
    return any(dims.at_most(span, pad) for span, pads in zip(spans, node.pads) for pad in pads)


def _may_give_single_column(node: ops.Convolution) -> bool:
    is_plane = isinstance(node, ops.Conv) and node.x.rank > 3 and node.x.shape[1] == 1
    return is_plane and node.strides[-2] == 1 < node.strides[-1] and not dims.at_most(2, node.y.shape[-1])


@writes(ops.Conv, ops.ConvTranspose)
def write_convolution(w: OpenVinoWriter, node: ops.Convolution) -> Rewritten:
    attrs, kind, filters = _window(node), "Convolution", node.weight
    if not attrs:
        return w.expand(node)
    is_pointwise = isinstance(node, ops.Conv) and set(node.kernel_shape()) == {1}
    fault = quirks.PADDED_POINTWISE_CRASHES if set(node.strides) == {1} else quirks.STRIDE_MOVES_PAST_PADS
    has_pads = node.pads != windows.no_pads(len(node.pads))
    if ((is_pointwise and has_pads) or _sees_only_padding(node)) and w.profile.has(fault):
        # A Pad would be fused into the convolution again.
        padded = ops.Pad(node.x, pads=windows.no_pads(2) + node.pads).expand(w.b)
        return w.b.rebuild(node, padded, filters, node.bias, pads=windows.no_pads(len(node.pads)))
    if _may_give_single_column(node) and w.profile.has(quirks.SINGLE_COLUMN_IS_WRONG):
        x, filters = w.b.concat([node.x, node.x], 1), w.b.concat([filters, w.b.full(filters.shape, 0)], 1)
        return w.b.rebuild(node, x, filters, node.bias)
    if isinstance(node, ops.ConvTranspose):
        if _ends_in_pad(node):
            return w.expand(node)
        is_cropping = node.pads != windows.no_pads(len(node.pads))
        if is_cropping and _ends_in_pad(node.x.producer) and w.profile.has(quirks.PAD_MISFUSES_INTO_DECONVOLUTION):
            return w.expand(node)
        kind = "ConvolutionBackpropData"
        if node.output_padding:
            attrs["output_padding"] = node.output_padding
    if node.group > 1:
        kind = f"Group{kind}"
        filters = w.b.reshape(filters, (node.group, -1, *filters.shape[1:]))
    (y,) = w.finish(node, kind, node.x, filters, dilations=node.dilations, **attrs)
    if node.bias:
        return w.b.add(y, w.b.unsqueeze(w.b.along(node.bias, 1, y.rank), 0))
    return y


@writes(ops.MaxPool, ops.AveragePool)
def write_pool(w: OpenVinoWriter, node: ops.MaxPool | ops.AveragePool) -> Rewritten:
    attrs, kind = _window(node), "MaxPool"
    if not attrs or set(node.dilations) != {1}:
        return w.expand(node)
    if any(pad >= size for pad, size in zip(attrs["pads_begin"] + attrs["pads_end"], node.kernel * 2)):
        return w.expand(node)
    if isinstance(node, ops.AveragePool):
        kind = "AvgPool"
        attrs["exclude-pad"] = not node.count_pads
    (y,) = w.finish(node, kind, node.x, kernel=node.kernel, rounding_type="floor", **attrs)
    if kind == "MaxPool" and _may_fall_next(node.y) and w.profile.has(quirks.ACTIVATION_MOVES_BEFORE_MAX_POOL):
        return w.b.op(ops.Max, y, y)  # nothing is moved past a layer with two inputs
    return y


def _may_fall_next(x: Value) -> bool:
    """Whether the activations that follow include one that does not keep the order of its inputs."""
    while len(x.consumers) == 1 and isinstance(step := x.consumers[0], ops.Unary | ops.PRelu):
        is_leaky = isinstance(step, ops.LeakyRelu) and step.alpha >= 0
        if not is_leaky and not isinstance(step, ops.Relu | ops.Clip | ops.Sigmoid | ops.Tanh):
            return True
        x = step.y
    return False
