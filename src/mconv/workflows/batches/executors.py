"""Where the jobs run. A process does one at a time, so that a crash or a lack of memory ends only that one."""

from __future__ import annotations

import pickle
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import closing, suppress
from pathlib import Path

from mconv.errors import ModelError
from mconv.results.batches import BatchItem
from mconv.support.children import start_module
from mconv.workflows.batches.job import Job

_CONNECT_TIMEOUT_S = 15
_MAX_SMALL_JOB_S = 5  # after a longer job, a new process costs little and gives the memory back


class _Process:
    """A child that does one job after another, as starting it and its runtimes takes longer than a small model."""

    def __init__(self, home: Path) -> None:
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.child = start_module("mconv.workflows.batches.worker", cwd=home, **settings)

    def _send(self, job: Job | None) -> None:
        assert self.child.stdin
        with suppress(OSError):  # the child has ended
            self.child.stdin.raw.write(pickle.dumps(job))  # type: ignore[attr-defined]

    def run(self, job: Job) -> BatchItem:
        assert self.child.stdout
        self._send(job)
        try:
            return pickle.load(self.child.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self.child.wait()
        return job.failed(
            f"its process ended with {code}, perhaps for lack of memory\nhint: try again with fewer --jobs"
        )

    def close(self) -> None:
        """Its input stays open until it has ended, or it would take its parent for dead and not tidy up."""
        with self.child:
            self._send(None)
            self.child.wait()


def run_job(job: Job) -> BatchItem:
    with closing(_Process(job.home)) as process:
        return process.run(job)


def on_this_machine(jobs: Sequence[Job], workers: int, record: Callable[[BatchItem], None]) -> None:
    processes: list[_Process] = []
    stopped, own = threading.Event(), threading.local()

    def run(job: Job) -> BatchItem:
        process = getattr(own, "process", None)
        if process is None or process.child.poll() is not None:
            process = own.process = _Process(job.home)
            processes.append(process)
        if stopped.is_set():
            process.child.terminate()
        item = process.run(job)
        if item.seconds > _MAX_SMALL_JOB_S:
            process.close()
            processes.remove(process)
        return item

    # A child dies with the thread that has started it, so the pool must outlast them.
    with ThreadPoolExecutor(workers) as pool:
        futures = [pool.submit(run, job) for job in jobs]
        try:
            for future in as_completed(futures):
                record(future.result())
        except BaseException:
            stopped.set()
            for future in futures:
                future.cancel()
            for process in list(processes):
                process.child.terminate()
            raise
        finally:
            wait([future for future in futures if not future.cancelled()])
            for process in processes:
                process.close()


def on_cluster(jobs: Sequence[Job], address: str, record: Callable[[BatchItem], None]) -> None:
    """Dask gives the job of a worker that dies to another."""
    try:
        import distributed
    except ImportError:
        raise ModelError("--scheduler needs Dask", "run `pip install distributed`") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot reach the scheduler {address}: {error}", "start one with `dask scheduler`") from None
    with client:
        futures = {client.submit(run_job, job, pure=False): job for job in jobs}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                record(future.result())
            except Exception as error:
                hint = "every worker needs the same mconv, and the same files under the same paths"
                record(futures[future].failed(f"the cluster could not run it: {error}\nhint: {hint}"))
