"""Runs a model in a child process, since a runtime may crash or hang on a bad one."""

from __future__ import annotations

import pickle
import queue
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from mconv.checker.plan import ModelFile
from mconv.children import start_module

RUNTIME_NAMES = {"ir": "OpenVINO", "ncnn": "ncnn", "onnx": "onnxruntime", "chain": "a stage's runtime"}
# The byte with which a child answers a job.
DONE, REFUSED, MISSING_RUNTIME = b"d", b"r", b"m"


class RunFailed(Exception):
    """`is_models_fault` is false where the runtime is missing or too slow, which says nothing about the model."""

    def __init__(self, message: str, is_models_fault: bool) -> None:
        super().__init__(message)
        self.is_models_fault = is_models_fault


class Worker:
    """A child process that calls methods of a model's Runner, one job at a time.

    It keeps the last model loaded, starts with the first job, and starts again after a crash.
    """

    def __init__(self, time_limit: float) -> None:
        self.time_limit = time_limit
        self._scratch = tempfile.TemporaryDirectory(prefix="mconv-")
        self._folder = Path(self._scratch.name)
        self._child: subprocess.Popen[bytes] | None = None
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._model: ModelFile | None = None
        self._deadline = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._scratch.cleanup()

    def start(self, model: ModelFile, method: str, *arguments: Any) -> None:
        """Begins a job in the background. An earlier one whose result was not fetched is given up."""
        if self._model:
            self._stop()
        (self._folder / "job").write_bytes(pickle.dumps((method, model, *arguments)))
        self._child = self._child or self._new_child()
        self._model, self._deadline = model, time.monotonic() + self.time_limit
        assert self._child.stdin
        with suppress(OSError):  # a child that has died is reported with the result
            self._child.stdin.write(b"\n")

    def result(self) -> Any:
        assert self._model and self._child
        model, child, self._model = self._model, self._child, None
        runtime, name = RUNTIME_NAMES[model.format], model.path.name
        try:
            answer = self._answers.get(timeout=max(self._deadline - time.monotonic(), 0))
        except queue.Empty:
            self._stop()
            message = f"{runtime} took more than {self.time_limit:g} s for {name}; --timeout gives it longer"
            raise RunFailed(message, False) from None
        if answer == DONE:
            return pickle.loads((self._folder / "result").read_bytes())
        code = 0 if answer else child.wait()
        if not answer:
            self._stop()
        log = (self._folder / "log").read_text(errors="replace")
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        if answer == MISSING_RUNTIME:
            raise RunFailed(f"{runtime} is not installed; run `pip install {lines[-1]}`", False)
        if code < 0:
            cause = signal.Signals(-code).name
            raise RunFailed(f"{runtime} ended with {cause} on {name}", cause != "SIGKILL")
        raise RunFailed(f"{runtime} refuses {name}: {'; '.join(lines[-2:])[-400:]}", True)

    def call(self, model: ModelFile, method: str, *arguments: Any) -> Any:
        self.start(model, method, *arguments)
        return self.result()

    def _new_child(self) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            child = start_module(
                "mconv.checker.runners", str(self._folder), stdout=subprocess.PIPE, stderr=log, bufsize=0
            )
        self._answers = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(child, self._answers), daemon=True).start()
        return child

    def _stop(self) -> None:
        child, self._child, self._model = self._child, None, None
        if child:
            assert child.stdin
            child.kill()
            child.wait()
            child.stdin.close()


def _listen(child: subprocess.Popen[bytes], answers: queue.SimpleQueue[bytes]) -> None:
    """An empty answer means that the child has ended."""
    assert child.stdout
    with child.stdout:
        while answer := child.stdout.read(1):
            answers.put(answer)
    answers.put(b"")


class Workers:
    """One worker for each side of a check, so that both run at once, and one for inner tensors of the source."""

    def __init__(self, time_limit: float) -> None:
        self.source, self.target, self.probe = Worker(time_limit), Worker(time_limit), Worker(time_limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.source, self.target, self.probe:
            pass


def call(model: ModelFile, time_limit: float, method: str, *arguments: Any) -> Any:
    """One job in a worker of its own."""
    with Worker(time_limit) as worker:
        return worker.call(model, method, *arguments)
