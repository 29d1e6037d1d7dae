"""One conversion of a batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mconv.converters import file_names
from mconv.results import BatchItem


@dataclass(frozen=True)
class Job:
    """`options` are arguments of `convert`. Relative paths start at `home`, also on another machine."""

    name: str
    source: Path
    target: Path
    out: Path
    options: dict[str, Any]
    plugins: list[Path]
    home: Path = field(default_factory=Path.cwd)

    def named_files(self) -> list[Path]:
        """The model's files, but for the external data of ONNX, which only the model itself names."""
        if self.source.suffix.lower() == ".onnx":
            return [self.source]
        return [self.source, Path(self.options.get("weights") or file_names.weights_beside(self.source))]

    def all_files(self) -> list[Path]:
        return [*self.named_files(), *(file_names.external_data(self.source) if self.source.is_file() else ())]

    def failed(self, message: str) -> BatchItem:
        return BatchItem(self.name, self.source, "error", message)
