"""Saves a live `nn.Module` as a file, which is then a source like any other."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mconv.errors import ModelError, UsageError
from mconv.support.child_calls import reason_of
from mconv.support.selection import Selection, StatedShape, name_and_bounds


def save_module(module: Any, examples: Any, selection: Selection, folder: Path) -> tuple[Path, Selection]:
    """`examples` is one tensor, a sequence of arguments, or keyword arguments. The module is saved for inference."""
    if not isinstance(module, torch.nn.Module) or examples is None:
        raise UsageError(
            "the source is no path, and no module with example inputs", "give example_inputs=(x,) with a module"
        )
    keywords = dict(examples) if isinstance(examples, Mapping) else {}
    arguments = () if keywords else (examples,) if isinstance(examples, torch.Tensor) else tuple(examples)
    path, modes = folder / type(module).__name__, {each: each.training for each in module.modules()}
    module.eval()
    try:
        if isinstance(module, torch.jit.ScriptModule):
            given = dict(zip([each.name for each in module.forward.schema.arguments[1:]], arguments)) | keywords
            module.save(path := path.with_suffix(".pt"))
            return path, replace(selection, samples={name: each.detach().cpu().numpy() for name, each in given.items()})
        torch.export.save(_exported(module, arguments, keywords, selection), path := path.with_suffix(".pt2"))
        return path, selection
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _exported(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], selection: Selection) -> Any:
    hint = "docs/pytorch.md says what torch.export needs"
    try:
        given = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit the module: {error}", hint) from None
    shapes = torch.export.ShapesCollection()
    for name, shape in selection.shapes_of([name for name in given if isinstance(given[name], torch.Tensor)]).items():
        shapes[given[name]] = _dynamic_axes(shape)
    try:
        with torch.no_grad():
            program = torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)
            # The check runs the program, so that must be what the module computes.
            results = [tree_leaves(each(*arguments, **keywords)) for each in (program.module(), module)]
        torch.testing.assert_close(*results, equal_nan=True)
    except Exception as error:
        raise ModelError(f"torch.export cannot export {type(module).__name__}: {reason_of(error)}", hint) from error
    return program


def _dynamic_axes(shape: StatedShape) -> dict[int, Any]:
    axes = {}
    for axis, size in enumerate(shape):
        if isinstance(size, str):
            low, _, high = name_and_bounds(size)[1].partition("..")
            axes[axis] = torch.export.Dim.DYNAMIC(min=int(low) if low else None, max=int(high) if high else None)
    return axes
