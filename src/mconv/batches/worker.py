"""The process that does one job. It reads the job from its input, and writes the result to its output."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from contextlib import redirect_stdout

from mconv.batches import state
from mconv.batches.job import Job
from mconv.conversion.converting import convert_model
from mconv.conversion.options import parse_options, target_format_of
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.errors import NotEquivalentError, as_mconv_error
from mconv.results import BatchItem
from mconv.support.children import end_with_parent
from mconv.support.plugins import load_plugin
from mconv.support.progress import no_progress
from mconv.support.selection import Selection


def _convert(job: Job) -> BatchItem:
    began, sources = time.monotonic(), state.named_inputs(job)
    for plugin in job.plugins:
        load_plugin(plugin)
    source_format = detect_format(job.source)
    if source_format.external_data:
        sources += open_reader(job.source, source_format, Selection()).files()
    read = state.signatures(dict.fromkeys(sources), job)
    options = parse_options(target_format_of(job.target, None), **job.options)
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
