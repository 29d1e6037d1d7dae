"""Finds the layers that turn a model's input into a log spectrogram.

Audio comes from -1 to 1 or as 16-bit integers, and the graph does not tell which. The power of the first falls below
fp16's range in a quiet band, and that of the second lies far above it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.node import Node

_TRANSFORM = ops.Conv | ops.Linear | ops.MatMul | ops.STFT
_ARITHMETIC = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Neg | ops.ReduceSum | ops.ReduceMean
_LINEAR = _TRANSFORM | _ARITHMETIC | ops.Cast | ops.Pad
_AFTER_SQUARES = _LINEAR | ops.Clip | ops.Max | ops.Sqrt | ops.Pow


def log_spectrogram_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Each logarithm of squares of a linear transform of the inputs, with all nodes on the way to it."""
    found: set[Node] = set()
    for log in (node for node in nodes if isinstance(node, ops.Log | ops.Log1p)):
        sums, ends = _walk_back([log.x], lambda node: isinstance(node, _AFTER_SQUARES) and not _squares(node))
        squares = [node for node in ends if _squares(node)]
        if not squares or len(squares) < len(ends):
            continue
        operands = [value for node in squares for value in node.operands()]
        front, others = _walk_back(operands, lambda node: isinstance(node, _LINEAR))
        if not others and any(isinstance(node, _TRANSFORM) for node in front):
            found |= {log, *sums, *squares, *front}
    return found


def _squares(node: Node) -> bool:
    if isinstance(node, ops.Mul):
        return node.left is node.right
    if isinstance(node, ops.Pow):
        return node.right.splat_value() == 2
    return isinstance(node, ops.ReduceSumSquare | ops.ReduceL2)


def _walk_back(values: Sequence[Value], passes: Callable[[Node], bool]) -> tuple[set[Node], set[Node]]:
    """The nodes before these values that pass or only move elements, and those at which the walk ends."""
    passed: set[Node] = set()
    ends: set[Node] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node = value.producer
        if node is None or value.const is not None or node in passed or isinstance(node, ops.Sizes):
            continue
        if node.moves_elements or passes(node):
            passed.add(node)
            waiting.extend(node.operands())
        else:
            ends.add(node)
    return passed, ends
