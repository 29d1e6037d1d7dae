"""ONNX nodes and graphs while they are being written, when tensors can still be renamed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from mconv.converters.onnx.payloads import ELEMENT_TYPES
from mconv.converters.sizes import Scope
from mconv.results.conversions import Port


@dataclass(slots=True)
class PendingNode:
    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]


@dataclass
class PendingGraph(Scope[str]):
    name: str = "main"
    nodes: list[PendingNode] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)

    def nested(self, name: str) -> PendingGraph:
        return PendingGraph(dict(self.tensors), dict(self.size_sources), dict(self.computed), name)

    def proto(self, renamed: Mapping[str, str], graph: GraphProto) -> GraphProto:
        """Fills `graph` in place, as each copy of a deep one takes much memory."""
        graph.name = self.name
        for node in self.nodes:
            graph.node.append(_node_proto(node, renamed))
        graph.input.extend(map(_value_info, self.inputs))
        graph.output.extend(map(_value_info, self.outputs))
        return graph


def _node_proto(node: PendingNode, renamed: Mapping[str, str]) -> NodeProto:
    attrs: dict[str, Any] = {
        key: attr.proto(renamed, GraphProto()) if isinstance(attr, PendingGraph) else attr
        for key, attr in node.attrs.items()
    }
    inputs, outputs = ([renamed.get(name, name) for name in names] for names in (node.inputs, node.outputs))
    return helper.make_node(node.op, inputs, outputs, node.name, **attrs)


def _value_info(port: Port) -> ValueInfoProto:
    shape = None if port.shape is None else [None if dim == "?" else dim for dim in port.shape]
    return helper.make_tensor_value_info(port.name, ELEMENT_TYPES[port.dtype], shape)
