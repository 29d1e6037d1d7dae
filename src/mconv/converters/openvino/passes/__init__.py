"""The passes that run for OpenVINO alone, after the shared ones."""

from __future__ import annotations

from mconv.converters.profile import Profile
from mconv.passes.driver import Pass
from mconv.passes.initial_values import branch_around_initial_values
from mconv.passes.quantized import restore_small_weights


def pass_list(profile: Profile) -> list[Pass]:
    return [
        Pass("small-weights", restore_small_weights),
        Pass("initial-values", branch_around_initial_values),
    ]
