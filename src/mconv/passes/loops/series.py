"""Computes all steps of a loop at once, where only recurrent cells lead from one step to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Value
from mconv.ir.index_ranges import before_copies
from mconv.ir.node import Node
from mconv.ir.ops.control import inline, make_body
from mconv.ir.ops.elementwise import Elementwise
from mconv.ir.ops.reduction import AlongAxis
from mconv.passes.loops.cells import Cell, find_cell
from mconv.passes.loops.masks import Packing, selection

_MAX_NODES = 300  # the search is recursive


class _NeedsLoop(Exception):
    pass


def without_loop(b: Builder, loop: ops.Loop) -> list[Value] | None:
    """The loop's results from recurrent layers and other ops on whole sequences, or None if it has no such form."""
    # Runtimes disagree on a recurrent layer that has no steps.
    if loop.trips is None or not dims.at_most(1, loop.trips) or not loop.always_continues():
        return None
    nodes = loop.body.nodes
    if len(nodes) > _MAX_NODES or any(node.bodies() or isinstance(node, ops.Random) for node in nodes):
        return None
    try:
        with b.attempt():
            body = make_body(b, loop.body.inputs, lambda inputs: inline(b, loop.body, inputs, _expands_to_one_step))
            series = _Series(b, loop, body, loop.trips)
            if b.keeps_loops and not series.cells:  # the loop may be there to save memory
                raise _NeedsLoop
            return series.results()
    except (_NeedsLoop, Unsupported, RecursionError):
        return None


def _expands_to_one_step(node: Node) -> bool:
    return isinstance(node, ops.Recurrent) and node.x.shape[0] == 1


class _Series:
    """For values of a body, their contents at all steps, stacked along a new first axis."""

    def __init__(self, b: Builder, loop: ops.Loop, body: Graph, steps: Dim) -> None:
        self.b, self.steps, self.number = b, steps, body.inputs[0]
        self.outputs = [output.value for output in body.outputs[1:]]
        self.initial = dict(zip(body.inputs[1 : 1 + loop.carried], loop.arguments))
        self.updates = dict(zip(self.initial, self.outputs))
        if any(state.shape != first.shape for state, first in self.initial.items()):
            raise _NeedsLoop
        # What is the same at each step, as a value outside the loop.
        self.invariant = dict(zip(body.inputs[1 + loop.carried :], loop.arguments[loop.carried :]))
        self.varying = {self.number, *self.initial}
        for node in body.nodes:
            if self.varying.isdisjoint(node.operands()):
                copy = node.with_inputs([self.invariant.get(value, value) for value in node.inputs])
                self.invariant.update(zip(node.outputs, b.insert(copy)))
            else:
                self.varying.update(node.outputs)
        self.known: dict[Value, Value] = {}
        self.last: dict[Value, Value] = {}
        self.pending: set[Value] = set()
        # By the next hidden state: the cell that gives it, and the mask of the steps at which it does.
        self.cells: dict[Value, tuple[Cell, Value | None]] = {}
        # By the next hidden state of a cell: what `_run_cell` has made of it.
        self.layers: dict[Value, tuple[Packing | None, Value]] = {}
        self._find_cells()

    def _find_cells(self) -> None:
        choices = {state: selection(update) for state, update in self.updates.items()}
        masks = {state: each.mask for state, each in choices.items() if each and each.if_false is state}
        # Packing costs time and memory in the square of the length, so it is only for a target without loops.
        masks = {} if self.b.keeps_loops else masks
        unmasked = {state: each.if_true for state, each in choices.items() if each and state in masks}
        for state in self.updates:
            cell = find_cell(state, self.updates | unmasked)
            if cell and state in cell.gates.terms and len({masks.get(each) for each in cell.states}) == 1:
                self.cells[cell.updates[0]] = cell, masks.get(state)

    def results(self) -> list[Value]:
        for update in self.cells:
            self._run_cell(update)
        last = [
            self.last.get(state) or self.b.take(self[update], 0, self.steps - 1)
            for state, update in self.updates.items()
        ]
        return [*last, *(self[value] for value in self.outputs[len(last) :])]

    def __getitem__(self, value: Value) -> Value:
        if value not in self.known:
            if value in self.pending:  # it depends on its own past
                raise _NeedsLoop
            self.pending.add(value)
            self.known[value] = self.b.reshape(self._series(value), (self.steps, *value.shape))
        return self.known[value]

    def _outside(self, value: Value) -> Value:
        if value in self.varying:
            raise _NeedsLoop
        return self.invariant.get(value, value)

    def _series(self, value: Value) -> Value:
        b = self.b
        if value not in self.varying:
            return b.expand(self._outside(value), (self.steps, *value.shape))
        if value is self.number:
            return b.iota(self.steps, "int64")
        if value in self.initial:
            earlier = b.slice(self[self.updates[value]], 0, 0, self.steps - 1)
            return b.concat([b.unsqueeze(self.initial[value], 0), earlier], 0)
        if (result := self._result_of_cell(value)) is not None:
            return result
        assert value.producer
        return self._on_all_steps(value.producer)[value.producer.outputs.index(value)]

    def _result_of_cell(self, value: Value) -> Value | None:
        choice = selection(value)
        if choice and (found := self.cells.get(choice.if_true)) and found[1] is choice.mask:
            packing, y = self._run_cell(choice.if_true)
            assert packing
            if self.updates.get(choice.if_false) is value:
                return packing.latest(y, self.initial[choice.if_false])
            latest = packing.latest(y, self.initial[found[0].states[0]])
            latest = self.b.reshape(latest, (self.steps, *choice.if_true.shape))
            return self.b.where(self._aligned(choice.mask, value), latest, self._aligned(choice.if_false, value))
        for update, (_, mask) in self.cells.items():
            if mask is None and update.before(ops.Reshape) is value:
                return self._run_cell(update)[1]
        return None

    def _run_cell(self, update: Value) -> tuple[Packing | None, Value]:
        """The hidden states as (steps, batch, size), which are packed if the cell has a mask."""
        if update in self.layers:
            return self.layers[update]
        b, (cell, mask) = self.b, self.cells[update]
        hidden = cell.states[0]
        batch, size = dims.product(hidden.shape[:-1]), hidden.shape[-1]
        fed = {value: matrix for value, matrix in cell.gates.terms.items() if value is not hidden}
        shapes = {value.shape for value in (*cell.states, *cell.updates)}
        if not fed or (mask and (len(shapes) > 1 or mask.shape != (*hidden.shape[:-1], 1))):
            raise _NeedsLoop
        x = b.concat([b.reshape(self[value], (self.steps, batch, value.shape[-1])) for value in fed], 2)
        packing = Packing(b, b.reshape(self[mask], (self.steps, batch, 1))) if mask else None
        weights = (
            np.vstack([*fed.values()]).T,
            cell.gates.terms[hidden].T,
            np.hstack([cell.gates.bias, cell.extra_bias]),
        )
        inputs: list[Any] = [
            packing.packed(x) if packing else x,
            *(b.const(np.ascontiguousarray(array[None]), "float32") for array in weights),
            packing.lengths() if packing and cell.op is ops.LSTM else None,
            *(b.reshape(self.initial[state], (1, batch, size)) for state in cell.states),
        ]
        activations = cell.activations or cell.op.activations
        y, *last = b.node(cell.op, *inputs, activations=activations, linear_before_reset=bool(cell.extra_bias.size))
        for state, result in zip(cell.states, last):
            if packing is None or state is not hidden:
                self.last[state] = b.reshape(result, state.shape)
        self.layers[update] = packing, b.reshape(y, (self.steps, batch, size))
        return self.layers[update]

    def _aligned(self, operand: Value, result: Value) -> Value:
        """An operand that broadcasts against the series of `result`."""
        if operand not in self.varying:
            return self._outside(operand)
        return self.b.reshape(self[operand], (self.steps, *(1,) * (result.rank - operand.rank), *operand.shape))

    def _on_all_steps(self, node: Node) -> Sequence[Value]:
        b, changes = self.b, dict[str, Any]()
        if isinstance(node, ops.Gather) and node.x not in self.varying:
            return [self._gathered(node)]
        if isinstance(node, ops.Reshape):
            return [self[node.x]]
        if isinstance(node, ops.Expand):
            return [b.expand(self[node.x], (self.steps, *node.shape))]
        if isinstance(node, Elementwise | ops.MatMul):
            return b.insert(node.with_inputs([self._aligned(value, node.y) for value in node.inputs]))
        if isinstance(node, ops.Concat):
            return [b.concat([self[part] for part in node.parts], node.axis + 1)]
        others = [value and self._outside(value) for value in node.inputs[1:]]
        if isinstance(node, ops.Transpose):
            changes["perm"] = (0, *(axis + 1 for axis in node.perm))
        elif isinstance(node, ops.Reduction):
            changes["axes"] = tuple(axis + 1 for axis in node.axes)
        elif isinstance(node, AlongAxis | ops.TrailingNormalization | ops.Gather):
            changes["axis"] = node.axis + 1
        elif isinstance(node, ops.Conv | ops.Pool):
            return b.insert(node.with_inputs([b.reshape(self[node.x], (-1, *node.x.shape[1:])), *others]))
        elif not isinstance(node, ops.Linear):
            raise _NeedsLoop
        return b.insert(node.with_inputs([self[node.x], *others], **changes))

    def _gathered(self, node: ops.Gather) -> Value:
        x, index = self._outside(node.x), before_copies(node.indices, ops.Reshape)
        if index is self.number and dims.at_most(self.steps, x.shape[node.axis]):
            picked = self.b.slice(x, node.axis, 0, self.steps)
        else:
            picked = self.b.rebuild(node, x, self[node.indices])
        return self.b.move_axis(picked, node.axis, 0)
