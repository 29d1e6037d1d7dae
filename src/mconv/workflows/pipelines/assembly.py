"""Joins the graphs of some stages into one, along their wires and feeds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from mconv.checker import specs
from mconv.checker.plan.planning import source_file
from mconv.converters.dispatch import form_for, open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.pipeline.tokens import model_stem
from mconv.converters.profile import Profile
from mconv.converters.reader import Reader, port
from mconv.errors import ModelError, Unsupported, UsageError
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.description import Description
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.pipeline import End, Feed, Stage
from mconv.passes import joining, pass_lists
from mconv.passes.driver import after_reading, run_passes
from mconv.support.notes import collected_notes, note
from mconv.support.selection import Selection, StatedShape, parse_shapes, require_name
from mconv.workflows.pipelines.resolution import ResolvedPipeline


class Assembler:
    """Takes the stages in their order, and then gives the joined graph and the chain that it must match."""

    def __init__(
        self,
        resolved: ResolvedPipeline,
        stages: Sequence[Stage],
        profile: Profile,
        wires: Sequence[str],
        shapes: Mapping[str, StatedShape],
    ) -> None:
        self.resolved, self.stages, self.profile = resolved, stages, profile
        names, pipeline = {stage.name for stage in stages}, resolved.pipeline
        self.wires = {end: origin for end, origin in pipeline.wires.items() if {end.stage, origin.stage} <= names}
        self.wires |= dict(map(self._parse_wire, wires))
        self.feeds = {feed.end: feed for feed in pipeline.feeds if feed.end not in self.wires}
        self.shapes = {self._parse_end(name) or End(stages[0].name, name): shape for name, shape in shapes.items()}
        self.graph, self.files = Graph(), [resolved.path]
        self.layer_count = 0
        self.inputs: dict[End, Value] = {}
        self.outputs: dict[End, Value] = {}
        self.constants: dict[End, Array] = {}
        self.models: dict[str, specs.ModelFile] = {}
        self.table_rows: dict[End, int] = {}
        self.optional: dict[End, Value] = {}
        self.descriptions: dict[str, Description] = {}

    def _parse_end(self, text: str) -> End | None:
        """A stage goes by its name, or by an end of its model's name that no other in the group has."""
        stage_name, colon, tensor = text.partition(":")
        exact = [stage for stage in self.stages if stage_name in (stage.name, stage.model)]
        matches = exact or [
            stage
            for stage in self.stages
            if re.search(rf"(^|[\W_]){re.escape(stage_name)}($|[\W_])", model_stem(stage.model))
        ]
        return End(matches[0].name, tensor) if colon and len(matches) == 1 else None

    def _parse_wire(self, text: str) -> tuple[End, End]:
        left, _, right = text.partition("=")
        origin, end = self._parse_end(left), self._parse_end(right)
        order = [stage.name for stage in self.stages]
        if not origin or not end or order.index(origin.stage) >= order.index(end.stage):
            raise UsageError(
                f'"{text}" is no wire from one stage to a later one',
                f"write STAGE:OUT=STAGE:IN with the stages {', '.join(order)}",
            )
        return end, origin

    def add(self, stage: Stage) -> None:
        model = self._open(stage)
        with collected_notes():  # the second reading has them again
            alone = model.read(form := form_for(model, self.profile))
        if alone.hidden_states or alone.opaque_outputs:
            raise ModelError(
                f"{stage.name} keeps state between calls, and such stages are not fused", "convert it by itself"
            )
        fed = self._fed_inputs(stage, alone)
        with collected_notes() as notes:
            part = model.read(form, joining.sizes_from(alone, fed, f"_{len(self.models) + 1}"))
        note(*(type(text)(f"{stage.name}: {text}") for text in notes))
        after_reading(part, f"the pipeline up to {stage.name}", whole=self.graph)
        self.inputs |= {End(stage.name, value.name): value for value in part.inputs if value.name not in fed}
        self.table_rows |= {End(stage.name, name): rows for name, rows in part.table_rows.items()}
        try:
            run_passes(self.graph, pass_lists.joining(part, stage.name, fed))
        except Unsupported as error:
            raise ModelError(f"{stage.name} cannot be joined: {error}", "check the wires and --input-shape") from None
        self.outputs |= {End(stage.name, output.name): output.value for output in part.outputs}
        self.optional |= {End(stage.name, value.name): value for value in part.defaults}
        self.descriptions[stage.name] = part.description
        self.files += model.files()
        self.layer_count += len(model.origins())
        self.models[stage.name] = source_file(model, alone)

    def _open(self, stage: Stage) -> Reader:
        assert stage.path
        source_format, interface = detect_format(stage.path), self.resolved.interface(stage.path)
        shapes: dict[str, StatedShape] = {}
        if interface and not source_format.declares_ports:  # it may not know even the rank
            shapes |= self._wired_shapes(stage, interface.inputs)
        shapes |= parse_shapes(stage.input_shapes)
        shapes |= {end.tensor: shape for end, shape in self.shapes.items() if end.stage == stage.name}
        outputs: list[str] = []
        used = [origin.tensor for origin in self.wires.values() if origin.stage == stage.name]
        if interface and not set(used) <= set(interface.outputs):
            outputs = list(dict.fromkeys([*interface.outputs, *used]))
        return open_reader(stage.path, source_format, Selection(shapes, outputs=outputs))

    def _wired_shapes(self, stage: Stage, inputs: Sequence[str]) -> dict[str, StatedShape]:
        """The shapes that earlier stages give to these inputs, each with a batch axis."""
        shapes: dict[str, StatedShape] = {}
        for end, origin in self.wires.items():
            if end.stage == stage.name and origin in self.outputs and end.tensor in inputs:
                shape = tuple(dim if isinstance(dim, int) else "?" for dim in self.outputs[origin].shape)
                shapes[end.tensor] = shape if len(shape) > 1 and shape[0] in (1, "?") else (1, *shape)
        return shapes

    def _fed_inputs(self, stage: Stage, alone: Graph) -> dict[str, Value]:
        inputs = {value.name: value for value in alone.inputs}
        stated = [end for end in (*self.wires, *self.feeds) if end.stage == stage.name]
        for end in stated:
            require_name(end.tensor, inputs, "input", f"stage {stage.name}")
        if self.models and not any(end in self.wires for end in stated):
            offered = {end: value for end, value in self.outputs.items() if end not in self.wires.values()}
            found = joining.wire_by_shape(
                stage.name, [value for name, value in inputs.items() if End(stage.name, name) not in stated], offered
            )
            note(*(f"{origin} feeds {end}, by its shape" for end, origin in found.items()))
            self.wires |= found
        fed = {end.tensor: self.outputs[origin] for end, origin in self.wires.items() if end.stage == stage.name}
        for end in (end for end in stated if end in self.feeds):
            self.constants[end] = self._feed_content(self.feeds[end], inputs[end.tensor])
            fed[end.tensor] = Builder(self.graph).const(self.constants[end])
        for name, value in fed.items():
            if joining.aligned(value.shape, inputs[name].shape) is None:
                message = f"{stage.name}:{name} takes {list(inputs[name].shape)}, but would get {list(value.shape)}"
                raise ModelError(message, "check the wires and the feeds")
        return fed

    def _feed_content(self, feed: Feed, like: Value) -> Array:
        path = self.resolved.find_asset(feed.asset) if feed.asset else None
        if feed.asset and not path:
            raise ModelError(
                f"the asset {feed.asset}, which feeds {feed.end}, is missing", "put it beside the descriptor"
            )
        if path:
            self.files.append(path)
        try:
            if path and path.suffix.lower() != ".npy":
                return np.fromfile(path, np.dtype(like.dtype).newbyteorder("<")).reshape(_numpy_shape(like.shape))
            values = np.asarray(np.load(path, allow_pickle=False) if path else feed.constant).astype(like.dtype)
            return np.broadcast_to(values, _numpy_shape(like.shape)).copy() if values.size == 1 else values
        except (OSError, ValueError, OverflowError, EOFError):
            message = (
                f"{feed.asset or 'the constant'} does not fit {feed.end}, which takes {like.dtype} {list(like.shape)}"
            )
            raise ModelError(message, "give it that many values, or fix the input's sizes with --input-shape") from None

    def _description(self, names: dict[End, str]) -> Description:
        """A key on whose value the stages disagree gets the name of each stage in front."""
        whole = Description()
        for stage, part in self.descriptions.items():
            for key, value in part.metadata.items():
                is_agreed = all(other.metadata.get(key, value) == value for other in self.descriptions.values())
                whole.metadata[key if is_agreed else f"{stage}/{key}"] = value
        for end, name in names.items():
            if info := self.descriptions[end.stage].ports.get(end.tensor):
                whole.ports[name] = info
        return whole

    def _chain_feed(self, end: End, names: dict[End, str]) -> Array | str:
        """The constant that an input gets, or the name of its tensor in the chain."""
        if end in self.constants:
            return self.constants[end]
        origin = self.wires.get(end, end)
        return names.get(origin, str(origin))

    def finish(self) -> tuple[Graph, specs.ModelFile]:
        graph, results = self.graph, [end for end in self.outputs if end not in self.wires.values()]
        names = joining.plain_names([*self.inputs, *self.optional, *results])
        for end, value in (self.inputs | self.optional).items():
            value.name = names[end]
        graph.description = self._description(names)
        graph.table_rows = {names[end]: rows for end, rows in self.table_rows.items() if end in self.inputs}
        graph.outputs = [Output(names[end], self.outputs[end]) for end in results]
        links = []
        for stage, model in self.models.items():
            feeds = [self._chain_feed(End(stage, given.name), names) for given in model.inputs]
            links.append(
                specs.Stage(model, feeds, [names.get(End(stage, name), f"{stage}:{name}") for name in model.outputs])
            )
        ports, path = [port(value.name, value.shape, value.dtype) for value in graph.inputs], self.resolved.path
        return graph, specs.ModelFile(
            "chain", path, path, ports, [output.name for output in graph.outputs], stages=links
        )


def _numpy_shape(shape: dims.Shape) -> list[int]:
    """For numpy: a dynamic batch is 1, and one other dynamic size follows from the data."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape]
    if len(shape) > 1 and sizes[0] == -1:
        sizes[0] = 1
    return sizes
