"""Runs a model in a child process, since a runtime may crash or hang on a bad one."""

from __future__ import annotations

import copy
import itertools
import pickle
import queue
import re
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from mconv.checker.runtimes.table import RUNTIMES
from mconv.checker.specs import TIME_LIMIT_S, ModelFile
from mconv.support.children import start_module
from mconv.support.scratch import temporary_folder

# The byte with which a child answers a job.
DONE, REFUSED, NOT_TRIED, MISSING_RUNTIME, MISSING_DEVICE = b"d", b"r", b"n", b"m", b"v"
_DEVICE_HELP = "docs/phones.md says how to set it up"
LESS_MEMORY = "free some, or use a smaller --input-shape"
_UNLOAD_LIMIT_S = 10
_SIGKILL = 9  # which the system sends when it has no memory left
_WINDOWS_CRASH = 0xC0000000  # and the exit codes above it
# The runtimes have no type of error for this, and some say it only as they abort.
_NO_MEMORY = re.compile(
    r"MemoryError|bad.alloc|(fail(ed|ure)?|unable|cannot|can't)( to)? allocate|allocation fail|out of memory"
    r"|pthread_create|thread creation failed|can't start new thread|Resource temporarily unavailable",
    re.IGNORECASE,
)


class RunFailed(Exception):
    """`is_models_fault` is false where the runtime is missing or too slow, which says nothing about the model."""

    def __init__(self, message: str, is_models_fault: bool) -> None:
        super().__init__(message)
        self.is_models_fault = is_models_fault


class OutOfMemory(RunFailed):
    pass


class TooSlow(RunFailed):
    pass


class _Child:
    """A process that does the jobs which are left in its folder."""

    def __init__(self, python: Path | None) -> None:
        self.scratch = ExitStack()
        self.folder = self.scratch.enter_context(temporary_folder())
        self.answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        with (self.folder / "log").open("ab") as log:
            settings: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            if python:
                command = [python, Path(__file__).with_name("launch.py"), self.folder]
                self.process = subprocess.Popen(command, stdin=subprocess.PIPE, **settings)
            else:
                self.process = start_module("mconv.checker.runtimes", str(self.folder), **settings)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        """An empty answer means that the process has ended."""
        assert self.process.stdout
        with self.process.stdout as stream:
            while answer := stream.read(1):
                self.answers.put(answer)
        self.answers.put(b"")

    def send(self, model: ModelFile | None, method: str, *arguments: Any) -> None:
        """Without a model, the job is to unload the last one."""
        assert self.process.stdin
        (self.folder / "job").write_bytes(pickle.dumps((Path.cwd(), model, method, arguments)))
        with suppress(OSError):  # a process that has died is reported with the result
            self.process.stdin.write(b"\n")

    def stop(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.scratch.close()


# By format and device, the children that wait for another model. None unless `warm_workers` is in effect.
_idle: ContextVar[dict[str, list[_Child]] | None] = ContextVar("idle", default=None)


@contextmanager
def warm_workers() -> Iterator[None]:
    """Within this, children serve one check after another, as starting a runtime takes longer than a small model."""
    if _idle.get() is not None:
        yield
        return
    idle: dict[str, list[_Child]] = defaultdict(list)
    token = _idle.set(idle)
    try:
        yield
    finally:
        _idle.reset(token)
        for child in itertools.chain(*idle.values()):
            child.stop()


class Worker:
    """Calls methods of a model's Runner in a child process, one job at a time.

    A method "module:function" is that function, which gets the Runner first.
    The child starts with the first job, keeps the last model loaded, and is replaced after a crash.
    Running out of memory is no fault of a model. A source that has run before needs so much for some values only,
    so there it counts as a refusal of those inputs.
    """

    def __init__(self, time_limit: float, is_for_source: bool = False) -> None:
        self.time_limit, self._is_for_source = time_limit, is_for_source
        # The last time that memory ran out.
        self.shortage: OutOfMemory | None = None
        self._seconds = time_limit
        self._child: _Child | None = None
        self._running: ModelFile | None = None
        self._deadline = 0.0
        self._kind = ""
        self._has_failed = self._has_run = False
        self._method = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if (idle := _idle.get()) is not None:
            self.unload()
            if self._child:
                idle[self._kind].append(self._child)
                self._child = None
        self._stop()

    def start(self, model: ModelFile, method: str, *arguments: Any) -> None:
        """Begins a job in the background. An earlier one whose result was not fetched is given up."""
        if self._running:
            self._stop()
        if not self._child:
            self._kind = f"{model.format} {model.device}"
            idle = (_idle.get() or {}).get(self._kind)
            self._child = idle.pop() if idle else _Child(model.device.python if model.device else None)
        self._seconds = self.time_limit
        if model.budget and not model.device:
            self._seconds = min(self.time_limit, model.budget.seconds)
        self._running, self._deadline = model, time.monotonic() + self._seconds
        self._method = method
        self._child.send(model, method, *arguments)

    def result(self) -> Any:
        assert self._running and self._child
        model, child = self._running, self._child
        try:
            answer = child.answers.get(timeout=max(self._deadline - time.monotonic(), 0))
        except queue.Empty:
            self._stop()
            slow = f"{RUNTIMES[model.format].name} took more than {self._seconds:g} s for {model.path.name}"
            more = f" {10 * max(self.time_limit, TIME_LIMIT_S):.0f}" if self._seconds < self.time_limit else ""
            # The same file has already run in time in fp32, so on a device this is taken for a hang.
            raise TooSlow(f"{slow}; --timeout{more} gives it longer", model.device is not None) from None
        self._running = None
        if answer == DONE:
            self._has_run |= self._method == "run"
            return pickle.loads((child.folder / "result").read_bytes())
        self._has_failed |= answer != NOT_TRIED
        code = 0 if answer else child.process.wait()
        failure = _failure(model, answer, code, (child.folder / "log").read_text(errors="replace"))
        if isinstance(failure, OutOfMemory):
            self.shortage, failure.is_models_fault = (
                failure,
                self._is_for_source and self._has_run and answer == REFUSED,
            )
        if not answer or isinstance(failure, OutOfMemory):
            self._stop()
        raise failure

    def call(self, model: ModelFile, method: str, *arguments: Any) -> Any:
        self.start(model, method, *arguments)
        return self.result()

    def unload(self) -> None:
        """Makes the next job read its model again, whose files may have changed."""
        # A runtime that has failed on one model is not trusted with another.
        if self._child and not (self._running or self._has_failed):
            self._child.send(None, "")
            with suppress(queue.Empty):
                if self._child.answers.get(timeout=_UNLOAD_LIMIT_S) == DONE:
                    return
        self._stop()

    def _stop(self) -> None:
        child, self._child, self._running = self._child, None, None
        if child:
            child.stop()


def _failure(model: ModelFile, answer: bytes, code: int, log: str) -> RunFailed:
    log = log.replace("\0", "")  # on Windows, onnxruntime writes wide characters
    runtime, lines = RUNTIMES[model.format].name, [line.strip() for line in log.splitlines() if line.strip()]
    if code == -_SIGKILL or (answer != NOT_TRIED and _NO_MEMORY.search(log)) or (code < 0 and _has_memory_limit()):
        how = f"ended with {signal.Signals(-code).name}, probably as it ran" if code < 0 else "ran"
        limit = (
            f", or raise the check's limit of {model.budget.bytes >> 30} GiB by a --timeout above {TIME_LIMIT_S}"
            if model.budget
            else ""
        )
        return OutOfMemory(f"{runtime} {how} out of memory on {model.path.name}; {LESS_MEMORY}{limit}", False)
    if answer == MISSING_DEVICE:
        return RunFailed(f"{lines[-1]}; {_DEVICE_HELP}", False)
    if model.device and model.device.python and code >= 0 and answer != REFUSED:
        said = lines[-1][-200:] if lines else f"it ends with code {code}"
        return RunFailed(f"{model.device.python} cannot run numpy and ncnn: {said}; {_DEVICE_HELP}", False)
    if answer == MISSING_RUNTIME:
        return RunFailed(f"{runtime} {lines[-1]}", False)
    if code < 0:
        return RunFailed(f"{runtime} ended with {signal.Signals(-code).name} on {model.path.name}", True)
    if code >= _WINDOWS_CRASH:
        return RunFailed(f"{runtime} ended with the exception {code:#x} on {model.path.name}", True)
    return RunFailed(f"{runtime} refuses {model.path.name}: {'; '.join(lines[-2:])[-400:]}", True)


def _has_memory_limit() -> bool:
    """Under one, an allocation may fail at any place, and few places are ready for that."""
    import resource

    return any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )


class Workers:
    """One worker for each side of a check, so that both run at once, and one for inner tensors of the source."""

    def __init__(self, time_limit: float) -> None:
        self.source, self.probe = Worker(time_limit, is_for_source=True), Worker(time_limit, is_for_source=True)
        self.target = Worker(time_limit)

    def forget_shortage(self) -> None:
        self.source.shortage = self.target.shortage = self.probe.shortage = None

    def require_no_shortage(self) -> None:
        """A run that has failed for lack of memory might have shown that a difference is only rounding."""
        if shortage := self.source.shortage or self.target.shortage or self.probe.shortage:
            raise OutOfMemory(str(shortage), False)

    def with_target(self, target: Worker) -> Workers:
        """The same, but for the target's. Whoever made each worker closes it."""
        other = copy.copy(self)
        other.target = target
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.source, self.target, self.probe:
            pass


def call(model: ModelFile, time_limit: float, method: str, *arguments: Any) -> Any:
    """One job in a worker of its own."""
    with Worker(time_limit) as worker:
        return worker.call(model, method, *arguments)
