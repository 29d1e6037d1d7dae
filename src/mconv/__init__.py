"""Converts models between OpenVINO IR, ncnn and ONNX, and checks the result in the real runtimes.

The names in `__all__` are the public interface. Everything else may change.
"""

TYPE_CHECKING = False  # importing typing takes time, in which the command could not yet handle Ctrl-C

if TYPE_CHECKING:
    from typing import Any

    from mconv.api.batch import batch
    from mconv.api.check import check
    from mconv.api.convert import convert
    from mconv.api.convert_pipeline import convert_pipeline
    from mconv.api.export_pipeline import export_pipeline
    from mconv.api.fuse_pipeline import fuse_pipeline
    from mconv.api.inspect import inspect
    from mconv.api.inspect_pipeline import inspect_pipeline
    from mconv.api.synth import synth
    from mconv.converters.ncnn.custom import CustomLayer, ncnn_layer
    from mconv.errors import MconvError, ModelError, NotEquivalentError, UsageError
    from mconv.results.batches import Batch, BatchItem, Skipped
    from mconv.results.checks import Check, DeviceCheck, FirstDifference, OutputCheck, Ranking, Reduction
    from mconv.results.conversions import Conversion, Cost, Obstacle, Port, State
    from mconv.results.inspections import GroupSummary, Inspection, LayerSummary, PipelineInspection, StageSummary

__all__ = [
    "Batch",
    "BatchItem",
    "Check",
    "Conversion",
    "Cost",
    "CustomLayer",
    "DeviceCheck",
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
    "Reduction",
    "Skipped",
    "StageSummary",
    "State",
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
_RESULTS = {
    "batches": ("Batch", "BatchItem", "Skipped"),
    "checks": ("Check", "DeviceCheck", "FirstDifference", "OutputCheck", "Ranking", "Reduction"),
    "conversions": ("Conversion", "Cost", "Obstacle", "Port", "State"),
    "inspections": ("GroupSummary", "Inspection", "LayerSummary", "PipelineInspection", "StageSummary"),
}


def _module_of(name: str) -> str:
    if name in ("CustomLayer", "ncnn_layer"):
        return "mconv.converters.ncnn.custom"
    if name.endswith("Error"):
        return "mconv.errors"
    if name.islower():
        return f"mconv.api.{name}"
    return next(f"mconv.results.{module}" for module, names in _RESULTS.items() if name in names)


def __getattr__(name: str) -> "Any":
    # Imported on first use, so that `mconv --help` and the checker's child processes start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'mconv' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_module_of(name)), name)
