"""The fields of an ONNX model that describe it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from onnx import ModelProto, helper

from mconv.ir.description import Description, PortInfo

# The keys that the model's own fields have among the metadata.
_DOC_STRING, _DOMAIN, _VERSION = "onnx.doc_string", "onnx.domain", "onnx.model_version"
_GRAPH, _GRAPH_DOC_STRING = "onnx.graph.", "onnx.graph.doc_string"


def _text(value: str | bytes) -> str:
    """A string field as text. Protobuf hands out one that is not UTF-8 as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_description(model: ModelProto) -> Description:
    graph = model.graph
    own = {
        _DOC_STRING: model.doc_string,
        _DOMAIN: model.domain,
        _VERSION: str(model.model_version or ""),
        _GRAPH_DOC_STRING: graph.doc_string,
    }
    metadata = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    metadata |= {_GRAPH + _text(entry.key): _text(entry.value) for entry in graph.metadata_props}
    metadata |= {key: _text(value) for key, value in own.items() if value}
    description = Description.from_metadata(_text(graph.name), metadata)
    for stated in (*graph.input, *graph.output):
        axes = [_text(dim.denotation) for dim in stated.type.tensor_type.shape.dim]
        if stated.doc_string or stated.type.denotation or any(axes):
            info = description.ports.setdefault(stated.name, PortInfo())
            info.doc_string, info.denotation = _text(stated.doc_string), _text(stated.type.denotation)
            info.axis_denotations = axes if any(axes) else []
    return description


def write_description(model: ModelProto, description: Description, ports: Mapping[str, PortInfo]) -> None:
    """Fills in the fields of `model`, whose names are the keys of `ports`."""
    graph, metadata = model.graph, description.metadata_with(ports, "aliases", "layout", "bounds")
    graph.name = description.name or graph.name
    for message, name, key in (
        (model, "doc_string", _DOC_STRING),
        (model, "domain", _DOMAIN),
        (graph, "doc_string", _GRAPH_DOC_STRING),
    ):
        if key in metadata:
            setattr(message, name, metadata.pop(key))
    if re.fullmatch(r"-?[0-9]{1,19}", metadata.get(_VERSION, "")) and abs(int(metadata[_VERSION])) < 2**63:
        model.model_version = int(metadata.pop(_VERSION))
    for key in [key for key in metadata if key.startswith(_GRAPH)]:
        graph.metadata_props.add(key=key.removeprefix(_GRAPH), value=metadata.pop(key))
    helper.set_model_props(model, metadata)
    for stated in (*graph.input, *graph.output):
        info = ports[stated.name]
        if info.doc_string:
            stated.doc_string = _encodable(info.doc_string)
        if info.denotation:
            stated.type.denotation = _encodable(info.denotation)
        for dim, denotation in zip(stated.type.tensor_type.shape.dim, info.axis_denotations):
            if denotation:
                dim.denotation = _encodable(denotation)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
