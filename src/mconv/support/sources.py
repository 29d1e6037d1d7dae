"""What holds for the source files of one command: whether they are trusted, and the translations made of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from mconv.errors import ModelError
from mconv.support.scratch import temporary_folder


@dataclass
class _Command:
    is_trusted: bool
    stack: ExitStack
    folders: dict[Hashable, Path] = field(default_factory=dict)


_command: ContextVar[_Command] = ContextVar("command")


@contextmanager
def reading_sources(trust_source: bool = False) -> Iterator[None]:
    """Readers work within this. A graph's weights may lie in a translation, so those last until it ends."""
    with ExitStack() as stack:
        stack.callback(_command.reset, _command.set(_Command(trust_source, stack)))
        yield


def require_trust(path: Path) -> None:
    if not _command.get().is_trusted:
        raise ModelError(
            f"loading {path} may run code that it holds", "if you trust where it comes from, add --trust-source"
        )


def translated(key: Hashable, translate: Callable[[Path], None]) -> Path:
    """The folder that `translate` has filled. It runs once for each key."""
    command = _command.get()
    if key not in command.folders:
        folder = command.stack.enter_context(temporary_folder())
        translate(folder)
        command.folders[key] = folder
    return command.folders[key]
