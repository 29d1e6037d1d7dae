"""LSTM, GRU and RNN. A blob is (steps, features), and a state (directions, hidden)."""

from __future__ import annotations

from typing import Any

import numpy as np

from mconv.converters.ncnn.ops import int8
from mconv.converters.ncnn.ops.common import choose, filled_if_absent, weight, with_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.reader import reads
from mconv.converters.ncnn.writer import NcnnWriter, are_constants, constants, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.control import loop
from mconv.ir.ops.recurrent import Direction, reorder_gates

_OPS: dict[str, type[ops.Recurrent]] = {"LSTM": ops.LSTM, "GRU": ops.GRU, "RNN": ops.RNN}
_DIRECTIONS: tuple[Direction, ...] = ("forward", "reverse", "bidirectional")
# Each of these swaps two gates, so it leads from ncnn's order to ONNX's and back.
_GATES = {"LSTM": [0, 2, 1, 3], "GRU": [1, 0, 2], "RNN": [0]}
_BIAS_ROWS = _GATES | {"GRU": [1, 0, 2, 3]}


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


def _projected(b: Builder, x: Value, weights: list[Value], states: list[Value], direction: str) -> list[Value]:
    """An LSTM that projects its hidden state, as a loop: ONNX's LSTM has no projection."""
    lstm = ops.LSTM(x, *weights[:3])

    def body(inputs: list[Value]) -> list[Value]:
        time, hidden, cell, projected_input, recurrence, projection = inputs
        hidden, cell = lstm.step(b, b.gather(projected_input, time, 0), recurrence, None, [hidden, cell])
        hidden = b.op(ops.Linear, hidden, projection, None)
        return [b.const(True), hidden, cell, hidden]

    passes = []
    for index in range(2 if direction == "bidirectional" else 1):
        input_weight, recurrence, bias, projection, *initial = (b.take(value, 0, index) for value in weights + states)
        backwards = index == 1 or direction == "reverse"
        projected_input = b.op(ops.Linear, b.flip(x, 0) if backwards else x, input_weight, bias)
        *last, y = loop(b, x.shape[0], None, initial, [projected_input, recurrence, projection], body)
        passes.append([b.flip(y, 0) if backwards else y, *last])
    outputs, *last_states = zip(*passes)
    return [b.stack(outputs, 1), *(b.stack(parts, 0) for parts in last_states)]


@writes(ops.LSTM, ops.GRU, ops.RNN)
def write_recurrent(w: NcnnWriter, node: ops.Recurrent) -> Rewritten:
    b, x, states = w.b, node.x, node.initial_states()
    weights, recurrence, bias = node.weight, node.recurrence, node.bias
    is_standard = (
        node.activations == type(node).activations
        and not node.clip
        and node.linear_before_reset == (isinstance(node, ops.GRU))
    )
    if not is_standard or node.lengths or x.shape[1] != 1 or not are_constants([weights, recurrence, bias]):
        return w.expand(node)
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
    if any(w.uses[state] for state in last_states):  # ncnn gives all of them or none
        for state in last_states:
            w.bind(state, w.add_output((directions, hidden)))
    return None
