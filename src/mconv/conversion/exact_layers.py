"""Finds the layers of a quantised model that must keep their exact form, when the check fails on the quick forms."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from mconv.converters.dispatch import prepare_writer
from mconv.converters.writer import Writer
from mconv.ir.graph import Graph
from mconv.passes.copying import copy_graph
from mconv.support.wording import shortened

_MAX_TRIALS = 10  # each is a whole check


def safer_writer(writer: Writer, shared: Graph, is_different: bool, passes: Callable[[Writer], bool]) -> Writer | None:
    """A writer with more layers in exact form. None if that cannot be written, or leaves an undecided check so.

    `shared` is the graph from before the target's passes.
    """

    def with_exact(names: frozenset[str]) -> Writer:
        graph = replace(copy_graph(shared), notes=list(shared.notes))
        return prepare_writer(graph, replace(writer.profile, exact_layers=names))

    candidates = writer.graph.inexact_layers
    exact = with_exact(frozenset(candidates))
    if exact.obstacles:
        return None
    if not passes(exact):
        return with_exact(frozenset(candidates)) if is_different else None  # a trial may have repaired its writer
    needed = fewest_exact(candidates, lambda names: not (trial := with_exact(names)).obstacles and passes(trial))
    safer, names = with_exact(needed), [f'"{name}"' for name in candidates if name in needed]
    safer.graph.note(f"these layers keep a slower, exact form, as the check failed without it: {shortened(names, 8)}")
    return safer


def fewest_exact(candidates: Sequence[str], passes: Callable[[frozenset[str]], bool]) -> frozenset[str]:
    """Frees ever smaller runs of layers. The model is known to pass with all of them exact, and to fail with none."""
    exact, failed = frozenset(candidates), {frozenset[str]()}
    runs, trials = deque([candidates]), 0
    while runs and trials < _MAX_TRIALS:
        run = runs.popleft()
        rest = exact.difference(run)
        if rest not in failed:
            trials += 1
            if passes(rest):
                exact = rest
                continue
            failed.add(rest)
        if middle := len(run) // 2:
            runs += run[:middle], run[middle:]
    return exact
