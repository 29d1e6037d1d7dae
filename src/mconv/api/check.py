"""`mconv.check`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from mconv.converters.file_names import model_at
from mconv.errors import UsageError
from mconv.options.checking import CheckOptions, sample_sources, validate
from mconv.results.checks import Check
from mconv.support.files import PathLike
from mconv.support.progress import Progress, no_progress
from mconv.support.selection import FixedOption, ShapeOption, parse_selection
from mconv.support.sources import reading_sources
from mconv.workflows.checking.comparing import compare_files


def check(
    first: PathLike,
    second: PathLike | None = None,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix_inputs: FixedOption = None,
    weights: PathLike | None = None,
    trust_source: bool = False,
    reduce: PathLike | None = None,
    progress: Progress = no_progress,
    **checking: Unpack[CheckOptions],
) -> Check:
    """Whether two models compute the same. `first` is a model or a saved reference, and the options are about it.

    Tensors are paired by name where both files use the same names, and by position otherwise.
    `second` may be left out to save a reference only. If the two differ, the folder `reduce` gets the smallest
    part of both that shows it.
    """
    validate(checking)
    if second is None and not checking.get("save_reference"):
        raise UsageError("there is nothing to compare with", "name a second model, or give --save-reference FILE.npz")
    selection = parse_selection(input_shapes, input_tensors, output_tensors, weights, fix_inputs)
    selection = replace(selection, samples=sample_sources(checking.get("inputs")))
    source, target = model_at(first), None if second is None else model_at(second)
    with reading_sources(trust_source):
        if reduce is None:
            return compare_files(source, target, selection, checking, progress)
        from mconv.workflows.reducing.running import check_and_reduce

        if target is None:
            raise UsageError("--reduce needs two models", "name a second model, or leave out --reduce")
        return check_and_reduce(source, target, selection, checking, Path(reduce), progress)
