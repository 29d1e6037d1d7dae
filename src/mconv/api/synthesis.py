"""Gives an ncnn graph random weights."""

from __future__ import annotations

from pathlib import Path

from mconv.api import formats
from mconv.api.formats import PathLike
from mconv.errors import ModelError, UsageError
from mconv.results import Conversion
from mconv.support import files, publishing, recognition
from mconv.support.selection import Selection, ShapeOption


def synth(source: PathLike, target: PathLike, *, input_shapes: ShapeOption = None, seed: int = 0) -> Conversion:
    """Writes a clean copy of the graph to `target`, and seeded random weights beside it."""
    from mconv.converters.ncnn.synth import synthesize

    path, destination, selection = Path(source), Path(target), formats.select(input_shapes, (), (), None)
    if destination.suffix.lower() != ".param":
        raise UsageError(f"{destination} is no name for ncnn", "end it in .param")
    if seed < 0:
        raise UsageError(f"the seed {seed} is negative", "choose one from 0 up")
    if (found := recognition.detect_format(path)) != "ncnn":
        raise ModelError(
            f"{path} is {recognition.FORMAT_NAMES[found]}, and weights can be made only for ncnn", "name a .param file"
        )
    # Real weights may lie beside the source. Where there are none, their name is free.
    files.require_free(destination, [path, *filter(Path.exists, [files.weights_beside(path)])])
    with publishing.staging(destination) as folder:
        staged, notes = synthesize(path, folder / destination.name, selection, seed)
        inputs, outputs = formats.open_reader(staged[0], "ncnn", Selection()).stated_ports()
        return Conversion("ok", publishing.publish(staged, destination.parent), inputs, outputs, notes=notes)
