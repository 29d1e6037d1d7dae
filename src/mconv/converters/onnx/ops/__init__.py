"""ONNX's ops, one file per family, with writing and reading side by side. Importing this fills the tables.

The written forms are those that onnxruntime runs, which are fewer than ONNX allows: see quirks.py.
"""

from mconv.converters.onnx.ops import (
    attention,
    compressed,
    control,
    detection,
    elementwise,
    indexing,
    legacy,
    linear,
    movement,
    noise,
    normalization,
    quantization,
    recurrent,
    reduction,
    regions,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)

__all__ = [
    "attention",
    "compressed",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "legacy",
    "linear",
    "movement",
    "noise",
    "normalization",
    "quantization",
    "recurrent",
    "reduction",
    "regions",
    "sampling",
    "sequences",
    "shapes",
    "signals",
    "windows",
]
