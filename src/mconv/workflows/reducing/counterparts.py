"""Finds the tensors that stand for each other in two files, at which both can be cut.

A part that ended at two tensors of different meaning would differ whatever its layers do. So two tensors count only
if they match, if they are outputs, if they are close and share a name, or if a run proves that they belong together.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mconv.checker.locate.first_difference import DATA_MOVEMENT, GROSS_ERROR, Traces, with_ancestors
from mconv.checker.locate.sketches import Sketch
from mconv.checker.runtimes.process import RunFailed
from mconv.checker.runtimes.runner import fit
from mconv.results.checks import FirstDifference
from mconv.results.conversions import Port
from mconv.workflows.reducing.models import Side
from mconv.workflows.reducing.parts import Outline, Point

_MAX_PROOFS, _MAX_CANDIDATES = 12, 4  # runs of the target in all, and for one of its tensors


class Counterparts:
    """`traces` may lack the end of the target, from the layer on at which it stops running."""

    def __init__(self, source: Side, target: Side, traces: Traces, compute_precision: str) -> None:
        self.source, self.target, self.traces, self.compute_precision = source, target, traces, compute_precision
        self.cleared = traces.cleared()
        self.source_ports = [*map(source.port, traces.source)]
        self.target_ports = [*map(target.port, traces.target)]
        self.by_name = {name: at for at, tensor in enumerate(traces.source) for name in tensor.names}
        # By the name in the target. No tensor of either side is in two of them.
        self.points: dict[str, Point] = {}
        self._taken: set[str] = set()
        self._add_outputs()
        for pair in traces.pairs.values():
            is_match = pair.error < traces.noise and (pair.is_by_name or np.ptp(traces.target[pair.target].sample) > 0)
            if is_match or (pair.is_by_name and pair.error < GROSS_ERROR):
                may_differ = pair.error >= traces.noise / 5 and (pair.is_by_name or pair.target not in self.cleared)
                self._add(self.source_ports[pair.source], self.target_ports[pair.target], may_differ=may_differ)

    def outline(self, first: FirstDifference | None, fatal: Sequence[str] = ()) -> Outline:
        """`first` is where the check saw the two part. `fatal` are the results of a layer that does not run."""
        suspect = self._suspect(first) if first else None
        if fatal:
            end = self._add_untraced(fatal)
            suspect = suspect or end
        order = {name: at for at, layer in enumerate(self.target.cutter.layers) for name in layer.outputs}
        names = sorted(self.points, key=lambda name: order.get(name, -1))
        suspects = [names.index(suspect)] if suspect else []
        return Outline([self.source, self.target], [self.points[name] for name in names], suspects)

    def _add(self, own: Port | None, other: Port | None, may_differ: bool = True, is_guess: bool = False) -> str | None:
        """Returns the key of the point, unless there can be none."""
        if own is None or other is None or own.name in self._taken or other.name in self.points:
            return None
        if not may_differ and _long_axes(own) != _long_axes(other):
            return None
        self._taken.add(own.name)
        self.points[other.name] = Point((own, other), self._can_feed_both(own, other), may_differ, is_guess)
        return other.name

    def _can_feed_both(self, own: Port, other: Port) -> bool:
        if own.shape is None or other.shape is None or not ("float" in own.dtype and "float" in other.dtype):
            return False
        shape = own.shape if self.source.format.has_batch_axis else (1, *own.shape)
        return fit(np.empty([*map(int, shape)], bool), replace(other, dtype="bool")).shape == other.shape

    def _add_outputs(self) -> None:
        own, other = ({port.name: port for port in ports if port} for ports in (self.source_ports, self.target_ports))
        for name, counterpart in zip(self.source.outputs, self.target.outputs):
            if name in self.source.data and counterpart in self.target.cutter.producers:
                self._add(own.get(name), other.get(counterpart, _untraced(counterpart)))

    def _suspect(self, first: FirstDifference) -> str | None:
        """The first point at or after the tensor that the check has named."""
        trace = self.traces.target
        start = next((at for at, tensor in enumerate(trace) if first.target_tensor in tensor.names), None)
        if start is None:
            return None
        later = _with_descendants(trace, start)
        known = next((at for at in later if (port := self.target_ports[at]) and port.name in self.points), None)
        unknown = [at for at in later if self.target_ports[at] and (known is None or at < known)]
        unknown = [at for at in unknown if at == start or trace[at].kind not in DATA_MOVEMENT]
        trials = ((own, at) for at in unknown for own in self._candidates(at))
        for own, at in itertools.islice(trials, _MAX_PROOFS):
            if (end := self._proven_end(own, at)) is not None and (
                key := self._add(self.source_ports[own], self.target_ports[end])
            ):
                return key
        for at in unknown:
            if (likely := self._likely(at)) is not None and (
                key := self._add(self.source_ports[likely], self.target_ports[at], is_guess=True)
            ):
                return key
        port = None if known is None else self.target_ports[known]
        return port.name if port else None

    def _namesake(self, names: Sequence[str]) -> int | None:
        return next((self.by_name[name] for name in names if name in self.by_name), None)

    def _names_are_kept(self) -> bool:
        """Not if two converters have given the same numbers to different tensors."""
        return all(
            pair.is_by_name or self._namesake(self.traces.target[at].names) in (None, pair.source)
            for at, pair in self.traces.pairs.items()
            if pair.error < self.traces.noise and self.traces.target[at].kind not in DATA_MOVEMENT
        )

    def _likely(self, at: int) -> int | None:
        """The counterpart by name or by likeness, for a tensor of which a further fault hides the proof."""
        namesake, pair = self._namesake(self.traces.target[at].names), self.traces.pairs.get(at)
        if namesake is not None and self._names_are_kept():
            return namesake
        return pair.source if pair and not pair.is_by_name else None

    def _unmatched(self) -> list[int]:
        """The tensors of the source that come after all that match."""
        matched = {pair.source for at, pair in self.traces.pairs.items() if at in self.cleared}
        matched = with_ancestors(self.traces.source, matched)
        return [
            at
            for at, port in enumerate(self.source_ports)
            if port and at not in matched and port.name not in self._taken
        ]

    def _candidates(self, at: int) -> Iterator[int]:
        size = self.traces.target[at].size
        found = dict.fromkeys(own for own in (self._likely(at), *self._unmatched()) if own is not None)
        ports = {
            port.name: own for own in found if (port := self.source_ports[own]) and self.traces.source[own].size == size
        }
        return itertools.islice(ports.values(), _MAX_CANDIDATES)

    def _proven_end(self, own: int, at: int) -> int | None:
        """Feeds the target the tensor `own` in the place of `at`. If later tensors then match, the two belong together.

        Returns `at`, or a later tensor if the layers up to there leave the values as they are, as a second ReLU does.
        """
        source_port, port, model = self.source_ports[own], self.target_ports[at], self.target.model
        assert source_port and port and port.shape is not None
        (values,) = self.source.values([source_port.name])
        fed = replace(model, inputs=[*model.inputs, port], is_cut=True)
        try:
            trace = self.target.worker.call(fed, "trace", [*self.target.case, values.reshape([*map(int, port.shape)])])
        except RunFailed:
            return None
        again, start = Traces(self.traces.source, trace, self.compute_precision), len(model.inputs)
        end, is_proven = at, False
        for place in _with_descendants(trace, start)[1:]:
            tensor, pair = trace[place], again.pairs.get(place)
            if np.array_equal(tensor.sample, trace[start].sample):
                if tensor.kind not in DATA_MOVEMENT:
                    end = next((n for n, old in enumerate(self.traces.target) if old.names == tensor.names), end)
            elif pair and pair.error < again.noise and np.ptp(tensor.sample) > 0:
                is_proven = True
        return end if is_proven else None

    def _add_untraced(self, fatal: Sequence[str]) -> str | None:
        """Ends for the layers that the target does not reach. Returns the one for the layer that stops it."""
        traced = {port.name for port in self.target_ports if port}
        for layer in self.target.whole.layers if self._names_are_kept() else ():
            for name in layer.outputs:
                if name not in traced and name in self.target.data and (own := self._namesake([name])) is not None:
                    self._add(self.source_ports[own], _untraced(name), is_guess=True)
        if known := next((name for name in fatal if name in self.points), None):
            return known
        ends = (self._add(self.source_ports[own], _untraced(fatal[0]), is_guess=True) for own in self._unmatched())
        return next(filter(None, ends), None)


def _untraced(name: str) -> Port:
    return Port(name, None, "float32")


def _long_axes(port: Port) -> list[int | str]:
    return [size for size in port.shape or () if size != 1]


def _with_descendants(trace: Sequence[Sketch], start: int) -> list[int]:
    found = {start: None}
    for at in range(start + 1, len(trace)):
        if any(parent in found for parent in trace[at].parents):
            found[at] = None
    return list(found)
