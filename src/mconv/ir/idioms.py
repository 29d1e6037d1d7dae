"""Composite ops that several formats have, built from the ops of the shared IR."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Sequence

import numpy as np

from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.dtypes import bits, computed_as, is_float, numpy_type
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Value
from mconv.ir.index_ranges import before_copies
from mconv.ir.node import Node
from mconv.ir.ops.movement import PadMode, python_slice

OPEN_SQUEEZE = "it drops whichever axes are 1, so the rank of its result depends on the input size"
_COPYING = (ops.Expand, ops.Reshape, ops.Cast, ops.Tile, ops.Slice, ops.Transpose)


def widened(b: Builder, x: Value) -> Value:
    """Narrow integers as int32, since runtimes have few kernels for them."""
    return b.cast(x, "int32") if not is_float(x.dtype) and bits(x.dtype) < 32 else x


def overflows(x: Value, dtype: str) -> bool:
    return "int" in dtype and bits(dtype) < 32 and not np.can_cast(numpy_type(x.dtype), dtype)


def wrapping_cast(b: Builder, x: Value, dtype: str) -> Value:
    return b.cast(b.cast(x, "int32") if overflows(x, dtype) else x, computed_as(dtype))


def integer_unary(b: Builder, op: type[Node], x: Value) -> Value:
    """A unary op on integers, in at least 32 bits."""
    if issubclass(op, ops.Rounding):
        return x
    if op not in (ops.Abs, ops.Neg, ops.Sign, ops.Relu):
        raise Unsupported(f"its input is {x.dtype}, for which runtimes round the result differently")
    return b.apply(ops.Max, widened(b, x), 0) if op is ops.Relu else b.op(op, widened(b, x))


def shrink(b: Builder, x: Value, threshold: float, bias: float) -> Value:
    above = b.where(b.apply(ops.Greater, x, threshold), b.sub(x, bias), 0)
    return b.where(b.apply(ops.Less, x, -threshold), b.add(x, bias), above)


def fake_quantize(b: Builder, inputs: Sequence[Value], levels: int) -> Value:
    """OpenVINO's, of a tensor and its four limits. Constant weights are rounded at once."""
    if levels < 2:
        raise Unsupported(f"it has {levels} levels")
    node = ops.FakeQuantize(*(b.cast(value, "float32") for value in inputs), levels=levels)
    if inputs[0].const is not None:
        return node.expand(b)
    b.round_to("int8")
    return b.insert(node)[0]


def is_zero(value: Value) -> bool:
    """Whether a value holds nothing but zeros, at any size."""
    value = value.before(*_COPYING, where=lambda step: step.y.const is None)
    return value.const is not None and not np.any(value.array())


def unless_whole(lengths: Value | None, steps: Dim) -> Value | None:
    """The lengths of a batch of sequences, or None if all run through all steps."""
    known = sizes_of(before_copies(lengths, ops.Expand, ops.Reshape)) if lengths else None
    return None if known is not None and all(length == steps for length in known.ravel().tolist()) else lengths


def reshape_to(b: Builder, x: Value, target: Value, zero_copies: bool) -> Value:
    """A reshape to the sizes in a tensor, where -1 is the rest and, with `zero_copies`, 0 keeps a size."""
    sizes = b.as_sizes(target, low=-1)
    # Only a number that comes from the data can turn out to be 0 or -1 when the model runs.
    from_data = [axis for axis, size in enumerate(sizes) if dims.is_data_dependent(size) and dims.bounds(size)[0] < 0]
    if zero_copies:
        for axis, size in enumerate(sizes[: x.rank]):
            if axis in from_data:
                sizes[axis] = size + dims.is_equal(size, 0) * x.shape[axis]
            elif size == 0:
                sizes[axis] = x.shape[axis]
            elif size != x.shape[axis] and _is_cut_to_nothing(x, size):  # it would then keep the size of the axis
                b.graph.positive_sizes.append(size)
    if from_data and -1 not in sizes:
        rest = dims.product(x.shape) // dims.product(dims.maximum(size, 1) for size in sizes)
        for axis in from_data:
            sizes[axis] += dims.is_less(sizes[axis], 0) * (rest + 1)
    return b.reshape(x, sizes)


def _is_cut_to_nothing(x: Value, size: Dim) -> bool:
    """Whether `size` is that of a cut before `x`, which leaves nothing of an input of length 1."""
    names = dims.symbols_in(size)
    if len(names) != 1 or dims.at_most(1, size) or dims.is_data_dependent(size):
        return False
    steps = x.steps_back(Node, where=lambda step: step.inputs and step.x and size in step.y.shape)
    is_cut = bool(steps) and isinstance(steps[-1], ops.Slice | ops.Pad)
    return is_cut and dims.at_most(dims.substitute(size, dict.fromkeys(names, 1)), 0)


def squeeze_ones(b: Builder, x: Value, axes: Sequence[int], may_skip: bool) -> Value:
    """Drops those of the axes, or else of all, that are 1. Unless it may be skipped, a dynamic size must be 1."""
    chosen = {b.axis(x, axis) for axis in axes} if axes else range(x.rank)
    unsure = [axis for axis in chosen if not isinstance(x.shape[axis], int) and not dims.at_most(2, x.shape[axis])]
    if unsure and (may_skip or not axes):
        raise NeedsShape(OPEN_SQUEEZE)
    return b.squeeze(x, *(axis for axis in chosen if x.shape[axis] == 1 or axis in unsure))


def arange(b: Builder, start: Value, stop: Value, step: Value, dtype: str) -> Value:
    start, stop, step = (b.reshape(b.cast(value, dtype), ()) for value in (start, stop, step))
    offsets = b.iota(_range_length(b, start, stop, step), dtype)
    offsets = offsets if step.splat_value() == 1 else b.mul(offsets, step)
    return offsets if start.splat_value() == 0 else b.add(offsets, start)


def _range_length(b: Builder, start: Value, stop: Value, step: Value) -> Dim:
    known = [sizes.item() for sizes in map(sizes_of, (start, stop, step)) if sizes is not None]
    if len(known) == 3:
        first, end, stride = known
        if dims.is_static(known):
            return max(math.ceil((end - first) / stride), 0)
        if all(map(dims.is_whole, known)) and isinstance(stride, int):
            return dims.maximum(-((first - end) // stride), 0)
    span = b.sub(stop, start)
    if is_float(span.dtype):
        count = b.op(ops.Ceil, b.div(span, step))
    else:
        count = b.op(ops.Neg, b.op(ops.FloorDiv, b.op(ops.Neg, span), step))
    return b.as_sizes(b.apply(ops.Max, count, 0), low=0)[0]


def einsum(b: Builder, equation: str, inputs: Sequence[Value]) -> Value:
    """An Einsum from an equation that may have ellipses and may lack its result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise Unsupported(f"its equation does not fit its {len(inputs)} inputs")
    if not arrow:
        result = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
        if "..." in left:
            result = f"...{result}"
    # An ellipsis becomes digits, which no equation uses.
    counts = [value.rank - len(term) + 3 if "..." in term else 0 for term, value in zip(terms, inputs)]
    digits = string.digits[: max(counts)]
    explicit = tuple(term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, counts))
    return b.op(ops.Einsum, inputs, terms=explicit, result=result.replace("...", digits))


def running_sum(b: Builder, x: Value, axis: int, exclusive: bool, backwards: bool) -> Value:
    axis = b.axis(x, axis)
    y = b.flip(x, axis) if backwards else x
    if exclusive:
        y = b.slice(b.pad(y, [(int(other == axis), 0) for other in range(x.rank)]), axis, 0, x.shape[axis])
    y = y if x.shape[axis] == 1 else b.op(ops.CumSum, y, axis=axis)
    return b.flip(y, axis) if backwards else y


def reverse_sequences(b: Builder, x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    batch, time = b.axis(x, batch_axis), b.axis(x, time_axis)
    if unless_whole(lengths, x.shape[time]) is None:
        return b.flip(x, time)
    steps = b.along(b.iota(x.shape[time], "int64"), time, x.rank)
    ends = b.along(b.cast(lengths, "int64"), batch, x.rank)
    sources = b.where(b.op(ops.Less, steps, ends), b.sub(b.sub(ends, 1), steps), steps)
    return b.op(ops.GatherElements, x, b.expand(sources, x.shape), axis=time)


def pad_or_cut(b: Builder, x: Value, pairs: Sequence[tuple[Dim, Dim]], mode: PadMode, value: float) -> Value:
    """A pad whose negative amounts crop, but only after the border was taken from the whole axis."""
    if mode == "constant":
        return b.pad(x, pairs, value=value)
    pairs = list(pairs)
    for axis, (first, last) in enumerate(pairs, x.rank - len(pairs)):
        size = x.shape[axis]
        if mode == "edge" and first != 0 and dims.at_most(first + last, 0) and not dims.at_most(1, size):  # no edge
            places = b.apply(ops.Max, b.sub(b.iota(size + first + last, "int64"), first), 0)
            x, pairs[axis - x.rank] = b.gather(x, b.apply(ops.Min, places, size - 1), axis), (0, 0)
    grown = b.pad(x, [(dims.maximum(first, 0), dims.maximum(last, 0)) for first, last in pairs], mode)
    return b.pad(grown, [(dims.minimum(first, 0), dims.minimum(last, 0)) for first, last in pairs])


def strided_slice(
    b: Builder,
    x: Value,
    starts: Sequence[Dim],
    stops: Sequence[Dim],
    steps: Sequence[int],
    masks: Sequence[Sequence[int]],
) -> Value:
    """TensorFlow's. Each entry cuts one axis, adds one, picks from one, or stands for all that no other names."""
    (open_start, open_end, new, shrink, ellipsis), axis = masks, 0
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps)):
        if ellipsis[entry]:
            axis = x.rank - sum(not new[later] for later in range(entry + 1, len(starts)))
        elif new[entry]:
            x, axis = b.unsqueeze(x, axis), axis + 1
        elif shrink[entry]:
            index = 0 if open_start[entry] else start
            x = b.take(x, axis, index + dims.is_less(index, 0) * x.shape[axis])
        else:
            first, last = None if open_start[entry] else start, None if open_end[entry] else stop
            x, axis = python_slice(b, x, axis, first, last, step), axis + 1
    return x


def space_to_batch(b: Builder, x: Value, blocks: Sequence[int], pads: Sequence[tuple[Dim, Dim]]) -> Value:
    """There is a block size for each axis but the first, and a pair of pads for each axis."""
    x = b.pad(x, pads)
    counts = [size // block for size, block in zip(x.shape[1:], blocks, strict=True)]
    cells = b.reshape(x, (x.shape[0], *itertools.chain(*zip(counts, blocks))))
    return b.reshape(b.transpose(cells, [*range(2, cells.rank, 2), 0, *range(1, cells.rank, 2)]), (-1, *counts))


def batch_to_space(b: Builder, x: Value, blocks: Sequence[int], crops: Sequence[tuple[Dim, Dim]]) -> Value:
    count = len(blocks)
    cells = b.transpose(
        b.reshape(x, (*blocks, -1, *x.shape[1:])),
        [count, *itertools.chain(*zip(range(count + 1, 2 * count + 1), range(count)))],
    )
    y = b.reshape(cells, (cells.shape[0], *(size * block for size, block in zip(x.shape[1:], blocks, strict=True))))
    for axis, (first, last) in enumerate(crops):
        y = b.slice(y, axis, first, y.shape[axis] - last)
    return y
