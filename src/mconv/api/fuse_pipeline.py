"""`mconv.fuse_pipeline`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from mconv.errors import UsageError
from mconv.options.checking import CheckOptions, validate
from mconv.results.conversions import Conversion
from mconv.support.files import PathLike
from mconv.support.progress import Progress, no_progress
from mconv.support.selection import ShapeOption, as_names
from mconv.support.sources import reading_sources
from mconv.workflows.conversion.options import parse_options, target_format_of
from mconv.workflows.pipelines.fusing import fuse_group
from mconv.workflows.pipelines.resolution import Bindings, ResolvedPipeline


def fuse_pipeline(
    source: PathLike,
    target: PathLike,
    *,
    group: str | None = None,
    wires: Sequence[str] = (),
    models: PathLike | None = None,
    bind: Bindings = (),
    trust_source: bool = False,
    input_shapes: ShapeOption = None,
    precision: str = "keep",
    opset: int | None = None,
    ncnn_release: int | None = None,
    compressed_weights: str | None = None,
    check: bool = True,
    progress: Progress = no_progress,
    **checking: Unpack[CheckOptions],
) -> Conversion:
    """Joins the stages of a group into one model.

    `wires` are strings "STAGE:OUT=STAGE:IN". A stage that no wire leads to is wired by shape.
    """
    validate(checking, check)  # or an option that only `convert` has would pass in silence
    options = parse_options(
        target_format_of(target, None),
        input_shapes=input_shapes,
        precision=precision,
        opset=opset,
        ncnn_release=ncnn_release,
        compressed_weights=compressed_weights,
        check=check,
        **checking,
    )
    if precision == "int8":
        raise UsageError("fusing does not quantise", "fuse first, and then convert the result with --precision int8")
    with reading_sources(trust_source):
        return fuse_group(
            ResolvedPipeline(source, models, bind), group, as_names(wires), Path(target), options, progress
        )
