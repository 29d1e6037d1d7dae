"""Ops that combine or rank the elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.ir.dtypes import Array
from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import OPS, Op, Type, defines, expands, like_input, with_axis

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


@defines("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def infer_reduce(b: Builder, node: Node) -> Type:
    sizes = [(1 if axis in node.axes else size, axis) for axis, size in enumerate(node.x.shape)]
    return tuple(size for size, axis in sizes if node.keepdims or axis not in node.axes), node.x.dtype


def _reduce(function: Callable[..., Any], node: Node, x: Array) -> Any:
    return function(x, node.axes, keepdims=node.keepdims)


_FOLDED: dict[str, tuple[Callable[..., Any], str | None]] = {
    "Sum": (np.sum, "Add"), "Prod": (np.prod, "Mul"), "Max": (np.max, "Max"), "Min": (np.min, "Min"),
    "Mean": (np.mean, None),
}  # fmt: skip
for _kind, (_function, _pairwise) in _FOLDED.items():
    OPS[f"Reduce{_kind}"] = Op(
        infer_reduce, partial(_reduce, _function), OPS[_pairwise].on_sizes if _pairwise else None
    )


@expands("ReduceLogSumExp")
def expand_log_sum_exp(b: Builder, node: Node) -> Value:
    peak = b.reduce("Max", node.x, node.axes)
    rest = b.op("Log", b.reduce("Sum", b.op("Exp", b.sub(node.x, peak)), node.axes))
    return b.reshape(b.add(peak, rest), node.y.shape)


defines("Softmax", "LogSoftmax")(like_input)
defines("CumSum", evaluate=lambda node, x: np.cumsum(x, node.axis))(like_input)


@expands("LogSoftmax")
def expand_log_softmax(b: Builder, node: Node) -> Value:
    return b.sub(node.x, b.reduce("LogSumExp", node.x, [node.axis]))


@defines("ArgMax")
def infer_arg_max(b: Builder, node: Node) -> Type:
    """The first of equal elements wins. The axis stays, with size 1."""
    return with_axis(node.x.shape, node.axis, 1), "int64"


@expands("ArgMax")
def expand_arg_max(b: Builder, node: Node) -> Value:
    size = node.x.shape[node.axis]
    is_peak = b.cast(b.op("GreaterOrEqual", node.x, b.reduce("Max", node.x, [node.axis])), "int64")
    from_end = b.along(b.sub(size, b.iota(size, "int64")), node.axis, node.x.rank)
    return b.sub(size, b.reduce("Max", b.mul(is_peak, from_end), [node.axis]))


@defines("TopK")
def infer_top_k(b: Builder, node: Node) -> list[Type]:
    """Values and indices, best first; among equals the lower index comes first."""
    shape = with_axis(node.x.shape, node.axis, node.k)
    return [(shape, node.x.dtype), (shape, "int64")]
