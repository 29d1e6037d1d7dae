"""Converts models between OpenVINO IR, ncnn and ONNX, and checks the result in the real runtimes.

The names in `__all__` are the public interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mconv.api import check, convert, inspect, synth
    from mconv.converters.ncnn.custom import CustomLayer, ncnn_layer
    from mconv.errors import MconvError, ModelError, NotEquivalentError, Obstacle, UsageError
    from mconv.results import Check, Conversion, Inspection, LayerSummary, OutputCheck, Port

__all__ = [
    "Check",
    "Conversion",
    "CustomLayer",
    "Inspection",
    "LayerSummary",
    "MconvError",
    "ModelError",
    "NotEquivalentError",
    "Obstacle",
    "OutputCheck",
    "Port",
    "UsageError",
    "check",
    "convert",
    "inspect",
    "ncnn_layer",
    "synth",
]


_HOMES = ("errors", "results", "api", "converters.ncnn.custom")  # the lightest first


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `mconv --help` and the checker's child processes start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'mconv' has no attribute {name!r}")
    modules = (importlib.import_module(f"mconv.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
