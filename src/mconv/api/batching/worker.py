"""The process that does one job. It reads the job from its input, and writes the result to its output."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from contextlib import redirect_stdout

from mconv.api import formats
from mconv.api.batching import state
from mconv.api.batching.job import Job
from mconv.api.conversion import convert
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.registry import FORMATS
from mconv.errors import NotEquivalentError, as_mconv_error
from mconv.results import BatchItem
from mconv.support.children import end_with_parent
from mconv.support.selection import Selection


def _convert(job: Job) -> BatchItem:
    began, sources = time.monotonic(), state.named_inputs(job)
    for plugin in job.plugins:
        formats.load_plugin(plugin)
    if detect_format(job.source).key == "onnx":
        sources += open_reader(job.source, FORMATS["onnx"], Selection()).files()
    read = state.signatures(dict.fromkeys(sources), job)
    try:
        result = convert(job.source, job.target, **job.options)
    except NotEquivalentError as error:
        result = error.conversion
    check = result.check
    message = "\n".join(str(part) for part in (check.reason, check.first_difference) if part) if check else ""
    notes, seconds = result.notes + (check.warnings if check else []), time.monotonic() - began
    item = BatchItem(
        job.name, job.source, result.status, message, result.files, result.inputs, result.outputs, notes, seconds
    )
    state.remember(job, read, item)
    return item


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes the staged files
    job = pickle.load(sys.stdin.buffer)
    end_with_parent(lambda: os.read(0, 1))
    try:
        with redirect_stdout(sys.stderr):
            item = _convert(job)
    except Exception as error:
        item = job.failed(str(as_mconv_error(error)))
    pickle.dump(item, sys.stdout.buffer)


if __name__ == "__main__":
    main()
