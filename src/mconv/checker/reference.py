"""A source's inputs and outputs as a .npz file, which stands in for the model in later checks.

The array "manifest" holds JSON. The others are named "ROUND/CASE/input/N", ".../output/N" and ".../echoK/N".
"""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mconv import publishing
from mconv.checker.plan import Array, Case, InputSpec, ModelFile, Plan, Round, Tolerance
from mconv.checker.verdict import echoes, wobble
from mconv.errors import ModelError
from mconv.results import Port

FORMAT, VERSION = "mconv-reference", 1
_STEADY = 0.05  # of the limit; below it the echoes could excuse no mismatch, and are left out


def is_reference(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "manifest.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return path.suffix.lower() == ".npz"


def save_reference(path: Path, plan: Plan, rounds: list[Round]) -> None:
    arrays: dict[str, Any] = {}
    described = []
    for number, current in enumerate(rounds):
        is_steady = all(wobble(plan, current, index) < _STEADY for index in range(len(plan.source.outputs)))
        kept = [] if is_steady else echoes(plan, current)
        parts = {"input": current.cases, "output": current.wanted} | {f"echo{k}": echo for k, echo in enumerate(kept)}
        for part, cases in parts.items():
            for at, case in enumerate(cases):
                arrays |= {f"{number}/{at}/{part}/{index}": array for index, array in enumerate(case)}
        described.append({"sequences": [*map(len, current.sequences)], "echoes": len(kept)})
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "source": plan.source.path.name,
        "inputs": [*map(asdict, plan.trials[0])],
        "states": [*map(asdict, plan.initial_states)],
        "outputs": list(plan.source.outputs),
        "arithmetic": plan.tolerance.arithmetic,
        "detections": sorted(plan.detections),
        "constants": sorted(plan.constants),
        "rounds": described,
    }
    content = io.BytesIO()
    np.savez_compressed(content, manifest=json.dumps(manifest), **arrays)
    publishing.write_whole(path, content.getvalue())


def load_reference(path: Path) -> Plan:
    """A plan that still lacks its target."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].item())
            if manifest["format"] == FORMAT and manifest["version"] > VERSION:
                message = f"{path} has version {manifest['version']}, and this mconv reads up to {VERSION}"
                raise ModelError(message, "update mconv")
            return _plan(path, manifest, arrays)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}", "check the path") from None
    except (ValueError, LookupError, TypeError, EOFError, MemoryError, zipfile.BadZipFile):
        raise ModelError(f"{path} is no whole reference file", "write one with --save-reference") from None


def _plan(path: Path, manifest: dict[str, Any], arrays: dict[str, Array]) -> Plan:
    inputs, states = (
        [InputSpec(**spec | {"shape": tuple(spec["shape"])}) for spec in manifest[key]] for key in ("inputs", "states")
    )

    def cases(number: int, part: str) -> list[Case]:
        count, width = (
            sum(manifest["rounds"][number]["sequences"]),
            len(manifest["inputs" if part == "input" else "outputs"]),
        )
        return [[arrays[f"{number}/{at}/{part}/{index}"] for index in range(width)] for at in range(count)]

    rounds = []
    for number, described in enumerate(manifest["rounds"]):
        fed = iter(cases(number, "input"))
        sequences = [[next(fed) for _ in range(length)] for length in described["sequences"]]
        rounds.append(
            Round(sequences, cases(number, "output"), [cases(number, f"echo{k}") for k in range(described["echoes"])])
        )
    ports = [Port(spec.name, spec.shape, spec.dtype) for spec in inputs]
    return Plan(
        ModelFile("reference", path, path, ports, manifest["outputs"]),
        None,
        [inputs],
        states,
        Tolerance(manifest["arithmetic"]),
        frozenset(manifest["detections"]),
        frozenset(manifest["constants"]),
        stored=rounds,
    )
