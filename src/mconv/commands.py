"""What the commands do. Each action gets the stream for its text, and returns its JSON object."""

from __future__ import annotations

import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import mconv
from mconv import display, text
from mconv.errors import MconvError, ModelError, NotEquivalentError, UsageError

Report: TypeAlias = dict[str, Any]
_EXIT_CODES = {"ok": 0, "different": 1, "error": 3, "undecided": 4}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def run(action: Callable[..., Report], as_json: bool, plugins: tuple[str, ...], **arguments: Any) -> int:
    """Returns the exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes the staged files
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    out = sys.stderr if as_json else sys.stdout
    try:
        with redirect_stdout(sys.stderr):  # a plugin's prints must not get into the JSON
            for plugin in plugins:
                _load_plugin(plugin)
            report = action(out, **arguments)
            out.flush()
        code = _EXIT_CODES[report["status"]]
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _reader_gone()
    except Exception as error:
        report, code = _failure(error)
    if as_json:
        print(json.dumps(report, default=str))
    return code


def _reader_gone() -> int:
    """As after `| head`. Python would complain once more when it flushes at its exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return _PIPE_CLOSED


def _failure(error: Exception) -> tuple[Report, int]:
    if isinstance(error, NotEquivalentError):
        display.show_conversion(error.conversion, sys.stderr)
        display.show_error(error)
        return asdict(error.conversion), error.exit_code
    if not isinstance(error, MconvError):
        # Python's own exit code would be 1, which scripts take for "not equivalent".
        if os.environ.get("MCONV_DEBUG"):
            raise error
        error = ModelError(
            f"mconv failed unexpectedly: {error!r}", "this is a fault in mconv; MCONV_DEBUG=1 shows where"
        )
    display.show_error(error)
    obstacles = [asdict(obstacle) for obstacle in error.obstacles]
    return {"status": "error", "error": error.message, "hint": error.hint, "obstacles": obstacles}, error.exit_code


def _load_plugin(path: str) -> None:
    try:
        runpy.run_path(path)
    except Exception as error:
        hint = "see docs/custom-layers.md for what it should hold"
        raise UsageError(f"the plugin {path} failed: {error}", hint) from None


def convert(out: TextIO, /, source: str, expected: str = "", **arguments: Any) -> Report:
    if expected and (found := text.detect_format(Path(source))) != expected:
        names = text.FORMAT_NAMES
        raise UsageError(f"{source} is {names[found]}, not {names[expected]}", "`mconv convert` takes any format")
    with display.progress() as progress:
        conversion = mconv.convert(source, **arguments, progress=progress)
    display.show_conversion(conversion, out)
    return asdict(conversion)


def check(out: TextIO, /, **arguments: Any) -> Report:
    with display.progress() as progress:
        result = mconv.check(**arguments, progress=progress)
    display.show_check(result, out)
    return {"status": "ok" if result.verdict == "equivalent" else result.verdict, **asdict(result)}


def inspect(out: TextIO, /, with_layers: bool, **arguments: Any) -> Report:
    inspection = mconv.inspect(**arguments)
    display.show_inspection(inspection, with_layers, out)
    return {"status": "ok", **asdict(inspection)}


def synth(out: TextIO, /, **arguments: Any) -> Report:
    with display.progress() as progress:
        progress("making weights")
        result = mconv.synth(**arguments)
    display.show_conversion(result, out)
    return asdict(result)
