"""onnxruntime. A source runs without its graph optimisations, and a target with them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from mconv.checker.runtimes.runner import InnerTensor, NothingToChange, Runner
from mconv.checker.specs import DEFAULTS, EXACT_SUMS, TIMED, Array, Case, ModelFile
from mconv.results.conversions import Port

_PROVIDERS = ["CPUExecutionProvider"]
_LABEL_LISTS = (
    "classlabels_strings", "classes_strings", "cats_strings", "values_strings", "values_tensor", "value_strings",
    "value",
)  # fmt: skip
_CONFIGURATIONS = {
    "": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    EXACT_SUMS: onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    DEFAULTS: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
    TIMED: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def _names_used(node: Any) -> list[str]:
    nested = [attr.g for attr in node.attribute if attr.HasField("g")]
    return [
        *node.input,
        *(name for graph in nested for inner in graph.node for name in _names_used(inner)),
        *(output.name for graph in nested for output in graph.output),
    ]


def _port(node: Any) -> Port:
    dtype = node.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) or (size and size.isidentifier()) else "?" for size in node.shape)
    if _has_labels(node):
        dtype = "int64" if dtype == "string" else "float32"
    return Port(node.name, shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))


def _has_labels(node: Any) -> bool:
    """Whether an output holds strings, or maps from labels to scores."""
    return node.type == "tensor(string)" or node.type.startswith("seq(map(")


def _labels_of(graph: Any, name: str) -> list[Any]:
    """The list that a tensor's labels come from, at the nearest node or weight before it that has one."""
    producers = {output: node for node in graph.node for output in node.output}
    while name in producers:
        node = producers[name]
        attrs = {attr.name: attr for attr in node.attribute}
        if "classlabels_int64s" in attrs and node.op_type == "ZipMap" and attrs["classlabels_int64s"].ints:
            return list(attrs["classlabels_int64s"].ints)
        lists = [attrs[key].strings or attrs[key].t.string_data for key in _LABEL_LISTS if key in attrs]
        if labels := [label.decode() for each in lists for label in each]:
            if "default_tensor" in attrs:
                return [*labels, attrs["default_tensor"].t.string_data[0].decode()]
            if node.op_type in ("LabelEncoder", "CategoryMapper"):
                return [*labels, attrs["default_string"].s.decode() if "default_string" in attrs else "_Unused"]
            return labels
        name = node.input[0] if node.input else ""
    return [label.decode() for tensor in graph.initializer if tensor.name == name for label in tensor.string_data]


class OnnxRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = _CONFIGURATIONS[model.configuration]
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the other side needs the cores
        if model.configuration == TIMED or (model.is_small and model.configuration != DEFAULTS):
            options.intra_op_num_threads = 1
        self.options = options
        self._is_upgraded = self._has_flat_slopes = False
        try:
            if model.is_cut or model.noise or model.perturbed_weights or model.configuration == EXACT_SUMS:
                self.session = self._open(self._edited() if model.is_cut else self._proto())
            else:
                self.session = onnxruntime.InferenceSession(model.path, options, _PROVIDERS)
        except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):
            from mconv.checker.runtimes.onnx_opsets import is_early

            if not is_early(self._proto()):
                raise
            self._is_upgraded = True
            self.session = self._open(self._edited() if model.is_cut else self._proto())

    def _proto(self) -> Any:
        import onnx

        from mconv.checker.runtimes.onnx_noise import with_fixed_noise
        from mconv.checker.runtimes.onnx_opsets import raise_opset, spread_slopes
        from mconv.checker.runtimes.onnx_rounding import perturb_weights, widen_sums

        proto = onnx.load(self.model.path, load_external_data=False)
        if self._is_upgraded:
            raise_opset(proto)
        if self._has_flat_slopes:
            spread_slopes(proto)
        if self.model.configuration == EXACT_SUMS and not widen_sums(proto):
            raise NothingToChange("it has no InstanceNormalization and no DFT")
        if self.model.perturbed_weights:
            perturb_weights(proto, self.model.perturbed_weights)
        return with_fixed_noise(proto, self.model.noise) if self.model.noise else proto

    @cached_property
    def _labels(self) -> dict[str, list[Any]]:
        """For the outputs that have labels, all that they may have, in the order of the file."""
        names = [node.name for node in self.session.get_outputs() if _has_labels(node)]
        if not names:
            return {}
        graph = self._proto().graph
        return {name: _labels_of(graph, name) for name in names}

    def _edited(self) -> Any:
        """The model between the tensors that the plan names, and for inputs of any size."""
        import onnx

        proto = self._proto()
        graph, fed = proto.graph, [port.name for port in self.model.all_inputs]
        wanted, kept = set(self.model.all_outputs), []
        for node in reversed(graph.node):
            if any(name in wanted and name not in fed for name in node.output):
                wanted.update(_names_used(node))
                node.output[:] = [f"{name} (replaced)" if name in fed else name for name in node.output]
                kept.append(node)
        inputs = [
            onnx.helper.make_tensor_value_info(
                port.name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), None
            )
            for port in self.model.all_inputs
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(self.model.all_outputs)]
        proto.graph.CopyFrom(
            onnx.helper.make_graph(
                kept[::-1], graph.name, inputs, outputs, [item for item in graph.initializer if item.name not in fed]
            )
        )
        proto.ir_version = max(proto.ir_version, 4)  # from here on, weights need not be listed as inputs
        return proto

    def _open(self, proto: Any) -> Any:
        self.options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.model.path.parent)
        )
        return onnxruntime.InferenceSession(proto.SerializeToString(), self.options, _PROVIDERS)

    def ports(self) -> tuple[list[Port], list[Port]]:
        return [*map(_port, self.session.get_inputs())], [*map(_port, self.session.get_outputs())]

    def inner_tensors(self, inputs: Case) -> Iterator[InnerTensor]:
        proto, fed = self._edited(), {port.name: array for port, array in zip(self.model.all_inputs, inputs)}
        makers: dict[str, Any] = {}
        for node in proto.graph.node:
            if any(name in fed or name in makers for name in _names_used(node)):
                makers |= {name: node for name in node.output if name}
        del proto.graph.output[:]
        for name in makers:
            proto.graph.output.add(name=name)
        yield from (InnerTensor(name, [name], name, "Input", [], array) for name, array in fed.items())
        for (name, node), values in zip(makers.items(), self._open(proto).run(list(makers), fed)):
            if isinstance(values, np.ndarray) and values.dtype != object:
                yield InnerTensor(name, [name], node.name or name, node.op_type, _names_used(node), values)

    def infer(self, inputs: Case) -> Case:
        declared = {node.name: node.shape for node in self.session.get_inputs()}
        pairs = [
            pair
            for port, array in zip(self.model.all_inputs, inputs)
            for pair in zip(declared.get(port.name, ()), array.shape)
        ]
        if self.model.may_resize and any(isinstance(size, int) and size != actual for size, actual in pairs):
            self.session = self._open(self._edited())
        names = list(self.model.all_outputs) or [node.name for node in self.session.get_outputs()]
        try:
            results = self.session.run(names, {port.name: array for port, array in zip(self.model.all_inputs, inputs)})
        except (errors.Fail, errors.RuntimeException) as error:
            if self._has_flat_slopes or not self.model.may_repair or "running PRelu node" not in str(error):
                raise
            self._has_flat_slopes = True
            self.session = self._open(self._edited() if self.model.is_cut else self._proto())
            return self.infer(inputs)
        return [
            _as_numbers(result, self._labels[name]) if name in self._labels else result
            for name, result in zip(names, results)
        ]


def _as_numbers(result: Any, labels: list[Any]) -> Array:
    """Strings as indices into `labels`, and maps as rows of scores, as converted models give them."""
    if isinstance(result, list):
        return np.array([[row[label] for label in labels] for row in result], "float32").reshape(-1, len(labels))
    return np.array([labels.index(label) for label in result.ravel()], "int64").reshape(result.shape)


load = OnnxRunner
