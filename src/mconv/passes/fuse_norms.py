"""Rules that recognise normalisations, and fold their scale and bias into them."""

from __future__ import annotations

from mconv.ir import dims, ops
from mconv.ir.graph import Value, static
from mconv.ir.node import Node
from mconv.passes.fuse_activations import shifted
from mconv.passes.fuse_weights import per_channel
from mconv.passes.rewrite import Rewriter, both_orders, rule


def _trailing_mean(value: Value) -> ops.ReduceMean | None:
    mean = value.produced_by(ops.ReduceMean)
    return mean if mean and mean.keepdims and mean.axes == tuple(range(mean.axes[0], mean.x.rank)) else None


@rule(ops.Div)
def recognize_rms_norm(b: Rewriter, node: ops.Div) -> Value | None:
    x, divisor = node.inputs
    root = divisor.produced_by(ops.Sqrt)
    if not root or x.dtype != "float32":
        return None
    power, epsilon = shifted(root.x)
    mean = _trailing_mean(power)
    square = mean and mean.x.produced_by(ops.Mul)
    if not mean or not square or square.inputs != [x, x]:
        return None
    centring = x.produced_by(ops.Sub)
    centre = centring and _trailing_mean(centring.inputs[1])
    if centring and centre and centre.x is centring.x and centre.axes == mean.axes:
        return b.op(ops.LayerNormalization, centring.x, None, None, axis=mean.axes[0], epsilon=epsilon)
    return b.op(ops.RMSNormalization, x, None, axis=mean.axes[0], epsilon=epsilon)


@rule(ops.Reshape)
def recognize_group_norm(b: Rewriter, node: ops.Reshape) -> Value | None:
    """A normalisation of (batch, groups, rest) between two reshapes."""
    norm = b.single_use_producer(node.x, ops.LayerNormalization, ops.GroupNormalization)
    grouping = norm and norm.x.produced_by(ops.Reshape)
    if not norm or not grouping or norm.x.rank < 3 or node.y.rank < 3 or any(norm.inputs[1:]):
        return None
    batch, groups = norm.x.shape[:2]
    channels = node.shape[1]
    per_group = norm.groups == groups if isinstance(norm, ops.GroupNormalization) else _is_instance_norm(norm)
    if not per_group or batch != node.shape[0] or not isinstance(groups, int):
        return None
    if not isinstance(channels, int) or channels % groups:
        return None
    return b.op(
        ops.GroupNormalization, b.reshape(grouping.x, node.shape), None, None, groups=groups, epsilon=norm.epsilon
    )


@rule(ops.Mul, ops.Add)
def fold_affine(b: Rewriter, node: ops.Mul | ops.Add) -> Value | None:
    for y, operand in both_orders(node):
        norm = (
            b.single_use_producer(y, ops.LayerNormalization, ops.RMSNormalization, ops.GroupNormalization)
            if operand.const
            else None
        )
        slot = 1 if isinstance(node, ops.Mul) else 2
        if not norm or y.shape != node.y.shape or slot >= len(norm.inputs) or any(norm.inputs[slot:]):
            continue
        inputs = list(norm.inputs)
        if isinstance(norm, ops.TrailingNormalization) and (block := _over_block(b, operand, y, norm.axis)):
            inputs[slot] = block
            return b.rebuild(norm, *inputs)
        if (isinstance(norm, ops.GroupNormalization) or _is_instance_norm(norm)) and (
            vector := per_channel(b, operand, y, 1)
        ):
            inputs[slot] = vector
            groups = (
                norm.groups
                if isinstance(norm, ops.GroupNormalization)
                else static(y.shape[1], "the number of channels")
            )
            return b.op(ops.GroupNormalization, *inputs, groups=groups, epsilon=norm.epsilon)
    return None


def _is_instance_norm(norm: Node) -> bool:
    return isinstance(norm, ops.LayerNormalization) and norm.axis == 2 and not any(norm.inputs[1:])


def _over_block(b: Rewriter, operand: Value, y: Value, axis: int) -> Value | None:
    """A constant that has one entry for each element of the normalised block."""
    block = y.shape[axis:]
    fits = operand.shape[-len(block) :] == block and dims.product(operand.shape) == dims.product(block)
    return b.reshape(operand, block) if fits else None
