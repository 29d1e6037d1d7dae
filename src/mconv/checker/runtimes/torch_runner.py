"""PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from mconv.checker.runtimes.runner import Refused, Runner
from mconv.checker.specs import TIMED, Case, ModelFile
from mconv.files.torch_files import TorchModel
from mconv.results.conversions import Port

_THREADS = torch.get_num_threads()


def _port(name: str, tensor: Any) -> Port:
    shape = tuple(size if isinstance(size, int) else "?" for size in tensor.shape)
    return Port(name, shape, str(tensor.dtype).removeprefix("torch."))


class TorchRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        torch.set_num_threads(1 if model.configuration == TIMED else _THREADS)
        self.loaded = TorchModel(model.path)

    def ports(self) -> tuple[list[Port], list[Port]]:
        if not self.loaded.program:  # TorchScript states none
            return [], []
        inputs = [*map(_port, self.loaded.input_names, self.loaded.examples())]
        return inputs, [_port(*pair) for pair in self.loaded.stated_outputs().items()]

    def infer(self, inputs: Case) -> Case:
        fed = {port.name: torch.from_numpy(array) for port, array in zip(self.model.all_inputs, inputs)}
        results = (
            self.loaded([fed[name] for name in self.loaded.input_names])
            if fed.keys() == {*self.loaded.input_names}
            else {}
        )
        if not results or not results.keys() >= {*self.model.all_outputs}:
            raise Refused("it runs only the whole module, so export the part as a module of its own")
        return [results[name].detach().numpy().copy() for name in self.model.all_outputs or results]


load = TorchRunner
