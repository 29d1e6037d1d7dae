"""For test suites."""

from __future__ import annotations

import io
from typing import Any

from mconv.api.check import check
from mconv.cli import terminal
from mconv.results.checks import Check
from mconv.support.files import PathLike

__all__ = ["assert_equivalent"]


def assert_equivalent(first: PathLike, second: PathLike, **options: Any) -> Check:
    """Fails unless `mconv.check`, whose options it takes, finds the two equivalent. Undecided is a failure."""
    __tracebackhide__ = True  # pytest then points at the caller
    result = check(first, second, **options)
    if result.verdict != "equivalent":
        terminal.show_check(result, shown := io.StringIO())
        raise AssertionError(f"{first} against {second}\n{shown.getvalue()}")
    return result
