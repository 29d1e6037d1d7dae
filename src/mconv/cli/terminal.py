"""How results look on a terminal."""

from __future__ import annotations

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TextIO

from mconv.cli import hints
from mconv.converters.registry import FORMATS
from mconv.errors import MconvError
from mconv.results.conversions import Conversion, Detail, Obstacle, Port
from mconv.support.text import printable
from mconv.support.wording import VERDICT_WORDS, counted, quoted, range_text

if TYPE_CHECKING:
    from mconv.results.batches import Batch
    from mconv.results.checks import Check, DeviceCheck, OutputCheck, Reduction
    from mconv.results.inspections import Inspection, LayerSummary, PipelineInspection, StageSummary

_MAX_OF_A_KIND = 3
_QUIET_S = 5
_WAITS_TO_REPEAT = 10
verbose = ContextVar("verbose", default=False)
_STATUS_WORDS = {**VERDICT_WORDS, "ok": "ok", "error": "refused"}


@contextmanager
def progress(lines: bool = False) -> Iterator[Callable[[str], None]]:
    """A log that is no terminal gets a line every few seconds, or with `lines` one for each step."""
    if not sys.stderr.isatty():
        with nullcontext(partial(say, file=sys.stderr)) if lines else _timed_log() as log:
            yield log
        return
    from rich.console import Console
    from rich.markup import escape

    with Console(stderr=True).status("starting") as status:
        yield lambda step: status.update(escape(printable(step)))


@contextmanager
def _timed_log() -> Iterator[Callable[[str], None]]:
    """A thread names the current step, so that a long one shows while it runs. That one is repeated now and then."""
    steps, is_over = deque(["starting"], maxlen=1), threading.Event()

    def report() -> None:
        shown, waits = "", 0
        while not is_over.wait(_QUIET_S):
            shown, waits = steps[0], waits + 1 if steps[0] == shown else 0
            if waits % _WAITS_TO_REPEAT == 0:
                say(f"still {shown}" if waits else shown, sys.stderr)

    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield steps.append
    finally:
        is_over.set()
        thread.join()


def say(line: object, file: TextIO) -> None:
    """Names come from model files, and must not steer the terminal."""
    print(printable(str(line)), file=file)


def table(rows: Sequence[Sequence[str]], file: TextIO) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip(), file)


def _shape(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def _limits(port: Port) -> str:
    parts = [f"{name} {low}..{high or ''}" for name, (low, high) in port.bounds.items()]
    if port.range:
        parts.append(f"values {range_text(*port.range)}")
    elif port.finite:
        parts.append("finite values")
    if port.scale:
        parts.append(f"scale {port.scale:.9g}, zero point {port.zero_point}")
    return ", ".join(parts if port.index is None else [f"blob {port.index}", *parts])


def _ports(inputs: Sequence[Port], outputs: Sequence[Port], file: TextIO) -> None:
    table(
        [
            (side, port.name, port.dtype, _shape(port.shape), _limits(port))
            for side, ports in (("input", inputs), ("output", outputs))
            for port in ports
        ],
        file,
    )


def _shown(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if verbose.get() or not isinstance(line, Detail)]


def show_notes(notes: Sequence[str]) -> None:
    for note in _shown(notes):
        say(f"{'note' if isinstance(note, Detail) else 'warning'}: {note}", sys.stderr)


def _obstacles(obstacles: Sequence[Obstacle], file: TextIO) -> None:
    totals, seen = Counter(obstacle.reason for obstacle in obstacles), Counter[str]()
    for obstacle in obstacles:
        seen[obstacle.reason] += 1
        if seen[obstacle.reason] <= _MAX_OF_A_KIND:
            say(f"  {obstacle}", file)
        if seen[obstacle.reason] == _MAX_OF_A_KIND < totals[obstacle.reason]:
            say(
                f"  and {totals[obstacle.reason] - _MAX_OF_A_KIND} more for the same reason (--json lists all)",
                file=file,
            )


def show_error(error: MconvError) -> None:
    say(f"error: {error.message}", sys.stderr)
    _obstacles(error.obstacles, sys.stderr)
    show_hint(error.hint)
    show_hint(hints.for_other_options(error.hint))


def show_hint(hint: str) -> None:
    if hint:
        say(f"hint: {hint}", sys.stderr)


def show_check(check: Check, file: TextIO) -> None:
    show_notes(check.warnings)
    if check.outputs:
        trials = [" ".join(map(_shape, shapes.values())) or "no inputs" for shapes in check.input_shapes]
        sizes = " and ".join(trials[:_MAX_OF_A_KIND])
        if len(trials) > _MAX_OF_A_KIND:
            sizes += " and other sizes"
        say(f"checked {counted(check.samples, 'sample')} at {sizes}", file)
        if check.exercised and (verbose.get() or check.verdict == "undecided"):
            say(f"exercised: {'; '.join(check.exercised)}", file)
        for item in _shown(check.not_exercised):
            say(f"not exercised: {item}", file)
        _show_outputs(check.outputs, file)
    if check.simulation:
        _show_simulation(check.simulation, file)
    for device in check.devices:
        _show_device(device, file)
    say(VERDICT_WORDS[check.verdict] + (f": {check.reason}" if check.reason else ""), file)
    if check.first_difference:
        say(check.first_difference, file)
    if check.reduction:
        _show_reduction(check.reduction, file)


def _show_outputs(outputs: Sequence[OutputCheck], file: TextIO) -> None:
    table([outputs[0].HEADINGS, *(output.cells() for output in outputs)], file)


def _show_reduction(reduction: Reduction, file: TextIO) -> None:
    count = f"{len(reduction.source_layers)} of {counted(reduction.total_layers, 'layer')}"
    say(f"reduced to {count}: {quoted(reduction.source_layers)}", file)
    say(f"wrote {reduction.folder}, {reduction.total_bytes:,} bytes; to reproduce it, run", file)
    say(f"  {reduction.command}", file)


def _show_simulation(simulation: DeviceCheck, file: TextIO) -> None:
    percent = round(100 * (simulation.share_without_fp16 or 0))
    share = f", with {percent}% of the work in fp32" if percent else ""
    say(f"on {simulation.device}: {VERDICT_WORDS[simulation.verdict]}{share}", file)
    if verbose.get() and simulation.outputs:
        say(f"exercised: {'; '.join(simulation.exercised)}", file)
        _show_outputs(simulation.outputs, file)
    for item in simulation.not_exercised:
        say(f"not exercised: {item}", file)


def _show_device(device: DeviceCheck, file: TextIO) -> None:
    say(f"on {device.device}: {VERDICT_WORDS[device.verdict]}, after {counted(device.samples, 'sample')}", file)
    for item in _shown(device.not_exercised):
        say(f"not exercised: {item}", file)
    if device.cpu_layers:
        _show_cpu_layers(device.cpu_layers, file)
    if device.outputs:
        _show_outputs(device.outputs, file)


def _show_cpu_layers(names: Sequence[str], file: TextIO) -> None:
    say(f"with Vulkan, {counted(len(names), 'layer')} on the CPU: {quoted(names, _MAX_OF_A_KIND)}", file)


def show_conversion(conversion: Conversion, file: TextIO) -> None:
    show_notes(conversion.notes)
    *others, last = map(str, conversion.files)
    say(f"wrote {', '.join(others)} and {last}" if others else f"wrote {last}", file)
    is_long = len(conversion.state) > _MAX_OF_A_KIND
    left_out = {name for state in conversion.state if is_long for name in (state.input, state.output)}
    inputs, outputs = (
        [port for port in ports if port.name not in left_out] for ports in (conversion.inputs, conversion.outputs)
    )
    _ports(inputs, outputs, file)
    for state in conversion.state[:_MAX_OF_A_KIND]:
        start = "starts empty" if 0 in state.initial_shape else "starts as zeros"
        say(f'state: "{state.input}" {start} {_shape(state.initial_shape)}, and then gets "{state.output}"', file)
    if is_long:
        say(f"and {counted(len(conversion.state) - _MAX_OF_A_KIND, 'more state')} (--json lists all)", file)
    if conversion.cost:
        say(f"cost: {conversion.cost}", file)
    if conversion.oldest_release:
        say(f"runs in ncnn {conversion.oldest_release} and later", file)
    has_run_on_vulkan = conversion.check and any(each.cpu_layers for each in conversion.check.devices)
    if conversion.cpu_layers and verbose.get() and not has_run_on_vulkan:
        _show_cpu_layers(conversion.cpu_layers, file)
    if conversion.check:
        show_check(conversion.check, file)


def _layer_row(layer: LayerSummary) -> tuple[str, ...]:
    outputs = ", ".join(f"{port.name} {_shape(port.shape)}" for port in layer.outputs)
    return layer.number, layer.type, layer.name, outputs


def show_inspection(inspection: Inspection, with_layers: bool, file: TextIO) -> None:
    show_notes(inspection.notes)
    if inspection.snippet:
        file.write(inspection.snippet)
        return
    stored = "no weights file" if inspection.weight_bytes is None else f"{inspection.weight_bytes:,} bytes"
    counts = f"{len(inspection.layers)} layers, {inspection.weight_count:,} parameters"
    say(f"{FORMATS[inspection.format].name}, {counts}, {stored}", file)
    if inspection.flops is not None:
        say(f"{inspection.flops:,} FLOPs at {' '.join(map(_shape, inspection.flops_shapes.values()))}", file)
    _ports(inspection.inputs, inspection.outputs, file)
    say("layers", file)
    if with_layers:
        table([*map(_layer_row, inspection.layers)], file)
    else:
        types = Counter(layer.type for layer in inspection.layers)
        table([(name, str(count)) for name, count in types.most_common()], file)
    for target, obstacles in inspection.obstacles.items():
        say(f"to {FORMATS[target].name}: {'blocked' if obstacles else 'open'}", file)
        _obstacles(obstacles, file)


def _show_long_message(message: str) -> None:
    """Its first line, the first obstacles, and the last line, which is the hint."""
    lines = message.split("\n")
    del lines[_MAX_OF_A_KIND + 1 : -1]
    for line in lines:
        say(line, sys.stderr)


def show_batch(batch: Batch, file: TextIO) -> None:
    show_notes(batch.notes)
    for item in batch.models:
        if not item.is_unchanged:
            show_notes([type(note)(f"{item.name}: {note}") for note in item.notes])
    for item in batch.models:
        if "\n" in item.message:
            _show_long_message(f"{item.name}: {item.message}")
    show_hint(hints.for_other_options("\n".join(item.message for item in batch.models)))
    rows = [
        (
            item.name,
            _STATUS_WORDS[item.status],
            "unchanged" if item.is_unchanged else f"{item.seconds:.1f} s",
            item.message.partition("\n")[0],
        )
        for item in batch.models
    ]
    table([("model", "result", "time", ""), *rows], file)
    _obstacles([Obstacle(f"skipped {each.name}", each.reason) for each in batch.skipped], file)
    counts = ", ".join(f"{count} {word}" for word, count in Counter(row[1] for row in rows).most_common())
    say(f"{counted(len(rows), 'model')}: {counts or 'nothing to do'}", file)
    if batch.files:
        say(f"wrote {batch.files[0]}", file)


def show_pipeline(pipeline: PipelineInspection, file: TextIO) -> None:
    show_notes(pipeline.notes)
    say(
        f"pipeline, {len(pipeline.stages)} stages on {len(pipeline.models)} models, {len(pipeline.groups)} groups", file
    )
    table([("numbers", " ".join(pipeline.numbers)), ("assets", " ".join(pipeline.assets))], file)
    if pipeline.groups:
        say("groups", file)
        table([(group.name, " ".join(group.numbers), f"{len(group.stages)} stages") for group in pipeline.groups], file)
    say("stages", file)
    table([("stage", "group", "file", "inputs -> outputs"), *map(_stage_row, pipeline.stages)], file)
    for model, count in pipeline.repeats.items():
        say(f"{model} serves {count} stages", file)
    for stage in pipeline.stages:
        if stage.lacking:
            say(f"{stage.name} lacks {', '.join(stage.lacking)}", file)
    if pipeline.missing_assets:
        say(f"missing assets: {', '.join(pipeline.missing_assets)}", file)
    if pipeline.missing_models:
        say(f"{len(pipeline.missing_models)} models are missing; name their folder with --models", file)


def _stage_row(stage: StageSummary) -> tuple[str, ...]:
    tensors = f"{' '.join(stage.inputs)} -> {' '.join(stage.outputs)}"
    if stage.split_is_guess:
        tensors += " (a guess)"
    if stage.asset:
        tensors += f", with {stage.asset}"
    return stage.name, stage.group or "-", stage.file.name if stage.file else "missing", tensors
