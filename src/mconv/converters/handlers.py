"""The tables in which a reader or a writer finds the handler of an op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from importlib import import_module
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Handlers(MutableMapping[_Key, _Entry]):
    """A table that the `families` of a package fill. They are imported in their order, until one has the key."""

    def __init__(self, package: str, families: Sequence[str]) -> None:
        self._modules = [f"{package}.{family}" for family in families]
        self._entries: dict[_Key, Any] = {}

    def register(self, *keys: _Key) -> Callable[[_Function], _Function]:
        """A decorator that enters a function under one or more keys."""

        def enter(function: _Function) -> _Function:
            for key in set(keys):
                self.add(key, function)
            return function

        return enter

    def add(self, key: _Key, entry: object) -> None:
        """For a family while it is imported."""
        if key in self._entries:  # the order of imports would decide
            raise ValueError(f"{key} already has a handler")
        self._entries[key] = entry

    def _holding(self, key: object = None) -> dict[_Key, Any]:
        for module in self._modules:
            if key in self._entries:
                break
            import_module(module)
        return self._entries

    def __getitem__(self, key: _Key) -> _Entry:
        return self._holding(key)[key]

    def __setitem__(self, key: _Key, entry: _Entry) -> None:
        self._holding(key)[key] = entry

    def __delitem__(self, key: _Key) -> None:
        del self._holding(key)[key]

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._holding())

    def __len__(self) -> int:
        return len(self._holding())
