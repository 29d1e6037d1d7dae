"""Which axes an op passes on: those whose entries it treats one by one, and all alike."""

from __future__ import annotations

from mconv.ir.graph import Node
from mconv.ir.ops.elementwise import BINARY, COMPARISONS, UNARY
from mconv.ir.ops.sampling import resized_axes

_POINTWISE = frozenset([
    *UNARY, *BINARY, *COMPARISONS, "PRelu", "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Gelu",
    "Mish", "Swish", "Softplus", "Clip", "IsNaN", "IsInf", "Cast", "Where", "FakeQuantize", "Expand",
])  # fmt: skip
_ALONG_ONE_AXIS = ("Softmax", "LogSoftmax", "CumSum", "ArgMax", "TopK", "Concat", "Split", "Slice", "ScatterElements")
# The inputs whose first axis is that of the result.
_BY_FIRST_AXIS = {
    "Conv": (0,), "ConvTranspose": (0,), "GroupNormalization": (0,), "DepthToSpace": (0,), "SpaceToDepth": (0,),
    "GridSample": (0, 1), "DeformConv": (0, 2, 4), "RoiAlign": (1, 2), "MaxRoiPool": (1,),
}  # fmt: skip


def result_axis(node: Node, slot: int, axis: int, index: int = 0) -> int | None:
    """The axis of result number `index` that an axis of input number `slot` becomes.

    None if the op combines or moves entries along it, and for every op that is not known here.
    """
    op, rank = node.op, node.inputs[slot].rank
    aligned = axis + node.outputs[index].rank - rank
    if op in _POINTWISE:
        return aligned
    if op in _ALONG_ONE_AXIS:
        return axis if axis != node.axis else None
    if op in _BY_FIRST_AXIS:
        return 0 if axis == 0 and slot in _BY_FIRST_AXIS[op] else None
    if op == "MatMul":
        return aligned if axis != rank - 1 - slot else None
    if op == "Attention":
        return aligned if axis < rank - 2 or (axis == rank - 2 and slot in (0, 3)) else None
    if op == "Einsum":
        letter = node.terms[slot][axis]
        return node.result.index(letter) if letter in node.result else None
    if op in ("LSTM", "GRU", "RNN"):
        is_batch = (slot, axis) in ((0, 1), (4, 0), (5, 1), (6, 1))
        return (2 if index == 0 else 1) if is_batch else None
    if op.startswith("Gather"):
        return _gathered_axis(node, slot, axis)
    if op == "ScatterND":
        depth = node.inputs[1].shape[-1]
        return aligned if slot != 1 and isinstance(depth, int) and aligned >= depth else None
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return axis if slot == 0 else node.axis
    return _data_axis(node, axis) if slot == 0 else None


def _data_axis(node: Node, axis: int) -> int | None:
    """For ops whose other inputs are weights."""
    op = node.op
    if op == "Transpose":
        return node.perm.index(axis)
    if op.startswith("Reduce"):
        if axis in node.axes:
            return None
        return axis if node.keepdims else axis - sum(other < axis for other in node.axes)
    if op == "Linear":
        is_kept = axis != node.x.rank - 1
    elif op in ("LayerNormalization", "RMSNormalization"):
        is_kept = axis < node.axis
    elif op in ("BatchNormalization", "LRN"):
        is_kept = axis != 1
    elif op in ("MaxPool", "AveragePool"):
        is_kept = axis < 2
    elif op == "Pad":
        is_kept = tuple(node.pads[axis]) == (0, 0)
    else:
        is_kept = op == "Resize" and axis not in resized_axes(node)
    return axis if is_kept else None


def _gathered_axis(node: Node, slot: int, axis: int) -> int | None:
    indices = node.inputs[1]
    if node.op == "GatherElements":
        return axis if slot == 1 or axis != node.axis else None
    if node.op == "Gather":
        if slot == 1:
            return node.axis + axis
        if axis == node.axis:
            return None
        return axis if axis < node.axis else axis + indices.rank - 1
    if slot == 1:
        return axis if axis < indices.rank - 1 else None
    if axis < node.batch_dims:
        return axis
    return axis + node.y.rank - node.x.rank if axis >= node.batch_dims + indices.shape[-1] else None
