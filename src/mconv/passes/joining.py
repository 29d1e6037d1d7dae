"""Joins the graphs of several stages into one."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence

from mconv.errors import ModelError
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Origin, Value
from mconv.ir.pipeline import End
from mconv.results.conversions import Obstacle
from mconv.support.precisions import coarsest


def aligned(shape: Shape, like: Shape) -> Shape | None:
    """`shape` at the rank of `like`, if the two can be equal but for a batch axis of 1."""
    if len(shape) == len(like) + 1 and shape[0] == 1:
        shape = shape[1:]
    elif len(shape) + 1 == len(like):
        shape = (1, *shape)
    fits = len(shape) == len(like) and all(a == b or not dims.is_static([a, b]) for a, b in zip(shape, like))
    return shape if fits else None


def wire_by_shape(stage: str, inputs: Sequence[Value], unused_outputs: Mapping[End, Value]) -> dict[End, End]:
    """Connects outputs that nothing uses yet, where there is only one way to."""
    candidates = {
        End(stage, value.name): [
            end
            for end, output in unused_outputs.items()
            if is_float(output.dtype) == is_float(value.dtype) and aligned(output.shape, value.shape) is not None
        ]
        for value in inputs
    }
    wires = {end: origins[0] for end, origins in candidates.items() if origins}
    has_choice = any(len(origins) > 1 for origins in candidates.values())
    shares_output = len(set(wires.values())) < len(wires)
    if wires and not has_choice and not shares_output:
        return wires
    if wires:
        obstacles = [
            Obstacle(str(end), f"could be fed by {' or '.join(map(str, origins))}")
            for end, origins in candidates.items()
            if origins
        ]
        end, origin = next(iter(wires.items()))
        raise ModelError(
            f"the shapes do not tell how to wire {stage}",
            f"say it, as in --wire {shlex.quote(f'{origin}={end}')}",
            obstacles,
        )
    shown = [*unused_outputs.items(), *((End(stage, value.name), value) for value in inputs)]
    obstacles = [Obstacle(str(end), f"{value.dtype} {list(value.shape)}") for end, value in shown]
    raise ModelError(
        f"no earlier output fits an input of {stage}", "connect it with --wire STAGE:OUT=STAGE:IN", obstacles
    )


def sizes_from(graph: Graph, fed: Mapping[str, Value], suffix: str) -> dict[str, Dim]:
    """For the symbols of a stage's inputs: the size that is fed in, or else a symbol that no other stage has."""
    sizes: dict[str, Dim] = {}
    fed_first = sorted(graph.inputs, key=lambda value: value.name not in fed)
    for value in fed_first:
        given = aligned(fed[value.name].shape, value.shape) if value.name in fed else None
        for axis, dim in enumerate(value.shape):
            name = dims.name_of(dim)
            if name and name not in sizes:
                sizes[name] = given[axis] if given else dims.symbol(name + suffix, *dims.bounds(dim))
    return sizes


def append_stage(whole: Graph, part: Graph, stage: str, fed: Mapping[str, Value]) -> None:
    """The inputs of `part` that are not fed become inputs of the whole."""
    b, replaced = Builder(whole), {}
    b.origins = (Origin(stage, stage, "Wire"),)
    for value in part.inputs:
        if given := fed.get(value.name):
            for own, other in zip(value.shape, aligned(given.shape, value.shape) or ()):
                b.same_size(own, other, f"the sizes that go into {stage}:{value.name}")
            replaced[value] = b.reshape(b.cast(given, value.dtype), value.shape)
        else:
            whole.inputs.append(value)
    part.substitute(replaced)
    whole.nodes += part.nodes
    whole.defaults |= part.defaults
    whole.equalities += part.equalities
    whole.broadcasts += part.broadcasts
    whole.size_limits += part.size_limits
    whole.positive_sizes += part.positive_sizes
    whole.size_hints |= part.size_hints
    whole.compute_precision = coarsest(whole.compute_precision, part.compute_precision)


def plain_names(ends: Collection[End]) -> dict[End, str]:
    """The tensor's own name, unless another of them has it too."""
    tensors = [end.tensor for end in ends]
    return {end: end.tensor if tensors.count(end.tensor) == 1 else f"{end.stage}/{end.tensor}" for end in ends}
