"""Makes one model of a group of stages, and checks it against the stages run one after another."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from mconv import checker
from mconv.api import formats, options
from mconv.api.conversion import require_options, write_and_check
from mconv.api.formats import PathLike, Progress
from mconv.api.options import CheckOptions
from mconv.api.pipelines.resolution import Bindings, Resolved
from mconv.api.planning import make_plan
from mconv.converters import file_names, overwriting
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.pipeline.descriptor import model_stem
from mconv.converters.reader import Reader, own_ports, port
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, Unsupported, UsageError
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.description import Description
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.pipeline import End, Feed, Stage
from mconv.passes import joining, optimize
from mconv.passes.precision import set_precision
from mconv.passes.preprocessing import add_preprocessing
from mconv.results import Conversion
from mconv.support.selection import Selection, ShapeOption, StatedShape, parse_shapes, require_name


def fuse_pipeline(
    source: PathLike,
    target: PathLike,
    *,
    group: str | None = None,
    wires: Sequence[str] = (),
    models: PathLike | None = None,
    bind: Bindings = (),
    input_shapes: ShapeOption = None,
    precision: str = "keep",
    opset: int | None = None,
    check: bool = True,
    progress: Progress = formats.quietly,
    **checking: Unpack[CheckOptions],
) -> Conversion:
    """`wires` are strings "STAGE:OUT=STAGE:IN". A stage that no wire leads to is wired by shape."""
    destination = Path(target)
    target_format = file_names.format_of_target(destination).key
    require_options(target_format, precision, opset)
    options.validate(checking, check)
    if precision == "int8":
        raise UsageError("fusing does not quantise", "fuse first, and then convert the result with --precision int8")
    resolved = Resolved(source, models, bind)
    stages = _chosen(resolved, group)
    resolved.require_models(stages)
    fusion = _Fusion(resolved, stages, target_format, [wires] if isinstance(wires, str) else wires, input_shapes)
    for stage in stages:
        progress(f"reading {stage.name}")
        fusion.add(stage)
    graph, chain = fusion.finish()
    overwriting.require_free(destination, fusion.files)
    options.protect(checking, [*fusion.files, destination, file_names.companion(destination)])
    add_preprocessing(graph, options.preprocessing(checking, graph.inputs))
    optimize(graph)
    set_precision(graph, precision)
    plan = make_plan(graph, chain, "fp32" if precision == "keep" else precision, checking) if check else None
    refusal = f"the fused model cannot be written as {FORMATS[target_format].name}"
    return write_and_check(graph, destination, opset, plan, checking, progress, refusal, lambda: len(graph.nodes))


def _chosen(resolved: Resolved, group: str | None) -> Sequence[Stage]:
    pipeline, names = resolved.pipeline, list(resolved.pipeline.groups)
    if group is None and len(names) > 1:
        raise UsageError(f"{resolved.path.name} has {len(names)} groups", f"pick one with --group: {', '.join(names)}")
    if group is None:
        return pipeline.members(names[0]) if names else pipeline.stages
    require_name(group, names, "group", "pipeline")
    if not pipeline.members(group):
        raise ModelError(f'the group "{group}" has no stages', "give some stages this group")
    return pipeline.members(group)


class _Fusion:
    def __init__(
        self, resolved: Resolved, stages: Sequence[Stage], target_format: str, wires: Sequence[str], shapes: ShapeOption
    ) -> None:
        self.resolved, self.stages, self.target_format = resolved, stages, target_format
        names, pipeline = {stage.name for stage in stages}, resolved.pipeline
        self.wires = {end: origin for end, origin in pipeline.wires.items() if {end.stage, origin.stage} <= names}
        self.wires |= dict(map(self._parse_wire, wires))
        self.feeds = {feed.end: feed for feed in pipeline.feeds if feed.end not in self.wires}
        self.shapes = {
            self._parse_end(name) or End(stages[0].name, name): shape for name, shape in parse_shapes(shapes).items()
        }
        self.graph, self.files = Graph(notes=list(pipeline.notes)), [resolved.path]
        self.inputs: dict[End, Value] = {}
        self.outputs: dict[End, Value] = {}
        self.constants: dict[End, Array] = {}
        self.models: dict[str, checker.ModelFile] = {}
        self.table_rows: dict[End, int] = {}
        self.optional: dict[End, Value] = {}
        self.descriptions: dict[str, Description] = {}

    def _parse_end(self, spelled: str) -> End | None:
        """A stage goes by its name, or by an end of its model's name that no other in the group has."""
        name_hint, colon, tensor = spelled.partition(":")
        exact = [stage for stage in self.stages if name_hint in (stage.name, stage.model)]
        matches = exact or [
            stage
            for stage in self.stages
            if re.search(rf"(^|[\W_]){re.escape(name_hint)}($|[\W_])", model_stem(stage.model))
        ]
        return End(matches[0].name, tensor) if colon and len(matches) == 1 else None

    def _parse_wire(self, spelled: str) -> tuple[End, End]:
        origin, end = map(self._parse_end, spelled.partition("=")[::2])
        order = [stage.name for stage in self.stages]
        if not origin or not end or order.index(origin.stage) >= order.index(end.stage):
            raise UsageError(
                f'"{spelled}" is no wire from one stage to a later one',
                f"write STAGE:OUT=STAGE:IN with the stages {', '.join(order)}",
            )
        return end, origin

    def add(self, stage: Stage) -> None:
        model = self._open(stage)
        alone = model.read(self.target_format)
        if alone.states or alone.opaque_outputs:
            raise ModelError(
                f"{stage.name} keeps state between calls, and such stages are not fused", "convert it by itself"
            )
        fed = self._fed(stage, alone)
        part = model.read(self.target_format, joining.sizes_from(alone, fed, f"_{len(self.models) + 1}"))
        self.inputs |= {End(stage.name, value.name): value for value in part.inputs if value.name not in fed}
        self.table_rows |= {End(stage.name, name): rows for name, rows in part.table_rows.items()}
        try:
            joining.append(self.graph, part, stage.name, fed)
        except Unsupported as error:
            raise ModelError(f"{stage.name} cannot be joined: {error}", "check the wires and --input-shape") from None
        self.outputs |= {End(stage.name, output.name): output.value for output in part.outputs}
        self.optional |= {End(stage.name, value.name): value for value in part.defaults}
        self.graph.defaults |= part.defaults
        self.descriptions[stage.name] = part.description
        self.files += model.files()
        is_cut, may_resize = bool(model.selection.outputs), bool(model.selection.shapes)
        self.models[stage.name] = checker.ModelFile(
            model.format,
            model.path,
            model.weights,
            *own_ports(alone, model.format),
            is_cut=is_cut,
            may_resize=may_resize,
        )

    def _open(self, stage: Stage) -> Reader:
        assert stage.path
        source_format, interface = detect_format(stage.path).key, self.resolved.interface(stage.path)
        shapes: dict[str, StatedShape] = {}
        for end, origin in self.wires.items() if source_format == "ncnn" else ():  # it may not know even the rank
            if end.stage == stage.name and origin in self.outputs and interface and end.tensor in interface.inputs:
                shape = tuple(dim if isinstance(dim, int) else "?" for dim in self.outputs[origin].shape)
                shapes[end.tensor] = shape if len(shape) > 1 and shape[0] in (1, "?") else (1, *shape)
        shapes |= parse_shapes(stage.input_shapes) | {
            end.tensor: shape for end, shape in self.shapes.items() if end.stage == stage.name
        }
        inner = [
            origin.tensor
            for origin in self.wires.values()
            if origin.stage == stage.name and interface and origin.tensor not in interface.outputs
        ]
        outputs = list(dict.fromkeys([*interface.outputs, *inner])) if interface and inner else []
        return open_reader(stage.path, FORMATS[source_format], Selection(shapes, outputs=outputs))

    def _fed(self, stage: Stage, alone: Graph) -> dict[str, Value]:
        inputs = {value.name: value for value in alone.inputs}
        stated = [end for end in (*self.wires, *self.feeds) if end.stage == stage.name]
        for end in stated:
            require_name(end.tensor, inputs, "input", f"stage {stage.name}")
        if self.models and not any(end in self.wires for end in stated):
            offered = {end: value for end, value in self.outputs.items() if end not in self.wires.values()}
            found = joining.wire_by_shape(
                stage.name, [value for name, value in inputs.items() if End(stage.name, name) not in stated], offered
            )
            self.graph.notes += [f"{origin} feeds {end}, by its shape" for end, origin in found.items()]
            self.wires |= found
        fed = {end.tensor: self.outputs[origin] for end, origin in self.wires.items() if end.stage == stage.name}
        for end in (end for end in stated if end in self.feeds):
            self.constants[end] = self._content(self.feeds[end], inputs[end.tensor])
            fed[end.tensor] = Builder(self.graph).const(self.constants[end])
        for name, value in fed.items():
            if joining.aligned(value.shape, inputs[name].shape) is None:
                message = f"{stage.name}:{name} takes {list(inputs[name].shape)}, but would get {list(value.shape)}"
                raise ModelError(message, "check the wires and the feeds")
        return fed

    def _content(self, feed: Feed, like: Value) -> Array:
        path = self.resolved.find_asset(feed.asset) if feed.asset else None
        if feed.asset and not path:
            raise ModelError(
                f"the asset {feed.asset}, which feeds {feed.end}, is missing", "put it beside the descriptor"
            )
        self.files += [path] if path else []
        try:
            if path and path.suffix.lower() != ".npy":
                return np.fromfile(path, np.dtype(like.dtype).newbyteorder("<")).reshape(_pattern(like.shape))
            values = np.asarray(np.load(path, allow_pickle=False) if path else feed.constant).astype(like.dtype)
            return np.broadcast_to(values, _pattern(like.shape)).copy() if values.size == 1 else values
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

    def finish(self) -> tuple[Graph, checker.ModelFile]:
        graph, exits = self.graph, [end for end in self.outputs if end not in self.wires.values()]
        names = joining.plain_names([*self.inputs, *self.optional, *exits])
        for end, value in (self.inputs | self.optional).items():
            value.name = names[end]
        graph.description = self._description(names)
        graph.table_rows = {names[end]: rows for end, rows in self.table_rows.items() if end in self.inputs}
        graph.outputs = [Output(names[end], self.outputs[end]) for end in exits]
        links = []
        for stage, model in self.models.items():
            ends = [End(stage, given.name) for given in model.inputs]
            feeds = [
                self.constants[end]
                if end in self.constants
                else names.get(origin := self.wires.get(end, end), str(origin))
                for end in ends
            ]
            links.append(
                checker.Stage(model, feeds, [names.get(End(stage, name), f"{stage}:{name}") for name in model.outputs])
            )
        ports, path = [port(value.name, value.shape, value.dtype) for value in graph.inputs], self.resolved.path
        return graph, checker.ModelFile(
            "chain", path, path, ports, [output.name for output in graph.outputs], stages=links
        )


def _pattern(shape: dims.Shape) -> list[int]:
    """For numpy: a dynamic batch is 1, and one other dynamic size follows from the data."""
    return [
        dim if isinstance(dim, int) else 1 if axis == 0 and len(shape) > 1 else -1 for axis, dim in enumerate(shape)
    ]
