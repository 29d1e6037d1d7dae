"""The verifier: checks that a graph is well formed. A fault that it finds is a bug in a reader or a pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Sym
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.support.text import printable

# What shape inference raises for inputs that do not fit.
_INFERENCE_ERRORS = (Unsupported, ArithmeticError, LookupError, TypeError, ValueError)


class InvalidGraph(Exception):
    """A graph that breaks a rule of the IR. The message names the node."""


def verify(graph: Graph) -> None:
    """Raises `InvalidGraph` at the first fault. It changes nothing."""
    demands = graph.equalities + graph.broadcasts
    _Scope(tied_symbols=dims.symbols_in(demands), outer_symbols=set()).verify(graph)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidGraph(printable(fault))


class _Scope:
    """The values and symbols that are defined at one point of a graph or of a body."""

    def __init__(self, tied_symbols: frozenset[str], outer_symbols: set[str]) -> None:
        self.tied_symbols = tied_symbols
        self.symbols = set(outer_symbols)
        self.values: set[Value] = set()
        self.nodes: set[Node] = set()

    def verify(self, graph: Graph) -> None:
        self.nodes = set(graph.nodes)
        for value in (*graph.inputs, *graph.defaults):
            _require(value.producer is None, f"the input {value} has a producer")
            self._define(value, "the input")
        for index, node in enumerate(graph.nodes):
            try:
                self._verify_node(node)
            except InvalidGraph as fault:
                source = f" from {node.origins[-1]}" if node.origins else ""
                raise InvalidGraph(printable(f"node {index} ({node.op_type}){source}: {fault}")) from None
        for output in graph.outputs:
            self._verify_use(output.value, f'the output "{output.name}"')

    def _verify_node(self, node: Node) -> None:
        if fault := node.signature.input_fault(node.inputs):
            raise InvalidGraph(fault)
        for slot, value in enumerate(node.inputs):
            if value is not None:
                self._verify_use(value, f'its input "{node.signature.input_at(slot).name}"')
        _verify_attributes(node)
        if missing := node.own_symbols() - self.symbols:
            raise InvalidGraph(f"it uses the size {min(missing)}, which nothing before it defines")
        if isinstance(node, ops.ControlFlow):
            self._verify_bodies(node)
        if repeated := self.symbols.intersection(node.defines):
            raise InvalidGraph(f"it defines the size {min(repeated)} a second time")
        self._verify_types(node)
        self.symbols.update(node.defines)
        for value in node.outputs:
            # A constant may give its producer up, which is then dead.
            is_detached = value.const is not None and value.producer is None
            if value.producer is not node and not is_detached:
                raise InvalidGraph(f"its result {value} does not name it as its producer")
            self._define(value, "its result")

    def _define(self, value: Value, role: str) -> None:
        if value in self.values:
            raise InvalidGraph(printable(f"{role} {value} is defined a second time"))
        self.values.add(value)
        self.symbols |= dims.symbols_in(value.shape)

    def _verify_use(self, value: Value, role: str) -> None:
        if not isinstance(value, Value):
            raise InvalidGraph(f"{role} is no value, but a {type(value).__name__}")
        if value.const is not None and (value.const.shape, value.const.dtype) != (value.shape, value.dtype):
            raise InvalidGraph(f"{role} is {value}, but holds a constant {value.const.dtype}{list(value.const.shape)}")
        if value in self.values:
            return
        if value.producer is None:
            if value.const is None:
                raise InvalidGraph(printable(f"{role} is {value}, which is neither a constant, an input nor a result"))
        elif value.producer in self.nodes and value in value.producer.outputs:
            raise InvalidGraph(f"{role} is {value}, which is used before its producer runs")
        else:
            raise InvalidGraph(f"{role} is {value}, which no node of this graph produces")

    def _verify_types(self, node: Node) -> None:
        replay = _Replay(node)
        try:
            inferred = node.infer(replay)
        except _INFERENCE_ERRORS as error:
            raise InvalidGraph(f"its shape inference fails: {error}") from None
        types = inferred if isinstance(inferred, list) else [inferred]
        _require(len(types) == len(node.outputs), f"it has {len(node.outputs)} results, but should have {len(types)}")
        _require(not replay.unused_symbols, "it defines more sizes than its shape inference does")
        for value, (shape, dtype) in zip(node.outputs, types):
            if value.dtype != dtype or value.rank != len(shape) or not all(map(self._agree, value.shape, shape)):
                raise InvalidGraph(f"its result is {value}, but shape inference gives {dtype}{list(shape)}")

    def _agree(self, a: Dim, b: Dim) -> bool:
        """Two formulas may differ in symbols that the graph demands to be equal to something else."""
        return a == b or not self.tied_symbols.isdisjoint(dims.symbols_in(a - b))

    def _verify_bodies(self, node: ops.ControlFlow) -> None:
        for name, body in node.attributes().items():
            if isinstance(body, Graph):
                try:
                    _Scope(self.tied_symbols, self.symbols).verify(body)
                except InvalidGraph as fault:
                    raise InvalidGraph(f"in its {name}, {fault}") from None
        if isinstance(node, ops.If):
            _verify_same_kinds("its then_body takes", node.then_body.inputs, node.arguments)
            _verify_same_kinds("its else_body takes", node.else_body.inputs, node.arguments)
            _verify_same_kinds("its else_body gives", _results(node.else_body), _results(node.then_body))
        elif isinstance(node, ops.Loop):
            step, condition = Value((), "int64"), Value((), "bool")
            _verify_same_kinds("its body takes", node.body.inputs, [step, *node.arguments])
            carried = _results(node.body)[: 1 + node.carried]
            _verify_same_kinds("its body gives", carried, [condition, *node.arguments[: node.carried]])


class _Replay(Builder):
    """A builder for inferring a node's shapes again, which hands out the symbols that the node got the first time."""

    def __init__(self, node: Node) -> None:
        super().__init__(Graph())
        self.unused_symbols = list(node.defines)

    def unknown_size(self, low: float = 0, high: float = math.inf) -> Sym:
        _require(self.unused_symbols, "it defines fewer sizes than its shape inference does")
        return dims.symbol(self.unused_symbols.pop(0), low, high)


def _results(body: Graph) -> list[Value]:
    return [output.value for output in body.outputs]


def _verify_same_kinds(role: str, given: Sequence[Value], wanted: Sequence[Value]) -> None:
    """Sizes may differ between a body and its node, but element types and ranks may not."""
    kinds = [[f"{value.dtype} of rank {value.rank}" for value in values] for values in (given, wanted)]
    _require(kinds[0] == kinds[1], f"{role} ({', '.join(kinds[0])}), but should have ({', '.join(kinds[1])})")


def _verify_attributes(node: Node) -> None:
    for name, declared in node.signature.attributes.items():
        _require(hasattr(node, name), f'it lacks its attribute "{name}"')
        if not _has_type(attribute := getattr(node, name), declared.annotation):
            raise InvalidGraph(f"its attribute {name}={attribute!r:.80} is no {declared.type_name}")


def _has_type(item: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return True
    if origin is Literal:
        return item in arguments
    if origin is UnionType:
        return any(_has_type(item, option) for option in arguments)
    if origin is type:
        return isinstance(item, type) and issubclass(item, arguments[0])
    if origin is tuple:
        if not isinstance(item, tuple):
            return False
        if arguments[-1] is ...:
            arguments = arguments[:1] * len(item)
        return len(item) == len(arguments) and all(map(_has_type, item, arguments))
    # numpy's scalars are numbers too, and as in Python's typing an integer is a float.
    return isinstance(item, {int: Integral, float: Real}.get(annotation, annotation))
