"""What the runners of all runtimes share."""

from __future__ import annotations

import importlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mconv.checker.formulas import evaluate
from mconv.checker.locate.sketches import Sketch, sketch
from mconv.checker.runtimes.table import RUNTIMES
from mconv.checker.specs import IN_OPENVINO, Array, Case, ModelFile
from mconv.results.conversions import Port

# These must be set before the runtimes are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # ncnn's threads would spin while Python works between layers

_MAX_TIMED_RUNS = 3
_clock = time.perf_counter if os.name == "nt" else time.process_time  # Windows counts CPU time in steps of 16 ms


class Refused(Exception):
    pass


class NothingToChange(Exception):
    """A configuration does not apply to the model. The runtime has not seen it, and so is as sound as before."""


class MissingDevice(Exception):
    pass


class InnerTensor(NamedTuple):
    """`key` is how the `sources` of later tensors refer to it."""

    key: Hashable
    names: Sequence[str]
    layer: str
    kind: str
    sources: Sequence[Hashable]
    values: Array


class Runner(ABC):
    """`scratch` is a folder for repaired copies of the model."""

    def __init__(self, model: ModelFile, scratch: Path) -> None:
        self.model = model

    def take_over(self, model: ModelFile) -> bool:
        """Serves `model` from now on, if what is loaded will do for it."""
        is_same = _loaded_part(model) == _loaded_part(self.model)
        if is_same:
            self.model = model
        return is_same

    def load(self) -> None:
        """Does what the runtime has put off until the first run."""
        return

    def ports(self) -> tuple[list[Port], list[Port]]:
        return list(self.model.inputs), [Port(name, None, "float32") for name in self.model.outputs]

    def inner_tensors(self, inputs: Case) -> Iterator[InnerTensor]:
        """The inputs and all that is computed from them, in an order in which it can be."""
        yield from ()

    @abstractmethod
    def infer(self, inputs: Case) -> Case: ...

    def reset(self) -> None:
        """Forgets the state that the runtime keeps between calls."""
        return

    def run(self, sequences: Sequence[Sequence[Case]]) -> list[Case]:
        results = []
        for sequence in sequences:
            self.reset()
            state: Case | None = None
            for case in sequence:
                outputs = self.infer(self.fitted(case, state))
                results.append(outputs[: len(outputs) - len(self.model.state)])
                new = outputs[len(results[-1]) :]  # a placeholder without a batch says that a cache stays as it is
                state = [old if _is_placeholder(now) else now for old, now in zip(state or new, new)]
                for at, name in enumerate(self.model.outputs):
                    if (axis := self.model.channel_axes.get(name)) and outputs[at].ndim >= -axis:
                        results[-1][at] = np.moveaxis(outputs[at], axis, -1)
        return results

    def seconds(self, case: Case, budget: float) -> float:
        """The least CPU time of a first step, in as many runs as fit the budget."""
        self.load()
        times: list[float] = []
        while not times or (sum(times) < budget and len(times) < _MAX_TIMED_RUNS):
            began = _clock()
            self.run([[case]])
            times.append(_clock() - began)
        return min(times)

    def trace(self, case: Case) -> list[Sketch]:
        sketches: list[Sketch] = []
        places: dict[Hashable, int] = {}
        for key, names, layer, kind, sources, values in self.inner_tensors(self.fitted(case)):
            sketches.append(sketch(names, layer, kind, [places[other] for other in sources if other in places], values))
            places[key] = len(sketches) - 1
        return sketches

    def fitted(self, case: Case, state: Case | None = None) -> Case:
        """All inputs. Without the `state` from a step before, they are those of the first."""
        axes, ports = self.model.channel_axes, self.model.inputs
        case = [
            np.moveaxis(array, -1, axes[port.name]) if port.name in axes else array
            for array, port in zip(case, ports, strict=True)
        ]
        fitted = [*map(fit, case, ports), *(fit(array, port) for port, array in self.model.fixed)]
        if state is None:
            shapes = [array.shape for array in case]
            state = [np.zeros(evaluate(each.initial_shape, shapes)) for each in self.model.state]
        pairs = zip(state, self.model.state, strict=True)
        return fitted + [fit(held, each.input) if isinstance(held, np.ndarray) else held for held, each in pairs]


def _is_placeholder(held: object) -> bool:
    return isinstance(held, np.ndarray) and held.ndim > 1 and not len(held)


def _loaded_part(model: ModelFile) -> str:
    """Unless a model is cut, the tensors that it names are only looked up when it runs."""
    is_whole = not model.is_cut and not model.stages
    return repr(
        replace(model, inputs=(), outputs=(), state=(), has_batch_axis=False, fixed=(), channel_axes={})
        if is_whole
        else model
    )


def fit(array: Array, port: Port) -> Array:
    """The same numbers with or without a batch axis, in the type that the model takes."""
    if port.shape is not None and len(port.shape) != array.ndim:
        if len(port.shape) == array.ndim - 1 and array.shape[0] == 1:
            array = array[0]
        elif len(port.shape) == array.ndim + 1:
            array = array[None]
        elif 0 < len(port.shape) < array.ndim and array.size:  # ncnn merges the first axes of a high rank
            array = array.reshape(-1, *array.shape[array.ndim - len(port.shape) + 1 :])
    return np.array(array, port.dtype, order="C")


def open_runner(model: ModelFile, scratch: Path) -> Runner:
    runtime = RUNTIMES["ir" if model.configuration == IN_OPENVINO else model.format]
    return importlib.import_module(f"{__package__}.{runtime.runner}").load(model, scratch)
