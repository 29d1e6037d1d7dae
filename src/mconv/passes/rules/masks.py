"""Rules that undo the index arithmetic with which the transformers library builds its masks."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.index_ranges import Ramp, ramp_of
from mconv.ir.tensors import CHUNK
from mconv.passes.op_patterns import And, Gather, Sizes, Slice
from mconv.passes.patterns import X, rule


@rule(And(X, 1))
def drop_true_operand(b: Builder, x: Value) -> Value:
    return x


@rule(Gather)
def drop_identity_gather(b: Builder, node: ops.Gather) -> Value | None:
    """The padding mask is flattened, and then picked element by element, in its own order."""
    shape = node.indices.shape
    if dims.product(shape) != node.x.shape[node.axis]:
        return None
    if (fixed := node.indices.const) is not None:
        is_in_order = fixed.size <= CHUNK and np.array_equal(fixed.array().ravel(), np.arange(fixed.size))
        return b.reshape(node.x, node.y.shape) if is_in_order else None
    in_order = Ramp(0, tuple(0 if size == 1 else dims.product(shape[at + 1 :]) for at, size in enumerate(shape)))
    return b.reshape(node.x, node.y.shape) if ramp_of(node.indices) == in_order else None


@rule(Slice(Sizes.as_node("shape"), step=1))
def pick_from_sizes(b: Builder, node: ops.Slice, shape: ops.Sizes) -> Value | None:
    """The length of a cache is read from its whole shape, whose other sizes a target would have to compute too."""
    if not isinstance(node.start, int) or not isinstance(node.stop, int):
        return None
    return b.sizes(shape.sizes[node.start : node.stop])


RULES = (drop_identity_gather, drop_true_operand, pick_from_sizes)
