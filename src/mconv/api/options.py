"""The options of a check, which `convert` and `check` share."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from mconv.api.formats import PathLike
from mconv.errors import ModelError, UsageError
from mconv.support import files
from mconv.support.selection import Preprocessing, channel_axis, require_name

if TYPE_CHECKING:
    from mconv.ir.graph import Value

ARITHMETICS = ("fp32", "fp16", "int8")
# Files, folders or arrays by the name of an input, or strings such as "image=cat.png".
Inputs: TypeAlias = "Mapping[str, Any] | Sequence[PathLike] | PathLike | None"
# One number or one per channel, by the name of an input, or strings such as "image=124,116,104".
Numbers: TypeAlias = "Mapping[str, Sequence[float] | float] | Sequence[float] | Sequence[str] | float | str | None"


class CheckOptions(TypedDict, total=False):
    """Each is the option of the command line that has its name."""

    inputs: Inputs
    seed: int
    samples: int | None
    tolerance: str | float | None
    min_cosine: float | None
    top_k: int
    timeout: float | None
    mean: Numbers
    scale: Numbers
    reverse_channels: bool
    report: PathLike | None
    junit: PathLike | None
    save_reference: PathLike | None


def validate(options: CheckOptions, check: bool = True) -> None:
    if not check and result_files(options):
        raise UsageError("without a check there is nothing to report or save", "leave out --no-check")
    if unknown := sorted(options.keys() - CheckOptions.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    bounds = {
        "seed": (0, math.inf),
        "samples": (1, 10**6),
        "top_k": (1, math.inf),
        "min_cosine": (-1, 1),
        "timeout": (1e-3, 10**6),
    }
    for key, (low, high) in bounds.items():
        number: Any = options.get(key)
        if number is not None and not low <= number <= high:
            span = f"from {low} up" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"--{key.replace('_', '-')} cannot be {number}", f"choose a number {span}")
    if relative_error(options) is not None and options.get("min_cosine") is not None:
        raise UsageError("--tolerance and --min-cosine both set the limit", "give one of them")


def relative_error(options: CheckOptions) -> float | None:
    tolerance = options.get("tolerance")
    if tolerance is None or tolerance in ARITHMETICS:
        return None
    try:
        if 0 <= float(tolerance) < math.inf:
            return float(tolerance)
    except ValueError:
        pass
    raise UsageError(
        f'"{tolerance}" is no tolerance', f"choose one of {', '.join(ARITHMETICS)}, or a number such as 1e-4"
    )


def result_files(options: CheckOptions) -> list[Path]:
    return [Path(path) for path in (options.get("report"), options.get("junit"), options.get("save_reference")) if path]


def protect(options: CheckOptions, models: Iterable[Path]) -> None:
    """No result may take the place of a model, of a sample or of another result."""
    taken = [*models, *(item for item in sample_sources(options.get("inputs")).values() if isinstance(item, Path))]
    for path in result_files(options):
        if other := next((other for other in taken if files.is_same(path, other)), None):
            raise UsageError(f"writing {path} would overwrite {other}, which is in use", "choose another name")
        taken.append(path)


def sample_sources(given: Inputs) -> dict[str, Any]:
    if isinstance(given, Mapping):
        import numpy as np

        return {
            name: Path(item) if isinstance(item, str | os.PathLike) else np.asarray(item)
            for name, item in given.items()
        }
    sources: dict[str, Any] = {}
    for item in map(str, [given] if isinstance(given, str | os.PathLike) else given or ()):
        name, _, path = item.partition("=") if "=" in item and not Path(item).exists() else ("", "", item)
        if name in sources:
            raise UsageError(f'samples are given twice for "{name or "the input"}"', "put them into one folder")
        sources[name] = Path(path)
    return sources


def preprocessing(options: CheckOptions, inputs: Sequence[Value]) -> dict[int, Preprocessing]:
    """By the position of the input. Numbers without a name are for the only input, or else the only picture."""
    means, scales = (_numbers(options.get(key), key) for key in ("mean", "scale"))  # type: ignore[arg-type]
    reverse, names = options.get("reverse_channels", False), [value.name for value in inputs]
    pictures = names if len(names) == 1 else [value.name for value in inputs if channel_axis(value.shape) is not None]
    if "" in means or "" in scales or (reverse and not means and not scales):
        if len(pictures) != 1:
            raise UsageError(
                "it is not clear which input to preprocess", f"write --mean NAME=NUMBERS for any of {', '.join(names)}"
            )
        means, scales = ({name or pictures[0]: numbers for name, numbers in side.items()} for side in (means, scales))
    steps = {}
    for name in {**means, **scales} or (pictures if reverse else []):
        require_name(name, names, "input")
        value, mean, scale = inputs[names.index(name)], means.get(name, (0.0,)), scales.get(name, (1.0,))
        axis = channel_axis(value.shape)
        axis = min(1, value.rank - 1) if axis is None else axis
        if value.dtype != "float32" or not value.rank:
            raise UsageError(
                f'"{name}" is {value!r}, and only float32 tensors can be preprocessed',
                "leave out --mean, --scale and --reverse-channels",
            )
        if {len(mean), len(scale)} - {1, value.shape[axis]} or (reverse and value.shape[axis] != 3):
            hint = "give one number or one per channel; only 3 channels can be reversed"
            raise UsageError(f'the preprocessing does not fit the {value.shape[axis]} channels of "{name}"', hint)
        if 0 in scale:
            raise UsageError("--scale cannot be 0", "the input is divided by it")
        steps[names.index(name)] = Preprocessing(axis, mean, scale, reverse)
    return steps


def _numbers(given: Numbers, flag: str) -> dict[str, tuple[float, ...]]:
    items: list[Any] = [] if given is None else [given] if isinstance(given, str | int | float) else list(given)
    if isinstance(given, Mapping):
        named: dict[str, Any] = {
            name: [item] if isinstance(item, int | float) else item for name, item in given.items()
        }
    elif all(isinstance(item, str) for item in items):
        named = {name: text.strip("[]() ").split(",") for name, _, text in (item.rpartition("=") for item in items)}
    else:
        named = {"": items}
    try:
        numbers = {name: tuple(map(float, sequence)) for name, sequence in named.items()}
        if all(math.isfinite(number) for sequence in numbers.values() for number in sequence):
            return numbers
    except ValueError:
        pass
    raise UsageError(f"--{flag} takes numbers", f"write them as in --{flag} 123.7,116.3,103.5")


@contextmanager
def refusals_in_junit(options: CheckOptions, title: str) -> Iterator[None]:
    """A CI server must not show the result of an earlier run."""
    try:
        yield
    except ModelError as error:
        if path := options.get("junit"):
            from mconv.reports.junit import JunitCase, write_junit

            with suppress(ModelError):  # the first error says more
                write_junit(Path(path), title, [JunitCase("model", "error", str(error))])
        raise
