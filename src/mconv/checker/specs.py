"""What the checker is told."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from mconv.results.conversions import Port
from mconv.support.precisions import coarsest
from mconv.support.selection import Preprocessing

Array: TypeAlias = NDArray[Any]
Case: TypeAlias = list[Array]
# A size: a number, an operator with two formulas, or "size" with the position of an input and an axis of it.
Formula: TypeAlias = "int | tuple[str, Formula, Formula]"
TIME_LIMIT_S = 900
# A runtime as its users have it, in float32. A target always runs so.
DEFAULTS = "with its default optimisations"
# The same on one thread, and with OpenVINO's own rounding of activations for compressed weights.
TIMED = "with its own options"
NO_SNIPPETS = "with SNIPPETS_MODE=DISABLE"
# On x86, ncnn's packed int8 depthwise kernel scales by an estimate of a reciprocal, which flips whole flat areas.
UNPACKED = "with use_packing_layout off"
# onnxruntime loses two or three digits where it adds up a large, flat image, or transforms a long signal.
EXACT_SUMS = "with InstanceNormalization and DFT in float64"
# Each runtime miscomputes some models under some options, so a source runs with these too before a target fails.
OTHER_CONFIGURATIONS = {
    "ir": (NO_SNIPPETS, DEFAULTS),
    "onnx": (EXACT_SUMS, DEFAULTS),
    "ncnn": (UNPACKED,),
    "tflite": (DEFAULTS,),
}
# For an ONNX source that onnxruntime does not run.
IN_OPENVINO = "in OpenVINO"
# ncnn on a device, with `use_fp16_arithmetic` off.
FP16_STORAGE = "fp16-storage"


@dataclass(frozen=True)
class Device:
    """Where ncnn runs with its default options: "arm" or "vulkan". `python` is another interpreter to do so in."""

    name: str
    python: Path | None = None


@dataclass(frozen=True)
class Draw:
    """A random op of the source. A model that lacks such ops takes its noise as the further `input`, in `shape`."""

    name: str
    is_normal: bool
    input: str = ""
    shape: tuple[Formula, ...] = ()


@dataclass(frozen=True)
class CarriedState:
    """An input that gets zeros at the start of a sequence, and then the model's own `output` of the step before."""

    input: Port
    output: str
    initial_shape: tuple[Formula, ...]
    # It has a layout of ncnn's own, so it must stay a Mat.
    is_opaque: bool = False


@dataclass(frozen=True)
class Budget:
    """What a job on a model may take, which follows from the size of the model and of its inputs."""

    seconds: int
    bytes: int


@dataclass(frozen=True)
class ModelFile:
    """A model and the tensors to feed and to fetch, in the order of the plan. Its runner feeds the `state`.

    With `is_cut`, the tensors need not be the model's own inputs and outputs. The format "chain" is `stages`, run
    one after another.
    """

    format: str
    path: Path
    weights: Path
    inputs: Sequence[Port] = ()
    outputs: Sequence[str] = ()
    state: Sequence[CarriedState] = ()
    is_cut: bool = False
    # The user asked for other input sizes than the file states.
    may_resize: bool = False
    stages: Sequence[Stage] = ()
    # A target is loaded as it lies on disk, as its user will. A source may be repaired first, as the readers do.
    may_repair: bool = True
    # Other settings of the runtime than the usual ones: one of `OTHER_CONFIGURATIONS`, or `FP16_STORAGE`.
    configuration: str = ""
    # If not 0, the seed with which an ONNX model's small weights are changed in their last digits.
    perturbed_weights: int = 0
    # For ncnn: the inputs come with a first axis that the model lacks, and whose samples it runs one by one.
    has_batch_axis: bool = False
    device: Device | None = None
    # Its random ops, in their order. They give fixed noise while it is checked.
    noise: Sequence[Draw] = ()
    # Further inputs, which always get the same array.
    fixed: Sequence[tuple[Port, Array]] = ()
    # By name, the ports that have their channels at this axis, where the plan has them last.
    channel_axes: Mapping[str, int] = field(default_factory=dict)
    # Its layers are so quick that waking further threads for each would take longer.
    is_small: bool = False
    budget: Budget | None = field(default=None, repr=False)  # it makes no other model of it

    @property
    def all_inputs(self) -> list[Port]:
        return [*self.inputs, *(port for port, _ in self.fixed), *(state.input for state in self.state)]

    @property
    def all_outputs(self) -> list[str]:
        return [*self.outputs, *(state.output for state in self.state)]


@dataclass(frozen=True)
class Stage:
    """`feeds` has a constant or the name of a tensor of the chain for each input, and `names` names the outputs."""

    model: ModelFile
    feeds: Sequence[str | Array]
    names: Sequence[str]


@dataclass(frozen=True)
class InputSpec:
    """An input at one set of sizes, with what the graph shows of its meaning."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # For integers that pick rows of a constant table: how many it has.
    table_rows: int = 0
    # For indices, lengths and counts: the lowest and the highest number that are valid.
    bounds: tuple[int, int] | None = None
    is_mask: bool = False
    # Numbers at which the model's behaviour changes, as it compares the input with constants.
    special_values: tuple[float, ...] = ()
    # The model also computes with it, so a switch needs other values besides the special ones.
    has_other_uses: bool = False
    # A float from which a size is computed, such as a speed. Rounding may change it, as long as the sizes stay.
    is_factor: bool = False
    # The least and the greatest value that the user feeds the target.
    stated_range: tuple[float, float] | None = None
    # That range is not the user's, but where a quantiser of the input ends.
    is_range_implied: bool = False

    @property
    def is_switch(self) -> bool:
        """One number that chooses between behaviours."""
        return bool(self.special_values) and math.prod(self.shape) == 1

    @property
    def is_continuous(self) -> bool:
        """Whether values close to a valid one are valid too, and mean nearly the same."""
        return not (self.is_mask or self.bounds) and ("float" in self.dtype or self.dtype in ("uint8", "int8"))


@dataclass(frozen=True)
class Tolerance:
    """`compute_precision` is fp32, fp16 or int8, and picks the measure and the limits that the user does not set."""

    compute_precision: str = "fp32"
    relative_error: float | None = None
    cosine: float | None = None
    # The target rounds where the source does not.
    is_added: bool = False

    @property
    def uses_cosine(self) -> bool:
        adds_int8 = self.compute_precision == "int8" and self.is_added
        return self.cosine is not None or (adds_int8 and self.relative_error is None)

    @property
    def is_noisy(self) -> bool:
        """Whether the source's own quantisers make noise as large as a small fault, and the target adds none."""
        return self.compute_precision == "int8" and not self.is_loose

    @property
    def is_loose(self) -> bool:
        """Whether the target may be much further off than rounding in the source's own arithmetic explains."""
        is_set = self.cosine is not None or self.relative_error is not None
        return is_set or self.compute_precision == "fp16" or self.is_added


@dataclass
class Round:
    """Inputs of one size and one range of values, and the source's outputs for them.

    A model's state lasts through one sequence. `perturbed` are the outputs for slightly changed
    inputs, as a reference stores them.
    """

    name: str
    sequences: list[list[Case]]
    wanted: list[Case] = field(default_factory=list)
    perturbed: list[list[Case]] = field(default_factory=list)

    @property
    def cases(self) -> list[Case]:
        return [case for sequence in self.sequences for case in sequence]


@dataclass(frozen=True)
class Branch:
    """An If of the source. `condition` names the tensor that decides it, where that can be fetched."""

    layer: str
    condition: str = ""


@dataclass(frozen=True)
class Choice:
    """An ArgMax or TopK of the source, which picks the `count` best of the tensor `scores` along `axis`."""

    scores: str
    axis: int
    count: int
    largest: bool
    # Its indices are themselves the output.
    is_output: bool
    # The output's axis with an entry for each pick. None where a layer after the choice mixes the entries.
    entry_axis: int | None = None
    # The ends of a clamp that gives the scores.
    clamps: tuple[float, ...] = ()


@dataclass(frozen=True)
class OutputSpec:
    """What the graph shows of an output."""

    # Rows of label, score and box, in no fixed order.
    is_detection: bool = False
    # Features, such as the result of a norm, whose largest entry means nothing.
    is_embedding: bool = False
    # It depends on no input's values.
    is_constant: bool = False
    # For a label: the positions of the float outputs that are computed with it.
    companions: frozenset[int] = frozenset()
    # The choices that it depends on.
    choices: tuple[Choice, ...] = ()
    # For a scalar, which has no scale of its own where it happens to be near 0: its spread over many inputs.
    scale: float = 0
    # In a decoder: the axis, counted from the end, with an entry for each new token or for each token so far.
    token_axis: int | None = None
    # The coarsest precision among its ancestors in the source, and the coarsest that the target adds to that.
    source_precision: str = "fp32"
    added_precision: str = "fp32"
    # How many of the source's weights before it have each precision, where a target of other origin may need that.
    weight_counts: Mapping[str, int] | None = None
    # If detections lie in several outputs: the positions of their labels, their scores, their boxes and their number.
    detection_parts: tuple[int, ...] = ()
    # The scale and the zero point, if it holds quantised values.
    quantization: tuple[float, int] | None = None


@dataclass(frozen=True)
class Generation:
    """Calls of a decoder, each with a number of new tokens. The first is the prompt, which may be padded."""

    name: str
    lengths: tuple[int, ...]
    padding: Literal["", "left", "right"] = ""
    batch: int = 1
    first_position: int = 0


@dataclass(frozen=True)
class Decoding:
    """How to feed a decoder. Inputs go by their positions, and formulas are over (batch, new tokens, cached tokens)."""

    generations: Sequence[Generation]
    shapes: Sequence[tuple[Formula, ...]]
    tokens: int
    positions: tuple[int, ...] = ()
    beams: int | None = None
    # Inputs for which only one value is valid.
    required_values: Mapping[int, Formula] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Without a `target`, the check only finds inputs to which the source responds.

    `trials` has the inputs for each set of sizes, the usual ones first. `outputs` goes with the source's.
    """

    source: ModelFile
    target: ModelFile | None
    trials: Sequence[Sequence[InputSpec]]
    outputs: Sequence[OutputSpec]
    # The shapes of the trial that is most like real use.
    realistic_shapes: Sequence[tuple[int, ...]] = ()
    # Larger sizes, for a source that refuses all of the trials.
    spare_trials: Sequence[Sequence[InputSpec]] = ()
    # The state that the source hides.
    initial_states: Sequence[InputSpec] = ()
    # Each side of a decoder gets its own caches back. A stored reference has that, but no `decoding`.
    is_decoder: bool = False
    decoding: Decoding | None = None
    # The position of a decoder's input that has 1 for each token and 0 for padding.
    padding_mask: int | None = None
    # The limits that the user has set, in the place of those that go with each output's precision.
    relative_error: float | None = None
    cosine: float | None = None
    # The share of the samples on which the best class must agree.
    min_top_1: float | None = None
    branches: Sequence[Branch] = ()
    # By the position of an input: what the target does to it, and the source expects to have been done.
    preprocessing: Mapping[int, Preprocessing] = field(default_factory=dict)
    # The user's samples for the target, each with some or all of the inputs by position.
    given: Sequence[Mapping[int, Array]] = ()
    has_images: bool = False
    # Where set, the source is not run: these are its answers.
    stored: Sequence[Round] = ()
    # The share by which the inputs of their perturbed outputs were changed.
    stored_perturbation: float = 0
    # What is known before anything runs: earlier checks, gaps in the inputs, and differences between the interfaces.
    exercised: Sequence[str] = ()
    not_exercised: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # The ranges of values that are tried in any case, if not all the usual ones.
    ranges: Sequence[tuple[float, float]] = ()
    # An earlier check has seen the outputs follow the inputs, so that a round may have a single sample.
    is_informative: bool = False
    seed: int = 0
    samples: int = 2
    # How many samples are worth their time, where the model and its outputs are small.
    cheap_samples: int = 1
    top_k: int = 5
    time_limit: float = TIME_LIMIT_S
    # If set, why nothing is run: it would take too much.
    over_limit: str = ""

    def tolerance_of(self, *outputs: OutputSpec) -> Tolerance:
        """The loosest that any of these outputs has."""
        added = coarsest(*(spec.added_precision for spec in outputs))
        precision = coarsest(added, *(spec.source_precision for spec in outputs))
        return Tolerance(precision, self.relative_error, self.cosine, added != "fp32")

    @property
    def tolerance(self) -> Tolerance:
        return self.tolerance_of(*self.outputs)

    @property
    def gives_labels(self) -> bool:
        return any(choice.is_output for spec in self.outputs for choice in spec.choices)

    def with_added_precision(self, precisions: Iterable[str]) -> Plan:
        """For a target that rounds each output to its entry of `precisions`."""
        pairs = zip(self.outputs, precisions)
        outputs = [replace(spec, added_precision=coarsest(spec.added_precision, added)) for spec, added in pairs]
        return replace(self, outputs=outputs)

    def with_source_in_openvino(self) -> Plan | None:
        source = self.source
        if source.format != "onnx" or source.configuration or source.noise:
            return None
        warning = f"onnxruntime does not run {source.path.name}, so OpenVINO's result for it is the reference"
        return replace(self, source=replace(source, configuration=IN_OPENVINO), warnings=[*self.warnings, warning])

    def without_outputs(self, names: Collection[str]) -> Plan:
        """The plan for a target that cannot show these outputs of the source."""
        kept = [at for at, name in enumerate(self.source.outputs) if name not in names]

        def picked(cases: list[Case]) -> list[Case]:
            return [[case[at] for at in kept] for case in cases]

        def renumbered(spec: OutputSpec) -> OutputSpec:
            return replace(spec, companions=frozenset(kept.index(at) for at in spec.companions if at in kept))

        return replace(
            self,
            source=replace(self.source, outputs=[self.source.outputs[at] for at in kept]),
            outputs=[renumbered(self.outputs[at]) for at in kept],
            stored=[
                replace(each, wanted=picked(each.wanted), perturbed=[*map(picked, each.perturbed)])
                for each in self.stored
            ],
        )
