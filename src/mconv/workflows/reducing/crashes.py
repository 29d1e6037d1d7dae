"""Finds the layer at which a target stops loading or running."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mconv.checker.locate.sketches import Sketch
from mconv.checker.runtimes.process import RunFailed
from mconv.checker.specs import ModelFile
from mconv.converters.cutter import CannotCut
from mconv.results.conversions import Port
from mconv.support.progress import Progress
from mconv.workflows.reducing.models import Side


def trace_until_crash(target: Side, folder: Path, progress: Progress) -> tuple[Sequence[Sketch], Sequence[str]]:
    """The tensors of the longest beginning that runs, and the results of the layer after it."""
    layers = target.whole.computing_layers()

    def beginning(count: int) -> ModelFile:
        used = {target.cutter.before_forks(name) for layer in layers[:count] for name in layer.inputs}
        ends = [name for layer in layers[:count] for name in layer.outputs if name not in used]
        path = folder / f"first-{count}{target.format.suffix}"
        for earlier in folder.glob("first-*"):
            earlier.unlink()
        files = target.cutter.save(path, target.inputs, [Port(name, None, "float32") for name in ends])
        return replace(target.model, path=path, weights=files[-1], inputs=target.inputs, outputs=ends, state=())

    def stops(count: int) -> bool:
        progress(f"running the first {count} layers of {target.model.path.name}")
        try:
            target.worker.call(beginning(count), "run", [[target.case]])
        except RunFailed as failure:
            if not failure.is_models_fault:
                raise
            return True
        return False

    count = bisect.bisect_left(range(1, len(layers) + 1), True, key=stops)
    if count == len(layers):
        raise CannotCut(
            f"the layers of {target.model.path.name} run once they are copied, so the rest of it is at fault"
        )
    return target.worker.call(beginning(count), "trace", target.case) if count else [], layers[count].outputs
