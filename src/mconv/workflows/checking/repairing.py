"""Repairs an ncnn target that a device computes wrongly, by taking the layers at fault out of fp16."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from mconv.checker.devices import DeviceRun
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.specs import FP16_ARITHMETIC, FP16_STORAGE, Remedy
from mconv.support.progress import Progress
from mconv.support.scratch import temporary_folder

# Writes the target again, with these remedies for its layers on top of earlier ones. It gets the device's name too.
Protect: TypeAlias = Callable[[Mapping[str, Remedy], str], None]

# Each attempt starts from inputs on which the last one failed, and leaves less error than that one.
_STRICTNESS = (1, 4, 64)
_MAX_MEASURED_TWICE = 2**26  # bytes of tensors; an emulator takes a minute for more


class Repair:
    def __init__(self, protect: Protect, workers: Workers, progress: Progress) -> None:
        self._protect, self._workers, self._progress = protect, workers, progress
        self._attempts: dict[str, int] = {}

    def attempt(self, run: DeviceRun) -> bool:
        """Says whether it has changed the target, which must then be checked again."""
        device = run.device.name
        done = self._attempts.get(device, 0)
        if run.result.verdict != "different" or run.failing_case is None or done == len(_STRICTNESS):
            return False
        self._attempts[device] = done + 1
        self._progress(f"measuring the error of each layer on {device}")
        try:
            remedies = self._measure(run, _STRICTNESS[done])
        except RunFailed as failure:
            run.result.not_exercised.append(f"a repair, as {failure}")
            return False
        if remedies:
            self._workers.target.unload()
            self._protect(remedies, device)
        return bool(remedies)

    def _measure(self, run: DeviceRun, strictness: int) -> dict[str, Remedy]:
        on_device, here = run.plan.target, self._workers.target
        assert on_device
        in_fp32 = replace(on_device, device=None)
        with temporary_folder() as folder:
            here.call(in_fp32, "save_exact", run.failing_case, folder)
            run.worker.call(replace(on_device, configuration=FP16_ARITHMETIC), "save_errors", folder)
            if sum(path.stat().st_size for path in folder.glob("exact/*")) > _MAX_MEASURED_TWICE:
                here.call(in_fp32, "save_storage_errors", folder)
            else:
                run.worker.call(replace(on_device, configuration=FP16_STORAGE), "save_errors", folder)
            return here.call(in_fp32, "choose_remedies", folder, run.plan.tolerance, strictness)
