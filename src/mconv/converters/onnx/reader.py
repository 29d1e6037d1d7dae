"""The reader of ONNX files: their interface, cuts, and the walk over their nodes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnx import TensorProto, ValueInfoProto, defs

from mconv.converters.obstacles import Obstacles
from mconv.converters.onnx.defaults import has_shape_of, inputs_with_defaults, lists_weights_as_inputs
from mconv.converters.onnx.importer import Importer, SourceNode, format_labels, opsets_of, used_names
from mconv.converters.onnx.loading import DTYPES, data_files, dtype_of, load_model, tensor_of, tensors_in
from mconv.converters.onnx.metadata import read_description
from mconv.converters.onnx.ranks import RankChoices, with_only_possible_ranks
from mconv.converters.reader import Reader, axis_names, input_shape, port
from mconv.errors import ModelError, NeedsShape, Unsupported
from mconv.ir.description import listed
from mconv.ir.dims import Dim
from mconv.ir.dtypes import bits, computed_as
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.results.conversions import Port
from mconv.support.notes import collected_notes, note
from mconv.support.selection import Selection, StatedShape, name_and_bounds, require_name

_MAX_DEFAULTS_TRIED = 8  # each costs a pass over the model
_AFTER_ANY_MODEL = ("ZipMap", "ArrayFeatureExtractor", "Normalizer", "LabelEncoder")  # they also end neural networks
_PLACEHOLDERS = ("", "?", "-1", "none", "null", "unk", "unknown", "dynamic")  # names that do not make two sizes equal


def _shape(info: ValueInfoProto) -> StatedShape | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    sizes: list[int | str] = []
    for dim in info.type.tensor_type.shape.dim:
        name = re.sub(r"\W+", "_", dim.dim_param)
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            sizes.append(dim.dim_value)
        elif dim.dim_param.lower() in _PLACEHOLDERS or name in sizes:
            # Exporters give height and width one name, and runtimes do not hold them to it.
            sizes.append("?")
        else:
            sizes.append(name)
    return tuple(sizes)


def _stays_unused(info: ValueInfoProto, selection: Selection) -> bool:
    """Whether an input that nothing needs is kept. No target could hold strings, such as the labels for training."""
    return not selection.inputs and not (selection.outputs and info.type.tensor_type.elem_type == TensorProto.STRING)


class OnnxReader(Reader):
    format = "onnx"

    def __init__(self, path: Path, selection: Selection, translation: Path | None = None) -> None:
        """With a `translation`, that ONNX file is read in the place of the source."""
        super().__init__(path, path, selection)
        self._onnx_path = translation or path
        self.model = load_model(self._onnx_path)
        self.values: Mapping[str, object] = {}
        graph, self.opsets = self.model.graph, opsets_of(self.model)
        if self.opsets.get("", 1) > defs.onnx_opset_version():
            raise ModelError(
                f"{path} has opset {self.opsets['']}, and mconv reads up to {defs.onnx_opset_version()}",
                "update the onnx package",
            )
        if not graph.output or graph.sparse_initializer:
            raise ModelError(
                f"{path} has {'sparse weights' if graph.output else 'no outputs'}",
                "get or export the model again, with dense weights",
            )
        self._files = data_files(self.model, self._onnx_path)
        self.initializers = {proto.name: proto for proto in graph.initializer}
        self.infos = {info.name: info for info in (*graph.value_info, *graph.output, *graph.input)}
        self.producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
        for name in (*selection.inputs, *selection.outputs):
            require_name(name, self.producers.keys() | self.infos.keys() | self.initializers.keys(), "tensor")
        self.output_names = list(selection.outputs) or [output.name for output in graph.output]
        self._exact: set[int] = set()
        self.order, used = self._needed_nodes()
        self._exact = self._exact_nodes()
        own = [
            info.name
            for info in graph.input
            if info.name not in self.initializers and (info.name in used or _stays_unused(info, selection))
        ]
        self.input_names = list(dict.fromkeys([*selection.inputs, *own]))
        self.stated = selection.shapes_of(self.input_names)
        is_cut = bool(selection.inputs or selection.outputs)
        self.optional_names = [
            name
            for name in inputs_with_defaults(self.model)
            if name not in self.input_names and (name in used or not is_cut)
        ]
        self.description = read_description(self.model)

    def _needed_nodes(self) -> tuple[list[int], set[str]]:
        """The nodes in topological order, which is the file's wherever it allows, and the tensors that they use."""
        nodes, order, used = self.model.graph.node, {}, set(self.output_names)

        def producers_of(names: list[str]) -> Iterator[int]:
            return (
                self.producers[name] for name in names if name in self.producers and name not in self.selection.inputs
            )

        inputs: dict[int, list[str]] = {}
        worklist = list(producers_of(self.output_names))
        while worklist:
            if (index := worklist.pop()) not in inputs:
                inputs[index] = used_names(nodes[index])
                used.update(inputs[index])
                worklist += producers_of(inputs[index])
        path: list[int] = []
        for first in sorted(inputs):
            path.append(first)
            while path:
                earlier = next((index for index in producers_of(inputs[path[-1]]) if index not in order), None)
                if earlier is None:
                    order[path.pop()] = True
                elif earlier in path:
                    raise ModelError(
                        f"{self.path} is damaged: {self._origin(earlier)} depends on itself", "export the model again"
                    )
                else:
                    path.append(earlier)
        return list(order), used

    def _exact_nodes(self) -> set[int]:
        """Classical models and what feeds them. Their features have any size, and meet thresholds and categories."""
        nodes = self.model.graph.node
        exact = {index for index in self.order if nodes[index].domain == "ai.onnx.ml"}
        exact -= {index for index in exact if nodes[index].op_type in _AFTER_ANY_MODEL}
        for index in reversed(self.order):
            if index in exact:
                exact.update(self.producers[name] for name in used_names(nodes[index]) if name in self.producers)
        return exact

    def _origin(self, index: int) -> Origin:
        node = self.model.graph.node[index]
        return Origin(str(index), node.name or next(iter(node.output), ""), node.op_type, index in self._exact)

    def origins(self) -> list[Origin]:
        return [*map(self._origin, range(len(self.model.graph.node)))]

    def files(self) -> list[Path]:
        return self._files

    def rounds_activations(self) -> bool:
        nodes = self.model.graph.node
        unpacked = [node for node in nodes if node.op_type == "DequantizeLinear" and node.input[0] in self.initializers]
        weights = {node.output[0] for node in unpacked}
        return any(node.op_type == "MatMul" and not weights.isdisjoint(node.input[1:]) for node in nodes)

    def weight_count(self) -> int:
        return sum(math.prod(proto.dims) for proto in tensors_in(self.model.graph))

    def _stated_port(self, name: str) -> Port:
        info = self.infos.get(name, ValueInfoProto())
        return Port(name, _shape(info), DTYPES.get(info.type.tensor_type.elem_type, "?"))

    def stated_ports(self) -> tuple[list[Port], list[Port]]:
        return [*map(self._stated_port, self.input_names)], [*map(self._stated_port, self.output_names)]

    def layer_outputs(self) -> list[list[Port]]:
        def described(name: str) -> Port:
            value = self.values.get(name)
            return port(name, value.shape, value.dtype) if isinstance(value, Value) else self._stated_port(name)

        return [[described(name) for name in node.output if name] for node in self.model.graph.node]

    def _own_shape(self, name: str, info: ValueInfoProto) -> StatedShape | None:
        """An input that the model expands may be smaller than the others, even where its sizes have their names."""
        shape, nodes = _shape(info), self.model.graph.node
        if shape is None or all(isinstance(size, int) for size in shape) or len(self.input_names) == 1:
            return shape
        if self._is_mask_of_first_call(name, shape):
            return shape[0], "?"
        is_expanded = any(node.op_type == "Expand" and node.input[:1] == [name] for node in nodes)
        return tuple(size if isinstance(size, int) else "?" for size in shape) if is_expanded else shape

    def _is_mask_of_first_call(self, name: str, shape: StatedShape) -> bool:
        """A merged decoder may state its mask as long as the new tokens, although it covers the cached ones too."""
        if "mask" not in name or len(shape) != 2 or not any(node.op_type == "If" for node in self.model.graph.node):
            return False
        others = [self._stated_port(other) for other in self.input_names if other != name]
        return any("past" in each.name for each in others) and any(each.shape == shape for each in others)

    def _make_input(self, index: int, name: str, sizes: Mapping[str, Dim]) -> Value:
        info = self.infos.get(name, ValueInfoProto())
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            raise Unsupported("it is no tensor")
        stated = self.stated.get(name, self._own_shape(name, info))
        dtype = dtype_of(info.type.tensor_type.elem_type or TensorProto.FLOAT)
        if stated is None:
            raise NeedsShape("the file does not state its rank")
        names, own = axis_names(stated, index), _shape(info) or ()
        for axis, (size, own_size) in enumerate(zip(stated, own) if len(own) == len(stated) else ()):
            if ".." in str(size):  # the file's name ties the size to those of other inputs
                names[axis] = name_and_bounds(own_size)[0] or names[axis]
        return Value(input_shape(stated, names, sizes), _port_type(dtype), name)

    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]:
        # An input with a default stays one if that is asked for, unless an op needs it to be a constant.
        if self.optional_names and lists_weights_as_inputs(self.model.graph):
            candidates, reason = [], "the file lists its weights as inputs"
        elif self.form.keeps_defaults:
            candidates, reason = self.optional_names, "mconv needs a fixed shape or value there"
        else:
            candidates, reason = [], "only ONNX has defaults"
        kept = [
            name
            for name in candidates
            if name not in self.output_names and has_shape_of(self.infos[name], self.initializers[name])
        ]
        graph, obstacles, notes = self._build_graph(sizes, kept)
        if obstacles and kept:
            tried, kept = kept[:_MAX_DEFAULTS_TRIED], []
            for name in tried:
                if not self._build_graph(sizes, [*kept, name])[1]:
                    kept.append(name)
            graph, obstacles, notes = self._build_graph(sizes, kept)
        note(*notes)
        if fixed := [name for name in self.optional_names if name not in kept]:
            note(
                f"an input with a default becomes that constant, as {reason}: {listed(fixed)}; "
                "--input-tensor NAME makes it an input that must be fed"
            )
        return graph, obstacles

    def _build_graph(self, sizes: Mapping[str, Dim], optional_names: list[str]) -> tuple[Graph, Obstacles, list[str]]:
        def build(ranks: RankChoices) -> tuple[Importer, Obstacles, list[str]]:
            with collected_notes() as notes:
                return *self._import(sizes, optional_names, ranks), notes

        b, obstacles, notes = with_only_possible_ranks(build, may_run=lambda built: not built[1].has_mismatch)
        self.values = b.visible
        return b.graph, obstacles, notes

    def _import(
        self, sizes: Mapping[str, Dim], optional_names: list[str], ranks: RankChoices
    ) -> tuple[Importer, Obstacles]:
        graph, obstacles = Graph(description=self.description), Obstacles()
        b = Importer(graph, self.model, self._onnx_path, self.form, ranks)
        b.output_names = self.output_names
        for index, name in enumerate(self.input_names):
            b.origins = (Origin("input", name, "Input"),)
            with obstacles.at(f'input "{name}"'):
                value = self.add_input(b, self._make_input(index, name, sizes))
                b.visible[name] = b.cast(value, computed_as(value.dtype))
                if value.dtype == "float16":
                    b.round_to("fp16")
        for name in optional_names:
            b.origins = (Origin("input", name, "Input"),)
            with obstacles.at(f'input "{name}"'):
                default = tensor_of(self.initializers[name], self._onnx_path)
                graph.defaults[value := Value(default.shape, _port_type(default.dtype), name)] = default
                b.visible[name] = b.cast(value, computed_as(value.dtype))
        for index in self.order:
            node, b.origins = self.model.graph.node[index], (self._origin(index),)
            op, names = SourceNode(node, self.opsets, {}), used_names(node)
            with obstacles.at(b.origins[0]):
                if self._load_inputs(b, names) or not b.can_import(op):
                    for name, result in b.import_node(op).items():
                        b.visible.setdefault(name, result)
                        if isinstance(result, Value):
                            result.name = result.name or name
                    continue
            obstacles.stop_at(value for value in map(b.visible.get, names) if isinstance(value, Value))
        for name in self.output_names:
            with obstacles.at(f'output "{name}"'):
                if self._load_inputs(b, [name]):
                    graph.outputs.append(Output(name, self._as_declared(b, name)))
                    obstacles.stop_at([b.visible[name]])
        return b, obstacles

    def _load_inputs(self, b: Importer, names: list[str]) -> bool:
        """Makes the weights among these tensors visible, and returns whether all of them now are."""
        for name in (name for name in names if name not in b.visible):
            if name in self.initializers:
                b.visible[name] = b.tensor(self.initializers[name])
            elif name not in self.producers and name not in self.input_names:
                raise Unsupported(f'nothing makes its input "{name}"')
        return all(name in b.visible for name in names)

    def _as_declared(self, b: Importer, name: str) -> Value:
        value = b.visible[name]
        if not isinstance(value, Value):
            raise Unsupported("it is no tensor")
        if value in b.labels:
            note(f'"{name}" holds no strings, but their indices in {format_labels(b.labels[value])}')
            return value
        declared = self.infos[name].type.tensor_type.elem_type if name in self.infos else 0
        return b.cast(value, _port_type(dtype_of(declared) if declared else value.dtype))


def _port_type(dtype: str) -> str:
    if dtype == "bfloat16" or bits(dtype) < 8:
        raise Unsupported(f"mconv does not handle inputs and outputs of the type {dtype}")
    return dtype
