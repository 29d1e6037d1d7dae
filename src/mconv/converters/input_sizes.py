"""The constraints on a model's dynamic input sizes, found by building its graph again until no new one appears."""

from __future__ import annotations

import copy
import math
import shlex
from collections.abc import Mapping
from typing import ClassVar, Protocol

from mconv.analysis.batch_axis import mixing_node
from mconv.analysis.empty_sizes import never_empty
from mconv.analysis.sizing import forced_sizes, growing_symbols, stated_bounds
from mconv.analysis.state import decoder_sizes, find_decoder, find_visible_state
from mconv.converters.obstacles import Obstacles
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError
from mconv.ir import dims, ops
from mconv.ir.description import PortInfo
from mconv.ir.dims import Atom, Dim
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Origin
from mconv.ir.node import Node
from mconv.support.notes import collected_notes
from mconv.support.selection import StatedShape, name_and_bounds
from mconv.support.wording import alternatives

_MAX_ROUNDS = 12
_MAX_BATCH = 2**24
# These are refused at any batch size, and that refusal names the tensors at which to cut the model.
_SIZED_BY_DATA = (ops.NonMaxSuppression, ops.NonZero, ops.Measure)


class Source(Protocol):
    """The part of a `Reader` that this module needs."""

    format: ClassVar[str]
    stated: dict[str, StatedShape]

    def origins(self) -> list[Origin]: ...

    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]: ...

    def fallback_sizes(self, graph: Graph, obstacles: Obstacles) -> dict[str, Dim]: ...


class SizedGraph:
    """The latest graph of a source, and the `sizes` that stand in it for symbols of the inputs."""

    def __init__(self, source: Source, sizes: Mapping[str, Dim]) -> None:
        self.source, self.sizes = source, dict(sizes)
        self.notes: list[str] = []
        self.advice = ""
        self._build()

    def _build(self) -> None:
        with collected_notes() as self.graph_notes:
            self.graph, self.obstacles = self.source.build_graph(self.sizes)
        for name, shape in self.source.stated.items():
            info = self.graph.description.ports.setdefault(name, PortInfo())
            info.bounds = [name_and_bounds(size)[1] for size in shape]
        if narrower := self._within_stated_bounds():
            self._apply(narrower)
            return
        find_visible_state(self.graph, initial_length=int(not FORMATS[self.source.format].has_empty_tensors))
        self.graph.decoder = find_decoder(self.graph)

    def _within_stated_bounds(self) -> dict[str, Dim]:
        """New symbols for those that reach beyond the bounds of an axis on which they stand."""
        stated, narrower = stated_bounds(self.graph), dict[str, Dim]()
        for atom in dims.symbol_atoms([value.shape for value in self.graph.inputs]):
            least, most = stated.get(atom.name, (0, math.inf))
            if least > most:
                message = f"the size {atom.name} must be at least {least} on one input, and at most {most} on another"
                raise ModelError(message, "give both the same bounds with --input-shape")
            low, high = max(atom.low, least), min(atom.high, most)
            if low <= high and (low, high) != (atom.low, atom.high):
                narrower[atom.name] = dims.symbol(atom.name, low, high)
        return narrower

    def _merged_sizes(self, more: Mapping[str, Dim]) -> dict[str, Dim]:
        return {**more, **{name: dims.substitute(size, more) for name, size in self.sizes.items()}}

    def _apply(self, more: Mapping[str, Dim]) -> None:
        self.sizes = self._merged_sizes(more)
        self._build()

    def _input_symbols(self) -> list[Atom]:
        atoms = dims.symbol_atoms([value.shape for value in self.graph.inputs])
        caches = growing_symbols(self.graph)
        return sorted((atom for atom in atoms if atom.name not in caches), key=lambda atom: atom.name)

    def tie_decoder_sizes(self, is_one_sample: bool) -> None:
        """Exporters leave each size of a decoder free, although it works only where they agree."""
        decoder = self.graph.decoder
        if decoder is None:
            return
        sizes = decoder_sizes(self.graph, decoder, is_one_sample)
        batch = next(value.shape[0] for value in self.graph.inputs if value.name == decoder.tokens)
        if is_one_sample and (name := dims.name_of(batch)):
            sizes = {symbol: dims.substitute(size, {name: 1}) for symbol, size in sizes.items()} | {name: 1}
        self._apply(sizes)

    def fix_forced_sizes(self) -> None:
        for _ in range(_MAX_ROUNDS):
            more = forced_sizes(self.graph) or self.source.fallback_sizes(self.graph, self.obstacles)
            if not more:
                break
            self._apply(more)

    def allow_empty(self) -> None:
        """Lets each size be 0, unless the model cannot run then. Readers take every size for 1 or more."""
        names = self._possibly_empty()
        if not names or self.obstacles or self.graph.decoder:  # attention needs tokens
            return
        trial = self._with_empty(names)
        if trial.obstacles:  # some of the sizes may still do
            possible = {name for name in names if not self._with_empty({name}).obstacles}
            trial = self._with_empty(possible)
            if trial.obstacles:
                possible, trial = set(), self
            if unconverted := names - possible - never_empty(self.graph, names):
                self._refuse_empty(unconverted)
                return
            names = possible
        if needed := never_empty(trial.graph, names):
            trial = self._with_empty(names - needed)
        self.graph, self.obstacles, self.sizes = trial.graph, trial.obstacles, trial.sizes
        self.graph_notes = trial.graph_notes

    def _refuse_empty(self, names: set[str]) -> None:
        for obstacle in (
            self._with_empty(names).obstacles.found or self._with_empty(self._possibly_empty()).obstacles.found
        ):
            self.obstacles.add(obstacle.place, f"{obstacle.reason}, where {alternatives(sorted(names))} may be 0")
        self.obstacles.need_shapes = True
        shapes = [
            f"{value.name}=" + ",".join(f"{size}:1.." if str(size) in names else str(size) for size in value.shape)
            for value in self.graph.inputs
            if names & dims.symbols_in(value.shape)
        ]
        flags = shlex.join(word for shape in shapes for word in ("--input-shape", shape))
        self.advice = f"state that no input is empty, with {flags}"

    def _possibly_empty(self) -> set[str]:
        excluded = {name for name, (low, _) in stated_bounds(self.graph).items() if low}
        return {atom.name for atom in self._input_symbols() if atom.low == 1} - excluded

    def _with_empty(self, names: set[str]) -> SizedGraph:
        if not names:
            return self
        atoms = [atom for atom in self._input_symbols() if atom.name in names]
        return self._trial({atom.name: dims.symbol(atom.name, 0, atom.high) for atom in atoms})

    def _trial(self, more: Mapping[str, Dim]) -> SizedGraph:
        # On a copy, as a source remembers the shapes of its latest graph.
        return SizedGraph(copy.copy(self.source), self._merged_sizes(more))

    def fit_to_one_sample(self) -> None:
        """Makes a batch 1, and every size at least 1."""
        may_be_empty = [atom for atom in self._input_symbols() if atom.low < 1]
        if may_be_empty:
            self._apply({atom.name: dims.symbol(atom.name, 1, atom.high) for atom in may_be_empty})
        for _ in range(_MAX_ROUNDS):
            if not (more := forced_sizes(self.graph) or self._batches_of_all_inputs()):
                break
            self._apply(more)
        if not self.obstacles:
            for name in first_axes(self.graph):
                if node := mixing_node(self.graph, name):
                    self.notes.append(f"{no_batch(name, node)}, so the axis stays")
            self._note_dropped_branches()

    def _batches_of_all_inputs(self) -> dict[str, Dim]:
        """The batches, each as 1. Sizes that broadcast against a batch are that batch too, or are 1 already."""
        tied = self
        for _ in range(_MAX_ROUNDS):
            if not first_axes(tied.graph) or not (more := forced_sizes(tied.graph, unify_broadcasts=True)):
                break
            tied = tied._trial(more)
        batches = tied._batches()
        return batches | {name: 1 for name, size in tied.sizes.items() if dims.name_of(size) in batches}

    def _batches(self) -> dict[str, Dim]:
        """The first axes that can be run entry by entry, each as 1."""
        names = first_axes(self.graph)
        batches = [name for name in names if self._is_batch(name)]
        if names and not batches:
            # Some exporters end an open slice at a billion, and a Squeeze without axes has no one rank around 1.
            low = 2 if self.obstacles else 1
            trial = self._trial({name: dims.symbol(name, low, _MAX_BATCH) for name in names})
            batches = [name for name in names if trial._is_batch(name)]
        if not batches:
            batches = [name for name in names if self._shares_only_quantization(name)]
        return dict.fromkeys(batches, 1)

    def _is_batch(self, name: str) -> bool:
        # What follows an obstacle is unknown. DetectionOutput only wants a fixed batch: it takes image by image.
        if not all(isinstance(place, Origin) and place.kind == "DetectionOutput" for place in self.obstacles.places):
            return False
        results = [*(output.value for output in self.graph.outputs), *self.obstacles.frontier]
        node = mixing_node(self.graph, name, results)
        return node is None or isinstance(node, _SIZED_BY_DATA)

    def _shares_only_quantization(self, name: str) -> bool:
        """Whether the samples meet only in the range of a dynamic quantiser. One sample's own range is the finer."""
        if self.obstacles or self.graph.compute_precision != "int8":
            return False
        are_floats = all(is_float(output.value.dtype) and output.value.rank for output in self.graph.outputs)
        return are_floats and not mixing_node(self.graph, name, ignore_quantizers=True)

    def _note_dropped_branches(self) -> None:
        if not any(origin.kind == "If" for origin in self.source.origins()):
            return
        kept = {node.origins for node in self.graph.walk() if isinstance(node, ops.If)}
        trial = self._with_empty(self._possibly_empty())
        for node in trial.graph.walk():
            if isinstance(node, ops.If) and node.origins not in kept:
                self.notes.append(
                    f"{node.origins[-1]} loses its branch for an empty input, which the target cannot get"
                )


def first_axes(graph: Graph) -> list[str]:
    """The dynamic sizes that come first in an input of several axes."""
    names = [dims.name_of(value.shape[0]) for value in graph.inputs if value.rank > 1]
    return [name for name in dict.fromkeys(names) if name and name not in growing_symbols(graph)]


def no_batch(name: str, node: Node) -> str:
    return f"the first axis {name} is not known to be a batch: {node.origins[-1]} may relate its entries to each other"
