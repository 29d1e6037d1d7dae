"""LSTM, GRU and RNN. A blob is (steps, features), and a state (directions, hidden)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.converters.ncnn import releases
from mconv.converters.ncnn.ops import int8, reads, writes
from mconv.converters.ncnn.ops.common import are_constants, choose, constants, filled_if_absent, weight, with_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.special_values import may_turn_special
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.idioms import is_zero
from mconv.ir.ops.recurrent import Direction, reorder_gates
from mconv.passes.loops.recurrent import as_loops

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_OPS: dict[str, type[ops.Recurrent]] = {"LSTM": ops.LSTM, "GRU": ops.GRU, "RNN": ops.RNN}
_DIRECTIONS: tuple[Direction, ...] = ("forward", "reverse", "bidirectional")
# Each of these swaps two gates, so it leads from ncnn's order to ONNX's and back.
_GATES = {"LSTM": [0, 2, 1, 3], "GRU": [1, 0, 2], "RNN": [0]}
_BIAS_ROWS = _GATES | {"GRU": [1, 0, 2, 3]}
# The side to which each gate is pulled to keep the state, and a pull that no gate resists and that fp16 holds.
_HOLDING_GATES, _SATURATED = {"LSTM": [-1, 0, 1, 0], "GRU": [1, 0, 0]}, 1000
_CLEARING_GATES = {"LSTM": [-1, 0, -1, 0], "GRU": [-1, -1, 0]}


def _reordered(b: Builder, kind: str, weights: Value, recurrence: Value, bias: Value) -> list[Value]:
    return [
        reorder_gates(b, weights, _GATES[kind]),
        reorder_gates(b, recurrence, _GATES[kind]),
        reorder_gates(b, bias, _BIAS_ROWS[kind]),
    ]


@reads("LSTM", "GRU", "RNN")
def read_recurrent(b: Builder, layer: Layer, x: Value, *given: Value) -> list[Value]:
    direction, count = choose(_DIRECTIONS, layer.direction, "direction"), 2 if layer.kind == "LSTM" else 1
    if len(given) not in (0, count):
        raise Unsupported(f"it cannot work with {len(given) + 1} inputs")
    int8.note_dynamic_quantization(b, layer)
    stored = int8.layer_weight(b, layer), int8.layer_weight(b, layer, "recurrence"), weight(b, layer, "bias")
    weights = _reordered(b, layer.kind, *stored)
    directions, x = weights[0].shape[0], b.transpose(with_rank(b, x, 2), (1, 0, 2))
    widths = (layer.num_output, layer.params.get("hidden_size", 0))[:count]
    states: list[Value | None] = [None] * count
    if given:
        states = [b.reshape(state, (directions, 1, width)) for state, width in zip(given, widths)]
    if "projection" in layer.weights:
        initial = [filled_if_absent(b, state, (directions, 1, width), 0) for state, width in zip(states, widths)]
        y, *last = _projected(b, x, [*weights, weight(b, layer, "projection")], initial, direction)
    else:
        op = _OPS[layer.kind]
        inputs: list[Any] = [x, *weights, None, *states]
        y, *last = b.node(
            op, *inputs, direction=direction, activations=op.activations, linear_before_reset=op is ops.GRU
        )
    return [
        b.reshape(y, (1, x.shape[0], directions * layer.num_output)),
        *(b.reshape(state, (1, directions, -1)) for state in last),
    ]


def _projected(b: Builder, x: Value, weights: list[Value], states: list[Value], direction: Direction) -> list[Value]:
    """An LSTM that projects its hidden state, as a loop: ONNX's LSTM has no projection."""
    weight, recurrence, bias, projection = weights
    lstm = ops.LSTM(x, weight, recurrence, bias, None, states[0], states[1], direction=direction)
    variants = [
        lstm.own_variant(b)._replace(projection=b.take(projection, 0, index))
        for index in range(2 if direction == "bidirectional" else 1)
    ]
    return as_loops(b, lstm, variants)


@writes(ops.LSTM, ops.GRU, ops.RNN)
def write_recurrent(w: NcnnWriter, node: ops.Recurrent) -> Rewritten:
    b, x, states = w.b, node.x, node.initial_states()
    weights, recurrence, bias = node.weight, node.recurrence, node.bias
    is_standard = (
        node.activations == type(node).activations
        and not node.clip
        and node.linear_before_reset == (isinstance(node, ops.GRU))
    )
    if not is_standard or not are_constants([weights, recurrence, bias]):
        return w.expand(node)
    if x.shape[1] != 1:
        if isinstance(x.shape[0], int) and dims.at_most(x.shape[0], x.shape[1]):  # few steps, each a matrix product
            return w.expand(node)
        if _can_be_reset(w, node) and (dims.is_static(x.shape) or w.profile.may_use(releases.SHAPE_EXPRESSIONS)):
            return _one_after_another(b, node)
        return _each_sequence(b, node) if isinstance(x.shape[1], int) else w.expand(node)
    if node.lengths:
        return _with_lengths(b, node)
    steps, directions, _, hidden = node.y.shape
    blobs = [w.blob(x, (steps, x.shape[2]))]
    if any(state and (state.const is None or np.any(state.array())) for state in states):
        blobs += [w.blob(filled_if_absent(b, state, (directions, hidden), 0), (directions, hidden)) for state in states]
    arrays = constants(
        **dict(zip(("weight", "recurrence", "bias"), _reordered(b, node.op_type, weights, recurrence, bias)))
    )
    params = {
        "num_output": hidden,
        "weight_data_size": arrays["weight"].size,
        "direction": _DIRECTIONS.index(node.direction),
    }
    w.finish(node, node.op_type, blobs, (steps, directions * hidden), arrays, **params)
    last_states = node.outputs[1:]
    if any(state.consumers for state in last_states):  # ncnn gives all of them or none
        for state in last_states:
            w.bind(state, w.add_output((directions, hidden)))
    return None


def _starts_at_zero(node: ops.Recurrent) -> bool:
    return all(state is None or is_zero(state) for state in node.initial_states())


def _can_be_reset(w: NcnnWriter, node: ops.Recurrent) -> bool:
    needs_cell = any(cell.consumers for cell in node.outputs[2:])
    if node.op_type not in _CLEARING_GATES or not _starts_at_zero(node) or node.lengths or needs_cell:
        return False
    # No gate clears a NaN, so it would reach the other sequences. What leads to a layer in a body is not known.
    return node in w.nodes and not may_turn_special(w.graph, node.x)


def _one_after_another(b: Builder, node: ops.Recurrent) -> list[Value]:
    """The sequences of a batch as one. After each comes a step in which a further feature clears the state."""
    (steps, directions, batch, hidden), features = node.y.shape, node.x.shape[2]
    pulls = np.repeat(_CLEARING_GATES[node.op_type], static(hidden, "the size of its state"))
    # The feature cancels the bias, so that a GRU's new state is 0.
    column = b.sub(pulls * _SATURATED, b.slice(node.bias, 1, 0, len(pulls)))
    weights = b.concat([node.weight, b.unsqueeze(column, 2)], 2)
    x = b.pad(b.transpose(node.x, (1, 0, 2)), ((0, 1), (0, 0)))
    x = b.concat([x, b.pad(b.full((batch, steps, 1), 0), ((0, 1), (0, 0)), value=1)], 2)
    inputs = [b.reshape(x, (batch * (steps + 1), 1, features + 1)), weights, node.recurrence, node.bias]
    y, *last = b.insert(node.with_inputs(inputs + [None] * (len(node.inputs) - len(inputs))))
    y = b.transpose(b.slice(b.reshape(y, (batch, steps + 1, directions, hidden)), 1, 0, steps), (1, 2, 0, 3))
    ends = [0 if node.is_backwards(index) else steps - 1 for index in range(static(directions, "its directions"))]
    return [y, b.stack([b.take(b.take(y, 1, index), 0, end) for index, end in enumerate(ends)], 0), *last[1:]]


def _each_sequence(b: Builder, node: ops.Recurrent) -> list[Value]:
    count = static(node.x.shape[1], "the batch of a recurrent layer")
    columns = [
        [value] * count if value is None or axis is None else b.split(value, count, axis)
        for value, axis in zip(node.inputs, map(node.batch_axis, range(len(node.inputs))))
    ]
    sequences, *states = zip(*(b.insert(node.with_inputs(inputs)) for inputs in zip(*columns)))
    return [b.concat(sequences, 2), *(b.concat(parts, 1) for parts in states)]


def _with_lengths(b: Builder, node: ops.Recurrent) -> list[Value]:
    """One sequence that ends early. A further feature, which is 1 past its end, makes the gates keep the state."""
    assert node.lengths
    steps, directions, _, hidden = node.y.shape
    initial = node.initial_hidden
    loses_start = isinstance(node, ops.LSTM) and node.direction != "forward" and not _starts_at_zero(node)
    if isinstance(node, ops.RNN) or loses_start:
        return node.expand(b)
    places, length = b.reshape(b.iota(steps, "int64"), (steps, 1, 1)), b.cast(node.lengths, "int64")
    is_past = b.cast(b.op(ops.GreaterOrEqual, places, length), "float32")
    pulls = np.repeat(_HOLDING_GATES[node.op_type], static(hidden, "the size of its state"))
    column = b.full((directions, len(pulls), 1), _SATURATED)
    weights = b.concat([node.weight, b.mul(column, pulls[:, None])], 2)
    x = b.concat([b.mul(node.x, b.sub(1, is_past)), is_past], 2)
    y, last, *cell = b.insert(node.with_inputs([x, weights, node.recurrence, node.bias, None, *node.initial_states()]))
    if cell and node.direction != "reverse":  # an LSTM keeps its cell, but its output moves on
        history = b.concat([b.slice(initial, 0, 0, 1) if initial else b.full((1, 1, hidden), 0), b.take(y, 1, 0)], 0)
        is_last = b.op(ops.Equal, b.reshape(b.iota(steps + 1, "int64"), (steps + 1, 1, 1)), length)
        forward = b.reduce(ops.ReduceSum, b.mul(history, b.cast(is_last, "float32")), [0])
        last = b.concat([forward, b.slice(last, 0, 1, directions)], 0)
    return [b.mul(y, b.unsqueeze(b.sub(1, is_past), 1)), last, *cell]
