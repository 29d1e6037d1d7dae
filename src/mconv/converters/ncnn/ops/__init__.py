"""ncnn's layers, one file per family, with reading and writing side by side. Importing this fills the tables."""

from mconv.converters.ncnn.ops import (
    activations,
    arithmetic,
    attention,
    convolution,
    detection,
    indexing,
    int8,
    linear,
    movement,
    normalization,
    pooling,
    recurrent,
    reduction,
    regions,
    sampling,
    shapes,
    spectra,
)

__all__ = ["activations", "arithmetic", "attention", "convolution", "detection", "indexing", "int8", "linear", "movement", "normalization", "pooling", "recurrent", "reduction", "regions", "sampling", "shapes", "spectra"]
