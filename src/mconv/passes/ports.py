"""Moves the channels of inputs and outputs from the last axis to the front."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Origin


def move_channels_first(graph: Graph, axes: Mapping[str, int]) -> None:
    """`axes` has their new place by the name of each port, counted from the end."""
    description, b, orders = graph.description, Builder(Graph()), dict[str, list[int]]()

    def order_for(name: str, rank: int) -> list[int]:
        b.origins = (Origin("port", f"{name}/channels_first", "Transpose"),)
        place = rank + axes[name]
        return orders.setdefault(name, [*range(place), rank - 1, *range(place, rank - 1)])

    as_before = {}
    for at, value in enumerate(graph.inputs):
        if value.name in axes:
            order = order_for(value.name, value.rank)
            graph.inputs[at] = replace(value, shape=tuple(value.shape[axis] for axis in order), consumers=[])
            as_before[value] = b.transpose(graph.inputs[at], np.argsort(order).tolist())
            if steps := description.preprocessing.get(value.name):
                description.preprocessing[value.name] = steps._replace(axis=order.index(steps.axis))
    graph.substitute(as_before)
    graph.nodes[:0], b = b.graph.nodes, Builder(graph)
    for output in graph.outputs:
        if output.name in axes:
            output.value = b.transpose(output.value, order_for(output.name, output.value.rank))
    for name in orders.keys() & description.ports.keys():
        description.ports[name] = description.ports[name].transposed(orders[name])
    description.channel_axes = dict(axes)
