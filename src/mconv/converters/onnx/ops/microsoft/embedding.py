"""BERT's first layer: the sum of three embeddings, normalised."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.quantization import dequantized
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.ops.normalization import affine


def _results(
    b: Importer, op: SourceNode, rows: Sequence[Value], scale: Value, shift: Value, mask: Value | None
) -> list[Value]:
    """The normalised sum, the length of each sequence without its padding, and the sum."""
    op.ignore("mask_index_type")
    total, *others = rows
    for other in others:
        total = b.add(total, other)
    normal = b.op(ops.LayerNormalization, total, axis=2, epsilon=op.get("epsilon", 1e-12))
    if mask:
        lengths = b.reduce(ops.ReduceSum, b.cast(b.apply(ops.Equal, mask, 1), "int32"), [1], keepdims=False)
    else:
        lengths = b.full(total.shape[:1], 0, "int32")
    return [affine(b, normal, scale, shift), lengths, total]


@reads("com.microsoft.EmbedLayerNormalization")
def read_embeddings(
    b: Importer,
    op: SourceNode,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
) -> list[Value]:
    rows = [b.gather(words, ids, 0), b.gather(positions, position_ids or b.iota(ids.shape[1], "int64"), 0)]
    if segments and segment_ids:
        rows.append(b.gather(segments, segment_ids, 0))
    return _results(b, op, rows, scale, shift, mask)


@reads("com.microsoft.QEmbedLayerNormalization")
def read_quantized_embeddings(
    b: Importer, op: SourceNode, ids: Value, segment_ids: Value | None, *others: Value
) -> list[Value]:
    if len(others) != 16:
        raise Unsupported(f"mconv does not know it with {len(others) + 2} inputs")
    weights, mask, scales, zero_points = others[:5], others[5], others[6:11], others[11:]
    rows = [
        dequantized(b, b.gather(weights[at], indices, 0), scales[at], zero_points[at])
        for at, indices in enumerate([ids, b.iota(ids.shape[1], "int64"), segment_ids])
        if indices
    ]
    scale, shift = (dequantized(b, weights[at], scales[at], zero_points[at]) for at in (3, 4))
    return _results(b, op, rows, scale, shift, mask)
