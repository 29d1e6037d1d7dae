"""Learns from the graph what each input is: a mask, an index, a length, or a value that is compared with constants."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mconv.checker.specs import InputSpec
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import Range
from mconv.ir.node import Node
from mconv.ir.ops.indexing import table_sizes

# Valid as a size, a divisor and an index of most tensors.
_SMALL_COUNTS, _SMALL_FACTORS = (1, 9), (1, 3)
_MIN_MASK_FACTOR = 1e3
_MAX_SPECIAL_VALUES, _MAX_LIST_OF_SIZES = 8, 8
# Larger constants stand for infinity, and ncnn holds no larger integer exactly.
_MAX_SPECIAL_FLOAT, _MAX_SPECIAL_INTEGER = 1e4, 2**24 - 2


@dataclass(frozen=True)
class _Image:
    """A value whose elements are `scale * x + offset` for elements x of an input."""

    value: Value
    scale: float = 1
    offset: float = 0

    def solve(self, number: float) -> float:
        return (number - self.offset) / self.scale


@dataclass
class Role:
    """What the uses of one input show. `limits` are images of it, each with the least and the most it may be."""

    limits: list[tuple[_Image, int, Dim]] = field(default_factory=list)
    equal_to: list[float] = field(default_factory=list)
    thresholds: list[float] = field(default_factory=list)
    # Where it is clamped, and where it lies just halfway between two results of a rounding.
    clamps: list[float] = field(default_factory=list)
    halves: list[float] = field(default_factory=list)
    is_additive_mask: bool = False
    has_other_uses: bool = False
    # It becomes a size, an index or a divisor in ways that cannot be traced.
    is_constrained: bool = False
    becomes_size: bool = False
    table_rows: int = 0

    def spec(self, value: Value, sizes: Mapping[str, int], stated: Range | None = None) -> InputSpec:
        """`stated` is the range that the user gives for it."""
        found = self._spec_by_uses(value, sizes)
        if stated is None:
            return found
        bounds = found.bounds
        if bounds and (self.limits or self.table_rows) and stated.low <= bounds[1] and bounds[0] <= stated.high:
            # An index may also count from the end of its axis.
            bounds = max(math.ceil(stated.low), bounds[0] or -bounds[1] - 1), min(math.floor(stated.high), bounds[1])
        elif bounds:  # those were a guess
            bounds = None if is_float(value.dtype) else (int(stated.low), int(stated.high))
        special = tuple(number for number in found.special_values if stated.low <= number <= stated.high)
        return replace(found, bounds=bounds, special_values=special, stated_range=(stated.low, stated.high))

    def _spec_by_uses(self, value: Value, sizes: Mapping[str, int]) -> InputSpec:
        shape = dims.evaluate(value.shape, sizes)
        is_single = math.prod(shape) == 1
        if value.dtype == "bool" or self._is_mask(value):
            return InputSpec(value.name, shape, value.dtype, is_mask=True, special_values=(1, 0) if is_single else ())
        special = self._special_values(value.dtype)
        bounds = self._bounds(value, shape, sizes)
        if bounds and (self.limits or self.table_rows):
            special = [number for number in special if bounds[0] <= number <= bounds[1]]
        elif bounds and self.becomes_size:
            special = [number for number in special if 0 < number <= 10 * bounds[1]]
        has_other_uses = self.has_other_uses or bool(self.limits)
        return InputSpec(value.name, shape, value.dtype, self.table_rows, bounds, False, tuple(special), has_other_uses)

    def _is_mask(self, value: Value) -> bool:
        if self.limits or self.table_rows or (self.thresholds and not self.is_additive_mask):
            return False
        is_tested_for_zero = bool(self.equal_to) and set(self.equal_to) <= {0, 1} and value.rank > 0
        # Positions are often counted from a mask, which is then more than a condition.
        is_only_that = not self.has_other_uses or (self.is_constrained and not is_float(value.dtype))
        return self.is_additive_mask or (is_tested_for_zero and is_only_that and len(set(self.equal_to)) == 1)

    def _bounds(self, value: Value, shape: tuple[int, ...], sizes: Mapping[str, int]) -> tuple[int, int] | None:
        ends = [(0.0, self.table_rows - 1.0)] if self.table_rows else []
        for image, least, most in self.limits:
            if isinstance(highest := dims.substitute(most, sizes), int):
                first, second = sorted((image.solve(least), image.solve(highest)))
                ends.append((first, second))
        if ends:
            low, high = math.ceil(max(0, *(end[0] for end in ends))), math.floor(min(end[1] for end in ends))
            high = high if is_float(value.dtype) else min(high, np.iinfo(value.dtype).max)
            return (low, high) if low <= high else (0, 0)
        if is_float(value.dtype):
            return _SMALL_FACTORS if self.becomes_size and math.prod(shape) <= _MAX_LIST_OF_SIZES else None
        if not (self.has_other_uses or self.equal_to or self.thresholds or self.limits):
            return 0, 0  # the graph may have dropped a use that allows one value only
        is_pixels = value.dtype in ("uint8", "int8") and math.prod(shape) > _MAX_LIST_OF_SIZES
        return _SMALL_COUNTS if (self.is_constrained or self.limits) and not is_pixels else None

    def _special_values(self, dtype: str) -> list[float]:
        """Each constant, and a value on either side of each threshold."""
        numbers = list(self.equal_to)
        for threshold in self.thresholds:
            step = 0.25 * max(abs(threshold), 1) if is_float(dtype) else 1
            centre = threshold if is_float(dtype) else round(threshold)
            numbers += [centre + step, centre - step, centre]
        if self.equal_to:  # and one that equals none of them
            half = max(self.equal_to) // 2
            numbers.append(half if half > 1 and half not in numbers else max(numbers) + 1)
        if is_float(dtype):
            return [number for number in dict.fromkeys(numbers + self.halves) if abs(number) <= _MAX_SPECIAL_FLOAT]
        numbers += [round(clamp) + step for clamp in self.clamps if math.isfinite(clamp) for step in (-1, 1)]
        low, high = max(np.iinfo(dtype).min, -_MAX_SPECIAL_INTEGER), min(np.iinfo(dtype).max, _MAX_SPECIAL_INTEGER)
        return [number for number in dict.fromkeys(numbers) if number == round(number) and low <= number <= high]


def input_roles(graph: Graph, target: Graph | None = None) -> dict[Value, Role]:
    """The constants with which the graph of a `target` compares an input are tried too."""
    uses, tables = _Uses(graph), table_sizes(graph)
    roles = {value: Role(table_rows=tables.get(value, 0)) for value in graph.inputs}
    for value, role in roles.items():
        _follow(uses, value, role)
        _find_constraints(uses, value, role)
    if target and len(target.inputs) == len(graph.inputs):
        for role, other in zip(roles.values(), input_roles(target).values()):
            if role.has_other_uses or role.table_rows or role.limits:
                role.clamps += [
                    number for number in (*other.clamps, *other.thresholds) if number not in role.thresholds
                ]
    return roles


class _Uses:
    """Which nodes take each value, and under which other names it enters or leaves a body."""

    def __init__(self, graph: Graph) -> None:
        self.takers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        self.aliases: dict[Value, list[Value]] = defaultdict(list)
        self.results = {output.value for output in graph.outputs}
        for node in graph.walk():
            for position, value in enumerate(node.inputs):
                if value is not None and (position == 0 or not isinstance(node, ops.ControlFlow)):
                    self.takers[value].append((node, position))
            skipped = int(
                isinstance(node, ops.Loop)
            )  # the step's number comes in first, and the condition goes out first
            for body in node.bodies():
                pairs = [*zip(node.inputs[1:], body.inputs[skipped:])]
                pairs += zip((output.value for output in body.outputs[skipped:]), node.outputs)
                for outer, inner in pairs:
                    self.aliases[outer].append(inner)


def _follow(uses: _Uses, start: Value, role: Role) -> None:
    waiting, seen = [_Image(start)], {start}
    while waiting:
        image = waiting.pop()
        role.has_other_uses |= image.value in uses.results
        following = [_Image(alias, image.scale, image.offset) for alias in uses.aliases[image.value]]
        for node, position in uses.takers[image.value]:
            _note_edges(node, position, image, role)
            images = list(_images(node, position, image))
            following += images
            if not images:
                _note_use(node, position, image, role)
        waiting += [each for each in following if each.value not in seen]
        seen.update(each.value for each in following)


def _images(node: Node, position: int, image: _Image) -> Iterator[_Image]:
    scale, offset = image.scale, image.offset
    if node.passes_on(position):
        yield from (_Image(value, scale, offset) for value in node.outputs)
    elif isinstance(node, ops.Neg):
        yield _Image(node.y, -scale, -offset)
    elif isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Min | ops.Max):
        number = node.inputs[1 - position].splat_value()
        if number is None or not math.isfinite(number):
            return
        if isinstance(node, ops.Min | ops.Max):
            yield _Image(node.y, scale, offset)
        elif isinstance(node, ops.Add) or (isinstance(node, ops.Sub) and position == 0):
            yield _Image(node.y, scale, offset + (number if isinstance(node, ops.Add) else -number))
        elif isinstance(node, ops.Sub):
            yield _Image(node.y, -scale, number - offset)
        elif number and (isinstance(node, ops.Mul) or (position == 0 and is_float(node.y.dtype))):
            factor = number if isinstance(node, ops.Mul) else 1 / number
            if 0 < abs(scale * factor) < math.inf:
                yield _Image(node.y, scale * factor, offset * factor)


def _note_edges(node: Node, position: int, image: _Image, role: Role) -> None:
    if isinstance(node, ops.Clip):
        role.clamps += map(image.solve, (node.low, node.high))
    elif isinstance(node, ops.Min | ops.Max) and (number := node.inputs[1 - position].splat_value()) is not None:
        role.clamps.append(image.solve(number))
    elif isinstance(node, ops.Round) and math.frexp(image.scale)[0] in (0.5, -0.5) and dims.product(node.x.shape) != 1:
        role.halves += map(image.solve, (0.5, 1.5, -2.5))  # a power of 2 keeps them exact


def _note_use(node: Node, position: int, image: _Image, role: Role) -> None:
    if (size := node.indexed_size(position)) is not None:
        role.limits.append((image, 0, size - 1))
    elif _is_sequence_lengths(node, position):
        role.limits.append((image, 1, node.x.shape[0]))
    elif isinstance(node, ops.Cast):
        role.equal_to.append(image.solve(0))
    elif isinstance(node, ops.Comparison):
        _note_comparison(node, node.inputs[1 - position], image, role)
    elif isinstance(node, ops.Add | ops.Attention) and _shuts_out(image):
        role.is_additive_mask = True
    else:
        role.has_other_uses = True


def _is_sequence_lengths(node: Node, position: int) -> bool:
    return isinstance(node, ops.Recurrent) and node.signature.input_at(position).name == "lengths"


def _shuts_out(image: _Image) -> bool:
    """Whether one of 0 and 1 becomes 0, and the other a large negative number, as before a softmax."""
    low, high = sorted((image.offset, image.scale + image.offset))
    return low <= -_MIN_MASK_FACTOR and abs(high) <= 1e-6 * abs(low)


def _note_comparison(node: Node, other: Value, image: _Image, role: Role) -> None:
    other = other.before(ops.Reshape, ops.Expand, ops.Cast, ops.Tile, where=lambda step: step.y.const is None)
    constants = np.unique(other.array()).tolist() if other.const is not None else []
    count = counter.count if (counter := other.produced_by(ops.Iota)) else None
    if len(constants) > 2 and constants == list(range(len(constants))):
        count = len(constants)
    if count is not None and not is_float(image.value.dtype):  # a one-hot index, or a length that becomes a mask
        role.limits.append((image, 0, count - 1) if isinstance(node, ops.Equal) else (image, 1, count))
    elif constants:
        if len(constants) > _MAX_SPECIAL_VALUES:  # two inputs may be the ends of a band, which must be wide at times
            constants = [constants[0], constants[-1], constants[len(constants) // 2]]
        numbers = [image.solve(number) for number in constants if math.isfinite(number)]
        (role.equal_to if isinstance(node, ops.Equal) else role.thresholds).extend(numbers)
    else:
        role.has_other_uses = True


def _find_constraints(uses: _Uses, start: Value, role: Role) -> None:
    waiting, seen = [start], {start}
    while waiting:
        value = waiting.pop()
        following = list(uses.aliases[value])
        for node, position in uses.takers[value]:
            role.becomes_size |= isinstance(node, ops.Measure)
            role.is_constrained |= isinstance(node, ops.Measure) or _needs_small_numbers(node, position)
            if not node.is_decision and node.indexed_size(position) is None:
                following += node.outputs
        waiting += [each for each in following if each not in seen]
        seen.update(following)


def _needs_small_numbers(node: Node, position: int) -> bool:
    if node.indexed_size(position) is not None or (_is_sequence_lengths(node, position)):
        return True
    is_divisor = isinstance(node, ops.Division) and position == 1
    return (is_divisor or isinstance(node, ops.Pow | ops.ReduceProd)) and not is_float(node.inputs[position].dtype)
