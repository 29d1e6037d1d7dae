"""What the checker is told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from mconv.results import Port
from mconv.selection import Preprocessing

Array: TypeAlias = NDArray[Any]
Case: TypeAlias = list[Array]
TIME_LIMIT_S = 900


@dataclass(frozen=True)
class ModelFile:
    """A model and the tensors to feed and to fetch, in the order of the plan.

    The last `states` inputs are fed from the last `states` outputs. With `is_cut`, the tensors need
    not be the model's own inputs and outputs. The format "chain" is `stages`, run one after another.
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
    stages: Sequence[Stage] = ()


@dataclass(frozen=True)
class Stage:
    """`feeds` has a constant or the name of a tensor of the chain for each input, and `names` names the outputs."""

    model: ModelFile
    feeds: Sequence[str | Array]
    names: Sequence[str]


@dataclass(frozen=True)
class InputSpec:
    """`table_rows` is set for integers that pick rows of a table."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    table_rows: int = 0


@dataclass(frozen=True)
class Tolerance:
    """`arithmetic` is fp32, fp16 or int8, and picks the measure and the limits that the user does not set."""

    arithmetic: str = "fp32"
    relative_error: float | None = None
    cosine: float | None = None


@dataclass
class Round:
    """Inputs, and the source's outputs for them. A model's state lasts through one sequence.

    `echoes` are the outputs for slightly changed inputs, where those have been asked for.
    """

    sequences: list[list[Case]]
    wanted: list[Case]
    echoes: list[list[Case]] | None = None

    @property
    def cases(self) -> list[Case]:
        return [case for sequence in self.sequences for case in sequence]


@dataclass(frozen=True)
class Plan:
    """Without a `target`, the check only finds inputs to which the source responds.

    `trials` has the inputs for each set of sizes. `detections` and `constants` are positions of outputs.
    """

    source: ModelFile
    target: ModelFile | None
    trials: Sequence[Sequence[InputSpec]]
    initial_states: Sequence[InputSpec] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    detections: frozenset[int] = frozenset()
    constants: frozenset[int] = frozenset()
    # By the position of an input: what the target does to it, and the source expects to have been done.
    preprocessing: Mapping[int, Preprocessing] = field(default_factory=dict)
    # The user's samples for the target, each with some or all of the inputs by position.
    given: Sequence[Mapping[int, Array]] = ()
    has_pictures: bool = False
    # Where set, the source is not run: these are its answers.
    stored: Sequence[Round] = ()
    seed: int = 0
    samples: int = 2
    top_k: int = 5
    time_limit: float = TIME_LIMIT_S
