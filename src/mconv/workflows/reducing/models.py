"""One model of a failed check: its file's layers, and the tensors that its runtime computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mconv.checker.locate.sketches import Sketch
from mconv.checker.runtimes.process import Worker
from mconv.checker.runtimes.runner import fit
from mconv.checker.specs import Array, Case, ModelFile
from mconv.converters.cutter import CannotCut
from mconv.converters.dispatch import open_cutter
from mconv.converters.registry import FORMATS
from mconv.results.conversions import Port


class Side:
    """`case` has the inputs as this model gets them. Ports have the cutter's names, and the sizes for that case."""

    def __init__(self, model: ModelFile, worker: Worker, case: Case) -> None:
        self.model, self.worker, self.case, self.format = model, worker, case, FORMATS[model.format]
        self.cutter = open_cutter(model.path, self.format, model.weights)
        self.inputs = [
            Port(self._required(port.name), fit(array, port).shape, port.dtype)
            for port, array in zip(model.inputs, case)
        ]
        self.outputs = [*map(self._required, model.outputs)]
        self.whole = self.cutter.span({port.name for port in self.inputs}, self.outputs)
        self.data = self._data_tensors()
        self._values: dict[str, Array] = {}

    def _required(self, name: str) -> str:
        if (found := self.cutter.tensor([name])) is None:
            raise CannotCut(f'several tensors of {self.model.path.name} are named "{name}"')
        return found

    def _data_tensors(self) -> set[str]:
        """The computed tensors that follow the values of the inputs, and not only their sizes."""
        found = set(self.whole.inputs)
        for layer in self.whole.layers:
            if not layer.reads_only_sizes and not found.isdisjoint(layer.inputs):
                found.update(layer.outputs)
        return found - self.whole.inputs

    def trace(self) -> Sequence[Sketch]:
        return self.worker.call(self.model, "trace", self.case)

    def port(self, tensor: Sketch) -> Port | None:
        """None unless a part can end there."""
        if (name := self.cutter.tensor(tensor.names)) is None:
            return None
        if name not in self.outputs:
            name = self.cutter.before_forks(name)
            if not (name in self.data and tensor.size and "float" in tensor.dtype):
                return None
        return Port(name, tensor.shape, tensor.dtype)

    def values(self, names: Sequence[str]) -> list[Array]:
        """Inner tensors, with a batch axis where the format has none."""
        if missing := [name for name in names if name not in self._values]:
            (results,) = self.worker.call(replace(self.model, outputs=missing, is_cut=True), "run", [[self.case]])
            self._values |= zip(missing, results)
        return [self._values[name] if self.format.has_batch_axis else self._values[name][None] for name in names]
