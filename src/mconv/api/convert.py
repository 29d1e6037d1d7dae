"""`mconv.convert`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from mconv.converters.file_names import model_at
from mconv.options.checking import CheckOptions, Inputs
from mconv.results.conversions import Conversion
from mconv.support.files import PathLike
from mconv.support.progress import Progress, no_progress
from mconv.support.selection import FixedOption, ShapeOption
from mconv.support.sources import reading_sources
from mconv.workflows.conversion.converting import convert_model
from mconv.workflows.conversion.modules import saved_module
from mconv.workflows.conversion.options import parse_options, target_format_of


def convert(
    source: PathLike | Any,
    target: PathLike | None = None,
    *,
    to: str | None = None,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix_inputs: FixedOption = None,
    weights: PathLike | None = None,
    trust_source: bool = False,
    example_inputs: Any = None,
    precision: str = "keep",
    calibrate: Inputs = None,
    keep_float: Sequence[str] = (),
    opset: int | None = None,
    ncnn_release: int | None = None,
    compressed_weights: str | None = None,
    c_headers: bool = False,
    check: bool = True,
    reduce: PathLike | None = None,
    progress: Progress = no_progress,
    **checking: Unpack[CheckOptions],
) -> Conversion:
    """Converts `source` to the format that the suffix of `target` names, or to `to` beside the source.

    The status of the result is "ok", or "undecided" if the check could not tell. Raises
    NotEquivalentError if the result computes something else, and ModelError if there is none.
    The folder `reduce` then gets the smallest part of the source that converts wrongly too.

    `source` may also be a `torch.nn.Module` with its `example_inputs`. A PyTorch file needs `trust_source`.
    """
    options = parse_options(
        target_format_of(target, to),
        input_shapes=input_shapes,
        input_tensors=input_tensors,
        output_tensors=output_tensors,
        fix_inputs=fix_inputs,
        weights=weights,
        precision=precision,
        calibrate=calibrate,
        keep_float=keep_float,
        opset=opset,
        ncnn_release=ncnn_release,
        compressed_weights=compressed_weights,
        c_headers=c_headers,
        check=check,
        **checking,
    )
    target_path = None if target is None else Path(target)
    is_module = not isinstance(source, str | os.PathLike)
    with ExitStack() as stack:
        stack.enter_context(reading_sources(trust_source or is_module))
        if is_module:
            path, options = stack.enter_context(saved_module(source, example_inputs, target_path, options))
        else:
            path = model_at(source)
        if reduce is None:
            return convert_model(path, target_path, options, progress)
        from mconv.workflows.reducing.running import convert_and_reduce

        return convert_and_reduce(path, target_path, options, Path(reduce), progress)
