"""Calls one function in a child process, where a file may crash another project's code, or run its own."""

from __future__ import annotations

import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from mconv.errors import MconvError, ModelError
from mconv.support.children import end_with_parent, start_module

_TIME_LIMIT_S = 900
_MAX_SAID = 300


def call_in_child(function: str, source: Path, folder: Path, *arguments: Any, hint: str) -> None:
    """Calls "module:function" with the file, the folder for its results, and the arguments.

    A MconvError of the function is raised here too. For any other failure, `hint` is the way out.
    """
    (folder / "call").write_bytes(pickle.dumps((function, source, arguments, hint)))
    with (folder / "log").open("wb") as log, start_module(__name__, str(folder), stdout=log, stderr=log) as child:
        try:
            code = child.wait(_TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise ModelError(f"loading {source} takes more than {_TIME_LIMIT_S} s", hint) from None
        finally:
            child.kill()
    if (folder / "error").exists():
        kind, *fields = pickle.loads((folder / "error").read_bytes())
        raise kind(*fields)
    if code:
        raise ModelError(f"loading {source} ends its process with the code {code}", hint)


def reason_of(error: BaseException) -> str:
    """The gist of another project's error: the first line of its first cause, or the last of a traceback in it."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1 if any("Traceback" in line for line in lines) else 0][:_MAX_SAID]


def _main(folder: Path) -> None:
    end_with_parent(lambda requests: requests.read())
    function, source, arguments, hint = pickle.loads((folder / "call").read_bytes())
    try:
        pkgutil.resolve_name(function)(source, folder, *arguments)
    except MconvError as error:
        (folder / "error").write_bytes(pickle.dumps((type(error), error.message, error.hint, error.obstacles)))
    except Exception as error:
        (folder / "error").write_bytes(pickle.dumps((ModelError, f"cannot load {source}: {reason_of(error)}", hint)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
