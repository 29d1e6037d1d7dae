"""Where the jobs run. Each has a process of its own, so that one which runs out of memory ends alone."""

from __future__ import annotations

import pickle
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

from mconv.batches.job import Job
from mconv.errors import ModelError
from mconv.results import BatchItem
from mconv.support.children import start_module

_CONNECT_TIMEOUT_S = 15


def run_job(job: Job, on_start: Callable[[subprocess.Popen[bytes]], None] = lambda child: None) -> BatchItem:
    with start_module("mconv.batches.worker", cwd=job.home, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdin and child.stdout
        on_start(child)
        with suppress(BrokenPipeError):
            child.stdin.raw.write(pickle.dumps(job))  # type: ignore[attr-defined]
        answer = child.stdout.read()
        code = child.wait()
    if code or not answer:
        return job.failed(
            f"its process ended with {code}, perhaps for lack of memory\nhint: try again with fewer --jobs"
        )
    return pickle.loads(answer)


def on_this_machine(jobs: Sequence[Job], workers: int, record: Callable[[BatchItem], None]) -> None:
    children: list[subprocess.Popen[bytes]] = []
    stopped = threading.Event()

    def on_start(child: subprocess.Popen[bytes]) -> None:
        children.append(child)
        if stopped.is_set():
            child.terminate()

    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(run_job, job, on_start) for job in jobs]):
            record(future.result())
    finally:
        stopped.set()
        for child in children:
            child.terminate()
        pool.shutdown(cancel_futures=True)


def on_cluster(jobs: Sequence[Job], address: str, record: Callable[[BatchItem], None]) -> None:
    """Dask gives the job of a worker that dies to another."""
    try:
        import distributed
    except ImportError:
        raise ModelError("--scheduler needs Dask", "install mconv with its extra: pip install '.[dask]'") from None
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
