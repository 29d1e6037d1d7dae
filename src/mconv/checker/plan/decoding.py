"""Plans the check of a decoder: prompts from an empty cache, each followed by steps."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mconv.analysis.state import sizes_while_growing, sliding_caches
from mconv.checker.inputs.samples import names_in
from mconv.checker.plan.formulas import formula
from mconv.checker.plan.trials import Sizes, fits
from mconv.checker.specs import Decoding, Generation
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Value
from mconv.options.checking import CheckOptions, sample_sources
from mconv.support.wording import counted

_LARGE_POSITION = 3000  # fp16 counts only up to 2048
_GENERATIONS = (
    Generation("a prompt that is padded on the right, and 3 steps", (7, 1, 1, 1), "right"),
    Generation("a prompt that is padded on the left, and 2 steps", (19, 1, 1), "left", first_position=_LARGE_POSITION),
    Generation("steps from one token on, one of them with 3 tokens", (1, 1, 3, 1)),
    Generation("a batch of 2 prompts, and 2 steps", (5, 1, 1), "right", batch=2),
)


def is_decoded(graph: Graph, checking: CheckOptions) -> bool:
    """A user who gives values for a cache wants those to be fed."""
    given = names_in(sample_sources(checking.get("inputs")))
    return graph.decoder is not None and not any(state.input in given for state in graph.state)


def is_padded(graph: Graph) -> bool:
    """Whether the decoder has a mask of 1 and 0, in which 0 is allowed."""
    name = graph.decoder.mask if graph.decoder else ""
    return bool(name) and graph.input_named(name).rank == 2 and name not in graph.required_values


def plan_decoding(graph: Graph, fed: Sequence[Value], usual: Sizes) -> Decoding | None:
    """`fed` are the inputs besides the state. `usual` has the sizes that stay, such as the length of the speech."""
    decoder = graph.decoder
    assert decoder
    positions = {value.name: at for at, value in enumerate(fed)}
    batch, length = graph.input_named(decoder.tokens).shape[:2]
    changing = (batch, length, dims.split_offset(decoder.past)[0])
    if any(not isinstance(size, int) and not dims.name_of(size) for size in changing):
        return None
    fixed: dict[str, Dim] = {name: size for name, size in usual.items() if name not in dims.symbols_in(changing)}
    fixed |= sizes_while_growing(graph)

    def is_possible(generation: Generation) -> bool:
        steps = [(generation.batch, count, sum(generation.lengths[:at])) for at, count in enumerate(generation.lengths)]
        return all(_has_sizes(graph, fixed, changing, step) for step in steps)

    generations = [*_GENERATIONS]
    if isinstance(length, int):
        generations = [Generation(f"4 steps of {counted(length, 'token')}", (length,) * 4, "right")]
    if isinstance(batch, int):
        generations = [replace(each, batch=batch) for each in generations if each.batch == 1]
    if not is_padded(graph):
        generations = [replace(each, name=re.sub(" that is [^,]+,", "", each.name)) for each in generations]
    if not (possible := [*filter(is_possible, generations)]):
        return None
    return Decoding(
        possible,
        [tuple(formula(dims.substitute(size, fixed), [changing]) for size in value.shape) for value in fed],
        positions[decoder.tokens],
        tuple(positions[name] for name in decoder.positions),
        positions.get(decoder.beams),
        {
            positions[name]: formula(dims.substitute(number, fixed), [changing])
            for name, number in graph.required_values.items()
        },
    )


def _has_sizes(graph: Graph, fixed: Mapping[str, Dim], changing: Sequence[Dim], step: Sequence[int]) -> bool:
    if any(not dims.bounds(size)[0] <= number <= dims.bounds(size)[1] for size, number in zip(changing, step)):
        return False
    sizes = {name: number for size, number in zip(changing, step) if (name := dims.name_of(size))}
    return fits(graph, sizes | dict(zip(fixed, dims.evaluate(tuple(fixed.values()), sizes))))


def token_axis(graph: Graph, result: Value) -> int | None:
    """The axis of an output, from the end, that has an entry for each new token, or for each token so far."""
    assert graph.decoder
    length = graph.input_named(graph.decoder.tokens).shape[1]
    for size in (length, length + graph.decoder.past):
        if not isinstance(size, int) and size in result.shape:
            return result.shape.index(size) - result.rank
    axes = (join.axis for state, join in sliding_caches(graph) if graph.output_of(state).value is result)
    return next((axis - result.rank for axis in axes), None)
