"""The code that runs an inspected model in its own runtime."""

from __future__ import annotations

from pkgutil import resolve_name

from mconv.converters import snippets
from mconv.converters.format_detection import is_binary_graph
from mconv.converters.loops import Content, Feed, Loop
from mconv.converters.reader import Reader, port, state_ports
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph
from mconv.ir.size_search import SizeFinder
from mconv.results import Inspection, Port

_PROMPT = [1, 2, 3]


def snippet_for(model: Reader, graph: Graph | None, inspection: Inspection, language: str) -> str:
    """`graph` is the one that the sizes of `inspection` come from."""
    model_format = FORMATS[model.format]
    first_axis = 0 if model_format.has_batch_axis else 1
    inputs = []
    for each in inspection.inputs:
        shape = inspection.flops_shapes[each.name][first_axis:] if inspection.flops_shapes else each.shape
        if shape is None or any(isinstance(size, str) for size in shape):
            raise ModelError(f'mconv finds no size for the input "{each.name}"', "state one with --input-shape")
        inputs.append(Port(each.name, shape, each.dtype))
    loop = _loop(graph, inspection, first_axis) if graph and graph.state and inspection.flops_shapes else None
    carried = {state.output for state in loop.state} if loop else set()
    outputs = [each.name for each in inspection.outputs if each.name not in carried]
    is_binary = is_binary_graph(model.path, model_format)
    lines = resolve_name(model_format.snippets)[language](
        snippets.Model(model.path, model.weights, inputs, outputs, is_binary, loop)
    )
    return "\n".join(lines) + "\n"


def _loop(graph: Graph, inspection: Inspection, first_axis: int) -> Loop:
    state = state_ports(graph, inspection.inputs, inspection.outputs)
    (usual,) = SizeFinder(graph).trials(1)
    sizes, prompt = dict[str, Dim](usual), list[int]()
    masks = [value.name for value in graph.inputs if "mask" in value.name.lower()]
    contents: dict[str, Content] = {}
    if decoder := graph.decoder:
        tokens = graph.input_named(decoder.tokens)
        for size, name in ((tokens.shape[1], "count"), (decoder.past, "past")):
            sizes |= dict.fromkeys(dims.symbols_in(size), dims.symbol(name))
        masks.append(decoder.mask)
        contents |= dict.fromkeys(decoder.positions, "positions")
        if not is_float(tokens.dtype) and (dims.name_of(tokens.shape[1]) or tokens.shape[1] == 1):
            prompt, contents[decoder.tokens] = _PROMPT[: 1 if tokens.shape[1] == 1 else None], "tokens"
    feeds = []
    for given in inspection.inputs:
        value = graph.input_named(given.name)
        shape = [dims.substitute(size, sizes) for size in value.shape[first_axis:]]
        content = contents.get(given.name, "ones" if given.name in masks and value.rank == 2 else "zeros")
        if all(given.name != each.input for each in state):
            feeds.append(Feed(port(given.name, shape, given.dtype), content))
    return Loop(feeds, state, prompt)
