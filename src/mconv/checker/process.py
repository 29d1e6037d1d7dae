"""Runs a model in a child process, since a runtime may crash or hang on a bad one."""

from __future__ import annotations

import pickle
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mconv.checker.plan import ModelFile
from mconv.children import start_module

RUNTIME_NAMES = {"ir": "OpenVINO", "ncnn": "ncnn", "onnx": "onnxruntime", "chain": "a stage's runtime"}
MISSING_RUNTIME = 10  # the exit code of a child


class RunFailed(Exception):
    """`is_models_fault` is false where the runtime is missing or too slow, which says nothing about the model."""

    def __init__(self, message: str, is_models_fault: bool) -> None:
        super().__init__(message)
        self.is_models_fault = is_models_fault


@contextmanager
def started(model: ModelFile, time_limit: float, method: str, *arguments: Any) -> Iterator[Callable[[], Any]]:
    """Calls a method of the model's Runner in the background. Gives a function that waits for the result."""
    with tempfile.TemporaryDirectory(prefix="mconv-") as name:
        folder, deadline = Path(name), time.monotonic() + time_limit
        (folder / "job").write_bytes(pickle.dumps((method, model, *arguments)))

        def result() -> Any:
            try:
                code = child.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                slow = f"{RUNTIME_NAMES[model.format]} took more than {time_limit:g} s for {model.path.name}"
                raise RunFailed(f"{slow}; --timeout gives it longer", False) from None
            if code:
                raise _failure(model, code, (folder / "log").read_text(errors="replace"))
            return pickle.loads((folder / "result").read_bytes())

        with (
            (folder / "log").open("wb") as log,
            start_module("mconv.checker.runners", name, stdout=subprocess.DEVNULL, stderr=log) as child,
        ):
            try:
                yield result
            finally:
                child.kill()


def call(model: ModelFile, time_limit: float, method: str, *arguments: Any) -> Any:
    with started(model, time_limit, method, *arguments) as result:
        return result()


def _failure(model: ModelFile, code: int, log: str) -> RunFailed:
    runtime, lines = RUNTIME_NAMES[model.format], [line.strip() for line in log.splitlines() if line.strip()]
    if code == MISSING_RUNTIME:
        return RunFailed(f"{runtime} is not installed; run `pip install {lines[-1]}`", False)
    if code < 0:
        cause = signal.Signals(-code).name
        return RunFailed(f"{runtime} ended with {cause} on {model.path.name}", cause != "SIGKILL")
    return RunFailed(f"{runtime} refuses {model.path.name}: {'; '.join(lines[-2:])[-400:]}", True)
