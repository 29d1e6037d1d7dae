"""Sequences of tensors, which are followed while reading and leave only tensors in the graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mconv.converters.onnx.importer import Importer, SourceNode, TensorSequence
from mconv.converters.onnx.ops import reads
from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.support import limits

_ONLY_APPENDS = "a loop of open length may only append to a sequence that it carries"


@dataclass(eq=False)
class Listed(TensorSequence):
    """A sequence of a known length, whose items may differ in shape."""

    items: Sequence[Value]

    @property
    def length(self) -> int:
        return len(self.items)

    def at(self, b: Importer, position: Value) -> Value:
        if position.const is None:
            return b.gather(self.stacked(b), b.reshape(position, ()), 0)
        return self.items[_place(position, self.length, self.length - 1)]

    def stacked(self, b: Importer) -> Value:
        if len({item.shape for item in self.items}) != 1:
            raise Unsupported("it picks by a computed position from a sequence whose tensors differ in shape")
        return b.stack(self.items, 0)


@dataclass(eq=False)
class Stacked(TensorSequence):
    """A sequence whose items lie along the first axis of a tensor, so that their number may be dynamic."""

    tensor: Value

    @property
    def length(self) -> Dim:
        return self.tensor.shape[0]

    def at(self, b: Importer, position: Value) -> Value:
        return b.gather(self.tensor, b.reshape(position, ()), 0)


@dataclass(eq=False)
class Growing(TensorSequence):
    """The carried sequence at `place`, inside a loop's body. Only the `items` that this step appends are known."""

    place: int
    items: Sequence[Value] = ()

    def appended_in(self, later: object) -> Sequence[Value]:
        if not isinstance(later, Growing) or later.place != self.place:
            raise Unsupported(_ONLY_APPENDS)
        return later.items


def tensors_of(item: Any) -> Sequence[Value]:
    if isinstance(item, Value):
        return [item]
    return [item.tensor] if isinstance(item, Stacked) else _readable(item).items


def with_tensors(item: Any, tensors: Iterator[Value]) -> Any:
    """The same tensor or sequence, made of the next of `tensors`."""
    if isinstance(item, Listed):
        return Listed([next(tensors) for _ in item.items])
    return Stacked(next(tensors)) if isinstance(item, Stacked) else next(tensors)


def extended(b: Importer, sequence: Any, rows: Value) -> TensorSequence:
    """`sequence`, followed by the entries along the first axis of `rows`."""
    parts = [b.unsqueeze(item, 0) for item in sequence.items] if isinstance(sequence, Listed) else tensors_of(sequence)
    if isinstance(sequence, Growing) or any(part.shape[1:] != rows.shape[1:] for part in parts):
        return replace(_listed(b, sequence), items=[*_listed(b, sequence).items, *_listed(b, Stacked(rows)).items])
    return Stacked(b.concat([*parts, rows], 0))


def _readable(sequence: Any) -> Any:
    if isinstance(sequence, Growing):
        raise Unsupported(_ONLY_APPENDS)
    return sequence


def _listed(b: Importer, sequence: Any) -> Listed:
    if not isinstance(sequence, Stacked):
        return _readable(sequence)
    count = limits.pieces(static(sequence.length, "the length of a sequence that is taken apart"))
    return Listed([b.take(sequence.tensor, 0, at) for at in range(count)])


def _place(position: Value, length: int, last: int) -> int:
    (place,) = position.integers("its position")
    if not -length <= place <= last:
        raise Unsupported(f"its position {place} lies outside a sequence of {length} tensors")
    return place + length if place < 0 else place


@reads("SequenceConstruct", "SequenceEmpty")
def read_sequence(b: Importer, op: SourceNode, *items: Value) -> TensorSequence:
    op.ignore("dtype")
    return Listed(items)


@reads("SequenceInsert")
def read_insert(b: Importer, op: SourceNode, sequence: Any, item: Value, position: Value | None = None) -> Any:
    if position is None:
        if isinstance(sequence, Stacked):
            return extended(b, sequence, b.unsqueeze(item, 0))
        return replace(sequence, items=[*sequence.items, item])
    items = _listed(b, sequence).items
    place = _place(position, len(items), len(items))
    return Listed([*items[:place], item, *items[place:]])


@reads("SequenceErase")
def read_erase(b: Importer, op: SourceNode, sequence: Any, position: Value | None = None) -> TensorSequence:
    items = _listed(b, sequence).items
    place = _place(position or b.const(-1), len(items), len(items) - 1)
    return Listed([*items[:place], *items[place + 1 :]])


@reads("SequenceAt")
def read_at(b: Importer, op: SourceNode, sequence: Any, position: Value) -> Value:
    return _readable(sequence).at(b, position)


@reads("SequenceLength")
def read_length(b: Importer, op: SourceNode, sequence: Any) -> Value:
    return b.value(_readable(sequence).length, "int64")


@reads("SplitToSequence")
def read_split(b: Importer, op: SourceNode, x: Value, lengths: Value | None = None) -> TensorSequence:
    axis, keepdims = b.axis(x, op.get("axis", 0)), op.get("keepdims", 1)
    if lengths and lengths.rank:
        return Listed(b.split(x, b.as_sizes(lengths, low=0), axis))
    step = lengths.integers("its length")[0] if lengths else 1
    if step == 1:  # onnxruntime heeds keepdims even if that length is stated, and PyTorch's unbind relies on it
        rows = b.move_axis(x, axis, 0)
        return Stacked(b.unsqueeze(rows, axis + 1) if keepdims else rows)
    size = static(x.shape[axis], "the size of an axis that becomes a sequence")
    limits.pieces(size // step)
    return Listed(b.split(x, [min(step, size - start) for start in range(0, size, step)], axis))


@reads("ConcatFromSequence")
def read_concat(b: Importer, op: SourceNode, sequence: Any) -> Value:
    axis, is_new_axis = op.get("axis"), op.get("new_axis", 0)
    if not isinstance(sequence, Stacked):
        if not _readable(sequence).items:
            raise Unsupported("its sequence is empty")
        return b.stack(sequence.items, axis) if is_new_axis else b.concat(sequence.items, axis)
    if is_new_axis:
        return b.move_axis(sequence.tensor, 0, axis)
    axis = b.axis(sequence.tensor, axis, -1)
    shape = sequence.tensor.shape[1:]
    return b.reshape(b.move_axis(sequence.tensor, 0, axis), dims.with_axis(shape, axis, sequence.length * shape[axis]))


@reads("Optional", "OptionalGetElement")
def read_optional(b: Importer, op: SourceNode, content: Any) -> Any:
    """Only an optional value that is present can be followed."""
    op.ignore("type")
    return content


@reads("OptionalHasElement")
def read_has_element(b: Importer, op: SourceNode, content: Any = None) -> Value:
    return b.const(content is not None)
