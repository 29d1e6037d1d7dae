"""Recurrent layers."""

from __future__ import annotations

from typing import Any

from mconv.converters.onnx.importer import Importer, SourceNode, reads
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.graph import Value, static_shape
from mconv.ir.idioms import unless_whole


@writes(ops.LSTM, ops.GRU, ops.RNN)
def write_recurrent(w: OnnxWriter, node: ops.Recurrent) -> None:
    b = w.b
    bias, states = node.bias, [node.initial_hidden]
    if isinstance(node, ops.LSTM):
        states.append(node.initial_cell)
    directions, rows, hidden = static_shape(node.recurrence.shape, "the shape of its weights")
    # ONNX adds a second bias, of which only the last block can matter.
    input_bias, recurrent_bias = b.slice(bias, 1, 0, rows), b.slice(bias, 1, rows, bias.shape[1])
    both = b.concat([input_bias, b.full((directions, rows - recurrent_bias.shape[1]), 0), recurrent_bias], 1)
    attrs: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": node.direction,
        "activations": [op.op_type for op in node.activations] * directions,
    }
    if node.clip:
        attrs["clip"] = float(node.clip)
    if node.linear_before_reset:
        attrs["linear_before_reset"] = 1
    lengths = b.cast(node.lengths, "int32") if node.lengths else None
    w.finish(node, node.op_type, node.x, node.weight, node.recurrence, both, lengths, *states, **attrs)


# Reading


_ACTIVATIONS: dict[str, type[ops.Unary]] = {"Sigmoid": ops.Sigmoid, "Tanh": ops.Tanh, "Relu": ops.Relu}
_RECURRENT: dict[str, type[ops.Recurrent]] = {"LSTM": ops.LSTM, "GRU": ops.GRU, "RNN": ops.RNN}


@reads("LSTM", "GRU", "RNN")
def read_recurrent(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    *others: Value | None,
) -> list[Value]:
    op.ignore("hidden_size")
    usual = tuple(activation.op_type for activation in _RECURRENT[op.type].activations)
    directions, rows, _ = static_shape(weights.shape, "the shape of its weights")
    activations, is_batch_first = op.get("activations", usual * directions), op.get("layout", 0)
    first = activations[: len(usual)]
    if not set(first) <= _ACTIVATIONS.keys() or activations[: len(first) * directions] != first * directions:
        raise Unsupported(f"mconv does not handle its activations {', '.join(activations)}")
    if any(peepholes and peepholes.splat_value() != 0 for peepholes in others[2:]):
        raise Unsupported("it has peepholes")
    hidden, cell, *_ = (*others, None, None)
    states = [hidden, cell] if op.type == "LSTM" else [hidden]
    if is_batch_first:
        x = b.transpose(x, (1, 0, 2))
        states = [b.transpose(state, (1, 0, 2)) if state else None for state in states]
    input_bias, recurrent_bias = b.split(bias or b.full((directions, 2 * rows), 0), 2, 1)
    attrs = {
        "activations": tuple(_ACTIVATIONS[name] for name in first),
        "clip": op.get("clip", 0.0),
        "linear_before_reset": bool(op.get("linear_before_reset", 0)),
    }
    # Only the candidate's two biases must stay apart.
    summed = rows // 3 * 2 if attrs["linear_before_reset"] else rows
    joined = b.concat(
        [
            b.slice(b.add(input_bias, recurrent_bias), 1, 0, summed),
            *(b.slice(part, 1, summed, rows) for part in (input_bias, recurrent_bias)),
        ],
        1,
    )
    direction = op.choice("direction", ("forward", "reverse", "bidirectional"), "forward")
    y, *last = b.node(
        ops.OPS[op.type],
        x,
        weights,
        recurrence,
        joined,
        unless_whole(lengths, x.shape[0]),
        *states,
        direction=direction,
        **attrs,
    )
    if is_batch_first:
        return [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)]
    return [y, *last]
