"""onnxruntime, without its graph optimisations: the verdict is about the graph as it is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime

from mconv.checker.plan import Case, ModelFile
from mconv.checker.runners import Runner
from mconv.results import Port


def _port(node: Any) -> Port:
    dtype = node.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) or (size and size.isidentifier()) else "?" for size in node.shape)
    return Port(node.name, shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))


class OnnxRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(model.path, options, ["CPUExecutionProvider"])

    def ports(self) -> tuple[list[Port], list[Port]]:
        return [*map(_port, self.session.get_inputs())], [*map(_port, self.session.get_outputs())]

    def infer(self, inputs: Case) -> Case:
        return self.session.run(list(self.model.outputs), {port.name: array for port, array in zip(self.model.inputs, inputs)})


load = OnnxRunner
