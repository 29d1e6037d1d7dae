"""Attention and rotary position embedding."""

from __future__ import annotations

from typing import TypeVar

from mconv.converters.ncnn import layout, releases
from mconv.converters.ncnn.assembly import Blob
from mconv.converters.ncnn.ops import int8
from mconv.converters.ncnn.ops.common import filled_if_absent, require_rank, weight, with_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.reader import reads
from mconv.converters.ncnn.writer import NcnnWriter, are_constants, constants, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.ir.node import Node
from mconv.ir.ops.attention import join_heads, split_heads
from mconv.ir.tensors import Tensor

_Op = TypeVar("_Op", bound=Node)


def _split_inputs(
    b: Builder, layer: Layer, inputs: tuple[Value, ...], counts: tuple[int, ...]
) -> tuple[list[Value], Value | None, list[Value]]:
    """The inputs proper, the mask and the cached keys and values."""
    count = len(inputs)
    if layer.attn_mask:
        count -= 1
    if layer.kv_cache:
        count -= 2
    if count not in counts:
        raise Unsupported(f"it cannot work with {len(inputs)} inputs")
    int8.note_dynamic_quantization(b, layer)
    mask = with_rank(b, inputs[count], 3) if layer.attn_mask else None
    cache = list(inputs[-2:]) if layer.kv_cache else []
    return list(inputs[:count]), mask, cache


@reads("MultiHeadAttention")
def read_multi_head(b: Builder, layer: Layer, *inputs: Value) -> list[Value]:
    sources, mask, cache = _split_inputs(b, layer, inputs, (1, 2, 3))

    def project(name: str, x: Value) -> Value:
        return b.op(ops.Linear, with_rank(b, x, 2), int8.layer_weight(b, layer, name), weight(b, layer, f"{name}_bias"))

    q, k, v = (split_heads(b, project(name, x), layer.num_heads) for name, x in zip("qkv", sources + sources[-1:] * 2))
    if cache and len(sources) > 1:
        # Across two sequences, a cache that is not empty replaces keys and values.
        length = cache[0].shape[2] + dims.is_equal(cache[0].shape[2], 0) * k.shape[2]
        k, v = (b.slice(b.concat([old, new], 2), 2, 0, length) for old, new in zip(cache, (k, v)))
    elif cache:
        k, v = (b.concat([old, new], 2) for old, new in zip(cache, (k, v)))
    scale = (layer.embed_dim // layer.num_heads) ** -0.5 if layer.scale is None else layer.scale
    return [project("out", join_heads(b, b.op(ops.Attention, q, k, v, mask, scale=scale))), k, v]


@reads("SDPA")
def read_sdpa(b: Builder, layer: Layer, *inputs: Value) -> list[Value]:
    sources, mask, cache = _split_inputs(b, layer, inputs, (3,))
    q, k, v = (with_rank(b, x, 3) for x in sources)
    if cache:
        k, v = (b.concat([old, new], 2) for old, new in zip(cache, (k, v)))
    keys, values = k, v
    if q.shape[1] != k.shape[1]:
        group_size = static(q.shape[1], "the number of heads") // static(k.shape[1], "the number of heads")
        keys, values = (
            b.reshape(b.expand(b.unsqueeze(x, 2), (group_size, 1, 1)), (1, q.shape[1], *x.shape[2:])) for x in (k, v)
        )
    scale = layer.scale
    if scale == 0:
        scale = static(q.shape[3], "the size of a head") ** -0.5
    return [b.op(ops.Attention, q, keys, values, mask, scale=scale), k, v]


@writes(ops.Attention)
def write_attention(w: NcnnWriter, node: ops.Attention) -> Rewritten:
    q, k, v, mask = node.query, node.key, node.value, node.mask
    if any(x.shape[:-2] != node.y.shape[:-2] for x in (q, k, v)) or not node.scale:
        return w.expand(node)
    if not w.may_use(releases.first_with_layer("SDPA")):
        return w.expand(node)
    blobs = [w.blob(x, layout.planes(x.shape, 2)) for x in (q, k, v)] + _mask_blobs(w, node)
    return w.finish(
        node, "SDPA", blobs, layout.planes(node.y.shape, 2), attn_mask=int(mask is not None), scale=node.scale
    )


def _mask_blobs(w: NcnnWriter, node: ops.Attention) -> list[Blob]:
    """The mask, if any, at its full size. ncnn does not broadcast it, except that one may serve all heads."""
    q, k, mask = node.query, node.key, node.mask
    if not mask:
        return []
    is_shared = dims.product(mask.shape[:-2]) == 1
    heads = () if is_shared else q.shape[:-2]
    key = mask, (*heads, q.shape[-2], k.shape[-2])
    if key not in w.broadcast_masks:
        full = w.b.expand(*key)
        w.broadcast_masks[key] = w.blob(full, full.shape[-2:] if is_shared else layout.planes(full.shape, 2))
    return [w.broadcast_masks[key]]


def write_as_multi_head(w: NcnnWriter, node: ops.Linear) -> bool:
    """Writes one MultiHeadAttention for a whole block, if `node` is its output projection. Says whether it did."""
    attention, transpose = _trace_through_heads(w, node.x, ops.Attention)
    if not attention or not attention.scale or not w.may_use(releases.first_with_param("MultiHeadAttention", "scale")):
        return False
    operands = {"q": attention.query, "k": attention.key, "v": attention.value}
    if any(x.shape[:-2] != attention.y.shape[:-2] for x in operands.values()):
        return False
    heads, tokens, size = layout.planes(attention.y.shape, 2)
    if not _swaps_outer_axes(transpose, heads, tokens, size) or node.x.shape[-1] != heads * size:
        return False
    projections = {"out": node}
    for name, value in operands.items():
        linear, transpose = _trace_through_heads(w, value, ops.Linear)
        if not linear or not _swaps_outer_axes(transpose, value.shape[-2], heads, size):
            return False
        if linear.y.shape[-1] != heads * size or value.shape[-1] != size:
            return False
        projections[name] = linear
    widths = {name: linear.weight.shape[1] for name, linear in projections.items()}
    if widths["q"] != node.y.shape[-1]:
        return False
    if any(linear.int8 or not are_constants([linear.weight, linear.bias]) for linear in projections.values()):
        return False
    arrays: dict[str, Tensor] = {}
    for name, linear in projections.items():
        bias = filled_if_absent(w.b, linear.bias, linear.y.shape[-1:], 0)
        arrays |= constants(**{name: linear.weight, f"{name}_bias": bias})
    sources = [projections[name].x for name in "qkv"]
    while len(sources) > 1 and sources[-1] is sources[-2]:
        sources.pop()
    blobs = [w.blob(x, layout.rows(x.shape, x.rank - 1)) for x in sources] + _mask_blobs(w, attention)
    params = {
        "embed_dim": heads * size,
        "num_heads": heads,
        "weight_data_size": heads * size * widths["q"],
        "kdim": widths["k"],
        "vdim": widths["v"],
        "attn_mask": int(attention.mask is not None),
        "scale": attention.scale,
    }
    w.finish(node, "MultiHeadAttention", blobs, (tokens, widths["q"]), arrays, **params)
    return True


def _trace_through_heads(w: NcnnWriter, value: Value, op: type[_Op]) -> tuple[_Op | None, ops.Transpose | None]:
    """The node from which reshapes and at most one Transpose lead to `value`, each with a single use."""
    transpose = None
    while w.uses[value] == 1 and (producer := value.producer):
        if isinstance(producer, op):
            return producer, transpose
        if isinstance(producer, ops.Transpose) and transpose is None:
            transpose = producer
        elif not isinstance(producer, ops.Reshape):
            break
        value = producer.x
    return None, None


def _swaps_outer_axes(transpose: ops.Transpose | None, outer: Dim, middle: Dim, size: Dim) -> bool:
    """Whether it swaps the first two axes of (outer, middle, size). That takes no Transpose if one of them is 1."""
    if transpose is None:
        return 1 in (outer, middle)
    rank = transpose.x.rank
    if rank < 3 or transpose.x.shape != (*[1] * (rank - 3), outer, middle, size):
        return False
    return transpose.perm[-3:] == (rank - 2, rank - 3, rank - 1)


@reads("RotaryEmbed")
def read_rotary(b: Builder, layer: Layer, x: Value, cos: Value, sin: Value) -> Value:
    require_rank(x, 2, 3)
    tokens, width = x.shape[-2:]
    half = width // 2
    cos, sin = (b.slice(b.reshape(table, table.shape[-2:]), 0, 0, tokens) for table in (cos, sin))
    # Tables of the full width have a half for each half of the result.
    second_start = 0 if layer.interleaved else half * dims.is_equal(cos.shape[1], width)
    first_cos, first_sin = (b.slice(table, 1, 0, half) for table in (cos, sin))
    second_cos, second_sin = (b.slice(table, 1, second_start, second_start + half) for table in (cos, sin))
    if layer.interleaved:
        first, second = (b.slice(x, -1, start, width, 2) for start in (0, 1))
    else:
        first, second = b.split(x, 2, -1)
    rotated = [
        b.sub(b.mul(first, first_cos), b.mul(second, first_sin)),
        b.add(b.mul(first, second_sin), b.mul(second, second_cos)),
    ]
    return b.reshape(b.stack(rotated, -1), x.shape) if layer.interleaved else b.concat(rotated, -1)
