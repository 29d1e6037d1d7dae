"""Hints that depend on the command. The code that raises an error does not know which command it serves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from mconv.support.wording import alternatives

if TYPE_CHECKING:
    from mconv.results.checks import Check

# An option counts unless it is in a quoted name, or in a command that stands in backticks.
_OPTION = re.compile(r'`[^`]*`|"[^"]*"|(?<![\w-])(--[a-z][a-z\d-]*)')


def options_in(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _OPTION.findall(text))))


def options_of(command: click.Command) -> set[str]:
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("--")}


def for_other_options(text: str) -> str:
    """Says where the options go that a message names, if the running command does not have them."""
    context = click.get_current_context(silent=True)
    if context is None or not isinstance(root := context.find_root().command, click.Group):
        return ""
    own, of_convert = options_of(context.command), options_of(root.commands["convert"])
    others = [flag for flag in options_in(text) if flag in of_convert - own]
    if not others:
        return ""
    if "--options" in own and "--reduce" not in others:
        return f"set {alternatives(others)} for one model in the file of --options, or give it to `mconv convert`"
    return f"this command has no {alternatives(others)}; give that to `mconv convert`, for the one model"


def for_difference(check: Check, arguments: Mapping[str, Any]) -> str:
    """What to do about the verdict of `mconv check`. A file does not show that its weights were rounded and widened."""
    from mconv.checker.compare.measures import relative_limit
    from mconv.checker.specs import Tolerance

    wrong = [output for output in check.outputs if output.verdict == "different"]
    ways = []
    if wrong and arguments["tolerance"] is None and arguments["min_cosine"] is None:
        errors = [output.error for output in wrong if output.error is not None and output.limit > 0]
        if len(errors) == len(wrong) and max(errors) < relative_limit(Tolerance("fp16")):
            ways.append("if the second model was rounded to fp16 on purpose, add --tolerance fp16")
    if check.first_difference and arguments["reduce"] is None:
        ways.append("--reduce DIR cuts both down to a small pair for a report")
    return "; or ".join(ways)
