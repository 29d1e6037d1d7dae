"""Runs the command in this process."""

import json
import os
import shlex

from click.testing import CliRunner

from mconv.cli.arguments import group


def with_slashes(text):
    """Paths of Windows as the tests write them."""
    return text.replace(os.sep, "/")


def mconv_command(line):
    return CliRunner().invoke(group, shlex.split(with_slashes(line)), catch_exceptions=False)


def json_of(line, exit_code=0):
    result = mconv_command(f"{line} --json")
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout.replace("\\\\", "/") if os.name == "nt" else result.stdout)


def refusal(line, exit_code=3):
    result = mconv_command(line)
    assert result.exit_code == exit_code, result.output
    assert "hint: " in result.stderr and "unexpectedly" not in result.stderr
    return with_slashes(result.stderr)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
