"""Finds the ops at which an infinity may arise or arrive. It may become finite again, as in `max(log(0), -8)`.

ncnn's vector kernels give NaN for log(0), 1/0 and 1/inf, and a finite number for exp(100). The layers Log, Power and
Exp are right there, but have no shaders. So they are used only for these ops.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.analysis.ranges import Ranges
from mconv.ir import intervals, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import Range
from mconv.ir.node import Node
from mconv.schemas.ncnn_layers import FLOAT_MAX

_ORDINARY = Range(-1e6, 1e6)  # what nothing bounds is taken for finite
_ORDINARY_SIZE = 4096
_INFINITE, _MAX_EXP = 1e300, 2.5e38
_QUOTIENTS = ops.Div | ops.Reciprocal
_WITH_POLES = ops.Log | ops.Log1p | ops.Atanh | ops.Pow | _QUOTIENTS
_QUANTIZERS = ops.QuantizeLinear | ops.FakeQuantize
_MAX_EPSILON, _LEAST_NORMAL = 1e-2, 2**-126
_MAX_ANGLE = 1e7  # beyond it, ncnn's sine is as good as infinite


def nodes_with_infinities(graph: Graph, nodes: Sequence[Node], earlier: Sequence[Node] = ()) -> set[Node]:
    """`earlier` are nodes that come before these, and bound their inputs."""
    if not any(isinstance(node, _WITH_POLES | _QUANTIZERS | ops.Atan | ops.Sin | ops.Cos) for node in nodes):
        return set()
    nodes = [*earlier, *nodes]
    stated = {value: graph.input_ranges[value.name] for value in graph.inputs if value.name in graph.input_ranges}
    ranges = Ranges(Graph(), stated, _ORDINARY_SIZE, unknown_floats=_ORDINARY)
    logged, found = _logged(nodes), set[Node]()
    for node in nodes:
        ranges.add(node)
        if isinstance(node, _QUANTIZERS) and ranges[node.x].magnitude > FLOAT_MAX:
            found.add(node)
        if not node.outputs or not is_float(node.y.dtype) or node.y.const is not None:
            continue
        # Only a logarithm tells the greatest result of ncnn's exp from infinity.
        if _is_at_pole(node, ranges) or (node.y in logged and _may_overflow(node, ranges)):
            found.add(node)
            is_positive = isinstance(node, ops.Exp) or (
                isinstance(node, _QUOTIENTS) and all(ranges[value].low >= 0 for value in node.operands())
            )
            ranges.assume(node.y, Range(0 if is_positive else -_INFINITE, _INFINITE))
            continue
        if isinstance(node, ops.Log | ops.Atan | _QUOTIENTS) and ranges[node.inputs[-1]].magnitude > FLOAT_MAX:
            found |= set() if isinstance(node, ops.Div) and _divides_by_own_norm(node, ranges) else {node}
        if isinstance(node, ops.Sin | ops.Cos) and ranges[node.x].magnitude > _MAX_ANGLE:
            found.add(node)
        if sharper := _sharper_range(node, ranges):
            ranges.assume(node.y, sharper)
    return found


def _logged(nodes: Sequence[Node]) -> set[Value]:
    """The values that reach a logarithm through sums and products."""
    values: set[Value] = set()
    for node in reversed(nodes):
        keeps_size = node.moves_elements or isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Reduction)
        if isinstance(node, ops.Log) or (keeps_size and not values.isdisjoint(node.outputs)):
            values.update(node.operands())
    return values


def _may_overflow(node: Node, ranges: Ranges) -> bool:
    if not isinstance(node, ops.Exp) or ranges[node.x].high < np.log(_MAX_EXP):
        return False
    shift = node.x.produced_by(ops.Sub)
    return not (shift and shift.right.produced_by(ops.ReduceMax))


def _may_be_zero(value: Value, ranges: Ranges) -> bool:
    if value.const is not None:
        return not value.array().all()
    if (choice := value.produced_by(ops.Where)) and (test := choice.condition.produced_by(ops.Greater)):
        is_guard = test.left is choice.if_true and ranges[test.right].low >= 0
        if is_guard and not _may_be_zero(choice.if_false, ranges):
            return False
    total = value.produced_by(ops.Add)
    has_epsilon = total and any(0 < (term.splat_value() or 0) < _MAX_EPSILON for term in total.operands())
    # A sum with an epsilon, or one of many weighted terms and a bias, does not come out as exactly 0.
    has_bias = (
        (layer := value.produced_by(ops.Conv, ops.Linear)) and layer.bias and not _may_be_zero(layer.bias, ranges)
    )
    return intervals.absolute(ranges[value]).low < _LEAST_NORMAL and not has_epsilon and not has_bias


def _is_at_pole(node: Node, ranges: Ranges) -> bool:
    if isinstance(node, ops.Div):
        return _may_be_zero(node.right, ranges) and not _divides_by_own_norm(node, ranges)
    if isinstance(node, ops.Pow):
        return _may_be_zero(node.x, ranges) and ranges[node.right].low < 0
    if isinstance(node, ops.Log1p | ops.Atanh):
        return ranges[node.x].low <= -1 or (isinstance(node, ops.Atanh) and ranges[node.x].high >= 1)
    return isinstance(node, _WITH_POLES) and _may_be_zero(node.x, ranges)


def _divides_by_own_norm(node: ops.Div, ranges: Ranges) -> bool:
    """Then a divisor of 0 or infinity meets its like, which is NaN in the source too."""
    if any(origin.kind.startswith("DynamicQuantize") for origin in node.origins):  # its scale is the range of its input
        return True
    divisor = node.right.before(ops.Reshape, ops.Expand, ops.Sqrt)
    if norm := divisor.produced_by(ops.ReduceL1, ops.ReduceL2, ops.ReduceSumSquare):
        return norm.x is node.left
    total = divisor.produced_by(ops.ReduceSum, ops.ReduceMean, ops.ReduceMax)
    if total is None or ranges[total.x].low < 0:
        return False
    size = total.x.produced_by(ops.Abs, ops.Mul)
    return total.x is node.left or (size is not None and set(size.operands()) == {node.left})


def _sharper_range(node: Node, ranges: Ranges) -> Range | None:
    """The bounds that keep a divisor from 0, or show that an infinity passes on."""
    if isinstance(node, ops.Mul) and node.left is node.right:
        size = intervals.absolute(ranges[node.left])
        return intervals.multiply(size, size)
    if isinstance(node, ops.Exp):  # the elements after the last whole vector do overflow
        low, high = np.minimum(np.exp(np.minimum(ranges[node.x], 100.0)), _MAX_EXP).tolist()
        return Range(low, _INFINITE if _may_overflow(node, ranges) else high)
    if isinstance(node, ops.Sinh | ops.Cosh):
        greatest = float(np.exp(most)) if (most := ranges[node.x].magnitude) < np.log(_MAX_EXP) else _INFINITE
        return Range(-greatest if isinstance(node, ops.Sinh) else 1, greatest)
    if isinstance(node, ops.Celu) and node.alpha < 0:
        return Range(-_INFINITE, max(ranges[node.x].high, 0))
    if isinstance(node, ops.ReduceProd) and ranges[node.x].magnitude > 1:
        return Range(-_INFINITE, _INFINITE)
    if isinstance(node, ops.MaxPool) and node.may_see_only_pads():
        return Range(-FLOAT_MAX, ranges[node.x].high)
    if isinstance(node, ops.Sqrt):
        low, high = ranges[node.x].within(intervals.NOT_NEGATIVE)
        return Range(low**0.5, high if high > FLOAT_MAX else high**0.5)
    if isinstance(node, ops.Pow) and ranges[node.x].low > 0 and (power := node.right.splat_value()) and 0 < power < 1:
        return Range(*(end**power for end in ranges[node.x]))
    return None
