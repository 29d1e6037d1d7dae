"""Attention and rotary position embedding."""

from __future__ import annotations

from typing import TypeVar

from mconv.converters.ncnn import layout
from mconv.converters.ncnn.assembly import Blob
from mconv.converters.ncnn.ops import int8
from mconv.converters.ncnn.ops.common import require_rank, weight, with_rank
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


def _sort_inputs(
    b: Builder, layer: Layer, inputs: tuple[Value, ...], counts: tuple[int, ...]
) -> tuple[list[Value], Value | None, list[Value]]:
    """The inputs proper, the mask and the cached keys and values."""
    count = len(inputs) - bool(layer.attn_mask) - 2 * bool(layer.kv_cache)
    if count not in counts:
        raise Unsupported(f"it cannot work with {len(inputs)} inputs")
    int8.note_dynamic_quantization(b, layer)
    return (
        list(inputs[:count]),
        with_rank(b, inputs[count], 3) if layer.attn_mask else None,
        list(inputs[-2:]) if layer.kv_cache else [],
    )


@reads("MultiHeadAttention")
def read_multi_head(b: Builder, layer: Layer, *inputs: Value) -> list[Value]:
    sources, mask, cache = _sort_inputs(b, layer, inputs, (1, 2, 3))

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
    return [b.op(ops.Attention, q, keys, values, mask, scale=scale), k, v]


@writes(ops.Attention)
def write_attention(w: NcnnWriter, node: ops.Attention) -> Rewritten:
    q, k, v, mask = node.inputs
    if any(x.shape[:-2] != node.y.shape[:-2] for x in (q, k, v)) or not node.scale:
        return w.expand(node)
    blobs = [w.blob(x, layout.planes(x.shape, 2)) for x in (q, k, v)] + _mask_blobs(w, node)
    return w.finish(
        node, "SDPA", blobs, layout.planes(node.y.shape, 2), attn_mask=int(mask is not None), scale=node.scale
    )


def _mask_blobs(w: NcnnWriter, node: ops.Attention) -> list[Blob]:
    """ncnn does not broadcast a mask, except that one may serve all heads."""
    q, k, _, mask = node.inputs
    if not mask:
        return []
    is_shared = dims.product(mask.shape[:-2]) == 1
    key = mask, (*(() if is_shared else q.shape[:-2]), q.shape[-2], k.shape[-2])
    if key not in w.expanded:
        full = w.b.expand(*key)
        w.expanded[key] = w.blob(full, full.shape[-2:] if is_shared else layout.planes(full.shape, 2))
    return [w.expanded[key]]


def write_as_multi_head(w: NcnnWriter, node: ops.Linear) -> bool:
    """Where a dense layer ends a block of attention, one layer replaces all that was written for the block."""
    core, turned = _behind_heads(w, node.x, ops.Attention)
    if not core or not core.scale or any(x.shape[:-2] != core.y.shape[:-2] for x in core.inputs[:3]):
        return False
    heads, tokens, size = layout.planes(core.y.shape, 2)
    if not _regroups(turned, heads, tokens, size) or node.x.shape[-1] != heads * size:
        return False
    dense = {"out": node}
    for name, value in zip("qkv", core.inputs):
        layer, turned = _behind_heads(w, value, ops.Linear)
        if (
            not layer
            or not _regroups(turned, value.shape[-2], heads, size)
            or layer.y.shape[-1] != heads * size
            or value.shape[-1] != size
        ):
            return False
        dense[name] = layer
    widths = {name: layer.inputs[1].shape[1] for name, layer in dense.items()}
    if widths["q"] != node.y.shape[-1] or not all(
        are_constants(layer.inputs[1:]) and not layer.int8 for layer in dense.values()
    ):
        return False
    arrays: dict[str, Tensor] = {}
    for name, layer in dense.items():
        arrays |= constants(
            **{name: layer.inputs[1], f"{name}_bias": layer.inputs[2] or w.b.full(layer.y.shape[-1:], 0)}
        )
    sources = [dense[name].x for name in "qkv"]
    while len(sources) > 1 and sources[-1] is sources[-2]:
        sources.pop()
    blobs = [w.blob(x, layout.rows(x.shape, x.rank - 1)) for x in sources] + _mask_blobs(w, core)
    params = {
        "embed_dim": heads * size,
        "num_heads": heads,
        "weight_data_size": heads * size * widths["q"],
        "kdim": widths["k"],
        "vdim": widths["v"],
    }
    w.finish(
        node,
        "MultiHeadAttention",
        blobs,
        (tokens, widths["q"]),
        arrays,
        **params,
        attn_mask=int(len(blobs) > len(sources)),
        scale=core.scale,
    )
    return True


def _behind_heads(w: NcnnWriter, value: Value, op: type[_Op]) -> tuple[_Op | None, ops.Transpose | None]:
    """The node from which reshapes and at most one Transpose lead to `value`, with no use on the side."""
    turned = None
    while w.uses[value] == 1 and (step := value.producer):
        if isinstance(step, op):
            return step, turned
        if not isinstance(step, ops.Reshape) and (not isinstance(step, ops.Transpose) or turned):
            break
        value, turned = step.x, step if isinstance(step, ops.Transpose) else turned
    return None, None


def _regroups(turned: ops.Transpose | None, outer: Dim, middle: Dim, size: Dim) -> bool:
    """Whether it swaps the first two axes of (outer, middle, size). That takes no step if one of them is 1."""
    if turned is None or turned.x.rank < 3:
        return turned is None and 1 in (outer, middle)
    rank = turned.x.rank
    return turned.x.shape == (*[1] * (rank - 3), outer, middle, size) and turned.perm[-3:] == (
        rank - 2,
        rank - 3,
        rank - 1,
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
