"""Pieces of messages. `mconv --help` imports this module."""

from __future__ import annotations

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 line" and "2 lines"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def alternatives(words: Iterable[str]) -> str:
    """The words as in "a, b or c"."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last
