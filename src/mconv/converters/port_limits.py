"""The values and sizes of its inputs for which a target is exact, where its types hold less than the source's.

Interval analysis proves a set of ranges and bounds to be safe. The search starts from ordinary use, which must be
safe, and widens each limit as far as the proof holds.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mconv.analysis.empty_sizes import MAX_SIZE, sizes_without_empty_tensors
from mconv.analysis.liveness import needed_nodes
from mconv.analysis.ranges import Ranges
from mconv.analysis.sizing import stated_bounds
from mconv.analysis.special_values import inputs_with_special_values
from mconv.converters.integers import WIDE, ExactIntegers, IntegerLimit, exact_integers
from mconv.converters.profile import Profile
from mconv.converters.reader import port_bounds, with_stated_limits
from mconv.converters.registry import FORMATS, TARGETS
from mconv.converters.writer import Writer
from mconv.ir import dims
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import EVERYTHING, Range, type_range, union
from mconv.ir.least_sizes import first_not_negative
from mconv.ir.node import Node
from mconv.results.conversions import Port
from mconv.support.wording import range_text

_ORDINARY_FLOATS, _ALL_FLOATS = Range(-255, 255), Range(-3.4e38, 3.4e38)
_ORDINARY_BATCH, _ORDINARY_SIZE = 8, 512
_ORDINARY_VOLUME_SIZE = 64  # a cube then has as many elements as an ordinary image
# Nothing bounds the results of layers with weights. As integers they are places, classes or counts.
_FROM_WEIGHTS = Range(-4096, 4096)
_MAX_ELEMENTS = 2**31  # of an input


class _Limits(NamedTuple):
    """The range of each input, and the most that each dynamic size may be."""

    values: dict[Value, Range]
    sizes: dict[str, int]


def unlimited_inputs(graph: Graph, profile: Profile) -> set[str]:
    """The inputs that may hold NaN and infinity. It takes the graph before the target's passes replace its tests."""
    formats = (FORMATS.get(key) for key in (profile.source_format, profile.format))
    keep_them = all(each and each.has_special_values for each in formats)
    names = {value.name for value in graph.inputs} if keep_them else inputs_with_special_values(graph)
    return names - graph.input_ranges.keys()


def limit_ports(writer: Writer, unlimited: set[str]) -> None:
    """Gives the writer's ports their ranges and bounds, or the writer an obstacle if ordinary use would not fit."""
    graph = writer.graph
    writer.inputs = [
        replace(port, finite=is_float(value.dtype) and value.name not in unlimited)
        for port, value in zip(with_stated_limits(writer.inputs, graph), graph.inputs)
    ]
    _limit_to_exact_numbers(writer)
    for size in graph.positive_sizes:
        for atom in (atoms := dims.symbol_atoms(size)):
            others_at_least = dims.substitute(size, {other.name: int(max(other.low, 0)) for other in atoms - {atom}})
            _bound(writer, atom.name, first_not_negative(others_at_least - 1, atom), math.inf)
    if writer.profile.is_same_format:
        return
    if not TARGETS[writer.profile.format].has_empty_tensors:
        _refuse_empty_inputs(writer)
        _keep_filled(writer, sizes_without_empty_tensors(writer.nodes, graph))
    elif any(map(writer.nonzero_sizes, writer.nodes)):
        _keep_filled(writer, sizes_without_empty_tensors(writer.nodes, graph, writer.nonzero_sizes))


def _refuse_empty_inputs(writer: Writer) -> None:
    states, equal = {state.input for state in writer.graph.state}, set(writer.graph.equalities)
    for value in writer.graph.inputs:
        is_empty = any(size == 0 or (size, 0) in equal or (0, size) in equal for size in value.shape)
        if is_empty and not dims.is_static(value.shape) and value.name not in states:
            writer.obstacles.add(f'input "{value.name}"', "it is always empty, which hides its sizes in the target")
            writer.obstacles.need_shapes = True


def _keep_filled(writer: Writer, places: Iterator[tuple[Node, dims.Atom, range | None]]) -> None:
    for node, atom, sizes in places:
        if sizes is None:
            reason = f"a tensor there is empty for some values of {atom.name}, which the target cannot compute with"
            writer.obstacles.add(node.origins[-1], reason)
            writer.obstacles.need_shapes = True
        else:
            _bound(writer, atom.name, sizes.start, math.inf if MAX_SIZE in sizes else sizes[-1])


def _bound(writer: Writer, name: str, least: int, most: float) -> None:
    for at, (port, value) in enumerate(zip(writer.inputs, writer.graph.inputs)):
        if name in dims.symbols_in(value.shape):
            low, high = port.bounds.get(name, (1, None))
            both = max(low, least), min(high or math.inf, most)
            writer.inputs[at] = replace(port, bounds=port.bounds | port_bounds({name: both}))


def _limit_to_exact_numbers(writer: Writer) -> None:
    graph, target = writer.graph, writer.integer_limit
    is_other_format = not writer.profile.is_same_format
    integers = exact_integers(graph, target) if target and is_other_format else ExactIntegers({}, {})
    if not (integers.places or integers.ordinary_inputs or graph.size_limits):
        return
    search = _Search(graph, integers)
    if (limits := search.widest() or search.widest_for_volumes()) is None:
        writer.obstacles.add(*next(search.faults(search.ordinary)))
        writer.obstacles.need_shapes |= search.is_safe(search.ordinary._replace(sizes=search.least_sizes()))
        writer.obstacles.safe_ranges |= search.narrower_ranges()
        return
    writer.inputs = [search.described(limits, *pair) for pair in zip(writer.inputs, graph.inputs)]
    if integers.limit:
        writer.outputs = list(_with_output_ranges(writer.outputs, graph, limits, integers.limit))


class _Search:
    def __init__(self, graph: Graph, integers: ExactIntegers) -> None:
        self.graph, self.target, self.places = graph, integers.limit, integers.places
        in_bodies = [value for node in graph.nodes if any(node.bodies()) for value in node.outputs]
        self.part = Graph(nodes=needed_nodes(graph.nodes, [*self.places, *in_bodies]))
        values = {value: _ORDINARY_FLOATS for value in graph.inputs if is_float(value.dtype)} | integers.ordinary_inputs
        values |= {value: graph.input_ranges[value.name] for value in graph.inputs if value.name in graph.input_ranges}
        self.atoms = {atom.name: atom for atom in dims.symbol_atoms([value.shape for value in graph.inputs])}
        batches = {dims.name_of(value.shape[0]) for value in graph.inputs if value.rank > 1}
        sizes = {
            name: int(max(atom.low, _ORDINARY_BATCH if name in batches else _ORDINARY_SIZE))
            for name, atom in self.atoms.items()
        }
        sizes |= {name: int(atom.high) for name, atom in self.atoms.items() if atom.high < math.inf}
        self.ordinary = _Limits(values, sizes)
        self.unlimited = _Limits(
            {value: self._all_values(value) for value in values}, {name: self._largest_size(name) for name in sizes}
        )

    def _all_values(self, value: Value) -> Range:
        if value.name in self.graph.input_ranges:
            return self.graph.input_ranges[value.name]
        if is_float(value.dtype):
            return _ALL_FLOATS
        return type_range(value.dtype).within(self.target.exact if self.target else EVERYTHING)

    def _largest_size(self, name: str) -> int:
        if self.atoms[name].high < math.inf:
            return int(self.atoms[name].high)
        shapes = [value.shape for value in self.graph.inputs if name in dims.symbols_in(value.shape)]
        others = max(math.prod(dims.evaluate(shape, self.ordinary.sizes | {name: 1})) for shape in shapes)
        return max(_MAX_ELEMENTS // max(others, 1) - 1, self.ordinary.sizes[name])

    def least_sizes(self) -> dict[str, int]:
        return {name: max(int(atom.low), 1) for name, atom in self.atoms.items()}

    def faults(self, limits: _Limits) -> Iterator[tuple[object, str]]:
        ranges = Ranges(self.part, limits.values, _ORDINARY_SIZE, _FROM_WEIGHTS, size_limits=limits.sizes)
        for size, most, place, reason in self.graph.size_limits:
            if (reached := ranges.size(size).high) > most:
                yield place, f"the size {size} there may reach {reached:.2g}, but {reason}"
        for value, place in self.places.items():
            assert self.target
            if ranges[value].within(self.target.exact) != ranges[value]:
                yield place, f"integers there may reach {ranges[value].magnitude:.2g}, but {self.target.description}"

    def is_safe(self, limits: _Limits) -> bool:
        return next(self.faults(limits), None) is None

    def widest(self) -> _Limits | None:
        """None if not even ordinary use is safe."""
        if not self.is_safe(self.ordinary):
            return None
        if self.is_safe(self.unlimited):
            return self.unlimited
        limits = self._last_safe(range(32), lambda step: self._with_sizes(self.ordinary, 2**step))
        for name, most in self.unlimited.sizes.items():  # some play no part
            if limits.sizes[name] < most and self.is_safe(wider := limits._replace(sizes=limits.sizes | {name: most})):
                limits = wider
        start = limits
        limits = self._last_safe(range(33), lambda step: self._with_values(start, 2**step))
        for value, whole in self.unlimited.values.items():
            wider = limits._replace(values=limits.values | {value: whole})
            if limits.values[value] != whole and self.is_safe(wider):
                limits = wider
        return limits

    def widest_for_volumes(self) -> _Limits | None:
        """The same with smaller ordinary sizes for inputs of five axes or three dynamic ones. Stated bounds stay."""
        samples = [value.shape[1:] for value in self.graph.inputs]
        names = dims.symbols_in([shape for shape in samples if len(shape) > 3 or len(dims.symbols_in(shape)) > 2])
        smaller = {
            name: int(max(self.atoms[name].low, _ORDINARY_VOLUME_SIZE))
            for name in names
            if self.atoms[name].high == math.inf
        }
        self.ordinary = self.ordinary._replace(sizes=self.ordinary.sizes | smaller)
        return self.widest() if smaller else None

    def _last_safe(self, steps: range, limits_at: Callable[[int], _Limits]) -> _Limits:
        return limits_at(max(bisect_left(steps, True, key=lambda step: not self.is_safe(limits_at(step))) - 1, 0))

    def _with_sizes(self, limits: _Limits, factor: int) -> _Limits:
        sizes = {name: min(size * factor, self.unlimited.sizes[name]) for name, size in limits.sizes.items()}
        return limits._replace(sizes=sizes)

    def _with_values(self, limits: _Limits, magnitude: int) -> _Limits:
        """The first step changes nothing, so that it is safe."""
        added = [Range(-magnitude, magnitude)] if magnitude > 1 else []
        values = {
            value: union([found, *added]).within(self.unlimited.values[value]) for value, found in limits.values.items()
        }
        return limits._replace(values=values)

    def narrower_ranges(self) -> dict[str, str]:
        """For a hint: the widest ranges from 0 up that would be safe, for the inputs that need one."""

        def capped(step: int) -> _Limits:
            values = {value: Range(0, 2**step).within(found) for value, found in self.ordinary.values.items()}
            return self.ordinary._replace(values=values)

        limits = self._last_safe(range(33), capped)
        if not self.is_safe(limits):
            return {}
        for value, found in self.ordinary.values.items():
            if self.is_safe(wider := limits._replace(values=limits.values | {value: found})):
                limits = wider
        changed = [value for value, found in limits.values.items() if found != self.ordinary.values[value]]
        return {value.name: range_text(*limits.values[value]) for value in changed}

    def described(self, limits: _Limits, port: Port, value: Value) -> Port:
        found = limits.values.get(value)
        if found and found not in (_ALL_FLOATS, type_range(value.dtype)):
            low, high = found.within(Range(*port.range or EVERYTHING))
            port = replace(port, range=(low, high))
        stated = stated_bounds(self.graph)
        names = sorted(name for name in dims.symbols_in(value.shape) if limits.sizes[name] < self.unlimited.sizes[name])
        bounds = {name: (stated.get(name, (self.atoms[name].low,))[0], limits.sizes[name]) for name in names}
        return replace(port, bounds=port.bounds | port_bounds(bounds))


def _with_output_ranges(ports: Sequence[Port], graph: Graph, limits: _Limits, target: IntegerLimit) -> Iterator[Port]:
    """An integer that comes from weights is right as long as the target's type can hold it."""
    values = [output.value for output in graph.outputs]
    part = Graph(nodes=needed_nodes(graph.nodes, [value for value in values if value.dtype in WIDE]))
    proven = Ranges(part, limits.values, size_limits=limits.sizes)
    for port, value in zip(ports, values):
        is_unproven = value.dtype in WIDE and proven[value].within(target.exact) != proven[value]
        yield replace(port, range=(target.exact.low, target.exact.high)) if is_unproven else port
