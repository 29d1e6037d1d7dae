"""Loops, branches and resource variables. A variable becomes an input, and an output for the next call."""

from __future__ import annotations

from functools import partial

from mconv.analysis.state import NEXT
from mconv.converters.tflite.importer import Importer
from mconv.converters.tflite.model import FileTensorInfo, Layer
from mconv.converters.tflite.ops import reads
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.graph import Output, State, Value
from mconv.ir.idioms import is_zero
from mconv.ir.ops.control import branch


@reads("WHILE")
def read_while(b: Importer, layer: Layer, *initial: Value) -> list[Value]:
    from mconv.passes.loops.building import loop  # slow to import, and few models need it

    def goes_on(values: list[Value]) -> Value:
        return b.reshape(b.call(layer.get("condSubgraphIndex"), values)[0], ())

    def step(values: list[Value]) -> list[Value]:
        results = b.call(layer.get("bodySubgraphIndex"), values[1:])
        return [goes_on(results), *results]

    return loop(b, None, goes_on([*initial]), initial, [], step)


@reads("IF")
def read_if(b: Importer, layer: Layer, condition: Value, *arguments: Value) -> list[Value]:
    builds = [partial(b.call, layer.get(name)) for name in ("thenSubgraphIndex", "elseSubgraphIndex")]
    if condition.const is not None:
        return builds[0 if condition.splat_value() else 1](arguments)
    return branch(b, condition, arguments, builds)


@reads("STABLEHLO_COMPOSITE")
def read_composite(b: Importer, layer: Layer, *arguments: Value) -> list[Value]:
    return b.call(layer.get("decompositionSubgraphIndex"), arguments)


@reads("CALL_ONCE")
def read_call_once(b: Importer, layer: Layer) -> list[Value]:
    b.is_initializing = True
    try:
        return b.call(layer.get("initSubgraphIndex"), [])
    finally:
        b.is_initializing = False


@reads("VAR_HANDLE")
def read_handle(b: Importer, layer: Layer) -> Value:
    """A stand-in, of which only the name counts."""
    if b.graph is not b.main:
        raise Unsupported("it keeps state inside a loop or a branch")
    parts = (layer.get(name, b"").decode(errors="replace") for name in ("container", "sharedName"))
    return Value((), "bool", "/".join(filter(None, parts)) or "variable")


@reads("ASSIGN_VARIABLE")
def read_assign(b: Importer, layer: Layer, handle: Value, value: Value) -> list[Value]:
    if b.graph is not b.main:
        raise Unsupported("it keeps state inside a loop or a branch")
    if handle.name in b.states:
        for sizes in zip(value.shape, b.states[handle.name][0].shape, strict=True):
            b.same_size(*sizes, "the sizes of a variable and of its next value")
    (b.initial_values if b.is_initializing else b.variables)[handle.name] = value, layer.input(1)
    return []


@reads("READ_VARIABLE")
def read_variable(b: Importer, layer: Layer, handle: Value) -> Value:
    name, tensor = handle.name, layer.result
    if name not in b.variables:
        if name not in b.initial_values or b.graph is not b.main:
            raise Unsupported(f'it reads the variable "{name}" before that has a value, or in a loop or a branch')
        initial = _as(b, *b.initial_values[name], tensor)
        b.states[name] = Value(initial.shape, initial.dtype, name), tensor
        value = b.states[name][0]
        if not is_zero(initial):
            b.started = b.started or Value((1,), "float32", "started")
            value = b.op(ops.StateOrInitial, value, initial, b.started)
        b.variables[name] = value, tensor
    return _as(b, *b.variables[name], tensor)


def _as(b: Importer, value: Value, assigned: FileTensorInfo, read: FileTensorInfo) -> Value:
    """A variable holds integers, whatever scales its tensors state."""
    return value if assigned.scales == read.scales else b.real(b.stored(value, assigned), read)


def expose_states(b: Importer) -> None:
    """A state holds real numbers, so that it starts from zeros where its variable starts from its zero point."""
    pairs = [(state, _as(b, *b.variables[name], tensor)) for name, (state, tensor) in b.states.items()]
    for state, following in pairs + ([(b.started, b.const([1], "float32"))] if b.started else []):
        while any(state.name == value.name for value in b.main.inputs):
            state.name += "_1"
        b.main.inputs.append(state)
        b.main.outputs.append(Output(state.name + NEXT, following))
        b.main.state.append(State(state.name, state.name + NEXT, is_hidden=True))
