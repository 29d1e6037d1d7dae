"""Rewrites of the shared IR that serve every target."""

from mconv.ir.graph import Graph
from mconv.passes import fuse_activations, fuse_attention, fuse_norms, fuse_weights, simplify
from mconv.passes.rewrite import rewrite

__all__ = ["fuse_activations", "fuse_attention", "fuse_norms", "fuse_weights", "optimize", "simplify"]


def optimize(graph: Graph) -> None:
    """Applies the rules of all the modules above until none fits."""
    for node in graph.nodes:
        for body in node.bodies():
            optimize(body)
    rewrite(graph)
