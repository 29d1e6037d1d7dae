"""The arrays that each kind of ncnn layer reads from the .bin file, in their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

Role: TypeAlias = Literal["weight", "table", "bias", "gain", "slope", "data", "weight_scale", "blob_scale"]


class Weight(NamedTuple):
    """One array of a layer. A tagged one may have fewer bits than float32. Its int8 scales are named NAME_scales."""

    name: str
    shape: tuple[int, ...]
    role: Role
    tagged: bool = False
    dtype: str = "float32"  # unless a tag says otherwise


# Gemm's quantize_term for int8 weights, by the size of their blocks. The layout is that of ncnn 20261020.
INT8_BLOCKS = {32: 800, 64: 801, 128: 802}

Weights: TypeAlias = Iterator[Weight]
Layout: TypeAlias = Callable[[Any], Weights]


def _remaining_size(count: int, *factors: int) -> int:
    """The one size of a weight array that no param states."""
    if count <= 0 or min(factors) <= 0 or count % math.prod(factors):
        raise ValueError(f"its weight count {count} is no multiple of {' x '.join(map(str, factors))}")
    return count // math.prod(factors)


def none(p: Any) -> Weights:
    yield from ()


def vectors(size: str, when: str | None = None, **roles: Role) -> Layout:
    def layout(p: Any) -> Weights:
        if getattr(p, size) and (when is None or getattr(p, when)):
            yield from (Weight(name, (getattr(p, size),), role) for name, role in roles.items())

    return layout


def _bias(p: Any) -> Weights:
    if p.bias_term:
        yield Weight("bias", (p.num_output,), "bias")


def convolution(axes: str) -> Layout:
    """The arrays of a convolution. ncnn stores transposed ones too as (outputs, inputs / groups, *kernel)."""

    def layout(p: Any) -> Weights:
        if getattr(p, "dynamic_weight", 0):
            return
        kernel = tuple(getattr(p, f"kernel_{axis}") for axis in axes)
        yield Weight(
            "weight",
            (p.num_output, _remaining_size(p.weight_data_size, p.num_output, *kernel), *kernel),
            "weight",
            True,
        )
        yield from _bias(p)
        if int8 := getattr(p, "int8_scale_term", 0):
            count = p.num_output
            if hasattr(p, "group"):
                count = p.group if int8 % 100 == 1 else 1
            yield Weight("weight_scales", (count,), "weight_scale")
            yield Weight("input_scale", (1,), "blob_scale")
            if int8 > 100:
                yield Weight("output_scale", (1,), "blob_scale")

    return layout


def inner_product(p: Any) -> Weights:
    yield Weight("weight", (p.num_output, _remaining_size(p.weight_data_size, p.num_output)), "weight", True)
    yield from _bias(p)
    if p.int8_scale_term:
        yield Weight("weight_scales", (p.num_output,), "weight_scale")
        yield Weight("input_scale", (1,), "blob_scale")


def embed(p: Any) -> Weights:
    yield Weight("weight", (_remaining_size(p.weight_data_size, p.num_output), p.num_output), "table", True)
    yield from _bias(p)
    if p.int8_scale_term:
        yield Weight("weight_scales", (1,), "weight_scale")


def scale(p: Any) -> Weights:
    if p.scale_data_size != -233:
        yield Weight("scale", (p.scale_data_size,), "gain")
        if p.bias_term:
            yield Weight("bias", (p.scale_data_size,), "bias")


def blob_shape(p: Any) -> tuple[int, ...]:
    """The shape that the sizes w, h, d and c describe, where the outermost one that is set gives the rank."""
    if p.d:
        return p.c, p.d, p.h, p.w
    if p.c:
        return p.c, p.h, p.w
    if p.h:
        return p.h, p.w
    return (p.w,) if p.w else ()


def memory_data(p: Any) -> Weights:
    if shape := blob_shape(p):
        yield Weight("data", shape, "data", tagged=p.load_type == 0)


def _refuse_block_quantization(p: Any) -> None:
    if p.quantize_term >= 400:
        raise ValueError("it has block-quantised weights, of which mconv reads only whole blocks of int8 in Gemm")


def gemm(p: Any) -> Weights:
    block = next((size for size, term in INT8_BLOCKS.items() if term == p.quantize_term), 0)
    if not (block and p.constantB and p.transB and p.constantK % block == 0):
        _refuse_block_quantization(p)
    if p.constantA:
        yield Weight("a", (p.constantK, p.constantM) if p.transA else (p.constantM, p.constantK), "weight", True)
    if block:
        yield Weight("b", (p.constantN, p.constantK), "weight", dtype="int8")
    elif p.constantB:
        yield Weight("b", (p.constantN, p.constantK) if p.transB else (p.constantK, p.constantN), "weight", True)
    form, rows, columns = p.constant_broadcast_type_C, p.constantM, p.constantN
    if p.constantC and form != -1:
        if not 0 <= form <= 4:
            raise ValueError(f"{form} is no known form of C")
        yield Weight("c", [(1, 1), (rows, 1), (rows, 1), (rows, columns), (1, columns)][form], "bias", True)
    if p.quantize_term and p.constantA:
        yield Weight("a_scales", (p.constantM,), "weight_scale")
    if p.quantize_term and p.constantB:
        yield Weight("b_scales", (p.constantN, p.constantK // block) if block else (1,), "weight_scale")


def attention(p: Any) -> Weights:
    _refuse_block_quantization(p)
    width, q_width = p.embed_dim, _remaining_size(p.weight_data_size, p.embed_dim)
    for name, shape in {
        "q": (width, q_width),
        "k": (width, p.kdim),
        "v": (width, p.vdim),
        "out": (q_width, width),
    }.items():
        yield Weight(name, shape, "weight", True)
        yield Weight(f"{name}_bias", shape[:1], "bias")
    if p.quantize_term:
        yield from (
            Weight(f"{name}_scales", (1 if name == "out" else width,), "weight_scale")
            for name in ("q", "k", "v", "out")
        )


def recurrent(gates: int, bias_rows: int) -> Layout:
    def layout(p: Any) -> Weights:
        directions, hidden = 2 if p.direction == 2 else 1, getattr(p, "hidden_size", p.num_output)
        rows = (directions, gates * hidden)
        yield Weight("weight", (*rows, _remaining_size(p.weight_data_size, *rows)), "weight", True)
        yield Weight("bias", (directions, bias_rows * hidden), "bias", True)
        yield Weight("recurrence", (*rows, p.num_output), "weight", True)
        if hidden != p.num_output:
            yield Weight("projection", (directions, p.num_output, hidden), "weight", True)
        if p.int8_scale_term:
            yield Weight("weight_scales", rows, "weight_scale")
            yield Weight("recurrence_scales", rows, "weight_scale")

    return layout


def counted(**roles: Role) -> Layout:
    """Vectors whose lengths are the params NAME_data_size."""

    def layout(p: Any) -> Weights:
        for name, role in roles.items():
            if count := getattr(p, f"{name}_data_size"):
                yield Weight(name, (count,), role)

    return layout
