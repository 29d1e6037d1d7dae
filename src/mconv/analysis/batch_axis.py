"""Data-flow analysis that proves a dynamic size to be a batch: each sample's results are those it would have alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from mconv.analysis.ranges import Ranges
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node


@dataclass(frozen=True)
class Samples:
    """Where the samples lie in a value: `axis` is `outer` runs of the whole batch, merged with any inner axes.

    `outer` is None where the value is the same all along the axis. A value that counts samples, to serve as
    an index, is `step` higher for each sample; if `column` is set, only at that place of its last axis.
    """

    axis: int
    outer: Dim | None = 1
    step: Dim = 0
    column: int | None = None


# None for a value that all samples share, and a node for one in which that node has mixed them.
State: TypeAlias = "Samples | Node | None"


class _Mixed(Exception):
    """The node at hand cannot be shown to keep the samples apart."""


def mixing_node(
    graph: Graph, name: str, results: Sequence[Value] | None = None, ignore_quantizers: bool = False
) -> Node | None:
    """A node that may mix the entries along the input size `name` on their way to the outputs. None for a batch.

    A dynamic quantiser takes its range from all samples, which changes only how finely it rounds each.
    """
    analysis = _Analysis(graph, name, ignore_quantizers)
    if results is None:
        results = [output.value for output in graph.outputs]
    # A result that counts the samples would start again with each.
    counters = (value.producer for value in results if (samples := analysis.samples(value)) and samples.step != 0)
    return _first_mixer(map(analysis.state, results)) or next(counters, None)


def _first_mixer(states: Iterable[State]) -> Node | None:
    return next((state for state in states if isinstance(state, Node)), None)


def _is_range_of_quantizer(node: Node) -> bool:
    is_quantizer = any(origin.kind.startswith("DynamicQuantize") for origin in node.origins)
    return is_quantizer and isinstance(node, ops.Reduction) and len(node.axes) == node.x.rank > 1


def _require(holds: object) -> None:
    if not holds:
        raise _Mixed


def _quotient(a: Dim, b: Dim) -> Dim:
    _require(b != 0 and a // b * b == a)
    return a // b


class _Analysis:
    def __init__(self, graph: Graph, name: str, ignore_quantizers: bool) -> None:
        self.graph, self.name, self.ignore_quantizers = graph, name, ignore_quantizers
        self.states: dict[Value, State] = {}
        # Sizes that were taken from the data of the whole batch, and the node that mixed the samples.
        self.mixed_sizes: dict[str, Node] = {}
        # A value with the size on two axes, such as a matrix of distances, relates samples to each other.
        self.related = {value for value in graph.inputs if len(self.axes_of(value)) > 1}
        for value in graph.inputs:
            if axes := self.axes_of(value):
                self.states[value] = Samples(axes[0])
        self.visit(graph)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.graph)

    def state(self, value: Value | None) -> State:
        return self.states.get(value) if value else None

    def samples(self, value: Value | None) -> Samples | None:
        state = self.state(value)
        return state if isinstance(state, Samples) else None

    def axes_of(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if self.name in dims.symbols_in(size)]

    def at_batch_one(self, size: Dim) -> Dim:
        return dims.substitute(size, {self.name: 1})

    def inner_size(self, value: Value, samples: Samples) -> Dim:
        """How many neighbours along the axis belong to one sample."""
        return _quotient(self.at_batch_one(value.shape[samples.axis]), samples.outer or 1)

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            states: Sequence[State]
            try:
                states = self.results(node)
            except _Mixed:
                states = _for_all_results(node, node)
            if mixer := _first_mixer(states):
                self.mixed_sizes |= dict.fromkeys(node.defines, mixer)
            for value, state in zip(node.outputs, states):
                self.states[value] = self.checked_against_shape(node, value, state)

    def checked_against_shape(self, node: Node, value: Value, state: State) -> State:
        """`state`, if the shape has the size of the batch on the axis of the samples and nowhere else."""
        if value.sizes is not None:  # its content is known, whatever else the shape held that it was taken from
            names = dims.symbols_in(value.sizes.ravel().tolist())
            if self.name not in names and names.isdisjoint(self.mixed_sizes):
                return None
        if isinstance(state, Node):
            return state
        return state if self.axes_of(value) == ([state.axis] if state else []) else node

    def results(self, node: Node) -> Sequence[State]:
        if isinstance(node, ops.If):
            return self.branch(node)
        if isinstance(node, ops.Loop):
            return self.loop(node)
        symbols = node.symbols()
        earlier = [*map(self.state, node.operands()), *map(self.mixed_sizes.get, sorted(symbols))]
        if mixer := _first_mixer(earlier):
            return _for_all_results(node, mixer)
        if self.name not in symbols and not any(earlier):
            return _for_all_results(node, None)
        if self.ignore_quantizers and _is_range_of_quantizer(node):
            return [None]
        _require(not node.defines and self.related.isdisjoint(node.operands()))
        if (special := self.on_sample_axis(node)) is not None:
            return special
        _require(self.name not in symbols or isinstance(node, ops.Resize | ops.Expand))
        return [self.with_sample_index(node, self.across_other_axes(node, index)) for index in range(len(node.outputs))]

    def across_other_axes(self, node: Node, index: int) -> Samples:
        """The state of a result of an op that works on other axes."""
        given = [(slot, samples) for slot, value in enumerate(node.inputs) if (samples := self.samples(value))]
        axes = {node.result_axis(slot, samples.axis, index) for slot, samples in given}
        outers = {samples.outer for _, samples in given} - {None}
        _require(len(axes) == 1 and len(outers) <= 1)
        axis = axes.pop()
        if axis is None:
            raise _Mixed
        for slot, value in enumerate(node.inputs):
            for own, size in enumerate(value.shape if value else ()):
                if node.result_axis(slot, own, index) == axis:
                    # What the samples share must be the same for each of them.
                    _require(size == 1 or size == node.outputs[index].shape[axis])
                    _require(size == 1 or self.samples(value))
        return Samples(axis, outers.pop() if outers else None)

    def with_sample_index(self, node: Node, result: Samples) -> Samples:
        """`result`, with what becomes of an operand that holds the index of each sample."""
        given = [(slot, self.samples(value)) for slot, value in enumerate(node.inputs)]
        counters = [(slot, samples) for slot, samples in given if samples and samples.step != 0]
        if not counters:
            return result
        _require(len(counters) == 1)
        ((slot, counter),) = counters
        if isinstance(node, ops.Cast) and node.to in ("int32", "int64"):
            return counter
        _require(counter.column is None)
        if isinstance(node, ops.Add | ops.Expand | ops.Transpose) or (isinstance(node, ops.Sub) and slot == 0):
            return replace(result, step=counter.step)
        if isinstance(node, ops.Mul) and (factors := sizes_of(node.inputs[1 - slot])) is not None and factors.size == 1:
            return replace(result, step=counter.step * factors.item())
        _require(isinstance(node, ops.Concat) and node.axis == node.y.rank - 1)
        _require(all(value.shape[-1] == 1 for value in node.inputs))
        return replace(result, step=counter.step, column=slot)

    def on_sample_axis(self, node: Node) -> list[State] | None:
        """The states after an op that makes, moves or cuts the axis of the samples itself. None for other ops."""
        first = self.samples(node.inputs[0]) if node.inputs else None
        if isinstance(node, ops.Iota):
            _require(dims.name_of(node.count) == self.name)
            return [Samples(0, step=1)]
        if isinstance(node, ops.Random):  # each sample gets noise of its own
            return [Samples(self.axes_of(node.y)[0])]
        if isinstance(node, ops.Reshape) and first:
            return [self.reshaped(node, first)]
        if isinstance(node, ops.Expand | ops.Tile) and not first:
            axis = self.axes_of(node.y)[0] if self.axes_of(node.y) else 0
            if node.x.shape[axis] == 1:
                return [Samples(axis, None)]
            _require(isinstance(node, ops.Tile) and dims.name_of(node.repeats[axis]) == self.name)
            return [Samples(axis)]
        if isinstance(node, ops.Tile) and first and first.step == 0 and self.name not in node.symbols():
            return [Samples(first.axis, first.outer and first.outer * node.repeats[first.axis])]
        if isinstance(node, ops.Concat | ops.Split | ops.Slice) and first and first.axis == node.axis:
            return self.joined_or_split(node, first)
        if isinstance(node, ops.Gather | ops.GatherND | ops.ScatterND) and first:
            indices = self.samples(node.indices)
            if indices and indices.step != 0:
                return [self.indexed_by_sample(node, first, indices)]
        return None

    def reshaped(self, node: Node, samples: Samples) -> Samples:
        axes = self.axes_of(node.y)
        _require(len(axes) == 1 and (samples.column is None or node.x.shape[-1] == node.y.shape[-1]))
        before = dims.product(node.x.shape[: samples.axis]) * (samples.outer or 1)
        result = replace(samples, axis=axes[0], outer=_quotient(before, dims.product(node.y.shape[: axes[0]])))
        self.inner_size(node.y, result)
        return result

    def joined_or_split(self, node: ops.Concat | ops.Split | ops.Slice, first: Samples) -> list[State]:
        """Whole runs of the batch may be joined and parted, as by a model that runs two inputs through one net."""
        inner = self.inner_size(node.x, first)
        for value in node.inputs:
            samples = self.samples(value)
            _require(
                samples and (samples.axis, samples.step) == (node.axis, 0) and self.inner_size(value, samples) == inner
            )
        run = _quotient(node.x.shape[node.axis], first.outer or 1)
        if isinstance(node, ops.Slice):
            _require(node.step == 1 and self.name not in dims.symbols_in(_quotient(node.start, run)))
        counts = [_quotient(value.shape[node.axis], run) for value in node.outputs]
        _require(self.name not in dims.symbols_in(counts))
        return [Samples(node.axis, count) for count in counts]

    def indexed_by_sample(
        self, node: ops.Gather | ops.GatherND | ops.ScatterND, data: Samples, indices: Samples
    ) -> Samples:
        """The state of x[arange(N), i] or x[arange(N) * T + i], where each sample finds its own entries."""
        _require(data.step == 0 and data.outer in (1, None) and indices.step == self.inner_size(node.x, data))
        # A negative index would count from the end of the whole batch.
        _require(self.never_negative(node.indices, indices.column))
        if isinstance(node, ops.Gather):
            _require(data.axis == node.axis and indices.column is None)
            return Samples(node.axis + indices.axis, indices.outer)
        column = 0 if node.indices.shape[-1] == 1 else indices.column
        _require(column == data.axis)
        if isinstance(node, ops.GatherND):
            _require(node.batch_dims == 0)
            return Samples(indices.axis, indices.outer)
        updates = self.samples(node.updates)
        _require(
            updates and (updates.axis, updates.step) == (indices.axis, 0) and updates.outer in (indices.outer, None)
        )
        return Samples(data.axis)

    def never_negative(self, indices: Value, column: int | None) -> bool:
        if column is not None and (joined := indices.produced_by(ops.Concat)):
            indices = joined.inputs[column]
        return self.ranges[indices].low >= 0

    def body(self, body: Graph, states: Iterable[State]) -> list[State]:
        self.states.update(zip(body.inputs, states))
        self.visit(body)
        return [self.state(output.value) for output in body.outputs]

    def branch(self, node: ops.If) -> list[State]:
        condition, *arguments = map(self.state, node.inputs)
        _require(condition is None and self.related.isdisjoint(node.operands()))
        branches = [self.body(body, arguments) for body in node.bodies()]
        return [_join(node, *pair) for pair in zip(*branches)]

    def loop(self, node: ops.Loop) -> list[State]:
        condition, *arguments = map(self.state, node.inputs)
        _require(condition is None and self.related.isdisjoint(node.operands()))
        _require(dims.symbols_in(node.trips).isdisjoint([self.name, *self.mixed_sizes]))
        carried, shared = arguments[: node.carried], arguments[node.carried :]
        while True:
            goes_on, *results = self.body(node.body, [None, *carried, *shared])
            _require(goes_on is None)
            settled = [_join(node, *pair) for pair in zip(carried, results)]
            if settled == carried:
                break
            carried = settled
        collected = results[node.carried :]
        return carried + [replace(one, axis=one.axis + 1) if isinstance(one, Samples) else one for one in collected]


def _for_all_results(node: Node, state: State) -> list[State]:
    """One state for each result, and one for a node without results, which may define sizes."""
    return [state] * max(len(node.outputs), 1)


def _join(node: Node, a: State, b: State) -> State:
    """The state of a value that is one of two."""
    if isinstance(a, Node) or a == b:
        return a
    if isinstance(b, Node):
        return b
    if a and b and None in (a.outer, b.outer) and replace(a, outer=None) == replace(b, outer=None):
        return replace(a, outer=a.outer or b.outer)
    return node
