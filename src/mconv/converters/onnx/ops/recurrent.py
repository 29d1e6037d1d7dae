"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import READERS, reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.graph import Value, static_shape
from mconv.ir.idioms import is_zero, unless_whole
from mconv.ir.ops.recurrent import Variant
from mconv.passes.loops.recurrent import as_loops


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
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
) -> list[Value]:
    op.ignore("hidden_size")
    kind, is_batch_first = _RECURRENT[op.type], op.get("layout", 0)
    directions, rows, _ = static_shape(weights.shape, "the shape of its weights")
    states = [hidden, cell] if kind is ops.LSTM else [hidden]
    if is_batch_first:
        x = b.transpose(x, (1, 0, 2))
        states = [b.transpose(state, (1, 0, 2)) if state else None for state in states]
    input_bias, recurrent_bias = b.split(bias or b.full((directions, 2 * rows), 0), 2, 1)
    linear_before_reset = bool(op.get("linear_before_reset", 0))
    # Only the candidate's two biases must stay apart.
    summed = rows // 3 * 2 if linear_before_reset else rows
    apart = (b.slice(part, 1, summed, rows) for part in (input_bias, recurrent_bias))
    joined = b.concat([b.slice(b.add(input_bias, recurrent_bias), 1, 0, summed), *apart], 1)
    inputs: list[Any] = [x, weights, recurrence, joined, unless_whole(lengths, x.shape[0]), *states]
    direction = op.choice("direction", ("forward", "reverse", "bidirectional"), "forward")
    node = kind(*inputs, direction=direction, activations=(), clip=op.get("clip", 0.0))
    node.linear_before_reset = linear_before_reset

    usual = tuple(activation.op_type for activation in kind.activations)
    names = op.get("activations", usual * directions)[: len(usual) * directions]
    if len(names) < len(usual) * directions:
        raise Unsupported(f"it names {len(names)} activations, but needs {len(usual) * directions}")
    first, functions = names[: len(usual)], _functions(b, op, names)
    peepholes = None if peepholes is None or is_zero(peepholes) else peepholes
    is_coupled = bool(op.get("input_forget", 0))
    if set(first) <= _ACTIVATIONS.keys() and names == first * directions and not peepholes and not is_coupled:
        node.activations = tuple(_ACTIVATIONS[name] for name in first)
        y, *last = b.insert(node)
    else:
        starts = range(0, len(names), len(usual))
        variants = [
            Variant(functions[start : start + len(usual)], peepholes and b.take(peepholes, 0, index), is_coupled)
            for index, start in enumerate(starts)
        ]
        y, *last = as_loops(b, node, variants)
    if is_batch_first:
        return [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)]
    return [y, *last]


# For each activation, the parameters that it takes from the layer's two lists.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), ("alpha", "beta")),
}


def _functions(b: Importer, op: SourceNode, names: Sequence[str]) -> list[Callable[[Value], Value]]:
    given = {key: iter(op.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    functions: list[Callable[[Value], Value]] = []
    for name in names:
        if name not in _PARAMETERS:
            raise Unsupported(f"mconv does not know its activation {name}")
        attrs = {key: number for key in _PARAMETERS[name] if (number := next(given[key], None)) is not None}
        if name in ("Affine", "ScaledTanh") and len(attrs) < 2:  # runtimes differ on the defaults
            raise Unsupported(f"it lacks the parameters of its activation {name}")
        functions.append(partial(READERS[name], b, SourceNode.of(name, **attrs)))
    return functions
