"""mconv's side of rules.mk, which names a record in MCONV_RECORD when it runs `convert` or `check`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

import click
from click.core import ParameterSource

from mconv.cli import actions, terminal
from mconv.workflows.batches import make_records

# A check does not take these from the conversion, whose files it would overwrite.
_OWN_OPTIONS = ("as_json", "verbose", "report", "junit", "save_reference", "reduce")
_LIMITS = ("tolerance", "min_cosine")


def run(action: Callable[..., actions.Report], record_name: str, arguments: dict[str, Any]) -> int:
    """Runs the command, and writes its record. Returns the exit code."""
    if action is actions.check:
        converted = make_records.load(Path(record_name.removesuffix(".checked.json") + ".json"))
        inherited = _inherited(converted.get("arguments", {}), arguments)
        _show(inherited)
        arguments = arguments | inherited

    def recorded(out: TextIO, /, **options: Any) -> actions.Report:
        record = make_records.begin(arguments)
        if arguments.get("target"):
            make_records.claim_target(Path(record_name), record)
        report = action(out, **options)
        make_records.save(Path(record_name), record, report["status"], report.get("files", ()))
        return report

    return actions.run(recorded, **arguments)


def _inherited(conversion: Mapping[str, Any], check: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a conversion that hold for its check, unless the check's command line has them."""
    context = click.get_current_context()
    given = {name for name in check if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    options = {name: value for name, value in conversion.items() if name in check and name not in _OWN_OPTIONS}
    if conversion.get("calibrate") and not options["inputs"]:  # int8 is right only for inputs like those
        options["inputs"] = conversion["calibrate"]
    if given.intersection(_LIMITS):
        given.update(_LIMITS)
    return {name: value for name, value in options.items() if name not in given}


def _show(inherited: Mapping[str, Any]) -> None:
    parameters = click.get_current_context().command.params
    if flags := [
        each.opts[0] for each in parameters if inherited.get(each.name or "") not in (None, [], False, each.default)
    ]:
        terminal.say(f"options that follow from the conversion: {', '.join(flags)}", sys.stderr)


def print_up_to_date(folder: str) -> None:
    """mconv's version, and then STATUS/NAME of each result, with ? for a space."""
    words = [f"{status}/{name}".replace(" ", "?") for name, status in make_records.unchanged(Path(folder))]
    sys.stdout.buffer.write(os.fsencode("\n".join([make_records.installation(), *words, ""])))
