"""The passes that run for ONNX alone, after the shared ones."""

from __future__ import annotations

from functools import partial

from mconv.converters.onnx.passes.compressed import choose_compressed_layers
from mconv.converters.onnx.passes.fast_forms import prelu_to_relus, preprocess_planes, softmax_by_planes
from mconv.converters.onnx.passes.quantized import to_integer_patterns
from mconv.converters.profile import Findings, Profile
from mconv.passes.driver import Pass, RuleSet
from mconv.passes.initial_values import branch_around_initial_values
from mconv.passes.rules.norms import affine_to_batch_norm


def pass_list(profile: Profile, findings: Findings) -> list[Pass]:
    return [
        Pass("compressed-weights", partial(choose_compressed_layers, profile=profile)),
        Pass("quantized", partial(to_integer_patterns, profile=profile, findings=findings)),
        Pass("fast-forms", RuleSet([preprocess_planes, prelu_to_relus, softmax_by_planes, affine_to_batch_norm])),
        Pass("initial-values", branch_around_initial_values),
    ]
