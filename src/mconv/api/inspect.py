"""`mconv.inspect`."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.converters.file_names import model_at
from mconv.converters.snippets import LANGUAGES
from mconv.errors import UsageError
from mconv.options.checking import CheckOptions, Numbers, Presets
from mconv.results.inspections import Inspection
from mconv.support.files import PathLike
from mconv.support.selection import FixedOption, ShapeOption, parse_selection
from mconv.support.sources import reading_sources
from mconv.workflows.inspection.summary import inspect_model


def inspect(
    source: PathLike,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix_inputs: FixedOption = None,
    weights: PathLike | None = None,
    trust_source: bool = False,
    snippet: str | None = None,
    preprocess: Presets = None,
    mean: Numbers = None,
    scale: Numbers = None,
    reverse_channels: bool = False,
) -> Inspection:
    """Describes a model. Works without the weights too, and lists the layers of a file that is cut off.

    `preprocess`, `mean`, `scale` and `reverse_channels` are the preprocessing that a snippet for ncnn is to do.
    """
    if snippet not in (None, *LANGUAGES):
        raise UsageError(f'there is no snippet in "{snippet}"', f"choose one of {', '.join(LANGUAGES)}")
    preprocessing = CheckOptions(preprocess=preprocess, mean=mean, scale=scale, reverse_channels=reverse_channels)
    if snippet is None and any(preprocessing.values()):
        raise UsageError("preprocessing shows only in a snippet", "add --snippet python or --snippet cpp")
    selection = parse_selection(input_shapes, input_tensors, output_tensors, weights, fix_inputs)
    with reading_sources(trust_source):
        return inspect_model(model_at(source), selection, snippet, preprocessing)
