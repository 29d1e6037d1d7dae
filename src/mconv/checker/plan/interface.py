"""Pairs the inputs and outputs of two files, and says how their interfaces differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mconv.results.conversions import Port
from mconv.support.wording import quoted


@dataclass
class Differences:
    """`faults` make the models different. With `warnings` they compute the same, but a caller has to adapt."""

    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def paired(names: Sequence[str], ports: Sequence[Port]) -> list[Port]:
    """A port for each name, as far as they go: the one of that name, or else the next that has no namesake."""
    by_name = {port.name: port for port in ports}
    if len(by_name) < len(ports):
        return list(ports[: len(names)])
    others = (port for port in ports if port.name not in names)
    found = [by_name.get(name) or next(others, None) for name in names]
    return [port for port in found if port]


def compare_names(kind: str, own: Sequence[str], other: Sequence[str], differences: Differences) -> None:
    renamed = [pair for pair in zip(own, other) if pair[0] != pair[1]]
    if renamed:
        sides = [quoted(side) for side in zip(*renamed)]
        differences.warnings.append(f"{kind}s of other names were paired by position: {sides[0]} with {sides[1]}")


def compare_ports(kind: str, own: Port, other: Port, differences: Differences) -> None:
    """For two runtimes that state types and ranks, as ncnn does not."""
    if own.dtype != other.dtype:
        change = f'{kind} "{own.name}" is {own.dtype} in the source and {other.dtype} in the target'
        if _loses_values(own.dtype, other.dtype):
            differences.faults.append(f"{change}, which cannot hold its values")
        else:
            differences.warnings.append(change)
    if own.shape and other.shape and len(own.shape) != len(other.shape):
        shapes = [f"[{', '.join(map(str, shape))}]" for shape in (own.shape, other.shape)]
        differences.warnings.append(f'{kind} "{own.name}" is {shapes[0]} in the source and {shapes[1]} in the target')


def _loses_values(own: str, other: str) -> bool:
    """Narrower floats are a matter of the tolerance, and int32 holds every id and size."""
    if "int" not in other and other != "bool":
        return False
    if "int" not in own:
        return own != "bool"
    return other not in ("int32", "int64") and not np.can_cast(own, other)
