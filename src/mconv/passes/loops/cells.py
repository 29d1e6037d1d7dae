"""Recognises the step of an LSTM, a GRU or a plain RNN in the body of a loop."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.ops.recurrent import Activations
from mconv.passes.loops.affine import Affine, Factor, Forms, NoForm, Polynomial, side_by_side


@dataclass(frozen=True)
class Cell:
    """`states` are inputs of the body, the hidden state first, and `updates` their next values.

    `gates` has all gates in ONNX's order, before their activations. `extra_bias` is for `linear_before_reset`.
    """

    op: type[ops.Recurrent]
    states: list[Value]
    updates: list[Value]
    gates: Affine
    activations: Activations = ()
    extra_bias: Array = field(default_factory=lambda: np.zeros(0, "float32"))


def find_cell(hidden: Value, updates: Mapping[Value, Value]) -> Cell | None:
    """The cell whose hidden state is this carried value. `updates` has the next value for each."""
    forms = Forms(dims.product(hidden.shape[:-1]))
    try:
        forms.features(hidden)
        return next(_Matcher(forms, hidden, updates).cells(), None)
    except NoForm:
        return None


class _Matcher:
    def __init__(self, forms: Forms, hidden: Value, updates: Mapping[Value, Value]) -> None:
        self.forms, self.hidden, self.updates = forms, hidden, updates

    def cells(self) -> Iterator[Cell]:
        terms = self.forms.polynomial(self.updates[self.hidden])
        factors = _factors(terms)
        if len(factors) == 1 and terms == _sum_of(factors):
            for activation in (ops.Tanh, ops.Relu, ops.Sigmoid):
                if gate := self.gate(factors[0], activation):
                    yield Cell(ops.RNN, [self.hidden], [self.updates[self.hidden]], gate, (activation,))
        elif len(factors) == 2 and terms == _sum_of(factors):
            for output_gate, squashed in itertools.permutations(factors):
                yield from self.lstms(output_gate, squashed)
        elif len(factors) == 3:
            for old, gate_factor, new in itertools.permutations(factors):
                if old == self.forms.factor(self.hidden):
                    yield from self.grus(terms, old, gate_factor, new)

    def gate(self, factor: Factor, activation: type[ops.Unary]) -> Affine | None:
        node = factor.value.produced_by(activation)
        return self.forms.part(node.x, factor) if node else None

    def lstms(self, output_gate: Factor, squashed: Factor) -> Iterator[Cell]:
        tanh = squashed.value.produced_by(ops.Tanh)
        if tanh is None or squashed != self.forms.factor(squashed.value):
            return
        terms = self.forms.polynomial(tanh.x)
        for state, update in self.updates.items():
            if len(_factors(terms)) != 4 or not self.is_same(update, tanh.x):
                continue
            for old, forget, input_gate, new in itertools.permutations(_factors(terms)):
                if old == self.forms.factor(state) and terms == _sum_of([old, forget], [input_gate, new]):
                    gates = [self.gate(each, ops.Sigmoid) for each in (input_gate, output_gate, forget)]
                    gates.append(self.gate(new, ops.Tanh))
                    if len(found := [gate for gate in gates if gate]) == 4:
                        states = [self.hidden, state]
                        yield Cell(ops.LSTM, states, [self.updates[each] for each in states], side_by_side(found))

    def is_same(self, first: Value, second: Value) -> bool:
        try:
            return self.forms.factor(first) == self.forms.factor(second)
        except NoForm:
            return False

    def grus(self, terms: Polynomial, old: Factor, gate_factor: Factor, new: Factor) -> Iterator[Cell]:
        update, candidate = self.gate(gate_factor, ops.Sigmoid), self.gate(new, ops.Tanh)
        if update is None or candidate is None:
            return
        if terms == _blend(gate_factor, new, old):  # the gate is the share of the new state
            update = update.map(np.negative)
        elif terms != _blend(gate_factor, old, new):
            return
        for value, matrix in candidate.terms.items():
            product = value.produced_by(ops.Mul)
            others = Affine({key: each for key, each in candidate.terms.items() if key is not value}, candidate.bias)
            if product is None or others.terms.get(self.hidden, np.zeros(1)).any():
                continue
            for gated, reset_value in itertools.permutations(product.inputs):
                reset = self.gate(self.forms.factor(reset_value), ops.Sigmoid)
                if reset and reset.bias.size == self.forms.features(gated) == update.bias.size:
                    yield from self.gru_forms([update, reset], others, gated, matrix)

    def gru_forms(self, gates: list[Affine], candidate: Affine, gated: Value, matrix: Array) -> Iterator[Cell]:
        """`matrix` takes the product of the reset gate and `gated` to the candidate."""
        inner = self.forms.affine(gated)
        extra_bias = np.zeros(0, "float32")
        if inner.terms.keys() != {self.hidden}:
            return
        if np.array_equal(matrix, np.eye(len(matrix))):
            matrix, extra_bias = inner.terms[self.hidden], inner.bias
        elif not self.is_same(gated, self.hidden):
            return
        candidate += Affine({self.hidden: matrix}, np.zeros_like(candidate.bias))
        yield Cell(
            ops.GRU, [self.hidden], [self.updates[self.hidden]], side_by_side([*gates, candidate]), (), extra_bias
        )


def _factors(terms: Polynomial) -> list[Factor]:
    return list({factor: None for term in terms for factor in term})


def _sum_of(*products: list[Factor]) -> Polynomial:
    return {frozenset(product): 1 for product in products}


def _blend(gate: Factor, kept: Factor, other: Factor) -> Polynomial:
    """gate * kept + (1 - gate) * other."""
    return _sum_of([gate, kept], [other]) | {frozenset([gate, other]): -1}
