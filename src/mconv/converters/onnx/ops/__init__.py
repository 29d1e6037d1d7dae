"""ONNX's ops, one file per family, with writing and reading side by side.

The written forms are those that onnxruntime runs, which are fewer than ONNX allows: see quirks.py.
"""

from collections.abc import Callable
from typing import Any

from mconv.converters.handlers import Handlers
from mconv.converters.writer import WriteHandlers

# The most common ones first, as a model loads those up to the last that it needs.
FAMILIES = (
    "elementwise", "shapes", "windows", "linear", "reduction", "movement", "normalization", "indexing", "sampling",
    "quantization", "recurrent", "attention", "control", "detection", "compressed", "regions", "sequences", "signals",
    "noise", "legacy",
)  # fmt: skip
# The packages that have the handlers of other domains.
DOMAIN_PACKAGES = {"com.microsoft": "microsoft", "com.microsoft.nchwc": "microsoft", "ai.onnx.ml": "ml"}

# A handler is called with the builder, the op and its inputs, of which an omitted one is None.
READERS: Handlers[str, Callable[..., Any]] = Handlers(__name__, [*FAMILIES, *dict.fromkeys(DOMAIN_PACKAGES.values())])
reads = READERS.register
# These bring a node of an opset before 7 into the later form. They change its attributes and its list of inputs.
UPGRADES: Handlers[str, Callable[..., None]] = Handlers(__name__, ["legacy"])
upgrades = UPGRADES.register
WRITERS: WriteHandlers = Handlers(__name__, FAMILIES)
writes = WRITERS.register
