"""Writes a part with its inputs, and runs the user's command on it in the real runtimes."""

from __future__ import annotations

import difflib
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mconv.checker.plan.pairing import reader_of
from mconv.checker.runtimes.process import RunFailed
from mconv.checker.specs import Array, Case, Plan
from mconv.converters.cutter import CannotCut
from mconv.errors import MconvError
from mconv.results.checks import Check, DeviceCheck
from mconv.support.progress import Progress
from mconv.support.selection import Selection, StatedShape
from mconv.support.wording import counted
from mconv.workflows.reducing.commands import Command
from mconv.workflows.reducing.parts import Outline, Part
from mconv.workflows.retries import Retries

INPUTS_FILE = "inputs.npz"
MAX_ATTEMPTS = 80
_REVERSING_PRESET = "caffe"
_MIN_LIKENESS = 0.6  # of two messages with which a runtime refuses a model


@dataclass(frozen=True)
class Reproduction:
    """A part that has failed as the whole did, in its own `folder`."""

    part: Part
    folder: Path
    files: list[str]
    command: Command
    check: Check


class Attempts:
    """`best` is the last part that failed. `case` has the inputs of the target, on which the whole gave `check`."""

    def __init__(
        self,
        outline: Outline,
        plan: Plan,
        case: Case,
        check: Check,
        command: Command,
        scratch: Path,
        progress: Progress,
    ) -> None:
        self.outline, self.plan, self.case, self.check, self.command = outline, plan, case, check, command
        self.scratch, self.progress, self.source = scratch, progress, outline.sides[0]
        self.best: Reproduction | None = None
        self.retries = Retries(count=MAX_ATTEMPTS)
        self._tried: dict[Part, bool] = {}
        self._dynamic_shapes = self._shapes_as_read() if command.verb == "convert" else {}

    def fails(self, chosen: Sequence[int]) -> bool:
        part = self.outline.part(chosen)
        is_on_device = any(device.verdict == "different" for device in self.check.deciding_devices)
        if not any(point.may_differ or is_on_device for point in part.outputs) or _has_crossed_names(part):
            return False
        if part not in self._tried and not self.retries.is_spent:
            self.progress(f"trying a part of {counted(len(part.layer_names(0)), 'layer')}")
            self._tried[part] = self._attempt(part)
        return self._tried.get(part, False)

    def _attempt(self, part: Part) -> bool:
        folder = self.scratch / f"part-{self.retries.count}"
        folder.mkdir()
        found = self.retries.attempt(lambda: self._reproduction(part, folder), CannotCut, RunFailed)
        if not found or self.best:
            shutil.rmtree(self.best.folder if found and self.best else folder)
        self.best = found or self.best
        return bool(found)

    def _reproduction(self, part: Part, folder: Path) -> Reproduction | None:
        saved = [
            side.cutter.save(folder / f"{stem}{side.format.suffix}", *part.ports(at))
            for at, (stem, side) in enumerate(zip(("source", "target"), self.outline.sides))
        ]
        arrays = self._inputs(part)
        _save_arrays(folder / INPUTS_FILE, arrays)
        files = [*(path.name for paths in saved for path in paths), INPUTS_FILE]
        target = saved[1][0].name if len(saved) > 1 else self.command.target
        for arguments in self._arguments(part, arrays):
            command = replace(self.command, arguments=arguments, source=saved[0][0].name, target=target)
            check = command.run(folder, self.scratch / "converted")
            if check.verdict == "different" and self._is_same_fault(check, part):
                return Reproduction(part, folder, files, command, check)
        return None

    def _inputs(self, part: Part) -> dict[str, Array]:
        """What the source computes there. The model's own inputs are as they were before any preprocessing."""
        own = {port.name: array for port, array in zip(self.source.inputs, self.case)}
        names = [port.name for port in part.ports(0)[0]]
        inner = [name for name in names if name not in own]
        arrays = own | dict(zip(inner, self.source.values(inner)))
        return {name: arrays[name] for name in names}

    def _arguments(self, part: Part, arrays: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
        """For fixed sizes, and then for dynamic ones, as a conversion may go wrong only with those."""
        layers = {layer.name for layer in part.spans[0].layers}
        arguments = {
            "inputs": INPUTS_FILE if arrays else None,
            **self.command.arguments,
            "keep_float": sorted(self.command.keep_float & layers),
            **self._preprocessing(arrays),
        }
        fixed = {name: array.shape for name, array in arrays.items()}
        if not self.source.format.declares_ports:
            outputs = [port.name for port in part.ports(0)[1]]
            arguments |= {"input_shapes": _as_options(fixed), "output_tensors": outputs}
        yield arguments
        symbols: dict[str, str] = {}
        dynamic = {
            name: tuple(
                size if isinstance(read, int) else read if read == "?" else symbols.setdefault(read, f"S{len(symbols)}")
                for size, read in zip(shape, self._dynamic_shapes[name])
            )
            for name, shape in fixed.items()
            if len(self._dynamic_shapes.get(name, ())) == len(shape) > 0
        }
        if fixed | dynamic != fixed:
            yield arguments | {"input_shapes": _as_options(fixed | dynamic)}

    def _preprocessing(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        steps = {self.source.inputs[at].name: each for at, each in self.plan.preprocessing.items()}
        steps = {name: each for name, each in steps.items() if name in arrays}
        presets = {}
        if len({each.reverse for each in steps.values()}) > 1:  # only a preset reverses one input and not another
            presets = {name: [_REVERSING_PRESET] for name, each in steps.items() if each.reverse}
            steps = {name: each for name, each in steps.items() if not each.reverse}
        return {
            "preprocess": _as_options(presets),
            "mean": _as_options({name: each.mean for name, each in steps.items()}),
            "scale": _as_options({name: each.scale for name, each in steps.items()}),
            "reverse_channels": any(each.reverse for each in steps.values()),
        }

    def _shapes_as_read(self) -> dict[str, StatedShape]:
        """The shapes of the source's tensors with a batch axis, in which a string is a dynamic size."""
        model, batch = self.source.model, () if self.source.format.has_batch_axis else (1,)
        shapes = {port.name: (*batch, *(port.shape or ())) for port in model.inputs}
        if all(isinstance(size, int) for shape in shapes.values() for size in shape):
            return {}
        stated = {name: tuple(size if str(size).isalnum() else "?" for size in shape) for name, shape in shapes.items()}
        selection = Selection(stated, list(stated) if model.is_cut else (), model.outputs)
        try:
            reader = reader_of(model, selection)
            reader.read()
        except MconvError:
            return {}
        shapes |= {
            port.name: (*batch, *(port.shape or ())) for ports in reader.layer_outputs() for port in ports
        } | shapes
        return {found: shape for name, shape in shapes.items() if (found := self.source.cutter.tensor([name]))}

    def _is_same_fault(self, check: Check, part: Part) -> bool:
        before, now = _failed(self.check), _failed(check)
        if type(before) is not type(now):
            return False
        if now.outputs and not before.outputs:  # a wrong shape, say, on which a later layer stops the runtime
            return not self.plan.tolerance.is_loose and not any(point.is_guess for point in part.outputs)
        if now.outputs or before.outputs:
            return bool(now.outputs)
        (start, _, said), (other_start, _, other) = (each.reason.partition(": ") for each in (before, now))
        is_alike = difflib.SequenceMatcher(None, said, other, autojunk=False).ratio() >= _MIN_LIKENESS
        return is_alike and start.split()[:2] == other_start.split()[:2]


def _failed(check: Check) -> Check | DeviceCheck:
    return next((device for device in check.deciding_devices if device.verdict == "different"), check)


def _has_crossed_names(part: Part) -> bool:
    """Whether the check, which pairs ports by name first, would pair other tensors than the points do."""
    for points in (part.inputs, part.outputs):
        own = {point.ports[0].name for point in points}
        if any(point.ports[-1].name in own - {point.ports[0].name} for point in points):
            return True
    return False


def _as_options(numbers: Mapping[str, Sequence[object]]) -> list[str]:
    return [f"{name}={','.join(map(str, each))}" for name, each in numbers.items() if each]


def _save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """`np.savez` takes the names as keywords, and so cannot hold one such as "file"."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
