"""ncnn's layers, one file per family, with reading and writing side by side."""

from collections.abc import Callable
from typing import Any

from mconv.converters.handlers import Handlers
from mconv.converters.writer import WriteHandlers

# The most common ones first, as a model loads those up to the last that it needs.
FAMILIES = (
    "convolution", "activations", "arithmetic", "pooling", "shapes", "linear", "movement", "reduction", "normalization",
    "sampling", "padding", "attention", "indexing", "logic", "int8", "recurrent", "detection", "compressed", "sorting",
    "scattering", "regions", "spectra",
)  # fmt: skip

# A handler is called with the builder, the layer and the values of its inputs.
READERS: Handlers[str, Callable[..., Any]] = Handlers(__name__, FAMILIES)
reads = READERS.register
WRITERS: WriteHandlers = Handlers(__name__, FAMILIES)
writes = WRITERS.register
