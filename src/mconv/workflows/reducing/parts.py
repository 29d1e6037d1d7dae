"""The tensors at which a model can be cut, and the part that lies between some of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mconv.checker.locate.sketches import Sketch
from mconv.converters.cutter import Span
from mconv.results.checks import FirstDifference
from mconv.results.conversions import Port
from mconv.workflows.reducing.models import Side


@dataclass(frozen=True)
class Point:
    """A tensor of the source and, where two files are cut, the one that stands for it in the target."""

    ports: tuple[Port, ...]
    can_start: bool = True
    # False if the two are known to match, so that a part which ends here shows nothing.
    may_differ: bool = True
    # No run has shown that the two are meant to be the same.
    is_guess: bool = False


@dataclass(frozen=True)
class Part:
    """`spans` has the layers of each side."""

    inputs: tuple[Point, ...]
    outputs: tuple[Point, ...]
    spans: Sequence[Span] = field(compare=False)

    def ports(self, side: int) -> tuple[list[Port], list[Port]]:
        return [point.ports[side] for point in self.inputs], [point.ports[side] for point in self.outputs]

    def layer_names(self, side: int) -> list[str]:
        return [layer.name for layer in self.spans[side].computing_layers()] if side < len(self.spans) else []


@dataclass(frozen=True)
class Outline:
    """The `points` of the source, or of both sides, in the order of computing. `suspects` are positions among them."""

    sides: Sequence[Side]
    points: Sequence[Point]
    suspects: Sequence[int]

    @property
    def inputs(self) -> list[Point]:
        return [*map(Point, zip(*(side.inputs for side in self.sides)))]

    def part(self, chosen: Collection[int]) -> Part:
        """The layers that compute the chosen points, from the nearest other ones."""
        inner = {self.points[at] for at in chosen}
        while True:
            starts = [*self.inputs, *(point for point in self.points if point.can_start and point not in inner)]
            spans = self._spans(starts, inner)
            made = [{name for layer in span.layers for name in layer.outputs} for span in spans]
            if not (siblings := _named_in(starts[len(self.inputs) :], made)):
                break
            inner.update(siblings)  # a layer with several results gives all of them
        used = [{name for layer in span.layers for name in layer.inputs} for span in spans]
        ends = {self.points[at] for at in chosen}.difference(_named_in(self.points, used))
        outputs = [point for point in self.points if point in ends]
        spans = self._spans(starts, outputs)
        return Part(tuple(_named_in(starts, [span.inputs for span in spans])), tuple(outputs), spans)

    def _spans(self, starts: Collection[Point], ends: Collection[Point]) -> list[Span]:
        return [
            side.cutter.span({point.ports[at].name for point in starts}, [point.ports[at].name for point in ends])
            for at, side in enumerate(self.sides)
        ]


def _named_in(points: Sequence[Point], names: Sequence[Collection[str]]) -> list[Point]:
    """The points that are among the names of either side."""
    return [point for point in points if any(port.name in own for port, own in zip(point.ports, names))]


def outline_of_source(source: Side, trace: Sequence[Sketch], first: FirstDifference | None) -> Outline:
    """For a conversion, which makes the target of any part by itself."""
    ports = {port.name: port for port in map(source.port, trace) if port and port.name in source.data}
    points = [Point((port,), can_start="float" in port.dtype) for port in ports.values()]
    layers = first.source_layers if first else ()
    suspects = [at for at, name in enumerate(ports) if source.cutter.producers[name].name in layers]
    return Outline([source], points, suspects)
