"""Matrix products."""

from __future__ import annotations

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.ir import idioms, matrices, ops
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul
from mconv.ir.tensors import Tensor, transposed


@writes(ops.MatMul)
def write_matmul(w: OnnxWriter, node: ops.MatMul) -> None:
    w.finish(node, "MatMul", node.left, node.right)


@writes(ops.Linear)
def write_linear(w: OnnxWriter, node: ops.Linear) -> Rewritten:
    if node.x.rank > 2 and node.weight.const is not None and w.is_stored(node.weight.const):
        return finish_dense(w, node, turned(w, node.weight.const), node.bias)
    if node.x.rank != 2 or (node.x.dtype != "float32" and w.profile.has(quirks.GEMM_LACKS_INTEGERS)):
        return w.expand(node)
    return w.finish(node, "Gemm", *node.inputs, transB=1)


def turned(w: OnnxWriter, matrix: Tensor) -> str:
    """A constant, transposed. One that is in the file already, as a tied embedding is, is turned when it is loaded."""
    if w.is_stored(matrix):
        return w.emit("Transpose", w.b.const(matrix))
    return w.get(w.b.const(transposed(matrix, (1, 0))))


def finish_dense(w: OnnxWriter, node: ops.Node, matrix: str, bias: Value | None) -> Rewritten:
    if bias:
        return w.finish(node, "Add", w.emit("MatMul", node.x, matrix), bias)
    return w.finish(node, "MatMul", node.x, matrix)


# Reading


@reads("MatMul")
def read_matmul(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    return matmul(b, left, right)


@reads("Gemm")
def read_gemm(b: Importer, op: SourceNode, left: Value, right: Value, addend: Value | None = None) -> Value:
    if op.get("transA", 0) and left.rank > 1:
        left = b.move_axis(left, -1, -2)
    alpha, beta = op.get("alpha", 1), op.get("beta", 1)
    if addend and beta != 1 and (step := left.produced_by(ops.DequantizeLinear)):
        left = step.expand(b)  # onnxruntime has no integer kernel for it, and must not find one once beta is folded
    product = b.op(ops.Linear, left, right) if op.get("transB", 0) else matmul(b, left, right)
    y = b.mul(product, alpha)
    return b.add(y, b.mul(addend, beta)) if addend else y


@reads("Det")
def read_determinant(b: Importer, op: SourceNode, x: Value) -> Value:
    return matrices.determinant(b, x)


@reads("Einsum")
def read_einsum(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    return idioms.einsum(b, op.get("equation"), [x, *others])
