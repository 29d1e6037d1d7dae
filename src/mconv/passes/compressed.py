"""Hands compressed weights to a writer as they are stored, for a target that has kernels for them."""

from __future__ import annotations

from collections.abc import Callable, Container

from mconv.analysis.compressed_weights import CompressedMatrix, compressed_matrix
from mconv.ir import ops
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.passes.rewriter import Rewriter, sweep


def keep_weights_compressed(
    graph: Graph, float_layers: Container[str], has_kernel: Callable[[ops.Linear, CompressedMatrix], bool]
) -> dict[Value, CompressedMatrix]:
    """Makes a CompressedLinear of each dense layer whose weight has a kernel. Returns those weights."""
    taken: dict[Value, CompressedMatrix] = {}

    def replacement(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node, ops.Linear) or node.int8 or node.comes_from(float_layers):
            return None
        matrix = taken.get(node.weight) or compressed_matrix(node.weight)
        if matrix is None or not has_kernel(node, matrix) or (node.bias and node.bias.const is None):
            return None
        taken[node.weight] = matrix
        values, scales, zero_points = map(b.const, (matrix.values, matrix.scales, matrix.zero_points))
        return b.op(ops.CompressedLinear, node.x, values, scales, zero_points, node.bias)

    sweep(graph, replacement)
    return taken


def unpack_only_picked_rows(
    graph: Graph, pick: Callable[[Rewriter, ops.Gather, CompressedMatrix], Value | None]
) -> None:
    """Lets `pick` replace each lookup in a compressed table."""

    def replacement(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node, ops.Gather) and node.axis == 0 and (matrix := compressed_matrix(node.x)):
            return pick(b, node, matrix)
        return None

    sweep(graph, replacement)
