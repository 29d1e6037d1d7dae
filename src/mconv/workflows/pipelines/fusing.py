"""Makes one model of a group of stages, and checks it against the stages run one after another."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mconv.checker.plan.planning import make_plan
from mconv.converters import overwriting
from mconv.converters.folding_limits import require_foldable
from mconv.errors import ModelError, UsageError
from mconv.ir.builder import fresh_symbols
from mconv.ir.pipeline import Stage
from mconv.options.input_ranges import ranges_of
from mconv.options.preprocessing import preprocessing_of
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes
from mconv.results.conversions import Conversion
from mconv.support.notes import collected_notes, note
from mconv.support.progress import Progress
from mconv.support.selection import require_name
from mconv.workflows.conversion.cost import Size
from mconv.workflows.conversion.optimizing import adapt_ports
from mconv.workflows.conversion.options import ConversionOptions
from mconv.workflows.conversion.writing import copy_for_check, prepare_or_refuse, require_free_target, write_and_check
from mconv.workflows.pipelines.assembly import Assembler
from mconv.workflows.pipelines.resolution import ResolvedPipeline


@fresh_symbols()
def fuse_group(
    resolved: ResolvedPipeline,
    group: str | None,
    wires: Sequence[str],
    target: Path,
    options: ConversionOptions,
    progress: Progress,
) -> Conversion:
    stages, options = _stages_of(resolved, group), options.for_target(target)
    resolved.require_models(stages)
    assembler = Assembler(resolved, stages, options.profile, wires, options.selection.shapes)
    with collected_notes() as notes:
        note(*resolved.pipeline.notes)
        for stage in stages:
            progress(f"reading {stage.name}")
            assembler.add(stage)
        graph, chain = assembler.finish()
        require_foldable(graph, assembler.files)
        require_free_target(target, assembler.files, options)
        run_passes(graph, pass_lists.preprocessing(preprocessing_of(options.checking, graph.inputs)))
        graph.input_ranges = ranges_of(options.checking, graph)
        run_passes(graph, pass_lists.OPTIMIZE)
        run_passes(graph, pass_lists.to_precision(options.profile.precision))
    plan = make_plan(graph, chain, options.compute_precision, options.checking) if options.check else None
    adapt_ports(graph, options)
    progress(f"writing {target.name}")
    shared = copy_for_check(graph, options)
    writer = prepare_or_refuse(graph, options, "the fused model", assembler.layer_count)
    overwriting.first_free([target], writer.save)  # refuses before the check
    size = Size.of(assembler.files, assembler.layer_count)
    return write_and_check(writer, target, plan, options, progress, shared, size, notes)


def _stages_of(resolved: ResolvedPipeline, group: str | None) -> Sequence[Stage]:
    pipeline, names = resolved.pipeline, list(resolved.pipeline.groups)
    if group is None and len(names) > 1:
        raise UsageError(f"{resolved.path.name} has {len(names)} groups", f"pick one with --group: {', '.join(names)}")
    if group is None:
        return pipeline.members(names[0]) if names else pipeline.stages
    require_name(group, names, "group", "pipeline")
    if not pipeline.members(group):
        raise ModelError(f'the group "{group}" has no stages', "give some stages this group")
    return pipeline.members(group)
