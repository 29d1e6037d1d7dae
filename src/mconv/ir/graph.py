"""Values and graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeAlias, TypeVar

from mconv.errors import NeedsShape, Unsupported
from mconv.ir.description import Description
from mconv.ir.dims import Dim, Shape, Sym, terms_of, with_axis
from mconv.ir.dtypes import Array
from mconv.ir.intervals import Range
from mconv.ir.node import Node
from mconv.ir.quantization import Quantization
from mconv.ir.tensors import SMALL, Tensor
from mconv.support import limits

_Op = TypeVar("_Op", bound=Node)


class Origin(NamedTuple):
    """A layer of the source file."""

    number: str
    name: str
    kind: str
    # Whether it works on numbers whose size or every digit matters, so that 16 bits will not do.
    needs_fp32: bool = False

    def __str__(self) -> str:
        return f'layer {self.number} "{self.name}" ({self.kind})'


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor that flows through the graph.

    `name` is its name in the source, if it has one. `const` is set where its content is fixed; a
    producer beside it computes the same content from less data. `sizes` is its content as symbolic
    sizes, where it derives from shapes alone.

    `consumers` has an entry for each use: a node, or None for an output of the graph. Sweeps and writers keep that
    up to date, and any other code calls `link_consumers` first. `quantization` is set by `QuantizedValues`, which
    follows it from the quantisers, and from inputs that a reader has given one.
    """

    shape: Shape
    dtype: str
    name: str = ""
    producer: Node | None = None
    const: Tensor | None = None
    sizes: Array | None = None
    consumers: list[Node | None] = field(default_factory=list)
    quantization: Quantization | None = None

    @property
    def use_count(self) -> int:
        return len(self.consumers)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def array(self, what: str = "this input") -> Array:
        if self.const is None:
            raise Unsupported(f"{what} must be a constant")
        return self.const.array()

    def integers(self, what: str) -> list[int]:
        limits.entries(self.const.size if self.const else 0)
        return [int(number) for number in self.array(what).ravel().tolist()]

    def splat_value(self) -> float | None:
        """The number that all elements of a small constant have, if they are equal."""
        if self.const is None or not 0 < self.const.size <= 8 * SMALL:
            return None
        flat = self.const.array().ravel()
        return flat[0].item() if (flat == flat[0]).all() else None

    def produced_by(self, *ops: type[_Op]) -> _Op | None:
        """Its producer, if that is one of these ops or families."""
        return self.producer if isinstance(self.producer, ops) else None

    def steps_back(self, *ops: type[_Op], where: Callable[[_Op], object] | None = None) -> list[_Op]:
        """The nodes that lead to it through their first inputs, nearest first, while they are of these ops."""
        steps, value = [], self
        while (step := value.produced_by(*ops)) and (where is None or where(step)):
            steps.append(step)
            value = step.x
        return steps

    def before(self, *ops: type[_Op], where: Callable[[_Op], object] | None = None) -> Value:
        """The value at which those steps begin."""
        steps = self.steps_back(*ops, where=where)
        return steps[-1].x if steps else self

    def unchanged_before(self, *ops: type[Node]) -> Value:
        """The value whose numbers reach it through these ops, and through casts that change none of them."""
        return self.before(Node, where=lambda step: isinstance(step, ops) or step.is_lossless_cast())

    def __repr__(self) -> str:
        return f"{self.name or '%'}:{self.dtype}{list(self.shape)}"


# Marks an input of an op that a lower precision may round.
Weight: TypeAlias = Value


@dataclass
class Output:
    name: str
    value: Value
    # A cache that is good only for being fed back, as its layout is the runtime's or a pass's own.
    is_opaque: bool = False


@dataclass(frozen=True)
class State:
    """An input that gets zeros on the first call, and afterwards an output of the call before. Both go by name.

    The ports of hidden states come last, as the source has none for them.
    """

    input: str
    output: str
    is_hidden: bool = False
    # The axis whose length changes from call to call, and that length on the first call.
    axis: int | None = None
    initial_length: int = 0


class SizeLimit(NamedTuple):
    """The graph is right only while `size` is at most `most`. `reason` says why, of the layer at `place`."""

    size: Dim
    most: int
    place: object
    reason: str


class Decoder(NamedTuple):
    """The names of the inputs of a model that generates token by token. `past` is the number of cached tokens."""

    tokens: str
    past: Dim
    mask: str = ""
    positions: tuple[str, ...] = ()
    # For each row of the batch, the row of the caches that it continues.
    beams: str = ""


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    state: list[State] = field(default_factory=list)
    decoder: Decoder | None = None
    # Pairs of sizes that must be equal, and pairs that must be equal unless one of them is 1.
    equalities: list[tuple[Dim, Dim]] = field(default_factory=list)
    broadcasts: list[tuple[Dim, Dim]] = field(default_factory=list)
    # The least and the greatest value that the user has stated for an input, by its name. That rules out NaN too.
    input_ranges: dict[str, Range] = field(default_factory=dict)
    size_limits: list[SizeLimit] = field(default_factory=list)
    # The graph computes what its source does only while these grow with the inputs to at least 1.
    positive_sizes: list[Dim] = field(default_factory=list)
    # Values for symbols that the source suggests.
    size_hints: dict[str, int] = field(default_factory=dict)
    # The coarsest type that activations are rounded to, which limits how well runtimes agree: fp32, fp16 or int8.
    compute_precision: str = "fp32"
    # The same for each layer that rounds, and for each output by its ancestors as they were read.
    rounding_layers: dict[Origin, str] = field(default_factory=dict)
    output_precisions: dict[str, str] = field(default_factory=dict)
    # For each ArgMax, the name of its input and its axis as they were read. A pass may reorder the axes.
    ranked_tensors: dict[Origin, tuple[str, int]] = field(default_factory=dict)
    # For integer inputs, how many rows the table has that they pick from, where the nodes do not show it.
    table_rows: dict[str, int] = field(default_factory=dict)
    # Integer inputs for which only one value is valid at given sizes, where the nodes do not show it.
    required_values: dict[str, Dim] = field(default_factory=dict)
    # Inputs that a caller may leave out, with the value that they then have. They are not among `inputs`.
    defaults: dict[Value, Tensor] = field(default_factory=dict)
    # Inputs that have taken the place of a random op, by name.
    noise: dict[str, Node] = field(default_factory=dict)
    description: Description = field(default_factory=Description)

    @property
    def hidden_states(self) -> int:
        """How many of the last inputs and outputs the source does not have."""
        return sum(state.is_hidden for state in self.state)

    @property
    def opaque_outputs(self) -> set[str]:
        return {output.name for output in self.outputs if output.is_opaque}

    def input_named(self, name: str) -> Value:
        return next(value for value in self.inputs if value.name == name)

    def input_of(self, state: State) -> Value:
        return next(value for value in reversed(self.inputs) if value.name == state.input)

    def output_of(self, state: State) -> Output:
        return next(output for output in reversed(self.outputs) if output.name == state.output)

    def initial_shape(self, state: State) -> Shape:
        shape = self.input_of(state).shape
        return shape if state.axis is None else with_axis(shape, state.axis, state.initial_length)

    def substitute(self, values: Mapping[Value, Value]) -> None:
        """Replaces all uses of these values, by nodes and by outputs."""
        for node in self.nodes:
            node.inputs = [values.get(value, value) for value in node.inputs]
        for output in self.outputs:
            output.value = values.get(output.value, output.value)

    def walk(self) -> Iterator[Node]:
        """All nodes, those of nested graphs too."""
        for node in self.nodes:
            yield node
            for body in node.bodies():
                yield from body.walk()


def limit_float_size(graph: Graph, size: Dim | Fraction, origins: Sequence[Origin]) -> None:
    """A formula stands for what the source computes in float32. That holds while a half is still exact there."""
    varying = {monomial: factor for monomial, factor in terms_of(size).items() if monomial}
    if varying:
        whole = Sym(varying) * math.lcm(*(factor.denominator for factor in varying.values()))
        reason = "the source computes it in float32, which rounds beyond 2^23"
        graph.size_limits.append(SizeLimit(whole, 2**23, origins[-1] if origins else "a size", reason))


def static(dim: Dim, what: str) -> int:
    if not isinstance(dim, int):
        raise NeedsShape(f"{what} must be fixed, but is {dim}")
    return dim


def static_shape(dims: Shape, what: str) -> tuple[int, ...]:
    return tuple(static(dim, what) for dim in dims)
