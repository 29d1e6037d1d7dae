"""The steps of a conversion, from the source file to the graph that is written."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from mconv.checker.plan.input_ranges import ranges_of
from mconv.checker.plan.preprocessing import preprocessing_of
from mconv.converters import file_names, overwriting
from mconv.converters.dispatch import form_for, open_reader, read_graph
from mconv.converters.folding_limits import require_foldable
from mconv.converters.format_detection import detect_format
from mconv.converters.obstacles import Refusal
from mconv.converters.reader import Reader
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, NotEquivalentError
from mconv.ir.builder import fresh_symbols
from mconv.ir.graph import Graph
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes
from mconv.results import Check, Conversion
from mconv.support.notes import collected_notes
from mconv.support.progress import Progress, no_progress
from mconv.support.scratch import temporary_folder
from mconv.support.selection import require_name
from mconv.workflows.checking.result_files import refusals_in_junit, require_no_overwrite
from mconv.workflows.conversion.cost import Size
from mconv.workflows.conversion.mismatches import less_rounding
from mconv.workflows.conversion.options import ConversionOptions
from mconv.workflows.conversion.writing import (
    copy_for_check,
    not_equivalent,
    prepare_or_refuse,
    require_free_target,
    write_and_check,
)

if TYPE_CHECKING:
    from mconv.checker import Plan


def convert_model(source: Path, target: Path | None, options: ConversionOptions, progress: Progress) -> Conversion:
    """Without a `target`, the result is written beside the source."""

    def check_with(changed: ConversionOptions) -> Check:
        progress("trying it with less rounding")
        with temporary_folder() as folder:
            return check_of_conversion(source, folder / f"trial{options.target_format.suffix}", changed)

    began = time.monotonic()
    try:
        return _convert(source, target, options, progress)
    except NotEquivalentError as error:
        assert error.conversion.check
        if advice := less_rounding(error.conversion.check, options, time.monotonic() - began, check_with):
            raise not_equivalent(error.conversion, source.name, advice) from None
        raise


def check_of_conversion(source: Path, target: Path, options: ConversionOptions) -> Check:
    """The check's result, whatever its verdict."""
    try:
        check = _convert(source, target, options, no_progress).check
    except NotEquivalentError as error:
        check = error.conversion.check
    assert check
    return check


@fresh_symbols()
def _convert(source: Path, target: Path | None, options: ConversionOptions, progress: Progress) -> Conversion:
    require_no_overwrite(options.checking, [source, file_names.weights_of(source, options.selection)])
    with refusals_in_junit(options.checking, source.name):
        progress(f"reading {source.name}")
        model = open_reader(source, detect_format(source), options.selection)
        options = options.with_profile(source_format=model.format)
        names = [target] if target else overwriting.default_targets(model.files(), options.target_format)
        for name in names:
            require_free_target(name, model.files(), options)
        with _hinting(model, options), collected_notes() as notes:
            graph = _optimize(read_graph(model, options.profile), model, options)
            plan = _plan(model, graph, options) if options.check or options.calibrate else None
            if options.profile.precision == "int8":
                from mconv.workflows.calibration.quantizing import quantize

                plan = quantize(graph, options.profile, plan, options.calibrate, progress)
            run_passes(graph, pass_lists.to_precision(options.profile.precision, options.profile.float_layers))
            progress(f"writing {names[0].name}")
            shared = copy_for_check(graph, options)
            writer = prepare_or_refuse(graph, options, source.name, lambda: len(model.origins()))
        target = overwriting.first_free(names, writer.save)
        size = Size.of(model.files(), len(model.origins()))
        return write_and_check(writer, target, plan if options.check else None, options, progress, shared, size, notes)


@contextmanager
def _hinting(model: Reader, options: ConversionOptions) -> Iterator[None]:
    """Gives a refusal the hint of what would work."""

    def prepare(changed: ConversionOptions) -> Graph:
        other = open_reader(model.path, FORMATS[model.format], changed.selection)
        graph = _optimize(other.read(form_for(other, changed.profile)), other, changed)
        return prepare_or_refuse(graph, changed, model.path.name, lambda: 0).graph

    try:
        yield
    except Refusal as refusal:
        from mconv.workflows.conversion.hints import with_hints

        raise with_hints(refusal, model, options, prepare) from None


def _optimize(graph: Graph, model: Reader, options: ConversionOptions) -> Graph:
    is_float64 = FORMATS[model.format].has_float64 and any(value.dtype == "float64" for value in graph.inputs)
    if is_float64 and options.profile.precision == "keep":
        message = f"{model.path.name} computes in float64, and mconv computes in float32"
        raise ModelError(message, "accept that with --precision fp32")
    require_foldable(graph, model.files())
    for name in sorted(options.profile.float_layers):
        require_name(name, {origin.name for origin in model.origins()}, "layer")
    run_passes(graph, pass_lists.preprocessing(preprocessing_of(options.checking, graph.inputs)))
    graph.input_ranges = ranges_of(options.checking, graph)
    run_passes(graph, pass_lists.OPTIMIZE)
    return graph


def _plan(model: Reader, graph: Graph, options: ConversionOptions) -> Plan:
    from mconv.checker.plan.planning import make_plan, source_file

    return make_plan(graph, source_file(model, graph), options.compute_precision, options.checking)
