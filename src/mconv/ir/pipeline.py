"""Several models that belong together, and how they feed each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class End(NamedTuple):
    """An input or output of a stage."""

    stage: str
    tensor: str

    def __str__(self) -> str:
        return f"{self.stage}:{self.tensor}"


@dataclass
class Stage:
    """`model` and `asset` are as the descriptor names them. `path` is the file in an open format, if there is one."""

    name: str
    model: str
    inputs: list[str]
    outputs: list[str]
    asset: str | None = None
    group: str | None = None
    split_is_guess: bool = False
    input_shapes: dict[str, list[int | str]] = field(default_factory=dict)
    path: Path | None = None


@dataclass
class Feed:
    """The fixed content of an input: an asset's, or a constant."""

    end: End
    asset: str | None = None
    constant: Any = None


@dataclass
class Pipeline:
    """The meaning of the numbers is unknown, so they stay text. `wires` has the output that feeds an input."""

    numbers: list[str] = field(default_factory=list)
    assets: list[str] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)  # the numbers that lead each
    wires: dict[End, End] = field(default_factory=dict)
    feeds: list[Feed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def members(self, group: str) -> Sequence[Stage]:
        return [stage for stage in self.stages if stage.group == group]

    def all_assets(self) -> list[str]:
        named = [*self.assets, *(stage.asset for stage in self.stages), *(feed.asset for feed in self.feeds)]
        return list(dict.fromkeys(filter(None, named)))
