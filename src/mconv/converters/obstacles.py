"""The obstacles to a conversion, collected so that the user hears of them all at once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mconv.errors import Mismatch, ModelError, NeedsShape, Unsupported
from mconv.ir.graph import Graph, Value
from mconv.results.conversions import Obstacle

# What a handler raises when a file's numbers are invalid in a way that it did not foresee.
_INVALID_MODEL_ERRORS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Obstacles:
    def __init__(self) -> None:
        self.found: list[Obstacle] = []
        # The place of each, which is an Origin for a layer.
        self.places: list[object] = []
        self.need_shapes = False
        # Whether shapes do not fit a layer, so that no runtime can run the model.
        self.has_mismatch = False
        # The first release of the runtime that has all the layers, if the one that was asked for lacks some.
        self.needed_release: int | None = None
        # Arguments for --input-range, by the name of the input, with which the obstacles may go.
        self.safe_ranges: dict[str, str] = {}
        self.frontier: dict[Value, None] = {}

    def __bool__(self) -> bool:
        return bool(self.found)

    def add(self, place: object, reason: str) -> None:
        if not any(obstacle.place == str(place) for obstacle in self.found[-4:]):
            self.found.append(Obstacle(str(place), reason))
            self.places.append(place)

    @contextmanager
    def at(self, place: object) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.need_shapes |= isinstance(error, NeedsShape)
            self.has_mismatch |= isinstance(error, Mismatch)
            self.add(place, str(error))
        except _INVALID_MODEL_ERRORS as error:
            if os.environ.get("MCONV_DEBUG"):
                raise
            self.add(place, f"its inputs or settings make no sense to mconv ({error})")

    def stop_at(self, values: Iterable[Value | None]) -> None:
        """Records values that were computed, but whose use cannot be."""
        self.frontier.update(dict.fromkeys(value for value in values if value is not None))

    def error(self, message: str, advice: str = "", graph: Graph | None = None, is_read: bool = False) -> Refusal:
        return Refusal(message, advice, self, graph or Graph(), is_read)


class Refusal(ModelError):
    """The error for some obstacles, with what a search for a way around them needs. A conversion replaces its hint.

    `graph` is whole if the model `is_read` and a writer refuses it. Otherwise it has what could be read.
    """

    def __init__(self, message: str, advice: str, obstacles: Obstacles, graph: Graph, is_read: bool) -> None:
        hint = "`mconv convert` tells for each model which cut, input sizes or other target would work"
        if obstacles.need_shapes:
            hint = "state the shapes of the inputs with --input-shape"
        super().__init__(message, advice or hint, obstacles.found)
        self.advice, self.graph, self.is_read = advice, graph, is_read
        self.needed_release, self.safe_ranges = obstacles.needed_release, obstacles.safe_ranges
        self.needs_shapes, self.frontier = obstacles.need_shapes, list(obstacles.frontier)
