"""The ports that `--rename`, `--port-names` and `--channels-first` are meant for."""

from __future__ import annotations

from collections import Counter

from mconv.errors import UsageError
from mconv.ir.dims import Shape
from mconv.ir.graph import Graph
from mconv.options.checking import CheckOptions, new_names
from mconv.passes.ports import move_channels_first
from mconv.support.selection import as_names, require_name


def change_ports(graph: Graph, options: CheckOptions) -> bool:
    """Gives the graph the ports that the user wants. Returns whether it has gained layers for that."""
    graph.description.new_input_names, graph.description.new_output_names = _port_names(options, graph)
    if axes := channel_axes(options, graph):
        move_channels_first(graph, axes)
    return bool(axes)


def _port_names(options: CheckOptions, graph: Graph) -> tuple[dict[str, str], dict[str, str]]:
    """The new names of inputs and of outputs, by their old ones."""
    sides = [value.name for value in graph.inputs], [output.name for output in graph.outputs]
    renamed = new_names(options)
    for name in renamed:
        require_name(name, dict.fromkeys([*sides[0], *sides[1]]), "port")
    # Such state is found by its names, and no application knows a number for it.
    kept = {name for each in graph.state if each.is_hidden or graph.decoder for name in (each.input, each.output)}
    inputs, outputs = (
        {name: f"{word}{at}" for at, name in enumerate(name for name in names if name not in kept)}
        if options.get("port_names") == "numbered"
        else {}
        for word, names in zip(("in", "out"), sides)
    )
    owners = {
        (new.get(name, name), name)
        for new, names in ((inputs | renamed, sides[0]), (outputs | renamed, sides[1]))
        for name in names
    }
    if taken := sorted(name for name, count in Counter(new for new, _ in owners).items() if count > 1):
        raise UsageError(f'two ports would be named "{taken[0]}"', "give each a name of its own with --rename")
    return inputs | renamed, outputs | renamed


def channel_axes(options: CheckOptions, graph: Graph) -> dict[str, int]:
    """By the name of a port, where its last axis is to go, counted from the end."""
    shapes = {output.name: output.value.shape for output in graph.outputs}
    shapes = {value.name: value.shape for value in graph.inputs} | shapes
    axes = {}
    for name in as_names(options.get("channels_first") or ()):
        require_name(name, shapes, "port")
        if any(name in (each.input, each.output) for each in graph.state):
            raise UsageError(f'"{name}" is state, which only passes from call to call', "leave out --channels-first")
        if len(shapes[name]) < 3:
            message = f'"{name}" has the shape {list(shapes[name])}, so there is nothing to move its channels before'
            raise UsageError(message, "give --channels-first only for ports of three or more axes")
        axes[name] = int(_has_batch_axis(shapes[name])) - len(shapes[name])
    return axes


def _has_batch_axis(shape: Shape) -> bool:
    """Three axes are an image by itself if they end in 1, 3 or 4 channels, and else a batch of sequences."""
    return len(shape) > 3 or shape[0] == 1 or shape[-1] not in (1, 3, 4)
