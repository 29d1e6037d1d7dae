"""The handlers of Paddle's ops, one file per family."""

from collections.abc import Callable
from typing import Any

from mconv.converters.handlers import Handlers

FAMILIES = ("layers", "elementwise", "movement")

# A handler is called with the builder, the layer and its arguments: each a value, a list of values, or None.
READERS: Handlers[str, Callable[..., Any]] = Handlers(__name__, FAMILIES)
reads = READERS.register
