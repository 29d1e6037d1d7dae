"""The ops on images whose channels lie in blocks, which onnxruntime's highest level of optimisation writes.

Such a tensor keeps the shape (N, C, H, W), but its elements lie in the order (N, C / block, H, W, block). It has that
order in the graph too, since standard ops may work on it. The moves of an op that feeds another are never written.
"""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.loading import tensor_of
from mconv.converters.onnx.ops import READERS, reads
from mconv.converters.onnx.ops.microsoft.fused import read_fused_conv
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.graph import Value, static, static_shape
from mconv.ir.ops.sampling import resize

_DOMAIN = "com.microsoft.nchwc"
_NARROW, _WIDE = 8, 16  # channels in a block with AVX2, and with AVX-512 or on ARM


def _block_size(b: Importer) -> int:
    """The file does not state it, but counts of channels are rounded up to it with filters of zeros."""
    weights = {proto.name: proto for proto in b.model.graph.initializer}
    convolutions = [node for node in b.model.graph.node if (node.domain, node.op_type) == (_DOMAIN, "Conv")]
    filters = [tensor_of(weights[node.input[1]], b.path) for node in convolutions if node.input[1] in weights]
    if any(tensor.shape[0] % _WIDE for tensor in filters):
        return _NARROW
    for tensor in filters:
        # The filters of a block alternate, so only wide blocks can end in 8 filters of zeros beside others.
        last_block = tensor.run(tensor.size - tensor.size // tensor.shape[0] * _WIDE, tensor.size).reshape(-1, _WIDE)
        if len(last_block) > 1 and last_block[:, :_NARROW].any() and not last_block[:, _NARROW:].any():
            return _WIDE
    raise Unsupported(
        "its weights are ordered for the processor that optimised the model, and the file does not show for which; "
        "convert the original, or optimise that with ORT_ENABLE_EXTENDED"
    )


def _blocked(b: Importer, x: Value) -> Value:
    batch, channels, *sizes = x.shape
    block = b.once(_block_size)
    # Not the builder's methods, which skip a move that changes nothing. `_planar` must recognise the result.
    blocks = b.op(ops.Reshape, x, shape=(batch, channels // block, block, *sizes))
    return b.op(ops.Reshape, b.op(ops.Transpose, blocks, perm=(0, 1, 3, 4, 2)), shape=x.shape)


def _planar(b: Importer, x: Value) -> Value:
    """The inverse of `_blocked`. It looks through the ops for which the order of the elements does not matter."""
    batch, channels, *sizes = x.shape
    block, node = b.once(_block_size), x.producer
    in_blocks = (batch, channels // block, *sizes, block)
    if isinstance(node, ops.Reshape) and (move := node.x.produced_by(ops.Transpose)):
        split = move.x.produced_by(ops.Reshape)
        if split and (move.perm, move.y.shape, split.x.shape) == ((0, 1, 3, 4, 2), in_blocks, x.shape):
            return split.x
    is_aligned = isinstance(node, ops.Elementwise) and all(
        value.shape == x.shape or dims.product(value.shape) == 1 for value in node.operands()
    )
    is_joined = (
        isinstance(node, ops.Concat) and node.axis == 1 and all(part.shape[1] % block == 0 for part in node.parts)
    )
    if node and (is_aligned or is_joined):
        return b.rebuild(
            node, *(value if dims.product(value.shape) == 1 else b.once(_planar, value) for value in node.operands())
        )
    return b.reshape(b.transpose(b.reshape(x, in_blocks), (0, 1, 4, 2, 3)), x.shape)


@reads(f"{_DOMAIN}.ReorderInput")
def read_reorder_input(b: Importer, op: SourceNode, x: Value) -> Value:
    if op.get("channels_last", 0):
        x = b.move_axis(x, -1, 1)
    missing = -static(x.shape[1], "the number of channels") % b.once(_block_size)
    return _blocked(b, b.pad(x, [(0, missing), (0, 0), (0, 0)]))


@reads(f"{_DOMAIN}.ReorderOutput")
def read_reorder_output(b: Importer, op: SourceNode, x: Value) -> Value:
    y = b.slice(b.once(_planar, x), 1, 0, op.get("channels"))
    return b.move_axis(y, 1, -1) if op.get("channels_last", 0) else y


@reads(f"{_DOMAIN}.Conv")
def read_blocked_conv(
    b: Importer, op: SourceNode, x: Value, filters: Value, bias: Value | None = None, addend: Value | None = None
) -> Value:
    block, (outputs, inputs, *kernel) = b.once(_block_size), static_shape(filters.shape, "the shape of its weights")
    inner = block if inputs >= block else 1
    blocks = b.reshape(filters, (outputs // block, inputs // inner, dims.product(kernel), inner, block))
    filters = b.reshape(b.transpose(blocks, (0, 4, 1, 3, 2)), filters.shape)
    if inputs >= block or op.get("group", 1) > 1:  # an image of a few channels comes as it is
        x = b.once(_planar, x)
    return _blocked(b, read_fused_conv(b, op, x, filters, bias, addend and b.once(_planar, addend)))


@reads(*(f"{_DOMAIN}.{name}" for name in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")))
def read_blocked_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    op.type = op.proto.op_type
    y = READERS[op.type](b, op, b.once(_planar, x))
    return _blocked(b, y if isinstance(y, Value) else y[0])


@reads(f"{_DOMAIN}.Upsample")
def read_blocked_upsample(b: Importer, op: SourceNode, x: Value) -> Value:
    sizes = [size * factor for size, factor in zip(x.shape, op.get("scales"), strict=True)]
    mode = op.choice("mode", ("nearest", "linear"), "nearest")
    coordinates = op.choice(
        "coordinate_transformation_mode", ("asymmetric", "half_pixel", "align_corners"), "asymmetric"
    )
    return _blocked(b, resize(b, b.once(_planar, x), sizes, mode, coordinates))
