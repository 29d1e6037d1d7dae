"""The passes that run for OpenVINO alone, after the shared ones."""

from __future__ import annotations

from mconv.converters.profile import Findings, Profile
from mconv.ir import ops
from mconv.passes.driver import Pass, has_any, on_demand
from mconv.passes.exact_division import divide_exactly_for_quantized_outputs
from mconv.passes.initial_values import branch_around_initial_values


def pass_list(profile: Profile, findings: Findings) -> list[Pass]:
    is_quantized = has_any(ops.FakeQuantize, ops.QuantizeLinear)
    to_int8 = on_demand(f"{__name__}.quantized:to_safe_int8", is_quantized, profile=profile, findings=findings)
    return [
        Pass("quantized", to_int8),
        Pass("exact-division", divide_exactly_for_quantized_outputs),
        Pass("initial-values", branch_around_initial_values),
    ]
