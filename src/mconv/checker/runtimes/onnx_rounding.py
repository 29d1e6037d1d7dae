"""Variants of an ONNX model that differ from it only in rounding, and so show what rounding can do."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from mconv.checker.runtimes.onnx_nodes import Nodes, attributes, standard_opsets

_AXES_AS_INPUT = 18
_CHANGE, _MAX_CHANGED_SIZE = 1e-5, 1 << 14


def perturb_weights(proto: Any, seed: int) -> None:
    """Changes biases and gains by as much as two runtimes differ. Whole numbers may be sizes, and stay."""
    rng = np.random.default_rng(seed)
    for tensor in proto.graph.initializer:
        is_stored_inside = tensor.data_location != TensorProto.EXTERNAL
        if tensor.data_type == TensorProto.FLOAT and is_stored_inside and 1 < np.prod(tensor.dims) <= _MAX_CHANGED_SIZE:
            values = numpy_helper.to_array(tensor)
            changed = values * (1 + _CHANGE * rng.standard_normal(values.shape, "float32"))
            tensor.CopyFrom(numpy_helper.from_array(np.where(values == values.round(), values, changed), tensor.name))


def widen_sums(proto: Any) -> bool:
    """Restates InstanceNormalization and DFT in float64, and returns whether the main graph has any.

    onnxruntime loses two or three digits of the former on a large, flat image, and of the latter on a long signal.
    """
    opset = max((entry.version for entry in standard_opsets(proto)), default=1)
    floats = {tensor.name for tensor in proto.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    constants = (node for node in proto.graph.node if node.op_type == "Constant" and node.attribute)
    floats |= {node.output[0] for node in constants if node.attribute[0].t.data_type == TensorProto.FLOAT}
    nodes = []
    for node in proto.graph.node:
        if node.op_type == "DFT":
            nodes += _widened_transform(node)
        else:
            nodes += (
                _widened(node, opset) if node.op_type == "InstanceNormalization" and node.input[1] in floats else [node]
            )
    if len(nodes) == len(proto.graph.node):
        return False
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return True


def _widened_transform(node: Any) -> list[Any]:
    nodes = Nodes(node, "float64")
    spectrum = nodes.add(
        "DFT", nodes.add("Cast", node.input[0], to=TensorProto.DOUBLE), *node.input[1:], **attributes(node)
    )
    return [*nodes, helper.make_node("CastLike", [spectrum, node.input[0]], node.output, node.name)]


def _widened(node: Any, opset: int) -> list[Any]:
    nodes = Nodes(node, "float64")
    add, constant = nodes.add, nodes.constant

    def mean(rows: str) -> str:
        return add("ReduceMean", rows, constant([2])) if opset >= _AXES_AS_INPUT else add("ReduceMean", rows, axes=[2])

    def widened(name: str, shape: list[int]) -> str:
        return add("Cast", add("Reshape", name, constant(shape)), to=TensorProto.DOUBLE)

    epsilon = constant(attributes(node).get("epsilon", 1e-5), "float64")
    rows, scale, bias = map(widened, node.input, ([0, 0, -1], [-1, 1], [-1, 1]))
    centred = add("Sub", rows, mean(rows))
    deviation = add("Sqrt", add("Add", mean(add("Mul", centred, centred)), epsilon))
    result = add("Cast", add("Add", add("Mul", centred, add("Div", scale, deviation)), bias), to=TensorProto.FLOAT)
    shape = add("Shape", node.input[0])
    return [*nodes, helper.make_node("Reshape", [result, shape], node.output, node.name)]
