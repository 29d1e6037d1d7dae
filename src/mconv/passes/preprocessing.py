"""Builds the preprocessing of images into a model."""

from __future__ import annotations

from collections.abc import Mapping

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Origin
from mconv.support.notes import note
from mconv.support.selection import Preprocessing


def add_preprocessing(graph: Graph, preprocessing: Mapping[int, Preprocessing]) -> None:
    """`preprocessing` is by the position of the input."""
    b, preprocessed = Builder(Graph()), {}
    for position, steps in preprocessing.items():
        x = raw = graph.inputs[position]
        if raw.name in graph.description.preprocessing:
            note(f'"{raw.name}" already has preprocessing built in, and now gets it twice')
            graph.description.preprocessing[raw.name] = Preprocessing(steps.axis, (), (), False)
        else:
            graph.description.preprocessing[raw.name] = steps
        b.origins = (Origin("input", f"{raw.name}/preprocessing", "Preprocessing"),)
        if steps.reverse:  # older releases of ncnn cannot flip
            x = b.concat(b.split(x, 3, steps.axis)[::-1], steps.axis)
        for op, numbers in ((ops.Sub, steps.mean), (ops.Div, steps.scale)):
            x = b.op(op, x, b.along(b.const(numbers, "float32"), steps.axis, x.rank))
        preprocessed[raw] = x
    graph.substitute(preprocessed)
    graph.nodes[:0] = b.graph.nodes
