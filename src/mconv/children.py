"""Keeps child processes from outliving a parent that is killed."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable

_SET_PARENT_DEATH_SIGNAL = 1


def end_with_parent(wait_for_parent: Callable[[], object]) -> None:
    """To be called in the child, with a function that returns once the parent is gone."""
    if sys.platform == "linux":  # this also works while a runtime holds the interpreter's lock
        import ctypes

        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)

    def watch() -> None:
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
