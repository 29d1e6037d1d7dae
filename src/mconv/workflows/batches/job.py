"""One conversion of a batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from mconv.converters import file_names
from mconv.converters.registry import Target
from mconv.options.checking import CheckOptions
from mconv.results.batches import BatchItem
from mconv.workflows.conversion.options import parse_options


@dataclass(frozen=True)
class Job:
    """`options` are arguments of `convert`. Relative paths start at `home`, also on another machine."""

    name: str
    source: Path
    target: Path
    out: Path
    options: dict[str, Any]
    plugins: list[Path]
    is_trusted: bool = False
    home: Path = field(default_factory=Path.cwd)

    def named_files(self) -> list[Path]:
        """The model's files, but for the external data of ONNX, which only the model itself names."""
        if file_names.is_self_contained(self.source):
            return [self.source]
        return [self.source, Path(self.options.get("weights") or file_names.weights_beside(self.source))]

    def all_files(self) -> list[Path]:
        if not self.source.is_file():
            return self.named_files()
        return self.named_files() + file_names.external_data(self.source)

    def failed(self, message: str) -> BatchItem:
        return BatchItem(self.name, self.source, "error", message)


class WritingOptions(TypedDict):
    """The arguments of `convert` that say how a target is written."""

    precision: str
    opset: int | None
    ncnn_release: int | None
    compressed_weights: str | None
    check: bool


@dataclass(frozen=True)
class JobSettings:
    """What all jobs of a batch share. Wrong options are refused here, before any job starts."""

    target_format: Target
    out: Path
    writing: WritingOptions
    plugins: list[Path]
    checking: CheckOptions = field(default_factory=CheckOptions)
    trusts_sources: bool = False

    def __post_init__(self) -> None:
        parse_options(self.target_format, **self.writing, **self.checking)

    def job(self, name: str, source: Path, target: Path, own_options: dict[str, Any]) -> Job:
        options = {**self.writing, **self.checking, **own_options}
        return Job(name, source, target, self.out, options, self.plugins, self.trusts_sources)
