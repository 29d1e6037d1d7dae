"""The steps of a conversion, from the source file to the graph that is written."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from mconv.converters import file_names, overwriting
from mconv.converters.dispatch import open_reader, read_graph
from mconv.converters.format_detection import detect_format
from mconv.converters.obstacles import Refusal
from mconv.converters.reader import Reader
from mconv.errors import NotEquivalentError
from mconv.ir.builder import fresh_symbols
from mconv.ir.graph import Graph
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes
from mconv.results.conversions import Conversion
from mconv.support.notes import collected_notes
from mconv.support.progress import Progress, no_progress
from mconv.support.scratch import temporary_folder
from mconv.workflows.checking.result_files import refusals_in_junit, require_no_overwrite
from mconv.workflows.conversion.cost import Size
from mconv.workflows.conversion.mismatches import less_rounding
from mconv.workflows.conversion.optimizing import adapt_ports, optimize
from mconv.workflows.conversion.options import ConversionOptions
from mconv.workflows.conversion.writing import (
    copy_for_check,
    not_equivalent,
    prepare_or_refuse,
    require_free_target,
    write_and_check,
)

if TYPE_CHECKING:
    from mconv.checker.specs import Plan
    from mconv.results.checks import Check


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
    options = options.for_target(target)
    require_no_overwrite(options.checking, [source, file_names.weights_of(source, options.selection)])
    with refusals_in_junit(options.checking, source.name):
        progress(f"reading {source.name}")
        model = open_reader(source, detect_format(source), options.selection)
        options = options.with_profile(source_format=model.format)
        names = [target] if target else overwriting.default_targets(model.files(), options.target_format)
        for name in names:
            require_free_target(name, model.files(), options)
        size = Size.of(model.files(), len(model.origins()))
        with _hinting(model, options), collected_notes() as notes:
            graph = optimize(read_graph(model, options.profile), model, options)
            plan = _plan(model, graph, options) if options.check or options.calibrate else None
            source_inputs = list(graph.inputs)
            adapt_ports(graph, options)
            if options.profile.precision == "int8":
                from mconv.workflows.calibration.quantizing import quantize

                plan = quantize(graph, source_inputs, options.profile, plan, options.calibrate, progress)
            run_passes(graph, pass_lists.to_precision(options.profile.precision, options.profile.float_layers))
            progress(f"writing {names[0].name}")
            shared = copy_for_check(graph, options)
            writer = prepare_or_refuse(graph, options, source.name, size.layers)
        target = overwriting.first_free(names, writer.save)
        return write_and_check(writer, target, plan if options.check else None, options, progress, shared, size, notes)


@contextmanager
def _hinting(model: Reader, options: ConversionOptions) -> Iterator[None]:
    """Gives a refusal the hint of what would work."""
    try:
        yield
    except Refusal as refusal:
        from mconv.workflows.conversion.hints import with_hints

        raise with_hints(refusal, model, options) from None


def _plan(model: Reader, graph: Graph, options: ConversionOptions) -> Plan:
    from mconv.checker.plan.planning import make_plan, source_file

    return make_plan(graph, source_file(model, graph), options.compute_precision, options.checking)
