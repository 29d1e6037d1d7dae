"""Chooses the blobs by which a simulation is judged, and measures their errors in units of their limits.

Test inputs seldom bring a model to the edge of a decision, where fp16 shows most. So probabilities are judged by
their logits too, and labels and detections by the scores behind them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from mconv.checker.compare import measures
from mconv.checker.specs import Array, Tolerance
from mconv.phones.replay import Replay
from mconv.phones.specs import DOUBT, FP16_MAX, Mode, Output

_STEEPEST = 0.25  # the greatest slope of a probability over its logit
_MAX_LOGIT = 15  # float32 keeps no larger one in a probability
_CLOSE_SHARE = 0.1  # of the logits. The others are far from any decision, and may have larger errors.
_FEW_VALUES = 16
# So few values are a poor sample of the errors, so a quick model draws them several times.
_DRAWS, _QUICK_S = 3, 0.01
# An application compares a single probability with a threshold, and no neighbours even its error out. A tiny model,
# such as a detector of speech, loses next to nothing by a wide margin.
_STRICTER_FOR_ONE, _STRICTER_IF_TINY, _TINY_S = 4, 20, 1e-3
# A network that finds nothing has fewer active units than one that does, and errors up to five times smaller.
_NEAR_LOGIT, _MAX_IF_IDLE = 2.5, 5
# Any error flips roundings in a quantised model. The first few steps show how far that alone moves its outputs.
_FIRST_STEPS, _TIMES_THE_NOISE = (4, 8), 2
# The errors are random numbers, so their very greatest would grow with the size of an output.
_IGNORED_SHARE = 0.001


class _Watched(NamedTuple):
    """`role` says what the blob holds: "scores" go to softmax, and "logits" to a sigmoid, which gives "probabilities".

    Of "labels" it only counts that they are finite.
    """

    output: int
    blob: int
    role: Literal["values", "labels", "scores", "logits", "probabilities"]


class Watch:
    """`others` are the same model on other inputs. They show the scale of an output that has only a few values."""

    def __init__(self, replay: Replay, outputs: Sequence[Output], others: Sequence[Replay]) -> None:
        self.replay, self.tolerances = replay, [output.tolerance for output in outputs]
        self._watched = [
            each
            for at, blob in enumerate(replay.outputs)
            if blob in replay.producers
            for each in self._choose(at, blob, outputs[at].is_detection)
        ]
        self._draws: dict[frozenset[tuple[int, Mode]], list[list[float]]] = {}
        self._blobs = [each.blob for each in self._watched]
        self._exact = replay.exact_results(self._blobs)
        self._scales, self._seeds = [0.0] * len(self._blobs), range(1)
        if any(0 < exact.size < _FEW_VALUES for exact in self._exact):
            self._seeds = range(_DRAWS if replay.estimated_seconds() < _QUICK_S and not replay.measured else 1)
            runs = zip(self._exact, *(other.exact_results(self._blobs) for other in others if other is not replay))
            self._scales = [_spread(each) if each[0].size < _FEW_VALUES else 0 for each in runs]

    @property
    def counts_every_value(self) -> bool:
        """Whether some output is so small that its very greatest error counts."""
        return any(exact.size * _IGNORED_SHARE < 1 for exact in self._exact)

    def _sources(self, blobs: Sequence[int], skips_islands: bool = False) -> list[int]:
        """The steps whose numbers these blobs hold, or with `skips_islands` are computed from in fp32."""
        replay, found, waiting, seen = self.replay, [], list(blobs), set(blobs)
        while waiting:
            at = replay.producers.get(waiting.pop())
            if at in replay.work and not (skips_islands and replay.specs[at].mode is Mode.FP32):
                found.append(at)
            elif at is not None:
                waiting += set(replay.bottoms[at]) - seen
                seen.update(replay.bottoms[at])
        return sorted(set(found))

    def _choose(self, output: int, blob: int, is_detection: bool) -> list[_Watched]:
        replay, producer = self.replay, self.replay.producers[blob]
        is_whole = replay.whole.issuperset(steps := self._sources([blob])) and bool(steps)
        if is_detection or not (is_whole or steps):
            steps = self._sources(replay.bottoms[producer], is_detection and replay.specs[producer].mode is Mode.FP32)
        chosen = [] if is_detection else [_Watched(output, blob, "labels" if is_whole else "values")]
        seen = set(steps)
        for step in steps:  # which grows
            spec = replay.specs[step]
            if step in replay.whole:
                earlier = [at for at in self._sources(replay.bottoms[step]) if at not in seen and is_whole]
                steps += earlier
                seen.update(earlier)
            elif spec.gives_probabilities and not self.tolerances[output].uses_cosine:
                chosen.append(_Watched(output, replay.bottoms[step][0], "scores" if spec.normalizes else "logits"))
            elif spec.activation == "sigmoid" and not self.tolerances[output].uses_cosine:
                chosen.append(_Watched(output, replay.tops[step][0], "probabilities"))
            elif is_whole or is_detection:
                chosen.append(_Watched(output, replay.tops[step][0], "values"))
        return chosen

    def errors(self, modes: Mapping[int, Mode]) -> list[float]:
        """For each output."""
        return self._mean_errors(modes, self._seeds)

    def confirmed_errors(self, modes: Mapping[int, Mode]) -> list[float]:
        """One draw that lies a little above the limit may be bad luck, so further ones decide."""
        errors = self.errors(modes)
        return self._mean_errors(modes, range(_DRAWS)) if 1 < max(errors) <= DOUBT else errors

    def _mean_errors(self, modes: Mapping[int, Mode], seeds: range) -> list[float]:
        draws = self._draws.setdefault(frozenset(modes.items()), [])
        draws += [self._errors(modes, seed) for seed in seeds[len(draws) :]]
        errors = np.sqrt(np.mean(np.square(draws), 0)).tolist()
        if max(errors) > 0.5 and any(tolerance.uses_cosine for tolerance in self.tolerances):
            return [math.sqrt(max(error**2 - noise**2, 0)) for error, noise in zip(errors, self._noise)]
        return errors

    @cached_property
    def _noise(self) -> list[float]:
        runs = [
            self._errors(dict.fromkeys([*self.replay.work][:count], Mode.FP32_ARITHMETIC)) for count in _FIRST_STEPS
        ]
        pairs = zip(map(max, *runs), self.tolerances)
        return [_TIMES_THE_NOISE * error if error < math.inf and each.uses_cosine else 0 for error, each in pairs]

    def _errors(self, modes: Mapping[int, Mode], seed: int = 0) -> list[float]:
        worst = [0.0] * len(self.replay.outputs)
        results = self.replay.run(modes, self._blobs, seed)
        for each, exact, got, scale in zip(self._watched, self._exact, results, self._scales):
            error = _error(each.role, exact, got, self.tolerances[each.output], scale)
            if each.role in ("logits", "probabilities") and exact.size == 1:
                error *= _STRICTER_IF_TINY if self.replay.estimated_seconds() < _TINY_S else _STRICTER_FOR_ONE
            worst[each.output] = max(worst[each.output], error)
        return worst


def _spread(arrays: Sequence[Array]) -> float:
    values = np.concatenate([array[np.abs(array) < measures.HUGE] for array in arrays])
    return float(np.ptp(values)) if values.size else 0


def _logits(probabilities: Array) -> Array:
    return np.log(probabilities + 1e-38) - np.log(1 - np.minimum(probabilities, 1 - np.exp(-_MAX_LOGIT)))


def _error(role: str, exact: Array, got: Array, tolerance: Tolerance, scale: float) -> float:
    if exact.shape != got.shape:
        return np.inf
    exact, got, limit = exact.ravel(), got.ravel(), measures.relative_limit(tolerance)
    if not -FP16_MAX <= exact.min(initial=0) <= exact.max(initial=0) < measures.HUGE:
        # A mask may overflow to minus infinity.
        is_compared = (np.abs(exact) < measures.HUGE) & ~((exact < -FP16_MAX) & (got < -FP16_MAX))
        exact, got = exact[is_compared], got[is_compared]
    if not np.isfinite(got).all():
        return np.inf
    if role == "labels" or not exact.size:
        return 0
    if role != "values":
        exact, got = (_logits(exact), _logits(got)) if role == "probabilities" else (exact, got)
        distances = -exact if role == "scores" else np.abs(exact)
        is_close = distances <= np.quantile(distances[:: max(exact.size // 2**14, 1) | 1], _CLOSE_SHARE)
        # Far beyond saturation an error matters only beside the logit itself.
        errors = (got[is_close] - exact[is_close]) / np.maximum(np.abs(exact[is_close]) / _MAX_LOGIT, 1)
        if role != "scores" and exact.size >= _FEW_VALUES:
            limit /= np.clip(-exact.max() / _NEAR_LOGIT, 1, _MAX_IF_IDLE)
        return _STEEPEST * float(np.sqrt(np.square(errors, dtype="float64").mean())) / limit
    if tolerance.uses_cosine:
        return measures.compare_directions(exact, got, measures.cosine_limit(tolerance)).excess
    scale = max(scale, float(measures.spread(exact.min(), exact.max())), measures.is_probability(exact) * 0.1, 1e-30)
    place = exact.size - 1 - int(exact.size * _IGNORED_SHARE)
    return float(np.partition(np.abs(got - exact), place)[place]) / scale / limit
