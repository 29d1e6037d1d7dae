"""The base class of cutters, which copy some layers of a file into a new file of the same format.

A cutter builds no graph and interprets no layer, so a part keeps a fault that a reader or a writer would hide.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mconv.results.conversions import Port


class CannotCut(Exception):
    """These layers cannot stand in a file of their own."""


@dataclass(frozen=True, eq=False)
class FileLayer:
    """A layer as the file has it. Its tensors go by names that are unique in the file."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    # It only hands its input to several layers, as ncnn's Split does.
    is_fork: bool = False
    reads_only_sizes: bool = False


class Span(NamedTuple):
    """The layers that compute some tensors, in order, and the tensors at which they start."""

    layers: list[FileLayer]
    inputs: set[str]

    def computing_layers(self) -> list[FileLayer]:
        """Without forks, and without weights and what unpacks them."""
        varying, found = set(self.inputs), []
        for layer in self.layers:
            if not varying.isdisjoint(layer.inputs):
                varying.update(layer.outputs)
                found.append(layer)
        return [layer for layer in found if not layer.is_fork]


class Cutter(ABC):
    """`layers` are in an order in which they can be computed, and lack those that stand for the `inputs`."""

    def __init__(self, layers: Sequence[FileLayer], inputs: Collection[str]) -> None:
        self.layers, self.inputs = layers, inputs
        self.producers = {name: layer for layer in reversed(layers) for name in layer.outputs}
        self.positions = {layer: at for at, layer in enumerate(layers)}

    def tensor(self, names: Iterable[str]) -> str | None:
        """The tensor that its runtime knows by these names."""
        return next((name for name in names if name in self.producers or name in self.inputs), None)

    def before_forks(self, name: str) -> str:
        while (layer := self.producers.get(name)) and layer.is_fork:
            name = layer.inputs[0]
        return name

    def span(self, given: Container[str], outputs: Iterable[str]) -> Span:
        """What `outputs` need, back to tensors that are `given` or are inputs of the file."""
        layers, inputs, waiting = set(), set(), list(outputs)
        while waiting:
            name = waiting.pop()
            if name in given or name in self.inputs:
                inputs.add(name)
            elif (layer := self.producers.get(name)) and layer not in layers:
                layers.add(layer)
                waiting += layer.inputs
        return Span(sorted(layers, key=self.positions.__getitem__), inputs)

    def save(self, path: Path, inputs: Sequence[Port], outputs: Sequence[Port]) -> list[Path]:
        """Writes the part between these tensors, and returns its files. `inputs` have fixed sizes."""
        given = {port.name for port in inputs}
        span = self.span(given, [port.name for port in outputs])
        if lacking := span.inputs - given:
            raise CannotCut(f'nothing feeds "{min(lacking)}"')
        if twice := given & {name for layer in span.layers for name in layer.outputs}:
            raise CannotCut(f'"{min(twice)}" would be both fed and computed')
        return self._write(path, span.layers, inputs, outputs)

    @abstractmethod
    def _write(
        self, path: Path, layers: Sequence[FileLayer], inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> list[Path]: ...


def read_range(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)
