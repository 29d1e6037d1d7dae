"""What the commands do. Each action gets the stream for its text, and returns its JSON object."""

from __future__ import annotations

import errno
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import mconv
from mconv.cli import hints, interrupts, terminal
from mconv.converters.file_names import model_at
from mconv.converters.format_detection import detect_format
from mconv.converters.registry import FORMATS
from mconv.errors import MconvError, ModelError, NotEquivalentError, UsageError, as_mconv_error
from mconv.files import recognition
from mconv.support.plugins import load_plugin

Report: TypeAlias = dict[str, Any]
_EXIT_CODES = {"ok": 0, "different": 1, "error": 3, "undecided": 4}
_PIPE_CLOSED = 141


def run(action: Callable[..., Report], as_json: bool, plugins: tuple[str, ...], verbose: bool, **arguments: Any) -> int:
    """Returns the exit code."""
    terminal.verbose.set(verbose)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    out = sys.stderr if as_json else sys.stdout
    try:
        with interrupts.unwinding(), redirect_stdout(sys.stderr):  # a plugin's prints must not get into the JSON
            for plugin in plugins:
                load_plugin(plugin)
            if action in (batch, convert_pipeline):  # their conversions run in other processes
                arguments["plugins"] = plugins
            report = action(out, **arguments)
            out.flush()
        code = _EXIT_CODES[report["status"]]
    except KeyboardInterrupt:
        return interrupts.EXIT_CODE
    except Exception as error:
        if _is_broken_pipe(error):
            return _exit_on_broken_pipe()
        report, code = _failure(error)
    if as_json:
        print(json.dumps(report, default=str))
    return code


def _is_broken_pipe(error: Exception) -> bool:
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (os.name == "nt" and is_invalid)  # as Windows calls it


def _exit_on_broken_pipe() -> int:
    """Returns the exit code for `| head`. Without a new stdout, Python would complain when it flushes at its exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return _PIPE_CLOSED


def _failure(error: Exception) -> tuple[Report, int]:
    if isinstance(error, NotEquivalentError):
        terminal.show_conversion(error.conversion, sys.stderr)
        terminal.show_error(error)
        return asdict(error.conversion), error.exit_code
    if not isinstance(error, MconvError) and os.environ.get("MCONV_DEBUG"):
        raise error
    error = as_mconv_error(error)  # Python's own exit code would be 1, which scripts take for "not equivalent"
    terminal.show_error(error)
    obstacles = [asdict(obstacle) for obstacle in error.obstacles]
    return {"status": "error", "error": error.message, "hint": error.hint, "obstacles": obstacles}, error.exit_code


def convert(out: TextIO, /, source: str, expected: str = "", **arguments: Any) -> Report:
    if expected and (found := detect_format(model_at(source)).key) != expected:
        raise UsageError(
            f"{source} is {FORMATS[found].name}, not {FORMATS[expected].name}", "`mconv convert` takes any format"
        )
    with terminal.progress() as progress:
        conversion = mconv.convert(source, **arguments, progress=progress)
    terminal.show_conversion(conversion, out)
    return asdict(conversion)


def check(out: TextIO, /, **arguments: Any) -> Report:
    with terminal.progress() as progress:
        result = mconv.check(**arguments, progress=progress)
    terminal.show_check(result, out)
    out.flush()
    terminal.show_hint(hints.for_difference(result, arguments))
    return {"status": "ok" if result.verdict == "equivalent" else result.verdict, **asdict(result)}


def inspect(
    out: TextIO, /, source: str, with_layers: bool, models: str | None, bind: tuple[str, ...], **arguments: Any
) -> Report:
    if _is_pipeline(model_at(source)):
        trust_source = arguments.pop("trust_source")
        if any(arguments.values()):
            raise UsageError(
                f"{source} is a pipeline, and these options are for one model", "inspect that model's file"
            )
        pipeline = mconv.inspect_pipeline(source, models=models, bind=bind, trust_source=trust_source)
        terminal.show_pipeline(pipeline, out)
        return {"status": "ok", **asdict(pipeline)}
    if models or bind:
        raise UsageError(f"{source} is no pipeline", "leave out --models and --bind")
    inspection = mconv.inspect(source, **arguments)
    terminal.show_inspection(inspection, with_layers, out)
    return {"status": "ok", **asdict(inspection)}


def _is_pipeline(path: Path) -> bool:
    from mconv.converters.pipeline import is_pipeline

    try:
        detect_format(path)
    except ModelError:
        return not recognition.mistaken(path) and is_pipeline(path)
    return False


def synth(out: TextIO, /, **arguments: Any) -> Report:
    with terminal.progress() as progress:
        progress("making weights")
        result = mconv.synth(**arguments)
    terminal.show_conversion(result, out)
    return asdict(result)


def batch(out: TextIO, /, folder: str, **arguments: Any) -> Report:
    with terminal.progress(lines=True) as progress:
        result = mconv.batch(out=folder, **arguments, progress=progress)
    terminal.show_batch(result, out)
    return asdict(result)


def convert_pipeline(out: TextIO, /, folder: str, **arguments: Any) -> Report:
    with terminal.progress(lines=True) as progress:
        result = mconv.convert_pipeline(out=folder, **arguments, progress=progress)
    terminal.show_batch(result, out)
    return asdict(result)


def export_pipeline(out: TextIO, /, **arguments: Any) -> Report:
    pipeline = mconv.export_pipeline(**arguments)
    terminal.show_notes(pipeline.notes)
    terminal.say(f"wrote {arguments['target']}: {len(pipeline.stages)} stages on {len(pipeline.models)} models", out)
    return {"status": "ok", "files": [arguments["target"]], **asdict(pipeline)}


def fuse_pipeline(out: TextIO, /, **arguments: Any) -> Report:
    with terminal.progress() as progress:
        conversion = mconv.fuse_pipeline(**arguments, progress=progress)
    terminal.show_conversion(conversion, out)
    return asdict(conversion)
