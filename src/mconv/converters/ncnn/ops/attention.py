"""Attention and rotary position embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mconv.converters.ncnn import layout, releases
from mconv.converters.ncnn.assembly import Blob
from mconv.converters.ncnn.multi_head import WEIGHT_NAMES, find_block, fits_sdpa
from mconv.converters.ncnn.ops import int8, reads, writes
from mconv.converters.ncnn.ops.common import constants, require_rank, weight, with_rank
from mconv.converters.ncnn.own_ops import CachedCrossAttention
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Value, static
from mconv.ir.node import Node
from mconv.ir.ops.attention import join_heads, split_heads

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter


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
    scale = layer.scale
    if scale == 0:
        scale = static(q.shape[3], "the size of a head") ** -0.5
    return [b.op(ops.Attention, q, k, v, mask, scale=scale), k, v]


@writes(ops.Attention)
def write_attention(w: NcnnWriter, node: ops.Attention) -> Rewritten:
    """`passes/state.py` leaves a cache only where SDPA can keep it."""
    if not fits_sdpa(node, w.profile):
        return w.expand(node)
    operands = node.query, node.key, node.value
    blobs = [w.blob(x, layout.planes(x.shape, 2)) for x in operands]
    blobs += _mask_blobs(w, node.mask, node.query.shape[:-1], node.key_count)
    blobs += [w.blobs(past)[0] for past in (node.past_key, node.past_value) if past]
    params = {"attn_mask": int(node.mask is not None), "scale": node.scale, "kv_cache": int(node.past_key is not None)}
    w.finish(node, "SDPA", blobs, layout.planes(node.y.shape, 2), **params)
    w.bind_caches(node.outputs[1:])
    return None


def _mask_blobs(w: NcnnWriter, mask: Value | None, queries: Shape, keys: Dim) -> list[Blob]:
    """The mask, if any, at its full size. ncnn does not broadcast it, except that one may serve all heads."""
    if not mask:
        return []
    is_shared = dims.product(mask.shape[:-2]) == 1
    key = mask, (*(queries[-1:] if is_shared else queries), keys)
    if key not in w.broadcast_masks:
        full = w.b.expand(*key)
        w.broadcast_masks[key] = w.blob(full, full.shape[-2:] if is_shared else layout.planes(full.shape, 2))
    return [w.broadcast_masks[key]]


def write_as_multi_head(w: NcnnWriter, node: ops.Linear) -> bool:
    """Writes one MultiHeadAttention for a whole block, if `node` is its output projection. Says whether it did."""
    block = find_block(node, w.profile)
    if block:
        _write_multi_head(w, node, block.sources, block.attention.mask, block.weights(w.b), block.settings)
    return block is not None


@writes(CachedCrossAttention)
def write_cached_cross_attention(w: NcnnWriter, node: CachedCrossAttention) -> None:
    caches = [w.blobs(past)[0] for past in (node.past_key, node.past_value)]
    _write_multi_head(w, node, [node.x, node.memory], node.mask, node.weights, (node.heads, node.scale), caches)
    w.bind_caches(node.outputs[1:])


def _write_multi_head(
    w: NcnnWriter,
    node: Node,
    sources: Sequence[Value],
    mask: Value | None,
    weights: Sequence[Value],
    settings: tuple[Shape, float],
    caches: Sequence[Blob] = (),
) -> None:
    (heads, scale), arrays = settings, constants(**dict(zip(WEIGHT_NAMES, weights, strict=True)))
    blobs = [w.blob(x, layout.rows(x.shape, x.rank - 1)) for x in sources]
    tokens, keys = blobs[0].shape[0], blobs[-1].shape[0]
    params = {
        "embed_dim": arrays["q"].shape[0],
        "num_heads": dims.product(heads),
        "weight_data_size": arrays["q"].size,
        "kdim": arrays["k"].shape[1],
        "vdim": arrays["v"].shape[1],
        "attn_mask": int(mask is not None),
        "scale": scale,
        "kv_cache": int(bool(caches)),
    }
    blobs += [*_mask_blobs(w, mask, (*heads, tokens), keys), *caches]
    w.finish(node, "MultiHeadAttention", blobs, (tokens, arrays["q"].shape[1]), arrays, **params)


@writes(ops.RotaryEmbedding)
def write_rotary(w: NcnnWriter, node: ops.RotaryEmbedding) -> Rewritten:
    x, angles = node.x, (node.x.shape[-2], node.cos.shape[-1])
    tables = node.cos, node.sin
    is_one_table = all(table.shape[-2:] == angles and dims.product(table.shape[:-2]) == 1 for table in tables)
    if not is_one_table or not w.profile.may_use(releases.first_with_layer("RotaryEmbed")):
        return w.expand(node)
    shape = layout.planes(x.shape, 2)
    return w.finish(node, "RotaryEmbed", [w.blob(x, shape), *(w.blob(table, angles) for table in tables)], shape)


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
