"""Variables. Each becomes an input that starts as zeros, and an output for the next call."""

from __future__ import annotations

from mconv.analysis.state import NEXT, after_first_entry, before_reordering, stored_or_initial
from mconv.converters.openvino import elements
from mconv.converters.openvino.importer import Importer, reads
from mconv.converters.openvino.xml import Layer
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim, with_axis
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Output, State, Value
from mconv.ir.idioms import is_zero


@reads("ReadValue", limits="ncnn: a state that starts empty must be appended to")
def read_value(b: Importer, layer: Layer, initial: Value | None = None) -> Value:
    variable = layer.string("variable_id")
    if b.graph is not b.main:
        raise Unsupported("it keeps state inside a loop or a branch")
    stated = [size.strip() for size in layer.string("variable_shape", "").strip("[]").split(",") if size.strip(". ")]
    if initial is None:
        if not all(map(str.isdigit, stated)):
            raise Unsupported("it has neither a fixed shape nor an initial value")
        initial = b.full([*map(int, stated)], 0, computed_as(elements.element_type(layer, "variable_type", "f32")))
    if variable not in b.read_values:
        changing = b.changing_axes.get(variable, [])
        fixed = [axis for axis, size in enumerate(stated) if size.isdigit()]
        b.read_values[variable] = _read(b, variable, initial, [axis for axis in changing if axis not in fixed])
    return b.read_values[variable]


def _read(b: Importer, variable: str, initial: Value, changing: list[int]) -> Value:
    shape, is_computed = initial.shape, not (is_zero(initial) or 0 in initial.shape)
    # A computed value cannot tell a caller its length in advance.
    dynamic = [axis for axis, size in enumerate(shape) if is_computed and axis and not isinstance(size, int)]
    if len({*changing, *dynamic}) > 1 and (changing or not b.keeps_loops):
        raise NeedsShape("its value may change its size along several axes")
    if 0 in shape:
        return _state(b, variable, initial, shape.index(0), 0)
    if changing:
        size = shape[axis := changing[0]]
        if not is_computed and isinstance(size, int):
            return _state(b, variable, initial, axis, size)
        b.marked.add(variable)
        return stored_or_initial(b, _state(b, variable, initial, axis, 1), initial, axis)
    state = _state(b, variable, initial, dynamic[0] if len(dynamic) == 1 else None, 0)
    if not is_computed:
        return state
    started = b.states.setdefault("", Value((1,), "float32", "started"))
    b.next_states[""] = b.const([1], "float32")
    return b.op(ops.StateOrInitial, state, initial, started)


def _state(b: Importer, variable: str, initial: Value, axis: int | None, initial_length: int) -> Value:
    shape = initial.shape
    if axis is not None:
        b.lengths[variable] = axis, initial_length
        length = dims.substitute(dims.symbol(f"past{len(b.states)}", low=min(initial_length, 1)), b.fixed_sizes)
        if initial_length and (name := dims.name_of(length)):  # it is never empty, whatever the model could run on
            length = dims.symbol(name, 1, dims.bounds(length)[1])
        shape = with_axis(tuple(length if size == 0 else size for size in shape), axis, length)
    is_taken = any(value.name == variable for value in b.main.inputs)
    return b.states.setdefault(variable, Value(shape, initial.dtype, f"{variable}_1" if is_taken else variable))


@reads("Assign")
def read_assign(b: Importer, layer: Layer, value: Value) -> Value:
    variable = layer.string("variable_id")
    b.next_states[variable] = value
    if variable in b.marked:
        b.next_states[variable] = after_first_entry(b, b.states[variable], value, b.lengths[variable][0])
    return value


def changing_axes(b: Importer) -> dict[str, list[int]]:
    """The axes along which a variable need not keep the size that this graph has given it."""
    found = {}
    is_decoder = any(b.read_values[variable] is b.states[variable] for variable in b.lengths)
    for variable, value in b.read_values.items():
        after, has_length = b.next_states.get(variable, value), variable in b.lengths
        if variable in b.changing_axes or after.rank != value.rank or (has_length and value is b.states[variable]):
            continue
        # A decoder keeps its encoder's keys like this, which the targets' own attention layers expect.
        if is_decoder and before_reordering(after) is before_reordering(value):
            continue
        axes = {at for at, sizes in enumerate(zip(value.shape, after.shape)) if _differ(*sizes)}
        axes.update(b.lengths[variable][:1] if has_length else ())
        if axes:
            found[variable] = sorted(axes)
    return found


def _differ(before: Dim, after: Dim) -> bool:
    """Two dynamic sizes may yet be tied to each other, unless one is always greater."""
    if isinstance(before, int):
        return before != after
    return dims.at_most(before + 1, after) or dims.at_most(after + 1, before)


def expose_states(b: Importer) -> None:
    graph = b.main
    graph.inputs += b.states.values()
    for variable, value in b.states.items():
        axis, length = b.lengths.get(variable, (None, 0))
        graph.outputs.append(Output(value.name + NEXT, b.next_states.get(variable, value)))
        graph.state.append(State(value.name, value.name + NEXT, is_hidden=True, axis=axis, initial_length=length))
