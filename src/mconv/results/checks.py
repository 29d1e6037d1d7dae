"""The result of a check."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, TypeAlias

Verdict: TypeAlias = Literal["equivalent", "different", "undecided"]
SIMULATED = "a simulated phone"


@dataclass(frozen=True)
class Ranking:
    """For class scores: the share of samples with the same best class, and the mean overlap of the best `k`."""

    k: int
    top_1: float
    top_k: float
    samples: int = 0

    def __str__(self) -> str:
        agreed = round(self.top_1 * self.samples)
        return f"top-1 agrees on {agreed} of {self.samples}, top-{self.k} {self.top_k:.0%}"


@dataclass(frozen=True)
class OutputCheck:
    """The worst `error` and `cosine` of one output over all samples. `measure` says what the error counts."""

    name: str
    verdict: Verdict
    measure: str
    error: float | None
    limit: float
    detail: str = ""
    cosine: float | None = None
    ranking: Ranking | None = None

    HEADINGS: ClassVar = ("output", "measure", "error", "limit", "cosine", "verdict", "")

    def cells(self) -> tuple[str, ...]:
        error = "-" if self.error is None else f"{self.error:.1e}"
        cosine = "-" if self.cosine is None else f"{self.cosine:.6f}"
        remark = "; ".join(str(part) for part in (self.detail, self.ranking) if part)
        return self.name, self.measure, error, f"{self.limit:.2g}", cosine, self.verdict, remark

    def __str__(self) -> str:
        name, measure, error, limit, _, verdict, remark = self.cells()
        summary = f'"{name}" is {verdict}: {measure} {error}, limit {limit}'
        return f"{summary} ({remark})" if remark else summary


@dataclass(frozen=True)
class FirstDifference:
    """The first tensor that is off, and the layers of each file that lead to it from tensors that match.

    At a "break" the error jumps from `error_before`, and in a "drift" it has grown a little at each layer.
    """

    kind: Literal["break", "drift"]
    source_layers: list[str]
    target_layers: list[str]
    source_tensor: str
    target_tensor: str
    error: float | None
    error_before: float
    paired_by: Literal["name", "value", "position"]

    def __str__(self) -> str:
        source, target = (", ".join(f'"{name}"' for name in side) for side in (self.source_layers, self.target_layers))
        place = f"at {target} in the target, {source} in the source"
        if self.kind == "drift":
            return f"no one layer is at fault: rounding errors grow to {self.error:.1e} {place}"
        if self.error is None:
            return f"the first difference is {place}, from where on no tensor has a counterpart"
        return f"the first difference is {place}: the error jumps from {self.error_before:.1e} to {self.error:.1e}"


@dataclass(frozen=True)
class DeviceCheck:
    """The check of an ncnn target on "arm", "vulkan" or "a simulated phone", with ncnn's default options.

    `first_difference` is between the target in fp32 and the target on the device. `cpu_layers` have no Vulkan shader.
    Only the simulation says what it has `exercised`, and which share of the work runs without fp16 arithmetic.
    """

    device: str
    verdict: Verdict
    reason: str = ""
    outputs: list[OutputCheck] = field(default_factory=list)
    samples: int = 0
    first_difference: FirstDifference | None = None
    cpu_layers: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    exercised: list[str] = field(default_factory=list)
    share_without_fp16: float | None = None


@dataclass(frozen=True)
class Reduction:
    """The smallest part that was found to show a difference. `command` has been run, and gave `reason`.

    The layers are those that compute, of `total_layers` in the source. A conversion's part has no target yet.
    """

    folder: Path
    files: list[Path]
    total_bytes: int
    command: str
    reason: str
    source_layers: list[str]
    target_layers: list[str]
    total_layers: int


@dataclass(frozen=True)
class Check:
    """`input_shapes` holds one entry for each set of sizes that was tried.

    `exercised` and `not_exercised` say in words what the inputs reached and what they did not.
    """

    verdict: Verdict
    reason: str = ""
    outputs: list[OutputCheck] = field(default_factory=list)
    input_shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    samples: int = 0
    first_difference: FirstDifference | None = None
    warnings: list[str] = field(default_factory=list)
    exercised: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    devices: list[DeviceCheck] = field(default_factory=list)
    reduction: Reduction | None = None
    simulation: DeviceCheck | None = None

    @property
    def deciding_devices(self) -> list[DeviceCheck]:
        """The real devices, or without any the simulation."""
        return self.devices or ([self.simulation] if self.simulation else [])
