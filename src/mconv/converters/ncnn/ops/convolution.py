"""Convolutions in one to three dimensions, their transposes, and Fold and Unfold."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations
from typing import TYPE_CHECKING, Any

from mconv.converters.ncnn import quirks
from mconv.converters.ncnn.kernels import slow_kernels, unsafe_kernels
from mconv.converters.ncnn.ops import fast_convolutions, int8, reads, writes
from mconv.converters.ncnn.ops.activations import read_fused
from mconv.converters.ncnn.ops.common import (
    are_constants,
    constants,
    is_filter_bank,
    optional_weight,
    require_rank,
    weight,
    with_rank,
)
from mconv.converters.ncnn.ops.fast_convolutions import swap_channels
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.passes.stacking import MAX_COPIES, convolve_stacked
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Pads
from mconv.ir.graph import Value, static_shape
from mconv.ir.ops import windows
from mconv.ir.ops.convolution import col2im
from mconv.schemas.ncnn_layers import axis_param
from mconv.support.notes import note

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

SPATIAL_AXES = {1: "w", 2: "hw", 3: "dhw"}
SUFFIXES = {1: "1D", 2: "", 3: "3D"}
_SAME_PADS = {"upper": -233, "lower": -234}
_VARIANTS = [grouped + suffix for grouped in ("", "DepthWise") for suffix in SUFFIXES.values()]


def axes_of(layer: Layer) -> str:
    return "".join(axis for axis in "dhw" if f"kernel_{axis}" in layer.params)


def stated_pads(layer: Layer) -> Pads:
    return tuple(zip(layer.per_axis("pad_begin", axes_of(layer)), layer.per_axis("pad_end", axes_of(layer))))


def per_axis(count: int, **settings: Any) -> dict[str, Any]:
    """Params such as kernel_h and kernel_w, from one sequence for each of kernel, stride and so on."""
    return {
        axis_param(name, axis): item
        for name, items in settings.items()
        for axis, item in zip(SPATIAL_AXES[count], items)
    }


def _same_pads(x: Value, spans: Sequence[int], strides: Sequence[int], upper: bool) -> Pads:
    """As ncnn pads: in either mode, the odd element of a depth goes after the data."""
    pads = windows.same_pads(x.shape[2:], spans, strides, upper)
    return (*windows.same_pads(x.shape[2:], spans, strides, True)[:-2], *pads[-2:])


def read_same_pads(b: Builder, x: Value, spans: Sequence[int], strides: Sequence[int], upper: bool) -> Pads:
    """ncnn pads as soon as one axis needs it, and then applies the negative amounts of the others too."""
    totals = [span - 1 - (size - 1) % stride for size, span, stride in zip(x.shape[2:], spans, strides)]
    faults = dims.total(
        dims.is_less(own, -1 if upper else 0) * dims.is_less(0, other) for own, other in permutations(totals, 2)
    )
    if faults != 0:
        reason = "its SAME pads are negative on one axis and positive on another, so ncnn writes beyond the blob"
        if dims.at_most(1, faults):
            raise Unsupported(reason)
        note(f"{b.origins[-1]} has no defined result at some sizes, where {reason}")
        size = dims.total(x.shape[2:])
        b.same_size(size - faults, size)  # against a plain 0, it would look like a layer that takes one size only
    return _same_pads(x, spans, strides, upper)


def same_mode(w: NcnnWriter, node: windows.Windowed) -> str | None:
    """The SAME pad mode that gives a node's pads in ncnn, if one does."""
    axes = zip(node.x.shape[2:], node.spans(), node.strides)
    may_crop = not all(dims.at_most((size - 1) % stride + 1, span) for size, span, stride in axes)
    if may_crop and w.profile.has(quirks.SAME_PADS_GO_NEGATIVE):
        return None
    modes = (
        mode for mode in _SAME_PADS if node.pads == _same_pads(node.x, node.spans(), node.strides, mode == "upper")
    )
    return next(modes, None)


def _window_attributes(layer: Layer) -> dict[str, Any]:
    return {
        "strides": layer.per_axis("stride", axes_of(layer)),
        "dilations": layer.per_axis("dilation", axes_of(layer)),
    }


def _pads(b: Builder, layer: Layer, x: Value, kernel: dims.Shape) -> Pads:
    pads, window = stated_pads(layer), _window_attributes(layer)
    amounts = {amount for pair in pads for amount in pair}
    if amounts in ({-233}, {-234}):
        return read_same_pads(b, x, windows.extents(kernel, window["dilations"]), window["strides"], amounts == {-233})
    if min(amounts) < 0 < max(amounts):  # type: ignore[type-var,operator]
        raise Unsupported("it mixes negative and positive pads")
    return pads if min(amounts) >= 0 else windows.no_pads(len(pads))  # type: ignore[type-var,operator]


def _weight_and_bias(b: Builder, layer: Layer, extras: tuple[Value, ...]) -> tuple[Value, Value | None]:
    if not layer.params.get("dynamic_weight"):
        return int8.layer_weight(b, layer), optional_weight(b, layer, "bias")
    if len(extras) < 1 + layer.bias_term:
        raise Unsupported("it takes its weights from further inputs, which are missing")
    require_rank(extras[0], len(axes_of(layer)) + 2)
    return b.squeeze(extras[0], 0), b.reshape(extras[1], (-1,)) if layer.bias_term else None


@reads(*(f"Convolution{variant}" for variant in _VARIANTS))
def read_convolution(b: Builder, layer: Layer, x: Value, *extras: Value) -> Value:
    filters, bias = _weight_and_bias(b, layer, extras)
    x = int8.layer_input(b, layer, x)
    if layer.kind == "Convolution" and x.rank == 2 and filters.shape[2:] == (1, 1) and filters.shape[1] != 1:
        return int8.layer_output(b, layer, b.op(ops.Linear, x, b.squeeze(filters, 2, 3), bias))
    x = with_rank(b, x, filters.rank - 1)
    pads = _pads(b, layer, x, filters.shape[2:])
    if layer.pad_value:
        x, pads = b.pad(x, pads, value=int8.pad_value(layer)), windows.no_pads(len(pads))
    y = b.op(ops.Conv, x, filters, bias, pads=pads, group=layer.params.get("group", 1), **_window_attributes(layer))
    return int8.layer_output(b, layer, y)


@reads(*(f"Deconvolution{variant}" for variant in _VARIANTS))
def read_deconvolution(b: Builder, layer: Layer, x: Value, *extras: Value) -> Value:
    filters, bias = _weight_and_bias(b, layer, extras)
    axes, groups, window = axes_of(layer), layer.params.get("group", 1), _window_attributes(layer)
    filters = filters if layer.params.get("dynamic_weight") else swap_channels(b, filters, groups)
    x, pads = with_rank(b, x, len(axes) + 1), stated_pads(layer)
    amounts: set[Any] = {amount for pair in pads for amount in pair}
    if max(amounts) <= 0 < min(layer.per_axis("output", axes)):
        if not amounts & {-233, -234}:
            raise Unsupported("it states an output size, but no pad mode to reach it")
        spans = windows.extents(filters.shape[2:], window["dilations"])
        full = windows.spread_sizes(x.shape[2:], spans, window["strides"], layer.per_axis("output_pad", axes))
        crops = [size - wanted for size, wanted in zip(full, layer.per_axis("output", axes))]
        pads = tuple(
            (crop // 2, crop - crop // 2) if -233 in amounts else (crop - crop // 2, crop // 2) for crop in crops
        )
    elif min(amounts) < 0:
        if max(amounts) > 0:
            raise Unsupported("it mixes negative and positive pads")
        pads = windows.no_pads(len(axes))
    y = b.op(
        ops.ConvTranspose,
        x,
        filters,
        bias,
        pads=pads,
        output_padding=layer.per_axis("output_pad", axes),
        group=groups,
        **window,
    )
    return read_fused(b, layer, y)


@writes(ops.Conv, ops.ConvTranspose)
def write_convolution(w: NcnnWriter, node: ops.Convolution) -> Rewritten:
    x, filters, bias = node.x, node.weight, node.bias
    count, is_forward = x.rank - 2, isinstance(node, ops.Conv)
    if count not in SUFFIXES:
        raise Unsupported(f"ncnn has no convolution over {count} axes")
    if x.shape[0] == 0:
        raise Unsupported("it takes an empty tensor, which ncnn cannot hold")
    if x.shape[0] != 1:
        return w.each_sample(node) if x.shape[0] in range(MAX_COPIES + 1) else convolve_stacked(w.b, node)
    if faster := fast_convolutions.faster_form(w, node):
        return faster
    pads, pad_value = node.pads, 0.0
    if is_forward and (border := fast_convolutions.constant_border(w, node)):
        x, pads, pad_value = border.x, border.pads[2:], border.value
    elif not node.has_plain_pads():
        if not is_forward or not (mode := same_mode(w, node)):
            return w.expand(node)
        pads = ((_SAME_PADS[mode], _SAME_PADS[mode]),) * count
    before, after = zip(*pads)
    shape = static_shape(filters.shape, "the shape of its weights")
    params = per_axis(
        count, kernel=shape[2:], stride=node.strides, dilation=node.dilations, pad_begin=before, pad_end=after
    )
    params |= {
        "num_output": node.y.shape[1],
        "bias_term": int(bias is not None),
        "weight_data_size": dims.product(shape),
    }
    if node.group > 1:
        params["group"] = node.group
    if pad_value:
        params["pad_value"] = pad_value
    if mask := slow_kernels(node) | unsafe_kernels(node, w.graph, w.profile, w.findings):
        params["_featmask"] = mask
    if isinstance(node, ops.ConvTranspose):
        params |= per_axis(count, output_pad=node.output_padding)
    blobs, weights = [w.blob(x, x.shape[1:])], {}
    if count == 3 or (are_constants([filters, bias]) and not (is_filter_bank(node) and w.shares_weights(node))):
        weights = constants(weight=filters if is_forward else swap_channels(w.b, filters, node.group), bias=bias)
        weights |= int8.quantized_weights(node)
        if node.int8:
            params["int8_scale_term"] = 1
    else:
        blobs += [w.blob(value, value.shape) for value in (filters, bias) if value]
        params["dynamic_weight"] = 1
    kind = "Convolution" if is_forward else "Deconvolution"
    if node.group > 1:
        kind += "DepthWise"
    kind += SUFFIXES[count]
    w.finish(node, kind, blobs, node.y.shape[1:], weights, **params)
    w.fusable_layers[node.y] = w.pending_layers[-1]
    return None


@reads("DeformableConv2D")
def read_deformable(b: Builder, layer: Layer, x: Value, offsets: Value, mask: Value | None = None) -> Value:
    require_rank(x, 3)
    inputs = x, weight(b, layer, "weight"), offsets, optional_weight(b, layer, "bias"), mask
    return read_fused(
        b,
        layer,
        b.op(ops.DeformConv, *inputs, pads=stated_pads(layer), group=1, offset_group=1, **_window_attributes(layer)),
    )


@reads("Unfold")
def read_unfold(b: Builder, layer: Layer, x: Value) -> Value:
    x, kernel = with_rank(b, x, 3), layer.per_axis("kernel", "hw")
    columns = windows.unfold(
        b, b.pad(x, _pads(b, layer, x, kernel), value=layer.pad_value), kernel, **_window_attributes(layer)
    )
    return b.reshape(columns, (1, dims.product(columns.shape[1:3]), -1))


@reads("Fold")
def read_fold(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 2)
    return col2im(
        b,
        x,
        layer.per_axis("output", "hw"),
        layer.per_axis("kernel", "hw"),
        pads=stated_pads(layer),
        **_window_attributes(layer),
    )
