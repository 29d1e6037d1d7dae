"""Inputs that have a default value, as against weights that an exporter listed among the inputs."""

from __future__ import annotations

import math

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

_FIRST_WITH_DEFAULTS = 4  # ONNX's ir_version; before it, every weight had to be listed as an input
# The operands that are learned, by op.
_WEIGHT_SLOTS = {
    "Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "MatMul": (1,), "Gather": (0,), "PRelu": (1,),
    "LSTM": (1, 2, 3), "GRU": (1, 2, 3), "RNN": (1, 2, 3), "BatchNormalization": (1, 2, 3, 4),
    "InstanceNormalization": (1, 2), "LayerNormalization": (1, 2), "GroupNormalization": (1, 2),
    "QLinearConv": (3, 8), "QLinearMatMul": (3,), "ConvInteger": (1,), "MatMulInteger": (1,),
}  # fmt: skip
_PASS_THROUGH_OPS = ("Identity", "Cast", "Transpose", "Reshape", "Unsqueeze", "QuantizeLinear", "DequantizeLinear")


def inputs_with_defaults(model: ModelProto) -> list[str]:
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [info.name for info in model.graph.input if info.name in stored]
    return names if model.ir_version >= _FIRST_WITH_DEFAULTS else []


def lists_weights_as_inputs(graph: GraphProto) -> bool:
    """Whether most of the layers' weights are among the inputs. All defaults are then taken for weights."""
    listed, weights = {info.name for info in graph.input}, _weight_names(graph)
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer if tensor.name in weights}
    return 2 * sum(size for name, size in sizes.items() if name in listed) > sum(sizes.values())


def _weight_names(graph: GraphProto) -> set[str]:
    names: set[str] = set()
    for node in reversed(graph.node):
        names.update(node.input[slot] for slot in _WEIGHT_SLOTS.get(node.op_type, ()) if slot < len(node.input))
        if node.op_type in _PASS_THROUGH_OPS and not names.isdisjoint(node.output):
            names.update(node.input[:1])
        names.update(*(_weight_names(attr.g) for attr in node.attribute if attr.HasField("g")))
    return names


def has_shape_of(info: ValueInfoProto, default: TensorProto) -> bool:
    """Whether a caller can only feed what has the shape of the default."""
    stated = info.type.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in stated.shape.dim]
    return stated.HasField("shape") and sizes == list(default.dims)
