"""The handlers of TFLite's ops, one file per family."""

from collections.abc import Callable
from typing import Any

from mconv.converters.handlers import Handlers

FAMILIES = ("layers", "elementwise", "movement", "recurrent", "control", "detection")

# A handler is called with the builder, the layer and its inputs, of which an omitted one is None.
READERS: Handlers[str, Callable[..., Any]] = Handlers(__name__, FAMILIES)
reads = READERS.register
