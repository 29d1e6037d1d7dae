"""OpenVINO's ops, one file per family, with reading and writing side by side. Importing this fills the tables."""

from mconv.converters.openvino.ops import (
    control,
    detection,
    elementwise,
    embeddings,
    indexing,
    linear,
    movement,
    noise,
    normalization,
    recurrent,
    reduction,
    regions,
    sampling,
    shapes,
    signals,
    windows,
)

__all__ = [
    "control",
    "detection",
    "elementwise",
    "embeddings",
    "indexing",
    "linear",
    "movement",
    "noise",
    "normalization",
    "recurrent",
    "reduction",
    "regions",
    "sampling",
    "shapes",
    "signals",
    "windows",
]
