"""Finds the options with which a refused model converts. Each is tried before it is offered."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mconv.analysis.liveness import needed_nodes
from mconv.analysis.size_search import SizeFinder
from mconv.analysis.uses import link_consumers
from mconv.converters.dispatch import form_for, open_reader
from mconv.converters.obstacles import Refusal
from mconv.converters.profile import Profile
from mconv.converters.reader import Reader
from mconv.converters.registry import FORMATS, TARGETS
from mconv.errors import ModelError
from mconv.ir import dims, ops
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.options.checking import value_ranges
from mconv.support.selection import StatedShape
from mconv.support.wording import alternatives
from mconv.workflows.conversion.optimizing import optimize
from mconv.workflows.conversion.options import ConversionOptions
from mconv.workflows.conversion.writing import prepare_or_refuse
from mconv.workflows.retries import Retries

_MAX_SECONDS = 10  # of computing, after which no further trial starts
_MAX_ROUNDS = 3  # a cut may show the next obstacle
_MAX_OUTPUTS = 16
_MAX_SHAPES = 8
_MAX_SETTING_SIZE = 4  # elements
_REORDERING = (ops.Transpose, ops.Reshape, ops.Slice, ops.Gather, ops.Cast)
_MAX_INPUTS = (4, 2, 1)  # a wide cut keeps more of the model, and a narrow one is likelier to work
# Round sizes for images and for sequences, in the first and in the second trial.
_PICTURE_SIZES, _SEQUENCE_SIZES = ((224, 256, 320), (640, 512)), ((128, 256, 512), (16000, 2048))

_NO_WAY = (
    "mconv found no cut, input size or other target that gets around this; "
    "`mconv inspect --layers` lists the tensors, at which --output-tensor and --input-tensor cut"
)


@dataclass(frozen=True)
class _Change:
    """Options that take the place of the user's own, where they are set. `inputs` are added to those."""

    shapes: Mapping[str, StatedShape] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    profile: Profile | None = None
    drops_shapes: bool = False
    ranges: Mapping[str, str] = field(default_factory=dict)
    # The inputs that become the constant 1.
    fixed: Sequence[str] = ()

    def __str__(self) -> str:
        words = [word for name in self.inputs for word in ("--input-tensor", name)]
        words += [word for name, ends in self.ranges.items() for word in ("--input-range", f"{name}={ends}")]
        words += [word for name in self.fixed for word in ("--fix-input", f"{name}=1")]
        for name, shape in self.shapes.items():
            words += ["--input-shape", f"{name}={','.join(map(str, shape))}"]
        return shlex.join(words + [word for name in self.outputs for word in ("--output-tensor", name)])


def with_hints(refusal: Refusal, model: Reader, options: ConversionOptions) -> ModelError:
    """The refusal with a hint that has been tried."""
    ways = [refusal.advice] if refusal.advice else []
    Retries().attempt(lambda: ways.extend(_Search(refusal, model, options).ways()))
    return ModelError(refusal.message, "; or ".join(ways) or _NO_WAY, refusal.obstacles)


class _Search:
    def __init__(self, refusal: Refusal, model: Reader, options: ConversionOptions) -> None:
        self.refusal, self.model, self.options = refusal, model, options
        self.input_names = [port.name for port in model.stated_ports()[0]]
        self.retries = Retries(seconds=_MAX_SECONDS, clock=time.thread_time)

    def attempt(self, change: _Change) -> Graph | Refusal | None:
        """The graph if it converts. None if it fails in another way, or if the time is up."""
        return self.retries.attempt(lambda: self._prepared(change))

    def _prepared(self, change: _Change) -> Graph | Refusal:
        given = self.options.selection
        selection = replace(
            given,
            shapes={} if change.drops_shapes else change.shapes or given.shapes,
            inputs=[*given.inputs, *change.inputs],
            outputs=change.outputs or given.outputs,
            fixed={**given.fixed, **dict.fromkeys(change.fixed, np.ones(1, "int64"))},
        )
        checking, profile = self.options.checking.copy(), change.profile or self.options.profile
        if change.ranges:
            stated = {name or self.input_names[0]: ends for name, ends in value_ranges(checking).items()}
            checking["input_ranges"] = {**stated, **change.ranges}
        options = replace(self.options, selection=selection, profile=profile, checking=checking)
        try:
            model = open_reader(self.model.path, FORMATS[self.model.format], selection)
            graph = optimize(model.read(form_for(model, profile)), model, options)
            return prepare_or_refuse(graph, options, model.path.name, 0).graph
        except Refusal as refusal:
            return refusal

    def ways(self) -> Iterator[str]:
        if self.options.profile.precision == "int8" and isinstance(own := self.attempt(_Change()), Refusal):
            self.refusal = own  # the graph for the calibration has other outputs
        refusal, profile, given = self.refusal, self.options.profile, self.options.selection
        them = "it" if len(refusal.obstacles) == 1 else "them"
        if profile.opset and isinstance(self.attempt(_Change(profile=replace(profile, opset=None))), Graph):
            yield "leave out --opset"
            return
        may_misfit = given.shapes and not refusal.is_read and not refusal.needs_shapes
        if may_misfit and isinstance(own := self.attempt(_Change(drops_shapes=True)), Graph):
            shapes = " and ".join(f'"{value.name}" as {list(value.shape)}' for value in own.inputs[:_MAX_SHAPES])
            yield f"correct --input-shape, or leave it out; the model takes {shapes}"
            return
        release = refusal.needed_release
        if release and isinstance(self.attempt(_Change(profile=replace(profile, layers_of=release))), Graph):
            yield f"the first release that would do is --ncnn-release {release}"
        if refusal.safe_ranges and isinstance(self.attempt(ranged := _Change(ranges=refusal.safe_ranges)), Graph):
            yield f"state the values that the model is fed, for example with {ranged}"
        if len(refusal.graph.inputs) < len(self.input_names) and refusal.needs_shapes:
            yield "state the shapes of the inputs with --input-shape"  # without a rank, there is nothing to try
        if fixed := next((each for each in self.fixed_inputs() if isinstance(self.attempt(each), Graph)), None):
            yield f"give an input the one value that you use, as in {fixed}"
        start, latest = _Change(), refusal
        for change in self.fixed_sizes():
            result = self.attempt(change)
            if isinstance(result, Graph):
                yield f"fix the sizes, for example with {change}{_instead(bool(given.shapes), False)}"
                break
            if result and refusal.needs_shapes and not result.needs_shapes:  # they help, but are not enough
                start, latest = change, result
                break
        if head := self.head(start, latest):
            yield f"stop before {them} with {head}{_instead(bool(head.shapes and given.shapes), bool(given.outputs))}"
        if refusal.is_read and (targets := self.other_targets()):
            yield f"convert it to {alternatives(targets)}"
        if tail := self.tail():
            yield f"start after {them} with {tail}{_instead(bool(given.shapes), False)}"

    def fixed_inputs(self) -> list[_Change]:
        """For settings, such as a ratio or a rate: each by itself, and then all."""
        graph = self.refusal.graph
        states = {state.input for state in graph.state}
        own = [value for value in graph.inputs if value.name in self.input_names and value.name not in states]
        names = [value.name for value in own if dims.at_most(dims.product(value.shape), _MAX_SETTING_SIZE)]
        choices = dict.fromkeys([*((name,) for name in names[:_MAX_ROUNDS]), tuple(names)])
        return [_Change(fixed=chosen) for chosen in choices if 0 < len(chosen) < len(own)]

    def fixed_sizes(self) -> Iterator[_Change]:
        graph = self.refusal.graph
        dynamic = [
            value for value in graph.inputs if value.name in self.input_names and not dims.is_static(value.shape)
        ]
        for sizes in _RoundSizes(graph).trials() if dynamic else ():
            shapes = {value.name: dims.evaluate(value.shape, sizes) for value in dynamic}
            # A cache starts empty, which no shape can state.
            if shapes := {name: shape for name, shape in shapes.items() if 0 not in shape}:
                yield _Change(self.options.selection.shapes_of(self.input_names) | shapes)

    def head(self, change: _Change, refusal: Refusal) -> _Change | None:
        """A cut that keeps what comes before the obstacles."""
        for _ in range(_MAX_ROUNDS):
            names = _names_at_or_before(_narrowest(refusal.graph, refusal.frontier))
            if len(names) > _MAX_OUTPUTS and refusal.is_read:
                names = _names_at_or_before(_needed_around_obstacles(refusal))
            if not 0 < len(names) <= _MAX_OUTPUTS or names == change.outputs:
                break
            change = replace(change, outputs=names)
            result = self.attempt(change)
            if not isinstance(result, Refusal):
                return change if result else None
            refusal = result
        return None

    def other_targets(self) -> list[str]:
        others = [each for each in TARGETS.values() if each.key not in (self.model.format, self.options.profile.format)]
        profile = replace(self.options.profile, opset=None, layers_of=None)
        changes = {each.name: _Change(profile=replace(profile, format=each.key)) for each in others}
        return [name for name, change in changes.items() if isinstance(self.attempt(change), Graph)]

    def tail(self) -> _Change | None:
        """A cut that keeps what comes after the obstacles, if that has weights."""
        cuts = _narrow_places(self.refusal) if self.refusal.is_read else [self.results_of_obstacles()]
        for shapes in cuts:
            if not shapes or not all(name.isprintable() for name in shapes):
                continue
            graph = self.attempt(_Change(shapes, list(shapes)))
            if isinstance(graph, Graph) and any(isinstance(node, ops.WeightedLayer) for node in graph.walk()):
                link_consumers(graph)
                used = [value.name for value in graph.inputs if value.name in shapes and value.consumers]
                return _Change({name: shapes[name] for name in used}, used)
        return None

    def results_of_obstacles(self) -> dict[str, StatedShape]:
        """The results of the last layer that cannot be read, as far as the file describes them."""
        place = self.refusal.obstacles[-1].place
        layers = zip(self.model.origins(), self.model.layer_outputs())
        ports = next((ports for origin, ports in layers if str(origin) == place), [])
        return {port.name: _as_option(port.shape) for port in ports if port.shape and port.dtype == "float32"}


class _RoundSizes(SizeFinder):
    def candidates(self, name: str, chosen: Mapping[str, int], trial: int) -> Sequence[int]:
        usual = super().candidates(name, chosen, 0)
        if name in self.graph.size_hints or usual[:1] in ([0], [1]):  # a stated size, a cache or a batch
            return usual
        value = next(value for value in self.graph.inputs if name in map(dims.name_of, value.shape))
        low, high = dims.bounds(next(size for size in value.shape if dims.name_of(size) == name))
        preferred = (_PICTURE_SIZES if value.rank >= 4 else _SEQUENCE_SIZES)[trial]
        return [*(size for size in preferred if low <= size <= high), *usual]


def _instead(of_shapes: bool, of_outputs: bool) -> str:
    """The remark that some of the user's own options must go."""
    flags = [flag for flag, goes in (("--input-shape", of_shapes), ("--output-tensor", of_outputs)) if goes]
    return f" in place of your {' and '.join(flags)}" if flags else ""


def _as_option(shape: Iterable[object]) -> StatedShape:
    return tuple(size if isinstance(size, int) else "?" for size in shape)


def _is_data(value: Value) -> bool:
    return value.const is None and value.sizes is None and value.producer is not None


def _names_at_or_before(values: Sequence[Value]) -> list[str]:
    names: dict[str, None] = {}
    worklist, seen = list(values)[::-1], set()
    while worklist:
        value = worklist.pop()
        if value in seen or not value.producer or not _is_data(value):
            continue
        seen.add(value)
        if value.name and value.name.isprintable():
            names[value.name] = None
        else:  # no command can name it, so the cut must come earlier
            worklist.extend(value.producer.operands())
    return list(names)


def _narrowest(graph: Graph, frontier: Sequence[Value]) -> Sequence[Value]:
    """The fewest tensors from which the `frontier` follows without weights, such as the raw head of a detector."""
    live, best = dict.fromkeys(filter(_is_data, frontier)), frontier
    fewest, is_best = len(live), False
    for node in reversed(needed_nodes(graph.nodes, list(live), unpack=False)):
        if not any(value in live for value in node.outputs):
            continue
        operands = [value for value in node.operands() if value.const is None and value.sizes is None]
        if isinstance(node, ops.WeightedLayer | ops.Recurrent) or not all(map(_is_data, operands)):
            break
        live = {value: None for value in live if value not in node.outputs} | dict.fromkeys(operands)
        # Applications know a head as it is before it is transposed or picked from.
        is_best = len(live) < fewest or (is_best and len(live) == fewest and isinstance(node, _REORDERING))
        if is_best and all(value.name and value.dtype == "float32" for value in live):
            best, fewest = list(live), len(live)
    return best


def _is_obstacle(node: Node, refusal: Refusal) -> bool:
    return any(str(origin) == obstacle.place for origin in node.origins for obstacle in refusal.obstacles)


def _blocked_nodes(refusal: Refusal) -> dict[Node, None]:
    """The obstacles and all that depends on them, in their order."""
    blocked: dict[Node, None] = {}
    sizes: set[str] = set()
    for node in refusal.graph.nodes:
        is_fed = any(value.producer in blocked for value in node.operands()) or not sizes.isdisjoint(node.symbols())
        if is_fed or _is_obstacle(node, refusal):
            blocked[node] = None
            sizes.update(node.defines)
    return blocked


def _needed_around_obstacles(refusal: Refusal) -> list[Value]:
    """What the obstacles take, and the layers between them and the next ones with weights."""
    blocked, later = _blocked_nodes(refusal), set[Node | None]()
    for node in blocked:
        has_weights = isinstance(node, ops.WeightedLayer | ops.Recurrent) and not _is_obstacle(node, refusal)
        if has_weights or any(value.producer in later for value in node.operands()):
            later.add(node)
    return [
        value for node in blocked if node not in later for value in node.operands() if value.producer not in blocked
    ]


def _narrow_places(refusal: Refusal) -> list[dict[str, StatedShape]]:
    """Sets of few float tensors at which the end of the graph can start, the one that keeps most of it first.

    What does not depend on an obstacle may be computed again, where feeding it would take too many inputs.
    """
    blocked = _blocked_nodes(refusal)
    cuts = _cuts(refusal, _is_data) + _cuts(refusal, lambda value: _is_data(value) and value.producer in blocked)
    ordered = dict.fromkeys(values for _, values in sorted(cuts, key=lambda cut: -cut[0]))
    return [{value.name: _as_option(value.shape) for value in values} for values in ordered]


def _cuts(refusal: Refusal, is_fed: Callable[[Value], bool]) -> list[tuple[int, tuple[Value, ...]]]:
    """For each width the earliest cut that is worth it, with the number of layers with weights after it."""
    results = [output.value for output in refusal.graph.outputs]
    live = dict.fromkeys(filter(is_fed, results))
    weighted = 0
    best: dict[int, tuple[int, int, tuple[Value, ...]]] = dict.fromkeys(_MAX_INPUTS, (0, 0, ()))
    for node in reversed(needed_nodes(refusal.graph.nodes, results, unpack=False)):
        if _is_obstacle(node, refusal):
            break
        if any(value in live for value in node.outputs):
            weighted += isinstance(node, ops.WeightedLayer)
            for value in node.outputs:
                live.pop(value, None)
            live |= dict.fromkeys(filter(is_fed, node.operands()))
        if len(live) <= max(_MAX_INPUTS) and all(value.name and value.dtype == "float32" for value in live):
            for width in best:
                if len(live) <= width and (weighted, -len(live)) > best[width][:2]:
                    best[width] = weighted, -len(live), tuple(live)
    return [(count, values) for count, _, values in best.values() if count]
