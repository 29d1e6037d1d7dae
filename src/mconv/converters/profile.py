"""The target that a writer writes for, and the runtime faults that it may have to work around."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

# The numbers of a runtime's version, such as (2025, 4) or (1, 0, 20261020).
Release: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Quirk:
    """A fault of one format's runtime. `fault` says what the runtime does wrong.

    The releases from `since` up to, but without, `fixed_in` have it; a missing bound is open.
    No `devices` means all of them.
    """

    name: str
    format: str
    fault: str
    since: Release | None = None
    fixed_in: Release | None = None
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Profile:
    """A target: the key of its format, its opset or its runtime's release, and its device.

    Without an `opset` the writer chooses one. Without a `release` or a `device`, the model must run on every one.
    """

    format: str
    opset: int | None = None
    release: Release | None = None
    device: str | None = None
    # ncnn's release, as a date, whose layers and params are all that may be used. Workarounds stay in any case.
    layers_of: int | None = None

    def has(self, quirk: Quirk) -> bool:
        """Whether the model may run on a runtime with this fault."""
        if quirk.format != self.format:
            return False
        if self.device is not None and quirk.devices and self.device not in quirk.devices:
            return False
        if self.release is None:
            return True
        if quirk.since is not None and self.release < quirk.since:
            return False
        return quirk.fixed_in is None or self.release < quirk.fixed_in
