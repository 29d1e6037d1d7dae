"""The reader of OpenVINO files: their interface, cuts, and the walk over their layers."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from mconv.converters import metadata_files
from mconv.converters.obstacles import Obstacles
from mconv.converters.openvino import elements
from mconv.converters.openvino.importer import SIZED_BY_DATA, Importer, supported_op
from mconv.converters.openvino.means import Means
from mconv.converters.openvino.metadata import read_layout, read_metadata
from mconv.converters.openvino.ops.state import changing_axes, expose_states
from mconv.converters.openvino.xml import Layer, OutPort, read_document, split_names
from mconv.converters.reader import Reader, axis_names, input_shape
from mconv.converters.reader import port as port_of
from mconv.converters.registry import Form
from mconv.errors import ModelError, NeedsShape, Unsupported, WeightsError
from mconv.files.recognition import mistaken
from mconv.ir.description import Description, PortInfo
from mconv.ir.dims import Dim
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.results.conversions import Obstacle, Port
from mconv.support.selection import Selection, StatedShape, require_name

# When OpenVINO loads a v10 file, it changes the types of these outputs.
_V10_OUTPUTS = {"uint8": "float32", "bool": "float32", "int64": "int32"}
_MAX_PADDING = 64  # bytes


class OpenVinoReader(Reader):
    format = "ir"

    def __init__(self, path: Path, weights: Path, selection: Selection, weightless: bool = False) -> None:
        super().__init__(path, weights, selection)
        document = read_document(path)
        self.values: dict[OutPort, Value] = {}
        self.weights_warning = ""
        self.body, self.version = document.body, document.version
        self.notes, self.damage = document.notes, document.damage
        self.all_layers = [inner for layer in self.body.layers for inner in (layer, *layer.nested_layers())]
        self.constants = [layer for layer in self.all_layers if layer.kind == "const"]
        self._metadata_beside = metadata_files.read_beside(path, self.notes)
        self.means = Means(self.body)
        if self.means.has_scales:
            self.notes.append("like OpenVINO, mconv ignores the scales in the pre-process section")
        self.is_weightless = weightless and bool(self.constants or self.means.ends())
        self.inputs = [
            (self._input_name(layer), layer.outputs[0]) for layer in self.body.of_kind("parameter") if layer.outputs
        ]
        self.outputs = [
            (self._output_name(layer), layer.inputs[0]) for layer in self.body.of_kind("result") if layer.inputs
        ]
        if self.damage:
            if not weightless:
                raise self.damage
            return
        self._cut()
        self.stated = selection.shapes_of([name for name, _ in self.inputs])
        if self.is_weightless:
            self.notes.append(
                f"without {weights.name}, which also holds axes and shapes, ops are judged by their type alone"
            )
        else:
            self._require_weights()

    # Names

    def _port_name(self, port: OutPort) -> str:
        """The first name of a tensor. In v10 it is also named after its layer."""
        if self.version == "10" or port.label in port.names or not port.names:
            return port.label
        return port.names[0]

    def _input_name(self, parameter: Layer) -> str:
        return self._port_name(parameter.outputs[0])

    def _output_name(self, result: Layer) -> str:
        names = split_names(result.element.get("output_names", ""))
        return names[0] if names else self._port_name(result.inputs[0])

    @cached_property
    def _ports_by_name(self) -> dict[str, set[OutPort]]:
        """The ports that each name may mean. Tensor names come before the names of layers."""
        named: dict[str, set[OutPort]] = defaultdict(set)
        labelled: dict[str, set[OutPort]] = defaultdict(set)
        for port in (port for layer in self.body.layers for port in layer.outputs):
            labelled[port.label].add(port)
            for name in port.names:
                named[name].add(port)
        return {**labelled, **named, **{name: {port} for name, port in self.outputs}}

    def _find(self, name: str) -> OutPort:
        require_name(name, self._ports_by_name, "tensor")
        ports = self._ports_by_name[name]
        if len(ports) > 1:
            raise ModelError(
                f'{len(ports)} tensors are named "{name}"',
                f"name one by its layer: {', '.join(sorted(port.label for port in ports))}",
            )
        return next(iter(ports))

    def _unique_name(self, port: OutPort) -> str:
        for name in (self._port_name(port), *port.names, port.label):
            if self._ports_by_name[name] == {port}:
                return name
        return ""

    def _cut(self) -> None:
        cut_inputs = [(name, self._find(name)) for name in self.selection.inputs]
        self.outputs = [(name, self._find(name)) for name in self.selection.outputs] or self.outputs
        if not self.outputs:
            raise ModelError(f"{self.path} has no Result layer, so it has no outputs", "name them with --output-tensor")
        given = {port for _, port in cut_inputs}
        for _, port in self.outputs:
            port.is_used = True
        try:
            ends = [port.layer for _, port in self.outputs if port not in given]
            self.layers = self.body.needed(ends, given)
            while assigns := [layer for layer in self._assigns_for(self.layers) if layer not in ends]:
                ends += assigns
                self.layers = self.body.needed(ends, given)
        except Unsupported as error:
            raise ModelError(f"{self.path} is damaged: {error}", "get the file again") from None
        if cut_inputs:  # unused inputs stay otherwise
            self.inputs = cut_inputs + [
                (name, port) for name, port in self.inputs if port.layer in self.layers and port not in given
            ]

    def _assigns_for(self, layers: list[Layer]) -> list[Layer]:
        variables = {layer.attrs.get("variable_id") for layer in layers if layer.kind == "readvalue"}
        return [layer for layer in self.body.of_kind("assign") if layer.attrs.get("variable_id") in variables]

    def _require_weights(self) -> None:
        ends = [
            (sum(int(layer.attrs[key]) for key in ("offset", "size")), layer.origin)
            for layer in self.constants
            if all(layer.attrs.get(key, "").isdigit() for key in ("offset", "size"))
        ]
        ends += [(end, self.means.origin) for end in self.means.ends()]
        if not ends:
            return
        if not self.weights.is_file():
            raise WeightsError(
                f"the weights {self.weights} are missing",
                "put the .bin file beside the .xml file, or name it with --weights",
            )
        if error := mistaken(self.weights):
            raise error
        size = self.weights.stat().st_size
        # OpenVINO takes such a file, and an XML that was shortened by hand leaves one.
        if (unused := size - max(end for end, _ in ends)) > _MAX_PADDING:
            self.weights_warning = (
                f"{unused:,} bytes of {self.weights.name} are left over, so it may belong to another model"
            )
            self.notes.append(self.weights_warning)
        if beyond := [origin for end, origin in ends if end > size]:
            message = (
                f"{self.weights} has {size:,} bytes, but the model needs {max(end for end, _ in ends):,}; "
                f"they run out in {beyond[0]}"
            )
            raise WeightsError(
                message, "the file is cut off or belongs to another model; name the right one with --weights"
            )

    def advice(self, obstacles: Obstacles) -> str:
        if not self.weights_warning:
            return ""
        return f"{self.weights_warning}; name the right one with --weights"

    # Description

    def origins(self) -> list[Origin]:
        return [layer.origin for layer in self.body.layers]

    def weight_count(self) -> int:
        return sum(math.prod(map(int, re.findall(r"\d+", layer.attrs.get("shape", "")))) for layer in self.constants)

    def stated_ports(self) -> tuple[list[Port], list[Port]]:
        return [_stated_port(*pair) for pair in self.inputs], [_stated_port(*pair) for pair in self.outputs]

    def layer_outputs(self) -> list[list[Port]]:
        def described(port: OutPort) -> Port:
            name, value = self._port_name(port), self.values.get(port)
            if value and value.const is None:
                return port_of(name, value.shape, value.dtype)
            return _stated_port(name, port)

        return [[*map(described, layer.outputs)] for layer in self.body.layers]

    def _description(self) -> Description:
        net = self.body.element
        description = Description.from_metadata(net.get("name", ""), read_metadata(net) | self._metadata_beside)
        results = {self._output_name(layer): layer for layer in self.body.of_kind("result") if layer.inputs}
        for name, port in (*self.outputs, *self.inputs):
            info = description.ports.setdefault(name, PortInfo())
            names, info.layout = port.names, read_layout(port.element)
            if result := results.get(name):
                names = split_names(result.element.get("output_names", "")) or names
                info.layout = read_layout(result.element.find("input/port")) or info.layout
            info.aliases = [other for other in names if other != name]
            if port.layer.kind == "parameter":
                info.bounds = [size if size != ".." else "" for size in port.layer.stated_sizes()]
        return description

    def screen(self, form: Form) -> list[Obstacle] | None:
        if self.damage:
            return [Obstacle(self.path.name, self.damage.message.removeprefix(f"{self.path} "))]
        if not self.is_weightless:
            return None
        obstacles = Obstacles()
        for layer in (inner for outer in self.layers for inner in (outer, *outer.nested_layers())):
            with obstacles.at(layer.origin):
                if layer.kind == "parameter":
                    elements.element_type(layer, "element_type")
                elif layer.kind != "result":
                    if supported_op(layer).is_sized_by_data and form.is_one_sample:
                        raise Unsupported(SIZED_BY_DATA)
                    if form.is_one_sample and layer.flag("clip_after_nms", False):
                        raise Unsupported("it clips detections, of which there may be none")
        return obstacles.found

    # Building the graph

    def _make_input(self, index: int, name: str, port: OutPort, sizes: Mapping[str, Dim]) -> Value:
        if port.layer.kind == "parameter":
            dtype, written = elements.element_type(port.layer, "element_type"), port.layer.string("shape").strip("[] ")
        else:
            dtype, written = computed_as(elements.port_type(port.precision) or "float32"), ",".join(port.dims)
        if name not in self.stated and written == "...":
            raise NeedsShape("the file does not state its rank")
        stated = self.stated.get(name)
        if stated is None:
            stated = tuple(_size(size.strip()) for size in written.split(",") if size.strip())
        shape = input_shape(stated, axis_names(stated, index), sizes)
        if dtype == "bfloat16" or (self.version == "10" and dtype == "float16"):
            dtype = computed_as(dtype)
        return Value(shape, dtype, name)

    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]:
        """Only the value that is assigned to a variable shows whether its size changes. It is then read again."""
        changing: dict[str, list[int]] = {}
        while True:
            b = Importer(Graph(description=self._description()), self.weights, sizes, changing)
            obstacles = self._read_layers(b, sizes)
            if not (more := changing_axes(b)):
                expose_states(b)
                return b.main, obstacles
            changing |= more

    def _read_layers(self, b: Importer, sizes: Mapping[str, Dim]) -> Obstacles:
        graph, obstacles, self.values = b.main, Obstacles(), {}
        values, b.keeps_loops = self.values, self.form.keeps_loops
        for index, (name, port) in enumerate(self.inputs):
            b.origins = (port.layer.origin,)
            with obstacles.at(port.layer.origin):
                value = self.add_input(b, self._make_input(index, name, port, sizes))
                values[port] = b.cast(value, computed_as(value.dtype))
        if self.means.means:
            b.origins = (self.means.origin,)
            with obstacles.at(self.means.origin):
                if (port := self.means.parameter().outputs[0]) in values:
                    values[port] = self.means.subtract(b, values[port], self.weights)
        for layer in (layer for layer in self.layers if layer.kind != "parameter"):
            b.origins = (layer.origin,)
            with obstacles.at(layer.origin):
                supported_op(layer)
                if all(port in values for port in layer.inputs):
                    for port, value in b.import_layer(layer, [values[port] for port in layer.inputs]).items():
                        value.name = value.name or self._unique_name(port)
                        values.setdefault(port, value)
                    continue
            obstacles.stop_at(map(values.get, layer.inputs))
        obstacles.stop_at(values.get(port) for _, port in self.outputs)
        graph.outputs = [
            Output(name, b.cast(values[port], self._output_type(port, values[port])))
            for name, port in self.outputs
            if port in values
        ]
        return obstacles

    def _output_type(self, port: OutPort, value: Value) -> str:
        if self.version == "10":
            return _V10_OUTPUTS.get(value.dtype, value.dtype)
        stated = elements.port_type(port.precision)
        return stated if stated and stated != "bfloat16" and computed_as(stated) == value.dtype else value.dtype


def _stated_port(name: str, port: OutPort) -> Port:
    shape: StatedShape = tuple(int(dim) if dim.isdigit() else "?" for dim in port.dims)
    return Port(name, shape, elements.port_type(port.precision) or port.precision.lower())


def _size(written: str) -> int | str:
    """A number, or a string for a dynamic size, from a number, a name, ? or -1, or bounds such as 1..10."""
    if written.isdigit():
        return int(written)
    if bounds := re.fullmatch(r"(\d*)\.\.(\d*)", written):
        return int(bounds[1]) if bounds[1] and bounds[1] == bounds[2] else "?"
    if written not in ("?", "-1") and not written.isidentifier():
        raise Unsupported(f'"{written}" in its shape is not a size')
    return "?" if written == "-1" else written
