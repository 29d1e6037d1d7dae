"""Normalisations."""

from __future__ import annotations

from mconv.converters.ncnn import layout, quirks
from mconv.converters.ncnn.ops.common import choose, optional_weight, require_rank, weight, with_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.reader import reads
from mconv.converters.ncnn.writer import NcnnWriter, are_constants, constants, writes
from mconv.converters.writer import Rewritten
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.ops.normalization import affine, standardize, window_lrn


@reads("BatchNorm")
def read_batch_norm(b: Builder, layer: Layer, x: Value) -> Value:
    scale, bias, mean, variance = (weight(b, layer, name) for name in ("scale", "bias", "mean", "variance"))
    # ncnn divides by 1e-4 where it would divide by 0.
    variance = b.where(b.apply(ops.Equal, b.add(variance, layer.eps), 0), 1e-8 - layer.eps, variance)
    return b.op(ops.BatchNormalization, x, scale, bias, mean, variance, epsilon=layer.eps)


@writes(ops.BatchNormalization)
def write_batch_norm(w: NcnnWriter, node: ops.BatchNormalization) -> Rewritten:
    x, scale, bias, mean, variance = node.inputs
    if x.shape[0] != 1 or not are_constants(node.inputs[1:]):
        return w.expand(node)
    weights = constants(scale=scale, mean=mean, variance=variance, bias=bias)
    shape = layout.by_channel(x.shape[1:])
    return w.finish(node, "BatchNorm", [w.blob(x, shape)], shape, weights, channels=scale.shape[0], eps=node.epsilon)


def _affine_weights(b: Builder, layer: Layer) -> list[Value | None]:
    return [optional_weight(b, layer, name) for name in ("scale", "bias")]


@reads("InstanceNorm")
def read_instance_norm(b: Builder, layer: Layer, x: Value) -> Value:
    images = with_rank(b, x, max(x.rank - 1, 3))
    if not layer.affine:
        return b.reshape(b.op(ops.LayerNormalization, images, None, None, axis=2, epsilon=layer.eps), x.shape)
    return b.reshape(
        b.op(ops.GroupNormalization, images, *_affine_weights(b, layer), groups=layer.channels, epsilon=layer.eps),
        x.shape,
    )


@reads("GroupNorm")
def read_group_norm(b: Builder, layer: Layer, x: Value) -> Value:
    b.same_size(x.shape[1], layer.channels // layer.group * layer.group, "the channels of its input and of its groups")
    return b.op(ops.GroupNormalization, x, *_affine_weights(b, layer), groups=layer.group, epsilon=layer.eps)


@writes(ops.GroupNormalization)
def write_group_norm(w: NcnnWriter, node: ops.GroupNormalization) -> Rewritten:
    b, (x, scale, bias) = w.b, node.inputs
    if x.shape[0] != 1 or not are_constants([scale, bias]):
        return node.as_layer_norm(b)
    channels = static(x.shape[1], "the number of channels")
    weights = constants(scale=scale or b.full((channels,), 1), bias=bias or b.full((channels,), 0))
    params = {"group": node.groups, "channels": channels, "eps": node.epsilon, "affine": int(bool(scale or bias))}
    shape = layout.by_channel(x.shape[1:])
    return w.finish(node, "GroupNorm", [w.blob(x, shape)], shape, weights, **params)


@reads("LayerNorm", "RMSNorm")
def read_layer_norm(b: Builder, layer: Layer, x: Value) -> Value:
    """The block is the shortest run of last axes that has the stated size. It never spans the channels."""
    longest = max(x.rank - 2, 1)
    count = 1
    while count < longest and not (
        layer.affine_size
        and static(dims.product(x.shape[-count:]), "the size that decides what it normalises") == layer.affine_size
    ):
        count += 1
    axis = x.rank - count
    if layer.affine:
        b.same_size(dims.product(x.shape[axis:]), layer.affine_size, "the sizes of its input and of its weights")
    weights = [
        vector and b.reshape(vector, (layer.affine_size,) if axis == x.rank - 1 else x.shape[axis:])
        for vector in _affine_weights(b, layer)
    ]
    if layer.kind == "RMSNorm":
        return b.op(ops.RMSNormalization, x, weights[0], axis=axis, epsilon=layer.eps)
    return b.op(ops.LayerNormalization, x, *weights, axis=axis, epsilon=layer.eps)


@writes(ops.LayerNormalization, ops.RMSNormalization)
def write_layer_norm(w: NcnnWriter, node: ops.TrailingNormalization) -> Rewritten:
    b, x, (scale, bias) = w.b, node.x, [*node.inputs[1:], None][:2]
    if not are_constants([scale, bias]):
        return affine(b, b.rebuild(node, x, *[None] * len(node.inputs[1:])), scale, bias)
    shape = layout.rows(x.shape, node.axis)
    size, natural = shape[1], layout.natural(x.shape)
    has_same_rows = natural[-1] == size or (len(natural) == 3 and natural[0] == shape[0])
    is_skipped = len(natural) == 4 and w.profile.has(quirks.LAYER_NORM_SKIPS_VOLUMES)
    if isinstance(size, int) and has_same_rows and not is_skipped:
        shape = natural
    weights = constants(scale=scale or b.full((size,), 1), bias=bias or b.full((size,), 0)) if scale or bias else {}
    params = {"affine_size": size if isinstance(size, int) else 0, "eps": node.epsilon, "affine": int(bool(weights))}
    return w.finish(
        node,
        "LayerNorm" if isinstance(node, ops.LayerNormalization) else "RMSNorm",
        [w.blob(x, shape)],
        shape,
        weights,
        **params,
    )


@reads("MVN")
def read_mvn(b: Builder, layer: Layer, x: Value) -> Value:
    x = with_rank(b, x, max(x.rank - 1, 3))
    axes = range(1 if layer.across_channels else 2, x.rank)
    return (
        standardize(b, x, axes, layer.eps, inside_root=False)
        if layer.normalize_variance
        else b.sub(x, b.reduce(ops.ReduceMean, x, axes))
    )


@reads("Normalize")
def read_normalize(b: Builder, layer: Layer, x: Value) -> Value:
    if not layer.across_spatial and not layer.across_channel:
        return x
    images = with_rank(b, x, max(x.rank - 1, 3))
    power = b.reduce(
        ops.ReduceSumSquare,
        images,
        [1] * bool(layer.across_channel) + [*range(2, images.rank)] * bool(layer.across_spatial),
    )
    mode = choose(("added", "length", "power"), layer.eps_mode, "way to use epsilon")
    length = b.op(
        ops.Sqrt,
        b.add(power, layer.eps) if mode == "added" else b.clip(power, layer.eps) if mode == "power" else power,
    )
    scale = b.slice(weight(b, layer, "scale"), 0, 0, 1 if layer.channel_shared or x.rank < 4 else layer.scale_data_size)
    y = b.div(images, b.clip(length, layer.eps) if mode == "length" else length)
    return b.reshape(affine(b, y, scale, None, axis=1), x.shape)


@reads("LRN")
def read_lrn(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 3)
    if layer.local_size % 2 and not layer.region_type:
        return b.op(ops.LRN, x, size=layer.local_size, alpha=layer.alpha, beta=layer.beta, bias=layer.bias)
    axes = choose(([1], [2, 3]), layer.region_type, "kind of region")
    return window_lrn(
        b,
        x,
        axes,
        layer.local_size // 2,
        (layer.local_size - 1) // 2,
        layer.alpha / layer.local_size ** len(axes),
        layer.beta,
        layer.bias,
    )


@writes(ops.LRN)
def write_lrn(w: NcnnWriter, node: ops.LRN) -> Rewritten:
    if node.x.rank != 4 or node.x.shape[0] != 1 or node.size % 2 == 0:
        return w.expand(node)
    shape, params = (
        node.x.shape[1:],
        {"local_size": node.size, "alpha": node.alpha, "beta": node.beta, "bias": node.bias},
    )
    return w.finish(node, "LRN", [w.blob(node.x, shape)], shape, **params)
