"""The callback through which a long job names its steps."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str], None]


def no_progress(step: str) -> None:
    """The default callback, which shows nothing."""
