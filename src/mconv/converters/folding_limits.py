"""Refuses a small file that would make mconv compute gigabytes of constants."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mconv.ir.graph import Graph
from mconv.support import limits


def require_foldable(graph: Graph, files: Sequence[Path]) -> None:
    """For a graph as it is read. Its constants are not computed until something needs them."""
    folded = [node for node in graph.walk() if node.outputs and node.y.const]
    count = sum(value.const.size for node in folded for value in node.outputs if value.const)
    operations = sum(cost for node in folded if isinstance(cost := node.multiplications(), int))
    stored = sum(path.stat().st_size for path in files if path.is_file())
    subject = f"to fold its constants, {files[0].name} needs"
    limits.require(count, limits.max_elements(0, stored), subject, "elements")
    limits.require(operations, limits.max_operations(0, stored), subject, "multiplications")
