"""Pieces of messages. `mconv --help` imports this module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_MAX_LISTED = 4

VERDICT_WORDS = {"equivalent": "equivalent", "different": "NOT equivalent", "undecided": "could not decide"}


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 line" and "2 lines"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def alternatives(words: Iterable[str]) -> str:
    """The words as in "a, b or c"."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def shortened(items: Sequence[str], most: int = _MAX_LISTED) -> str:
    """The first few, as in "a, b and 3 more"."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def quoted(names: Sequence[str], most: int = _MAX_LISTED) -> str:
    """The first few names, each in quotes."""
    return shortened([f'"{name}"' for name in names], most)


def range_text(low: float, high: float) -> str:
    """As --input-range takes it."""
    return "..".join(str(end).removesuffix(".0") for end in (low, high))
