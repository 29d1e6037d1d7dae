"""The base class of all ops. A subclass declares an op, and an instance is a node of a graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias, dataclass_transform

from mconv.ir.dims import Dim, Shape, symbols_in
from mconv.ir.intervals import EVERYTHING, Range, union
from mconv.ir.signature import Signature

if TYPE_CHECKING:
    from mconv.ir.builder import Builder
    from mconv.ir.dtypes import Array
    from mconv.ir.graph import Graph, Origin, Value
    from mconv.ir.tensors import Tensor

# The shape and the element type of a result.
Type: TypeAlias = tuple[Shape, str]


class KnownRanges(Protocol):
    """What the interval analysis has found so far, from which an op gives the range of its result."""

    def __getitem__(self, value: Value) -> Range: ...

    def size(self, size: Dim) -> Range: ...

    def indices(self, size: Dim) -> Range: ...

    def count(self, sizes: Iterable[Dim]) -> Range: ...


@dataclass_transform(eq_default=False)
class Node:
    """One operation. Ops declare their inputs and attributes as a dataclass does its fields; see docs/internals/ir.md.

    Every trait and method has the default that claims least, so an op overrides only what holds for it.
    """

    op_type: ClassVar[str]
    signature: ClassVar[Signature]
    # A family of ops, of which no node can be built.
    is_abstract: ClassVar[bool] = True

    # Its two inputs may be swapped.
    is_commutative: ClassVar[bool] = False
    # It only moves elements, so `evaluate` serves every element type, symbolic sizes too.
    moves_elements: ClassVar[bool] = False
    # Each element of its result is one of its first input, or lies between them.
    keeps_range: ClassVar[bool] = False
    # Its result fits the quantisation range of its first input well enough to share it.
    keeps_quantization_range: ClassVar[bool] = False
    # Runtimes disagree on what it makes of an empty tensor, or on whether it takes one.
    needs_elements: ClassVar[bool] = False
    # Whatever it gets, it gives valid indices or truth values.
    is_decision: ClassVar[bool] = False
    # Its result is a set of detections, whose order may vary with rounding.
    gives_detections: ClassVar[bool] = False
    # Its folded result stays a view of its input even where it is small.
    folds_to_view: ClassVar[bool] = False
    # Its formula for symbolic sizes is simpler if they are known not to be negative.
    needs_signs: ClassVar[bool] = False
    # The names of the inputs whose first axis is that of the result.
    batched_inputs: ClassVar[tuple[str, ...]] = ()
    # The range of its results for any input.
    bounds: ClassVar[Range] = EVERYTHING
    # A method or a ufunc that computes the result from one numpy array per input. Without it, the op never folds.
    evaluate: ClassVar[Any] = None

    # All inputs in the order of their declaration. An absent one is None.
    inputs: list[Any]
    outputs: list[Value]
    origins: tuple[Origin, ...]
    # The symbols whose values this node is the first to know.
    defines: tuple[str, ...]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.op_type, cls.is_abstract = cls.__name__, abstract
        cls.signature = Signature(cls, [base.signature for base in cls.__bases__ if issubclass(base, Node)])
        for declared in cls.signature.inputs:
            setattr(cls, declared.name, declared)

    def __init__(self, *inputs: Any, **attributes: Any) -> None:
        if self.is_abstract:
            raise TypeError(f"{type(self).__name__} is a family of ops, not an op")
        self._initialize(self.signature.bind_inputs(inputs, attributes), attributes)

    def _initialize(self, inputs: list[Any], attributes: dict[str, Any]) -> None:
        if fault := self.signature.input_fault(inputs) or self.signature.attribute_fault(attributes):
            raise TypeError(fault)
        self.inputs, self.outputs, self.origins, self.defines = inputs, [], (), ()
        for name, attribute in attributes.items():
            setattr(self, name, attribute)

    def with_inputs(self, inputs: Sequence[Value | None], **changes: Any) -> Self:
        """A new node of the same op, which is in no graph yet. `changes` replace some attributes."""
        node = object.__new__(type(self))
        node._initialize(list(inputs), self.attributes() | changes)
        return node

    @property
    def x(self) -> Value:
        """The first input, whatever the op calls it."""
        return self.inputs[0]

    @property
    def y(self) -> Value:
        """The first result."""
        return self.outputs[0]

    @property
    def name(self) -> str:
        """The name of its source layer. Of fused layers, that is the one with the weights, or else the last."""
        if not self.origins:
            return self.op_type
        return self.origins[0 if self.signature.weight_slots else -1].name

    def operands(self) -> Iterator[Value]:
        """The inputs that are present."""
        return (value for value in self.inputs if value is not None)

    def comes_from(self, layers: Container[str]) -> bool:
        """Whether it stands for one of these layers of the source, by name."""
        return any(origin.name in layers for origin in self.origins)

    def attributes(self) -> dict[str, Any]:
        """A copy of all attributes, in the order of their declaration."""
        return {name: getattr(self, name) for name in self.signature.attributes}

    def bodies(self) -> Sequence[Graph]:
        return ()

    def own_symbols(self) -> frozenset[str]:
        """The symbols whose values its attributes need."""
        return symbols_in([getattr(self, name) for name in self.signature.attributes])

    def symbols(self) -> frozenset[str]:
        """The symbols whose values this node and its bodies need."""
        return self.own_symbols().union(*(node.symbols() for body in self.bodies() for node in body.nodes))

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op_type}({self.inputs}, {self.attributes()})"

    # Building

    def infer(self, b: Builder) -> Type | list[Type]:
        """The type of each result. By default there is one, like the first input."""
        return self.x.shape, self.x.dtype

    def expand(self, b: Builder) -> Value | Sequence[Value] | None:
        """The same results from simpler ops, for a writer that lacks this one. None if there is no such form."""
        return None

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor | None:
        """A result of constant inputs that can be read in parts. None if it takes `evaluate` on the whole."""
        return None

    def evaluate_sizes(self, sizes: list[Array]) -> Any:
        """Like `evaluate`, for arrays of symbolic sizes. None if the result is no such array."""
        if self.moves_elements and not self.symbols():
            return self.evaluate(*sizes)
        return None

    # Analyses

    def weight_slots(self) -> Sequence[int]:
        """The inputs that a lower precision may round. A bias, an epsilon or a table of angles does not survive it."""
        return self.signature.weight_slots

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        """The axis of result number `index` that an axis of input number `slot` becomes.

        That needs the op to treat the entries along it one by one, and all alike. Otherwise None.
        """
        return 0 if axis == 0 and self.signature.input_at(slot).name in self.batched_inputs else None

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        """The changes with which the op gives its results transposed by `perm`, if it gets all its inputs so.

        None if it needs its axes in their order.
        """
        return None

    def result_range(self, ranges: KnownRanges) -> Range:
        """An interval that holds all its results, from those of its inputs."""
        if self.keeps_range:
            return ranges[self.x]
        if self.moves_elements:
            return union(ranges[value] for value in self.operands())
        return self.bounds

    def result_ranges(self, ranges: KnownRanges) -> list[Range]:
        """An interval for each result."""
        return [self.result_range(ranges)] * len(self.outputs)

    def passes_on(self, slot: int) -> bool:
        """Whether the elements of an input reach the result with their meaning, be it an index or a mask."""
        return False

    def is_lossless_cast(self) -> bool:
        return False

    def indexed_size(self, slot: int) -> Dim | None:
        """The size that the elements of an input must stay below, if they are indices."""
        return None

    def nonempty_sizes(self) -> Shape:
        """The sizes that must be above 0 for the op to run."""
        return ()

    def multiplications(self) -> Dim:
        """The cost of one run, for convolutions and matrix products."""
        return 0


Node.signature = Signature(Node)
