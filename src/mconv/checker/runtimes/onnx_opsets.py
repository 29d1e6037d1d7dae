"""Raises an ONNX model of an early opset to the first that onnxruntime runs in full.

The version converter of the onnx package needs every shape, and misplaces the `axis` of a broadcast. OpenVINO
refuses some of these forms, such as a Concat without an axis, and files of the format's first version.
"""

from __future__ import annotations

from typing import Any

from onnx import TensorProto, helper

from mconv.checker.runtimes.onnx_nodes import Nodes, attributes, standard_opsets
from mconv.files.onnx_wire import attribute_type

_OPSET = 7
_MAX_RANK = 8
_WITHOUT_EFFECT = ("consumed_inputs", "is_test", "output_sequence", "broadcast")


def is_early(proto: Any) -> bool:
    return not proto.opset_import or any(entry.version < _OPSET for entry in standard_opsets(proto))


def raise_opset(proto: Any) -> None:
    if not proto.opset_import:  # the first versions of the format have no opsets, and no types of attributes
        proto.ir_version = max(proto.ir_version, 3)
        proto.opset_import.add()
        for attr in (attr for node in proto.graph.node for attr in node.attribute if not attr.type):
            attr.type = attribute_type(attr)
    vectors = {tensor.name for tensor in proto.graph.initializer if len(tensor.dims) == 1}
    nodes = [new for node in proto.graph.node for new in _raised(node, vectors)]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    for entry in standard_opsets(proto):
        entry.version = _OPSET


def spread_slopes(proto: Any) -> None:
    """MXNet writes the slopes of an image's channels as a flat list, as the early opsets do."""
    names = {node.input[1] for node in proto.graph.node if node.op_type == "PRelu"}
    for tensor in (each for each in proto.graph.initializer if each.name in names and len(each.dims) == 1):
        tensor.dims.extend([1, 1])
        for info in (each for each in proto.graph.input if each.name == tensor.name):
            info.type.tensor_type.ClearField("shape")


def _raised(node: Any, vectors: set[str]) -> list[Any]:
    kind, inputs, attrs, before = node.op_type, list(node.input), attributes(node), Nodes(node, f"opset{_OPSET}")
    add, integers = before.add, before.constant
    if ("broadcast" in attrs and "axis" in attrs) or (kind == "PRelu" and inputs[1] in vectors):
        # The second input gains axes of 1, until it has as many as the first has from `axis` on.
        rest = add("Slice", add("Shape", inputs[0]), starts=[attrs.pop("axis", 1)], ends=[_MAX_RANK])
        padded = add("Concat", add("Shape", inputs[1]), integers([1] * _MAX_RANK), axis=0)
        inputs[1] = add("Reshape", inputs[1], add("DynamicSlice", padded, integers([0]), add("Shape", rest)))
    elif kind == "Reshape" and "shape" in attrs:
        inputs.append(integers(attrs.pop("shape")))
    elif kind == "Cast" and isinstance(attrs["to"], bytes):
        attrs["to"] = TensorProto.DataType.Value(attrs["to"].decode().upper())
    elif kind == "Concat":
        attrs.setdefault("axis", 1)
    elif kind == "Pad" and "paddings" in attrs:
        attrs["pads"] = attrs.pop("paddings")
    elif kind == "Upsample" and "scales" not in attrs:
        attrs["scales"] = [1.0, 1.0, attrs.pop("height_scale"), attrs.pop("width_scale")]
    kept = {name: value for name, value in attrs.items() if name not in _WITHOUT_EFFECT and value != []}
    return [*before, helper.make_node(kind, inputs, node.output, node.name, domain=node.domain, **kept)]
