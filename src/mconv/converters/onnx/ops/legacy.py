"""The forms that ops had before opset 7, and the experimental ops of early exporters."""

from __future__ import annotations

from onnx import TensorProto

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.ops import reads, upgrades
from mconv.converters.onnx.ops.movement import read_slice
from mconv.ir import ops
from mconv.ir.dims import Dim
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value


@upgrades("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
def upgrade_broadcast(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    """The axes of the second input line up with those of the first from `axis` on."""
    (left, right), axis = inputs, op.get("axis", None)
    if op.get("broadcast", 0) and axis is not None:
        inputs[1] = b.reshape(right, right.shape + (1,) * (left.rank - b.axis(left, axis) - right.rank))


@upgrades("BatchNormalization", "Dropout", "Gemm", "LSTM", "GRU", "RNN")
def upgrade_switches(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    """Shapes and outputs tell the same. Exporters often left `is_test` out of models for inference."""
    op.ignore("is_test", "broadcast", "output_sequence")


@upgrades("PRelu")
def upgrade_prelu(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    x, slope = inputs
    if slope.rank == 1 and x.rank > 2:  # one for each channel
        inputs[1] = b.along(slope, 1, x.rank)


@upgrades("Cast")
def upgrade_cast(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    if isinstance(name := op.get("to"), str):
        op.set("to", TensorProto.DataType.Value(name.upper()))


@upgrades("Concat")
def upgrade_concat(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    op.set("axis", op.get("axis", 1))


@upgrades("Pad")
def upgrade_pad(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    if "paddings" in op.attrs:
        op.set("pads", op.get("paddings"))


@upgrades("Reshape")
def upgrade_reshape(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    if len(inputs) == 1:
        inputs.append(b.const(op.get("shape"), "int64"))


@upgrades("Tile")
def upgrade_tile(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    if len(inputs) == 3:
        x, count, axis = inputs
        repeats: list[Dim] = [1] * x.rank
        repeats[b.axis(x, axis.integers("its axis")[0])] = b.as_sizes(count, low=0)[0]
        inputs[1:] = [b.sizes(repeats)]


@upgrades("Upsample")
def upgrade_upsample(b: Importer, op: SourceNode, inputs: list[Value]) -> None:
    if "scales" not in op.attrs:
        op.set("scales", [1.0, 1.0, op.get("height_scale"), op.get("width_scale")])


# The experimental ops


@reads("Affine")
def read_affine(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.add(b.mul(x, op.get("alpha", 1.0)), op.get("beta", 0.0))


@reads("Scale", "ImageScaler")
def read_scale(b: Importer, op: SourceNode, x: Value) -> Value:
    y, bias = b.mul(x, op.get("scale", 1.0)), op.get("bias", ())
    return b.add(y, b.along(b.const(bias, x.dtype), 1, x.rank)) if any(bias) else y


@reads("ScaledTanh", "ParametricSoftplus")
def read_scaled_activation(b: Importer, op: SourceNode, x: Value) -> Value:
    kind = ops.Tanh if op.type == "ScaledTanh" else ops.Softplus
    return b.mul(b.op(kind, b.mul(x, op.get("beta"))), op.get("alpha"))


@reads("Crop")
def read_crop(b: Importer, op: SourceNode, x: Value) -> Value:
    left, top, right, bottom = op.get("border", (0, 0, 0, 0))
    height, width = op.get("scale", ()) or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return b.slice(b.slice(x, 2, top, top + height), 3, left, left + width)


@reads("DynamicSlice")
def read_dynamic_slice(
    b: Importer, op: SourceNode, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return read_slice(b, op, x, starts, ends, axes)


def _filled_shape(b: Importer, op: SourceNode, like: Value | None) -> list[Dim]:
    is_shape, stated = op.get("input_as_shape", 0), op.get("shape", ())
    if like:
        stated = b.as_sizes(like, low=0) if is_shape else like.shape
    return [*stated, *op.get("extra_shape", ())]


@reads("ConstantFill")
def read_constant_fill(b: Importer, op: SourceNode, like: Value | None = None) -> Value:
    dtype = computed_as(dtype_of(op.get("dtype", TensorProto.FLOAT)))
    return b.full(_filled_shape(b, op, like), op.get("value", 0.0), dtype)


@reads("GivenTensorFill")
def read_given_tensor_fill(b: Importer, op: SourceNode, like: Value | None = None) -> Value:
    return b.reshape(b.const(op.get("values"), "float32"), _filled_shape(b, op, like))
