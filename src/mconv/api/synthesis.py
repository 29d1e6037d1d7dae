"""Gives an ncnn graph random weights."""

from __future__ import annotations

from pathlib import Path

from mconv.api import formats
from mconv.api.formats import PathLike
from mconv.converters import file_names, overwriting
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, UsageError
from mconv.results import Conversion
from mconv.support import publishing
from mconv.support.selection import Selection, ShapeOption


def synth(source: PathLike, target: PathLike, *, input_shapes: ShapeOption = None, seed: int = 0) -> Conversion:
    """Writes a clean copy of the graph to `target`, and seeded random weights beside it."""
    from mconv.converters.ncnn.synth import synthesize

    path, destination, selection = Path(source), Path(target), formats.select(input_shapes, (), (), None)
    if destination.suffix.lower() != ".param":
        raise UsageError(f"{destination} is no name for ncnn", "end it in .param")
    if seed < 0:
        raise UsageError(f"the seed {seed} is negative", "choose one from 0 up")
    if (found := detect_format(path).key) != "ncnn":
        raise ModelError(
            f"{path} is {FORMATS[found].name}, and weights can be made only for ncnn", "name a .param file"
        )
    # Real weights may lie beside the source. Where there are none, their name is free.
    overwriting.require_free(destination, [path, *filter(Path.exists, [file_names.weights_beside(path)])])
    with publishing.staging(destination) as folder:
        staged, notes = synthesize(path, folder / destination.name, selection, seed)
        inputs, outputs = open_reader(staged[0], FORMATS["ncnn"], Selection()).stated_ports()
        return Conversion("ok", overwriting.publish(staged, destination.parent), inputs, outputs, notes=notes)
