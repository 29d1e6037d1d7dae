"""Dense layers on compressed weights, in the forms that onnxruntime computes without unpacking them."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx.ops import writes
from mconv.converters.onnx.ops.linear import finish_dense, turned
from mconv.converters.onnx.passes.compressed import BLOCKS_OPSET
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.tensors import Computed, Mapped, Packed, Tensor, transposed
from mconv.support.notes import note

_FLOAT32_ACTIVATIONS = 1  # as an accuracy level


@writes(ops.CompressedLinear)
def write_compressed_linear(w: OnnxWriter, node: ops.CompressedLinear) -> Rewritten:
    values, scales, zero_points = (value.const for value in node.inputs[1:4])
    if not w.profile.has_fast_weights(w.graph):
        return _write_vendor_op(w, node, values, scales, zero_points)
    groups = scales.shape[1]
    if groups == 1:
        parameters, attrs = [part.reshaped(part.shape[:1]) for part in (scales, zero_points)], {"axis": 1}
    else:
        w.require_opset(BLOCKS_OPSET)
        parameters = [transposed(part, (1, 0)) for part in (scales, zero_points)]
        attrs = {"axis": 0, "block_size": values.shape[1] // groups}
    weight = w.emit("DequantizeLinear", turned(w, values), *map(w.b.const, parameters), **attrs)
    w.rounds_activations = True
    note(
        "onnxruntime multiplies by the compressed weights on its integer kernels, which round activations to 8 bits; "
        "--compressed-weights exact keeps float arithmetic"
    )
    return finish_dense(w, node, weight, node.bias)


def _write_vendor_op(
    w: OnnxWriter, node: ops.CompressedLinear, values: Tensor, scales: Tensor, zero_points: Tensor
) -> Rewritten:
    (outputs, inputs), groups = values.shape, scales.shape[1]
    size = inputs // groups

    def whole_bytes() -> np.ndarray:
        return np.pad(zero_points.array(), [(0, 0), (0, groups % 2)])

    padded = Computed((outputs, groups + groups % 2), zero_points.dtype, whole_bytes, zero_points)
    parts: list[Value | None] = [
        w.b.const(Packed(_unsigned(values).reshaped((outputs, groups, size)))),
        w.b.const(scales),
        w.b.const(Packed(_unsigned(padded))),
        None,
        node.bias,
    ]
    note(
        "4-bit weights go into onnxruntime's own op MatMulNBits, which other runtimes may lack; "
        f"--opset {BLOCKS_OPSET} writes standard ops, which are slower"
    )
    attrs = {"K": inputs, "N": outputs, "bits": 4, "block_size": size, "accuracy_level": _FLOAT32_ACTIVATIONS}
    return w.finish(node, "MatMulNBits", node.x, *parts, domain="com.microsoft", **attrs)


def _unsigned(tensor: Tensor) -> Tensor:
    return Mapped(tensor.shape, "uint4", [tensor], lambda part: part + 8) if tensor.dtype == "int4" else tensor
