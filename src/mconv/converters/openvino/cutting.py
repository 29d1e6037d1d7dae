"""Copies layers of an OpenVINO file as their XML stands, with their constants byte for byte."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import Path

from lxml import etree
from lxml.builder import E

from mconv.converters.cutter import CannotCut, Cutter, FileLayer, read_range
from mconv.converters.file_names import companion
from mconv.converters.openvino.elements import STORED_TYPES, port_type
from mconv.converters.openvino.means import Means
from mconv.converters.openvino.xml import Element, Layer, OutPort, read_whole_body, split_names
from mconv.errors import Unsupported
from mconv.results.conversions import Port

_ELEMENT_TYPES = {dtype: name for name, dtype in STORED_TYPES.items()}
_ALIGNMENT = 8  # bytes


class OpenVinoCutter(Cutter):
    def __init__(self, path: Path, weights: Path) -> None:
        self._weights = weights
        try:
            self._body = body = read_whole_body(path)
            ordered = [layer for layer in body.needed(body.layers) if layer.kind not in ("parameter", "result")]
        except Unsupported as error:
            raise CannotCut(str(error)) from None
        self._is_v10 = body.element.get("version", "").strip() == "10"
        ports = [port for layer in body.layers for port in layer.outputs]
        # From version 11 on, a tensor's name counts before that of another layer.
        taken = set() if self._is_v10 else {name for port in ports for name in port.names}
        own = {port: [*port.names, *([] if port.label in taken else [port.label])] for port in ports}
        counts = Counter(name for names in own.values() for name in set(names))
        self._names: dict[OutPort, str] = {}
        self._aliases: dict[str, str] = {}
        for port in ports:
            known = [port.label] if self._is_v10 else own[port]
            unique = [name for name in known if counts[name] == 1]
            self._names[port] = unique[0] if unique else f"{port.label} (port {port.id} of layer {port.layer.id})"
            self._aliases |= {name: self._names[port] for name in own[port] if counts[name] == 1}
        self._ports = {name: port for port, name in self._names.items()}
        for result in body.of_kind("result"):
            for name in (name for name in split_names(result.element.get("output_names", "")) if name not in counts):
                self._aliases[name] = self._names[result.inputs[0]]
        self._originals = {self._described(layer): layer for layer in ordered}
        inputs = {self._names[port] for layer in body.of_kind("parameter") for port in layer.outputs}
        super().__init__(list(self._originals), inputs)

    def _described(self, layer: Layer) -> FileLayer:
        inputs, outputs = ([self._names[port] for port in ports] for ports in (layer.inputs, layer.outputs))
        return FileLayer(layer.name, inputs, outputs, reads_only_sizes=layer.kind == "shapeof")

    def tensor(self, names: Iterable[str]) -> str | None:
        return next((self._aliases[name] for name in names if name in self._aliases), None)

    def _write(
        self, path: Path, layers: Sequence[FileLayer], inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> list[Path]:
        kept = [self._originals[layer] for layer in layers]
        if any(layer.kind == "readvalue" for layer in kept):
            raise CannotCut("it keeps state between calls")
        ids, elements, edges = map(str, itertools.count()), E.layers(), E.edges()
        makers: dict[str, tuple[str, str]] = {}

        def connect(name: str, layer_id: str, port_id: str) -> None:
            ends = zip(("from-layer", "from-port", "to-layer", "to-port"), (*makers[name], layer_id, port_id))
            edges.append(E.edge(dict(ends)))

        for port in inputs:
            makers[port.name] = next(ids), "0"
            elements.append(_parameter(makers[port.name][0], port, self._ports[port.name]))
        results = {port.name for port in outputs}
        for layer in kept:
            elements.append(element := deepcopy(layer.element))
            element.set("id", layer_id := next(ids))
            for port_id, source in zip(layer.input_ids, layer.inputs):
                connect(self._names[source], layer_id, port_id)
            for result, written in zip(layer.outputs, element.iterfind("output/port")):
                makers[name := self._names[result]] = layer_id, result.id
                if name in results and not self._is_v10:
                    written.set("names", _escaped(name))
        for port in outputs:
            attributes = {"id": next(ids), "name": f"{port.name}/result", "type": "Result", "version": "opset1"}
            elements.append(E.layer(attributes, E.input(E.port({"id": "0"}))))
            connect(port.name, attributes["id"], "0")
        net = E.net({"name": "part", "version": self._body.element.get("version", "")}, elements, edges)
        net.extend(self._mean_section(inputs))
        self._copy_constants(net, companion(path))
        etree.indent(net)
        path.write_bytes(etree.tostring(net, xml_declaration=True, encoding="utf-8"))
        return [path, companion(path)]

    def _mean_section(self, inputs: Sequence[Port]) -> list[Element]:
        """The pre-process section, if the part starts at the input that it is for."""
        means, section = Means(self._body), self._body.element.find("pre-process")
        if section is None or not means.means:
            return []
        name = self._names[means.parameter().outputs[0]]
        section = deepcopy(section)
        section.set("reference-layer-name", name)
        return [section] if any(port.name == name for port in inputs) else []

    def _copy_constants(self, net: Element, path: Path) -> None:
        offsets: dict[tuple[int, int], int] = {}
        with path.open("wb") as file:
            for element in net.iter("data", "mean"):
                offset, size = (element.get(key, "").strip() for key in ("offset", "size"))
                if not (offset.isdecimal() and size.isdecimal()):
                    continue
                if (place := (int(offset), int(size))) not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[place] = file.tell()
                    file.write(read_range(self._weights, *place))
                element.set("offset", str(offsets[place]))


def _escaped(name: str) -> str:
    return name.replace(",", "\\,")


def _parameter(layer_id: str, port: Port, original: OutPort) -> Element:
    """It has the type that the file states, as the runtime computes 16-bit tensors in float32."""
    stated = original.layer.attrs.get("element_type") if original.layer.kind == "parameter" else None
    element_type = stated or _ELEMENT_TYPES[port_type(original.precision) or port.dtype]
    sizes = [*map(str, port.shape or ())]
    return E.layer(
        {"id": layer_id, "name": port.name, "type": "Parameter", "version": "opset1"},
        E.data({"shape": ",".join(sizes), "element_type": element_type}),
        E.output(
            E.port({"id": "0", "precision": original.precision, "names": _escaped(port.name)}, *map(E.dim, sizes))
        ),
    )
