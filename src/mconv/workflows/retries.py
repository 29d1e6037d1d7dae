"""The driver of every search that converts a model again with a change, and looks at what comes of it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from mconv.errors import MconvError

_Result = TypeVar("_Result")


class Retries:
    """A budget of attempts. None starts after `seconds` on the `clock`, or after `count` of them."""

    def __init__(
        self, *, seconds: float = math.inf, count: float = math.inf, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock, self._deadline, self._max_count = clock, clock() + seconds, count
        self.count = 0

    @property
    def is_spent(self) -> bool:
        return self.count >= self._max_count or self._clock() > self._deadline

    def attempt(self, run: Callable[[], _Result], *expected: type[Exception]) -> _Result | None:
        """None if the budget is spent, or if the attempt fails. A search must never hide the result that started it."""
        if self.is_spent:
            return None
        self.count += 1
        failures: tuple[type[Exception], ...] = (MconvError, *expected)
        try:
            return run()
        except failures:
            return None
        except OSError:  # a full disk concerns the user, whatever was tried
            raise
        except Exception:
            if os.environ.get("MCONV_DEBUG"):
                raise
            return None
