"""What the simulation of fp16 is told about the layers of an ncnn model, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

from mconv.checker.specs import Array, Case, Tolerance

FP16_MAX = 65504
# The simulation errs on the safe side, by up to this factor. Only a greater excess shows that a phone fails.
DOUBT = 2.5
Activation: TypeAlias = Literal["", "relu", "sigmoid"]


class Mode(IntEnum):
    """How a layer runs on a phone. Each is more exact than the one before, and slower."""

    FP16 = 0
    NO_WINOGRAD = 1  # all in fp16, but with plain sums of products
    FP32_ARITHMETIC = 2  # on blobs and weights in fp16
    FP32 = 3


class Weights(NamedTuple):
    """The squares of a layer's weights and biases, for channels along `axis` of its blobs."""

    axis: int
    # The sum for each output channel, and each input channel's share of all. A depthwise layer has no shares.
    rows: Array
    shares: Array | None
    biases: Array
    # The file holds them in fp16 already.
    are_exact: bool


@dataclass(frozen=True)
class LayerSpec:
    """`kind` says where its errors come from, apart from the rounding of its inputs and its results.

    A "move" gives elements of its inputs, and a "fork" does not even round them. A "function" is approximated.
    A "product" and a "sum" add up `terms` numbers for each element. A "block" is attention or a recurrent layer.
    """

    kind: Literal["fork", "move", "exact", "function", "product", "sum", "block"]
    mode: Mode = Mode.FP16
    terms: int = 0
    weights: Weights | None = None
    # The size of the tiles of Winograd's method on ARM, if it is used.
    winograd: int = 0
    activation: Activation = ""
    fault: Literal["", "odd areas", "odd volumes", "last columns", "nearest", "linear"] = ""
    gives_probabilities: bool = False
    normalizes: bool = False
    # It rounds to whole numbers, which is also how a comparison is written.
    may_decide: bool = False
    # Its first input is int32.
    takes_integers: bool = False


class Output(NamedTuple):
    tolerance: Tolerance
    is_detection: bool


class Peak(NamedTuple):
    """The largest number in a layer's result: the least of that in the model's own ranges, and the greatest in any."""

    least: float
    greatest: float


@dataclass(frozen=True)
class Request:
    """Each of the `inputs` is a sequence of steps, of which the last is simulated.

    With `silence`, they are growing ranges of values, of which the model is meant for only some. The `usual` ones are
    tried even so, but nothing is slowed down for them.
    """

    layers: Sequence[LayerSpec]
    inputs: Sequence[Sequence[Case]]
    outputs: Sequence[Output]
    silence: Case | None = None
    greatest_responses: Sequence[float] = ()
    usual: Sequence[int] = ()
    are_generated: bool = False
    may_rescale: bool = False
    may_repair: bool = False


@dataclass(frozen=True)
class Answer:
    """If something overflows and may be rescaled, there are only the `peaks`. Layers go by their names."""

    are_meant: Sequence[bool]
    peaks: Mapping[str, Peak] = field(default_factory=dict)
    # By the position of an input, the error of each output in units of its limit, once the remedies are in place.
    errors: Mapping[int, Sequence[float]] = field(default_factory=dict)
    remedies: Mapping[str, Mode] = field(default_factory=dict)
    worst_layers: Sequence[str] = ()
    share_without_fp16: float = 0
