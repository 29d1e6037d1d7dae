"""Measures whole processes."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]
_PEAK_UNIT = 2**20 if sys.platform == "darwin" else 2**10
# A child starts with the peak memory of its parent, so a small process has to stand between.
_LAUNCHER = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, status, file=file)
"""


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} s, {self.cpu:.2f} s CPU, {self.peak_mib:.0f} MiB"


def once(commands: Sequence[Command], folder: Path) -> Cost:
    """The commands one after another."""
    costs = []
    for command in commands:
        with tempfile.NamedTemporaryFile("r") as figures:
            launch = [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *map(os.fspath, command)]
            done = subprocess.run(launch, cwd=folder, capture_output=True, text=True, errors="replace", check=True)
            wall, cpu, peak, status = map(float, figures.read().split())
        if status:
            raise Failed(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
        costs.append((wall, cpu, peak / _PEAK_UNIT))
    walls, cpus, peaks = zip(*costs)
    return Cost(sum(walls), sum(cpus), max(peaks))


def side_by_side(contenders: Mapping[str, Sequence[Command]], folder: Path, rounds: int) -> dict[str, Cost]:
    """Medians. The contenders take turns, so that a slow moment of the machine hits them all."""
    costs = [{name: once(commands, folder) for name, commands in contenders.items()} for _ in range(rounds)]
    return {
        name: Cost(
            *(statistics.median(getattr(turn[name], key) for turn in costs) for key in ("wall", "cpu", "peak_mib"))
        )
        for name in contenders
    }
