"""The reader of TFLite files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from mconv.converters.listed_layers import ListReader
from mconv.converters.tflite.importer import Importer, require_supported
from mconv.converters.tflite.model import Layer, Model
from mconv.converters.tflite.ops.control import expose_states
from mconv.errors import Unsupported
from mconv.ir.graph import Graph, Value
from mconv.support.selection import Selection


class TfliteReader(ListReader[Layer, Importer]):
    format = "tflite"

    def __init__(self, path: Path, selection: Selection) -> None:
        super().__init__(path, path, selection)
        self.model = Model(path)
        self.main = main = self.model.graphs[0]
        self.take(main.layers, {at: each.port() for at, each in enumerate(main.tensors)}, main.inputs, main.outputs)
        if len(signatures := self.model.stated.signatureDefs or ()) > 1:
            self.notes.append(f"{path.name} has {len(signatures)} signatures, of which mconv converts the first graph")

    def files(self) -> list[Path]:
        return [self.path]

    def weight_count(self) -> int:
        tensors = (tensor for graph in self.model.graphs for tensor in graph.tensors)
        return sum(math.prod(tensor.stated.shape) for tensor in tensors if self.model.place_of(tensor)[1])

    def importer(self, graph: Graph) -> Importer:
        return Importer(graph, self.model, self.form)

    def require_supported(self, layer: Layer) -> None:
        require_supported(layer)

    def stored_value(self, b: Importer, number: int) -> Value | None:
        return b.stored_value(self.main.tensors[number])

    def read_layer(self, b: Importer, layer: Layer, inputs: list[Value | None]) -> Sequence[Value]:
        return b.read_layer(layer, inputs)

    def from_port(self, b: Importer, number: int, value: Value) -> Value:
        self._describe(b, number)
        return b.real(value, self.main.tensors[number])

    def to_port(self, b: Importer, number: int, value: Value) -> Value:
        self._describe(b, number)
        return b.stored(value, self.main.tensors[number])

    def _describe(self, b: Importer, number: int) -> None:
        tensor = self.main.tensors[number]
        if tensor.dtype in ("int4", "bfloat16"):
            raise Unsupported(f"mconv does not handle inputs and outputs of the type {tensor.dtype}")
        if (found := tensor.scales) and len(found.scales) == 1:
            b.graph.description.quantized_ports[tensor.name] = found.scales[0], found.zero_points[0]

    def finish(self, b: Importer) -> None:
        expose_states(b)
