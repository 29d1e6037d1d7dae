"""Falls back to exact forms, where the check fails on the quicker ones that mconv has chosen."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mconv.converters.dispatch import prepare_writer
from mconv.converters.writer import Writer
from mconv.ir.graph import Graph
from mconv.passes.copying import copy_graph
from mconv.support.wording import shortened
from mconv.workflows.retries import Retries

_MAX_TRIALS = 10  # each is a whole check


def has_lossy_form(writer: Writer) -> bool:
    """Whether mconv itself has chosen a form that rounds otherwise than the source. If that fails, it undoes it."""
    has_fast_weights = writer.rounds_activations and writer.profile.compressed_weights is None
    return has_fast_weights or bool(writer.findings.inexact_layers and not writer.profile.exact_layers)


def safer_writer(writer: Writer, shared: Graph, is_different: bool, passes: Callable[[Writer], bool]) -> Writer | None:
    """A writer with more layers in exact form. None if that cannot be written, or leaves an undecided check so.

    `shared` is the graph from before the target's passes.
    """

    def with_exact(names: frozenset[str]) -> Writer:
        return prepare_writer(copy_graph(shared), replace(writer.profile, exact_layers=names))

    if writer.rounds_activations:
        exact = prepare_writer(copy_graph(shared), replace(writer.profile, compressed_weights="exact"))
        exact.notes.append(
            "the compressed weights keep float arithmetic, as the check failed on the kernels that round"
        )
        return exact if is_different and not exact.obstacles else None
    candidates = writer.findings.inexact_layers
    exact = with_exact(frozenset(candidates))
    if exact.obstacles:
        return None
    if not passes(exact):
        return with_exact(frozenset(candidates)) if is_different else None  # a trial may have repaired its writer
    needed = fewest_exact(candidates, lambda names: not (trial := with_exact(names)).obstacles and passes(trial))
    safer, names = with_exact(needed), [f'"{name}"' for name in candidates if name in needed]
    safer.notes.append(f"these layers keep a slower, exact form, as the check failed without it: {shortened(names, 8)}")
    return safer


def fewest_exact(candidates: Sequence[str], passes: Callable[[frozenset[str]], bool]) -> frozenset[str]:
    """By bisection. The model is known to pass with all of them exact, and to fail with none."""
    exact, failed = frozenset(candidates), {frozenset[str]()}
    runs, retries = deque([candidates]), Retries(count=_MAX_TRIALS)
    while runs and not retries.is_spent:
        run = runs.popleft()
        rest = exact.difference(run)
        if rest not in failed:
            if retries.attempt(partial(passes, rest)):
                exact = rest
                continue
            failed.add(rest)
        if middle := len(run) // 2:
            runs += run[:middle], run[middle:]
    return exact
