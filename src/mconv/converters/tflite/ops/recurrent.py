"""Fused recurrent layers. Each call starts from zeros, as the Keras layers that they come from do."""

from __future__ import annotations

from functools import partial
from typing import Any

from mconv.converters.tflite.importer import Importer
from mconv.converters.tflite.model import Layer
from mconv.converters.tflite.ops import reads
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.idioms import is_zero
from mconv.ir.ops.recurrent import Variant
from mconv.passes.loops.recurrent import as_loops
from mconv.support.notes import note

_ACTIVATIONS: dict[int, type[ops.Unary]] = {1: ops.Relu, 4: ops.Tanh}


def _begin(b: Importer, layer: Layer, x: Value) -> tuple[Value, type[ops.Unary]]:
    """Its input with the steps first, and its activation."""
    if (activation := _ACTIVATIONS.get(layer.get("fusedActivationFunction"))) is None:
        raise Unsupported("mconv handles it only with tanh or ReLU")
    if any(number is not None and layer.tensors[number].scales for number in layer.inputs):
        b.round_to("int8")
    note("recurrent layers start from zeros in each call, as they do in LiteRT after reset_all_variables()")
    return x if layer.get("timeMajor") else b.transpose(x, (1, 0, 2)), activation


def _end(b: Importer, layer: Layer, y: Value) -> list[Value]:
    y = b.squeeze(y, 1)
    return [y if layer.get("timeMajor") else b.transpose(y, (1, 0, 2))]


def _real_bias(b: Importer, layer: Layer, slot: int, bias: Value) -> Value:
    return bias if is_float(bias.dtype) else b.mul(b.cast(bias, "float32"), layer.input(slot).stated.quantization.scale)


@reads("UNIDIRECTIONAL_SEQUENCE_RNN")
def read_rnn(
    b: Importer, layer: Layer, x: Value, weight: Value, recurrence: Value, bias: Value, _: Value
) -> list[Value]:
    x, activation = _begin(b, layer, x)
    weight, recurrence, bias = (b.unsqueeze(each, 0) for each in (weight, recurrence, bias))
    return _end(b, layer, b.op(ops.RNN, x, weight, recurrence, bias, activations=(activation,)))


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM")
def read_lstm(b: Importer, layer: Layer, x: Value, *others: Any) -> list[Value]:
    weights, recurrences, peepholes, biases = others[:4], others[4:8], others[8:11], others[11:15]
    projection, projection_bias, _, _, *norms = others[15:]
    has_projection_bias = projection_bias and not is_zero(projection_bias)
    if any(norms) or has_projection_bias or (projection and layer.get("projClip")) or recurrences[1].rank != 2:
        raise Unsupported("mconv handles no layer norms, diagonal recurrence, or bias and limit of a projection in it")
    x, activation = _begin(b, layer, x)

    def joined(gates: Any) -> Value:
        """From input, forget, cell and output. Without an input gate, that is 1 less the forget gate."""
        return b.concat([gates[0] or b.op(ops.Neg, gates[1]), gates[-1], *gates[1:-1]], 0)

    biases = tuple(bias and _real_bias(b, layer, slot, bias) for slot, bias in enumerate(biases, 12))
    weight, recurrence, bias = (b.unsqueeze(joined(gates), 0) for gates in (weights, recurrences, biases))
    activations = (ops.Sigmoid, activation, activation)
    # With tanh, a cell grows by at most 1 in a step.
    clip = max(layer.get("cellClip"), 0) * (
        activation is not ops.Tanh or not dims.at_most(x.shape[0], int(layer.get("cellClip")))
    )
    if not (clip or projection or any(peepholes)):
        return _end(b, layer, b.op(ops.LSTM, x, weight, recurrence, bias, activations=activations))
    hidden, cell = (b.full((1, x.shape[1], size), 0) for size in (recurrence.shape[2], weights[1].shape[0]))
    functions = [partial(b.op, each) for each in activations]
    variant = Variant(functions, joined(peepholes) if any(peepholes) else None, projection=projection, cell_clip=clip)
    return _end(b, layer, as_loops(b, ops.LSTM(x, weight, recurrence, bias, None, hidden, cell), [variant])[0])
