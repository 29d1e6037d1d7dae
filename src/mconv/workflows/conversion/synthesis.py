"""Copies a graph, and gives it random weights."""

from __future__ import annotations

from pathlib import Path
from pkgutil import resolve_name

from mconv.converters import file_names, overwriting
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.registry import BY_SUFFIX, FORMATS
from mconv.errors import ModelError, UsageError
from mconv.files import publishing
from mconv.results.conversions import Conversion
from mconv.support.selection import Selection
from mconv.support.wording import alternatives


def write_random_weights(source: Path, target: Path, selection: Selection, seed: int) -> Conversion:
    target_format = BY_SUFFIX.get(target.suffix.lower())
    if target_format is None or target_format.synthesizer is None:
        capable = [each for each in FORMATS.values() if each.synthesizer]
        raise UsageError(
            f"{target} is no name for {alternatives(each.name for each in capable)}",
            f"end it in {alternatives(each.suffix for each in capable)}",
        )
    if (found := detect_format(source)) is not target_format:
        raise ModelError(
            f"{source} is {found.name}, and weights can be made only for {target_format.name}",
            f"name a {target_format.suffix} file",
        )
    # Real weights may lie beside the source. Where there are none, their name is free.
    weights = file_names.weights_beside(source)
    overwriting.require_free(target, [source, weights] if weights.exists() else [source])
    synthesize = resolve_name(target_format.synthesizer)
    with publishing.staging(target) as folder:
        staged, notes = synthesize(source, folder / target.name, selection, seed)
        inputs, outputs = open_reader(staged[0], target_format, Selection()).stated_ports()
        return Conversion("ok", overwriting.publish(staged, target.parent), inputs, outputs, notes=notes)
