"""Ops that make constants, read or change shapes, or move and pick elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from mconv.converters.paddle.ops import reads
from mconv.converters.paddle.program import Layer, integers, sizes
from mconv.ir import dims, idioms, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value
from mconv.ir.ops.movement import PadMode, python_slice

_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@reads("full")
def read_full(b: Builder, layer: Layer, *_: Value) -> Value:
    return b.full(layer.get("shape"), layer.get("value"), computed_as(layer.dtype))


@reads("full_int_array")
def read_integers(b: Builder, layer: Layer) -> Value:
    return b.const(layer.get("value"), layer.dtype)


@reads("assign_value")
def read_values(b: Builder, layer: Layer, *_: Value) -> Value:
    return b.const(np.reshape(layer.get("values"), layer.get("shape")), computed_as(layer.dtype))


@reads("full_like")
def read_full_like(b: Builder, layer: Layer, x: Value, value: Value) -> Value:
    return b.expand(b.cast(b.reshape(value, ()), computed_as(layer.dtype)), x.shape)


@reads("full_with_tensor")
def read_full_of_shape(b: Builder, layer: Layer, value: Value, shape: Any) -> Value:
    return b.expand(b.cast(b.reshape(value, ()), computed_as(layer.dtype)), sizes(b, shape, low=0))


@reads("arange")
def read_range(b: Builder, layer: Layer, start: Value, stop: Value, step: Value) -> Value:
    return idioms.arange(b, start, stop, step, computed_as(layer.dtype))


@reads("shape", "shape64")
def read_shape(b: Builder, layer: Layer, x: Value) -> Value:
    return b.sizes(x.shape)


@reads("reshape")
def read_reshape(b: Builder, layer: Layer, x: Value, shape: Any) -> Value:
    return idioms.reshape_to(b, x, b.sizes(sizes(b, shape)), zero_copies=True)


@reads("flatten")
def read_flatten(b: Builder, layer: Layer, x: Value) -> Value:
    first, last = (b.axis(x, layer.get(name)) for name in ("start_axis", "stop_axis"))
    return b.reshape(x, (*x.shape[:first], dims.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@reads("squeeze")
def read_squeeze(b: Builder, layer: Layer, x: Value, axes: Any) -> Value:
    return idioms.squeeze_ones(b, x, integers(axes, "its axes"), may_skip=False)


@reads("unsqueeze")
def read_unsqueeze(b: Builder, layer: Layer, x: Value, axes: Any) -> Value:
    for axis in integers(axes, "its axes"):
        x = b.unsqueeze(x, axis)
    return x


@reads("transpose")
def read_transpose(b: Builder, layer: Layer, x: Value) -> Value:
    return b.transpose(x, layer.get("perm"))


@reads("concat")
def read_concat(b: Builder, layer: Layer, parts: list[Value], axis: Value) -> Value:
    return b.concat(parts, axis.integers("its axis")[0])


@reads("stack")
def read_stack(b: Builder, layer: Layer, parts: list[Value]) -> Value:
    return b.stack(parts, layer.get("axis"))


@reads("split")
def read_split(b: Builder, layer: Layer, x: Value, sections: Any, axes: Value) -> list[Value]:
    lengths, axis = sizes(b, sections), axes.integers("its axis")[0]
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return b.split(x, [rest if length == -1 else length for length in lengths], axis)


@reads("split_with_num")
def read_even_split(b: Builder, layer: Layer, x: Value, axes: Value) -> list[Value]:
    return b.split(x, layer.get("num"), axes.integers("its axis")[0])


@reads("unbind", "unstack")
def read_unstack(b: Builder, layer: Layer, x: Value) -> list[Value]:
    layer.ignore("num")
    axis = layer.get("axis")
    return [b.squeeze(part, axis) for part in b.split(x, [1] * len(layer.outputs), axis)]


@reads("slice", "strided_slice")
def read_slice(b: Builder, layer: Layer, x: Value, starts: Any, ends: Any, strides: Any = None) -> Value:
    layer.ignore("infer_flags")
    axes, dropped = layer.get("axes"), layer.get("decrease_axis", [])
    steps = integers(strides, "its strides") if strides else [1] * len(axes)
    for axis, start, stop, step in zip(axes, sizes(b, starts, -np.inf), sizes(b, ends, -np.inf), steps, strict=True):
        is_last = axis in dropped and (start, stop) == (-1, 0)
        x = python_slice(b, x, axis, start, None if is_last else stop, step)
    return b.squeeze(x, *dropped)


@reads("expand")
def read_expand(b: Builder, layer: Layer, x: Value, shape: Any) -> Value:
    return b.expand(x, [1 if size == -1 else size for size in sizes(b, shape, low=0)])


@reads("expand_as")
def read_expand_as(b: Builder, layer: Layer, x: Value, like: Value | None = None) -> Value:
    stated = layer.get("target_shape")
    return b.expand(x, like.shape if like else stated)


@reads("tile")
def read_tile(b: Builder, layer: Layer, x: Value, repeats: Any) -> Value:
    counts = sizes(b, repeats, low=0)
    x = b.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return b.tile(x, [1] * (x.rank - len(counts)) + counts)


@reads("flip")
def read_flip(b: Builder, layer: Layer, x: Value) -> Value:
    for axis in layer.get("axis"):
        x = b.flip(x, axis)
    return x


@reads("pad")
def read_pad(b: Builder, layer: Layer, x: Value, value: Value) -> Value:
    amounts = layer.get("paddings")
    return b.pad(x, list(zip(amounts[::2], amounts[1::2])), value=value.array("the value that it pads with").item())


@reads("pad3d")
def read_volume_pad(b: Builder, layer: Layer, x: Value, paddings: Any) -> Value:
    amounts = sizes(b, paddings, low=0)
    pairs = [*zip(amounts[::2], amounts[1::2])][::-1] + [(0, 0)] * layer.get("data_format").endswith("C")
    return b.pad(x, pairs, _PAD_MODES[layer.choice("mode", _PAD_MODES)], layer.get("pad_value"))


@reads("gather", "index_select")
def read_gather(b: Builder, layer: Layer, x: Value, indices: Value, axes: Value | None = None) -> Value:
    axis = axes.integers("its axis")[0] if axes else layer.get("axis")
    return b.gather(x, b.reshape(indices, indices.shape[:1]), axis)


@reads("gather_nd")
def read_gather_nd(b: Builder, layer: Layer, x: Value, indices: Value) -> Value:
    return b.op(ops.GatherND, x, b.cast(indices, "int64"))


@reads("take_along_axis")
def read_gather_elements(b: Builder, layer: Layer, x: Value, indices: Value) -> Value:
    return b.op(ops.GatherElements, x, indices, axis=b.axis(x, layer.get("axis")))
