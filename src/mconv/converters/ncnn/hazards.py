"""Finds the values that cannot live in fp16, while the writer walks the graph and the expansions of its ops.

Nothing bounds an activation, so floats of unknown size are taken to lie near 1. What is found is what the graph
itself makes too large, too small or too fine.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mconv.analysis.ranges import Ranges
from mconv.converters.integers import ORDINARY_INTEGERS, integer_input_ranges
from mconv.converters.ncnn.assembly import PendingLayer
from mconv.converters.ncnn.islands import Level, Protection
from mconv.converters.ncnn.own_ops import CachedCrossAttention
from mconv.ir import ops
from mconv.ir.dtypes import FP16_MAX, FP16_MAX_INTEGER, FP16_MIN_NORMAL, is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import Range
from mconv.ir.node import Node
from mconv.schemas.ncnn_layers import FLOAT_MAX

_INTEGERS = f"integers there may pass {FP16_MAX_INTEGER}, beyond which fp16 rounds them"
_RANGE = "numbers there lie outside the range of fp16"
_SUMS = "a sum there may overflow fp16"
_EPSILON = "fp16 would lose the epsilon that keeps a number from 0"
_FEATURES = "a classical model, or a test for NaN or infinity, needs every number as it is"

_ORDINARY_FLOATS = Range(-1, 1)
_LARGE_SIZE = 4096  # what a dynamic size is taken to reach
_QUANTIZATION = ops.FakeQuantize | ops.LinearQuantization
# BinaryOp's numbers for max and min, to which an infinite scalar is as good as a large one, and for mul, div and rdiv.
_LIMITING, _SCALING, _SQUARE = (4, 5), (2, 3, 8), 4


class Hazards:
    """`wide` has the values that need fp32, each with the reason."""

    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        inputs = integer_input_ranges(graph, FP16_MAX_INTEGER)
        if graph.decoder:
            inputs |= {graph.input_named(name): Range(0, _LARGE_SIZE) for name in graph.decoder.positions}
        self._bounds = Ranges(Graph(), inputs, _LARGE_SIZE, ORDINARY_INTEGERS)
        self._typical = Ranges(Graph(), inputs, _LARGE_SIZE, ORDINARY_INTEGERS, _ORDINARY_FLOATS)
        self._logits = _logits(graph, nodes)
        self._constants: dict[Value, Range] = {}
        self._enclosing: list[Node] = []
        self.wide: dict[Value, str] = {}
        self._find_integers(graph.inputs)

    @contextmanager
    def writing(self, node: Node) -> Iterator[str]:
        """Looks at a node that is being written. Gives a reason if all its layers need fp32, whatever they pass on."""
        self._bounds.add(node)
        self._find_constants(node)
        self._typical.add(node)
        self._find_integers([*node.operands(), *node.outputs])
        self._find_quotient(node)
        self._find_sums(node)
        self._find_epsilon(node)
        for value in node.outputs:
            if is_float(value.dtype):
                self._follow(node, value)
        self._enclosing.append(node)
        try:
            yield self._reason_for_all_layers(node)
        finally:
            self._enclosing.pop()

    @property
    def is_quantizing(self) -> bool:
        """Whether a quantisation is being written. Its products are clipped, so an overflow does no harm."""
        return any(isinstance(node, _QUANTIZATION) for node in self._enclosing)

    def _reason_for_all_layers(self, node: Node) -> str:
        if any(origin.needs_fp32 for origin in node.origins):
            return _FEATURES
        if isinstance(node, ops.ReduceL2) and self._may_overflow(node, power=2):
            return _SUMS
        if isinstance(node, ops.FakeQuantize) and node.levels > FP16_MAX_INTEGER:
            return _INTEGERS
        # These are composed from floats, whose every digit counts.
        is_composed = isinstance(node, ops.Elementwise | ops.LinearQuantization | ops.Iota | ops.Sizes)
        if is_composed and any(self.wide.get(value) == _INTEGERS for value in (*node.operands(), *node.outputs)):
            return _INTEGERS
        return ""

    def _find_integers(self, values: Sequence[Value]) -> None:
        for value in values:
            if not is_float(value.dtype) and self._bounds[value].magnitude > FP16_MAX_INTEGER:
                self.wide[value] = _INTEGERS

    def _find_quotient(self, node: Node) -> None:
        """Exporters divide an index as a float and round the result, which is small but needs all its digits."""
        rounds = isinstance(node, ops.Rounding) or (isinstance(node, ops.Cast) and not is_float(node.to))
        if rounds and (step := node.x.produced_by(ops.Div, ops.Mul)) and self.wide.get(step.left) == _INTEGERS:
            self.wide[node.x] = _INTEGERS

    def _constant_range(self, value: Value) -> Range:
        """The range of a constant of any size, with the greatest floats for infinities."""
        if value not in self._constants:
            assert value.const
            low, high = math.inf, -math.inf
            for chunk in value.const.chunks():
                low, high = min(low, float(np.fmin.reduce(chunk))), max(high, float(np.fmax.reduce(chunk)))
            found = Range(low, high) if low <= high else _ORDINARY_FLOATS
            self._constants[value] = found.within(Range(-FLOAT_MAX, FLOAT_MAX))
        return self._constants[value]

    def _find_constants(self, node: Node) -> None:
        for value in _data_operands(node):
            if value.const is None or not is_float(value.dtype):
                continue
            found = self._constant_range(value)
            if (value in self._logits and _is_mask(found)) or _is_open_limit(node, found):
                continue
            self._typical.assume(value, found)
            if found.magnitude > FP16_MAX or (isinstance(node, ops.Mul | ops.Div) and _vanishes(found.magnitude)):
                self.wide[value] = _RANGE

    def _may_overflow(self, node: ops.Reduction, power: int) -> bool:
        count = self._bounds.count(node.x.shape[axis] for axis in node.axes).high
        return min(self._bounds[node.x].magnitude, FP16_MAX) ** power * count > FP16_MAX

    def _find_sums(self, node: Node) -> None:
        """Sums of squares and of exponentials overflow on ordinary activations."""
        if isinstance(node, ops.ReduceSumSquare) and self._may_overflow(node, power=2):
            self.wide[node.y] = _SUMS
        elif isinstance(node, ops.ReduceSum | ops.ReduceMean):
            chain = _trace(node.x)
            if _grows_fast(chain[-1]) and self._may_overflow(node, power=1):
                self.wide |= dict.fromkeys([*chain, node.y], _SUMS)
        elif isinstance(node, ops.Add | ops.Sub) and any(self.wide.get(value) == _SUMS for value in node.operands()):
            self.wide |= dict.fromkeys(filter(_grows_fast, node.operands()), _SUMS)

    def _find_epsilon(self, node: Node) -> None:
        if not isinstance(node, ops.Div | ops.Reciprocal | ops.Log | ops.Pow):
            return
        chain = _trace(node.right if isinstance(node, ops.Div) else node.x, ops.Sqrt)
        guard, floors = chain[-1].producer, []
        if isinstance(guard, ops.Clip):
            floors = [guard.low]
        elif isinstance(guard, ops.Add | ops.Max):
            floors = [value.splat_value() or 0 for value in guard.operands()]
        if chain[0].const is None and any(map(_vanishes, floors)):
            for value in chain:
                self.wide.setdefault(value, _EPSILON)

    def _follow(self, node: Node, value: Value) -> None:
        """Decides whether a float result inherits the hazard of an operand, or leaves fp16's range by itself."""
        reasons = {self.wide.get(operand) for operand in node.operands() if operand.const is None}
        found = self._typical[value]
        if reasons == {_INTEGERS} and FP16_MAX_INTEGER < self._bounds[value].magnitude < math.inf:
            self.wide[value] = _INTEGERS
        elif reasons == {_SUMS} and _keeps_size(node):
            self.wide[value] = _SUMS
        if found.magnitude <= FP16_MAX and not _vanishes(found.magnitude):
            return
        is_scaled = isinstance(node, ops.Mul | ops.Div) and any(operand.const for operand in node.operands())
        is_inherited = any(self.wide.get(operand) in (_RANGE, _INTEGERS) for operand in node.operands())
        if (is_scaled or is_inherited) and not self.is_quantizing and not (_is_mask(found) and self._is_logit(node)):
            self.wide.setdefault(value, _RANGE)
            return
        if isinstance(node, ops.ReduceSum | ops.ReduceL1) and found.magnitude > FP16_MAX:
            self.wide.setdefault(value, _SUMS)
        self._typical.assume(value, _ORDINARY_FLOATS)

    def _is_logit(self, node: Node) -> bool:
        """Whether only softmax sees its result. That holds for the terms of a Where if it does for their sum."""
        if self._enclosing and isinstance(self._enclosing[-1], ops.Where):
            return isinstance(node, ops.Mul | ops.Add | ops.Expand) and self._enclosing[-1].y in self._logits
        return node.y in self._logits


def protection_for_params(layer: PendingLayer) -> Protection | None:
    """What a layer needs for its own params, whatever data it gets."""
    if layer.kind == "BinaryOp" and layer.params.get("with_scalar"):
        operation, size = layer.params["op_type"], abs(layer.params["b"])
        if (size > FP16_MAX and operation not in _LIMITING) or (_vanishes(size) and operation in _SCALING):
            return Protection(Level.ISLAND, _RANGE)
    return None


def _vanishes(size: float) -> bool:
    """Whether it is a subnormal of fp16 or less. Those have few digits, and many GPUs take them for 0."""
    return 0 < size < FP16_MIN_NORMAL


def _is_mask(found: Range) -> bool:
    """Whether it overflows only to -inf, which softmax takes as well as a very low number."""
    return found.low < -FP16_MAX and found.high <= FP16_MAX


def _is_open_limit(node: Node, found: Range) -> bool:
    """Whether a constant is a limit that overflows only to the side where it limits nothing."""
    if isinstance(node, ops.Min):
        return found.low >= -FP16_MAX
    return isinstance(node, ops.Max) and found.high <= FP16_MAX


def _is_native(node: Node | None, *kinds: str) -> bool:
    return isinstance(node, ops.Native) and node.layer.kind in kinds


def _data_operands(node: Node) -> Sequence[Value]:
    """The operands that become blobs or scalars. Weights are not among them, as they stay on disk."""
    if isinstance(node, ops.Native):
        return node.arguments[: len(node.layer.inputs)] if node.layer.kind == "BinaryOp" else []
    if isinstance(node, ops.Binary | ops.Where) or (node.moves_elements and not node.weight_slots()):
        return list(node.operands())
    return []


def _trace(value: Value, *also: type[Node]) -> list[Value]:
    """A value, and those that it comes from by changes of shape or type, or by the given ops."""
    return [value, *(step.x for step in value.steps_back(ops.Reshape, ops.Transpose, ops.Expand, ops.Cast, *also))]


def _grows_fast(value: Value) -> bool:
    node = value.producer
    if value.const is not None or not is_float(value.dtype):
        return False
    if isinstance(node, ops.Mul):
        return node.left is node.right
    if isinstance(node, ops.Pow):
        return (node.right.splat_value() or 0) > 1
    if isinstance(node, ops.Exp):  # after a subtraction it is taken for the stable form
        return not node.x.produced_by(ops.Sub, ops.Neg)
    return isinstance(node, ops.Native) and node.layer.kind == "UnaryOp" and node.layer.op_type == _SQUARE


def _keeps_size(node: Node) -> bool:
    """Whether its result may be as large as its operands."""
    arithmetic = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Max | ops.Clip | ops.Relu | ops.Cast | ops.ReduceSum
    return isinstance(node, arithmetic) or node.moves_elements or node.keeps_range


def _logits(graph: Graph, nodes: Sequence[Node]) -> set[Value]:
    """The values that reach nothing but softmax, and meet no 0 as a factor on the way."""
    logits, others = set(), {output.value for output in graph.outputs}
    for node in reversed(nodes):
        gives_logits = all(value in logits and value not in others for value in node.outputs)
        for value in node.operands():
            if _takes_logits(node, value) or (gives_logits and _keeps_infinity(node, value)):
                logits.add(value)
            else:
                others.add(value)
    return logits - others


def _takes_logits(node: Node, value: Value) -> bool:
    if isinstance(node, ops.Attention | CachedCrossAttention):
        return value is node.mask
    return isinstance(node, ops.Softmax) or _is_native(node, "Softmax", "SDPA", "MultiHeadAttention")


def _keeps_infinity(node: Node, value: Value) -> bool:
    if isinstance(node, ops.Mul | ops.Div):
        return value is node.left and (node.right.splat_value() or 0) > 0
    if isinstance(node, ops.Gathering | ops.Scattering):  # a scatter may become a product with a one-hot matrix
        return False
    return isinstance(node, ops.Add | ops.Min | ops.Cast | ops.Clip) or node.moves_elements
