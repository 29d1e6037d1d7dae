"""LSTM, GRU and RNN over a sequence.

Inputs are x (steps, batch, features), W, R, one bias (directions, gates * hidden), optional lengths
and the optional initial states (directions, batch, hidden). Results are y (steps, directions, batch,
hidden) and the last states. Gates are in ONNX's order. A GRU with `linear_before_reset` has a fourth
bias block, for the recurrent half of its candidate.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mconv.errors import Unsupported
from mconv.ir.graph import Node, Value, static
from mconv.ir.ops.registry import Type, defines, expands

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
MAX_UNROLLED_STEPS = 512


def recurrent(b: Builder, op: str, *inputs: Value | None, **attrs: Any) -> list[Value]:
    defaults = {"direction": "forward", "activations": USUAL_ACTIVATIONS[op], "clip": 0.0, "linear_before_reset": False}
    return b.node(op, *inputs, **defaults | attrs)


def reorder_gates(b: Builder, weights: Value, order: list[int]) -> Value:
    """Reorders the equal blocks of axis 1."""
    blocks = b.reshape(weights, (weights.shape[0], len(order), -1))
    return b.reshape(b.gather(blocks, order, 1), weights.shape)


@defines("LSTM", "GRU", "RNN")
def infer_recurrent(b: Builder, node: Node) -> list[Type]:
    x, weights, recurrence = node.inputs[:3]
    if x.rank != 3:
        raise Unsupported(f"its input must be a sequence of vectors, but has the shape {list(x.shape)}")
    b.same_size(x.shape[2], weights.shape[2], "the size of its input and the size that its weights expect")
    state = (recurrence.shape[0], x.shape[1], recurrence.shape[2])
    for initial in filter(None, node.inputs[5:]):
        for pair in zip(initial.shape, state, strict=True):
            b.same_size(*pair, "the sizes of its state and of its weights")
    return [((x.shape[0], *state), x.dtype)] + [(state, x.dtype)] * (2 if node.op == "LSTM" else 1)


def step(
    b: Builder,
    op: str,
    attrs: dict[str, Any],
    fed: Value,
    recurrence: Value,
    extra_bias: Value | None,
    states: list[Value],
) -> list[Value]:
    """The next states, from the input's share of the gates (`fed`, bias included) and the last states."""

    def activate(index: int, value: Value) -> Value:
        return b.op(
            attrs["activations"][index], b.clip(value, -attrs["clip"], attrs["clip"]) if attrs["clip"] else value
        )

    hidden = states[0]
    if op == "GRU":
        size = hidden.shape[-1]
        fed_gates, fed_candidate = b.split(fed, [2 * size, size], -1)
        for_gates, for_candidate = b.split(recurrence, [2 * size, size], 0)
        update, reset = b.split(activate(0, b.add(fed_gates, b.op("Linear", hidden, for_gates, None))), 2, -1)
        if attrs["linear_before_reset"]:
            recalled = b.mul(reset, b.op("Linear", hidden, for_candidate, extra_bias))
        else:
            recalled = b.op("Linear", b.mul(reset, hidden), for_candidate, None)
        candidate = activate(1, b.add(fed_candidate, recalled))
        return [b.add(candidate, b.mul(update, b.sub(hidden, candidate)))]
    gates = b.add(fed, b.op("Linear", hidden, recurrence, None))
    if op == "RNN":
        return [activate(0, gates)]
    admit, emit, forget, candidate = b.split(gates, 4, -1)
    cell = b.add(b.mul(activate(0, forget), states[1]), b.mul(activate(0, admit), activate(1, candidate)))
    return [b.mul(activate(0, emit), b.op(attrs["activations"][2], cell)), cell]


@expands("LSTM", "GRU", "RNN")
def unroll(b: Builder, node: Node) -> list[Value]:
    steps = static(node.x.shape[0], "the length of a sequence whose steps are written out one by one")
    if steps > MAX_UNROLLED_STEPS:
        raise Unsupported(
            f"its {steps} steps would have to be written out one by one; the limit is {MAX_UNROLLED_STEPS}"
        )
    passes = [_unroll_direction(b, node, index, steps) for index in range(node.inputs[1].shape[0])]
    sequences, *states = zip(*passes)
    return [b.stack(sequences, 1), *(b.stack(state, 0) for state in states)]


def _unroll_direction(b: Builder, node: Node, index: int, steps: int) -> list[Value]:
    x, lengths = node.x, node.inputs[4]
    weights, recurrence, bias = (b.take(value, 0, index) for value in node.inputs[1:4])
    rows = weights.shape[0]
    fed = b.op("Linear", x, weights, b.slice(bias, 0, 0, rows))
    extra_bias = b.slice(bias, 0, rows, bias.shape[0]) if bias.shape[0] != rows else None
    states = [b.take(state, 0, index) if state else b.full(node.y.shape[2:], 0) for state in node.inputs[5:]]
    outputs = {}
    backwards = index == 1 or node.direction == "reverse"
    for time in reversed(range(steps)) if backwards else range(steps):
        new = step(b, node.op, node.attrs, b.take(fed, 0, time), recurrence, extra_bias, states)
        outputs[time] = new[0]
        if lengths:
            running = b.unsqueeze(b.apply("Greater", lengths, time), 1)
            outputs[time] = b.where(running, new[0], 0)
            new = [b.where(running, *pair) for pair in zip(new, states)]
        states = new
    return [b.stack([outputs[time] for time in range(steps)], 0), *states]
