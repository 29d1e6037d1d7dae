"""The exceptions that mconv raises, each with the exit code of the command line."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.results.conversions import Conversion, Obstacle


class MconvError(Exception):
    """Base of all errors. `hint` is the way out."""

    exit_code = 3

    def __init__(self, message: str, hint: str = "", obstacles: Sequence[Obstacle] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.obstacles = tuple(obstacles)

    def __str__(self) -> str:
        lines = [self.message, *(f"  {obstacle}" for obstacle in self.obstacles)]
        return "\n".join([*lines, f"hint: {self.hint}"] if self.hint else lines)


class UsageError(MconvError):
    """The arguments are wrong, whatever the model holds."""

    exit_code = 2


class ModelError(MconvError):
    """A model cannot be read, converted or written."""


class WeightsError(ModelError):
    """The weights beside a graph are missing, or do not fit it."""


class NotEquivalentError(MconvError):
    """The converted model computes something else. `conversion` names the files kept for study."""

    exit_code = 1

    def __init__(self, message: str, hint: str, conversion: Conversion) -> None:
        super().__init__(message, hint)
        self.conversion = conversion


class Unsupported(Exception):
    """One layer cannot be handled. Whoever walks the graph adds the place."""


class Mismatch(Unsupported):
    """Shapes that do not fit an op, so that no runtime can run it."""


class NeedsShape(Unsupported):
    """One layer cannot be handled while a size is dynamic."""


def as_mconv_error(error: Exception) -> MconvError:
    if isinstance(error, MconvError):
        return error
    if isinstance(error, MemoryError):
        return ModelError(
            "there is not enough memory for this model", "free some, or cut the model with --output-tensor"
        )
    return ModelError(f"mconv failed unexpectedly: {error!r}", "this is a fault in mconv; MCONV_DEBUG=1 shows where")
