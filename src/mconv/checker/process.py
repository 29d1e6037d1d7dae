"""Runs a model in a child process, since a runtime may crash or hang on a bad one."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mconv.checker.plan import Case, ModelFile
from mconv.results import Port

TIME_LIMIT_S = 900
RUNTIME_NAMES = {"ir": "OpenVINO", "ncnn": "ncnn", "onnx": "onnxruntime"}
MISSING_RUNTIME = 10  # the exit code of a child


class RunFailed(Exception):
    """`is_models_fault` is false where the runtime is missing or too slow, which says nothing about the model."""

    def __init__(self, message: str, is_models_fault: bool) -> None:
        super().__init__(message)
        self.is_models_fault = is_models_fault


def run(model: ModelFile, sequences: Sequence[Sequence[Case]], initial_states: Case) -> list[Case]:
    """The outputs for every case. A model's state lasts through one sequence."""
    return _in_child(model, ("run", model, sequences, initial_states))


def describe(model: ModelFile) -> tuple[list[Port], list[Port]]:
    """Inputs and outputs, as the runtime sees them."""
    return _in_child(model, ("describe", model))


def _in_child(model: ModelFile, job: tuple[Any, ...]) -> Any:
    runtime = RUNTIME_NAMES[model.format]
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    with tempfile.TemporaryDirectory(prefix="mconv-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-m", "mconv.checker.runners", name]
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                stdin=subprocess.DEVNULL,
                timeout=TIME_LIMIT_S,
                env=os.environ | {"PYTHONPATH": search_path},
            )
        except subprocess.TimeoutExpired:
            raise RunFailed(f"{runtime} took more than {TIME_LIMIT_S} s for {model.path.name}", False) from None
        if done.returncode == 0:
            return pickle.loads((folder / "result").read_bytes())
    if done.returncode == MISSING_RUNTIME:
        raise RunFailed(f"{runtime} is not installed; run `pip install {runtime.lower()}`", False)
    if done.returncode < 0:
        cause = signal.Signals(-done.returncode).name
        raise RunFailed(f"{runtime} ended with {cause} on {model.path.name}", cause != "SIGKILL")
    lines = [line.strip() for line in done.stderr.decode(errors="replace").splitlines() if line.strip()]
    raise RunFailed(f"{runtime} refuses {model.path.name}: {'; '.join(lines[-2:])[-400:]}", True)
