"""Random numbers."""

from __future__ import annotations

from typing import Any

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value


@writes(ops.RandomNormal, ops.RandomUniform)
def write_random(w: OnnxWriter, node: ops.Random) -> None:
    numbers = {name: attr for name, attr in node.attributes().items() if name not in ("shape", "draw")}
    attrs = {name: float(number) for name, number in numbers.items() if number is not None}
    if node.shape and dims.is_static(node.shape):
        w.finish(node, node.op_type, shape=node.shape, **attrs)
    else:
        w.finish(node, f"{node.op_type}Like", w.b.full(node.shape, 0), **attrs)


def _identity(op: SourceNode) -> dict[str, Any]:
    return {"draw": op.proto.output[0], "seed": op.get("seed", None)}


@reads("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def read_random(b: Importer, op: SourceNode, like: Value | None = None) -> Value:
    shape = like.shape if like else op.get("shape")
    if op.type.startswith("RandomNormal"):
        noise = b.op(ops.RandomNormal, shape=shape, mean=op.get("mean", 0), scale=op.get("scale", 1), **_identity(op))
    else:
        noise = b.op(ops.RandomUniform, shape=shape, low=op.get("low", 0), high=op.get("high", 1), **_identity(op))
    if "dtype" in op.attrs:
        return b.cast(noise, computed_as(dtype_of(op.get("dtype"))))
    return b.cast(noise, like.dtype) if like else noise


@reads("Multinomial")
def read_multinomial(b: Importer, op: SourceNode, logits: Value) -> Value:
    """Each sample is the first class at which the summed probabilities pass a uniform number."""
    if logits.rank != 2:
        raise Unsupported(f"its input must be a matrix, but has the shape {list(logits.shape)}")
    batch, classes = logits.shape
    noise = b.op(ops.RandomUniform, shape=(batch, op.get("sample_size", 1)), **_identity(op))
    sums = b.op(ops.CumSum, b.op(ops.Softmax, b.cast(logits, "float32"), axis=1), axis=1)
    # Rounding may leave the last sum below 1.
    targets = b.mul(noise, b.slice(sums, 1, classes - 1, classes))
    is_passed = b.op(ops.LessOrEqual, b.unsqueeze(sums, 1), b.unsqueeze(targets, 2))
    picked = b.reduce(ops.ReduceSum, b.cast(is_passed, "int64"), [2], keepdims=False)
    return b.cast(b.apply(ops.Min, picked, classes - 1), dtype_of(op.get("dtype")) if "dtype" in op.attrs else "int32")
