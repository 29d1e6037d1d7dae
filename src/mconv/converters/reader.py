"""The base class of readers, and the parts of reading that do not depend on the format."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mconv.analysis.precision import output_precisions
from mconv.analysis.sizing import limit_sizes_in_floats, stated_bounds
from mconv.converters.input_sizes import SizedGraph
from mconv.converters.obstacles import Obstacles
from mconv.converters.registry import FORMATS, PLAIN, Form
from mconv.errors import Unsupported, UsageError
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape
from mconv.ir.dtypes import Array, is_float
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.ir.intervals import Range
from mconv.results.conversions import Obstacle, Port, State
from mconv.support import limits
from mconv.support.notes import note
from mconv.support.selection import Selection, StatedShape, name_and_bounds, require_name

_AXIS_NAMES = {1: "L", 2: "NL", 3: "NLC", 4: "NCHW", 5: "NCDHW"}


class Reader(ABC):
    """A parsed model file, from which graphs are built."""

    format: ClassVar[str]

    def __init__(self, path: Path, weights: Path, selection: Selection) -> None:
        self.path, self.weights, self.selection = path, weights, selection
        self.notes: list[str] = []
        # The shapes that the user has given, by the names of the inputs.
        self.stated: dict[str, StatedShape] = {}
        # For each input that is a cache in the runtime's own layout, its output.
        self.caches: dict[str, str] = {}
        # The inputs that the selection makes constants, in their own shapes and types.
        self.fixed: dict[str, Array] = {}
        self.form = PLAIN

    @abstractmethod
    def origins(self) -> list[Origin]:
        """The origins of all its layers."""

    @abstractmethod
    def layer_outputs(self) -> list[list[Port]]:
        """The outputs of each layer, as inferred for the latest graph, or else as the file states them."""

    @abstractmethod
    def weight_count(self) -> int: ...

    @abstractmethod
    def stated_ports(self) -> tuple[list[Port], list[Port]]:
        """Inputs and outputs, as far as the file itself describes them."""

    @abstractmethod
    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]:
        """The graph and its obstacles, with `sizes` in the place of some input symbols."""

    def files(self) -> list[Path]:
        return [self.path, self.weights]

    def rounds_activations(self) -> bool:
        """Whether its runtime rounds activations to 8 bits for compressed weights, as users run it."""
        return False

    def screen(self, form: Form) -> list[Obstacle] | None:
        """The obstacles to this form by op type alone, or None if a graph can be built to find them all."""
        return None

    def fallback_sizes(self, graph: Graph, obstacles: Obstacles) -> dict[str, Dim]:
        """Sizes to fix although nothing forces them to one value."""
        return {}

    def advice(self, obstacles: Obstacles) -> str:
        return ""

    def add_input(self, b: Builder, value: Value) -> Value:
        """What the layers get for an input: itself, or the constant that the user has made of it."""
        if value.name not in self.selection.fixed:
            b.graph.inputs.append(value)
            return value
        self.fixed[value.name] = _filled(value, self.selection.fixed[value.name])
        return b.const(self.fixed[value.name], value.dtype)

    def read(self, form: Form = PLAIN, given: Mapping[str, Dim] | None = None) -> Graph:
        """`given` are sizes for the symbols of the inputs."""
        for name in self.selection.fixed:
            require_name(name, [each.name for each in self.stated_ports()[0]], "input")
        self.form, has_batch_axis = form, FORMATS[self.format].has_batch_axis
        sized = SizedGraph(self, given or {})
        if sized.graph.state and not sized.graph.decoder and not has_batch_axis:
            sized.fix_forced_sizes()  # no size of an ncnn input is fixed by itself, so any might be the one that grows
        sized.tie_decoder_sizes(form.is_one_sample)
        if form.is_one_sample and has_batch_axis:
            sized.fit_to_one_sample()
        else:
            sized.fix_forced_sizes()
            if has_batch_axis and given is None:
                sized.allow_empty()
        graph, obstacles = sized.graph, sized.obstacles
        if obstacles:
            count = len(obstacles.found)
            summary = f"{count} of {len(self.origins())} layers {'stands' if count == 1 else 'stand'} in the way"
            advice = sized.advice or self.advice(obstacles)
            raise obstacles.error(f"{self.path.name} cannot be converted: {summary}", advice, graph)
        note(*self.notes, *sized.notes, *sized.graph_notes)
        limit_sizes_in_floats(graph)
        graph.output_precisions = output_precisions(graph)
        rankings = (node for node in graph.nodes if isinstance(node, ops.ArgMax) and node.origins and node.x.name)
        graph.ranked_tensors = {node.origins[-1]: (node.x.name, node.axis) for node in rankings}
        return graph


def _filled(value: Value, given: Array) -> Array:
    """One number fills an input, and a list gives its elements in their order."""
    sizes = (1,) * (value.rank - given.ndim) + given.shape
    shape = [size if isinstance(size, int) else own for size, own in zip(value.shape, sizes)]
    if given.size > 1 and given.shape != (math.prod(shape),) and [*sizes] != shape:
        message = f'--fix-input has the shape {list(given.shape)} for "{value.name}", which takes {list(value.shape)}'
        raise UsageError(message, "give one number, or one for each element")
    with np.errstate(all="ignore"):
        typed = given.astype(value.dtype)
    if not is_float(value.dtype) and (typed != given).any():
        raise UsageError(f'"{value.name}" takes {value.dtype}, which cannot hold that value', "correct --fix-input")
    return typed.reshape(shape) if given.size > 1 else np.broadcast_to(typed.reshape(()), shape)


@cache
def require_inputs(handler: Callable[..., Any], count: int) -> None:
    """Refuses a number of inputs that the handler's signature, after the builder and the layer, does not take."""
    try:
        inspect.signature(handler).bind(*range(2 + count))
    except TypeError:
        raise Unsupported(f"mconv does not know it with {count} inputs") from None


def axis_names(stated: Sequence[int | str], index: int) -> list[str]:
    """Names for the sizes of a model's input number `index`, where the file gives them none."""
    limits.axes(len(stated))
    is_channels_last = len(stated) == 4 and str(stated[3]) in ("1", "3", "4") and not str(stated[1]).isdigit()
    letters: Sequence[str]
    if is_channels_last:
        letters = "NHWC"
    elif len(stated) in _AXIS_NAMES:
        letters = _AXIS_NAMES[len(stated)]
    else:
        letters = [f"D{axis}_" for axis in range(len(stated))]
    suffix = str(index) if index else ""
    return [letter + suffix for letter in letters]


def input_shape(stated: Sequence[Dim | str], default_names: Sequence[str], sizes: Mapping[str, Dim]) -> Shape:
    """A shape whose strings have become symbols."""
    shape = []
    for dim, default in zip(stated, default_names, strict=True):
        if isinstance(dim, str):
            dim = dims.symbol(name_and_bounds(dim)[0] or default)
        shape.append(dims.substitute(dim, sizes))
    return tuple(shape)


def port(name: str, shape: Sequence[Dim], dtype: str) -> Port:
    def shown(dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        return "?" if "#" in str(dim) else str(dim)

    return Port(name, tuple(map(shown, shape)), dtype)


def with_stated_limits(inputs: Sequence[Port], graph: Graph) -> list[Port]:
    """The ports for the first inputs of `graph`, with the ranges and the bounds that it relies on."""
    bounds, ports = stated_bounds(graph), []
    for given, value in zip(inputs, graph.inputs):
        own = {name: bounds[name] for name in map(dims.name_of, value.shape) if name in bounds}
        if stated := graph.input_ranges.get(value.name):
            low, high = stated.within(Range(*given.range or stated))
            given = replace(given, range=(low, high))
        ports.append(replace(given, bounds=port_bounds(own)))
    return ports


def with_quantization(ports: Sequence[Port], values: Sequence[Value | Output], graph: Graph) -> list[Port]:
    """The ports for these inputs or outputs of `graph`, with their scales and zero points."""
    known, raw = graph.description.quantized_ports, graph.description.preprocessing
    found = [None if value.name in raw else known.get(value.name) for value in values]
    return [replace(port, scale=own[0], zero_point=own[1]) if own else port for port, own in zip(ports, found)]


def port_bounds(bounds: Mapping[str, tuple[float, float]]) -> dict[str, tuple[int, int | None]]:
    return {name: (int(low), None if high == math.inf else int(high)) for name, (low, high) in bounds.items()}


def state_ports(graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port]) -> list[State]:
    """The state in terms of a file whose ports are those of `graph`, or its first ones."""
    found = []
    for state in graph.state:
        value, at = graph.input_of(state), graph.outputs.index(graph.output_of(state))
        can_start = state.axis is None or dims.bounds(value.shape[state.axis])[0] <= state.initial_length
        if can_start and at < len(outputs):
            own, shape = inputs[graph.inputs.index(value)], graph.initial_shape(state)
            sizes = dims.evaluate(shape, dict.fromkeys(dims.symbols_in(shape), 1))
            rank = len(own.shape or ())
            if rank != len(sizes):  # ncnn drops a batch axis, merges those of a high rank, and has no scalars
                sizes = (math.prod(sizes[: len(sizes) - rank + 1]), *sizes[len(sizes) - rank + 1 :])
            found.append(State(own.name, outputs[at].name, own.dtype, sizes))
    return found


def own_ports(graph: Graph, source_format: str) -> tuple[list[Port], list[str]]:
    """The inputs and outputs of the file that `graph` was read from, where states are not among them."""
    first = 0 if FORMATS[source_format].has_batch_axis else 1  # the graph always has one
    inputs = graph.inputs[: len(graph.inputs) - graph.hidden_states]
    ports = [port(value.name, value.shape[first:], value.dtype) for value in inputs]
    outputs = graph.outputs[: len(graph.outputs) - graph.hidden_states]
    return with_stated_limits(ports, graph), [output.name for output in outputs]
