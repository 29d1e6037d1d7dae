"""onnxruntime, without its graph optimisations: the verdict is about the graph as it is."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from mconv.checker.plan import OPTIMIZED, Case, ModelFile
from mconv.checker.runners import InnerTensor, Runner
from mconv.results import Port

_PROVIDERS = ["CPUExecutionProvider"]
_CONFIGURATIONS = {
    "": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    OPTIMIZED: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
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
    return Port(node.name, shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))


class OnnxRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = _CONFIGURATIONS[model.configuration]
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the other side needs the cores
        self.options = options
        if model.is_cut or model.noise:
            self.session = self._open(self._edited() if model.is_cut else self._proto())
        else:
            self.session = onnxruntime.InferenceSession(model.path, options, _PROVIDERS)

    def _proto(self) -> Any:
        import onnx

        from mconv.checker.runners.onnx_noise import with_fixed_noise

        proto = onnx.load(self.model.path, load_external_data=False)
        return with_fixed_noise(proto, self.model.noise) if self.model.noise else proto

    def _edited(self) -> Any:
        """The model between the tensors that the plan names, and for inputs of any size."""
        import onnx

        proto = self._proto()
        graph, fed = proto.graph, [port.name for port in self.model.inputs]
        wanted, kept = set(self.model.outputs), []
        for node in reversed(graph.node):
            if any(name in wanted and name not in fed for name in node.output):
                wanted.update(_names_used(node))
                node.output[:] = [f"{name} (replaced)" if name in fed else name for name in node.output]
                kept.append(node)
        inputs = [
            onnx.helper.make_tensor_value_info(
                port.name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), None
            )
            for port in self.model.inputs
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(self.model.outputs)]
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
        proto, fed = self._edited(), {port.name: array for port, array in zip(self.model.inputs, inputs)}
        makers: dict[str, Any] = {}
        for node in proto.graph.node:
            if any(name in fed or name in makers for name in _names_used(node)):
                makers |= {name: node for name in node.output if name}
        del proto.graph.output[:]
        for name in makers:
            proto.graph.output.add(name=name)
        yield from (InnerTensor(name, [name], name, "Input", [], array) for name, array in fed.items())
        for (name, node), values in zip(makers.items(), self._open(proto).run(list(makers), fed)):
            if isinstance(values, np.ndarray):
                yield InnerTensor(name, [name], node.name or name, node.op_type, _names_used(node), values)

    def infer(self, inputs: Case) -> Case:
        declared = {node.name: node.shape for node in self.session.get_inputs()}
        pairs = [
            pair
            for port, array in zip(self.model.inputs, inputs)
            for pair in zip(declared.get(port.name, ()), array.shape)
        ]
        if self.model.may_resize and any(isinstance(size, int) and size != actual for size, actual in pairs):
            self.session = self._open(self._edited())
        return self.session.run(
            list(self.model.outputs), {port.name: array for port, array in zip(self.model.inputs, inputs)}
        )


load = OnnxRunner
