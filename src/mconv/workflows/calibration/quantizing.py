"""Chooses the layers that become int8, and the range of each one's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mconv.checker.plan.planning import with_samples
from mconv.checker.plan.sample_ranges import range_warnings
from mconv.checker.specs import Plan
from mconv.converters.profile import Profile
from mconv.converters.registry import TARGETS
from mconv.errors import ModelError, UsageError
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.options.checking import Inputs
from mconv.passes import int8, pass_lists
from mconv.passes.driver import run_passes
from mconv.passes.quantized import MAX_SIGNED_WEIGHT
from mconv.support.notes import note
from mconv.support.progress import Progress
from mconv.workflows.calibration.calibration import Calibrator

_HELD_OUT_STRIDE, _MAX_HELD_OUT = 8, 16


def quantize(
    graph: Graph,
    source_inputs: Sequence[Value],
    profile: Profile,
    plan: Plan | None,
    samples: Inputs,
    progress: Progress,
) -> Plan | None:
    """Returns the plan for the check, which takes real samples: generated ones lie outside the calibrated ranges."""
    by_name = {value.name: value for value in source_inputs}
    fed = [by_name[spec.name] for spec in plan.trials[0]] if plan and plan.trials else []
    calibration = with_samples(plan, fed, samples) if plan and samples else None
    for warning in range_warnings(calibration, "--calibrate") if calibration else ():
        note(warning)
    if plan and calibration and not plan.given:
        calibration, plan = _hold_out(calibration)
    _quantize_layers(graph, profile, calibration, plan, progress)
    return plan


def _hold_out(plan: Plan) -> tuple[Plan, Plan]:
    """Splits the samples between the calibration and the check. Of a few, none can be spared."""
    count = len(plan.given)
    held_out = range(_HELD_OUT_STRIDE - 1, count, max(_HELD_OUT_STRIDE, count // _MAX_HELD_OUT))
    if not held_out:
        note("the check runs on the samples of the calibration; give others with --input")
        return plan, plan
    calibration = replace(plan, given=[case for at, case in enumerate(plan.given) if at not in held_out])
    return calibration, replace(plan, given=[plan.given[at] for at in held_out])


def _scheme(profile: Profile) -> int8.Scheme:
    target = TARGETS[profile.format]
    if target.has_7_bit_weights and profile.compressed_weights != "fast":
        return int8.Scheme(target.has_int8_layers, MAX_SIGNED_WEIGHT)
    return int8.Scheme(target.has_int8_layers)


def _quantize_layers(
    graph: Graph, profile: Profile, calibration: Plan | None, check: Plan | None, progress: Progress
) -> None:
    scheme, was_int8 = _scheme(profile), graph.compute_precision == "int8"
    if not was_int8 and not calibration:
        raise UsageError(
            "the model is not quantised, so int8 needs samples of its input", "name them with --calibrate FOLDER"
        )
    run_passes(graph, pass_lists.BEFORE_INT8)
    layers = int8.quantizable(graph, scheme.as_layers, profile.float_layers)
    calibrator = Calibrator(graph, profile, calibration) if calibration and layers else None
    progress("finding the ranges for int8")
    found = calibrator.ranges(layers) if calibrator else [int8.stated_range(node.x) for node in layers]
    ranges = {node: limits for node, limits in zip(layers, found) if limits and limits[0] < limits[1]}
    if not ranges and not was_int8:
        raise ModelError(
            "the model has no convolution or dense layer that can be int8",
            "choose --precision fp16, without --calibrate",
        )
    _note_float([node for node in layers if node not in ranges], len(layers), "their input has no known range")
    if calibrator and check and ranges:
        progress("finding the layers that suffer most from int8")
        sensitive = calibrator.sensitive_layers(ranges, scheme, check)
        _note_float(sensitive, len(layers), "int8 there would cost too much accuracy")
        ranges = {node: limits for node, limits in ranges.items() if node not in sensitive}
    run_passes(graph, pass_lists.to_int8(ranges, scheme))


def _note_float(nodes: Sequence[Node], total: int, reason: str) -> None:
    if nodes:
        note(
            f"{len(nodes)} of {total} layers stay float, as {reason}: " + ", ".join(f'"{node.name}"' for node in nodes)
        )
