"""The ops of the shared IR, one file per family. Importing this fills the table."""

from mconv.ir.ops import (
    attention,
    control,
    detection,
    elementwise,
    indexing,
    linear,
    movement,
    native,
    normalization,
    quantization,
    recurrent,
    reduction,
    sampling,
    windows,
)
from mconv.ir.ops.registry import OPS

__all__ = [
    "OPS",
    "attention",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "linear",
    "movement",
    "native",
    "normalization",
    "quantization",
    "recurrent",
    "reduction",
    "sampling",
    "windows",
]
