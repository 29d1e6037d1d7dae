"""Searches for input sizes at which a graph with dynamic inputs can run."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from mconv.analysis.sizing import growing_symbols, input_symbols, multiplications, pinned_symbols
from mconv.ir import dims, ops
from mconv.ir.dims import Atom, Dim, Sym
from mconv.ir.graph import Graph

_MAX_SIZE = 2048
_MAX_ATTEMPTS = 12_000
# Sizes to try first, for the first and for the second trial. Odd ones find more faults.
_IMAGE_SIZES = ((67, 93, 64, 96, 128, 192, 256), (101, 58, 160, 128, 96, 320, 384))
_LATENT_SIZES = ((9, 13, 8, 16), (14, 6, 16, 24))
_OTHER_SIZES = ((7, 11, 8, 16, 32), (33, 18, 24, 64, 48))
_BATCH_SIZES = ((1,), (2, 1))
_STEP_COUNTS = ((5, 2, 1), (3, 2, 1))  # for a first axis that is time
_COMMON_SIZES = (224, 227, 300, 320, 416, 512, 640)
_SIGNAL_LENGTHS = (4000, 8000, 16000, 32000, 48000, 96000)
_MAX_MULTIPLICATIONS = 10**11  # in one run; a model that needs more at image sizes takes smaller inputs


class _Constraint(NamedTuple):
    kind: Literal["equal", "broadcast", "positive"]
    a: Dim
    b: Dim = 0

    def symbols(self) -> frozenset[str]:
        return dims.symbols_in((self.a, self.b))

    def holds(self, sizes: Mapping[str, int], memo: dict[Atom, Dim], strict: bool) -> bool:
        """With `strict`, sizes that broadcast must be equal, which is what a model nearly always means."""
        try:
            a, b = dims.substitute(self.a, sizes, memo), dims.substitute(self.b, sizes, memo)
        except ZeroDivisionError:
            return False
        if self.kind == "positive":
            return dims.at_most(1, a)
        return a == b or (self.kind == "broadcast" and not strict and 1 in (a, b))


def _constraints(graph: Graph, caches: frozenset[str], positive: Sequence[Dim]) -> list[_Constraint]:
    """All that the graph demands of its sizes, the simplest first."""
    found = [_Constraint("equal", *pair) for pair in graph.equalities]
    found += [_Constraint("broadcast", *pair) for pair in graph.broadcasts]
    sizes = {dim for node in graph.nodes for value in node.outputs for dim in value.shape if isinstance(dim, Sym)}
    found += [_Constraint("positive", dim) for dim in sizes if not dims.symbols_in(dim) & caches]
    found += [_Constraint("positive", dim) for dim in positive]
    for node in graph.nodes:
        if isinstance(node, ops.Slice) and node.step > 0:
            margins = node.start, node.x.shape[node.axis] - node.stop
            found += [_Constraint("positive", margin + 1) for margin in margins]
    return sorted(dict.fromkeys(found), key=lambda constraint: dims.weight(constraint.a) + dims.weight(constraint.b))


def step_counts(graph: Graph) -> frozenset[str]:
    """The sizes that count the steps of a recurrent layer or a loop."""
    steps = [node.x.shape[0] for node in graph.nodes if isinstance(node, ops.Recurrent)]
    return dims.symbols_in([steps, [node.trips for node in graph.nodes if isinstance(node, ops.Loop)]])


class SizeFinder:
    """A backtracking search for values of the input symbols under which every size in the graph works out.

    `positive` are further sizes that must be at least 1. `choose` gets a symbol, the usual values for it and those of
    the earlier symbols, and may return others to try.
    """

    def __init__(
        self,
        graph: Graph,
        positive: Sequence[Dim] = (),
        choose: Callable[[str, Sequence[int], dict[str, int]], Sequence[int]] | None = None,
    ) -> None:
        self.graph, self._choose = graph, choose
        self._caches = growing_symbols(graph)
        self._names = sorted(input_symbols(graph), key=lambda name: name not in self._caches)
        # Each constraint is tested as soon as the last of its symbols has a value.
        self._constraints: dict[str, list[_Constraint]] = {name: [] for name in self._names}
        for constraint in _constraints(graph, self._caches, positive):
            needed = constraint.symbols()
            if needed and needed <= set(self._names):
                self._constraints[max(needed, key=self._names.index)].append(constraint)
        self._pinned = {name for group in pinned_symbols(graph) if len(group) > 1 for name in group}
        self._step_counts = step_counts(graph)
        self._least_sizes = {name: self._least_size(name) for name in self._names}
        self._attempts = 0
        batches = dims.symbols_in([value.shape[:1] for value in graph.inputs])
        cost = dims.substitute(multiplications(graph), dict.fromkeys(self._names, 64) | dict.fromkeys(batches, 1))
        self._image_sizes = _LATENT_SIZES if dims.at_most(_MAX_MULTIPLICATIONS, cost) else _IMAGE_SIZES

    def trials(self, count: int = 2) -> list[dict[str, int]]:
        """Up to `count` different sets of sizes. None at all means that nothing fits."""
        found: list[dict[str, int]] = []
        for trial in range(count):
            sizes: dict[str, int] = {}
            for group in self._independent_groups():
                earlier = {name: found[0][name] for name in group} if found else None
                solution = self._solve(group, sizes, trial, earlier) or earlier
                if solution is None:
                    return []
                sizes |= solution
            if sizes not in found:
                found.append(sizes)
        return found

    def candidates(self, name: str, chosen: Mapping[str, int], trial: int) -> Sequence[int]:
        """The values to try for one symbol, in order."""
        if name in self._caches:
            return [0]
        value = next(value for value in self.graph.inputs if name in map(dims.name_of, value.shape))
        names = [dims.name_of(dim) for dim in value.shape]
        axis = names.index(name)
        siblings = [chosen[other] for other in names if other and other in chosen]
        if name in self._pinned:  # where only a product is fixed, a square is the likeliest meaning
            usual = [*siblings, 224, 227, 256]
        else:  # elsewhere a square hides swapped axes
            usual = sorted(self._usual_sizes(name, value.rank, axis)[trial], key=lambda size: size in siblings)
        hint = [self.graph.size_hints[name]] if name in self.graph.size_hints else []
        preferred = usual + hint if trial else hint + usual
        low, high = dims.bounds(value.shape[axis])
        long = _SIGNAL_LENGTHS if value.rank < 4 else ()
        nearest = range(max(int(low), 2), int(low) + _MAX_SIZE)
        ordered = itertools.chain(preferred, chosen.values(), _COMMON_SIZES, nearest, [1], long)
        fitting = [size for size in dict.fromkeys(ordered) if max(low, 1) <= size <= high]
        if (least := self._least_sizes[name]) > preferred[0]:
            fitting.sort(key=lambda size: size < least and size not in hint)
        others = self._choose(name, fitting, dict(chosen)) if self._choose else ()
        return [size for size in others if max(low, 1) <= size <= high] or fitting

    def _least_size(self, name: str) -> int:
        """From which size on the outputs have several frames. With one, nothing shows how frames follow each other."""
        sizes = {size for output in self.graph.outputs for size in output.value.shape}
        formulas = [size for size in sizes if dims.symbols_in(size) == {name} and not dims.name_of(size)]

        def has_several(size: int) -> bool:
            return all(_Constraint("positive", each - 1).holds({name: size}, {}, True) for each in formulas)

        is_batch = any(value.rank > 1 and dims.name_of(value.shape[0]) == name for value in self.graph.inputs)
        if is_batch or not has_several(_MAX_SIZE):
            return 0
        return bisect_left(range(_MAX_SIZE), True, key=has_several)

    def _usual_sizes(self, name: str, rank: int, axis: int) -> Sequence[Sequence[int]]:
        if axis == 0 and rank > 1:
            return _STEP_COUNTS if name in self._step_counts else _BATCH_SIZES
        return self._image_sizes if rank == 4 else _OTHER_SIZES

    def _independent_groups(self) -> list[list[str]]:
        """Symbols that no constraint links. A height that does not fit must not send the search through all widths."""
        groups = [frozenset([name]) for name in self._names]
        for linked in {constraint.symbols() for constraint in itertools.chain(*self._constraints.values())}:
            merged = linked.union(*(group for group in groups if group & linked))
            groups = [group for group in groups if not group & linked]
            groups.append(merged)
        ordered = [sorted(group, key=self._names.index) for group in groups]
        return sorted(ordered, key=lambda group: self._names.index(group[0]))

    def _solve(
        self, group: list[str], known: dict[str, int], trial: int, avoided: dict[str, int] | None
    ) -> dict[str, int] | None:
        # Large sizes may use up the attempts. The small ones are then few enough to try each combination.
        limits = [math.inf, _MAX_ATTEMPTS ** (1 / len(group)) - 1] if self._pinned & {*group} else [math.inf]
        # A second solution is not worth a broadcast.
        for strict, limit in itertools.product((True,) if avoided else (True, False), limits):
            self._attempts = 0
            for sizes in self._search(group, known, trial, strict, limit):
                if (solution := {name: sizes[name] for name in group}) != avoided:
                    return solution
        return None

    def _search(
        self, names: list[str], sizes: dict[str, int], trial: int, strict: bool, limit: float
    ) -> Iterator[dict[str, int]]:
        if not names:
            yield sizes
            return
        name, *others = names
        for size in self.candidates(name, sizes, trial):
            if size > limit and name in self._pinned:
                continue
            self._attempts += 1
            if self._attempts > _MAX_ATTEMPTS:
                return
            extended = sizes | {name: size}
            memo: dict[Atom, Dim] = {}
            if all(constraint.holds(extended, memo, strict) for constraint in self._constraints[name]):
                yield from self._search(others, extended, trial, strict, limit)
