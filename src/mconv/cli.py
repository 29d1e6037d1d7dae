"""The `mconv` command."""

from __future__ import annotations

import functools
import itertools
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import click

import mconv
from mconv import display, text
from mconv.errors import MconvError, ModelError, NotEquivalentError, UsageError

_EXIT_CODES = {"ok": 0, "equivalent": 0, "different": 1, "undecided": 4}
_INTERRUPTED = 130
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="NAME=1,3,H,W",
    help="Shape of an input, batch first. Letters and ? are dynamic.",
)
_selection = [
    _shapes,
    click.option("--input-tensor", "input_tensors", multiple=True, metavar="NAME", help="Start at this tensor."),
    click.option("--output-tensor", "output_tensors", multiple=True, metavar="NAME", help="Stop at this tensor."),
    click.option("--weights", metavar="FILE", help="The weights, if they are not beside the graph."),
]
_conversion = [
    *_selection,
    click.option(
        "--precision",
        type=click.Choice(["keep", "fp32", "fp16"]),
        default="keep",
        show_default=True,
        help="How weights are stored.",
    ),
    click.option("--opset", type=int, metavar="N", help="ONNX opset.  [default: 17, or what the model needs]"),
    click.option("--check/--no-check", default=True, show_default=True, help="Run source and target, and compare."),
]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="mconv")
def group() -> None:
    """Convert models between OpenVINO IR, ncnn and ONNX, and check the result in the real runtimes.

    \b
    Exit codes: 0 done and equivalent, 1 not equivalent, 2 wrong usage,
    3 cannot read, convert or write, 4 the check could not decide.
    """


def _command(name: str, summary: str, *parameters: _Decorator) -> _Decorator:
    """A command whose function gets the stream for its text, and returns its JSON object."""

    def register(function: Callable[..., dict[str, Any]]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(as_json: bool, plugins: tuple[str, ...], **arguments: Any) -> None:
            report, code = _guarded(
                functools.partial(function, sys.stderr if as_json else sys.stdout, **arguments), plugins
            )
            if as_json:
                print(json.dumps(report, default=str))
            sys.exit(code)

        plugin = click.option(
            "--plugin", "plugins", multiple=True, metavar="FILE.py", help="Describes custom ncnn layers."
        )
        as_json = click.option(
            "--json", "as_json", is_flag=True, help="Print one JSON object; all else goes to stderr."
        )
        command: Callable[..., Any] = run
        for parameter in reversed([*parameters, plugin, as_json]):
            command = parameter(command)
        return group.command(name, help=summary)(command)

    return register


def _guarded(action: Callable[[], dict[str, Any]], plugins: tuple[str, ...]) -> tuple[dict[str, Any], int]:
    try:
        with redirect_stdout(sys.stderr):  # a plugin's prints must not get into the JSON
            for plugin in plugins:
                _load_plugin(plugin)
            report = action()
        return report, _EXIT_CODES[report["status"]]
    except NotEquivalentError as error:
        display.show_conversion(error.conversion, sys.stderr)
        display.show_error(error)
        return asdict(error.conversion), error.exit_code
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except MconvError as error:
        failure = error
    except Exception as error:
        # Python's own exit code would be 1, which scripts take for "not equivalent".
        if os.environ.get("MCONV_DEBUG"):
            raise
        failure = ModelError(
            f"mconv failed unexpectedly: {error!r}", "this is a fault in mconv; MCONV_DEBUG=1 shows where"
        )
    display.show_error(failure)
    obstacles = [asdict(obstacle) for obstacle in failure.obstacles]
    return {
        "status": "error",
        "error": failure.message,
        "hint": failure.hint,
        "obstacles": obstacles,
    }, failure.exit_code


def _load_plugin(path: str) -> None:
    try:
        runpy.run_path(path)
    except Exception as error:
        raise UsageError(
            f"the plugin {path} failed: {error}", "see docs/custom-layers.md for what it should hold"
        ) from None


@_command(
    "convert",
    "Convert SOURCE to the format of TARGET: .onnx, .param or .xml.",
    click.argument("source"),
    click.argument("target"),
    *_conversion,
)
def convert(out: TextIO, /, **arguments: Any) -> dict[str, Any]:
    return _convert(out, **arguments)


def _convert(out: TextIO, **arguments: Any) -> dict[str, Any]:
    with display.progress() as progress:
        conversion = mconv.convert(**arguments, progress=progress)
    display.show_conversion(conversion, out)
    return asdict(conversion)


def _add_route(source_format: str, target_format: str) -> None:
    names = text.FORMAT_NAMES[source_format], text.FORMAT_NAMES[target_format]
    summary = f"Convert {names[0]} to {names[1]}. TARGET defaults to SOURCE with the new suffix."

    @_command(
        f"{source_format}2{target_format}",
        summary,
        click.argument("source"),
        click.argument("target", required=False),
        *_conversion,
    )
    def route(out: TextIO, /, source: str, **arguments: Any) -> dict[str, Any]:
        if (found := text.detect_format(Path(source))) != source_format:
            raise UsageError(
                f"{source} is {text.FORMAT_NAMES[found]}, not {names[0]}", "`mconv convert` takes any format"
            )
        return _convert(out, source=source, to=target_format, **arguments)


for _route in itertools.permutations(text.FORMAT_NAMES, 2):
    _add_route(*_route)


@_command(
    "check",
    "Tell whether two models compute the same. The options are about FIRST.",
    click.argument("first"),
    click.argument("second"),
    *_selection,
    click.option(
        "--tolerance",
        type=click.Choice(["fp32", "fp16", "int8"]),
        default="fp32",
        show_default=True,
        help="How closely the two can be expected to agree.",
    ),
)
def check(out: TextIO, /, **arguments: Any) -> dict[str, Any]:
    with display.progress() as progress:
        result = mconv.check(**arguments, progress=progress)
    display.show_check(result, out)
    return {"status": "ok" if result.verdict == "equivalent" else result.verdict, **asdict(result)}


@_command(
    "inspect",
    "Show a model's interface and layers, and what blocks each target.",
    click.argument("source"),
    *_selection,
    click.option("--layers", "with_layers", is_flag=True, help="List every layer, not a count per type."),
)
def inspect(out: TextIO, /, with_layers: bool, **arguments: Any) -> dict[str, Any]:
    inspection = mconv.inspect(**arguments)
    display.show_inspection(inspection, with_layers, out)
    return {"status": "ok", **asdict(inspection)}


@_command(
    "synth",
    "Copy an ncnn graph cleanly to TARGET.param, with random weights.",
    click.argument("source"),
    click.argument("target"),
    _shapes,
    click.option("--seed", type=int, default=0, show_default=True, help="Picks the weights."),
)
def synth(out: TextIO, /, **arguments: Any) -> dict[str, Any]:
    with display.progress() as progress:
        progress("making weights")
        result = mconv.synth(**arguments)
    display.show_conversion(result, out)
    return asdict(result)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes the staged files
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    group(prog_name="mconv")
