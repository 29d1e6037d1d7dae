"""Rules that choose a form which is quicker in onnxruntime."""

from __future__ import annotations

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.passes.op_patterns import Add, Div, Gather, Mul, Sub, Transpose
from mconv.passes.patterns import X, constant, only_use, rule

_MAX_COLOURS = 4
_OPERAND = constant("operand")
_STEP = Add(X, _OPERAND) | Sub(X, _OPERAND) | Mul(X, _OPERAND) | Div(X, _OPERAND) | Gather(X, _OPERAND, axis=3)


@rule(Transpose(only_use(_STEP).as_node("step"), perm=(0, 3, 1, 2)))
def preprocess_planes(b: Builder, node: ops.Transpose, step: Node, x: Value, operand: Value) -> Value | None:
    """onnxruntime takes the last axis in one go, so with the colours last it makes a call for each pixel."""
    if x.shape != step.y.shape or not dims.at_most(x.shape[3], _MAX_COLOURS):
        return None
    if isinstance(step, ops.Gather):
        return b.rebuild(step, b.transpose(x, node.perm), operand, axis=1) if operand.rank == 1 else None
    if any(size != 1 for size in operand.shape[:-1]):
        return None
    planes, operand = b.transpose(x, node.perm), b.reshape(operand, (1, -1, 1, 1))
    return b.rebuild(step, planes, operand)
