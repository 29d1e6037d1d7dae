"""Finds inputs on which a TorchScript module runs. Its file states neither their shapes nor their types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mconv.errors import ModelError, UsageError
from mconv.files.torch_files import TorchModel
from mconv.support.child_calls import reason_of
from mconv.support.selection import Selection, StatedShape, name_and_bounds
from mconv.support.wording import quoted

# What a dynamic size is tried as: an image that any stride divides, a sentence, a second of audio.
_TRIED_SIZES = (224, 16, 256, 640, 16000)
_MAX_TRIED_TYPES, _MAX_ELEMENTS = 32, 2**26


def examples_for(
    model: TorchModel, path: Path, shapes: Mapping[str, StatedShape], samples: Mapping[str, Any]
) -> tuple[list[Any], dict[str, dict[int, str]]]:
    """A tensor for each input, and the dynamic axes of each. An input holds integers only if floats do not do."""
    names = model.input_names
    stated, given = Selection(shapes).shapes_of(names), _first_samples(samples, names)
    if unknown := [name for name in names if name not in stated and name not in given]:
        hint = f"give it with --input-shape {unknown[0]}=1,3,224,224, or an example with --input {unknown[0]}=FILE.npy"
        raise UsageError(f"{path.name} is TorchScript, which does not state the shape of {quoted(unknown)}", hint)
    free = [name for name in names if name not in given]
    choices = (chosen for count in range(len(free) + 1) for chosen in itertools.combinations(free, count))
    integers, reasons = list(itertools.islice(choices, _MAX_TRIED_TYPES)), []
    trials = dict.fromkeys(
        tuple(_sized(stated[name], size) if name in stated else given[name].shape for name in names)
        for size in _TRIED_SIZES
    )
    for trial, chosen in itertools.product(trials, integers):
        if sum(map(math.prod, trial)) > _MAX_ELEMENTS:
            continue
        arrays = (
            np.resize(given.get(name, np.ones(1, "int64" if name in chosen else "float32")), shape)
            for name, shape in zip(names, trial)
        )
        examples = [*map(torch.from_numpy, arrays)]
        try:
            model([each.clone() for each in examples])
        except Exception as error:
            reasons.append(reason_of(error))
            continue
        return examples, {
            name: {axis: f"{name}_{axis}" for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in stated.items()
        }
    message = (
        f"{path.name} runs on neither floats nor integers of these shapes: {(reasons or ['they are too large'])[0]}"
    )
    raise ModelError(message, "correct --input-shape, or give an example in the right type with --input NAME=FILE.npy")


def _sized(shape: StatedShape, dynamic: int) -> tuple[int, ...]:
    """A dynamic batch is 2, as an export takes a size of 1 for fixed."""

    def size_of(axis: int, size: str) -> int:
        low, _, high = name_and_bounds(size)[1].partition("..")
        wanted = 2 if axis == 0 and len(shape) > 1 else dynamic
        return min(max(wanted, int(low or 1)), int(high or 2**31))

    return tuple(size if isinstance(size, int) else size_of(axis, size) for axis, size in enumerate(shape))


def _first_samples(samples: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The arrays among the user's samples. The check tells what is wrong with any other."""
    found: dict[str, Any] = {}
    for name, source in samples.items():
        if isinstance(source, Path) and source.is_dir():
            source = min(source.rglob("[!.]*.np[yz]"), default=source)
        if isinstance(source, Path) and source.suffix.lower() in (".npy", ".npz"):
            source = np.load(source, allow_pickle=False)
        if isinstance(source, Mapping) and (len(source) > 1 or len(names) > 1) and not name:
            found |= {key: source[key] for key in names if key in source}
        elif not isinstance(source, Path) and (name or len(names) == 1):
            found[name or names[0]] = (
                source.get(name, next(iter(source.values()))) if isinstance(source, Mapping) else source
            )
    # numpy makes float64 unless it is told otherwise.
    return {name: array.astype("float32") if array.dtype == "float64" else array for name, array in found.items()}
