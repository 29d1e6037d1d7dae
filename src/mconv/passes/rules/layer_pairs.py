"""Rules that make one convolution of two which have no activation between them."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.ops.windows import no_pads
from mconv.passes.op_patterns import Conv, ConvTranspose
from mconv.passes.patterns import ANY, CONSTANT, only_use, optional, rule
from mconv.passes.rewriter import Rewriter
from mconv.passes.rules.layer_inputs import is_moderate, may_read
from mconv.passes.rules.weights import may_scale

_MAX_WIDENED_WEIGHTS = 4096  # so few may become fp32, even if the source stores them in fewer bits

_FIRST = only_use(Conv(ANY, CONSTANT, optional(CONSTANT), group=1, int8=None)).as_node("first")


@rule(Conv(_FIRST, CONSTANT, optional(CONSTANT), group=1, int8=None))
def merge_pointwise(b: Rewriter, node: ops.Conv, first: ops.Conv) -> Value | None:
    is_pointwise = {*node.kernel_shape(), *node.strides} == {1} and node.pads == no_pads(len(node.pads))
    if not is_pointwise or not _is_worth_merging(b, first, node, node.weight.shape[0]):
        return None
    mixing = node.weight.array().reshape(node.weight.array().shape[:2])
    return _mixed(b, first, mixing, node.bias.array() if node.bias else None)


@rule(ConvTranspose(_FIRST, CONSTANT, optional(CONSTANT), group=1, int8=None))
def merge_upsampling(b: Rewriter, node: ops.ConvTranspose, first: ops.Conv) -> Value | None:
    """Where its windows tile the result, a transposed convolution is a pointwise one and a pixel shuffle."""
    block = node.strides[0]
    is_tiling = {*node.kernel_shape(), *node.spans(), *node.strides} == {block} and not any(node.output_padding)
    if not is_tiling or node.pads != no_pads(2):
        return None
    if not _is_worth_merging(b, first, node, dims.product(node.weight.shape[1:])):
        return None
    mixing = node.weight.array().reshape(len(node.weight.array()), -1).T
    blocks = _mixed(b, first, mixing, node.bias.array().repeat(block**2) if node.bias else None)
    return blocks and b.op(ops.DepthToSpace, blocks, blocksize=block, mode="CRD")


def _is_worth_merging(b: Rewriter, first: ops.Conv, second: ops.Convolution, outputs: dims.Dim) -> bool:
    """Whether one layer has clearly fewer weights, and so less to compute. A bottleneck has more."""
    sizes = [dims.product(layer.weight.shape) for layer in (first, second)]
    merged = outputs * dims.product(first.weight.shape[1:])
    if (
        first.y.dtype != "float32"
        or not dims.at_most(1, merged)
        or not dims.at_most(10 * merged, 9 * (sizes[0] + sizes[1]))
    ):
        return False
    are_plain = all(may_scale(b, layer.weight) and may_read(layer.weight) for layer in (first, second))
    return are_plain or dims.at_most(dims.maximum(*sizes), _MAX_WIDENED_WEIGHTS)


def _mixed(b: Rewriter, first: ops.Conv, mixing: Array, bias: Array | None) -> Value | None:
    """The convolution whose results are those of `first`, times a matrix of (outputs, inputs), plus a bias."""
    mixing = mixing.astype("float64")
    weights = np.tensordot(mixing, first.weight.array(), 1)
    peak = np.abs(first.weight.array()).max()
    if not 0 < peak < np.inf or not is_moderate(np.abs(weights).max() / peak):
        return None
    if first.bias:
        bias = mixing @ first.bias.array() + (0 if bias is None else bias)
    return b.rebuild(first, first.x, b.const(weights, "float32"), None if bias is None else b.const(bias, "float32"))
