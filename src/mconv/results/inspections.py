"""What an inspection finds in a model or a pipeline."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from mconv.results.conversions import Obstacle, Port


@dataclass(frozen=True)
class LayerSummary:
    number: str
    name: str
    type: str
    outputs: list[Port] = field(default_factory=list)


@dataclass(frozen=True)
class Inspection:
    """`obstacles` has a list for each target format, which is empty if the way is open.

    `flops` counts the multiplications and additions of convolutions and matrix products, at `flops_shapes`.
    """

    format: str
    inputs: list[Port]
    outputs: list[Port]
    layers: list[LayerSummary]
    weight_count: int
    weight_bytes: int | None
    obstacles: dict[str, list[Obstacle]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    flops: int | None = None
    flops_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    snippet: str | None = None


@dataclass(frozen=True)
class StageSummary:
    """`file` is the model in an open format, if it was found. `lacking` are declared tensors that it does not have."""

    name: str
    model: str
    file: Path | None
    asset: str | None
    group: str | None
    inputs: list[str]
    outputs: list[str]
    split_is_guess: bool
    lacking: list[str]


@dataclass(frozen=True)
class GroupSummary:
    name: str
    numbers: list[str]
    stages: list[str]


@dataclass(frozen=True)
class PipelineInspection:
    """`models` are the distinct ones, and `repeats` counts those that serve several stages."""

    numbers: list[str]
    assets: list[str]
    groups: list[GroupSummary]
    stages: list[StageSummary]
    models: list[str]
    repeats: dict[str, int]
    missing_models: list[str]
    missing_assets: list[str]
    notes: list[str]
    format: str = "pipeline"
