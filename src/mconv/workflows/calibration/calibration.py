"""Calibration: finds the range of each layer's input, and the layers that cannot bear the rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress

import numpy as np

from mconv.checker.compare.detections import compare_detections
from mconv.checker.compare.measures import compare_tensors
from mconv.checker.compare.tally import class_agreement, meets_share
from mconv.checker.inputs import generated, prompts
from mconv.checker.plan.planning import written_file
from mconv.checker.runtimes.process import RunFailed, call
from mconv.checker.specs import DEFAULTS, Array, Case, ModelFile, Plan
from mconv.converters.dispatch import prepare_writer
from mconv.converters.profile import Profile
from mconv.converters.registry import TARGETS
from mconv.errors import ModelError
from mconv.ir.graph import Graph, Output
from mconv.ir.node import Node
from mconv.passes import int8, pass_lists
from mconv.passes.copying import copy_graph
from mconv.passes.driver import run_passes
from mconv.support.scratch import temporary_folder
from mconv.workflows.calibration.histograms import distribution

_ERROR_BUDGET = 0.3  # of the check's limit, which leaves room for inputs that the calibration has not seen
# Detections and labels have no limit to take a share of, so these stand in for one.
_MIN_CLEAR_SCORE, _MAX_LOST_DETECTIONS, _MAX_UNEQUAL_LABELS = 0.5, 0.3, 0.05
_MAX_GROUPS, _MAX_FLOAT_SHARE = 32, 1 / 3
_SAMPLES_TO_RANK, _SAMPLES_TO_CHOOSE, _SAMPLES_FOR_TOP_1 = 3, 8, 256


class Calibrator:
    """Runs variants of the graph on the samples, in the target's own runtime."""

    def __init__(self, graph: Graph, profile: Profile, plan: Plan) -> None:
        if plan.over_limit:
            raise ModelError(f"calibration cannot start: {plan.over_limit}", "or convert without int8")
        self.graph, self.profile, self.plan = graph, profile, plan
        self.format = TARGETS[profile.format]
        self.cases = prompts.given_prompts(plan) if plan.decoding else generated.given_cases(plan)

    @contextmanager
    def _written(self, graph: Graph, precision: str = "keep") -> Iterator[ModelFile]:
        writer = prepare_writer(graph, replace(self.profile, precision=precision))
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
            histograms = call(model, self.plan.time_limit, f"{__package__}.histograms:histograms", self.cases)
        found = {
            value: int8.best_range(*distribution(counts), self.format.has_int8_layers)
            for value, counts in zip(inputs_of_layers, histograms)
        }
        return [found[node.x] for node in layers]

    def sensitive_layers(self, ranges: Mapping[Node, int8.Range], scheme: int8.Scheme, check: Plan) -> list[Node]:
        """The fewest of the most sensitive layers without which the outputs stay well within the tolerance.

        With `min_top_1`, more follow until the best class agrees that often, also on the samples of the `check`.
        """
        count = len(ranges)
        group_count = min(count, _MAX_GROUPS)
        # One row for each group of neighbouring layers, with a 1 for its members.
        groups = np.eye(group_count)[:, np.arange(count) * group_count // count]
        max_groups = int(len(groups) * _MAX_FLOAT_SHARE)
        with self._written(int8.switchable(self.graph, ranges, scheme)) as model:
            errors = self._relative_errors(model, np.ones((1, count)), _SAMPLES_TO_CHOOSE)
            is_close = not max_groups or errors.max() <= _ERROR_BUDGET
            if is_close and self.plan.min_top_1 is None:
                return []
            sensitivity = self._relative_errors(model, groups, _SAMPLES_TO_RANK).mean(axis=1)
            # Row n has the n most sensitive groups in float.
            settings = 1 - np.vstack([np.zeros(count), groups[np.argsort(-sensitivity, kind="stable")]]).cumsum(axis=0)
            chosen = 0
            if not is_close:
                worst = self._relative_errors(model, settings[1 : max_groups + 1], _SAMPLES_TO_CHOOSE).max(axis=1)
                chosen = 1 + int(np.maximum(worst, _ERROR_BUDGET).argmin())
        if self.plan.min_top_1 is not None:
            chosen += self._more_for_top_1(
                [dict(compress(ranges.items(), row)) for row in settings[chosen:]], scheme, check
            )
        return [node for node, is_int8 in zip(ranges, settings[chosen]) if not is_int8]

    def _more_for_top_1(self, choices: Sequence[Mapping[Node, int8.Range]], scheme: int8.Scheme, check: Plan) -> int:
        """The position of a choice that meets the share, or else the last. Each runs as it would be written."""
        sets = [self.cases[:: math.ceil(len(self.cases) / _SAMPLES_FOR_TOP_1)], generated.given_cases(check)]

        def results(graph: Graph, precision: str) -> list[list[Case]]:
            with self._written(graph, precision) as model:
                model = replace(model, configuration=DEFAULTS)
                return [call(model, self.plan.time_limit, "run", [[case] for case in cases]) for cases in sets]

        wanted, at = results(copy_graph(self.graph), "keep"), 0
        while at < len(choices) - 1:
            copied = copy_graph(self.graph)
            ranges = {node: choices[at][own] for own, node in zip(self.graph.nodes, copied.nodes) if own in choices[at]}
            passes = [*pass_lists.to_int8(ranges, scheme), *pass_lists.to_precision("int8", self.profile.float_layers)]
            run_passes(copied, passes)
            rankings = [
                class_agreement(self.plan, index, [(want[index], got[index]) for want, got in zip(*sides)])
                for sides in zip(wanted, results(copied, "int8"))
                for index in range(len(self.plan.outputs))
            ]
            if all(meets_share(self.plan, ranking) for ranking in rankings if ranking):
                return at
            at += 1 + at // 3
        return len(choices) - 1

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
