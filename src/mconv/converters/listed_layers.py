"""The base class of readers whose files list layers in an order in which they can run, over numbered tensors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mconv.converters.obstacles import Obstacles
from mconv.converters.reader import Reader, axis_names, input_shape, port
from mconv.errors import ModelError, NeedsShape, Unsupported
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.results.conversions import Port
from mconv.support.selection import require_name


@dataclass(frozen=True, eq=False)
class ListedLayer:
    """An input that is left out is None. A layer without outputs is there for its effect, and always runs."""

    origin: Origin
    inputs: Sequence[int | None]
    outputs: Sequence[int]


_Layer = TypeVar("_Layer", bound=ListedLayer)
_Importer = TypeVar("_Importer", bound=Builder)


class ListReader(Reader, Generic[_Layer, _Importer]):
    def take(
        self, layers: Sequence[_Layer], tensors: Mapping[int, Port], inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        """Keeps what the selection needs of the file's graph. The names of the `tensors` are unique."""
        self.layers, self.tensors, self.values = layers, tensors, dict[int, Value]()
        numbers = {tensor.name: number for number, tensor in tensors.items()}
        for name in (*self.selection.inputs, *self.selection.outputs):
            require_name(name, numbers, "tensor")
        given = [numbers[name] for name in self.selection.inputs]
        self.outputs = [numbers[name] for name in self.selection.outputs] or outputs
        if not self.outputs:
            raise ModelError(f"{self.path} has no outputs", "export the model again")
        wanted, self.needed = set[int | None](self.outputs), list[_Layer]()
        for layer in reversed(layers):
            if not layer.outputs or any(each in wanted and each not in given for each in layer.outputs):
                self.needed.append(layer)
                wanted.update(layer.inputs)
        self.needed.reverse()
        self.inputs = [*given, *(each for each in inputs if each not in given and (each in wanted or not given))]
        self.stated = self.selection.shapes_of([tensors[number].name for number in self.inputs])

    @abstractmethod
    def importer(self, graph: Graph) -> _Importer: ...

    @abstractmethod
    def require_supported(self, layer: _Layer) -> None: ...

    @abstractmethod
    def stored_value(self, b: _Importer, number: int) -> Value | None:
        """The content of a tensor that no layer computes, if the file has one."""

    @abstractmethod
    def read_layer(self, b: _Importer, layer: _Layer, inputs: list[Value | None]) -> Sequence[Value | None]:
        """A result is None if it cannot be computed."""

    def from_port(self, b: _Importer, number: int, value: Value) -> Value:
        return value

    def to_port(self, b: _Importer, number: int, value: Value) -> Value:
        return value

    def finish(self, b: _Importer) -> None:
        return

    def origins(self) -> list[Origin]:
        return [layer.origin for layer in self.layers]

    def stated_ports(self) -> tuple[list[Port], list[Port]]:
        return [self.tensors[number] for number in self.inputs], [self.tensors[number] for number in self.outputs]

    def layer_outputs(self) -> list[list[Port]]:
        def described(number: int) -> Port:
            stated, value = self.tensors[number], self.values.get(number)
            return port(stated.name, value.shape, stated.dtype) if value else stated

        return [[*map(described, layer.outputs)] for layer in self.layers]

    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]:
        graph, obstacles, self.values = Graph(), Obstacles(), {}
        b, computed = self.importer(graph), {*self.inputs, *(each for layer in self.needed for each in layer.outputs)}
        b.keeps_loops = self.form.keeps_loops
        for index, number in enumerate(self.inputs):
            tensor = self.tensors[number]
            b.origins = (Origin("input", tensor.name, "Input"),)
            with obstacles.at(f'input "{tensor.name}"'):
                if (stated := self.stated.get(tensor.name, tensor.shape)) is None:
                    raise NeedsShape("the file does not state its rank")
                value = Value(input_shape(stated, axis_names(stated, index), sizes), tensor.dtype, tensor.name)
                self.values[number] = self.from_port(b, number, self.add_input(b, value))
        failed = set(self.inputs) - self.values.keys()
        for layer in self.needed:
            b.origins = (layer.origin,)
            with obstacles.at(layer.origin):
                self.require_supported(layer)
                if failed.isdisjoint(layer.inputs):
                    inputs = [None if each is None else self._value(b, each, computed) for each in layer.inputs]
                    for number, result in zip(layer.outputs, self.read_layer(b, layer, inputs)):
                        if result:
                            result.name = result.name or self.tensors[number].name
                            self.values.setdefault(number, result)
                    continue
            failed.update(layer.outputs)
            obstacles.stop_at(self.values.get(each) for each in layer.inputs if each is not None)
        for number in (number for number in self.outputs if number not in failed):
            name = self.tensors[number].name
            with obstacles.at(f'output "{name}"'):
                graph.outputs.append(Output(name, self.to_port(b, number, self._value(b, number, computed))))
                obstacles.stop_at([self.values[number]])
        self.finish(b)
        return graph, obstacles

    def _value(self, b: _Importer, number: int, computed: set[int]) -> Value:
        if number not in self.values:
            if number in computed or not (stored := self.stored_value(b, number)):
                raise Unsupported(f'mconv cannot compute the tensor "{self.tensors[number].name}" that it needs')
            self.values[number] = stored
        return self.values[number]
