"""The passes that run for ONNX alone, after the shared ones."""

from __future__ import annotations

from mconv.converters.onnx.passes import fast_forms
from mconv.converters.profile import Findings, Profile
from mconv.ir.graph import Graph
from mconv.passes.driver import Pass, RuleSet, on_demand
from mconv.passes.initial_values import branch_around_initial_values
from mconv.passes.rules.norms import affine_to_batch_norm


def pass_list(profile: Profile, findings: Findings) -> list[Pass]:
    def is_quantized(graph: Graph) -> bool:
        return graph.compute_precision == "int8"

    compress = on_demand(f"{__name__}.compressed:choose_compressed_layers", profile.chooses_weights, profile=profile)
    quantize = on_demand(f"{__name__}.quantized:to_integer_patterns", is_quantized, profile=profile, findings=findings)
    return [
        Pass("compressed-weights", compress),
        Pass("quantized", quantize),
        Pass("fast-forms", RuleSet([*fast_forms.RULES, affine_to_batch_norm])),
        Pass("initial-values", branch_around_initial_values),
    ]
