"""Attention and rotary position embedding."""

from __future__ import annotations

from mconv.converters.ncnn import layout
from mconv.converters.ncnn.ops import int8
from mconv.converters.ncnn.ops.common import require_rank, weight, with_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.reader import reads
from mconv.converters.ncnn.writer import Writer, writes
from mconv.converters.target import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.graph import Node, Value, static
from mconv.ir.ops.attention import join_heads, split_heads


def _sort_inputs(
    b: Builder, layer: Layer, inputs: tuple[Value, ...], counts: tuple[int, ...]
) -> tuple[list[Value], Value | None, list[Value]]:
    """The inputs proper, the mask and the cached keys and values."""
    count = len(inputs) - bool(layer.has_mask) - 2 * bool(layer.has_cache)
    if count not in counts:
        raise Unsupported(f"it cannot work with {len(inputs)} inputs")
    int8.note_dynamic_quantization(b, layer)
    return (
        list(inputs[:count]),
        with_rank(b, inputs[count], 3) if layer.has_mask else None,
        list(inputs[-2:]) if layer.has_cache else [],
    )


@reads("MultiHeadAttention")
def read_multi_head(b: Builder, layer: Layer, *inputs: Value) -> list[Value]:
    sources, mask, cache = _sort_inputs(b, layer, inputs, (1, 2, 3))

    def project(name: str, x: Value) -> Value:
        return b.op("Linear", with_rank(b, x, 2), int8.layer_weight(b, layer, name), weight(b, layer, f"{name}_bias"))

    q, k, v = (split_heads(b, project(name, x), layer.heads) for name, x in zip("qkv", sources + sources[-1:] * 2))
    if cache and len(sources) > 1:
        # Across two sequences, a cache that is not empty replaces keys and values.
        length = cache[0].shape[2] + dims.is_equal(cache[0].shape[2], 0) * k.shape[2]
        k, v = (b.slice(b.concat([old, new], 2), 2, 0, length) for old, new in zip(cache, (k, v)))
    elif cache:
        k, v = (b.concat([old, new], 2) for old, new in zip(cache, (k, v)))
    scale = (layer.width // layer.heads) ** -0.5 if layer.scale is None else layer.scale
    return [project("out", join_heads(b, b.op("Attention", q, k, v, mask, scale=scale))), k, v]


@reads("SDPA")
def read_sdpa(b: Builder, layer: Layer, *inputs: Value) -> list[Value]:
    sources, mask, cache = _sort_inputs(b, layer, inputs, (3,))
    q, k, v = (with_rank(b, x, 3) for x in sources)
    if cache:
        k, v = (b.concat([old, new], 2) for old, new in zip(cache, (k, v)))
    keys, values = k, v
    if q.shape[1] != k.shape[1]:
        sharing = static(q.shape[1], "the number of heads") // static(k.shape[1], "the number of heads")
        keys, values = (
            b.reshape(b.expand(b.unsqueeze(x, 2), (sharing, 1, 1)), (1, q.shape[1], *x.shape[2:])) for x in (k, v)
        )
    scale = layer.scale or static(q.shape[3], "the size of a head") ** -0.5
    return [b.op("Attention", q, keys, values, mask, scale=scale), k, v]


@writes("Attention")
def write_attention(w: Writer, node: Node) -> Rewritten:
    q, k, v, mask = node.inputs
    if any(x.shape[:-2] != node.y.shape[:-2] for x in (q, k, v)) or not node.scale:
        return w.expand(node)
    blobs = [w.blob(x, layout.planes(x.shape, 2)) for x in (q, k, v)]
    if mask:
        # SDPA does not broadcast a mask, except that one may serve all heads.
        is_shared = dims.product(mask.shape[:-2]) == 1
        mask = w.b.expand(mask, (*(() if is_shared else q.shape[:-2]), q.shape[-2], k.shape[-2]))
        blobs.append(w.blob(mask, mask.shape[-2:] if is_shared else layout.planes(mask.shape, 2)))
    return w.finish(
        node, "SDPA", blobs, layout.planes(node.y.shape, 2), has_mask=int(mask is not None), scale=node.scale
    )


@reads("RotaryEmbed")
def read_rotary(b: Builder, layer: Layer, x: Value, cos: Value, sin: Value) -> Value:
    require_rank(x, 2, 3)
    tokens, width = x.shape[-2:]
    half = width // 2
    cos, sin = (b.slice(b.reshape(table, table.shape[-2:]), 0, 0, tokens) for table in (cos, sin))
    tables = [
        [b.slice(table, 1, start, start + half) for table in (cos, sin)]
        for start in (0, 0 if layer.interleaved else half * dims.is_equal(cos.shape[1], width))
    ]
    first, second = (b.slice(x, -1, start, width, 2) for start in (0, 1)) if layer.interleaved else b.split(x, 2, -1)
    turned = [
        b.sub(b.mul(first, tables[0][0]), b.mul(second, tables[0][1])),
        b.add(b.mul(first, tables[1][1]), b.mul(second, tables[1][0])),
    ]
    return b.reshape(b.stack(turned, -1), x.shape) if layer.interleaved else b.concat(turned, -1)
