"""The result of a conversion."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from mconv.results.checks import Check


class Detail(str):
    """A note that asks nothing of the user. The terminal shows it only with --verbose."""


@dataclass(frozen=True)
class Obstacle:
    """One thing that stands in the way, and where in the source it is."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass(frozen=True)
class Port:
    """An input or output. A string in `shape` is a dynamic size; no shape means that the rank is unknown.

    The model is right for values within `range`, and for dynamic sizes within their `bounds`. None is no limit.
    An input that is `finite` must hold no NaN and no infinity.
    A quantised port holds integers n, which stand for (n - `zero_point`) * `scale`.
    In ncnn's binary param, which has no names, `index` is the number of its blob.
    """

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str
    range: tuple[float, float] | None = field(default=None, compare=False)
    bounds: dict[str, tuple[int, int | None]] = field(default_factory=dict, compare=False)
    finite: bool = field(default=False, compare=False)
    scale: float | None = field(default=None, compare=False)
    zero_point: int | None = field(default=None, compare=False)
    index: int | None = field(default=None, compare=False)

    @property
    def key(self) -> str:
        """What its runtime knows it by."""
        return self.name if self.index is None else str(self.index)


@dataclass(frozen=True)
class State:
    """An input that gets `output` of the call before, and at first zeros of `initial_shape`, for a batch of 1.

    A size of 0 makes it empty, which in ncnn is `Mat()`.
    """

    input: str
    output: str
    dtype: str
    initial_shape: tuple[int, ...]


@dataclass(frozen=True)
class Cost:
    """The size of the files, their number of layers, and where the check ran, the CPU time of one run."""

    source_bytes: int
    target_bytes: int
    source_layers: int
    target_layers: int
    source_seconds: float | None = None
    target_seconds: float | None = None

    def __str__(self) -> str:
        parts = [
            f"{self.source_bytes:,} to {self.target_bytes:,} bytes",
            f"{self.source_layers:,} to {self.target_layers:,} layers",
        ]
        if self.source_seconds is not None and self.target_seconds is not None:
            parts.append(f"{self.source_seconds * 1e3:.3g} to {self.target_seconds * 1e3:.3g} ms a run")
        return "from " + ", ".join(parts)


@dataclass(frozen=True)
class Conversion:
    """`state` has all ports that a caller carries from call to call. The last `states` are those that the source lacks.

    For ncnn, `oldest_release` is the first that can run the model, and `cpu_layers` stay on the CPU under Vulkan.
    """

    status: Literal["ok", "different", "undecided"]
    files: list[Path]
    inputs: list[Port]
    outputs: list[Port]
    states: int = 0
    notes: list[str] = field(default_factory=list)
    check: Check | None = None
    oldest_release: int | None = None
    cpu_layers: list[str] = field(default_factory=list)
    state: list[State] = field(default_factory=list)
    cost: Cost | None = None
