"""Reshaping, slicing and indexing."""

from __future__ import annotations

from mconv.converters.onnx.writer import Writer, writes
from mconv.converters.target import Rewritten
from mconv.ir import dims
from mconv.ir.graph import Node
from mconv.ir.ops.indexing import gather_or_zero

_END = 2**63 - 1


@writes("Transpose", "Concat", "GatherElements", "GatherND", "NonZero")
def write_unchanged(w: Writer, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, **node.attrs)


@writes("Sizes")
def write_sizes(w: Writer, node: Node) -> None:
    w.bind(node.y, w.sizes(node.sizes))


@writes("Measure")
def write_measure(w: Writer, node: Node) -> None:
    for index, name in enumerate(node.defines):
        w.define(name, w.get(node.x), index)


@writes("Iota")
def write_iota(w: Writer, node: Node) -> None:
    w.finish(node, "Range", w.scalar(0), w.scalar(node.count), w.scalar(1))


@writes("Reshape")
def write_reshape(w: Writer, node: Node) -> None:
    x = w.get(node.x)
    if w.may_be_empty(node.y):
        if 0 in node.shape or w.may_raise:
            w.need(14)
        return w.finish(node, "Reshape", x, w.sizes(node.shape), **{"allowzero": 1} if w.opset >= 14 else {})
    copied = [0 if not isinstance(dim, int) and node.x.shape[axis : axis + 1] == (dim,) else dim for axis, dim in enumerate(node.shape)]
    if dynamic := [axis for axis, dim in enumerate(copied) if not isinstance(dim, int)]:
        copied[max(dynamic, key=lambda axis: dims.weight(copied[axis]))] = -1
    return w.finish(node, "Reshape", x, w.sizes(copied))


@writes("Split")
def write_split(w: Writer, node: Node) -> None:
    w.finish(node, "Split", w.get(node.x), w.sizes(node.sizes), axis=node.axis)


@writes("Slice")
def write_slice(w: Writer, node: Node) -> None:
    x, size = w.get(node.x), node.x.shape[node.axis]
    start, stop = (bound - size if isinstance(bound - size, int) and not isinstance(bound, int) and bound != size else bound for bound in (node.start, node.stop))
    if node.step > 0:
        stop = _END if node.stop == size else stop
    else:  # -1 would count from the end
        stop = -_END if node.stop == -1 else stop if isinstance(stop, int) else node.stop - size
    w.finish(node, "Slice", x, w.sizes([start]), w.sizes([stop]), w.numbers([node.axis]), w.numbers([node.step]))


@writes("Pad")
def write_pad(w: Writer, node: Node) -> Rewritten:
    if node.mode == "symmetric" or node.x.dtype in ("int16", "uint16"):
        return w.expand(node)
    x, (before, after) = w.get(node.x), zip(*node.pads)
    value = w.b.const(node.value, node.x.dtype) if node.mode == "constant" and node.value else None
    return w.finish(node, "Pad", x, w.sizes(before + after), value, mode=node.mode)


@writes("Expand")
def write_expand(w: Writer, node: Node) -> None:
    w.finish(node, "Expand", w.get(node.x), w.sizes([1 if new == old else new for new, old in zip(node.shape, node.x.shape)]))


@writes("Tile")
def write_tile(w: Writer, node: Node) -> None:
    w.finish(node, "Tile", w.get(node.x), w.sizes(node.repeats))


@writes("DepthToSpace", "SpaceToDepth")
def write_block_move(w: Writer, node: Node) -> Rewritten:
    if node.x.rank != 4 or node.x.dtype != "float32" or (node.op, node.mode) == ("SpaceToDepth", "CRD"):
        return w.expand(node)
    return w.finish(node, node.op, node.x, **node.attrs if node.op == "DepthToSpace" else {"blocksize": node.blocksize})


@writes("Gather")
def write_gather(w: Writer, node: Node) -> Rewritten:
    if node.attrs.get("zero_outside"):
        return gather_or_zero(w.b, node.x, node.inputs[1], node.axis)
    return w.finish(node, "Gather", *node.inputs, axis=node.axis)


@writes("ScatterND", "ScatterElements")
def write_scatter(w: Writer, node: Node) -> None:
    w.need({"none": 13, "add": 16, "mul": 16}.get(node.reduction, 18))
    w.finish(node, node.op, *node.inputs, **{key: attr for key, attr in node.attrs.items() if attr != "none"})
