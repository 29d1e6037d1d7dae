"""Runs an ncnn model one layer at a time, to measure how a device rounds in each and to replay that elsewhere.

The tensors pass between the processes as files in one folder.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from mconv.checker.runtimes.runner import Refused
from mconv.checker.specs import Array

# These get their feature masks from their neighbours, so their rounding counts as that of the next layer.
_FOLLOWERS = ("Split", "Noop", "DeepCopy")
_UNCONVERTED = 1  # as the type of an extraction


def _through_fp16(values: Array) -> Array:
    return values.astype("float16").astype("float32") if values.dtype == np.float32 else values


class Steps:
    """Blobs and layers go by their numbers. A step is a layer whose results were saved."""

    def __init__(self, net: Any, folder: Path) -> None:
        self.net, self.folder = net, folder
        self.layers = net.layers()
        self._producers = {top: layer for layer in self.layers for top in layer.tops}
        self._saved = {int(path.stem) for path in folder.glob("exact/*.npy")}

    def save_exact(self, fed: Mapping[int, Array], outputs: Sequence[int]) -> None:
        """Saves the inputs, and the float tensors that follow from them."""
        extractor, varying = self._extractor(fed), set(fed)
        extractor.set_light_mode(False)
        for blob, array in fed.items():
            self._save("exact", blob, array)
        needed = self._ancestors(outputs, fed)
        for layer in self.layers:
            if varying.isdisjoint(layer.bottoms) or needed.isdisjoint(layer.tops):
                continue
            varying.update(layer.tops)
            for top in layer.tops:
                code, mat = extractor.extract(top, _UNCONVERTED)
                is_float32 = not code and not mat.empty() and mat.elemsize == 4 * mat.elempack
                if is_float32 and top in needed and layer.type not in _FOLLOWERS:
                    self._save("exact", top, np.array(extractor.extract(top)[1]))

    def save_errors(self, kind: str) -> None:
        """Saves how far each layer is off when it gets exact inputs."""
        for step in self.steps():
            for top, result in self._run_step(step, {}).items():
                self._save(kind, top, result - self.load("exact", top))

    def save_storage_errors(self, kind: str) -> None:
        """Estimates in fp32 what storing inputs and results in fp16 does to each layer. It leaves the weights exact."""
        for step in self.steps():
            sources = self._nearest_saved(self.layers[step].bottoms)
            rounded = {blob: _through_fp16(self.load("exact", blob)) for blob in sources}
            for top, result in self._run_step(step, rounded).items():
                self._save(kind, top, _through_fp16(result) - self.load("exact", top))

    def steps(self) -> list[int]:
        return [number for number, layer in enumerate(self.layers) if layer.bottoms and self.results_of(number)]

    def results_of(self, step: int) -> list[int]:
        return [top for top in self.layers[step].tops if top in self._saved]

    def load(self, kind: str, blob: int) -> Array:
        return np.load(self.folder / kind / f"{blob}.npy", mmap_mode="r")

    def nbytes(self) -> int:
        """The size of all tensors of one run."""
        return sum(self.load("exact", blob).nbytes for blob in self._saved)

    def last_fractions(self, outputs: Sequence[int]) -> list[int]:
        """The outputs, or for whole numbers the scores that they were decided from, which show smaller errors."""
        found, waiting, seen = [], self._nearest_saved(outputs), set()
        while waiting:
            if (blob := waiting.pop()) in seen:
                continue
            seen.add(blob)
            values, bottoms = self.load("exact", blob), self._producers[blob].bottoms
            if bottoms and np.array_equal(values, np.round(values)):
                waiting += self._nearest_saved(bottoms)
            elif bottoms:
                found.append(blob)
        return sorted(found or self._nearest_saved(outputs))

    def replay(self, errors: Mapping[int, str], wanted: Sequence[int]) -> list[Array]:
        """The blobs `wanted`, when each step that `errors` lists adds its saved error of that kind."""
        changed: dict[int, Array] = {}
        for step in self.steps():
            if step in errors or not changed.keys().isdisjoint(self._nearest_saved(self.layers[step].bottoms)):
                for top, result in self._run_step(step, changed).items():
                    changed[top] = result + self.load(errors[step], top) if step in errors else result
        return [changed[blob] if blob in changed else self.load("exact", blob) for blob in wanted]

    def replay_one(self, step: int, kind: str, wanted: Sequence[int]) -> list[Array]:
        """As `replay` for a single step, but in one run."""
        inputs = [blob for blob in self._saved if not self._producers[blob].bottoms]
        fed = {blob: self.load("exact", blob) for blob in inputs}
        fed |= {top: self.load("exact", top) + self.load(kind, top) for top in self.results_of(step)}
        return self._run(fed, wanted)

    def _run_step(self, step: int, changed: Mapping[int, Array]) -> dict[int, Array]:
        sources = self._nearest_saved(self.layers[step].bottoms)
        fed = {blob: changed[blob] if blob in changed else self.load("exact", blob) for blob in sources}
        return dict(zip(self.results_of(step), self._run(fed, self.results_of(step))))

    def _run(self, fed: Mapping[int, Array], wanted: Sequence[int]) -> list[Array]:
        extractor, results = self._extractor(fed), []
        for blob in wanted:
            code, mat = extractor.extract(blob)
            if code or mat.empty():
                raise Refused(f'the layer "{self._producers[blob].name}" does not run by itself')
            results.append(np.array(mat))
        return results

    def _extractor(self, fed: Mapping[int, Array]) -> Any:
        extractor = self.net.create_extractor()
        for blob, values in fed.items():
            array = np.array(values, order="C")
            extractor.input(blob, ncnn.Mat(array).clone())
        return extractor

    def _nearest_saved(self, blobs: Sequence[int]) -> list[int]:
        return sorted(self._ancestors(blobs, self._saved) & self._saved)

    def _ancestors(self, blobs: Sequence[int], ends: Collection[int]) -> set[int]:
        found, waiting = set(), list(blobs)
        while waiting:
            if (blob := waiting.pop()) not in found:
                found.add(blob)
                if blob not in ends:
                    waiting += self._producers[blob].bottoms
        return found

    def _save(self, kind: str, blob: int, values: Array) -> None:
        (self.folder / kind).mkdir(exist_ok=True)
        np.save(self.folder / kind / f"{blob}.npy", values)
        self._saved.add(blob)
