"""Picks the reader or writer for a format. Each is imported only when it is needed."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from mconv.converters import integers
from mconv.converters.reader import Reader
from mconv.converters.writer import Writer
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


def open_reader(path: Path, source_format: str, selection: Selection, weightless: bool = False) -> Reader:
    if source_format == "ncnn":
        from mconv.converters.ncnn import NcnnReader

        return NcnnReader(path, weights_of(path, selection), selection, weightless)
    if source_format == "ir":
        from mconv.converters.openvino import OpenVinoReader

        return OpenVinoReader(path, weights_of(path, selection), selection, weightless)
    from mconv.converters.onnx import OnnxReader

    return OnnxReader(path, selection)


def prepare_writer(graph: Graph, target_format: str, opset: int | None = None) -> Writer:
    if target_format == "ncnn":
        from mconv.converters.ncnn import NcnnWriter

        integers.warn_of_large_integers(graph, integers.NCNN)
        return NcnnWriter(graph)
    if target_format == "ir":
        from mconv.converters.openvino import OpenVinoWriter

        integers.warn_of_large_integers(graph, integers.OPENVINO)
        return OpenVinoWriter(graph)
    from mconv.converters.onnx import prepare

    return prepare(graph, opset)


def load_plugin(path: PathLike) -> None:
    try:
        runpy.run_path(os.fspath(path))
    except Exception as error:
        hint = "see docs/custom-layers.md for what it should hold"
        raise UsageError(f"the plugin {path} failed: {error}", hint) from None
