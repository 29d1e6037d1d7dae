"""What every reader offers, and the steps of reading that do not depend on the format."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from mconv.converters.input_sizes import Lowering
from mconv.converters.obstacles import Obstacles
from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Graph, Origin
from mconv.results import Obstacle, Port
from mconv.support import limits
from mconv.support.selection import Selection

_AXIS_NAMES = {1: "L", 2: "NL", 3: "NLC", 4: "NCHW", 5: "NCDHW"}


class Reader(ABC):
    """A parsed model file, which can be lowered into the shared IR."""

    format: ClassVar[str]
    has_batch_axis: ClassVar[bool] = True

    def __init__(self, path: Path, weights: Path, selection: Selection) -> None:
        self.path, self.weights, self.selection = path, weights, selection
        self.notes: list[str] = []
        self.target = ""

    @abstractmethod
    def origins(self) -> list[Origin]:
        """All its layers."""

    @abstractmethod
    def layer_outputs(self) -> list[list[Port]]:
        """For each of its layers, what the latest lowering found out, or else what the file states."""

    @abstractmethod
    def weight_count(self) -> int: ...

    @abstractmethod
    def stated_ports(self) -> tuple[list[Port], list[Port]]:
        """Inputs and outputs, as far as the file itself describes them."""

    @abstractmethod
    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]:
        """One pass over the layers, with `sizes` in the place of some input symbols."""

    def files(self) -> list[Path]:
        return [self.path, self.weights]

    def screen(self, target: str) -> list[Obstacle] | None:
        """What stands in the way of `target` by op type alone, for a model that cannot be lowered."""
        return None

    def fallback_sizes(self, graph: Graph, obstacles: Obstacles) -> dict[str, Dim]:
        """Sizes to fix although nothing forces them to one value."""
        return {}

    def advice(self, obstacles: Obstacles) -> str:
        return ""

    def read(self, target: str = "", given: Mapping[str, Dim] | None = None) -> Graph:
        """The graph for a target format. `given` are sizes for the symbols of the inputs."""
        self.target = target
        lowering = Lowering(self, given or {})
        if target == "ncnn" and self.has_batch_axis:
            lowering.fit_to_ncnn()
        else:
            lowering.fix_forced_sizes()
            if self.has_batch_axis and given is None:
                lowering.allow_empty()
        graph, obstacles = lowering.graph, lowering.obstacles
        if obstacles:
            count = len(obstacles.found)
            summary = f"{count} of {len(self.origins())} layers {'stands' if count == 1 else 'stand'} in the way"
            raise obstacles.error(f"{self.path.name} cannot be converted: {summary}", self.advice(obstacles))
        graph.notes[:0] = self.notes + lowering.notes
        return graph


@cache
def require_inputs(handler: Callable[..., Any], count: int) -> None:
    """A handler's signature, after the builder and the layer, says how many inputs the layer may have."""
    try:
        inspect.signature(handler).bind(*range(2 + count))
    except TypeError:
        raise Unsupported(f"mconv does not know it with {count} inputs") from None


def axis_names(stated: Sequence[int | str], index: int) -> list[str]:
    """Names for the sizes of a model's input number `index`, where the file gives them none."""
    limits.axes(len(stated))
    is_channels_last = len(stated) == 4 and str(stated[3]) in ("1", "3", "4") and not str(stated[1]).isdigit()
    letters = (
        "NHWC" if is_channels_last else _AXIS_NAMES.get(len(stated)) or [f"D{axis}_" for axis in range(len(stated))]
    )
    return [f"{letter}{index or ''}" for letter in letters]


def input_shape(stated: Sequence[Dim | str], default_names: Sequence[str], sizes: Mapping[str, Dim]) -> Shape:
    """A shape whose strings have become symbols."""
    named = [
        dims.symbol(default if dim == "?" else dim) if isinstance(dim, str) else dim
        for dim, default in zip(stated, default_names, strict=True)
    ]
    return tuple(dims.substitute(dim, sizes) for dim in named)


def port(name: str, shape: Sequence[Dim], dtype: str) -> Port:
    def shown(dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else "?" if "#" in str(dim) else str(dim)

    return Port(name, tuple(map(shown, shape)), dtype)


def own_ports(graph: Graph, source_format: str) -> tuple[list[Port], list[str]]:
    """The inputs and outputs of the file that `graph` was read from, where states are not among them."""
    first, inputs = int(source_format == "ncnn"), graph.inputs[: len(graph.inputs) - graph.states]
    ports = [port(value.name, value.shape[first:], value.dtype) for value in inputs]
    return ports, [output.name for output in graph.outputs[: len(graph.outputs) - graph.states]]
