"""What the child process that has loaded an ncnn model is asked to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mconv.checker.runtimes.ncnn_runner import NcnnRunner
from mconv.checker.specs import Array, Case
from mconv.phones.measuring import Measurements
from mconv.phones.ranges import are_plausible
from mconv.phones.replay import Replay
from mconv.phones.search import choose_modes, worst_steps
from mconv.phones.specs import DOUBT, Answer, Mode, Peak, Request
from mconv.phones.watching import Watch

# A repair cuts the error to this share of its limit, as other inputs round differently.
_GOAL = 0.9
# If more than this share is left, further inputs look for a clear failure.
_CLOSE = 0.5
# Where one outlier decides and little is left in fp16, a wide margin is both needed and cheap.
_MOST_WORK, _GOAL_IF_SENSITIVE = 0.9, 0.15
_SHARE_OF_MEASURED = 0.25
_SLOW_S = 0.03  # a slower model gets only the least and the greatest of its ranges, and one further input
_surveyed: WeakKeyDictionary[NcnnRunner, tuple[list[Replay], list[bool]]] = WeakKeyDictionary()


@np.errstate(all="ignore")
def simulate(runner: NcnnRunner, request: Request) -> Answer:
    # The same question comes again if nothing could be rescaled.
    replays, are_meant = _surveyed.pop(runner) if runner in _surveyed else _with_meanings(runner, request)
    tried = [at for at, is_meant in enumerate(are_meant) if is_meant or at in request.usual]
    meant = [at for at in tried if are_meant[at]]
    for at in tried:
        replays[at].survey()
    first = replays[meant[0]]
    is_slow = first.estimated_seconds() > _SLOW_S
    if request.silence is not None and is_slow:
        meant = sorted({meant[0], meant[-1]})
    modes = given = {step: request.layers[step].mode for step in first.steps}
    if request.may_rescale and any(replays[at].out_of_range(modes, least=0) for at in tried):
        _surveyed[runner] = replays, are_meant
        return Answer(are_meant, peaks=_peaks([replays[at] for at in meant], [replays[at] for at in tried]))
    # Where smaller values overflow, the guess that the model is meant for greater ones is in doubt.
    doubted = [at for at in tried if at < meant[0] and replays[at].out_of_range(modes, least=0)]
    meant, are_meant = doubted + meant, [is_meant or at in doubted for at, is_meant in enumerate(are_meant)]
    others = [replays[at] for at in meant] + _varied(runner, request, request.inputs[meant[0]])
    watches = {at: Watch(replays[at], request.outputs, others) for at in meant}
    errors = {at: watches[at].confirmed_errors(modes) for at in meant}
    worst_first = sorted(meant, key=lambda at: -max(errors[at]))
    # More fp32 leaves less error, so what has passed is not run again.
    failing = [at for at in worst_first if max(errors[at]) > 1]
    if request.may_repair:
        modes = _repaired([watches[at] for at in failing], modes)
    if request.may_repair and request.are_generated and max(watches[worst_first[0]].errors(modes)) > _CLOSE:
        for other in _varied(runner, request, request.inputs[worst_first[0]])[-1 if is_slow else 0 :]:
            other.survey()
            if max((watch := Watch(other, request.outputs, others)).errors(modes)) > DOUBT:
                modes = _repaired([watch, *(watches[at] for at in failing)], modes)
    errors |= {at: watches[at].errors(modes) for at in failing}
    for at in (at for at in reversed(tried) if at > meant[-1]):  # to find the greatest range that is covered too
        errors[at] = Watch(replays[at], request.outputs, others).errors(modes)
        if max(errors[at]) <= 1:
            break
    blamed = worst_steps(watches[worst_first[0]], modes) if max(errors[worst_first[0]]) > 1 else []
    return Answer(
        are_meant,
        errors=errors,
        remedies=_remedies(first, given, modes),
        worst_layers=[first.names[step] for step in blamed],
        share_without_fp16=first.share_without_fp16(modes),
    )


def _repaired(watches: Sequence[Watch], modes: dict[int, Mode]) -> dict[int, Mode]:
    """Errors may cancel, so the repair for one input can undo that for another."""
    before = None
    while modes != before and (watch := next((each for each in watches if max(each.errors(modes)) > 1), None)):
        before, modes = modes, choose_modes(watch, modes, _GOAL)
        if watch.replay.share_without_fp16(modes) > _MOST_WORK and watch.counts_every_value:
            modes = choose_modes(watch, modes, _GOAL_IF_SENSITIVE)
    return modes


def _with_meanings(runner: NcnnRunner, request: Request) -> tuple[list[Replay], list[bool]]:
    """The model on each input, and whether it may be meant for that."""
    replays = [_replay(runner, request, steps) for steps in request.inputs]
    if request.silence is None:
        return replays, [True] * len(replays)
    return replays, are_plausible(replays, _replay(runner, request, [request.silence]), request.greatest_responses)


def _replay(runner: NcnnRunner, request: Request, steps: Sequence[Case]) -> Replay:
    return Replay(runner.net, request.layers, *port_blobs(runner, steps))


def port_blobs(runner: NcnnRunner, steps: Sequence[Case]) -> tuple[dict[int, Any], list[int]]:
    """By the numbers of the blobs: what the first sample of a batch gets in the last step, and the outputs."""
    inputs: Case = []
    for case in steps:
        state = runner.infer(inputs)[len(runner.model.outputs) :] if inputs else None
        inputs = runner.fitted([each[:1] if cut else each for each, cut in zip(case, runner.batched(case))], state)
    numbers = {str(at) if runner.is_binary else blob.name: at for at, blob in enumerate(runner.net.blobs())}
    fed = {numbers[name]: held for name, held in runner.feed(inputs).items()}
    return fed, [numbers[name] for name in runner.model.outputs]


def _varied(runner: NcnnRunner, request: Request, steps: Sequence[Case]) -> list[Replay]:
    """The model on other inputs within the same range: backwards, as a negative, and both."""

    def changed(array: Array, is_backwards: bool, is_negative: bool) -> Array:
        if array.dtype.kind != "f" or not array.size:
            return array
        array = np.flip(array) if is_backwards else array
        return array.min() + array.max() - array if is_negative else array

    cases = ([changed(array, *how) for array in steps[-1]] for how in ((True, False), (False, True), (True, True)))
    return [_replay(runner, request, [case]) for case in cases]


def _peaks(meant: Sequence[Replay], tried: Sequence[Replay]) -> dict[str, Peak]:
    return {
        meant[0].names[step]: Peak(
            min(replay.peaks.get(step, 0) for replay in meant), max(replay.peaks.get(step, 0) for replay in tried)
        )
        for step in meant[0].work
    }


def _remedies(replay: Replay, given: Mapping[int, Mode], modes: Mapping[int, Mode]) -> dict[str, Mode]:
    changed = [step for step in modes if modes[step] != given[step] and replay.specs[step].kind != "fork"]
    return {replay.names[step]: modes[step] for step in changed}


def layers_without_vulkan(runner: NcnnRunner) -> list[str]:
    return [layer.name for layer in runner.net.layers() if not layer.support_vulkan and layer.type != "Input"]


def save_exact(runner: NcnnRunner, case: Case, folder: Path) -> None:
    Measurements(runner.net, folder).save_exact(*port_blobs(runner, [case]))


@np.errstate(all="ignore")
def save_errors(runner: NcnnRunner, folder: Path, mode: Mode) -> None:
    Measurements(runner.net, folder).save_errors(mode)


@np.errstate(all="ignore")
def repair_as_measured(runner: NcnnRunner, request: Request, folder: Path, strictness: int) -> dict[str, Mode]:
    """The device has failed, so the error must shrink, however small it is by the simulation's measure."""
    replay = _replay(runner, request, request.inputs[0])
    replay.measured = Measurements(runner.net, folder).error
    replay.survey()
    watch = Watch(replay, request.outputs, [replay, *_varied(runner, request, request.inputs[0])])
    modes = {step: request.layers[step].mode for step in replay.steps}
    goal = min(_GOAL, _SHARE_OF_MEASURED * max(watch.errors(modes))) / strictness
    return _remedies(replay, modes, choose_modes(watch, modes, goal))
