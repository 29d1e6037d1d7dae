"""Converts models between OpenVINO IR, ncnn and ONNX, and checks the result in the real runtimes.

The names in `__all__` are the public interface. Everything else may change.
"""

TYPE_CHECKING = False  # importing typing takes time, in which the command could not yet handle Ctrl-C

if TYPE_CHECKING:
    from typing import Any

    from mconv.api.batching import batch
    from mconv.api.checking import check
    from mconv.api.conversion import convert
    from mconv.api.inspection import inspect
    from mconv.api.pipelines.converting import convert_pipeline
    from mconv.api.pipelines.describing import export_pipeline, inspect_pipeline
    from mconv.api.pipelines.fusing import fuse_pipeline
    from mconv.api.synthesis import synth
    from mconv.converters.ncnn.custom import CustomLayer, ncnn_layer
    from mconv.errors import MconvError, ModelError, NotEquivalentError, Obstacle, UsageError
    from mconv.results import (
        Batch,
        BatchItem,
        Check,
        Conversion,
        FirstDifference,
        GroupSummary,
        Inspection,
        LayerSummary,
        OutputCheck,
        PipelineInspection,
        Port,
        Ranking,
        StageSummary,
    )

__all__ = [
    "Batch",
    "BatchItem",
    "Check",
    "Conversion",
    "CustomLayer",
    "FirstDifference",
    "GroupSummary",
    "Inspection",
    "LayerSummary",
    "MconvError",
    "ModelError",
    "NotEquivalentError",
    "Obstacle",
    "OutputCheck",
    "PipelineInspection",
    "Port",
    "Ranking",
    "StageSummary",
    "UsageError",
    "batch",
    "check",
    "convert",
    "convert_pipeline",
    "export_pipeline",
    "fuse_pipeline",
    "inspect",
    "inspect_pipeline",
    "ncnn_layer",
    "synth",
]


_HOMES = {
    "batch": "api.batching",
    "convert_pipeline": "api.pipelines.converting",
    "export_pipeline": "api.pipelines.describing",
    "inspect_pipeline": "api.pipelines.describing",
    "fuse_pipeline": "api.pipelines.fusing",
    "check": "api.checking",
    "convert": "api.conversion",
    "inspect": "api.inspection",
    "synth": "api.synthesis",
    **dict.fromkeys(("CustomLayer", "ncnn_layer"), "converters.ncnn.custom"),
    **dict.fromkeys(("MconvError", "ModelError", "NotEquivalentError", "Obstacle", "UsageError"), "errors"),
}


def __getattr__(name: str) -> "Any":
    # Imported on first use, so that `mconv --help` and the checker's child processes start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'mconv' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"mconv.{_HOMES.get(name, 'results')}"), name)
