"""What Ctrl-C and the signals like it do to the command: it exits 130, and leaves nothing behind."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import FrameType

EXIT_CODE = 130
_RETRY_S = 0.01
_is_working = _was_interrupted = False


def install() -> None:
    """Takes over the signals that the caller has not set to be ignored."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _interrupt)
    sys.unraisablehook = _report_unraisable


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _was_interrupted
    if not _is_working:  # there is nothing to clean up, and click would turn an exception into exit 1
        os._exit(EXIT_CODE)
    _was_interrupted = True
    if not _is_loading_extension(frame):
        raise KeyboardInterrupt
    _send_again(number)


def _is_loading_extension(frame: FrameType | None) -> bool:
    """An extension module may crash if the Python code that it calls as it starts raises an exception."""
    loading = (ExtensionFileLoader.create_module.__code__, ExtensionFileLoader.exec_module.__code__)
    while frame and frame.f_code not in loading:
        frame = frame.f_back
    return frame is not None


def _send_again(number: int) -> None:
    """On Windows, `os.kill` would end the process at once, and leave its staged files."""
    send = signal.raise_signal if os.name == "nt" else partial(os.kill, os.getpid())
    threading.Timer(_RETRY_S, send, (number,)).start()


def _report_unraisable(event: sys.UnraisableHookArgs) -> None:
    """Python drops an exception that is raised inside a finalizer, so an interrupt has to come again."""
    if event.exc_type is KeyboardInterrupt:
        _send_again(signal.SIGTERM)
    else:
        sys.__unraisablehook__(event)


@contextmanager
def unwinding() -> Iterator[None]:
    """A block that an interrupt leaves by KeyboardInterrupt, so that staged files and child processes go."""
    global _is_working
    try:
        _is_working = True
        yield
    finally:
        _is_working = False
        if _was_interrupted:  # it may have been put off, or turned into another exception
            raise KeyboardInterrupt
