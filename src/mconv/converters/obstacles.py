"""The obstacles to a conversion, collected so that the user hears of them all at once."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mconv.errors import ModelError, NeedsShape, Unsupported
from mconv.ir.graph import Value
from mconv.results import Obstacle

_MAX_SUGGESTED = 16
# What a handler raises when a file's numbers are invalid in a way that it did not foresee.
_INVALID_MODEL_ERRORS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Obstacles:
    def __init__(self) -> None:
        self.found: list[Obstacle] = []
        self.need_shapes = False
        self.frontier: dict[Value, None] = {}

    def __bool__(self) -> bool:
        return bool(self.found)

    def add(self, place: object, reason: str) -> None:
        if not any(obstacle.place == str(place) for obstacle in self.found[-4:]):
            self.found.append(Obstacle(str(place), reason))

    @contextmanager
    def at(self, place: object) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.need_shapes |= isinstance(error, NeedsShape)
            self.add(place, str(error))
        except _INVALID_MODEL_ERRORS as error:
            if os.environ.get("MCONV_DEBUG"):
                raise
            self.add(place, f"its inputs or settings make no sense to mconv ({error})")

    def stop_at(self, values: Iterable[Value | None]) -> None:
        """Records values that were computed, but whose use cannot be."""
        self.frontier.update(dict.fromkeys(value for value in values if value is not None))

    def error(self, message: str, hint: str = "") -> ModelError:
        hints = [hint] if hint else []
        if self.need_shapes:
            hints.append("fix the sizes with --input-shape")
        if options := self._cut_options():
            hints.append(f"stop before {'it' if len(self.found) == 1 else 'them'} with {options}")
        if not hints:
            hints.append("change these layers where the model was made, and export it again")
        return ModelError(message, "; or ".join(hints), self.found)

    def _cut_options(self) -> str:
        names: dict[str, None] = {}
        worklist, seen = list(self.frontier)[::-1], set()
        while worklist:
            value = worklist.pop()
            if value in seen or value.const is not None or value.sizes is not None or value.producer is None:
                continue
            seen.add(value)
            if value.name:
                names[value.name] = None
            else:  # the source has no name for it, so the cut must come earlier
                worklist.extend(value.producer.operands())
        if len(names) > _MAX_SUGGESTED:
            return ""
        return " ".join(f"--output-tensor {shlex.quote(name)}" for name in names)
