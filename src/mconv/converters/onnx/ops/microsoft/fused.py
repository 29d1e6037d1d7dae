"""Convolutions, matrix products, norms and activations with their neighbours, and forerunners of standard ops."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import READERS, reads
from mconv.converters.onnx.ops.linear import read_gemm
from mconv.converters.onnx.ops.normalization import inverse_root_mean_square
from mconv.converters.onnx.ops.windows import read_conv, read_conv_transpose
from mconv.ir import idioms, ops
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.normalization import affine

# The attributes of each activation, in the order in which a fused op lists their values.
_ACTIVATIONS = {
    "Relu": (), "Sigmoid": (), "Tanh": (), "HardSwish": (), "Softplus": (), "Softsign": (), "Clip": ("min", "max"),
    "LeakyRelu": ("alpha",), "Elu": ("alpha",), "Celu": ("alpha",), "ThresholdedRelu": ("alpha",),
    "Selu": ("alpha", "gamma"), "HardSigmoid": ("alpha", "beta"), "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
}  # fmt: skip


def _activated(b: Importer, op: SourceNode, x: Value) -> Value:
    listed: Sequence[float] = op.get("activation_params", ())
    if not (name := op.choice("activation", ("", *_ACTIVATIONS), "")):
        return x
    settings = dict(zip(_ACTIVATIONS[name], listed))
    settings |= {key: op.get(f"activation_{key}") for key in _ACTIVATIONS[name] if f"activation_{key}" in op.attrs}
    return READERS[name](b, SourceNode.of(name, **settings), x)


@reads("com.microsoft.FusedConv")
def read_fused_conv(
    b: Importer, op: SourceNode, x: Value, filters: Value, bias: Value | None = None, addend: Value | None = None
) -> Value:
    y = read_conv(b, op, x, filters, bias)
    return _activated(b, op, b.add(y, addend) if addend else y)


@reads("com.microsoft.FusedGemm")
def read_fused_gemm(b: Importer, op: SourceNode, left: Value, right: Value, addend: Value | None = None) -> Value:
    return _activated(b, op, read_gemm(b, op, left, right, addend))


@reads("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def read_fused_matmul(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        if op.get(f"transBatch{side}", 0):
            x = b.move_axis(x, 0, -2)
        return b.move_axis(x, -1, -2) if op.get(f"trans{side}", 0) and x.rank > 1 else x

    return b.mul(matmul(b, arranged(left, "A"), arranged(right, "B")), op.get("alpha", 1.0))


@reads("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def read_gelu(b: Importer, op: SourceNode, x: Value, bias: Value | None = None) -> Value:
    return b.op(ops.Gelu, b.add(x, bias) if bias else x, approximate="tanh" if "Fast" in op.type else "none")


@reads("com.microsoft.QuickGelu")
def read_quick_gelu(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.mul(x, b.op(ops.Sigmoid, b.mul(x, op.get("alpha", 1.702))))


def _with_skip(b: Importer, x: Value, skip: Value, bias: Value | None) -> Value:
    # The bias comes first, so that it can join the dense layer that it was taken from.
    return b.add(b.add(x, bias) if bias else x, skip)


@reads("com.microsoft.SkipLayerNormalization")
def read_skip_layer_norm(
    b: Importer,
    op: SourceNode,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> list[Value | None]:
    total = _with_skip(b, x, skip, bias)
    normal = b.op(ops.LayerNormalization, total, axis=total.rank - 1, epsilon=op.get("epsilon", 1e-12))
    return [affine(b, normal, scale, shift), *_statistics(b, op, total, is_centred=True), total]


@reads("com.microsoft.SkipSimplifiedLayerNormalization")
def read_skip_rms_norm(
    b: Importer, op: SourceNode, x: Value, skip: Value, scale: Value, bias: Value | None = None
) -> list[Value | None]:
    total = _with_skip(b, x, skip, bias)
    normal = b.op(ops.RMSNormalization, total, axis=total.rank - 1, epsilon=op.get("epsilon", 1e-12))
    return [affine(b, normal, scale, None), *_statistics(b, op, total, is_centred=False), total]


def _statistics(b: Importer, op: SourceNode, x: Value, is_centred: bool) -> list[Value | None]:
    """The mean and the inverse deviation, which some files name although only training uses them."""
    if not op.has_output(1) and not op.has_output(2):
        return [None, None]
    mean = b.reduce(ops.ReduceMean, x, [-1]) if is_centred else b.full((*x.shape[:-1], 1), 0)
    return [mean, inverse_root_mean_square(b, b.sub(x, mean), x.rank - 1, op.get("epsilon", 1e-12))]


@reads("com.microsoft.CDist")
def read_distances(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    squares = b.reduce(ops.ReduceSumSquare, b.sub(b.unsqueeze(left, 1), right), [2], keepdims=False)
    is_squared = op.choice("metric", ("sqeuclidean", "euclidean"), "sqeuclidean") == "sqeuclidean"
    return squares if is_squared else b.op(ops.Sqrt, squares)


@reads(*(f"com.microsoft.{name}" for name in ("GatherND", "GridSample", "Trilu", "QuantizeLinear", "DequantizeLinear")))
def read_as_standard(b: Importer, op: SourceNode, x: Value, *others: Value | None) -> Value:
    return READERS[op.proto.op_type](b, op, x, *others)


@reads("com.microsoft.Pad")
def read_pad(b: Importer, op: SourceNode, x: Value, pads: Value, value: Value | None = None) -> Value:
    return READERS["Pad"](b, op, x, b.reshape(pads, (-1,)), value)


@reads("com.microsoft.Range")
def read_range(b: Importer, op: SourceNode, start: Value, stop: Value, step: Value | None = None) -> Value:
    return idioms.arange(b, start, stop, step or b.const(1, start.dtype), start.dtype)


@reads("com.microsoft.ExpandDims")
def read_expand_dims(b: Importer, op: SourceNode, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, *axis.integers("its axis"))


@reads("com.microsoft.ConvTransposeWithDynamicPads")
def read_padded_conv_transpose(
    b: Importer, op: SourceNode, x: Value, filters: Value, pads: Value, bias: Value | None = None
) -> Value:
    op.set("pads", pads.integers("its padding"))
    return read_conv_transpose(b, op, x, filters, bias)
