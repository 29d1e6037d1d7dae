"""LiteRT. A source runs on its built-in kernels, unless only the default delegate knows one of its ops."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from mconv.checker.runtimes.runner import InnerTensor, Runner
from mconv.checker.specs import TIMED, Case, ModelFile
from mconv.files.tflite_files import load_model, tensor_names
from mconv.results.conversions import Port


class TfliteRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        self.stated, self._data = load_model(model.path)
        self.graph, self.path = self.stated.subgraphs[0], model.path
        self.names = tensor_names(self.graph)
        if model.is_cut:
            self._cut(scratch / "cut.tflite")
        self.interpreter: Any = None
        self.keeps_all = False

    def _cut(self, path: Path) -> None:
        graph = self.graph
        graph.inputs = [self.names.index(port.name) for port in self.model.all_inputs]
        graph.outputs = [self.names.index(name) for name in self.model.all_outputs]
        wanted, needed = set(graph.outputs), []
        for op in reversed(graph.operators):
            if not op.outputs or wanted.intersection(op.outputs).difference(graph.inputs):
                needed.append(op)
                wanted.update(op.inputs)
        codes = sorted(
            {op.opcodeIndex for each in self.stated.subgraphs[1:] for op in each.operators}
            | {op.opcodeIndex for op in needed}
        )
        graph.operators, self.stated.signatureDefs = needed[::-1], None
        for op in (op for each in self.stated.subgraphs for op in each.operators):
            op.opcodeIndex = codes.index(op.opcodeIndex)
        self.stated.operatorCodes = [self.stated.operatorCodes[at] for at in codes]
        for buffer in (each for each in self.stated.buffers if each.offset > 1):
            buffer.data, buffer.offset = np.frombuffer(self._data, "uint8", buffer.size, buffer.offset), 0
        builder = flatbuffers.Builder()
        builder.Finish(self.stated.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        self.path = path

    def _open(self, resolver: Any) -> Any:
        threads = 1 if self.model.configuration == TIMED else None
        settings = {"experimental_op_resolver_type": resolver, "experimental_preserve_all_tensors": self.keeps_all}
        return Interpreter(str(self.path), num_threads=threads, **settings)

    def load(self) -> None:
        if self.interpreter is None:
            has_own_op = any(
                code.customCode == b"Convolution2DTransposeBias" for code in self.stated.operatorCodes or ()
            )
            is_plain = not (self.model.configuration or has_own_op)
            self.interpreter = self._open(
                OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if is_plain else OpResolverType.AUTO
            )
            self.shapes: list[tuple[int, ...]] | None = None

    def ports(self) -> tuple[list[Port], list[Port]]:
        def port(details: dict[str, Any]) -> Port:
            shape = tuple(size if size >= 0 else "?" for size in details["shape_signature"].tolist())
            return Port(self.names[details["index"]], shape, np.dtype(details["dtype"]).name)

        self.load()
        return [*map(port, self.interpreter.get_input_details())], [*map(port, self.interpreter.get_output_details())]

    def reset(self) -> None:
        if any(not op.outputs for op in self.graph.operators):  # nothing else sets resource variables back
            self.interpreter = None

    def infer(self, inputs: Case) -> Case:
        self.load()
        numbers = [self.names.index(port.name) for port in self.model.all_inputs]
        if self.shapes != (shapes := [array.shape for array in inputs]):
            for number, shape in zip(numbers, shapes):
                self.interpreter.resize_tensor_input(number, shape)
            self.interpreter.allocate_tensors()
            self.shapes = shapes
        self.interpreter.reset_all_variables()  # the state of fused recurrent layers
        for number, array in zip(numbers, inputs):
            self.interpreter.set_tensor(number, array)
        self.interpreter.invoke()
        outputs = [*map(self.names.index, self.model.all_outputs)] or self.graph.outputs
        return [self.interpreter.get_tensor(number) for number in outputs]

    def inner_tensors(self, inputs: Case) -> Iterator[InnerTensor]:
        self.interpreter, self.keeps_all = None, True
        self.infer(inputs)
        sources: dict[int, list[int]] = {number: [] for number in self.graph.inputs}
        for op in self.graph.operators:
            if any(number in sources for number in op.inputs):
                sources |= dict.fromkeys(op.outputs, op.inputs)
        for number, earlier in sources.items():
            values, stated = self.interpreter.get_tensor(number), self.graph.tensors[number].quantization
            if stated and stated.scale is not None and len(stated.scale) == 1 and values.dtype.kind in "iu":
                values = (values.astype("float32") - stated.zeroPoint[0]) * stated.scale[0]
            yield InnerTensor(
                number, [self.names[number]], self.names[number], "op" if earlier else "Input", earlier, values
            )


load = TfliteRunner
