"""OpenVINO's ops, one file per family. Importing this fills the table."""

from mconv.converters.openvino.ops import (
    control,
    detection,
    elementwise,
    indexing,
    linear,
    movement,
    normalization,
    recurrent,
    reduction,
    regions,
    sampling,
    shapes,
    signals,
    windows,
)

__all__ = ["control", "detection", "elementwise", "indexing", "linear", "movement", "normalization", "recurrent", "reduction", "regions", "sampling", "shapes", "signals", "windows"]
