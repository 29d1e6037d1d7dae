"""What a check that ends in "not equivalent" leaves for finding the cause."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from mconv.checker.locate.first_difference import Traces
    from mconv.checker.specs import Case, Plan


class Failure(NamedTuple):
    """`case` has inputs that show the difference, unless any do. `traces` are for these inputs."""

    plan: Plan
    case: Case | None = None
    traces: Traces | None = None


OnFailure: TypeAlias = Callable[[Failure], None]
