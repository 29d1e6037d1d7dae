"""`--precision int8`: finds the range of each layer's input, and the layers that cannot bear the rounding."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mconv.api.formats import Progress
from mconv.checker import ModelFile, Plan, RunFailed, inputs
from mconv.checker.compare import compare_tensors
from mconv.checker.detections import compare_detections
from mconv.checker.plan import Array, Case
from mconv.checker.process import call
from mconv.checker.sketches import distribution
from mconv.converters.dispatch import prepare_writer
from mconv.converters.profile import Profile
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, UsageError
from mconv.ir.graph import Graph, Node, Output
from mconv.passes import int8, optimize

_HELD_OUT_SHARE, _MAX_HELD_OUT = 8, 16
_AIM = 0.3  # of the check's limit, which leaves room for inputs that the calibration has not seen
# Detections and labels have no limit to take a share of, so these stand in for one.
_MIN_CLEAR_SCORE, _MAX_LOST_DETECTIONS, _MAX_UNEQUAL_LABELS = 0.5, 0.3, 0.05
_MAX_GROUPS, _LARGEST_FLOAT_SHARE = 32, 1 / 3
_SAMPLES_TO_RANK, _SAMPLES_TO_CHOOSE = 3, 8


def held_out(count: int) -> range:
    """Which of the samples for calibration the check gets instead. Of a few, none can be spared."""
    return range(_HELD_OUT_SHARE - 1, count, max(_HELD_OUT_SHARE, count // _MAX_HELD_OUT))


def quantize(graph: Graph, target_format: str, calibration: Plan | None, progress: Progress) -> None:
    for_ncnn, was_int8 = target_format == "ncnn", graph.compute_precision == "int8"
    if not was_int8 and not calibration:
        raise UsageError(
            "the model is not quantised, so int8 needs samples of its input", "name them with --calibrate FOLDER"
        )
    int8.clamp_instead_of_rounding(graph)
    optimize(graph)
    layers = int8.quantizable(graph, for_ncnn)
    calibrator = _Calibrator(graph, target_format, calibration) if calibration and layers else None
    progress("finding the ranges for int8")
    found = calibrator.ranges(layers) if calibrator else [int8.stated_range(node.x) for node in layers]
    ranges = {node: limits for node, limits in zip(layers, found) if limits and limits[0] < limits[1]}
    if not ranges and not was_int8:
        raise ModelError("the model has no convolution or dense layer that can be int8", "choose --precision fp16")
    _note_float(graph, [node for node in layers if node not in ranges], len(layers), "their input has no known range")
    if calibrator and ranges:
        progress("finding the layers that suffer most from int8")
        sensitive = calibrator.sensitive_layers(ranges)
        _note_float(graph, sensitive, len(layers), "int8 there would cost too much accuracy")
        ranges = {node: limits for node, limits in ranges.items() if node not in sensitive}
    int8.quantize(graph, ranges, for_ncnn)


def _note_float(graph: Graph, nodes: Sequence[Node], total: int, reason: str) -> None:
    if nodes:
        graph.note(
            f"{len(nodes)} of {total} layers stay float, as {reason}: " + ", ".join(f'"{node.name}"' for node in nodes)
        )


class _Calibrator:
    """Runs variants of the graph on the samples, in the target's own runtime."""

    def __init__(self, graph: Graph, target_format: str, plan: Plan) -> None:
        self.graph, self.format, self.plan = graph, target_format, plan
        self.cases = inputs.given_cases(plan)
        self.states = inputs.initial_states(plan)

    @contextmanager
    def _written(self, graph: Graph) -> Iterator[ModelFile]:
        writer = prepare_writer(graph, Profile(self.format))
        if writer.obstacles:
            raise writer.obstacles.error("the model cannot be written for calibration")
        with tempfile.TemporaryDirectory(prefix="mconv-") as folder:
            saved, names = (
                writer.save(Path(folder, f"calibration{FORMATS[self.format].suffix}")),
                [port.name for port in writer.outputs],
            )
            try:
                yield ModelFile(self.format, saved[0], saved[-1], writer.inputs, names, graph.states)
            except RunFailed as failure:
                raise ModelError(
                    f"calibration failed: {failure}", "see whether the model converts without int8"
                ) from None

    def ranges(self, layers: Sequence[Node]) -> list[int8.Range | None]:
        taps = list(dict.fromkeys(node.x for node in layers))
        outputs = [Output(f"tap{at}", value) for at, value in enumerate(taps)]
        with self._written(replace(self.graph, outputs=outputs, notes=[])) as model:
            histograms = call(model, self.plan.time_limit, "histograms", self.cases, self.states)
        found = {
            value: int8.best_range(*distribution(counts), self.format == "ncnn")
            for value, counts in zip(taps, histograms)
        }
        return [found[node.x] for node in layers]

    def sensitive_layers(self, ranges: Mapping[Node, int8.Range]) -> list[Node]:
        """The fewest of the most harmful layers without which the outputs stay well within the tolerance."""
        count = len(ranges)
        groups = np.eye(min(count, _MAX_GROUPS))[:, np.arange(count) * min(count, _MAX_GROUPS) // count]
        most = int(len(groups) * _LARGEST_FLOAT_SHARE)
        with self._written(int8.switchable(self.graph, ranges, self.format == "ncnn")) as model:
            if not most or self._excesses(model, np.ones((1, count)), _SAMPLES_TO_CHOOSE).max() <= _AIM:
                return []
            harm = self._excesses(model, groups, _SAMPLES_TO_RANK).mean(axis=1)
            settings = 1 - groups[np.argsort(-harm, kind="stable")[:most]].cumsum(axis=0)
            worst = self._excesses(model, settings, _SAMPLES_TO_CHOOSE).max(axis=1)
        chosen = settings[np.maximum(worst, _AIM).argmin()]
        return [node for node, is_int8 in zip(ranges, chosen) if not is_int8]

    def _excesses(self, model: ModelFile, settings: Array, samples: int) -> Array:
        """For each setting of the switches and each sample, the error against float in units of the limit."""
        cases = self.cases[:: -(-len(self.cases) // samples)]
        runs = [[[setting[None], *case]] for setting in (0 * settings[0], *settings) for case in cases]
        results: list[Case] = call(model, self.plan.time_limit, "run", runs, self.states)
        excesses = [
            max(self._excess(index, *pair) for index, pair in enumerate(zip(results[at % len(cases)], result)))
            for at, result in enumerate(results[len(cases) :])
        ]
        return np.reshape(excesses, (len(settings), len(cases)))

    def _excess(self, index: int, want: Array, got: Array) -> float:
        if self.plan.outputs[index].is_detection:
            return compare_detections(want, got, self.plan.tolerance, _MIN_CLEAR_SCORE).error / _MAX_LOST_DETECTIONS
        difference = compare_tensors(want, got, self.plan.tolerance)
        return difference.error / _MAX_UNEQUAL_LABELS if difference.measure == "unequal share" else difference.excess
