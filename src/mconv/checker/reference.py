"""A source's inputs and outputs as a .npz file, which stands in for the model in later checks.

The array "manifest" holds JSON. The others are named "ROUND/CASE/input/N", ".../output/N" and ".../echoK/N",
where an echo is the output for inputs that are changed by the share "perturbation". The manifest's keys "roles",
"companions", "noise", "not_exercised", "precisions", "weights" and "perturbation", and the "name" of a round, are
optional.
"""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from mconv.checker.inputs.perturbation import amount_for
from mconv.checker.rounds import Outcome
from mconv.checker.specs import Array, Case, Draw, InputSpec, ModelFile, OutputSpec, Plan, Round
from mconv.errors import ModelError
from mconv.results.conversions import Port
from mconv.support.precisions import coarsest

FORMAT, VERSION = "mconv-reference", 1
# The perturbation of a reference that does not state it.
_FORMER_PERTURBATIONS = {"fp32": 1e-5, "fp16": 1e-5, "int8": 1e-2}
_SPEC_KEYS = ("name", "shape", "dtype", "table_rows")
_ROLE_KEYS = ("bounds", "is_mask", "special_values")


def is_reference(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "manifest.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return path.suffix.lower() == ".npz"


def save_reference(path: Path, plan: Plan, outcome: Outcome) -> None:
    arrays: dict[str, Any] = {}
    described = []
    for number, current in enumerate(outcome.rounds):
        kept = current.perturbed
        parts = {"input": current.cases, "output": current.wanted} | {f"echo{k}": run for k, run in enumerate(kept)}
        for part, cases in parts.items():
            for at, case in enumerate(cases):
                arrays |= {f"{number}/{at}/{part}/{index}": array for index, array in enumerate(case)}
        described.append({"name": current.name, "sequences": [*map(len, current.sequences)], "echoes": len(kept)})
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "source": plan.source.path.name,
        "inputs": [{key: getattr(spec, key) for key in _SPEC_KEYS} for spec in plan.trials[0]],
        "states": [{key: getattr(spec, key) for key in _SPEC_KEYS} for spec in plan.initial_states],
        "roles": [{key: getattr(spec, key) for key in _ROLE_KEYS} for spec in plan.trials[0]],
        "outputs": list(plan.source.outputs),
        "arithmetic": plan.tolerance.compute_precision,
        "precisions": [spec.source_precision for spec in plan.outputs],
        "weights": [spec.weight_counts for spec in plan.outputs],
        "perturbation": amount_for(plan.tolerance),
        "detections": [index for index, spec in enumerate(plan.outputs) if spec.is_detection],
        "detection_parts": [spec.detection_parts for spec in plan.outputs],
        "quantizations": [spec.quantization for spec in plan.outputs],
        "constants": [index for index, spec in enumerate(plan.outputs) if spec.is_constant],
        "companions": [sorted(spec.companions) for spec in plan.outputs],
        "not_exercised": outcome.check.not_exercised,
        "noise": [[draw.name, draw.is_normal] for draw in plan.source.noise],
        "is_decoder": plan.is_decoder,
        "padding_mask": plan.padding_mask,
        "token_axes": [spec.token_axis for spec in plan.outputs],
        "rounds": described,
    }
    with path.open("wb") as file:  # given a path, numpy would add a suffix
        np.savez_compressed(file, manifest=json.dumps(manifest), **arrays)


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
    def input_spec(spec: dict[str, Any]) -> InputSpec:
        fields: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in spec.items()}
        return InputSpec(**fields)

    def cases(number: int, part: str) -> list[Case]:
        width = len(manifest["inputs" if part == "input" else "outputs"])
        places = range(sum(manifest["rounds"][number]["sequences"]))
        return [[arrays[f"{number}/{at}/{part}/{index}"] for index in range(width)] for at in places]

    def output_spec(index: int) -> OutputSpec:
        def entry(key: str, default: Any) -> Any:
            return manifest[key][index] if manifest.get(key) else default

        return OutputSpec(
            index in manifest["detections"],
            detection_parts=tuple(entry("detection_parts", ())),
            quantization=tuple(entry("quantizations", None) or ()) or None,
            is_constant=index in manifest["constants"],
            companions=frozenset(entry("companions", range(len(manifest["outputs"])))),
            token_axis=entry("token_axes", None),
            source_precision=coarsest(entry("precisions", manifest["arithmetic"])),
            weight_counts=entry("weights", None),
        )

    roles = manifest.get("roles") or [{}] * len(manifest["inputs"])
    inputs = [input_spec(spec | role) for spec, role in zip(manifest["inputs"], roles, strict=True)]
    rounds = []
    for number, described in enumerate(manifest["rounds"]):
        fed = iter(cases(number, "input"))
        sequences = [[next(fed) for _ in range(length)] for length in described["sequences"]]
        perturbed = [cases(number, f"echo{k}") for k in range(described["echoes"])]
        rounds.append(Round(described.get("name", "the stored inputs"), sequences, cases(number, "output"), perturbed))
    ports = [Port(spec.name, spec.shape, spec.dtype) for spec in inputs]
    noise = [Draw(str(name), bool(is_normal)) for name, is_normal in manifest.get("noise", ())]
    return Plan(
        ModelFile("reference", path, path, ports, manifest["outputs"], noise=noise),
        None,
        [inputs],
        [*map(output_spec, range(len(manifest["outputs"])))],
        initial_states=[*map(input_spec, manifest["states"])],
        is_decoder=manifest.get("is_decoder", False),
        padding_mask=manifest.get("padding_mask"),
        stored_perturbation=float(manifest.get("perturbation", _FORMER_PERTURBATIONS[manifest["arithmetic"]])),
        stored=rounds,
        not_exercised=[*map(str, manifest.get("not_exercised", ()))],
    )
