"""Summaries of inner tensors, small enough to keep one for every layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mconv.checker.compare.measures import peak_of
from mconv.checker.specs import Array

_SAMPLE_SIZE = 16384


@dataclass(frozen=True)
class Sketch:
    """A tensor, made by `layer` from the tensors at the positions `parents` of the same trace.

    Tensors of equal size are sampled at the same places.
    """

    names: Sequence[str]
    layer: str
    kind: str
    parents: Sequence[int]
    shape: tuple[int, ...]
    dtype: str
    peak: float
    sample: Array

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def sketch(names: Sequence[str], layer: str, kind: str, parents: Sequence[int], values: Array) -> Sketch:
    flat = values.ravel().astype("float32", copy=False)
    places = np.random.default_rng(0).integers(0, flat.size, _SAMPLE_SIZE) if flat.size > _SAMPLE_SIZE else ...
    return Sketch(names, layer, kind, parents, values.shape, values.dtype.name, peak_of(values), flat[places].copy())
