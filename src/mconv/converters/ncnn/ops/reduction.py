"""Reductions, softmax and running sums."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.ncnn import layout, quirks, releases
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import axis_of, choose, layer_axis
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.support.notes import note

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

# In the order of their numbers.
_OPS: tuple[type[ops.Reduction], ...] = (
    ops.ReduceSum, ops.ReduceL1, ops.ReduceSumSquare, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin, ops.ReduceProd,
    ops.ReduceL1, ops.ReduceL2, ops.ReduceLogSum, ops.ReduceLogSumExp,
)  # fmt: skip
# The two stages of a reduction that is split, where they are not the op itself.
_STAGES: dict[type[ops.Reduction], tuple[type[ops.Reduction], type[ops.Reduction]]] = {
    ops.ReduceL1: (ops.ReduceL1, ops.ReduceSum),
    ops.ReduceSumSquare: (ops.ReduceSumSquare, ops.ReduceSum),
    ops.ReduceLogSum: (ops.ReduceSum, ops.ReduceLogSum),
}


@reads("Reduction")
def read_reduction(b: Builder, layer: Layer, x: Value) -> Value:
    stated = layer.axes
    if stated and not layer.fixbug0:
        if 0 in stated:
            raise Unsupported("it is from before ncnn's fix of Reduction, and names the batch axis")
        note("a Reduction lacks 5=1, so ncnn no longer loads the file; its axes count the batch, as they did then")
        stated = [axis - 1 if axis > 0 else axis for axis in stated]
    if not stated and not layer.reduce_all:
        raise Unsupported("it has no axes to reduce")
    axes = range(1, x.rank) if layer.reduce_all else [axis_of(x, axis) for axis in stated]
    y = b.mul(b.reduce(choose(_OPS, layer.operation, "operation"), x, axes, bool(layer.keepdims)), layer.coeff)
    return b.unsqueeze(y, 1) if y.rank == 1 else y


@writes(*_OPS)
def write_reduction(w: NcnnWriter, node: ops.Reduction) -> Rewritten:
    x, op = node.x, type(node)
    if op is ops.ReduceLogSumExp and w.profile.has(quirks.LOG_SUM_EXP_OVERFLOWS):
        return w.expand(node)
    if op is ops.ReduceMean and not is_float(x.dtype):
        return w.b.div(
            w.b.reduce(ops.ReduceSum, x, node.axes, node.keepdims), dims.product(x.shape[axis] for axis in node.axes)
        )
    is_global = x.rank == 4 and {*node.axes} | {axis for axis in (2, 3) if x.shape[axis] == 1} == {2, 3}
    if op in (ops.ReduceMean, ops.ReduceMax) and is_global:
        planes = layout.planes(x.shape, 2)
        return w.finish(
            node, "Pooling", [w.blob(x, planes)], planes[:1], pooling_type=int(op is ops.ReduceMean), global_pooling=1
        )
    at_hand = [(shape, axes) for shape in w.shapes_at_hand(x) if (axes := layout.find_axes(shape, x.shape, node.axes))]
    if at_hand:
        source, axes = at_hand[0]
    elif fitting := layout.arrange([x.shape], apart=node.axes):
        source, axes = fitting.shape(x.shape), tuple(map(fitting.axis, node.axes))
    else:
        first, second = _STAGES.get(op, (op, op))
        partial = w.b.reduce(first, x, node.axes[:1])
        return w.b.reshape(w.b.reduce(second, partial, node.axes[1:]), node.y.shape)
    blob = w.blob(x, source)
    shape = tuple(
        1 if axis in axes else size for axis, size in enumerate(blob.shape) if node.keepdims or axis not in axes
    )
    params = {
        "operation": _OPS.index(op),
        "reduce_all": 0,
        "axes": axes,
        "keepdims": int(node.keepdims),
        "fixbug0": 1,
    }
    return w.finish(node, "Reduction", [blob], shape or (1,), **params)


@reads("Softmax")
def read_softmax(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.axis and not layer.fixbug0:
        raise Unsupported(
            "it lacks 1=1, so it is from before ncnn's fix of Softmax, when its axis meant something else"
        )
    return b.op(ops.Softmax, x, axis=layer_axis(x, layer.axis))


@reads("CumulativeSum")
def read_cumulative_sum(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.CumSum, x, axis=layer_axis(x, layer.axis))


@writes(ops.Softmax, ops.CumSum)
def write_along_axis(w: NcnnWriter, node: ops.Softmax | ops.CumSum) -> None:
    view = w.around([node.x], node.axis)
    shape, axis = view.shape, view.axis
    if isinstance(node, ops.Softmax):
        if len(shape) == 4 and not w.profile.may_use(releases.first_with_four_axes("Softmax")):
            shape, axis = layout.middle(node.x.shape, node.axis), 1
        w.finish(node, "Softmax", [w.blob(node.x, shape)], shape, axis=axis, fixbug0=1)
    else:
        if len(shape) == 4:  # older releases refuse four axes
            shape, axis = layout.middle(node.x.shape, node.axis), 1
        w.finish(node, "CumulativeSum", [w.blob(node.x, shape)], shape, axis=axis)
