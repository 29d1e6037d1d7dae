"""The first of two checks of a target whose kernels round activations. Their noise would hide a small fault."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mconv.checker.plan.planning import with_target, written_file
from mconv.checker.specs import Plan
from mconv.converters.dispatch import prepare_writer
from mconv.converters.registry import TARGETS
from mconv.converters.writer import Writer
from mconv.ir import ops
from mconv.ir.graph import Graph
from mconv.passes.copying import copy_graph
from mconv.results.checks import Check

_MAX_UNPACKED_BYTES = 2**32
_UNCHECKED = (
    f"float arithmetic, which would show small faults, but takes weights of at most {_MAX_UNPACKED_BYTES >> 30} GiB"
)


def _rounds_when_optimized(plan: Plan) -> bool:
    """onnxruntime picks such kernels only with its optimisations, so one file serves both checks."""
    return plan.target is not None and plan.target.format == "onnx"


@contextmanager
def in_float_arithmetic(
    plan: Plan, whole: Plan, writer: Writer, graph: Graph | None, folder: Path
) -> Iterator[Plan | None]:
    """The plan for the same model with float weights, or None if that is too large.

    `plan` has no target, and `whole` has the real one. `graph` is what the writer's passes started from.
    """
    if _rounds_when_optimized(whole):
        assert whole.target
        yield replace(whole, target=replace(whole.target, configuration=""))
        return
    assert graph
    weights = [node.weight.const for node in graph.nodes if isinstance(node, ops.Linear)]
    if sum(weight.nbytes for weight in weights if weight) > _MAX_UNPACKED_BYTES:
        yield None
        return
    exact = prepare_writer(copy_graph(graph), replace(writer.profile, compressed_weights="exact"))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        saved = exact.save(Path(scratch, f"float-arithmetic{TARGETS[writer.profile.format].suffix}"))
        yield with_target(plan, exact.graph, written_file(exact, saved, carries_all=plan.is_decoder))


def as_users_run_it(plan: Plan, first: Check | None) -> Plan:
    """The second check, with those kernels, for which the default tolerance is that of int8."""
    if first:
        worst = max(first.outputs, key=lambda output: output.error or 0)
        done = f"float arithmetic first ({worst.measure} {worst.error or 0:.1e}, limit {worst.limit:.2g})"
        plan = replace(plan, exercised=[*plan.exercised, done])
    else:
        plan = replace(plan, not_exercised=[*plan.not_exercised, _UNCHECKED])
    return plan.with_added_precision(itertools.repeat("int8"))
