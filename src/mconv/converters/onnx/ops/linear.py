"""Matrix products."""

from __future__ import annotations

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode, reads
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import idioms, ops
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul


@writes(ops.MatMul)
def write_matmul(w: OnnxWriter, node: ops.MatMul) -> None:
    w.finish(node, "MatMul", node.left, node.right)


@writes(ops.Linear)
def write_linear(w: OnnxWriter, node: ops.Linear) -> Rewritten:
    if node.x.rank != 2 or (node.x.dtype != "float32" and w.profile.has(quirks.GEMM_LACKS_INTEGERS)):
        return w.expand(node)
    return w.finish(node, "Gemm", *node.inputs, transB=1)


# Reading


@reads("MatMul")
def read_matmul(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    return matmul(b, left, right)


@reads("Gemm")
def read_gemm(b: Importer, op: SourceNode, left: Value, right: Value, addend: Value | None = None) -> Value:
    if op.get("transA", 0):
        if left.rank != 2:
            raise Unsupported(f"it transposes an input of rank {left.rank}")
        left = b.transpose(left, (1, 0))
    alpha, beta = op.get("alpha", 1), op.get("beta", 1)
    product = b.op(ops.Linear, left, right) if op.get("transB", 0) else matmul(b, left, right)
    y = b.mul(product, alpha)
    return b.add(y, b.mul(addend, beta)) if addend else y


@reads("Einsum")
def read_einsum(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    return idioms.einsum(b, op.get("equation"), [x, *others])
