"""What the functions of the package return. `dataclasses.asdict` of each is the JSON of its command."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from mconv.errors import Obstacle

Verdict: TypeAlias = Literal["equivalent", "different", "undecided"]


@dataclass(frozen=True)
class Port:
    """An input or output. A string in `shape` is a dynamic size; no shape means that the rank is unknown."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str


@dataclass(frozen=True)
class OutputCheck:
    """The worst `error` of one output over all trials. `measure` says what it counts."""

    name: str
    verdict: Verdict
    measure: str
    error: float | None
    limit: float
    detail: str = ""


@dataclass(frozen=True)
class Check:
    """`input_shapes` holds one entry for each set of sizes that was tried."""

    verdict: Verdict
    reason: str = ""
    outputs: list[OutputCheck] = field(default_factory=list)
    input_shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)


@dataclass(frozen=True)
class Conversion:
    """The last `states` outputs are to be fed to the last `states` inputs on the next call."""

    status: Literal["ok", "different", "undecided"]
    files: list[Path]
    inputs: list[Port]
    outputs: list[Port]
    states: int = 0
    notes: list[str] = field(default_factory=list)
    check: Check | None = None


@dataclass(frozen=True)
class LayerSummary:
    number: str
    name: str
    type: str


@dataclass(frozen=True)
class Inspection:
    """`obstacles` has a list for each target format, which is empty if the way is open."""

    format: str
    inputs: list[Port]
    outputs: list[Port]
    layers: list[LayerSummary]
    weight_count: int
    weight_bytes: int | None
    obstacles: dict[str, list[Obstacle]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
