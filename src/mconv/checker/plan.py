"""What the checker is told."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from mconv.results import Port

Array: TypeAlias = NDArray[Any]
Case: TypeAlias = list[Array]


@dataclass(frozen=True)
class ModelFile:
    """A model and the tensors to feed and to fetch, in the order of the plan.

    The last `states` inputs are fed from the last `states` outputs. With `is_cut`, the tensors need
    not be the model's own inputs and outputs.
    """

    format: str
    path: Path
    weights: Path
    inputs: Sequence[Port] = ()
    outputs: Sequence[str] = ()
    states: int = 0
    is_cut: bool = False
    # The user asked for other input sizes than the file states.
    may_resize: bool = False


@dataclass(frozen=True)
class InputSpec:
    """`table_rows` is set for integers that pick rows of a table."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    table_rows: int = 0


@dataclass(frozen=True)
class Plan:
    """`trials` has the inputs for each set of sizes. `detections` and `constants` are positions of outputs."""

    source: ModelFile
    target: ModelFile
    trials: Sequence[Sequence[InputSpec]]
    initial_states: Sequence[InputSpec] = ()
    arithmetic: str = "fp32"  # or fp16 or int8: how closely the two can agree
    detections: frozenset[int] = frozenset()
    constants: frozenset[int] = frozenset()
