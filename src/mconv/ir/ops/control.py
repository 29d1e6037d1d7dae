"""Loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.node import Node, Type
from mconv.ir.ops.logic import And
from mconv.ir.ops.recurrent import MAX_UNROLLED_STEPS
from mconv.support.limits import MAX_LAYERS
from mconv.support.precisions import coarsest

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

_TOO_MANY_LAYERS = f"written out, it would have more than {MAX_LAYERS:,} layers"


class UnequalRanks(Unsupported):
    """A result has another rank in each branch, or in each step."""


class ControlFlow(Node, abstract=True):
    """An op with bodies. A body is a graph of its own that sees only its inputs."""

    def _outer_shape(self, b: Builder, body: Graph, shape: Shape) -> Shape:
        """A shape from inside a body, with new symbols for the sizes that are known only there."""
        inside = {name for inner in body.nodes for name in inner.defines}
        given = dims.symbols_in([value.shape for value in self.operands()])
        inside |= dims.symbols_in([value.shape for value in body.inputs]) - given
        return tuple(b.unknown_size() if dims.symbols_in(dim) & inside else dim for dim in shape)


class If(ControlFlow):
    """A branch. Both bodies get the arguments."""

    condition: Value
    arguments: Sequence[Value]
    _: KW_ONLY
    then_body: Graph
    else_body: Graph

    def bodies(self) -> Sequence[Graph]:
        return self.then_body, self.else_body

    def infer(self, b: Builder) -> list[Type]:
        types = []
        for first, second in zip(self.then_body.outputs, self.else_body.outputs, strict=True):
            shape = common_shape(b, first.value.shape, second.value.shape)
            types.append((self._outer_shape(b, self.then_body, shape), first.value.dtype))
        return types

    def expand(self, b: Builder) -> list[Value]:
        """Computes both branches and picks."""
        if self.defines:
            raise Unsupported("its branches give results of different shapes")
        branches = [inline(b, body, self.arguments) for body in self.bodies()]
        return [b.where(self.condition, *pair) for pair in zip(*branches)]


class Loop(ControlFlow):
    """A loop that runs at most `trips` times, while its condition holds. The first `carried` arguments change.

    The body gets the step's number and the arguments. It gives the condition, the next carried values and any
    values to collect. The results are the last carried values and the collected ones, stacked along a new first axis.
    """

    condition: Value | None
    arguments: Sequence[Value]
    _: KW_ONLY
    trips: Dim | None
    body: Graph
    carried: int

    def bodies(self) -> Sequence[Graph]:
        return (self.body,)

    def always_continues(self) -> bool:
        return all(flag is None or flag.splat_value() for flag in (self.condition, self.body.outputs[0].value))

    def infer(self, b: Builder) -> list[Type]:
        body = self.body
        trips = self.trips if self.trips is not None and self.always_continues() else b.unknown_size()
        types = [(self._outer_shape(b, body, value.shape), value.dtype) for value in body.inputs[1 : 1 + self.carried]]
        for output in body.outputs[1 + self.carried :]:
            types.append(((trips, *self._outer_shape(b, body, output.value.shape)), output.value.dtype))
        return types

    def expand(self, b: Builder) -> list[Value]:
        """Unrolls the steps."""
        carried, shared = self.arguments[: self.carried], self.arguments[self.carried :]
        if _unrolled_node_count(self) > MAX_LAYERS:
            raise Unsupported(_TOO_MANY_LAYERS)

        def step(number: Value, values: list[Value]) -> list[Value]:
            return inline(b, self.body, [number, *values, *shared])

        return unroll(b, self.trips, self.condition, carried, step, len(self.outputs) - self.carried)


def unroll(
    b: Builder,
    trips: Dim | None,
    condition: Value | None,
    initial: Sequence[Any],
    step: Callable[[Value, list[Any]], Sequence[Any]],
    collected: int,
) -> list[Any]:
    """The results of a loop, from a copy of each step. A step also gives `collected` values to stack.

    Where the data or a dynamic size ends the loop early, all steps run, and the results of the later ones are dropped.
    """
    most = dims.upper_bound(trips) if isinstance(trips, dims.Sym) else trips
    if isinstance(trips, dims.Sym) and (most is None or most > MAX_UNROLLED_STEPS):
        raise NeedsShape(f"it must run at most {MAX_UNROLLED_STEPS} times to be written out, but runs {trips} times")
    running, carried = condition or b.const(True), list(initial)
    fed, steps = carried, list[Sequence[Any]]()
    while len(steps) != most and running.splat_value() != 0:
        is_open = running.const is None
        if is_open and (most is None or most > MAX_UNROLLED_STEPS):
            raise Unsupported(f"how often it runs depends on the data, and may be more than {MAX_UNROLLED_STEPS} times")
        if is_open and collected:
            raise Unsupported("the length of what it collects depends on the data")
        if len(b.graph.nodes) > MAX_LAYERS:
            raise Unsupported(_TOO_MANY_LAYERS)
        if len(steps) == MAX_UNROLLED_STEPS:
            raise Unsupported(f"it must run at most {MAX_UNROLLED_STEPS} times to be written out")
        # A step too many repeats the last real one, as the final values may give NaN.
        number: Dim = len(steps)
        counts = running
        if isinstance(trips, dims.Sym) and not dims.at_most(number + 1, trips):
            counts = b.op(And, running, b.value(dims.is_less(number, trips), "bool"))
            number = dims.maximum(dims.minimum(number, trips - 1), 0)
        fed = _chosen(b, counts, carried, fed)
        goes_on, *results = step(b.value(number, "int64"), fed)
        steps.append(results[len(carried) :])
        carried = _chosen(b, counts, results[: len(carried)], carried)
        running = b.op(And, running, goes_on) if is_open else goes_on
    if collected and not steps:
        raise Unsupported("it never runs, so its results are empty")
    length = len(steps) if trips is None else dims.minimum(trips, len(steps))
    return [*carried, *(b.slice(b.stack(series, 0), 0, 0, length) for series in zip(*steps))]


def _chosen(b: Builder, condition: Value, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    if condition.const is not None:
        return if_true
    if not all(isinstance(new, Value) and new.shape == old.shape for new, old in zip(if_true, if_false)):
        raise Unsupported("the sizes of its results depend on the data")
    return [new if new is old else b.where(condition, new, old) for new, old in zip(if_true, if_false)]


def _unrolled_node_count(node: Node) -> int:
    trips = node.trips if isinstance(node, Loop) and isinstance(node.trips, int) and node.always_continues() else 1
    return 1 + trips * sum(_unrolled_node_count(inner) for body in node.bodies() for inner in body.nodes)


def make_body(b: Builder, like: Sequence[Value], build: Callable[[list[Value]], Sequence[Value]]) -> Graph:
    """The graph that `build` makes with `b`, from inputs of the shapes and types of `like`."""
    outer = b.graph
    inputs = [Value(value.shape, value.dtype, const=value.const, sizes=value.sizes) for value in like]
    body = b.graph = Graph(inputs, equalities=outer.equalities, broadcasts=outer.broadcasts)
    body.size_limits, body.rounding_layers = outer.size_limits, outer.rounding_layers
    try:
        body.outputs = [Output("", value) for value in build(inputs)]
    finally:
        b.graph = outer
    outer.compute_precision = coarsest(outer.compute_precision, body.compute_precision)
    return body


def branch(
    b: Builder,
    condition: Value,
    shared: Sequence[Value],
    builds: Sequence[Callable[[list[Value]], Sequence[Value]]],
) -> list[Value]:
    """An If. `builds` make its two bodies from the shared values."""
    demands = b.graph.equalities, b.graph.broadcasts
    counts = [len(pairs) for pairs in demands]
    then_body, else_body = (make_body(b, shared, build) for build in builds)
    # What a branch demands of the sizes that choose it does not hold for the whole model.
    deciding = dims.symbols_in([] if condition.sizes is None else condition.sizes.ravel().tolist())
    for pairs, count in zip(demands, counts):
        pairs[count:] = [pair for pair in pairs[count:] if deciding.isdisjoint(dims.symbols_in(pair))]
    return b.node(If, b.reshape(condition, ()), shared, then_body=then_body, else_body=else_body)


def common_shape(b: Builder, first: Shape, second: Shape) -> Shape:
    """A shape that stands for both."""
    if len(first) != len(second):
        raise UnequalRanks("the rank of one of its results depends on the data")
    return tuple(a if a == other or dims.is_data_dependent(a) else b.unknown_size() for a, other in zip(first, second))


def inline(
    b: Builder, body: Graph, arguments: Sequence[Value], expands: Callable[[Node], bool] = lambda node: False
) -> list[Value]:
    """The results of a copy of `body` on other inputs, in which the nodes that `expands` names are simpler ops."""
    values = dict(zip(body.inputs, arguments, strict=True))
    varying = any(old.shape != new.shape for old, new in values.items())
    if varying or any(node.defines for node in body.nodes):
        raise Unsupported("sizes in its body depend on the data")
    for node in body.nodes:
        inputs = [values.get(value, value) for value in node.inputs]
        results: Any = b.insert(copy := node.with_inputs(inputs))
        values.update(zip(node.outputs, copy.expand(b) if expands(node) else results))  # type: ignore[arg-type]
    return [values.get(output.value, output.value) for output in body.outputs]
