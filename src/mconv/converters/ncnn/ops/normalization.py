"""Normalisations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.ncnn import layout, quirks, releases
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import (
    are_constants,
    choose,
    constants,
    filled_if_absent,
    optional_weight,
    require_rank,
    weight,
    with_rank,
)
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.ir.ops.normalization import affine, standardize, window_lrn
from mconv.ir.tensors import Tensor

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter


@reads("BatchNorm")
def read_batch_norm(b: Builder, layer: Layer, x: Value) -> Value:
    scale, bias, mean, variance = (weight(b, layer, name) for name in ("scale", "bias", "mean", "variance"))
    # ncnn divides by 1e-4 where it would divide by 0.
    variance = b.where(b.apply(ops.Equal, b.add(variance, layer.eps), 0), 1e-8 - layer.eps, variance)
    return b.op(ops.BatchNormalization, x, scale, bias, mean, variance, epsilon=layer.eps)


@writes(ops.BatchNormalization)
def write_batch_norm(w: NcnnWriter, node: ops.BatchNormalization) -> Rewritten:
    x, scale, bias, mean, variance = node.x, node.scale, node.bias, node.mean, node.variance
    if x.shape[0] != 1 or not are_constants([scale, bias, mean, variance]):
        return w.expand(node)
    weights = constants(scale=scale, mean=mean, variance=variance, bias=bias)
    shape = layout.by_channel(x.shape[1:])
    return w.finish(node, "BatchNorm", [w.blob(x, shape)], shape, weights, channels=scale.shape[0], eps=node.epsilon)


def _affine_weights(b: Builder, layer: Layer) -> list[Value | None]:
    return [optional_weight(b, layer, name) for name in ("scale", "bias")]


def _affine_constants(b: Builder, scale: Value | None, bias: Value | None, size: Dim) -> dict[str, Tensor]:
    """The weights of a normalisation. ncnn takes both or neither."""
    if scale is None and bias is None:
        return {}
    return constants(scale=filled_if_absent(b, scale, (size,), 1), bias=filled_if_absent(b, bias, (size,), 0))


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
    b, x, scale, bias = w.b, node.x, node.scale, node.bias
    if x.shape[0] != 1 or not are_constants([scale, bias]):
        return node.as_layer_norm(b)
    channels = static(x.shape[1], "the number of channels")
    weights = _affine_constants(b, scale, bias, channels)
    params = {"group": node.groups, "channels": channels, "eps": node.epsilon, "affine": int(bool(weights))}
    shape = layout.by_channel(x.shape[1:])
    return w.finish(node, "GroupNorm", [w.blob(x, shape)], shape, weights, **params)


@reads("LayerNorm", "RMSNorm")
def read_layer_norm(b: Builder, layer: Layer, x: Value) -> Value:
    """A normalisation of the fewest last axes that have the stated size. They never include the channels."""
    first = min(2, x.rank - 1)
    axis: int | None = first
    rows: Dim = 1  # in each channel
    for later in range(first + 1, x.rank) if layer.affine_size else ():
        block = dims.product(x.shape[later:])
        fits = dims.is_equal(block, layer.affine_size)
        if layer.affine and not isinstance(fits, int):  # its weights then fix a size, which the file may suggest
            fits = int(dims.is_equal(dims.substitute(block, b.graph.size_hints), layer.affine_size) != 0)
        rows += fits * (dims.product(x.shape[first:later]) - rows)
        if fits != 0:
            axis = later if fits == 1 else None
    if axis is None:  # the sizes decide which axes those are
        blocks = b.reshape(x, (1, x.shape[1] * rows, dims.product(x.shape[first:]) // rows))
        return b.reshape(read_layer_norm(b, layer, blocks), x.shape)
    if layer.affine:
        b.same_size(dims.product(x.shape[axis:]), layer.affine_size, "the sizes of its input and of its weights")
    shape = (layer.affine_size,) if axis == x.rank - 1 else x.shape[axis:]
    weights = [None if vector is None else b.reshape(vector, shape) for vector in _affine_weights(b, layer)]
    if layer.kind == "RMSNorm":
        return b.op(ops.RMSNormalization, x, weights[0], axis=axis, epsilon=layer.eps)
    return b.op(ops.LayerNormalization, x, *weights, axis=axis, epsilon=layer.eps)


@writes(ops.LayerNormalization, ops.RMSNormalization)
def write_layer_norm(w: NcnnWriter, node: ops.TrailingNormalization) -> Rewritten:
    b, x, scale = w.b, node.x, node.scale
    bias = node.bias if isinstance(node, ops.LayerNormalization) else None
    if isinstance(node, ops.RMSNormalization) and not w.profile.may_use(releases.first_with_layer("RMSNorm")):
        return w.expand(node)
    if not are_constants([scale, bias]):
        return affine(b, b.rebuild(node, x, *[None] * len(node.inputs[1:])), scale, bias)
    shape = layout.rows(x.shape, node.axis)
    size, natural = shape[1], layout.natural(x.shape)
    has_same_rows = natural[-1] == size or (len(natural) == 3 and natural[0] == shape[0])
    is_skipped = len(natural) == 4 and w.profile.has(quirks.LAYER_NORM_SKIPS_VOLUMES)
    if isinstance(size, int) and has_same_rows and not is_skipped:
        shape = natural
    weights = _affine_constants(b, scale, bias, size)
    params = {"affine_size": size if isinstance(size, int) else 0, "eps": node.epsilon, "affine": int(bool(weights))}
    kind = "LayerNorm" if isinstance(node, ops.LayerNormalization) else "RMSNorm"
    return w.finish(node, kind, [w.blob(x, shape)], shape, weights, **params)


@reads("MVN")
def read_mvn(b: Builder, layer: Layer, x: Value) -> Value:
    x = with_rank(b, x, max(x.rank - 1, 3))
    axes = range(1 if layer.across_channels else 2, x.rank)
    if layer.normalize_variance:
        return standardize(b, x, axes, layer.eps, inside_root=False)
    return b.sub(x, b.reduce(ops.ReduceMean, x, axes))


@reads("Normalize")
def read_normalize(b: Builder, layer: Layer, x: Value) -> Value:
    if not layer.across_spatial and not layer.across_channel:
        return x
    images = with_rank(b, x, max(x.rank - 1, 3))
    axes = [1] if layer.across_channel else []
    if layer.across_spatial:
        axes += range(2, images.rank)
    squares = b.reduce(ops.ReduceSumSquare, images, axes)
    mode = choose(("add to squares", "clip norm", "clip squares"), layer.eps_mode, "way to use epsilon")
    if mode == "add to squares":
        squares = b.add(squares, layer.eps)
    elif mode == "clip squares":
        squares = b.clip(squares, layer.eps)
    norm = b.op(ops.Sqrt, squares)
    scale = b.slice(weight(b, layer, "scale"), 0, 0, 1 if layer.channel_shared or x.rank < 4 else layer.scale_data_size)
    if mode == "clip norm":
        norm = b.clip(norm, layer.eps)
    return b.reshape(affine(b, b.div(images, norm), scale, None, axis=1), x.shape)


@reads("LRN")
def read_lrn(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 3)
    if layer.local_size % 2 and not layer.region_type:
        return b.op(ops.LRN, x, size=layer.local_size, alpha=layer.alpha, beta=layer.beta, bias=layer.bias)
    axes = choose(([1], [2, 3]), layer.region_type, "kind of region")
    before, after = layer.local_size // 2, (layer.local_size - 1) // 2
    return window_lrn(b, x, axes, before, after, layer.alpha / layer.local_size ** len(axes), layer.beta, layer.bias)


@writes(ops.LRN)
def write_lrn(w: NcnnWriter, node: ops.LRN) -> Rewritten:
    if node.x.rank != 4 or node.x.shape[0] != 1 or node.size % 2 == 0:
        return w.expand(node)
    shape, params = (
        node.x.shape[1:],
        {"local_size": node.size, "alpha": node.alpha, "beta": node.beta, "bias": node.bias},
    )
    return w.finish(node, "LRN", [w.blob(node.x, shape)], shape, **params)
