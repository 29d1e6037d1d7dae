"""Rules that recognise normalisations, and fold their scale and bias into them."""

from __future__ import annotations

from mconv.ir import dims
from mconv.ir.graph import Node, Value
from mconv.passes.fuse_activations import shifted
from mconv.passes.fuse_weights import per_channel
from mconv.passes.rewrite import Rewriter, both_orders, rule


def _trailing_mean(value: Value) -> Node | None:
    mean = value.made_by("ReduceMean")
    return mean if mean and mean.keepdims and mean.axes == tuple(range(mean.axes[0], mean.x.rank)) else None


@rule("Div")
def recognize_rms_norm(b: Rewriter, node: Node) -> Value | None:
    x, divisor = node.inputs
    root = divisor.made_by("Sqrt")
    if not root or x.dtype != "float32":
        return None
    power, epsilon = shifted(root.x)
    mean = _trailing_mean(power)
    square = mean and mean.x.made_by("Mul")
    if not mean or not square or square.inputs != [x, x]:
        return None
    centring = x.made_by("Sub")
    centre = centring and _trailing_mean(centring.inputs[1])
    if centring and centre and centre.x is centring.x and centre.axes == mean.axes:
        return b.op("LayerNormalization", centring.x, None, None, axis=mean.axes[0], epsilon=epsilon)
    return b.op("RMSNormalization", x, None, axis=mean.axes[0], epsilon=epsilon)


@rule("Reshape")
def recognize_group_norm(b: Rewriter, node: Node) -> Value | None:
    """A normalisation of (batch, groups, rest) between two reshapes."""
    norm = b.single_use_producer(node.x, "LayerNormalization", "GroupNormalization")
    grouping = norm and norm.x.made_by("Reshape")
    if not norm or not grouping or norm.x.rank < 3 or node.y.rank < 3 or any(norm.inputs[1:]):
        return None
    batch, groups = norm.x.shape[:2]
    channels = node.shape[1]
    per_group = norm.axis == 2 if norm.op == "LayerNormalization" else norm.groups == groups
    if not per_group or batch != node.shape[0] or not dims.is_static([groups, channels]) or channels % groups:
        return None
    return b.op(
        "GroupNormalization", b.reshape(grouping.x, node.shape), None, None, groups=groups, epsilon=norm.epsilon
    )


@rule("Mul", "Add")
def fold_affine(b: Rewriter, node: Node) -> Value | None:
    for y, operand in both_orders(node):
        norm = (
            b.single_use_producer(y, "LayerNormalization", "RMSNormalization", "GroupNormalization")
            if operand.const
            else None
        )
        slot = 1 if node.op == "Mul" else 2
        if not norm or y.shape != node.y.shape or slot >= len(norm.inputs) or any(norm.inputs[slot:]):
            continue
        op, inputs, attrs = norm.op, list(norm.inputs), norm.attrs
        if op != "GroupNormalization" and (block := _over_block(b, operand, y, norm.axis)):
            inputs[slot] = block
        elif (op == "GroupNormalization" or _is_instance_norm(norm)) and (vector := per_channel(b, operand, y, 1)):
            inputs[slot] = vector
            op, attrs = "GroupNormalization", {"groups": attrs.get("groups", y.shape[1]), "epsilon": norm.epsilon}
        else:
            continue
        return b.op(op, *inputs, **attrs)
    return None


def _is_instance_norm(norm: Node) -> bool:
    return norm.op == "LayerNormalization" and norm.axis == 2 and not any(norm.inputs[1:])


def _over_block(b: Rewriter, operand: Value, y: Value, axis: int) -> Value | None:
    """A constant that has one entry for each element of the normalised block."""
    block = y.shape[axis:]
    fits = operand.shape[-len(block) :] == block and dims.product(operand.shape) == dims.product(block)
    return b.reshape(operand, block) if fits else None
