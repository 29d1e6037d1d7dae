"""The passes that run for ONNX alone, after the shared ones."""

from __future__ import annotations

from mconv.converters.profile import Profile
from mconv.passes.driver import Pass


def pass_list(profile: Profile) -> list[Pass]:
    """The graph has ONNX's semantics already, and onnxruntime computes integers at their full width."""
    return []
