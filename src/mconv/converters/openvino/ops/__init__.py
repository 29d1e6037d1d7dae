"""OpenVINO's ops, one file per family, with reading and writing side by side."""

from mconv.converters.handlers import Handlers
from mconv.converters.writer import WriteHandlers

# The most common ones first, as a model loads those up to the last that it needs.
FAMILIES = (
    "elementwise", "shapes", "windows", "linear", "reduction", "movement", "normalization", "indexing", "sampling",
    "quantization", "state", "recurrent", "control", "detection", "regions", "embeddings", "signals", "noise",
)  # fmt: skip

WRITERS: WriteHandlers = Handlers(__name__, FAMILIES)
writes = WRITERS.register
