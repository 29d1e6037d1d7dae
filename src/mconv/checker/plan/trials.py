"""The sets of sizes at which a model with dynamic inputs is checked."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from mconv.analysis.size_search import SizeFinder, step_counts
from mconv.analysis.sizing import growing_symbols, input_symbols, multiplications, stated_bounds
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph
from mconv.ir.index_ranges import ramp_of
from mconv.ir.node import Node

Sizes: TypeAlias = dict[str, int]
_NEAR_AN_END, _MAX_EMPTY_TRIALS = 512, 3
# An upper bound is tried up to these elements of one tensor and multiplications of one run.
_MAX_ELEMENTS, _MAX_MULTIPLICATIONS = 2**27, 2 * 10**11
_MIN_LARGE_SIZE = 256
# Sizes of real use, and the multiplications up to which they are tried.
_IMAGE_SIDES, _SECOND, _TOKENS, _BATCH, _MAX_REALISTIC = (224, 320), 16_000, 200, 5, 2 * 10**10
_MAX_EDGE, _MAX_EDGES = 2**16, 3


def _smallest(name: str, usual: Sequence[int], chosen: Sizes) -> Sequence[int]:
    ordered = sorted(usual)
    return [size for size in ordered if size < ordered[0] + _NEAR_AN_END]


def _large(name: str, usual: Sequence[int], chosen: Sizes) -> Sequence[int]:
    is_batch = usual[:1] == [1]
    return [] if is_batch else [size for size in usual if size >= _MIN_LARGE_SIZE]


def _preferring(graph: Graph, choices: Mapping[str, Sequence[int]], positive: Sequence[Dim] = ()) -> list[Sizes]:
    """Takes some sizes only from the `choices` for them. Those that the graph ties to earlier ones follow those."""

    def choose(name: str, usual: Sequence[int], chosen: Sizes) -> Sequence[int]:
        return [*choices[name], *chosen.values()] if name in choices else []

    found = SizeFinder(graph, positive, choose).trials(1) if choices else []
    return [sizes for sizes in found if _is_affordable(graph, sizes)]


def realistic_sizes(graph: Graph, positive: Sequence[Dim] = (), with_batch: bool = True) -> list[Sizes]:
    """An image of some hundred pixels, a second of audio or a paragraph of tokens; then a batch of several."""
    batches = {dims.name_of(value.shape[0]) for value in graph.inputs if value.rank > 1} - set(step_counts(graph))
    choices: dict[str, Sequence[int]] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape):
            if (name := dims.name_of(size)) and name not in batches and name not in graph.size_hints:
                is_audio = value.rank < 4 and _has_long_frames(graph, name)
                first = _IMAGE_SIDES[axis % 2] if value.rank >= 4 else _SECOND if is_audio else _TOKENS
                choices.setdefault(name, range(first, first + _NEAR_AN_END))
    several = {name: range(_BATCH, 2 * _BATCH) for name in batches if name and with_batch}
    found = _preferring(graph, choices, positive) + _preferring(graph, several, positive)
    return [sizes for sizes in found if dims.at_most(dims.substitute(multiplications(graph), sizes), _MAX_REALISTIC)]


def _has_long_frames(graph: Graph, name: str) -> bool:
    """Whether a layer turns 16 or more entries of that size into one."""
    sizes = {size for node in graph.nodes for value in node.outputs for size in value.shape}
    counts = [dims.substitute(size, {name: _SECOND}) for size in sizes if dims.symbols_in(size) == {name}]
    return any(isinstance(count, int) and 1 < count <= _SECOND // 16 for count in counts)


def _edges(graph: Graph, source: Graph) -> set[tuple[str, int]]:
    """The constants that `graph` clamps an input size with or compares it with, by the source's name for that size."""
    pairs = (
        pair for values in zip(graph.inputs, source.inputs) for pair in zip(*(each.shape[::-1] for each in values))
    )
    names = {dims.name_of(own): name for own, other in pairs if (name := dims.name_of(other))}
    found: list[tuple[Dim, ...]] = []
    for node in graph.nodes:
        for value in node.outputs:
            sizes = [*value.shape, *(value.sizes.ravel().tolist() if value.sizes is not None else ())]
            found += [atom.args for size in sizes for atom in dims.atoms_in(size) if atom.kind in ("min", "max")]
        if isinstance(node, ops.Min | ops.Max | ops.Clip | ops.Comparison):
            limits = [node.high] if isinstance(node, ops.Clip) else [each.splat_value() for each in node.operands()]
            counts = [size for each in node.operands() if not each.const and ramp_of(each) for size in each.shape]
            found += [(count, int(limit)) for count in counts for limit in limits if limit and 0 < limit < _MAX_EDGE]
    differences = (dims.split_offset(sign * (a - b)) for a, b in found for sign in (1, -1))
    return {
        (names[name], -offset)
        for core, offset in differences
        if (name := dims.name_of(core)) in names and name and 0 < -offset < _MAX_EDGE
    }


def trial_sizes(graph: Graph, is_ncnn: bool, target: Graph | None = None) -> list[Sizes]:
    """Two usual sets, the smallest, realistic ones, the upper bounds, both sides of constants, and some with a 0."""
    positive = [*_room_in_bodies_and_pads(graph), *graph.positive_sizes]
    trials = SizeFinder(graph, positive).trials()
    if not trials:  # a branch may need sizes that it is never taken with
        positive, trials = [], SizeFinder(graph).trials()
    if not trials or not input_symbols(graph):
        return trials
    # ncnn takes sizes that are too small without complaint, so the graph must show that they fit.
    if not (is_ncnn and any(isinstance(node, ops.Measure) for node in graph.nodes)):
        trials += SizeFinder(graph, positive, _smallest).trials(1)
    trials += realistic_sizes(graph, positive) + _largest_sizes(graph)
    for name, edge in sorted(_edges(graph, graph) | _edges(target or graph, graph))[-_MAX_EDGES:]:
        if all(sizes[name] <= edge for sizes in trials):
            trials += _preferring(graph, {name: range(edge + 2, edge + _NEAR_AN_END)}, positive)
    for condition in _size_conditions(graph):
        for side in (condition, 1 - condition):
            if not any(dims.substitute(side, sizes) == 1 for sizes in trials):
                trials += SizeFinder(graph, [side]).trials(1)
    if not is_ncnn:
        trials += list(_with_an_empty_size(graph, trials[0]))[:_MAX_EMPTY_TRIALS]
    return [sizes for at, sizes in enumerate(trials) if sizes not in trials[:at]]


def _upper_bounds(graph: Graph) -> dict[str, int]:
    return {name: int(high) for name, (_, high) in stated_bounds(graph).items() if high < math.inf}


def _largest_sizes(graph: Graph) -> list[Sizes]:
    """All upper bounds together, or one at a time where that would be too much work."""

    def found(some: Collection[str]) -> list[Sizes]:
        return _preferring(graph, {name: range(names[name], names[name] - _NEAR_AN_END, -1) for name in some})

    names = _upper_bounds(graph)
    return (found(names) or [sizes for name in names for sizes in found([name])]) if names else []


def _is_affordable(graph: Graph, sizes: Sizes) -> bool:
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs if value.const is None)]
    needs = [(dims.product(shape), _MAX_ELEMENTS) for shape in {value.shape for value in values}]
    needs.append((multiplications(graph), _MAX_MULTIPLICATIONS))
    return not any(dims.at_most(limit + 1, dims.substitute(need, sizes)) for need, limit in needs)


def untried_bounds(graph: Graph, trials: Sequence[Sizes]) -> list[str]:
    """The upper bounds that no trial comes near."""
    return [
        f"the size {name} at its upper bound of {high}, which would take too long or does not fit the model"
        for name, high in _upper_bounds(graph).items()
        if trials and all(sizes[name] < high - _NEAR_AN_END for sizes in trials)
    ]


def large_sizes(graph: Graph) -> list[Sizes]:
    """For a source with a lower bound that the graph does not show."""
    return SizeFinder(graph, choose=_large).trials(1) if input_symbols(graph) else []


def _room_in_bodies_and_pads(graph: Graph) -> Iterator[Dim]:
    """Sizes that must be at least 1."""
    top, growing = set(graph.nodes), growing_symbols(graph)
    for node in graph.walk():
        sizes = [] if node in top else [dim for value in node.outputs for dim in value.shape]
        if isinstance(node, ops.Division) and node.right.sizes is not None:  # the source is not meant to divide by 0
            sizes += [
                size for size in node.right.sizes.ravel().tolist() if dims.is_whole(size) and dims.at_most(-1, size)
            ]
        if isinstance(node, ops.Pad) and node.mode in ("reflect", "symmetric"):
            edge = int(node.mode == "symmetric")
            sizes += [size + edge - width for size, widths in zip(node.x.shape, node.pads) for width in widths]
        yield from (size for size in sizes if not isinstance(size, int) and not dims.symbols_in(size) & growing)


def _size_conditions(graph: Graph) -> Iterator[Dim]:
    known = set(input_symbols(graph))
    for node in graph.walk():
        if isinstance(node, ops.If) and node.x.sizes is not None:
            condition = node.x.sizes.ravel()[0]
            if not isinstance(condition, int) and dims.symbols_in(condition) <= known:
                yield condition


def _with_an_empty_size(graph: Graph, usual: Sizes) -> Iterator[Sizes]:
    never_empty = {name for name, (low, _) in stated_bounds(graph).items() if low}
    for name in (name for name in usual if name not in never_empty):
        sizes = usual | {name: 0}
        try:
            if not any(_fails_at(node, name, sizes) for node in graph.nodes) and fits(graph, sizes):
                yield sizes
        except ZeroDivisionError:
            continue


def _fails_at(node: Node, name: str, sizes: Sizes) -> bool:
    if node.needs_elements and name in dims.symbols_in([value.shape for value in node.operands()]):
        return True
    return any(dims.at_most(dims.substitute(dim, sizes), -1) for value in node.outputs for dim in value.shape)


def fits(graph: Graph, sizes: Sizes) -> bool:
    pairs = [[dims.substitute(side, sizes) for side in pair] for pair in graph.equalities + graph.broadcasts]
    has_negative = any(size < 0 for value in graph.inputs for size in dims.evaluate(value.shape, sizes))
    return not has_negative and all(a == b or not dims.is_static([a, b]) for a, b in pairs)
