"""Layers while they are being written, and their XML."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from lxml import etree

from mconv.converters.openvino.elements import TYPE_NAMES
from mconv.converters.openvino.metadata import write_layout, write_metadata
from mconv.converters.openvino.xml import Element
from mconv.converters.sizes import Scope
from mconv.ir.dims import Shape
from mconv.ir.tensors import Tensor
from mconv.support import text

_PRECISIONS = {"f32": "FP32", "f16": "FP16", "f64": "FP64", "boolean": "BOOL"}


@dataclass(eq=False, slots=True)
class PendingPort:
    layer: PendingLayer
    shape: Shape
    dtype: str
    names: list[str] = field(default_factory=list)
    layout: str = ""


@dataclass(eq=False, slots=True)
class PendingLayer:
    """A layer that is not serialised yet. `bodies` are its sub-graphs by tag.

    `mappings` are its port maps and back edges as (section, tag, attributes), and may refer to layers in the bodies.
    """

    type: str
    opset: int
    name: str
    inputs: list[PendingPort]
    attrs: dict[str, Any]
    outputs: list[PendingPort] = field(default_factory=list)
    payload: Tensor | None = None
    bodies: dict[str, PendingBody] = field(default_factory=dict)
    mappings: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)


@dataclass
class PendingBody(Scope[PendingPort]):
    layers: list[PendingLayer] = field(default_factory=list)

    def needed(self) -> list[PendingLayer]:
        wanted: set[PendingLayer] = set()
        for layer in reversed(self.layers):
            if layer.type in ("Parameter", "Result") or layer in wanted:
                wanted.update([layer, *(port.layer for port in layer.inputs)])
        return [layer for layer in self.layers if layer in wanted]


def shape_text(shape: Shape, bounds: Sequence[str] = ()) -> str:
    pairs = zip_longest(shape, bounds)
    return ",".join(str(size) if isinstance(size, int) else bound or "?" for size, bound in pairs)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return ", ".join(map(_text, value)) if isinstance(value, list | tuple) else str(value)


def _names(names: Iterable[str]) -> str:
    return ",".join(name.replace(",", "\\,") for name in names)


class Serializer:
    """The writer of the XML, which appends the constants to `weights` as it meets them."""

    def __init__(self, weights: BinaryIO) -> None:
        self.weights = weights
        self.offsets: dict[object, int] = {}
        self.ids: dict[PendingLayer, int] = {}

    def write_net(self, file: BinaryIO, body: PendingBody, name: str, metadata: dict[str, str]) -> None:
        """Layer by layer, as the tree of a deep model takes many times the memory of its text."""
        rest = etree.Element("net")
        write_metadata(rest, metadata)
        with etree.xmlfile(file, encoding="UTF-8") as xml:

            def write(element: Element, level: int) -> None:
                etree.indent(element, "\t", level=level)
                xml.write("\n" + "\t" * level, element)

            xml.write_declaration()
            with xml.element("net", name=name, version="11"):
                for tag, elements in self._sections(body):
                    xml.write("\n\t")
                    with xml.element(tag):
                        for element in elements:
                            write(element, 2)
                        xml.write("\n\t")
                for element in rest:
                    write(element, 1)
                xml.write("\n")
        file.write(b"\n")

    def _sections(self, body: PendingBody) -> list[tuple[str, Iterator[Element]]]:
        layers = body.needed()
        self.ids |= {layer: number for number, layer in enumerate(layers)}
        return [("layers", map(self._layer, layers)), ("edges", self._edges(layers))]

    def _edges(self, layers: Iterable[PendingLayer]) -> Iterator[Element]:
        for layer in layers:
            for slot, port in enumerate(layer.inputs):
                edge = {
                    "from-layer": self.ids[port.layer],
                    "from-port": len(port.layer.inputs) + port.layer.outputs.index(port),
                    "to-layer": self.ids[layer],
                    "to-port": slot,
                }
                yield etree.Element("edge", {key: str(number) for key, number in edge.items()})

    def _layer(self, layer: PendingLayer) -> Element:
        element = etree.Element(
            "layer", id=str(self.ids[layer]), name=layer.name, type=layer.type, version=f"opset{layer.opset}"
        )
        attrs = dict(layer.attrs)
        if layer.payload:
            attrs |= self._store(layer.payload)
        if names := attrs.pop("output_names", None):
            element.set("output_names", _names(names))
        is_decompression = attrs.pop("decompression", False)
        if attrs:
            etree.SubElement(element, "data", {key: _text(value) for key, value in attrs.items()})
        if is_decompression:  # tells OpenVINO to keep the weights in 16 bits
            etree.SubElement(etree.SubElement(element, "rt_info"), "attribute", name="decompression", version="0")
        numbers = iter(range(len(layer.inputs) + len(layer.outputs)))
        for tag, ports in (("input", layer.inputs), ("output", layer.outputs)):
            if ports:
                _ports(etree.SubElement(element, tag), ports, numbers)
        for tag, body in layer.bodies.items():
            nested = etree.SubElement(element, tag)
            for section, elements in self._sections(body):
                etree.SubElement(nested, section).extend(list(elements))
        for section, tag, mapping in layer.mappings:
            holder = element.find(section)
            if holder is None:
                holder = etree.SubElement(element, section)
            settings = {
                key: _text(self.ids[value] if isinstance(value, PendingLayer) else value)
                for key, value in mapping.items()
            }
            etree.SubElement(holder, tag, settings)
        return element

    def _store(self, tensor: Tensor) -> dict[str, int]:
        key = tensor.key
        if key not in self.offsets:
            self.weights.write(bytes(-self.weights.tell() % 8))
            self.offsets[key] = self.weights.tell()
            tensor.write(self.weights)
            if tensor.size == 0:  # the offset of even an empty constant must lie inside the file
                self.weights.write(b"\0")
        return {"offset": self.offsets[key], "size": tensor.nbytes}


def _ports(parent: Element, ports: list[PendingPort], numbers: Iterator[int]) -> None:
    for port in ports:
        name = TYPE_NAMES[port.dtype]
        element = etree.SubElement(parent, "port", id=str(next(numbers)), precision=_PRECISIONS.get(name, name.upper()))
        if port.names and parent.tag == "output":
            element.set("names", _names(port.names))
        for size in port.shape:
            etree.SubElement(element, "dim").text = str(size if isinstance(size, int) else -1)
        if port.layout and parent.tag == "output":
            write_layout(element, port.layout)


def fits_weights(graph: Path, weights: Path) -> bool:
    """Whether the last constant ends where the file does. An empty one takes a byte."""
    tags = re.findall(rb"<[^<>]*\soffset=[^<>]*", text.read_whole(graph))
    places = [dict(re.findall(rb"\s(offset|size)=.(\d{1,20})\b", tag)) for tag in tags]
    ends = [int(place[b"offset"]) + max(int(place[b"size"]), 1) for place in places if len(place) == 2]
    return max(ends, default=0) == weights.stat().st_size
