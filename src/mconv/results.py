"""What the functions of the package return. `dataclasses.asdict` of each is the JSON of its command."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, TypeAlias

Verdict: TypeAlias = Literal["equivalent", "different", "undecided"]
SIMULATED = "a simulated phone"
VERDICT_WORDS = {"equivalent": "equivalent", "different": "NOT equivalent", "undecided": "could not decide"}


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
