"""What a graph demands of its dynamic input sizes: which are fixed after all, and which values fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from mconv.ir import dims, ops
from mconv.ir.dims import Atom, Dim, Sym
from mconv.ir.graph import Graph

_LARGEST_TRIED = 2048
_MAX_ATTEMPTS = 12_000
# Sizes to try first, for the first and for the second trial. Odd ones find more faults.
_IMAGE_SIZES = ((67, 93, 64, 96, 128, 192, 256), (101, 58, 160, 128, 96, 320, 384))
_LATENT_SIZES = ((9, 13, 8, 16), (14, 6, 16, 24))
_MAX_WORK = 10**11  # multiplications in one run; a model that needs more at image sizes takes smaller inputs
_OTHER_SIZES = ((7, 11, 8, 16, 32), (33, 18, 24, 64, 48))
_BATCH_SIZES = ((1,), (2, 1))


def input_symbols(graph: Graph) -> list[str]:
    return list(
        dict.fromkeys(name for value in graph.inputs for dim in value.shape for name in sorted(dims.symbols_in(dim)))
    )


def growing_symbols(graph: Graph) -> frozenset[str]:
    """The lengths of caches, which are 0 on the first call. Other sizes may be 0 too, but need not be."""
    # A cache is a state, or else comes back as an output in the runtime's own layout.
    visible = [] if graph.opaque_outputs else graph.inputs[: len(graph.inputs) - graph.states]
    empty = dims.symbols_in([dim for value in graph.inputs for dim in value.shape if dims.bounds(dim)[0] == 0])
    return empty - dims.symbols_in([value.shape for value in visible])


def forced_sizes(graph: Graph, unify_broadcasts: bool = False) -> dict[str, Dim]:
    """Input symbols that can only be one number, or only equal to an earlier symbol."""
    order = input_symbols(graph)
    forced: dict[str, Dim] = {}
    alike = [pair for pair in graph.broadcasts if unify_broadcasts and all(map(dims.name_of, pair))]
    for a, b in [*graph.equalities, *alike]:
        difference = dims.substitute(a - b, forced)
        if not isinstance(difference, Sym) or not dims.symbols_in(difference) <= set(order):
            continue
        if solution := _solve(difference, order):
            forced = {name: dims.substitute(size, solution) for name, size in forced.items()} | solution
    return forced


def _solve(difference: Sym, order: list[str]) -> dict[str, Dim] | None:
    terms = {monomial: factor for monomial, factor in difference.terms.items() if monomial}
    if any(len(monomial) > 1 or monomial[0].args for monomial in terms):
        return None
    *earlier, last = sorted(terms, key=lambda monomial: order.index(monomial[0].name))
    constant = difference.terms.get((), 0)
    if not earlier:
        size = Fraction(-constant, terms[last])
        return {last[0].name: int(size)} if size.denominator == 1 and size > 0 else None
    if len(earlier) == 1 and not constant and terms[earlier[0]] == -terms[last]:
        return {last[0].name: dims.from_atom(earlier[0][0])}
    return None


def pinned_symbols(graph: Graph) -> set[frozenset[str]]:
    """Input symbols that the graph holds to a narrow range, as a dense layer does: alone, or by their product."""
    pinned = [pair for pair in graph.equalities + graph.broadcasts if any(isinstance(side, int) for side in pair)]
    known = set(input_symbols(graph))
    return {names for pair in pinned if (names := dims.symbols_in(pair)) and names <= known}


def multiplications(graph: Graph) -> Dim:
    """Those of its convolutions and matrix products, in one run."""
    return dims.total(node.multiplications() for node in graph.nodes)


class SizeFinder:
    """Searches values for the input symbols under which every size in the graph works out.

    `positive` are further sizes that must be at least 1.
    """

    def __init__(self, graph: Graph, positive: Sequence[Dim] = ()) -> None:
        self.graph = graph
        self.empty = growing_symbols(graph)
        self.names = sorted(input_symbols(graph), key=lambda name: name not in self.empty)
        sizes = {dim for node in graph.nodes for value in node.outputs for dim in value.shape if isinstance(dim, Sym)}
        demands = [("equal", *pair) for pair in graph.equalities] + [("broadcast", *pair) for pair in graph.broadcasts]
        demands += [("positive", dim, 0) for dim in sizes if not dims.symbols_in(dim) & self.empty]
        demands += [("positive", dim, 0) for dim in positive]
        cuts = [node for node in graph.nodes if isinstance(node, ops.Slice) and node.step > 0]
        demands += [
            ("positive", room + 1, 0) for node in cuts for room in (node.start, node.x.shape[node.axis] - node.stop)
        ]
        # Each demand is tested as soon as the last of its symbols has a value.
        self.demands: dict[str, list[tuple[str, Dim, Dim]]] = {name: [] for name in self.names}
        for demand in sorted(
            dict.fromkeys(demands), key=lambda demand: dims.weight(demand[1]) + dims.weight(demand[2])
        ):
            needed = dims.symbols_in(demand[1:])
            if needed and needed <= set(self.names):
                self.demands[max(needed, key=self.names.index)].append(demand)
        self.pinned = frozenset().union(*(group for group in pinned_symbols(graph) if len(group) > 1))
        self.attempts = 0
        batches = dict.fromkeys(dims.symbols_in([value.shape[:1] for value in graph.inputs]), 1)
        is_heavy = dims.at_most(
            _MAX_WORK, dims.substitute(multiplications(graph), dict.fromkeys(self.names, 64) | batches)
        )
        self.image_sizes = _LATENT_SIZES if is_heavy else _IMAGE_SIZES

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
            found += [sizes] * (sizes not in found)
        return found

    def _independent_groups(self) -> list[list[str]]:
        """A height that does not fit must not send the search through all widths."""
        groups = [frozenset([name]) for name in self.names]
        for linked in {dims.symbols_in(demand[1:]) for demands in self.demands.values() for demand in demands}:
            groups = [group for group in groups if not group & linked] + [
                linked.union(*(group for group in groups if group & linked))
            ]
        return sorted(
            (sorted(group, key=self.names.index) for group in groups), key=lambda group: self.names.index(group[0])
        )

    def _solve(
        self, group: list[str], known: dict[str, int], trial: int, avoided: dict[str, int] | None
    ) -> dict[str, int] | None:
        for strict in (True,) if avoided else (True, False):
            self.attempts = 0
            for sizes in self._search(group, known, trial, strict):
                if (solution := {name: sizes[name] for name in group}) != avoided:
                    return solution
        return None

    def _holds(self, name: str, sizes: Mapping[str, int], strict: bool) -> bool:
        """With `strict`, sizes that broadcast must be equal, which is what a model nearly always means."""
        memo: dict[Atom, Dim] = {}
        for kind, *sides in self.demands[name]:
            try:
                a, b = (dims.substitute(side, sizes, memo) for side in sides)
            except ZeroDivisionError:
                return False
            if not (
                dims.at_most(1, a)
                if kind == "positive"
                else a == b or (kind == "broadcast" and not strict and 1 in (a, b))
            ):
                return False
        return True

    def _search(self, names: list[str], sizes: dict[str, int], trial: int, strict: bool) -> Iterator[dict[str, int]]:
        if not names:
            yield sizes
            return
        for size in self.candidates(names[0], sizes, trial):
            self.attempts += 1
            if self.attempts > _MAX_ATTEMPTS:
                return
            if self._holds(names[0], sizes | {names[0]: size}, strict):
                yield from self._search(names[1:], sizes | {names[0]: size}, trial, strict)

    def candidates(self, name: str, chosen: Mapping[str, int], trial: int) -> Sequence[int]:
        if name in self.empty:
            return [0]
        value, axis = next(
            (v, axis) for v in self.graph.inputs for axis, dim in enumerate(v.shape) if dims.name_of(dim) == name
        )
        is_batch = axis == 0 and value.rank > 1
        usual = list((_BATCH_SIZES if is_batch else self.image_sizes if value.rank == 4 else _OTHER_SIZES)[trial])
        siblings = [chosen[other] for other in map(dims.name_of, value.shape) if other and other in chosen]
        usual.sort(key=siblings.__contains__)  # a square hides swapped axes
        if name in self.pinned:  # where only a product is fixed, a square is the likeliest meaning
            usual = [*siblings, 224, 227, 256]
        hint = [self.graph.size_hints[name]] if name in self.graph.size_hints else []
        low, high = dims.bounds(value.shape[axis])
        common = (224, 227, 300, 320, 416, 512, 640)
        ordered = itertools.chain(
            usual + hint if trial else hint + usual, chosen.values(), common, range(2, _LARGEST_TRIED), [1, int(low)]
        )
        return [size for size in dict.fromkeys(ordered) if max(low, 1) <= size <= high]
