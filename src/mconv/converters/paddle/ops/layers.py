"""Layers with weights or windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mconv.converters.paddle.ops import reads
from mconv.converters.paddle.program import Layer, integers, sizes
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Pads
from mconv.ir.graph import Value, static_shape
from mconv.ir.idioms import unless_whole
from mconv.ir.ops import windows
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.normalization import affine
from mconv.ir.ops.pooling import adaptive_pool
from mconv.ir.ops.recurrent import reorder_gates
from mconv.ir.ops.sampling import Coordinates, resize, scaled_size

_GATES: dict[str, tuple[type[ops.Recurrent], list[int]]] = {
    "LSTM": (ops.LSTM, [0, 3, 1, 2]),
    "GRU": (ops.GRU, [1, 0, 2]),
}


def _channels_first(b: Builder, layer: Layer, x: Value) -> Value:
    return b.move_axis(x, -1, 1) if layer.get("data_format", "NCHW").endswith("C") else x


def _as_given(b: Builder, layer: Layer, x: Value) -> Value:
    return b.move_axis(x, 1, -1) if layer.get("data_format", "NCHW").endswith("C") else x


def _window(layer: Layer, x: Value, kernel: Sequence[int]) -> dict[str, Any]:
    strides, dilations = tuple(layer.get("strides")), tuple(layer.get("dilations", [1] * len(kernel)))
    amounts, mode = layer.get("paddings"), layer.choice("padding_algorithm", ("EXPLICIT", "SAME", "VALID"), "EXPLICIT")
    pads: Pads = tuple(zip(amounts, amounts) if len(amounts) == len(kernel) else zip(amounts[::2], amounts[1::2]))
    if mode == "SAME":  # with which Paddle drops the dilation
        pads, dilations = windows.same_pads(x.shape[2:], kernel, strides, upper=True), (1,) * len(kernel)
    return {
        "strides": strides,
        "dilations": dilations,
        "pads": windows.no_pads(len(kernel)) if mode == "VALID" else pads,
    }


@reads("conv2d", "depthwise_conv2d", "conv3d")
def read_convolution(b: Builder, layer: Layer, x: Value, filters: Value) -> Value:
    x = _channels_first(b, layer, x)
    window = _window(layer, x, static_shape(filters.shape[2:], "its kernel"))
    return _as_given(b, layer, b.op(ops.Conv, x, filters, group=layer.get("groups"), **window))


@reads("conv2d_transpose", "depthwise_conv2d_transpose")
def read_transposed_convolution(b: Builder, layer: Layer, x: Value, filters: Value, shape: Any = None) -> Value:
    x, kernel = _channels_first(b, layer, x), static_shape(filters.shape[2:], "its kernel")
    window, extra = _window(layer, x, kernel), layer.get("output_padding") or (0, 0)
    if wanted := sizes(b, shape or []):
        full = windows.spread_sizes(
            x.shape[2:], windows.extents(kernel, window["dilations"]), window["strides"], (0, 0)
        )
        extra = static_shape(
            tuple(new + sum(pads) - size for new, pads, size in zip(wanted, window["pads"], full)), "its output padding"
        )
    y = b.op(ops.ConvTranspose, x, filters, group=layer.get("groups"), output_padding=tuple(extra), **window)
    return _as_given(b, layer, y)


@reads("pool2d", "max_pool2d_with_index")
def read_pool(b: Builder, layer: Layer, x: Value, size: Any = None) -> Value:
    x, kernel = _channels_first(b, layer, x), integers(size, "its kernel") if size else layer.get("kernel_size")
    is_max, count_pads = layer.choice("pooling_type", ("max", "avg"), "max") == "max", not layer.get("exclusive", True)
    op: type[ops.Pool] = ops.MaxPool if is_max else ops.AveragePool
    window, is_ceil, is_global = _window(layer, x, kernel), layer.get("ceil_mode", False), layer.get("global_pooling")
    if layer.get("adaptive") or is_global:
        return _as_given(b, layer, adaptive_pool(b, op, x, [1, 1] if is_global else kernel))
    if count_pads and is_ceil and not is_max:  # the stated pads count, but not those of rounding up
        x, window["pads"], count_pads = b.pad(x, window["pads"]), windows.no_pads(2), False
    if is_ceil:
        window["pads"] = windows.ceil_pads(x.shape[2:], kernel, window["strides"], window["pads"])
    window |= {} if is_max else {"count_pads": count_pads}
    return _as_given(b, layer, b.op(op, x, kernel=tuple(kernel), **window))


@reads("batch_norm")
def read_batch_norm(
    b: Builder,
    layer: Layer,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
) -> Value:
    layer.ignore("momentum")
    is_fixed = not layer.get("trainable_statistics") and layer.get("is_test")
    if not (layer.get("use_global_stats") or is_fixed):
        raise Unsupported("it takes its statistics from the batch; export the model after calling eval()")
    scale, bias = scale or b.full(mean.shape, 1), bias or b.full(mean.shape, 0)
    y = b.op(
        ops.BatchNormalization, _channels_first(b, layer, x), scale, bias, mean, variance, epsilon=layer.get("epsilon")
    )
    return _as_given(b, layer, y)


@reads("layer_norm")
def read_layer_norm(b: Builder, layer: Layer, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value:
    axis = b.axis(x, layer.get("begin_norm_axis"))
    scale, bias = (each and b.reshape(each, x.shape[axis:]) for each in (scale, bias))
    return affine(b, b.op(ops.LayerNormalization, x, axis=axis, epsilon=layer.get("epsilon")), scale, bias)


@reads("group_norm", "instance_norm")
def read_group_norm(b: Builder, layer: Layer, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value:
    x = _channels_first(b, layer, x)
    y = b.op(ops.GroupNormalization, x, groups=layer.get("groups", x.shape[1]), epsilon=layer.get("epsilon"))
    return _as_given(b, layer, affine(b, y, scale, bias, axis=1))


@reads("matmul", "bmm")
def read_matmul(b: Builder, layer: Layer, left: Value, right: Value) -> Value:
    turns = layer.get("transpose_x", False), layer.get("transpose_y", False)
    return matmul(b, *(b.move_axis(x, -1, -2) if turn and x.rank > 1 else x for x, turn in zip((left, right), turns)))


@reads("embedding")
def read_embedding(b: Builder, layer: Layer, indices: Value, table: Value) -> Value:
    layer.ignore("sparse")
    if (padding := layer.get("padding_idx")) >= 0:
        is_token = b.op(ops.Not, b.apply(ops.Equal, b.iota(table.shape[0], "int64"), padding))
        table = b.mul(table, b.unsqueeze(b.cast(is_token, table.dtype), 1))
    return b.gather(table, indices, 0)


@reads("nearest_interp", "bilinear_interp", "bicubic_interp")
def read_resize(
    b: Builder, layer: Layer, x: Value, size: Value | None = None, parts: Any = None, factors: Value | None = None
) -> Value:
    layer.ignore("interp_method", "out_d")
    x, scales = _channels_first(b, layer, x), layer.get("scale")
    new, scales = [layer.get("out_h"), layer.get("out_w")], factors.array("its scales").tolist() if factors else scales
    if parts or size:
        new, scales = sizes(b, parts or [size], low=1), None
    elif scales := ((scales * 2)[:2] if scales and min(scales) > 0 else None):
        new = [scaled_size(b, old, scale) for old, scale in zip(x.shape[2:], scales)]
    is_aligned, is_shifted = layer.get("align_corners"), layer.get("align_mode") == 0 or layer.kind == "bicubic_interp"
    is_nearest = layer.kind == "nearest_interp"
    coordinates: Coordinates = (
        "align_corners" if is_aligned else "asymmetric" if is_nearest or not is_shifted else "pytorch_half_pixel"
    )
    mode: Any = "nearest" if is_nearest else layer.kind.removeprefix("bi").removesuffix("_interp")
    options = {"rounding": "round_prefer_ceil"} if is_nearest and is_aligned else {}
    factors_of_axes = (1.0, 1.0, *scales) if scales and not is_aligned else None
    return _as_given(b, layer, resize(b, x, [*x.shape[:2], *new], mode, coordinates, factors_of_axes, **options))


@reads("pixel_shuffle", "pixel_unshuffle")
def read_pixel_shuffle(b: Builder, layer: Layer, x: Value) -> Value:
    op, name = (
        (ops.DepthToSpace, "upscale_factor")
        if layer.kind == "pixel_shuffle"
        else (ops.SpaceToDepth, "downscale_factor")
    )
    return _as_given(b, layer, b.op(op, _channels_first(b, layer, x), blocksize=layer.get(name), mode="CRD"))


@reads("grid_sample")
def read_grid_sample(b: Builder, layer: Layer, x: Value, grid: Value) -> Value:
    mode = layer.choice("mode", ("bilinear",)).removeprefix("bi")
    padding = layer.choice("padding_mode", ("zeros", "border", "reflection"))
    return b.op(ops.GridSample, x, grid, mode=mode, padding=padding, align_corners=layer.get("align_corners"))


@reads("rnn")
def read_recurrent(
    b: Builder,
    layer: Layer,
    x: Value,
    states: list[Value],
    stored: list[Value],
    lengths: Value | None = None,
    *_: Value,
) -> list[Value | None]:
    """`stored` has two matrices for each layer and direction, and after all of those their two biases."""
    layer.ignore("dropout_prob", "input_size", "hidden_size")
    (op, order), directions = _GATES[layer.choice("mode", _GATES)], 1 + layer.get("is_bidirec")
    lengths, ends = unless_whole(lengths, x.shape[0]), []
    for first in range(0, layer.get("num_layers") * directions, directions):
        starts = [2 * first + offset for offset in (0, 1, len(stored) // 2, len(stored) // 2 + 1)]
        weight, recurrence, bias, more = (
            reorder_gates(b, b.stack(stored[at::2][:directions], 0), order) for at in starts
        )
        summed = 2 * recurrence.shape[2] if op is ops.GRU else bias.shape[1]  # the candidate's two must stay apart
        apart = (b.slice(part, 1, summed, part.shape[1]) for part in (bias, more))
        bias = b.concat([b.slice(b.add(bias, more), 1, 0, summed), *apart], 1)
        initial = [b.slice(state, 0, first, first + directions) for state in states]
        settings: dict[str, Any] = {
            "direction": "bidirectional" if directions == 2 else "forward",
            "linear_before_reset": op is ops.GRU,
        }
        y, *last = b.node(op, x, weight, recurrence, bias, lengths, *initial, **settings)
        x = b.reshape(b.transpose(y, (0, 2, 1, 3)), (*x.shape[:2], directions * y.shape[3]))
        ends.append(last)
    return [x, None, *(b.concat(parts, 0) for parts in zip(*ends))]
