"""Calibration: finds the range of each layer's input, and the layers that cannot bear the rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from mconv.checker.compare.detections import compare_detections
from mconv.checker.compare.measures import compare_tensors
from mconv.checker.inputs import generated, prompts
from mconv.checker.locate.sketches import distribution
from mconv.checker.plan.planning import written_file
from mconv.checker.runtimes.process import RunFailed, call
from mconv.checker.specs import Array, Case, ModelFile, Plan
from mconv.converters.dispatch import prepare_writer
from mconv.converters.profile import Profile
from mconv.converters.registry import TARGETS
from mconv.errors import ModelError
from mconv.ir.graph import Graph, Output
from mconv.ir.node import Node
from mconv.passes import int8
from mconv.passes.copying import copy_graph
from mconv.support.scratch import temporary_folder

_ERROR_BUDGET = 0.3  # of the check's limit, which leaves room for inputs that the calibration has not seen
# Detections and labels have no limit to take a share of, so these stand in for one.
_MIN_CLEAR_SCORE, _MAX_LOST_DETECTIONS, _MAX_UNEQUAL_LABELS = 0.5, 0.3, 0.05
_MAX_GROUPS, _MAX_FLOAT_SHARE = 32, 1 / 3
_SAMPLES_TO_RANK, _SAMPLES_TO_CHOOSE = 3, 8


class Calibrator:
    """Runs variants of the graph on the samples, in the target's own runtime."""

    def __init__(self, graph: Graph, profile: Profile, plan: Plan) -> None:
        if plan.over_limit:
            raise ModelError(f"calibration cannot start: {plan.over_limit}", "or convert without int8")
        self.graph, self.profile, self.plan = graph, replace(profile, precision="keep"), plan
        self.format = TARGETS[profile.format]
        self.cases = prompts.given_prompts(plan) if plan.decoding else generated.given_cases(plan)

    @contextmanager
    def _written(self, graph: Graph) -> Iterator[ModelFile]:
        writer = prepare_writer(graph, self.profile)
        if writer.obstacles:
            raise writer.obstacles.error("the model cannot be written for calibration")
        with temporary_folder() as folder:
            saved = writer.save(folder / f"calibration{self.format.suffix}")
            try:
                yield written_file(writer, saved, carries_all=self.plan.is_decoder)
            except RunFailed as failure:
                raise ModelError(
                    f"calibration failed: {failure}", "see whether the model converts without int8"
                ) from None

    def ranges(self, layers: Sequence[Node]) -> list[int8.Range | None]:
        inputs_of_layers = list(dict.fromkeys(node.x for node in layers))
        outputs = [Output(f"tap{at}", value) for at, value in enumerate(inputs_of_layers)]
        outputs += map(self.graph.output_of, self.graph.state)
        with self._written(copy_graph(replace(self.graph, outputs=outputs))) as model:
            histograms = call(model, self.plan.time_limit, "histograms", self.cases)
        found = {
            value: int8.best_range(*distribution(counts), self.format.has_int8_layers)
            for value, counts in zip(inputs_of_layers, histograms)
        }
        return [found[node.x] for node in layers]

    def sensitive_layers(self, ranges: Mapping[Node, int8.Range], scheme: int8.Scheme) -> list[Node]:
        """The fewest of the most sensitive layers without which the outputs stay well within the tolerance."""
        count = len(ranges)
        group_count = min(count, _MAX_GROUPS)
        # One row for each group of neighbouring layers, with a 1 for its members.
        groups = np.eye(group_count)[:, np.arange(count) * group_count // count]
        max_groups = int(len(groups) * _MAX_FLOAT_SHARE)
        with self._written(int8.switchable(self.graph, ranges, scheme)) as model:
            if (
                not max_groups
                or self._relative_errors(model, np.ones((1, count)), _SAMPLES_TO_CHOOSE).max() <= _ERROR_BUDGET
            ):
                return []
            sensitivity = self._relative_errors(model, groups, _SAMPLES_TO_RANK).mean(axis=1)
            settings = 1 - groups[np.argsort(-sensitivity, kind="stable")[:max_groups]].cumsum(axis=0)
            worst = self._relative_errors(model, settings, _SAMPLES_TO_CHOOSE).max(axis=1)
        chosen = settings[np.maximum(worst, _ERROR_BUDGET).argmin()]
        return [node for node, is_int8 in zip(ranges, chosen) if not is_int8]

    def _relative_errors(self, model: ModelFile, settings: Array, samples: int) -> Array:
        """For each setting of the switches and each sample, the error against float in units of the limit."""
        cases = self.cases[:: math.ceil(len(self.cases) / samples)]
        runs = [[[setting[None], *case]] for setting in (np.zeros_like(settings[0]), *settings) for case in cases]
        results: list[Case] = call(model, self.plan.time_limit, "run", runs)
        errors = [
            max(self._relative_error(index, *pair) for index, pair in enumerate(zip(results[at % len(cases)], result)))
            for at, result in enumerate(results[len(cases) :])
        ]
        return np.reshape(errors, (len(settings), len(cases)))

    def _relative_error(self, index: int, want: Array, got: Array) -> float:
        if self.plan.outputs[index].is_detection:
            return compare_detections(want, got, self.plan.tolerance, _MIN_CLEAR_SCORE).error / _MAX_LOST_DETECTIONS
        difference = compare_tensors(want, got, self.plan.tolerance)
        return difference.error / _MAX_UNEQUAL_LABELS if difference.measure == "unequal share" else difference.excess
