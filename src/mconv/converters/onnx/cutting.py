"""Copies nodes of an ONNX model as they are, in the model's own opsets."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from mconv.converters.cutter import CannotCut, Cutter, FileLayer, read_range
from mconv.converters.file_names import companion
from mconv.converters.onnx.importer import used_names
from mconv.converters.onnx.loading import data_range, load_model, tensors_in
from mconv.results.conversions import Port

_MAX_EMBEDDED_BYTES = 2**30  # protobuf ends at twice this


class OnnxCutter(Cutter):
    def __init__(self, path: Path, weights: Path) -> None:
        self._path, self._model = path, load_model(path)
        graph = self._model.graph
        self._nodes = {_described(node): node for node in graph.node}
        constants = {tensor.name for tensor in graph.initializer}
        super().__init__(_in_order(list(self._nodes)), {value.name for value in graph.input} - constants)

    def _write(
        self, path: Path, layers: Sequence[FileLayer], inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> list[Path]:
        whole = self._model
        model = ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
        graph, used = model.graph, {name for layer in layers for name in layer.inputs}
        used -= {port.name for port in inputs}
        graph.name = "part"
        graph.node.extend(self._nodes[layer] for layer in layers)
        graph.initializer.extend(tensor for tensor in whole.graph.initializer if tensor.name in used)
        graph.sparse_initializer.extend(each for each in whole.graph.sparse_initializer if each.values.name in used)
        graph.input.extend(_declared(port, port.shape) for port in inputs)
        graph.input.extend(value for value in whole.graph.input if value.name in used)  # weights, in early versions
        graph.output.extend(_declared(port, port.shape and [None] * len(port.shape)) for port in outputs)
        size = sum(map(self._embed, chain(tensors_in(graph), *map(tensors_in, model.functions))))
        is_large = size > _MAX_EMBEDDED_BYTES
        onnx.save(model, path, save_as_external_data=is_large, location=companion(path).name)
        return [path, companion(path)] if is_large else [path]

    def _embed(self, tensor: TensorProto) -> int:
        """Puts the data of a tensor in the place of its reference, and returns how many bytes that is."""
        if place := data_range(tensor, self._path):
            tensor.raw_data = read_range(*place)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        return place[2] if place else 0


def _described(node: NodeProto) -> FileLayer:
    outputs, reads_only_sizes = [name for name in node.output if name], node.op_type in ("Shape", "Size")
    return FileLayer(node.name or next(iter(outputs), ""), used_names(node), outputs, reads_only_sizes=reads_only_sizes)


def _in_order(layers: list[FileLayer]) -> list[FileLayer]:
    """onnxruntime takes nodes in any order."""
    places = {name: at for at, layer in enumerate(layers) for name in layer.outputs}
    earlier = {at: [places[name] for name in layer.inputs if name in places] for at, layer in enumerate(layers)}
    if all(other < at for at, others in earlier.items() for other in others):
        return layers
    try:
        return [layers[at] for at in TopologicalSorter(earlier).static_order()]
    except CycleError:
        raise CannotCut("its graph has a cycle") from None


def _declared(port: Port, shape: Sequence[int | str | None] | None) -> ValueInfoProto:
    """A tensor that has not been computed yet has neither a shape nor a type."""
    if shape is None:
        return ValueInfoProto(name=port.name)
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), shape)
