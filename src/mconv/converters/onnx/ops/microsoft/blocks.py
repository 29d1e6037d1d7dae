"""Weights that are quantised block by block, and packed into bytes. They stay that small in the graph."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.quantization import read_dequantize
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.dims import Dim
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.tensors import FileTensor, Packed, Tensor
from mconv.support.notes import note_detail

_INT8_ACTIVATIONS = 4  # the accuracy level at which onnxruntime rounds the other factor too
# What the codes of bitsandbytes stand for: 4-bit floats, and the quantiles of a normal distribution.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
)  # fmt: skip
_CODE_VALUES = ((*_FP4, *(-number for number in _FP4)), _NF4)


class _Unpacked(Tensor):
    """The numbers in the bytes of another tensor. `shifts` has the position of each number of a byte."""

    def __init__(self, source: Tensor, shape: tuple[int, ...], shifts: range) -> None:
        super().__init__(shape, "uint4", source)
        self.source, self.shifts = source, np.array(shifts, "uint8")

    def run(self, start: int, stop: int) -> Array:
        count = len(self.shifts)
        numbers = self.source.run(start // count, -(-stop // count))[:, None] >> self.shifts
        return numbers.ravel()[start % count :][: stop - start] & (2 ** (8 // count) - 1)


def _bytes_of(packed: Value) -> Tensor:
    if packed.const is None or packed.dtype != "uint8":
        raise Unsupported("its packed weights must be a constant of uint8")
    return packed.const


def _unpacked(b: Importer, packed: Value, bits: int) -> Value:
    """The last axis of `packed`, with the numbers of each byte from the low bits up."""
    if bits == 8:
        return packed
    source = _bytes_of(packed)
    shape = (*source.shape[:-1], source.shape[-1] * 8 // bits)
    if bits == 4 and isinstance(source, FileTensor):
        return b.const(FileTensor(source.path, source.offset, shape, "uint4"))
    return b.const(_Unpacked(source, shape, range(0, 8, bits)))


def _dense(b: Importer, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if x.rank == 1:
        return b.squeeze(_dense(b, b.unsqueeze(x, 0), weights, bias), 0)
    return b.op(ops.Linear, x, weights, bias)


@reads("com.microsoft.MatMulNBits")
def read_block_matmul(
    b: Importer,
    op: SourceNode,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    op.choice("weight_prepacked", (0,), 0)
    outputs, inputs, size, bits = op.get("N"), op.get("K"), op.get("block_size"), op.choice("bits", (2, 4, 8), 4)
    if op.get("accuracy_level", 0) == _INT8_ACTIVATIONS:
        b.round_to("int8")
        note_detail("a MatMulNBits with accuracy_level=4 may round its activations to int8; the result is more exact")
    if 0 in packed.shape:  # a projection that is left out
        return b.expand(bias or b.const(0, "float32"), (*x.shape[:-1], outputs))
    blocks = -(-inputs // size)
    integers = b.cast(_unpacked(b, b.reshape(packed, (outputs, blocks, size * bits // 8)), bits), "float32")
    offsets = b.const(2 ** (bits - 1), "float32")
    if zero_points:
        rows = b.reshape(zero_points, (outputs, -1))
        rows = b.slice(_unpacked(b, rows, bits), 1, 0, blocks) if rows.dtype == "uint8" else rows
        offsets = b.cast(b.unsqueeze(rows, 2), "float32")
    scales = b.reshape(scales, (outputs, blocks, 1))
    if groups and not np.array_equal(groups.array("its g_idx"), np.arange(groups.array().size) // size):
        # Each input names its block.
        integers = b.slice(b.reshape(integers, (outputs, -1, 1)), 1, 0, inputs)
        chosen = b.slice(groups, 0, 0, inputs)
        offsets, scales = (b.gather(each, chosen, 1) if each.rank else each for each in (offsets, scales))
    weights = b.reshape(b.mul(b.sub(integers, offsets), scales), (outputs, -1))
    return _dense(b, x, b.slice(weights, 1, 0, inputs), bias)


@reads("com.microsoft.MatMulBnb4")
def read_coded_matmul(b: Importer, op: SourceNode, x: Value, packed: Value, peaks: Value) -> Value:
    op.ignore("training_mode")
    outputs, inputs, size, source = op.get("N"), op.get("K"), op.get("block_size"), _bytes_of(packed)
    codes = b.cast(b.const(_Unpacked(source, (2 * source.size,), range(4, -1, -4))), "int32")
    values = b.gather(b.const(_CODE_VALUES[op.choice("quant_type", (0, 1), None)], "float32"), codes, 0)
    blocks = b.reshape(b.pad(values, [(0, -2 * source.size % size)]), (-1, size))
    flat = b.reshape(b.mul(blocks, b.reshape(peaks, (-1, 1))), (-1,))
    weights = b.reshape(b.slice(flat, 0, 0, outputs * inputs), (outputs, inputs))
    return _dense(b, x, weights if op.get("transB", 1) else b.transpose(weights, (1, 0)))


@reads("com.microsoft.GatherBlockQuantized")
def read_block_gather(
    b: Importer, op: SourceNode, table: Value, indices: Value, scales: Value, zero_points: Value | None = None
) -> Value:
    axis, block_axis = b.axis(table, op.get("gather_axis", 0)), b.axis(table, op.get("quantize_axis", 1))
    size, bits = op.get("block_size", 128), op.choice("bits", (2, 4, 8), 4)
    if table.const is None:
        raise Unsupported("its table must be a constant")
    offsets = zero_points or b.const(0, "float32")
    if table.dtype == "uint8":
        offsets = b.const(2 ** (bits - 1), "float32")
        if zero_points:
            offsets = b.slice(_unpacked(b, zero_points, bits), -1, 0, scales.shape[-1])
    width = table.const.shape[-1] * (8 // bits if table.dtype == "uint8" else 1)
    if (table.rank, axis, block_axis) == (2, 0, 1) and width % size == 0:
        return _gather_rows(b, table, indices, scales, offsets, bits)
    integers = _unpacked(b, table, bits) if table.dtype == "uint8" else table
    blocked = SourceNode.of("DequantizeLinear", axis=block_axis, block_size=size)
    return b.op(
        ops.Gather, read_dequantize(b, blocked, integers, scales, offsets), indices, axis=axis, zero_outside=True
    )


def _gather_rows(b: Importer, table: Value, indices: Value, scales: Value, offsets: Value, bits: int) -> Value:
    """An embedding. Only the chosen rows are unpacked, as a runtime would otherwise unpack all on every call."""

    def rows(source: Value) -> Value:
        return b.cast(b.op(ops.Gather, source, indices, axis=0, zero_outside=True), "float32")

    assert table.const
    raised_by = 8 if table.dtype == "int4" else 0
    if table.dtype != "uint8":
        table, bits = b.const(Packed(table.const)), 4
    rest, numbers = rows(table), []
    for _ in range(8 // bits - 1):
        higher = b.op(ops.Floor, b.mul(rest, 2.0**-bits))
        numbers.append(b.sub(rest, b.mul(higher, 2**bits)))
        rest = higher
    blocks: tuple[Dim, ...] = (*indices.shape, scales.shape[1])
    size = table.shape[1] * (8 // bits) // scales.shape[1]
    integers = b.reshape(b.stack([*numbers, rest], -1), (*blocks, size))
    if offsets.const and offsets.rank:
        offsets = b.unsqueeze(rows(b.const(offsets.const.astype("int8" if raised_by else "uint8"))), -1)
    centred = b.sub(integers, b.add(offsets, raised_by))
    return b.reshape(b.mul(centred, b.unsqueeze(rows(scales), -1)), (*indices.shape, scales.shape[1] * size))
