"""LSTM, GRU and RNN over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from mconv.errors import Mismatch, Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, Weight, static
from mconv.ir.node import Node, Type
from mconv.ir.ops.activations import Sigmoid
from mconv.ir.ops.elementwise import Unary
from mconv.ir.ops.linear import Linear
from mconv.ir.ops.logic import Greater
from mconv.ir.ops.unary import Tanh

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activations: TypeAlias = tuple[type[Unary], ...]

MAX_UNROLLED_STEPS = 512
_BATCH_AXES = {"x": 1, "lengths": 0, "initial_hidden": 1, "initial_cell": 1}


class Variant(NamedTuple):
    """What one direction of a layer computes in a step. Only the plainest variants are ops, and the others loops.

    An LSTM may have `peepholes` from the cell to its first three gates, a forget gate that `is_coupled` to the input
    gate, a limit `cell_clip` on the size of its cell, and a `projection` of its hidden state.
    """

    activations: Sequence[Callable[[Value], Value]]
    peepholes: Value | None = None
    is_coupled: bool = False
    projection: Value | None = None
    cell_clip: float = 0


class Recurrent(Node, abstract=True):
    """A recurrent layer over x (steps, batch, features), with its gates in ONNX's order.

    There is one bias (directions, gates * hidden), and states are (directions, batch, hidden). The results are
    y (steps, directions, batch, hidden) and the last states. A `clip` of 0 means none.
    """

    x: Value
    weight: Weight
    recurrence: Weight
    bias: Value
    lengths: Value | None = None
    initial_hidden: Value | None = None
    _: KW_ONLY
    direction: Direction = "forward"
    activations: Activations
    clip: float = 0.0
    linear_before_reset: bool = False

    needs_elements = True

    def initial_states(self) -> list[Value | None]:
        return [self.initial_hidden]

    def infer(self, b: Builder) -> list[Type]:
        x = self.x
        if x.rank != 3:
            raise Mismatch(f"its input must be a sequence of vectors, but has the shape {list(x.shape)}")
        b.same_size(x.shape[2], self.weight.shape[2], "the size of its input and the size that its weights expect")
        state = (self.recurrence.shape[0], x.shape[1], self.recurrence.shape[2])
        for initial in filter(None, self.initial_states()):
            for pair in zip(initial.shape, state, strict=True):
                b.same_size(*pair, "the sizes of its state and of its weights")
        return [((x.shape[0], *state), x.dtype), *((state, x.dtype) for _ in self.initial_states())]

    def step(
        self, b: Builder, variant: Variant, fed: Value, recurrence: Value, extra_bias: Value | None, states: list[Value]
    ) -> list[Value]:
        """The next states, from the input's share of the gates (`fed`, bias included) and the last states."""
        raise NotImplementedError

    def _activate(self, b: Builder, variant: Variant, index: int, x: Value) -> Value:
        return variant.activations[index](b.clip(x, -self.clip, self.clip) if self.clip else x)

    def own_variant(self, b: Builder) -> Variant:
        return Variant([partial(b.op, activation) for activation in self.activations])

    def prepare(self, b: Builder, direction: int) -> tuple[Value, Value, Value | None]:
        """For one direction: the input's share of the gates at all steps, the recurrence and its own bias."""
        weight, recurrence, bias = (b.take(value, 0, direction) for value in (self.weight, self.recurrence, self.bias))
        rows = weight.shape[0]
        extra_bias = b.slice(bias, 0, rows, bias.shape[0]) if bias.shape[0] != rows else None
        return b.op(Linear, self.x, weight, b.slice(bias, 0, 0, rows)), recurrence, extra_bias

    def first_states(self, b: Builder, direction: int) -> list[Value]:
        shape = self.x.shape[1], self.recurrence.shape[2]
        return [b.take(state, 0, direction) if state else b.full(shape, 0) for state in self.initial_states()]

    def is_backwards(self, direction: int) -> bool:
        return direction == 1 or self.direction == "reverse"

    def expand(self, b: Builder) -> list[Value]:
        """Unrolls the steps."""
        steps = static(self.x.shape[0], "the length of a sequence whose steps are written out one by one")
        if not steps:
            raise Unsupported("its sequence is empty, so there are no steps to write out")
        if steps > MAX_UNROLLED_STEPS:
            raise Unsupported(
                f"its {steps} steps would have to be written out one by one; the limit is {MAX_UNROLLED_STEPS}"
            )
        directions = static(self.weight.shape[0], "the number of directions")
        sequences, *states = zip(*(self._unroll(b, index, steps) for index in range(directions)))
        return [b.stack(sequences, 1), *(b.stack(state, 0) for state in states)]

    def _unroll(self, b: Builder, direction: int, steps: int) -> list[Value]:
        fed, recurrence, extra_bias = self.prepare(b, direction)
        rows = b.split(fed, steps, 0)  # one layer, where a slice for each step would be many
        states, outputs = self.first_states(b, direction), {}
        for time in reversed(range(steps)) if self.is_backwards(direction) else range(steps):
            new = self.step(b, self.own_variant(b), b.squeeze(rows[time], 0), recurrence, extra_bias, states)
            outputs[time], states = within_lengths(b, self.lengths, b.const(time, "int64"), new, states)
        return [b.stack([outputs[time] for time in range(steps)], 0), *states]

    def batch_axis(self, slot: int) -> int | None:
        """The axis of an input along which the sequences lie. None for a weight."""
        return _BATCH_AXES.get(self.signature.input_at(slot).name)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        if self.batch_axis(slot) != axis:
            return None
        return 2 if index == 0 else 1

    def multiplications(self) -> Dim:
        per_step = dims.product(self.weight.shape) + dims.product(self.recurrence.shape)
        return dims.product(self.x.shape[:-1]) * per_step


class LSTM(Recurrent):
    """A long short-term memory, with the gates input, output, forget and cell."""

    initial_cell: Value | None = None
    _: KW_ONLY
    activations: Activations = (Sigmoid, Tanh, Tanh)

    def initial_states(self) -> list[Value | None]:
        return [self.initial_hidden, self.initial_cell]

    def step(
        self, b: Builder, variant: Variant, fed: Value, recurrence: Value, extra_bias: Value | None, states: list[Value]
    ) -> list[Value]:
        hidden, cell = states
        input_gate, output_gate, forget_gate, candidate = b.split(b.add(fed, b.op(Linear, hidden, recurrence)), 4, -1)
        if variant.peepholes:
            to_input, to_output, to_forget = b.split(variant.peepholes, 3, 0)
            input_gate, forget_gate = (
                b.add(input_gate, b.mul(to_input, cell)),
                b.add(forget_gate, b.mul(to_forget, cell)),
            )
        taken = self._activate(b, variant, 0, input_gate)
        kept = b.sub(1, taken) if variant.is_coupled else self._activate(b, variant, 0, forget_gate)
        cell = b.add(b.mul(kept, cell), b.mul(taken, self._activate(b, variant, 1, candidate)))
        if variant.cell_clip:
            cell = b.clip(cell, -variant.cell_clip, variant.cell_clip)
        if variant.peepholes:
            output_gate = b.add(output_gate, b.mul(to_output, cell))
        hidden = b.mul(self._activate(b, variant, 0, output_gate), variant.activations[2](cell))
        return [b.op(Linear, hidden, variant.projection) if variant.projection else hidden, cell]


class GRU(Recurrent):
    """A gated recurrent unit, with the gates update, reset and hidden.

    With `linear_before_reset`, its bias has a fourth block, for the recurrent half of the hidden gate.
    """

    _: KW_ONLY
    activations: Activations = (Sigmoid, Tanh)

    def step(
        self, b: Builder, variant: Variant, fed: Value, recurrence: Value, extra_bias: Value | None, states: list[Value]
    ) -> list[Value]:
        (hidden,) = states
        size = hidden.shape[-1]
        fed_gates, fed_candidate = b.split(fed, [2 * size, size], -1)
        for_gates, for_candidate = b.split(recurrence, [2 * size, size], 0)
        update, reset = b.split(self._activate(b, variant, 0, b.add(fed_gates, b.op(Linear, hidden, for_gates))), 2, -1)
        if self.linear_before_reset:
            recurrent_part = b.mul(reset, b.op(Linear, hidden, for_candidate, extra_bias))
        else:
            recurrent_part = b.op(Linear, b.mul(reset, hidden), for_candidate)
        candidate = self._activate(b, variant, 1, b.add(fed_candidate, recurrent_part))
        return [b.add(candidate, b.mul(update, b.sub(hidden, candidate)))]


class RNN(Recurrent):
    """A plain recurrent layer, with one gate."""

    _: KW_ONLY
    activations: Activations = (Tanh,)

    def step(
        self, b: Builder, variant: Variant, fed: Value, recurrence: Value, extra_bias: Value | None, states: list[Value]
    ) -> list[Value]:
        return [self._activate(b, variant, 0, b.add(fed, b.op(Linear, states[0], recurrence)))]


def within_lengths(
    b: Builder, lengths: Value | None, time: Value, new: list[Value], old: list[Value]
) -> tuple[Value, list[Value]]:
    """The output and the states of a step. A sequence that has ended gives 0 and keeps its states."""
    if lengths is None:
        return new[0], new
    is_running = b.unsqueeze(b.op(Greater, lengths, b.cast(time, lengths.dtype)), 1)
    return b.where(is_running, new[0], 0), [b.where(is_running, *pair) for pair in zip(new, old)]


def reorder_gates(b: Builder, weights: Value, order: list[int]) -> Value:
    """Reorders the equal blocks of axis 1."""
    blocks = b.reshape(weights, (weights.shape[0], len(order), -1))
    return b.reshape(b.gather(blocks, order, 1), weights.shape)
