"""Runs ncnn's real layers in fp32, and after each adds the error that a phone would make there.

Layers and blobs go by their numbers. A step is a layer that a phone may run in fp16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import ncnn
import numpy as np

from mconv.checker.compare.measures import peak_of
from mconv.checker.runtimes.runner import Refused
from mconv.checker.specs import Array
from mconv.phones import error_model
from mconv.phones.error_model import Sums
from mconv.phones.faults import add_fault
from mconv.phones.specs import FP16_MAX, LayerSpec, Mode

# The error that a device has made in a blob, in that mode. None leaves it to the model.
MeasuredErrors: TypeAlias = Callable[[int, Mode], Array | None]
_SUMMING = ("product", "sum", "block")
# Real inputs reach greater numbers than the few of a check, and so do the partial sums on the way to a result.
_HEADROOM = 2
_MAX_EXACT, _MIN_NORMAL = 2048, 2**-14  # of fp16
_MAX_CHECKPOINT = 2**26  # bytes
_UNCONVERTED = 1  # as the type of an extraction
# Of an ordinary core, by which the number of runs in a search is the same on every machine.
_PRODUCTS_PER_S, _ELEMENTS_PER_S, _LAYERS_PER_S = 3e10, 1e9, 1e5
# An extractor copies each blob that it hands out from a pool of its own.
_POOL = ncnn.UnlockedPoolAllocator()


def _view(mat: Any) -> Array | None:
    """Its floats. There are none in an empty blob, or in one of int8."""
    return None if mat.empty() or mat.elemsize != 4 * mat.elempack else np.array(mat, copy=False)


def _copy(mat: Any) -> Array:
    return np.zeros(0) if mat.empty() else np.array(mat)


def _weight_count(spec: LayerSpec) -> int:
    return spec.terms * len(spec.weights.rows) if spec.weights else 0


class Replay:
    """The model on one input. `survey` notes what each step computes, which `run` needs."""

    def __init__(self, net: Any, specs: Sequence[LayerSpec], fed: Mapping[int, Any], outputs: Sequence[int]) -> None:
        self.net, self.specs, self.fed, self.outputs = net, specs, fed, outputs
        layers = net.layers()
        self.names = [layer.name or f"layer{number}" for number, layer in enumerate(layers)]
        self.bottoms, self.tops = [layer.bottoms for layer in layers], [layer.tops for layer in layers]
        self.producers = {top: number for number, tops in enumerate(self.tops) for top in tops if top not in fed}
        self._layers = self._needed_layers()
        ids = {blob for blob, held in fed.items() if isinstance(held, np.ndarray) and held.dtype.kind != "f"}
        # A Split casts int32 to 16 bits as if it were floats.
        self.steps = [at for at in self._layers if specs[at].kind != "fork" or ids.intersection(self.bottoms[at])]
        self._options = ncnn.Option()
        self._options.num_threads = 1
        self.sums: dict[int, Sums] = {}
        self.peaks: dict[int, float] = {}
        self.work: dict[int, float] = {}
        self.whole: set[int] = set()
        self.measured: MeasuredErrors | None = None
        self._squares: dict[int, float] = {}
        self._input_shapes: dict[int, tuple[int, ...]] = {}
        self._input_peaks: dict[int, float] = {}
        self._elements = 0
        self._errors: dict[tuple[int, Mode], error_model.Error] = {}
        self._results: dict[int, Array] = {}
        # Rounding may tip a comparison of two close numbers, and rightly so. So its results stay as they are.
        self._decisions: dict[int, Array] = {}
        # By the first layer in fp16 of earlier runs: the exact blobs that it and the later ones take.
        self._checkpoints: dict[int, dict[int, Any]] = {0: {}}

    def _needed_layers(self) -> list[int]:
        """Those between the inputs and the outputs."""
        wanted, varying, needed = set(self.outputs), set(self.fed), []
        for at in reversed(range(len(self.tops))):
            if any(top in wanted and top not in self.fed for top in self.tops[at]):
                needed.append(at)
                wanted.update(self.bottoms[at])
        for at in reversed(needed):
            if not varying.isdisjoint(self.bottoms[at]):
                varying.update(self.tops[at])
        return [at for at in reversed(needed) if not varying.isdisjoint(self.tops[at])]

    @cached_property
    def _last_steps(self) -> set[int]:
        """Those whose numbers the outputs hold."""
        held, found = set(self.outputs), set()
        for at in reversed(self._layers):
            if not held.isdisjoint(self.tops[at]):
                found.add(at)
                held.update(self.bottoms[at] if self.specs[at].kind in ("fork", "move") else ())
        return found

    def _extractor(self) -> Any:
        extractor = self.net.create_extractor()
        extractor.set_blob_allocator(_POOL)
        for blob, held in self.fed.items():
            extractor.input(blob, held if isinstance(held, ncnn.Mat) else ncnn.Mat(held).clone())
        return extractor

    def _resumed_at(self, first: int) -> Any:
        """An extractor that has run the layers before `first`, from the nearest place that a run has started at."""
        extractor, taken = self._extractor(), {blob for at in self._layers if at >= first for blob in self.bottoms[at]}
        for blob, mat in self._checkpoints[max(at for at in self._checkpoints if at <= first)].items():
            extractor.input(blob, mat)
        live = [top for at in self._layers if at < first for top in self.tops[at] if top in taken]
        mats = {blob: self._extract(extractor, blob) for blob in live}
        if sum(mat.total() * mat.elemsize for mat in mats.values()) <= _MAX_CHECKPOINT:
            # A blob of the pool may hold on to a far larger block.
            self._checkpoints[first] = self._checkpoints.get(first) or {blob: mat.clone() for blob, mat in mats.items()}
        return extractor

    def _extract(self, extractor: Any, blob: int) -> Any:
        """Unless it has to be unpacked, the extractor's own blob."""
        if code := extractor.extract(blob, mat := ncnn.Mat(), _UNCONVERTED):
            raise Refused(f'the layer "{self.names[self.producers[blob]]}" fails with {code}')
        if mat.elempack > 1 and mat.elemsize == 4 * mat.elempack:
            extractor.extract(blob, mat, 0)
        return mat

    def exact(self, blob: int) -> Array:
        return np.array(self._extract(self._extractor(), blob))

    def exact_steps(self) -> Iterator[tuple[int, list[Array], Array]]:
        """Each step that computes new numbers, with the inputs of its sums and its result."""
        extractor = self._extractor()
        for step in self.steps:
            spec = self.specs[step]
            if spec.kind in ("fork", "move"):
                kept = (top for top in self.tops[step] if top in self.outputs)
                self._results |= {top: _copy(self._extract(extractor, top)) for top in kept}
                continue
            if spec.gives_probabilities and step in self._last_steps:
                self._results[self.bottoms[step][0]] = _copy(self._extract(extractor, self.bottoms[step][0]))
            taken = self.bottoms[step][: 2 if spec.kind in _SUMMING else bool(spec.fault)]
            held = [self._extract(extractor, blob) for blob in taken]
            result = self._extract(extractor, self.tops[step][0])
            if self.tops[step][0] in self.outputs:  # an empty blob cannot be extracted twice
                self._results[self.tops[step][0]] = _copy(result)
            if (y := _view(result)) is not None:
                yield step, [x for x in map(_view, held) if x is not None], y

    def exact_results(self, wanted: Sequence[int]) -> list[Array]:
        """The survey has kept those that are usually wanted, which spares a run."""
        if missing := [blob for blob in wanted if blob not in self._results]:
            self._results |= zip(missing, self.run({}, missing))
        return [self._results[blob] for blob in wanted]

    def survey(self) -> None:
        for step, inputs, y in self.exact_steps() if not self.work else ():
            spec, sample = self.specs[step], error_model.sample(y)
            self.peaks[step], self._squares[step] = peak_of(y), error_model.mean_square(y)
            self.work[step], self._elements = y.size, self._elements + y.size
            if inputs and spec.fault:
                self._input_shapes[step] = inputs[0].shape
            if inputs and spec.kind in _SUMMING:
                self.sums[step] = sums = error_model.sums_of(spec, inputs, y)
                self.work[step] *= max(spec.terms, sums.terms) * (4 if spec.kind == "block" else 1)
            elif spec.normalizes and spec.gives_probabilities:  # each of its sums is 1
                self.sums[step] = Sums(y.size / max(float(np.nansum(y)), 1))
            if np.array_equal(sample, np.rint(sample)) and (spec.kind == "exact" or np.array_equal(y, np.rint(y))):
                self.whole.add(step)
            if spec.may_decide and self.peaks[step] <= 1:
                self._decisions[step] = np.array(y)
        peaks = {blob: peak_of(held) for blob, held in self.fed.items() if isinstance(held, np.ndarray)}
        for at in self._layers:
            taken = self.bottoms[at][self.specs[at].takes_integers :]
            self._input_peaks[at] = max((peaks.get(blob, 0) for blob in taken), default=0)
            peaks |= dict.fromkeys(self.tops[at], self.peaks.get(at, self._input_peaks[at]))

    def _limit(self, step: int) -> float:
        return FP16_MAX / (_HEADROOM if self.specs[step].weights else 1)

    def out_of_range(self, modes: Mapping[int, Mode], least: float = _MIN_NORMAL) -> list[int]:
        """The steps in fp16 that take or make a blob which may overflow, or whose peak is below `least`."""
        found, outside = [], set[int]()
        for at in self._layers:
            mode, takes = modes.get(at, Mode.FP32), not outside.isdisjoint(self.bottoms[at])
            makes = (self.peaks[at] > self._limit(at) or 0 < self.peaks[at] < least) if at in self.peaks else takes
            outside.update(self.tops[at] if makes else ())
            if mode is not Mode.FP32 and (takes or makes or self._overflows_inside(at, mode)):
                found.append(at)
        return found

    def _overflows_inside(self, step: int, mode: Mode) -> bool:
        return self._input_peaks[step] * error_model.input_gain(self.specs[step], mode) > FP16_MAX

    def _error(self, step: int, mode: Mode) -> error_model.Error:
        if (step, mode) not in self._errors:
            self._errors[step, mode] = error_model.error_of(self.specs[step], self.sums.get(step), mode)
        return self._errors[step, mode]

    def variance(self, step: int, mode: Mode) -> float:
        """Of the error that a step makes, as a share of the mean square of its result. It is at most 1."""
        if step not in self.work:  # its input is rounded already, unless that comes from an island
            return error_model.ROUNDING**2 / 10
        error = self._error(step, mode)
        if self.measured and (measured := self.measured(self.tops[step][0], mode)) is not None:
            error = error_model.Error(noise=error_model.mean_square(measured) ** 0.5)
        elif self.specs[step].fault and mode is Mode.FP16:
            error = error._replace(relative=error.relative + 3 * error_model.ROUNDING)
        # The error comes before a sigmoid, where numbers have an ordinary size.
        square = 1 if self.specs[step].activation == "sigmoid" else self._squares[step]
        variance = error_model.relative_variance(error, square)
        return variance if variance < 1 else 1

    def cost(self, step: int, mode: Mode) -> float:
        """What a step costs in a slower mode: its shares of the work, of the weights, and of the layers."""
        work, weights = self._totals
        if mode is Mode.NO_WINOGRAD:  # fp32 arithmetic on ARM lacks that method too, and has half the lanes
            return self.work.get(step, 1) / work / 2
        return self.work.get(step, 0) / work + 2 * _weight_count(self.specs[step]) / weights + 0.1 / len(self.steps)

    @cached_property
    def _totals(self) -> tuple[float, float]:
        return max(sum(self.work.values()), 1), max(sum(_weight_count(self.specs[step]) for step in self.work), 1)

    def share_without_fp16(self, modes: Mapping[int, Mode]) -> float:
        return sum(work for step, work in self.work.items() if modes[step] > Mode.NO_WINOGRAD) / self._totals[0]

    def estimated_seconds(self) -> float:
        return self._totals[0] / _PRODUCTS_PER_S + self._elements / _ELEMENTS_PER_S + len(self._layers) / _LAYERS_PER_S

    def run(self, modes: Mapping[int, Mode], wanted: Sequence[int], seed: int = 0) -> list[Array]:
        """The blobs `wanted`, which steps compute. A step without a mode runs in fp32."""
        first = min((at for at, mode in modes.items() if mode is not Mode.FP32), default=0)
        early = [blob for blob in wanted if self.producers.get(blob, first) < first]
        results = dict.fromkeys(wanted, np.zeros(0)) | dict(zip(early, self.exact_results(early)))
        extractor, rounded = self._resumed_at(first), set[int]()
        for at in (at for at in self._layers if at >= first):
            spec, mode, top = self.specs[at], modes.get(at, Mode.FP32), self.tops[at][0]
            error = self.measured(top, mode) if self.measured and mode is not Mode.FP32 else None
            if mode is not Mode.FP32 and error is None:  # a measured error has the rounding of the inputs in it
                for blob in set(self.bottoms[at][spec.takes_integers :]) - rounded:
                    self._round(extractor, blob, self._extract(extractor, blob))
            if mode is not Mode.FP32 or (spec.kind == "fork" and self.bottoms[at][0] in rounded):
                rounded.update(self.tops[at])
            unrounded = None
            if at in self._decisions:
                extractor.input(top, ncnn.Mat(self._decisions[at]).clone())
            elif mode is not Mode.FP32 and (at in self.work or error is not None):
                mat = self._extract(extractor, top)
                if (y := _view(mat)) is not None:
                    self._add_error(at, y, mode, seed, error)
                    self._round(extractor, top, mat)
                    unrounded = mat if spec.activation == "sigmoid" else None  # it still shows the logits
            for blob in results.keys() & self.tops[at]:
                mat = unrounded if unrounded is not None and blob == top else self._extract(extractor, blob)
                results[blob] = _copy(mat)
        return [results[blob] for blob in wanted]

    def _add_error(self, step: int, y: Array, mode: Mode, seed: int, measured: Array | None) -> None:
        if measured is not None:
            y += measured if measured.shape == y.shape else 0
            return
        spec = self.specs[step]
        # Small whole numbers are exact.
        if spec.kind != "exact" and (step not in self.whole or self.peaks[step] > _MAX_EXACT):
            error_model.add_error(y, self._error(step, mode), spec.activation, 1000 * step + seed)
        if step in self._input_shapes:
            add_fault(spec, mode, self._input_shapes[step], y)
        if self.peaks[step] > self._limit(step):
            y[np.abs(y) > self._limit(step)] *= np.inf
        if spec.winograd and self._overflows_inside(step, mode):
            y[...] = np.nan

    def _round(self, extractor: Any, blob: int, mat: Any) -> None:
        if _view(mat) is not None:
            halves = ncnn.cast_float32_to_float16(mat, self._options)
            extractor.input(blob, ncnn.cast_float16_to_float32(halves, self._options))
