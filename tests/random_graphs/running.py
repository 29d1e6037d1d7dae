"""Runs many seeds in worker processes, which a crash or a hang ends without ending the run."""

import multiprocessing
import os
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from random_graphs.judging import Outcome, judge

_PRELOADED = ["ncnn", "onnxruntime", "openvino", "onnx.reference"]  # so that a new worker starts quickly
_PRELOADED += [
    f"mconv.converters.{name}.{part}" for name in ("ncnn", "onnx", "openvino") for part in ("reader", "writer")
]
NOT_REPEATED = "a failure that a new process did not repeat"
_TIME_LIMIT = 120  # seconds for one conversion or one run


def _serve(connection, scratch):
    np.seterr(all="ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # runtimes complain there about the sources that are thrown away
    while (seed := connection.recv()) is not None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                for outcome in judge(seed, Path(folder), connection.send):
                    connection.send(outcome)
            except Exception:
                connection.send(Outcome("failed", "the generator raises", "", traceback.format_exc(-3)))
        connection.send(None)


class _Worker:
    def __init__(self, scratch):
        self.scratch, self.process = scratch, None

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None

    def outcomes(self, seed):
        """A failure counts if it shows in a new process too, as a source may have damaged the memory of this one."""
        is_new, outcomes = self.process is None, self._run(seed)
        if is_new or all(each.kind != "failed" for each in outcomes):
            return outcomes
        self.stop()
        again = self._run(seed)
        if any(each.kind == "failed" for each in again):
            return again
        first = next(each for each in outcomes if each.kind == "failed")
        return [*again, first._replace(kind="not compared", reason=NOT_REPEATED)]

    def _run(self, seed):
        if self.process is None:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(_PRELOADED)
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.scratch), daemon=True)
            self.process.start()
            theirs.close()
        outcomes, stage, ending = [], "source", "hangs"
        try:
            self.connection.send(seed)
            while self.connection.poll(_TIME_LIMIT):
                if (message := self.connection.recv()) is None:
                    return outcomes
                if isinstance(message, str):
                    stage = message
                else:
                    outcomes.append(message)
        except (EOFError, OSError):
            self.process.join()
            ending = "crashes"
        self.stop()
        if stage == "source" and ending == "crashes":
            return [*outcomes, Outcome("not compared", "the source crashes its runtime")]
        return [*outcomes, Outcome("failed", ending, stage.partition(",")[0], stage)]


def run_seeds(seeds, jobs=1):
    """Each seed with its outcomes, in order."""
    with tempfile.TemporaryDirectory(prefix="random-graphs-") as scratch, ThreadPoolExecutor(jobs) as threads:
        workers, idle = [_Worker(scratch) for _ in range(jobs)], SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def run(seed):
            worker = idle.get()
            try:
                return seed, worker.outcomes(seed)
            finally:
                idle.put(worker)

        try:
            yield from threads.map(run, seeds)
        finally:
            threads.shutdown(cancel_futures=True)
            for worker in workers:
                worker.stop()


def summary(outcomes):
    """A table of the outcomes by kind and reason."""
    lines = []
    for kind in ("right", "refused", "not compared", "failed"):
        chosen = [each for each in outcomes if each.kind == kind]
        lines.append(f"{len(chosen):7,} {'cases' if kind == 'not compared' else 'conversions'} {kind}")
        reasons = Counter(
            f"{each.route.split()[-1]}: {each.reason}" if kind == "refused" else each.reason or each.route
            for each in chosen
        )
        lines += [f"    {count:7,} {reason}" for reason, count in reasons.most_common()]
    return "\n".join(lines)
