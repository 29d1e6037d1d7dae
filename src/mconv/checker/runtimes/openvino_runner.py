"""OpenVINO's CPU plugin."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from mconv.checker.runtimes.openvino_noise import fix_noise
from mconv.checker.runtimes.runner import InnerTensor, Refused, Runner
from mconv.checker.specs import DEFAULTS, IN_OPENVINO, NO_SNIPPETS, TIMED, Case, ModelFile
from mconv.files import repair
from mconv.results.conversions import Port
from mconv.support import text

_EXACT = {
    "INFERENCE_PRECISION_HINT": "f32",
    "EXECUTION_MODE_HINT": "ACCURACY",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}
# int8 kernels saturate on many CPUs, so a source runs without them at first. A target runs with `DEFAULTS`.
_CONFIGURATIONS: dict[str, dict[str, str]] = {
    "": {"LP_TRANSFORMS_MODE": "NO"},
    IN_OPENVINO: {"LP_TRANSFORMS_MODE": "NO"},
    NO_SNIPPETS: {"LP_TRANSFORMS_MODE": "NO", "SNIPPETS_MODE": "DISABLE"},
    DEFAULTS: {},
    TIMED: {
        "EXECUTION_MODE_HINT": "PERFORMANCE",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32",
        "INFERENCE_NUM_THREADS": "1",
    },
}


@cache
def _core() -> Any:
    return openvino.Core()


def _port(output: Any, is_result: bool) -> Port:
    node = output.get_node().input_value(0).get_node() if is_result else output.get_node()
    shape = output.get_partial_shape()
    sizes = None if shape.rank.is_dynamic else tuple(size.get_length() if size.is_static else "?" for size in shape)
    name = (
        node.friendly_name
        if node.friendly_name in output.get_names() or not output.get_names()
        else output.get_any_name()
    )
    return Port(name, sizes, np.dtype(output.get_element_type().to_dtype()).name)


def _positions(names: Sequence[str], own: list[str]) -> list[int]:
    """Where the model has the tensors of these names. Without such names, they come in its own order."""
    if len(set(own)) == len(own) and set(names) <= set(own):
        return [own.index(name) for name in names]
    return list(range(len(names)))


class OpenVinoRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        self.core = _core()
        if model.configuration == IN_OPENVINO:
            self.net = self.core.read_model(graph := model.path)
        else:
            data, graph = model.path.read_bytes(), scratch / "model.xml"
            graph.write_bytes(
                text.encode(repair.repair_xml(model.path, data).text.lstrip()) if model.may_repair else data
            )
            self.net = self.core.read_model(graph, *[model.weights] * model.weights.exists())
        if model.noise:
            fix_noise(self.net, graph, model.noise)
        if model.is_cut:
            self._cut()
        self.request: Any = None
        self.input_names, self.output_names = (
            [] if model.is_cut else [port.name for port in side] for side in self.ports()
        )

    def _find(self, name: str) -> Any:
        """By tensor name, or else by the name of a layer, with `.N` for one of several outputs."""
        layers = [layer for layer in self.net.get_ordered_ops() if layer.get_type_name() != "Result"]
        ports = [(layer, index, port) for layer in layers for index, port in enumerate(layer.outputs())]
        matches = [result.input_value(0) for result in self.net.get_results() if name in result.output(0).get_names()]
        matches += [port for _, _, port in ports if name in port.get_names()]
        matches += [
            port
            for layer, index, port in ports
            if name == layer.friendly_name + (f".{index}" if len(layer.outputs()) > 1 else "")
        ]
        if not matches:
            raise Refused(f'it has no tensor "{name}"')
        return matches[0]

    def _cut(self) -> None:
        inputs, outputs = (
            [self._find(port.name) for port in self.model.all_inputs],
            [*map(self._find, self.model.all_outputs)],
        )
        results = [openvino.op.Result(port) for port in outputs]
        parameters = []
        for port in inputs:
            parameters.append(openvino.op.Parameter(port.get_element_type(), port.get_partial_shape()))
            for consumer in port.get_target_inputs():
                consumer.replace_source_output(parameters[-1].output(0))
        self.net = openvino.Model(results, self.net.get_sinks(), parameters)

    def ports(self) -> tuple[list[Port], list[Port]]:
        return [_port(port, False) for port in self.net.inputs], [_port(port, True) for port in self.net.outputs]

    def load(self) -> None:
        if self.request is None:
            try:  # small models keep all threads too, as with one, a process that loads many crashes now and then
                compiled = self.core.compile_model(self.net, "CPU", _EXACT | _CONFIGURATIONS[self.model.configuration])
            except RuntimeError:  # those keys are not advertised, so a release may refuse them
                compiled = self.core.compile_model(self.net, "CPU", _EXACT)
            self.request = compiled.create_infer_request()

    def reset(self) -> None:
        if self.request is not None:
            self.request.reset_state()

    def inner_tensors(self, inputs: Case) -> Iterator[InnerTensor]:
        def key(port: Any) -> tuple[int, int]:
            return port.get_node().get_instance_id(), port.get_index()

        varying = {key(port): port for port in self.net.inputs}
        for layer in self.net.get_ordered_ops():
            is_fetched = layer.get_type_name() not in ("Result", "Assign")
            if is_fetched and any(key(port) in varying for port in layer.input_values()):
                varying |= {key(port): port for port in layer.outputs()}
        described = []
        for port in varying.values():
            layer = port.get_node()
            label = layer.friendly_name + (f".{port.get_index()}" if len(layer.outputs()) > 1 else "")
            sources = [*map(key, layer.input_values())]
            described.append(
                (key(port), [*sorted(port.get_names()), label], layer.friendly_name, layer.get_type_name(), sources)
            )
        # As results, the tensors of a 16-bit model would be rounded, which they are not inside the CPU plugin.
        widened = [
            openvino.opset1.convert(port, "f32").output(0) if port.get_element_type().is_real() else port
            for port in varying.values()
        ]
        results = [openvino.op.Result(port) for port in widened]
        self.net, self.request = openvino.Model(results, self.net.get_sinks(), self.net.get_parameters()), None
        self.output_names = []
        for description, values in zip(described, self.infer(inputs)):
            yield InnerTensor(*description, values)

    def infer(self, inputs: Case) -> Case:
        names = [port.name for port in self.model.all_inputs]
        inputs = [inputs[at] for at in np.argsort(_positions(names, self.input_names))]
        shapes = [openvino.PartialShape(list(array.shape)) for array in inputs]
        if self.model.may_resize and not all(
            port.get_partial_shape().compatible(shape) for port, shape in zip(self.net.inputs, shapes, strict=True)
        ):
            self.net.reshape(dict(enumerate(shapes)))
            self.request = None
        self.load()
        self.request.infer(inputs)
        outputs = [np.array(tensor.data) for tensor in self.request.output_tensors]
        if not self.output_names or not self.model.all_outputs:
            return outputs
        return [outputs[at] for at in _positions(self.model.all_outputs, self.output_names)]


load = OpenVinoRunner
