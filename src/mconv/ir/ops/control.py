"""Loops and branches. A body is a graph of its own that sees only its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Graph, Node, Output, Value, coarsest
from mconv.ir.ops.recurrent import MAX_UNROLLED_STEPS
from mconv.ir.ops.registry import Type, defines, expands
from mconv.support.limits import MAX_LAYERS

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


def make_body(b: Builder, like: Sequence[Value], build: Callable[[list[Value]], Sequence[Value]]) -> Graph:
    """The graph that `build` makes with `b`, from inputs of the shapes and types of `like`."""
    outer = b.graph
    inputs = [Value(value.shape, value.dtype, const=value.const, sizes=value.sizes) for value in like]
    body = b.graph = Graph(inputs, equalities=outer.equalities, broadcasts=outer.broadcasts, notes=outer.notes)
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
    return b.node("If", b.reshape(condition, ()), *shared, then_body=then_body, else_body=else_body)


def loop(
    b: Builder,
    trips: Dim | None,
    condition: Value | None,
    carried: Sequence[Value],
    shared: Sequence[Value],
    build: Callable[[list[Value]], Sequence[Value]],
) -> list[Value]:
    """Runs a body at most `trips` times, while its condition holds.

    `build` gets the step's number, the carried values and the shared ones. It returns the condition,
    the next carried values, and any values to collect. The results are the last carried values and
    the collected ones, stacked along a new first axis.
    """
    shapes = [value.shape for value in carried]
    known = len(b.graph.equalities), len(b.graph.broadcasts)
    while True:
        like = [Value((), "int64"), *(Value(shape, value.dtype) for shape, value in zip(shapes, carried)), *shared]
        body = make_body(b, like, build)
        after = [output.value.shape for output in body.outputs[1 : 1 + len(carried)]]
        wider = [_covering(b, *pair) for pair in zip(shapes, after)]
        if wider == shapes:
            return b.node("Loop", condition, *carried, *shared, trips=trips, body=body, carried=len(carried))
        shapes = wider
        del b.graph.equalities[known[0] :], b.graph.broadcasts[known[1] :]


def trip_count(b: Builder, count: Value) -> Dim | None:
    """A negative count means no limit."""
    (trips,) = b.as_sizes(count)
    return None if dims.at_most(trips, -1) else trips + dims.is_less(trips, 0) * 2**31


def _covering(b: Builder, first: Shape, second: Shape) -> Shape:
    """A shape that stands for both."""
    if len(first) != len(second):
        raise Unsupported("the rank of one of its results depends on the data")
    varies = [(dims.name_of(dim) or "").startswith("#") for dim in first]
    return tuple(a if a == other or free else b.unknown_size() for a, other, free in zip(first, second, varies))


def _seen_outside(b: Builder, body: Graph, node: Node, shape: Shape) -> Shape:
    inside = {name for inner in body.nodes for name in inner.defines}
    inside |= dims.symbols_in([value.shape for value in body.inputs]) - dims.symbols_in(
        [v.shape for v in node.operands()]
    )
    return tuple(b.unknown_size() if dims.symbols_in(dim) & inside else dim for dim in shape)


def _always_continues(node: Node) -> bool:
    return all(flag is None or flag.splat_value() for flag in (node.inputs[0], node.body.outputs[0].value))


@defines("Loop")
def infer_loop(b: Builder, node: Node) -> list[Type]:
    body = node.body
    trips = node.trips if node.trips is not None and _always_continues(node) else b.unknown_size()
    last = [(_seen_outside(b, body, node, value.shape), value.dtype) for value in body.inputs[1 : 1 + node.carried]]
    collected = [output.value for output in body.outputs[1 + node.carried :]]
    return last + [((trips, *_seen_outside(b, body, node, value.shape)), value.dtype) for value in collected]


@defines("If")
def infer_if(b: Builder, node: Node) -> list[Type]:
    """Inputs are the condition and the values that both branches get."""
    types = []
    for first, second in zip(node.then_body.outputs, node.else_body.outputs, strict=True):
        shape = _covering(b, first.value.shape, second.value.shape)
        types.append((_seen_outside(b, node.then_body, node, shape), first.value.dtype))
    return types


def inline(b: Builder, body: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Builds the nodes of `body` again, on other inputs."""
    values = dict(zip(body.inputs, arguments, strict=True))
    varying = any(old.shape != new.shape for old, new in values.items())
    if varying or any(node.defines for node in body.nodes):
        raise Unsupported("sizes in its body depend on the data")
    for node in body.nodes:
        values.update(zip(node.outputs, b.node(node.op, *(values.get(v, v) for v in node.inputs), **node.attrs)))
    return [values.get(output.value, output.value) for output in body.outputs]


def _written_out(node: Node) -> int:
    trips = node.trips if node.op == "Loop" and isinstance(node.trips, int) and _always_continues(node) else 1
    return 1 + trips * sum(_written_out(inner) for body in node.bodies() for inner in body.nodes)


@expands("Loop")
def unroll_loop(b: Builder, node: Node) -> list[Value]:
    carried, shared = node.inputs[1 : 1 + node.carried], node.inputs[1 + node.carried :]
    condition: Value = node.inputs[0] or b.const(True)
    if not isinstance(node.trips, int | None) or ((node.trips or 0) > MAX_UNROLLED_STEPS and _always_continues(node)):
        raise Unsupported(f"it must run a fixed number of times, at most {MAX_UNROLLED_STEPS}, to be written out")
    if _written_out(node) > MAX_LAYERS:
        raise Unsupported(f"written out, it would have more than {MAX_LAYERS:,} layers")
    steps: list[list[Value]] = []
    while len(steps) != node.trips and condition.splat_value() != 0:
        if condition.const is None or len(steps) == MAX_UNROLLED_STEPS:
            raise Unsupported("how often it runs depends on the data")
        condition, *results = inline(b, node.body, [b.const(len(steps), "int64"), *carried, *shared])
        carried = results[: node.carried]
        steps.append(results[node.carried :])
    if not steps and len(node.outputs) > node.carried:
        raise Unsupported("it never runs, so its results are empty")
    return [*carried, *(b.stack(series, 0) for series in zip(*steps))]


@expands("If")
def expand_if(b: Builder, node: Node) -> list[Value]:
    """Computes both branches and picks."""
    condition, *arguments = node.inputs
    if node.defines:
        raise Unsupported("its branches give results of different shapes")
    branches = (inline(b, body, arguments) for body in (node.then_body, node.else_body))
    return [b.where(condition, *pair) for pair in zip(*branches)]
