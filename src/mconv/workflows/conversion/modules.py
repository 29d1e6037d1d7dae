"""Makes a source file of a live PyTorch module."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mconv.converters.dispatch import missing_extra
from mconv.converters.registry import TORCH
from mconv.errors import UsageError
from mconv.support.scratch import temporary_folder
from mconv.workflows.conversion.options import ConversionOptions


@contextmanager
def saved_module(
    module: Any, examples: Any, target: Path | None, options: ConversionOptions
) -> Iterator[tuple[Path, ConversionOptions]]:
    if target is None:
        raise UsageError("the source is no path, so there is no place beside it", "give a target file")
    if error := missing_extra(TORCH):
        raise error
    from mconv.converters.torch.modules import save_module

    with temporary_folder() as folder:
        path, selection = save_module(module, examples, options.selection, folder)
        yield path, replace(options, selection=selection)
