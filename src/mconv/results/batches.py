"""The result of a batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mconv.results.conversions import Port


@dataclass(frozen=True)
class BatchItem:
    """One model of many. With `is_unchanged`, this is the result of an earlier run."""

    name: str
    source: Path
    status: Literal["ok", "different", "undecided", "error"]
    message: str = ""
    files: list[Path] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0
    is_unchanged: bool = False


@dataclass(frozen=True)
class Skipped:
    """A file or folder that a batch has left out."""

    name: str
    reason: str


@dataclass(frozen=True)
class Batch:
    """`status` is the worst of the models'. `files` are those that were written besides them."""

    status: Literal["ok", "different", "undecided", "error"]
    models: list[BatchItem]
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
