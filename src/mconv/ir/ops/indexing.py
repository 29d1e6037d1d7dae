"""Ops that pick or place elements by an index tensor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Node, Value, static
from mconv.ir.ops.registry import Type, defines, expands, like_input, with_axis
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


@defines("Gather", evaluate=lambda node, x, indices: x.take(indices, node.axis), moves=True)
def infer_gather(b: Builder, node: Node) -> Type:
    """Negative indices count from the end. Others outside the axis give 0 if `zero_outside` is set."""
    return with_axis(node.x.shape, node.axis, *node.inputs[1].shape), node.x.dtype


def gather_or_zero(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    size = x.shape[axis]
    inside = b.apply("Min", b.apply("Max", indices, -size), size - 1)
    is_valid = b.reshape(b.op("Equal", inside, indices), indices.shape + (1,) * (x.rank - axis - 1))
    return b.where(is_valid, b.gather(x, inside, axis), 0)


def one_hot(b: Builder, indices: Value, depth: dims.Dim) -> Value:
    """True where a new last axis equals the index."""
    return b.op("Equal", b.unsqueeze(indices, -1), b.iota(depth, indices.dtype))


def from_the_start(b: Builder, indices: Value, size: dims.Dim) -> Value:
    """Indices of which the negative ones, which count from the end, no longer do."""
    return b.where(b.apply("Less", indices, 0), b.add(indices, size), indices)


def _selector(b: Builder, indices: Value, depth: dims.Dim, dtype: str) -> Value:
    return b.cast(one_hot(b, from_the_start(b, indices, depth), depth), dtype)


@expands("Gather")
def expand_gather(b: Builder, node: Node) -> Value:
    x, indices = node.inputs
    size = x.shape[node.axis]
    selector = _selector(b, b.reshape(indices, (-1,)), size, x.dtype)
    before, after = dims.product(x.shape[: node.axis]), dims.product(x.shape[node.axis + 1 :])
    if after == 1:
        picked = b.op("MatMul", b.reshape(x, (before, size)), b.transpose(selector, (1, 0)))
    else:
        picked = b.op("MatMul", selector, b.reshape(x, (before, size, after)))
    return b.reshape(picked, node.y.shape)


@defines("GatherElements")
def infer_gather_elements(b: Builder, node: Node) -> Type:
    return node.inputs[1].shape, node.x.dtype


@expands("GatherElements")
def expand_gather_elements(b: Builder, node: Node) -> Value:
    x, indices = node.inputs
    for axis, size in enumerate(indices.shape):
        x = x if axis == node.axis else b.slice(x, axis, 0, size)
    candidates = b.unsqueeze(b.move_axis(x, node.axis, -1), node.axis)
    return b.reduce("Sum", b.mul(candidates, _selector(b, indices, x.shape[node.axis], x.dtype)), [-1], False)


@defines("GatherND")
def infer_gather_nd(b: Builder, node: Node) -> Type:
    x, indices = node.inputs
    depth = static(indices.shape[-1], "the length of an index")
    return (*indices.shape[:-1], *x.shape[node.batch_dims + depth :]), x.dtype


@expands("GatherND")
def expand_gather_nd(b: Builder, node: Node) -> Value:
    x, indices = node.inputs
    end = node.batch_dims + indices.shape[-1]
    position = b.full(indices.shape[:-1], 0, indices.dtype)
    for axis, size in enumerate(x.shape[:end]):
        if axis < node.batch_dims:
            index = b.along(b.iota(size, indices.dtype), axis, position.rank)
        else:
            index = from_the_start(b, b.take(indices, -1, axis - node.batch_dims), size)
        position = b.add(b.mul(position, size), index)
    return b.gather(b.reshape(x, (-1, *x.shape[end:])), position, 0)


def _scatter_nd(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    result = x.copy()
    where = tuple(np.moveaxis(indices, -1, 0))
    if node.reduction == "none":
        result[where] = updates
    else:
        {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[node.reduction].at(
            result, where, updates
        )
    return result


defines("ScatterND", evaluate=_scatter_nd, moves=True)(like_input)
defines("ScatterElements")(like_input)


@expands("ScatterND")
def expand_scatter_nd(b: Builder, node: Node) -> Value:
    x, indices, updates = node.inputs
    if indices.const is None or node.reduction != "none":
        raise Unsupported("it writes to places that depend on the data, or combines values there")
    places = [static(size, "the size of a scattered axis") for size in x.shape[: indices.shape[-1]]]
    sources = np.arange(limits.table(math.prod(places))).reshape(places)
    count = static(dims.product(indices.shape[:-1]), "the number of updates")
    sources[tuple(indices.array().reshape(count, -1).T)] = sources.size + np.arange(count)
    rows = [b.reshape(part, (-1, *x.shape[len(places) :])) for part in (x, updates)]
    return b.gather(b.concat(rows, 0), sources, 0)


@defines("NonZero", evaluate=lambda node, x: np.nonzero(x))
def infer_non_zero(b: Builder, node: Node) -> Type:
    if node.x.const is not None:
        return (node.x.rank, int(np.count_nonzero(node.x.array()))), "int64"
    return (node.x.rank, b.unknown_size()), "int64"


def compress(b: Builder, x: Value, keep: Value) -> Value:
    """The rows of `x` for which the vector `keep` is true."""
    return b.gather(x, b.take(b.op("NonZero", keep), 0, 0), 0)


def table_sizes(graph: Graph) -> dict[Value, int]:
    """For each integer input whose numbers pick rows of a constant table, how many rows it has."""
    sizes = {value: graph.table_rows[value.name] for value in graph.inputs if value.name in graph.table_rows}
    for node in graph.nodes:
        if node.op == "Gather" and node.axis == 0 and node.x.const is not None:
            indices = node.inputs[1]
            while (step := indices.made_by("Reshape", "Cast", "Clip")) and step.x.dtype in ("int32", "int64"):
                indices = step.x
            if indices in graph.inputs and indices.dtype in ("int32", "int64"):
                sizes[indices] = min(sizes.get(indices, node.x.const.shape[0]), node.x.const.shape[0])
    return sizes
