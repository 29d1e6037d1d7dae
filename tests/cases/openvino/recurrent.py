"""Recurrent layers."""

import itertools

from cases.openvino.table import op
from helpers.ir_models import weights


def cell_settings(*activations, **changes):
    return {
        "hidden_size": 4,
        "activations": list(activations),
        "activations_alpha": [],
        "activations_beta": [],
        "clip": 0.0,
    } | changes


def gate_weights(gates, bias_rows, *directions):
    return [
        weights(*directions, gates * 4, 6, seed=1),
        weights(*directions, gates * 4, 4, seed=2),
        weights(*directions, bias_rows * 4, seed=3),
    ]


LSTM, GRU = ("sigmoid", "tanh", "tanh"), ("sigmoid", "tanh")
op(4, "LSTMCell", (2, 6), (2, 4), (2, 4), given=gate_weights(4, 4), **cell_settings(*LSTM))
op(1, "RNNCell", (1, 6), (1, 4), given=gate_weights(1, 1), **cell_settings("tanh"))
for linear in (True, False):
    op(
        3,
        "GRUCell",
        (1, 6),
        (1, 4),
        given=gate_weights(3, 3 + linear),
        **cell_settings(*GRU, linear_before_reset=linear),
    )
for (direction, count), lengths in itertools.product(
    {"forward": 1, "reverse": 1, "bidirectional": 2}.items(), ([5], [5, 3])
):
    x, state = (len(lengths), 5, 6), (len(lengths), count, 4)
    op(
        5,
        "LSTMSequence",
        x,
        state,
        state,
        given=[lengths, *gate_weights(4, 4, count)],
        **cell_settings(*LSTM, direction=direction),
    )
    op(
        5,
        "RNNSequence",
        x,
        state,
        given=[lengths, *gate_weights(1, 1, count)],
        **cell_settings("tanh", direction=direction),
    )
    for linear in (True, False):
        op(
            5,
            "GRUSequence",
            x,
            state,
            given=[lengths, *gate_weights(3, 3 + linear, count)],
            **cell_settings(*GRU, direction=direction, linear_before_reset=linear),
        )
for settings in (cell_settings("sigmoid", "relu", "relu"), cell_settings(*LSTM, clip=0.7)):
    op(
        5,
        "LSTMSequence",
        (1, 5, 6),
        (1, 1, 4),
        (1, 1, 4),
        given=[[5], *gate_weights(4, 4, 1)],
        **settings,
        direction="forward",
    )
