"""Starts child processes that do not outlive their parent, even if that is killed."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

_SET_PARENT_DEATH_SIGNAL = 1


def end_with_parent(listen: Callable[[BinaryIO], object]) -> None:
    """To be called in the child, with a function that reads its input until the parent is gone."""
    # On Windows, a library that looks at the standard input as it loads would wait for that read to end.
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":  # this also works while a runtime holds the interpreter's lock
        import ctypes

        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)

    def watch() -> None:
        listen(requests)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def start_module(module: str, *arguments: str, **settings: Any) -> subprocess.Popen[bytes]:
    """The child's input is a pipe, whose end tells it that the parent is gone."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    command, environment = [sys.executable, "-P", "-m", module, *arguments], os.environ | {"PYTHONPATH": search_path}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **settings)
