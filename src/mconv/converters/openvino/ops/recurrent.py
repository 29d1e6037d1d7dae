"""Recurrent cells and sequences. OpenVINO puts the batch first, and orders LSTM gates f, i, c, o."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.idioms import unless_whole
from mconv.ir.ops.recurrent import reorder_gates
from mconv.passes.loops.recurrent import as_loops

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_OPS: dict[str, type[ops.Recurrent]] = {"lstm": ops.LSTM, "gru": ops.GRU, "rnn": ops.RNN}
_ACTIVATIONS = {"sigmoid": ops.Sigmoid, "tanh": ops.Tanh, "relu": ops.Relu}
_LIMITS = "ncnn: a fixed length, unless it has one sequence, the usual activations and, for GRU, linear_before_reset"


def _attributes(layer: Layer, op: type[ops.Recurrent]) -> dict[str, Any]:
    activations = tuple(name.strip().lower() for name in layer.string("activations", "").split(",") if name.strip())
    if not set(activations) <= _ACTIVATIONS.keys() or len(activations) not in (0, len(op.activations)):
        raise Unsupported(f'mconv does not handle its activations="{layer.string("activations")}"')
    if layer.flag("input_forget", False):
        raise Unsupported("mconv does not handle input_forget")
    return {
        "activations": tuple(_ACTIVATIONS[name] for name in activations) or op.activations,
        "clip": layer.number("clip", 0),
        "linear_before_reset": layer.flag("linear_before_reset", False),
        "direction": layer.choice("direction", ("forward", "reverse", "bidirectional"), "forward"),
    }


def _recurrent_op(
    b: Builder, layer: Layer, x: Value, states: list[Value], lengths: Value | None, weights: list[Value]
) -> list[Value]:
    op = _OPS[layer.kind.removesuffix("cell").removesuffix("sequence")]
    if len(weights) < 3:
        raise Unsupported("it lacks some of its inputs")
    if any(peepholes.const is None or np.any(peepholes.array()) for peepholes in weights[3:]):
        raise Unsupported("it has peepholes")
    if op is ops.LSTM:
        order = layer.choice("weights_format", ("fico", "icof", "ifco", "ifoc", "iofc"), "fico")
        weights = [reorder_gates(b, value, [*map(order.index, "iofc")]) for value in weights[:3]]
    inputs: list[Any] = [x, *weights[:3], lengths, *states]
    return b.node(op, *inputs, **_attributes(layer, op))


@reads("LSTMCell", "GRUCell", "RNNCell", limits="no peepholes")
def read_cell(b: Builder, layer: Layer, x: Value, *others: Value) -> list[Value]:
    count = 2 if layer.kind == "lstmcell" else 1
    x, *rest = [b.unsqueeze(value, 0) for value in (x, *others)]
    return [b.squeeze(state, 0) for state in _recurrent_op(b, layer, x, rest[:count], None, rest[count:])[1:]]


@reads("LSTMSequence", "GRUSequence", "RNNSequence", limits=_LIMITS)
def read_sequence(b: Builder, layer: Layer, x: Value, *others: Value) -> list[Value]:
    count = 2 if layer.kind == "lstmsequence" else 1
    states, lengths = [b.transpose(state, (1, 0, 2)) for state in others[:count]], others[count]
    y, *last = _recurrent_op(
        b, layer, b.transpose(x, (1, 0, 2)), states, unless_whole(lengths, x.shape[1]), list(others[count + 1 :])
    )
    return [b.transpose(y, (2, 1, 0, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)]


# Writing


@writes(ops.LSTM, ops.GRU, ops.RNN)
def write_sequence(w: OpenVinoWriter, node: ops.Recurrent) -> list[Value]:
    b, x = w.b, node.x
    length, directions, batch, hidden = node.y.shape
    is_dynamic = not (isinstance(length, int) and isinstance(batch, int))
    if node.lengths and is_dynamic and w.profile.has(quirks.DYNAMIC_SEQUENCE_IGNORES_LENGTHS):
        return as_loops(b, node, [node.own_variant(b)] * static(directions, "the number of directions"))
    state_shape = (batch, directions, hidden)
    initial_states = [node.initial_hidden]
    weights = [node.weight, node.recurrence, node.bias]
    if isinstance(node, ops.LSTM):
        initial_states.append(node.initial_cell)
    states = [b.transpose(value, (1, 0, 2)) if value else b.full(state_shape, 0) for value in initial_states]
    if isinstance(node, ops.LSTM):
        weights = [reorder_gates(b, value, [*map("iofc".index, "fico")]) for value in weights]
    inputs = [b.transpose(x, (1, 0, 2)), *states, node.lengths or b.expand(b.sizes([length]), (batch,)), *weights]
    attrs: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": node.direction,
        "activations": [op.op_type.lower() for op in node.activations],
        "clip": node.clip,
        "activations_alpha": "",
        "activations_beta": "",
    }
    if isinstance(node, ops.GRU):
        attrs["linear_before_reset"] = node.linear_before_reset
    types = [((batch, directions, length, hidden), x.dtype), *[(state_shape, x.dtype)] * len(states)]
    y, *last = w.emit(f"{node.op_type}Sequence", inputs, types, **attrs)
    return [b.transpose(y, (2, 1, 0, 3)), *(b.transpose(value, (1, 0, 2)) for value in last)]
