"""The code that runs an inspected model in its own runtime."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name

from mconv.analysis.input_roles import input_roles
from mconv.analysis.size_search import SizeFinder
from mconv.analysis.state import sizes_while_growing
from mconv.checker.plan.input_values import input_spec
from mconv.checker.plan.trials import realistic_sizes
from mconv.converters import snippets
from mconv.converters.format_detection import is_binary_graph
from mconv.converters.loops import Content, Feed, Loop
from mconv.converters.reader import Reader, port, state_ports
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, UsageError
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.options.checking import CheckOptions
from mconv.options.preprocessing import preprocessing_of
from mconv.results.conversions import Port
from mconv.results.inspections import Inspection
from mconv.support.selection import Preprocessing

_PROMPT = [1, 2, 3]


def snippet_for(
    model: Reader, graph: Graph | None, inspection: Inspection, language: str, options: CheckOptions
) -> str:
    """`graph` is the one that `inspection` comes from. `options` are the preprocessing in the snippet."""
    model_format = FORMATS[model.format]
    if model_format.snippets is None:
        raise UsageError(f"mconv has no snippet for {model_format.name}", "convert the model, and inspect the result")
    first_axis = 0 if model_format.has_batch_axis else 1
    sizes = _usual_sizes(graph) if graph and inspection.flops_shapes else None
    shapes = (
        {each.name: dims.evaluate(each.shape, sizes) for each in graph.inputs}
        if graph and sizes is not None
        else _stated_shapes(model, inspection)
    )
    inputs = [Port(each.name, shapes[each.name][first_axis:], each.dtype) for each in inspection.inputs]
    if model_format.declares_ports:
        _require_own_ports(model, inputs)
    loop, feeds = None, [Feed(each, 0) for each in inputs]
    if graph and sizes is not None:
        contents = _valid_contents(graph, sizes)
        feeds = [Feed(each, contents.get(each.name, 0)) for each in inputs]
        if graph.state:
            loop, feeds = _loop(graph, inspection, first_axis, sizes, contents)
    carried = {state.output for state in loop.state} if loop else set()
    code = snippets.Model(
        model.path,
        model.weights,
        feeds,
        [each.name for each in inspection.outputs if each.name not in carried],
        is_binary_graph(model.path, model_format),
        loop,
        built_in=graph.description.preprocessing if graph else {},
        preprocessing=_preprocessing(model, graph, inputs, shapes, options),
    )
    return "\n".join(resolve_name(model_format.snippets)[language](code)) + "\n"


def _usual_sizes(graph: Graph) -> dict[str, int]:
    """A model with state takes a little in each call."""
    realistic = [] if graph.state else realistic_sizes(graph, graph.positive_sizes, with_batch=False)
    return (realistic or SizeFinder(graph).trials(1))[0]


def _stated_shapes(model: Reader, inspection: Inspection) -> dict[str, tuple[int, ...]]:
    """Fixed shapes of the inputs, batch first."""
    stated = model.selection.shapes_of([each.name for each in inspection.inputs])
    batch = () if FORMATS[model.format].has_batch_axis else (1,)
    shapes = {}
    for each in inspection.inputs:
        shape = stated.get(each.name, ("?",) if each.shape is None else (*batch, *each.shape))
        if any(isinstance(size, str) for size in shape):
            raise ModelError(f'mconv finds no size for the input "{each.name}"', "state one with --input-shape")
        shapes[each.name] = tuple(map(int, shape))
    return shapes


def _require_own_ports(model: Reader, inputs: list[Port]) -> None:
    """A snippet loads the file as it is, so it cannot cut it or change a size that the file fixes."""
    hint = "convert the model with these options first, and inspect the result"
    if model.selection.inputs or model.selection.outputs or model.selection.fixed:
        raise UsageError(f"a snippet runs the whole of {model.path.name}, and cannot cut it", hint)
    if not model.selection.shapes:
        return
    for given, own in zip(inputs, model.stated_ports()[0]):
        shape = given.shape or ()
        if own.shape is not None and (
            len(own.shape) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(own.shape, shape))
        ):
            raise UsageError(f'{model.path.name} takes "{own.name}" only as {list(own.shape)}', hint)


def _preprocessing(
    model: Reader, graph: Graph | None, inputs: list[Port], shapes: Mapping[str, tuple[int, ...]], options: CheckOptions
) -> dict[str, Preprocessing]:
    values = [Value(shapes[each.name], each.dtype, each.name) for each in inputs]
    steps = {inputs[at].name: each for at, each in preprocessing_of(options, values).items()}
    if steps and not FORMATS[model.format].has_pixel_functions:
        message = f"a snippet for {FORMATS[model.format].name} does no preprocessing"
        raise UsageError(message, "give these options to `mconv convert`, which builds them into the model")
    for name in steps:
        if graph and name in graph.description.preprocessing:
            message = f'{model.path.name} has the preprocessing of "{name}" built in, and would get it twice'
            raise UsageError(message, "leave out these options, and feed the pixels as they are")
    return steps


def _valid_contents(graph: Graph, sizes: Mapping[str, int]) -> dict[str, Content]:
    """For each input, a number that it may be filled with. A 0 would mask everything, or be no valid size."""
    contents: dict[str, Content] = {}
    for value, role in input_roles(graph).items():
        spec = input_spec(role, value, sizes)
        if value.name in graph.required_values:
            (contents[value.name],) = dims.evaluate((graph.required_values[value.name],), sizes)
        elif spec.is_mask or ("mask" in value.name.lower() and value.rank == 2):
            contents[value.name] = int(value.rank > 0)
        elif role.equal_to and spec.special_values and not is_float(value.dtype) and not role.table_rows:
            contents[value.name] = int(spec.special_values[0])
        elif spec.bounds:
            contents[value.name] = spec.bounds[0]
    return contents


def _loop(
    graph: Graph, inspection: Inspection, first_axis: int, usual: Mapping[str, int], valid: Mapping[str, Content]
) -> tuple[Loop, list[Feed]]:
    state = state_ports(graph, inspection.inputs, inspection.outputs)
    sizes, prompt, contents = dict[str, Dim](usual), list[int](), dict(valid)
    if decoder := graph.decoder:
        tokens = graph.input_named(decoder.tokens)
        for size, name in ((tokens.shape[1], "count"), (decoder.past, "past")):
            sizes |= dict.fromkeys(dims.symbols_in(size), dims.symbol(name))
        sizes |= {name: dims.substitute(size, sizes) for name, size in sizes_while_growing(graph).items()}
        contents |= {decoder.beams: 0, **dict.fromkeys(decoder.positions, "positions")}
        if decoder.mask:
            contents[decoder.mask] = int(graph.input_named(decoder.mask).rank == 2)
        if not is_float(tokens.dtype) and (dims.name_of(tokens.shape[1]) or tokens.shape[1] == 1):
            prompt, contents[decoder.tokens] = _PROMPT[: 1 if tokens.shape[1] == 1 else None], "tokens"
    feeds = []
    for given in inspection.inputs:
        if all(given.name != each.input for each in state):
            shape = [dims.substitute(size, sizes) for size in graph.input_named(given.name).shape[first_axis:]]
            feeds.append(Feed(port(given.name, shape, given.dtype), contents.get(given.name, 0)))
    return Loop(state, prompt), feeds
