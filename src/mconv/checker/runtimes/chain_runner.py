"""Several models, each in its own runtime, where one feeds the next."""

from __future__ import annotations

from pathlib import Path

from mconv.checker.runtimes.runner import Runner, open_runner
from mconv.checker.specs import Case, ModelFile


class ChainRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        self.runners = []
        for number, stage in enumerate(model.stages):
            (folder := scratch / str(number)).mkdir()
            self.runners.append(open_runner(stage.model, folder))

    def infer(self, inputs: Case) -> Case:
        tensors = {port.name: array for port, array in zip(self.model.inputs, inputs)}
        for stage, runner in zip(self.model.stages, self.runners):
            (results,) = runner.run([[[tensors[feed] if isinstance(feed, str) else feed for feed in stage.feeds]]])
            tensors |= zip(stage.names, results)
        return [tensors[name] for name in self.model.outputs]


load = ChainRunner
