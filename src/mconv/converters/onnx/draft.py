"""ONNX nodes and graphs while they are being written, when tensors can still be renamed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from mconv.converters.onnx.payloads import ELEMENT_TYPES
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.results import Port


@dataclass
class DraftNode:
    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]


@dataclass
class DraftGraph:
    """A graph, with all that is known in its scope."""

    name: str
    nodes: list[DraftNode] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    tensors: dict[Value, str] = field(default_factory=dict)
    # For a size without its constant term: a tensor, the axis that has this size, and that term.
    measures: dict[Dim, tuple[str, int, int]] = field(default_factory=dict)
    # Results that may be used again, by op and inputs.
    computed: dict[tuple[Any, ...], str] = field(default_factory=dict)

    def nested(self, name: str) -> DraftGraph:
        return DraftGraph(name, tensors=dict(self.tensors), measures=dict(self.measures), computed=dict(self.computed))

    def proto(self, renamed: Mapping[str, str]) -> GraphProto:
        nodes = [_node_proto(node, renamed) for node in self.nodes]
        return helper.make_graph(nodes, self.name, [*map(_value_info, self.inputs)], [*map(_value_info, self.outputs)])


def _node_proto(node: DraftNode, renamed: Mapping[str, str]) -> NodeProto:
    attrs = {key: attr.proto(renamed) if isinstance(attr, DraftGraph) else attr for key, attr in node.attrs.items()}
    inputs, outputs = ([renamed.get(name, name) for name in names] for names in (node.inputs, node.outputs))
    return helper.make_node(node.op, inputs, outputs, node.name, **attrs)


def _value_info(port: Port) -> ValueInfoProto:
    shape = None if port.shape is None else [None if dim == "?" else dim for dim in port.shape]
    return helper.make_tensor_value_info(port.name, ELEMENT_TYPES[port.dtype], shape)
