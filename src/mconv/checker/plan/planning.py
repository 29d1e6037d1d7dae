"""Builds the plan of a check from a graph and the user's options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TypeVar

from mconv.analysis.input_roles import input_roles
from mconv.analysis.precision import weight_precisions
from mconv.analysis.quantized_inputs import quantized_ranges
from mconv.checker.inputs.samples import load_samples
from mconv.checker.plan import noise
from mconv.checker.plan.decoding import is_decoded, is_padded, plan_decoding, token_axis
from mconv.checker.plan.input_values import input_spec
from mconv.checker.plan.limits import with_work_limits
from mconv.checker.plan.outputs import branches, output_specs
from mconv.checker.plan.sample_ranges import range_warnings
from mconv.checker.plan.state import with_carried_state
from mconv.checker.plan.trials import Sizes, large_sizes, realistic_sizes, trial_sizes, untried_bounds
from mconv.checker.specs import DEFAULTS, Decoding, InputSpec, ModelFile, Plan
from mconv.converters.reader import Reader, own_ports, port, port_bounds
from mconv.converters.registry import FORMATS
from mconv.converters.writer import Writer
from mconv.errors import ModelError
from mconv.ir import dims
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.options.checking import CheckOptions, Inputs, relative_error, sample_sources
from mconv.options.preprocessing import preprocessing_of
from mconv.results.conversions import Detail, Port
from mconv.support.precisions import PRECISIONS

_Item = TypeVar("_Item")


def source_file(reader: Reader, graph: Graph) -> ModelFile:
    """The file that `graph` was read from, as the checker is told of it."""
    selection = reader.selection
    inputs, outputs = own_ports(graph, reader.format)
    is_cut, may_resize = bool(selection.inputs or selection.outputs), bool(selection.shapes)
    model = ModelFile(reader.format, reader.path, reader.weights, inputs, outputs, is_cut=is_cut, may_resize=may_resize)
    first = 0 if FORMATS[reader.format].has_batch_axis else 1
    fixed = [(Port(name, array.shape[first:], array.dtype.name), array) for name, array in reader.fixed.items()]
    return replace(model, noise=noise.draws(graph), fixed=fixed)


def written_file(writer: Writer, saved: Sequence[Path], carries_all: bool = False) -> ModelFile:
    """The files that `writer` has saved, as the checker is told of them.

    Its runner feeds the state that the source hides, and with `carries_all` the rest too.
    """
    graph, outputs = writer.graph, [output.key for output in writer.outputs]
    keys = {port.name: port.key for port in writer.inputs}
    inputs = [replace(port, name=port.key) for port in writer.inputs if port.name not in graph.noise]
    draws = [replace(draw, input=keys.get(draw.input, draw.input)) for draw in noise.draws(graph)]
    model = with_channel_axes(
        ModelFile(writer.profile.format, saved[0], saved[-1], inputs, outputs, noise=draws), graph
    )
    model = with_carried_state(model, graph, [state for state in graph.state if carries_all or state.is_hidden])
    return replace(model, outputs=compared(graph, outputs))


def with_channel_axes(target: ModelFile, graph: Graph) -> ModelFile:
    """For a target whose ports are those of `graph`, in their order."""
    axes, own = graph.description.channel_axes, [value.name for value in graph.inputs if value.name not in graph.noise]
    pairs = [
        *zip(own, (port.name for port in target.inputs)),
        *zip((each.name for each in graph.outputs), target.outputs),
    ]
    return replace(target, channel_axes={written: axes[name] for name, written in pairs if name in axes})


def make_plan(
    graph: Graph, source: ModelFile, compute_precision: str, checking: CheckOptions, target: Graph | None = None
) -> Plan:
    """A plan that still lacks its target. `compute_precision` is the coarsest that the target adds to weights.

    `target` is the graph of a target of other origin, whose constants show further sizes and values to try.
    """
    source_format = FORMATS.get(source.format)  # a chain of stages has none
    is_one_sample = source_format is not None and not source_format.has_batch_axis
    can_probe = source_format is not None and source_format.can_probe
    roles, all_sizes = input_roles(graph, target), trial_sizes(graph, is_one_sample, target)
    fed = graph.inputs[: len(graph.inputs) - graph.hidden_states]
    preprocessing, decoding = preprocessing_of(checking, fed), None
    quantized = {
        value: found for at, (value, found) in enumerate(quantized_ranges(graph, target)) if at not in preprocessing
    }
    if all_sizes and is_decoded(graph, checking):
        others = [value for value in fed if all(value.name != state.input for state in graph.state)]
        if decoding := plan_decoding(graph, others, all_sizes[0]):
            fed, source = others, with_carried_state(source, graph, graph.state)

    def spec(value: Value, sizes: Sizes) -> InputSpec:
        if value.name not in graph.required_values:
            role = roles[value]
            is_factor = is_float(value.dtype) and role.becomes_size and not (role.limits or role.table_rows)
            implied = None if value.name in graph.input_ranges else quantized.get(value)
            found = input_spec(role, value, sizes, graph.input_ranges.get(value.name, implied))
            return replace(found, is_factor=is_factor, is_range_implied=implied is not None)
        (number,) = dims.evaluate((graph.required_values[value.name],), sizes)
        return InputSpec(value.name, dims.evaluate(value.shape, sizes), value.dtype, bounds=(number, number))

    def specs(all_sizes: list[Sizes]) -> list[list[InputSpec]]:
        return [[spec(value, sizes) for value in fed] for sizes in all_sizes]

    hidden = [graph.input_of(state) for state in graph.state if state.is_hidden]
    results = [output.value for output in compared(graph, graph.outputs)]
    plan = Plan(
        replace(source, outputs=compared(graph, source.outputs)),
        None,
        specs(all_sizes),
        output_specs(
            graph, fed if decoding else graph.inputs, compared(graph, graph.outputs), can_probe, compute_precision
        ),
        realistic_shapes=[spec.shape for trial in specs(realistic_sizes(graph)[:1]) for spec in trial],
        spare_trials=[] if decoding else specs(large_sizes(graph)),
        initial_states=[spec(value, sizes) for sizes in all_sizes[:1] for value in hidden],
        branches=branches(graph, can_probe),
        preprocessing=preprocessing_of(checking, fed),
        not_exercised=[f'other values of "{value.name}" than its default' for value in graph.defaults],
    )
    if target or checking.get("save_reference"):
        counted = [replace(spec, weight_counts=weight_precisions(value)) for spec, value in zip(plan.outputs, results)]
        plan = replace(plan, outputs=counted)
    if decoding:
        plan = _as_decoder(plan, graph, decoding, results)
    else:
        plan = replace(plan, not_exercised=[*plan.not_exercised, *untried_bounds(graph, all_sizes)])
    if source.noise:
        plan = replace(plan, not_exercised=[*plan.not_exercised, noise.NOT_EXERCISED])
    plan = with_samples(with_limits(plan, checking), fed, checking.get("inputs"), checking.get("samples"))
    plan = with_work_limits(plan, graph, all_sizes)
    return replace(plan, warnings=[*range_warnings(plan, "--input")])


def _as_decoder(plan: Plan, graph: Graph, decoding: Decoding, results: Sequence[Value]) -> Plan:
    assert graph.decoder
    names = [spec.name for spec in plan.trials[0]]
    return replace(
        plan,
        is_decoder=True,
        decoding=decoding,
        padding_mask=names.index(graph.decoder.mask) if is_padded(graph) else None,
        outputs=[replace(spec, token_axis=token_axis(graph, value)) for spec, value in zip(plan.outputs, results)],
    )


def without_roles(plan: Plan) -> Plan:
    """For a source of which only the interface is known. Small integers serve as ids, counts and masks alike."""

    def guessed(trials: Sequence[Sequence[InputSpec]]) -> list[list[InputSpec]]:
        return [[*map(_with_guessed_bounds, trial)] for trial in trials]

    floats = frozenset(range(len(plan.outputs)))
    return replace(
        plan,
        trials=guessed(_without_empty(plan.trials)),
        spare_trials=guessed(plan.spare_trials),
        outputs=[replace(spec, companions=floats) for spec in plan.outputs],
        not_exercised=["perhaps masks and branches, as mconv cannot read the source's graph"],
    )


def _with_guessed_bounds(spec: InputSpec) -> InputSpec:
    if not spec.bounds or spec.stated_range:
        return spec
    return replace(spec, bounds=None if spec.dtype in ("int8", "uint8") else (0, 9))


def with_limits(plan: Plan, checking: CheckOptions) -> Plan:
    outputs = plan.outputs
    if (named := checking.get("tolerance")) in PRECISIONS:
        outputs = [
            replace(
                spec, source_precision=min(spec.source_precision, named, key=PRECISIONS.index), added_precision=named
            )
            for spec in outputs
        ]
    return replace(
        plan,
        outputs=outputs,
        relative_error=relative_error(checking),
        cosine=checking.get("min_cosine"),
        min_top_1=checking.get("min_top_1"),
        seed=checking.get("seed", plan.seed),
        samples=checking.get("samples") or plan.samples,
        top_k=checking.get("top_k", plan.top_k),
        time_limit=checking.get("timeout") or plan.time_limit,
    )


def with_samples(plan: Plan, inputs: Sequence[Value], given: Inputs, max_samples: int | None = None) -> Plan:
    if not (sources := sample_sources(given)):
        return plan
    if not plan.trials:
        raise ModelError("mconv finds no input size that fits the model", "state one with --input-shape")
    ports = [_with_own_bounds(value) for value in inputs[: len(plan.trials[0])]]
    samples = load_samples(sources, ports, plan.trials[0], max_samples)
    return replace(plan, given=samples.cases, has_images=samples.has_images)


def _with_own_bounds(value: Value) -> Port:
    bounds = port_bounds({atom.name: (atom.low, atom.high) for atom in dims.symbol_atoms(value.shape)})
    return replace(port(value.name, value.shape, value.dtype), bounds=bounds)


def with_target(plan: Plan, graph: Graph, target: ModelFile) -> Plan:
    """`graph` is the target's, and `target` lacks the outputs that are opaque there."""
    source, plan = plan.source, plan.without_outputs(graph.opaque_outputs)
    target = replace(target, may_repair=False, configuration=DEFAULTS, is_small=source.is_small, budget=source.budget)
    target_format, trials = FORMATS[target.format], _without_empty(plan.trials)
    if not target_format.has_empty_tensors and len(trials) < len(plan.trials):
        left_out = Detail(f"sizes of 0, which {target_format.name} cannot hold")
        plan = replace(plan, trials=trials, not_exercised=[*plan.not_exercised, left_out])
    return replace(plan, target=target)


def _without_empty(trials: Sequence[Sequence[InputSpec]]) -> list[Sequence[InputSpec]]:
    """All but those that are empty where the first one is not."""
    return [trial for trial in trials if not any(0 in a.shape and 0 not in b.shape for a, b in zip(trial, trials[0]))]


def compared(graph: Graph, outputs: Sequence[_Item]) -> list[_Item]:
    """Of one item for each output, those for the outputs that the source has and that can be read."""
    visible = graph.outputs[: len(graph.outputs) - graph.hidden_states]
    return list(compress(outputs, [not output.is_opaque for output in visible]))
