"""Recurrent layers as loops, for the variants that the shared graph or a runtime has no op for."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.recurrent import Variant, within_lengths


def as_loops(b: Builder, layer: ops.Recurrent, variants: Sequence[Variant]) -> list[Value]:
    """The results of a layer, which need not be in a graph, with a variant for each direction."""
    sequences, *states = zip(*(_one_direction(b, layer, *each) for each in enumerate(variants)))
    return [b.stack(sequences, 1), *(b.stack(state, 0) for state in states)]


def _one_direction(b: Builder, layer: ops.Recurrent, direction: int, variant: Variant) -> list[Value]:
    from mconv.passes.loops.building import loop  # slow to import, and few models need it

    steps, is_backwards = layer.x.shape[0], layer.is_backwards(direction)
    initial = layer.first_states(b, direction)
    shared = [*layer.prepare(b, direction), layer.lengths, variant.peepholes, variant.projection]

    def step(inputs: list[Value]) -> list[Value]:
        number, states, given = inputs[0], inputs[1 : 1 + len(initial)], iter(inputs[1 + len(initial) :])
        fed, recurrence, extra_bias, lengths, peepholes, projection = (value and next(given) for value in shared)
        assert fed and recurrence
        time = b.sub(steps - 1, number) if is_backwards else number
        inside = variant._replace(peepholes=peepholes, projection=projection)
        new = layer.step(b, inside, b.gather(fed, time, 0), recurrence, extra_bias, states)
        output, states = within_lengths(b, lengths, time, new, states)
        return [b.const(True), *states, output]

    *last, y = loop(b, steps, None, initial, list(filter(None, shared)), step)
    return [b.flip(y, 0) if is_backwards else y, *last]
