"""The passes that run for ncnn alone, after the shared ones."""

from __future__ import annotations

from functools import partial

from mconv.converters.ncnn import releases
from mconv.converters.ncnn.passes import (
    affine,
    buckets,
    channel_padding,
    convolutions,
    dynamic_quantization,
    fast_forms,
    fp16_forms,
    masked_assignments,
    masked_rows,
    special_values,
    thin_convolutions,
)
from mconv.converters.ncnn.passes.compressed import choose_compressed_layers
from mconv.converters.ncnn.passes.stacking import stack_samples
from mconv.converters.ncnn.passes.state import fit_state
from mconv.converters.profile import Findings, Profile
from mconv.ir.graph import Graph
from mconv.passes.driver import Pass, RuleSet
from mconv.passes.exact_division import divide_exactly_for_quantized_outputs
from mconv.passes.noise import noise_to_inputs


def _lower_quantization(graph: Graph, profile: Profile, findings: Findings) -> None:
    if profile.stays_quantized(graph) and not graph.decoder:
        from mconv.converters.ncnn.passes.quantized import lower_quantization

        lower_quantization(graph, profile, findings)


def pass_list(profile: Profile, findings: Findings) -> list[Pass]:
    dilation_rules = [convolutions.remove_dilation]
    if profile.may_use(releases.first_with_param("Reshape", "shape_expr")):
        dilation_rules.append(convolutions.remove_dilation_at_any_size)
    dynamic_rules = dynamic_quantization.RULES if profile.precision == "keep" else ()
    return [
        Pass("masked-assignments", RuleSet([masked_assignments.assign_to_all_rows])),
        Pass("comparisons", special_values.guard_comparisons),
        Pass("special-values", special_values.lower_tests),
        Pass("exact-division", divide_exactly_for_quantized_outputs),
        Pass("buckets", RuleSet([buckets.look_up_buckets])),
        Pass("noise-inputs", noise_to_inputs),
        Pass("state", partial(fit_state, profile=profile)),
        Pass("compressed-weights", partial(choose_compressed_layers, profile=profile)),
        Pass("dynamic-quantization", RuleSet(dynamic_rules, enters_bodies=False)),
        Pass("quantized", partial(_lower_quantization, profile=profile, findings=findings)),
        *(Pass("affine", RuleSet(rules)) for rules in affine.RULE_SETS),
        Pass("masked-rows", masked_rows.open_fully_masked_rows),
        Pass("fp16-forms", RuleSet(fp16_forms.RULES)),
        *(Pass("fast-forms", RuleSet(rules)) for rules in fast_forms.RULE_SETS),
        Pass("channel-padding", channel_padding.pad_channels),
        Pass("stacking", partial(stack_samples, findings=findings)),
        Pass("thin-convolutions", RuleSet(thin_convolutions.RULES)),
        Pass("convolutions", RuleSet([convolutions.activate_before_moving, *dilation_rules])),
    ]
