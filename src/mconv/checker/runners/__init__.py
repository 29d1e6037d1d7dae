"""One small class per runtime. Each computes in true float32, with telemetry off."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mconv.checker.plan import Array, Case, ModelFile
from mconv.results import Port

# These must be set before the runtimes are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Refused(Exception):
    pass


class Runner(ABC):
    """`scratch` is a folder for mended copies of the model."""

    def __init__(self, model: ModelFile, scratch: Path) -> None:
        self.model = model

    @abstractmethod
    def ports(self) -> tuple[list[Port], list[Port]]: ...

    @abstractmethod
    def infer(self, inputs: Case) -> Case: ...

    def reset(self) -> None:
        """Forgets the state that the runtime keeps between calls."""
        return

    def run(self, sequences: Sequence[Sequence[Case]], initial_states: Case) -> list[Case]:
        results = []
        for sequence in sequences:
            self.reset()
            states = initial_states if self.model.states else []
            for case in sequence:
                outputs = self.infer(
                    [_fit(array, port) for array, port in zip(case + states, self.model.inputs, strict=True)]
                )
                visible = len(outputs) - self.model.states
                results.append(outputs[:visible])
                states = outputs[visible:]
        return results


def _fit(array: Array, port: Port) -> Array:
    """The same numbers with or without a batch axis, in the type that the model takes."""
    if port.shape is not None and len(port.shape) != array.ndim:
        if len(port.shape) == array.ndim - 1 and array.shape[0] == 1:
            array = array[0]
        elif len(port.shape) == array.ndim + 1:
            array = array[None]
        elif 0 < len(port.shape) < array.ndim:  # ncnn merges the first axes of a high rank
            array = array.reshape(-1, *array.shape[array.ndim - len(port.shape) + 1 :])
    return np.array(array, port.dtype, order="C")


def open_runner(model: ModelFile, scratch: Path) -> Runner:
    module = {"ir": "openvino_runner", "ncnn": "ncnn_runner", "onnx": "onnx_runner"}[model.format]
    return importlib.import_module(f"{__name__}.{module}").load(model, scratch)
