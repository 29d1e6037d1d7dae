"""Picks the reader or writer for a format. Each is imported only when it is needed."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from mconv.converters import integers
from mconv.converters.reader import Source
from mconv.converters.writer import Target
from mconv.errors import UsageError
from mconv.ir.graph import Graph
from mconv.support.files import weights_beside
from mconv.support.selection import Selection, ShapeOption, parse_shapes

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str], None]


def quietly(step: str) -> None:
    """The progress callback of those who gave none."""


def select(
    input_shapes: ShapeOption, input_tensors: Sequence[str], output_tensors: Sequence[str], weights: PathLike | None
) -> Selection:
    inputs, outputs = (
        [names] if isinstance(names, str) else list(dict.fromkeys(names)) for names in (input_tensors, output_tensors)
    )
    return Selection(parse_shapes(input_shapes), inputs, outputs, None if weights is None else Path(weights))


def weights_of(path: Path, selection: Selection) -> Path:
    return selection.weights or weights_beside(path)


def open_source(path: Path, source_format: str, selection: Selection, weightless: bool = False) -> Source:
    if source_format == "ncnn":
        from mconv.converters.ncnn import NcnnSource

        return NcnnSource(path, weights_of(path, selection), selection, weightless)
    if source_format == "ir":
        from mconv.converters.openvino import IrSource

        return IrSource(path, weights_of(path, selection), selection, weightless)
    from mconv.converters.onnx import OnnxSource

    return OnnxSource(path, selection)


def prepare_target(graph: Graph, target_format: str, opset: int | None = None) -> Target:
    if target_format == "ncnn":
        from mconv.converters.ncnn import Writer

        integers.warn_of_large_integers(graph, integers.NCNN)
        return Writer(graph)
    if target_format == "ir":
        from mconv.converters.openvino import IrWriter

        integers.warn_of_large_integers(graph, integers.OPENVINO)
        return IrWriter(graph)
    from mconv.converters.onnx import prepare

    return prepare(graph, opset)


def load_plugin(path: PathLike) -> None:
    try:
        runpy.run_path(os.fspath(path))
    except Exception as error:
        hint = "see docs/custom-layers.md for what it should hold"
        raise UsageError(f"the plugin {path} failed: {error}", hint) from None
