"""Changes a target that fails in a phone's fp16, and writes it again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mconv.converters.writer import Writer
from mconv.phones.specs import Mode, Peak


@dataclass(frozen=True)
class WriterRepairs:
    writer: Writer
    path: Path

    def rescale(self, peaks: Mapping[str, Peak]) -> bool:
        if has_changed := self.writer.rescale(peaks):
            self.writer.save(self.path)
        return has_changed

    def protect(self, remedies: Mapping[str, Mode], reason: str) -> None:
        direct = [name for name, mode in remedies.items() if mode is Mode.NO_WINOGRAD]
        in_fp32 = {name: mode is Mode.FP32 for name, mode in remedies.items() if mode > Mode.NO_WINOGRAD}
        self.writer.protect(in_fp32, reason, direct)
        self.writer.save(self.path)

    def limit(self, ranges: Mapping[str, tuple[float, float]]) -> None:
        ports = self.writer.inputs
        self.writer.inputs = [port if port.range else replace(port, range=ranges.get(port.key)) for port in ports]
