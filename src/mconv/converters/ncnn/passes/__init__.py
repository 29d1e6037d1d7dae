"""The passes that run for ncnn alone, after the shared ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mconv.analysis.sizing import growing_symbols
from mconv.converters.ncnn import releases
from mconv.converters.ncnn.own_ops import Affine
from mconv.converters.ncnn.passes import channel_padding, convolutions, fast_forms, thin_convolutions, volumes
from mconv.converters.ncnn.passes.stacking import stack_samples
from mconv.converters.profile import Findings, Profile
from mconv.ir import ops
from mconv.ir.graph import Graph
from mconv.ir.node import Node
from mconv.passes.driver import Pass, RuleFamily, RuleSet, Run, has_any, on_demand
from mconv.passes.exact_division import divide_exactly_for_quantized_outputs
from mconv.passes.rules.simplify import merge_clips, merge_transposes
from mconv.passes.rules.weights import fold_bias


def _rules(name: str, *needed: type[Node]) -> RuleSet:
    return RuleSet([RuleFamily(f"{__name__}.{name}", *needed)])


def _run(name: str, is_needed: Callable[[Graph], object], **arguments: object) -> Run:
    return on_demand(f"{__name__}.{name}", is_needed, **arguments)


def pass_list(profile: Profile, findings: Findings) -> list[Pass]:
    def is_quantized(graph: Graph) -> bool:
        return profile.stays_quantized(graph) and not graph.decoder

    dilation_rules, volume_rules = [convolutions.remove_dilation], [volumes.convolve_slices]
    if profile.may_use(releases.SHAPE_EXPRESSIONS):
        dilation_rules.append(convolutions.remove_dilation_at_any_size)
        volume_rules.append(volumes.convolve_slices_at_any_size)
    dynamic_rules = RuleFamily(f"{__name__}.dynamic_quantization:RULES", ops.Cast), fold_bias
    dynamic = RuleSet(dynamic_rules if profile.precision == "keep" else (), enters_bodies=False)
    join_masks = RuleFamily(f"{__name__}.attention_masks:JOINING_RULES", ops.Softmax)
    compress = _run("compressed:choose_compressed_layers", profile.chooses_weights, profile=profile)
    return [
        Pass("masked-assignments", _rules("masked_assignments:RULES", ops.ScatterND)),
        Pass("comparisons", _run("special_values:guard_comparisons", has_any(ops.Comparison))),
        Pass("special-values", _run("special_values:lower_tests", has_any(ops.Comparison, ops.FloatTest))),
        Pass("exact-division", divide_exactly_for_quantized_outputs),
        Pass("buckets", _rules("buckets:RULES", ops.Min, ops.Clip, ops.Cast)),
        Pass("noise-inputs", on_demand("mconv.passes.noise:noise_to_inputs", has_any(ops.Random))),
        Pass("state", _run("state:fit_state", growing_symbols, profile=profile)),
        Pass("compressed-weights", compress),
        Pass("dynamic-quantization", dynamic),
        Pass("quantized", _run("quantized:lower_quantization", is_quantized, profile=profile, findings=findings)),
        *(Pass("affine", _rules(f"affine:{step}_RULES", Affine)) for step in ("MERGING", "FOLDING", "SPELLING")),
        Pass("joined-masks", RuleSet([join_masks, merge_transposes])),
        Pass("masked-rows", _run("masked_rows:open_fully_masked_rows", has_any(ops.Softmax, ops.Attention))),
        Pass("split-heads", _rules("attention_masks:SPLITTING_RULES", ops.Attention)),
        Pass("fp16-forms", _rules("fp16_forms:RULES", ops.Div, ops.Where)),
        *(Pass("fast-forms", RuleSet(rules)) for rules in fast_forms.RULE_SETS),
        Pass("volumes", RuleSet(volume_rules)),
        Pass("channel-padding", channel_padding.pad_channels),
        Pass("stacking", partial(stack_samples, findings=findings)),
        Pass("thin-convolutions", RuleSet(thin_convolutions.RULES)),
        Pass("convolutions", RuleSet([convolutions.activate_before_moving, merge_clips, *dilation_rules])),
    ]
