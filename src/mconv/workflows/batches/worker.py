"""The process that does jobs. It reads each from its input, until None, and writes the result to its output."""

from __future__ import annotations

import io
import os
import pickle
import queue
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from typing import Any

from mconv.checker.runtimes.process import warm_workers
from mconv.converters import overwriting
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.errors import NotEquivalentError, as_mconv_error
from mconv.results.batches import BatchItem
from mconv.support.children import end_with_parent
from mconv.support.plugins import load_plugin
from mconv.support.progress import no_progress
from mconv.support.selection import Selection
from mconv.support.sources import reading_sources
from mconv.workflows.batches import state
from mconv.workflows.batches.job import Job
from mconv.workflows.conversion.converting import convert_model
from mconv.workflows.conversion.options import parse_options, target_format_of


def _convert(job: Job) -> BatchItem:
    began, sources = time.monotonic(), state.named_inputs(job)
    for plugin in job.plugins:
        load_plugin(plugin)
    source_format = detect_format(job.source)
    if source_format.external_data:
        sources += open_reader(job.source, source_format, Selection()).files()
    read = state.signatures(dict.fromkeys(sources), job)
    options = parse_options(target_format_of(job.target, None), **job.options)
    overwriting.claim(job.target, [path for path in sources if path.exists()], state.written_files(job))
    try:
        result = convert_model(job.source, job.target, options, no_progress)
    except NotEquivalentError as error:
        result = error.conversion
    check = result.check
    message = "\n".join(str(part) for part in (check.reason, check.first_difference) if part) if check else ""
    notes, seconds = result.notes + (check.warnings if check else []), time.monotonic() - began
    item = BatchItem(
        job.name, job.source, result.status, message, result.files, result.inputs, result.outputs, notes, seconds
    )
    state.save(job, read, item)
    return item


def _answer(job: Job) -> BatchItem:
    try:
        with redirect_stdout(sys.stderr), reading_sources(job.is_trusted):
            return _convert(job)
    except Exception as error:
        return job.failed(str(as_mconv_error(error)))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes the staged files
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def listen(stream: Any) -> None:
        with suppress(EOFError, pickle.UnpicklingError), io.BufferedReader(stream) as requests:
            while True:
                jobs.put(pickle.load(requests))

    end_with_parent(listen)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a plugin or a library prints must not pass for an answer
    with warm_workers():
        while job := jobs.get():
            answers.write(pickle.dumps(_answer(job)))
            answers.flush()


if __name__ == "__main__":
    main()
