"""Ops that read, make or change shapes."""

from __future__ import annotations

import math
from typing import Any

from mconv.converters.openvino import elements
from mconv.converters.openvino.lowering import integers, reads
from mconv.converters.openvino.xml import Layer
from mconv.errors import NeedsShape
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Value
from mconv.ir.tensors import is_float


def index_type(layer: Layer, key: str = "output_type", default: str = "i64") -> str:
    return elements.computed_as(elements.element_type(layer, key, default))


@reads("ShapeOf")
def read_shape_of(b: Builder, layer: Layer, x: Value) -> Value:
    return b.cast(b.sizes(x.shape), index_type(layer))


@reads("Reshape")
def read_reshape(b: Builder, layer: Layer, x: Value, target: Value) -> Value:
    sizes = b.as_sizes(target, low=-1)
    # Only a number that comes from the data can turn out to be 0 or -1 when the model runs.
    from_data = [axis for axis, size in enumerate(sizes) if (dims.name_of(size) or "").startswith("#") and dims.bounds(size)[0] < 0]
    if layer.flag("special_zero"):
        for axis, size in enumerate(sizes[: x.rank]):
            sizes[axis] = size + dims.is_equal(size, 0) * x.shape[axis] if axis in from_data else x.shape[axis] if size == 0 else size
    if from_data and -1 not in sizes:
        rest = dims.product(x.shape) // dims.product(dims.maximum(size, 1) for size in sizes)
        sizes = [size + dims.is_less(size, 0) * (rest + 1) if axis in from_data else size for axis, size in enumerate(sizes)]
    return b.reshape(x, sizes)


@reads("Squeeze")
def read_squeeze(b: Builder, layer: Layer, x: Value, axes: Value | None = None) -> Value:
    named = integers(axes, "its axes") if axes else []
    may_skip = not named or layer.flag("allow_axis_skip", False)
    chosen = {b.axis(x, axis) for axis in named} if named else range(x.rank)
    unsure = [axis for axis in chosen if not isinstance(x.shape[axis], int) and not dims.at_most(2, x.shape[axis])]
    if unsure and may_skip:
        raise NeedsShape("it drops whichever axes are 1, so the rank of its result depends on the input size")
    return b.squeeze(x, *(axis for axis in chosen if x.shape[axis] == 1 or axis in unsure))


@reads("Unsqueeze")
def read_unsqueeze(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    return b.unsqueeze(x, *set(integers(axes, "its axes")))


@reads("Transpose")
def read_transpose(b: Builder, layer: Layer, x: Value, order: Value) -> Value:
    return b.transpose(x, integers(order, "its order") or reversed(range(x.rank)))


@reads("Broadcast", limits="not mode=pdpd")
def read_broadcast(b: Builder, layer: Layer, x: Value, target: Value, mapping: Value | None = None) -> Value:
    mode, shape = layer.choice("mode", ("numpy", "bidirectional", "explicit", "none"), "numpy"), b.as_sizes(target, low=0)
    if mapping and mode in ("explicit", "none"):
        own = dict(zip(integers(mapping, "its axes"), x.shape))
        x = b.reshape(x, [own.get(axis, 1) for axis in range(len(shape))])
    return b.expand(x, shape)


@reads("Tile")
def read_tile(b: Builder, layer: Layer, x: Value, repeats: Value) -> Value:
    counts = b.as_sizes(repeats, low=0)
    x = b.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return b.tile(x, [1] * (x.rank - len(counts)) + counts)


@reads("Range")
def read_range(b: Builder, layer: Layer, start: Value, stop: Value, step: Value) -> Value:
    dtype = index_type(layer) if layer.opset >= 4 else start.dtype
    start, stop, step = (b.reshape(b.cast(value, dtype), ()) for value in (start, stop, step))
    offsets = b.iota(_range_length(b, start, stop, step), dtype)
    offsets = offsets if step.uniform() == 1 else b.mul(offsets, step)
    return offsets if start.uniform() == 0 else b.add(offsets, start)


def _range_length(b: Builder, start: Value, stop: Value, step: Value) -> Dim:
    known: list[Any] = [None if (sizes := sizes_of(value)) is None else sizes.item() for value in (start, stop, step)]
    if None not in known and dims.is_static(known):
        return max(math.ceil((known[1] - known[0]) / known[2]), 0)
    if None not in known and all(map(dims.is_whole, known)) and isinstance(known[2], int):
        return dims.maximum(-((known[0] - known[1]) // known[2]), 0)
    span = b.sub(stop, start)
    count = b.op("Ceil", b.div(span, step)) if is_float(span.dtype) else b.op("Neg", b.op("FloorDiv", b.op("Neg", span), step))
    return b.as_sizes(b.apply("Max", count, 0), low=0)[0]


@reads("Eye")
def read_eye(b: Builder, layer: Layer, rows: Value, columns: Value, shift: Value, batch: Value | None = None) -> Value:
    (height,), (width,) = b.as_sizes(rows, low=0), b.as_sizes(columns, low=0)
    wanted = b.add(b.unsqueeze(b.iota(height), 1), b.reshape(b.cast(shift, "float32"), ()))
    matrix = b.cast(b.op("Equal", wanted, b.iota(width)), index_type(layer))
    return b.expand(matrix, [*(b.as_sizes(batch, low=0) if batch else ()), height, width])
