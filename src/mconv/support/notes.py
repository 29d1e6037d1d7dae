"""What the user should hear about a model. Any code may say it, and whoever started the work collects it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mconv.results.conversions import Detail

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """The notes of the work inside. They go no further, so those of a trial are dropped with its result."""
    found: list[str] = []
    token = _notes.set(found)
    try:
        yield found
    finally:
        _notes.reset(token)


def note(*texts: str) -> None:
    if (found := _notes.get()) is not None:
        found.extend(text for text in dict.fromkeys(texts) if text not in found)


def note_detail(text: str) -> None:
    note(Detail(text))
