"""The XML of an OpenVINO file, parsed into layers that know their inputs."""

from __future__ import annotations

import graphlib
import io
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from lxml import etree

from mconv.errors import ModelError, Unsupported
from mconv.files import repair
from mconv.ir.graph import Origin
from mconv.support import limits, text

Element: TypeAlias = etree._Element
VERSIONS = ("10", "11")
_GET_AGAIN = "get the whole file again; on a web page, use its raw or download link"

_SAFE_PARSING: dict[str, Any] = {"resolve_entities": False, "load_dtd": False, "no_network": True}
_PLAIN_PARTS = ("data", "input", "output", "rt_info")

# The layer and the port that it leads to, and those that it comes from.
_Edge: TypeAlias = tuple[tuple[str, str], tuple[str, str]]
_OPSET, _NAME_SEPARATOR = re.compile(r"opset(\d+)"), re.compile(r"(?<!\\),")
_Choice = TypeVar("_Choice", bound=str)


@dataclass(eq=False, slots=True)
class OutPort:
    """An output port of a layer. OpenVINO ignores `dims` and `precision`, so they are only hints."""

    layer: Layer = field(repr=False)
    id: str
    names: list[str]
    dims: list[str]
    precision: str
    # It is kept only if it has more than its sizes to tell.
    element: Element | None = field(repr=False)
    is_used: bool = False

    @property
    def label(self) -> str:
        """The name of its layer, and its number if the layer has several outputs."""
        if len(self.layer.outputs) == 1:
            return self.layer.name
        return f"{self.layer.name}.{self.layer.outputs.index(self)}"


def _child(element: Element, tag: str) -> Element | None:
    """Several times as quick as `find`, which interprets a path."""
    return next(element.iterchildren(tag), None)


def _ports(layer: Element, side: str) -> list[Element]:
    return [port for ports in layer.iterchildren(side) for port in ports.iterchildren("port")]


class Layer:
    """A layer, with typed access to its attributes. One without a default must be there."""

    __slots__ = ("attrs", "element", "id", "input_ids", "inputs", "kind", "name", "opset", "outputs", "type", "version")

    def __init__(self, element: Element) -> None:
        self.element, self.name = element, element.get("name", "")
        self.id, self.type, self.version = (sys.intern(element.get(key, "")) for key in ("id", "type", "version"))
        self.kind = sys.intern(self.type.lower())
        self.opset = int(match[1]) if (match := _OPSET.fullmatch(self.version)) else 0
        data = _child(element, "data")
        pairs = () if data is None else data.items()
        self.attrs: dict[Any, Any] = {sys.intern(str(key)): sys.intern(str(value)) for key, value in pairs}
        self.input_ids = [port.get("id", "") for port in _ports(element, "input")]
        self.inputs: list[OutPort] = []
        self.outputs = [
            OutPort(
                self,
                port.get("id", ""),
                split_names(port.get("names", "")),
                [sys.intern((dim.text or "").strip()) for dim in port.iterchildren("dim")],
                sys.intern(port.get("precision", "")),
                port if _child(port, "rt_info") is not None else None,
            )
            for port in _ports(element, "output")
        ]

    @property
    def origin(self) -> Origin:
        return Origin(self.id, self.name, sys.intern(f"{self.type}-{self.version}") if self.version else self.type)

    def string(self, key: str, default: str | None = None) -> str:
        found = self.attrs.get(key, default)
        if found is None:
            raise Unsupported(f'it lacks the attribute "{key}"')
        return str(found).strip()

    def floats(self, key: str, default: str | None = None) -> tuple[float, ...]:
        try:
            return tuple(float(item) for item in self.string(key, default).split(",") if item.strip())
        except ValueError:
            raise Unsupported(f'its attribute {key}="{self.attrs[key]}" is not numeric') from None

    def ints(self, key: str, default: str | None = None) -> tuple[int, ...]:
        numbers = self.floats(key, default)
        if not all(number.is_integer() for number in numbers):
            raise Unsupported(f'its attribute {key}="{self.attrs[key]}" must be whole')
        return tuple(map(int, numbers))

    def number(self, key: str, default: float | None = None) -> float:
        return self._only(key, self.floats(key, None if default is None else str(default)))

    def integer(self, key: str, default: int | None = None) -> int:
        return self._only(key, self.ints(key, None if default is None else str(default)))

    def _only(self, key: str, numbers: tuple[Any, ...]) -> Any:
        if len(numbers) != 1:
            raise Unsupported(f'its attribute {key}="{self.attrs[key]}" must be one number')
        return numbers[0]

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self.choice(key, ("true", "false", "1", "0"), None if default is None else str(default)) in ("true", "1")

    def choice(self, key: str, options: Collection[_Choice], default: str | None = None) -> _Choice:
        chosen = self.string(key, default).lower()
        if chosen not in options:
            raise Unsupported(
                f'mconv does not handle its {key}="{self.attrs.get(key, default)}", only {", ".join(options)}'
            )
        return cast(_Choice, chosen)

    def body(self, tag: str) -> Body:
        element = self.element.find(tag)
        if element is None:
            raise Unsupported(f"it has no {tag}")
        body = Body(element)
        body.link()
        return body

    def stated_sizes(self) -> list[str]:
        """The sizes in a Parameter's shape, as they are written."""
        return [size.strip() for size in self.attrs.get("shape", "").strip("[] ").split(",")]

    def nested_layers(self) -> Iterator[Layer]:
        return map(Layer, self.element.iterfind(".//layers/layer"))


def split_names(names: str) -> list[str]:
    return [name.replace("\\,", ",") for name in _NAME_SEPARATOR.split(names) if name]


def _edge(element: Element) -> _Edge:
    to_layer, to_port, layer, port = (
        sys.intern(element.get(key, "")) for key in ("to-layer", "to-port", "from-layer", "from-port")
    )
    return (to_layer, to_port), (layer, port)


class Body:
    """The layers of a model or of a sub-graph, in the order of the file."""

    def __init__(self, element: Element, layers: Sequence[Layer] = (), edges: Iterable[_Edge] = ()) -> None:
        """`layers` and `edges` are those that have been taken out of the element."""
        self.element = element
        self.layers = list(layers) or [Layer(child) for child in element.iterfind("layers/layer")]
        self._edges = dict(edges) or dict(map(_edge, element.iterfind("edges/edge")))
        self.by_id = {layer.id: layer for layer in self.layers}

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind == kind]

    def link(self) -> None:
        if len(self.by_id) < len(self.layers):
            duplicate = next(layer for layer in self.layers if self.by_id[layer.id] is not layer)
            raise Unsupported(f"{duplicate.origin} shares its id with another layer")
        ports = {(layer.id, port.id): port for layer in self.layers for port in layer.outputs}
        edges, self._edges = self._edges, {}
        for layer in self.layers:
            for port_id in layer.input_ids:
                if (port := ports.get(edges.get((layer.id, port_id), ("", "")))) is None:
                    raise Unsupported(f"no edge leads from an existing port to port {port_id} of {layer.origin}")
                layer.inputs.append(port)
                port.is_used = True

    def needed(self, results: Collection[Layer], given: Collection[OutPort] = ()) -> list[Layer]:
        """The layers that `results` depend on, themselves included, in topological order."""
        producers: dict[Layer, list[Layer]] = {}
        worklist = list(results)
        while worklist:
            if (layer := worklist.pop()) not in producers:
                producers[layer] = [port.layer for port in layer.inputs if port not in given]
                worklist += producers[layer]
        positions = {layer: position for position, layer in enumerate(self.layers)}
        if all(positions[earlier] < positions[layer] for layer, others in producers.items() for earlier in others):
            return sorted(producers, key=positions.__getitem__)
        try:
            return list(graphlib.TopologicalSorter(producers).static_order())
        except graphlib.CycleError as error:
            raise Unsupported(f"{error.args[1][0].origin} depends on itself") from None


@dataclass
class Document:
    """A parsed file. `damage` is set if it can be listed, but not converted."""

    body: Body
    version: str
    notes: list[str]
    damage: ModelError | None = None


def _parse(data: bytes) -> Body:
    """Empties each plain layer and edge once it is read, as a deep model's tree takes many times its text."""
    layers, edges, empty = [], [], etree.Element("layer")
    events = etree.iterparse(io.BytesIO(data), tag=("layer", "edge"), **_SAFE_PARSING)
    for _, element in events:
        above = [*element.iterancestors()]
        if len(above) != 2 or above[0].tag != f"{element.tag}s":
            continue
        if element.tag == "edge":
            edges.append(_edge(element))
        else:
            layers.append(layer := Layer(element))
            if layer.kind == "result" or any(part.tag not in _PLAIN_PARTS for part in element):
                continue
            layer.element = empty
        element.clear(keep_tail=True)
    return Body(events.root, layers, edges)


def read_whole_body(path: Path) -> Body:
    """The layers of an undamaged file, each with all of its XML."""
    data = repair.repair_xml(path, text.read_whole(path)).text.encode()
    body = Body(etree.fromstring(data, etree.XMLParser(**_SAFE_PARSING)))
    body.link()
    return body


def read_document(path: Path) -> Document:
    repaired = repair.repair_xml(path, text.read_whole(path))
    data, damage = repaired.text.encode(), None
    limits.require(
        sum(data.count(b"<layer" + delimiter) for delimiter in (b" ", b"\t", b"\n", b"/", b">")),
        limits.MAX_LAYERS,
        f"{path} has",
        "layers",
    )
    try:
        body = _parse(data)
    except etree.XMLSyntaxError as error:
        root = None
        with suppress(etree.XMLSyntaxError):
            root = etree.fromstring(data, etree.XMLParser(recover=True, **_SAFE_PARSING))
        damage = ModelError(
            f"{path}, line {error.lineno}: the XML is broken: {error.msg}", "correct the line, or get the file again"
        )
        if root is None:
            raise damage from None
        body = Body(root)
    root = body.element
    depth = max((len([*inner.iterancestors("layers")]) for inner in root.iter("layers")), default=0)
    limits.require(depth, limits.DEEPEST_NESTING, f"{path} has", "levels of sub-graphs")
    version = root.get("version", "").strip()
    if damage and not repaired.text.rstrip().endswith("</net>"):
        damage = ModelError(f"{path} is cut off: it ends {_end_of(repaired.text, body)}", _GET_AGAIN)
    if version not in VERSIONS:
        if version.isdigit() and int(version) < 10:
            hint = "convert the original model again with OpenVINO 2020.1 or later"
        else:
            hint = "save it as v11"
        damage = ModelError(f"{path} is IR v{version or '?'}, and like OpenVINO mconv reads only v10 and v11", hint)
    if damage is None:
        try:
            body.link()
        except Unsupported as error:
            damage = ModelError(f"{path} is damaged: {error}", _GET_AGAIN)
    return Document(body, version, repaired.summary(path), damage)


def _end_of(content: str, body: Body) -> str:
    if body.element.find("edges") is not None:
        return "after its edges" if content.rfind("</edges>") > content.rfind("<edges") else "inside its list of edges"
    if not body.layers:
        return "before its first layer"
    is_inside = content.rfind("</layer>") < content.rfind("<layer ")
    return f"{'inside' if is_inside else 'after'} {body.layers[-1].origin} and has no edges"
