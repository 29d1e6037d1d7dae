"""The writer of ONNX files, and what it offers to the op handlers."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from onnx import GraphProto, helper

from mconv.converters.onnx import payloads
from mconv.converters.onnx.metadata import write_description
from mconv.converters.onnx.ops import WRITERS
from mconv.converters.onnx.pending import PendingGraph, PendingNode
from mconv.converters.profile import Findings, Profile
from mconv.converters.reader import port
from mconv.converters.sizes import SIZE_HANDLERS, SizeComputingWriter
from mconv.converters.writer import Names, Rewritten
from mconv.errors import Unsupported
from mconv.ir.description import PORTS_KEY
from mconv.ir.dtypes import bits
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.tensors import MemoryTensor, Tensor
from mconv.support.notes import note

DEFAULT_OPSET = 17
TRANSFORMER_OPSET = 23  # the first with attention, rotary embedding and RMS normalisation
_SMALL_CONSTANT = 16  # elements; a Cast node would take more room than 16-bit storage saves


class HigherOpsetNeeded(Exception):
    def __init__(self, opset: int) -> None:
        self.opset = opset


class OnnxWriter(SizeComputingWriter[str]):
    handlers: ClassVar = ChainMap(dict(SIZE_HANDLERS), WRITERS)
    scope: PendingGraph

    def __init__(self, graph: Graph, profile: Profile, findings: Findings, opset: int) -> None:
        super().__init__(graph, profile, findings)
        self.opset = opset
        self.scope = PendingGraph()
        self._weights: dict[str, Tensor] = {}
        self._weight_names: dict[object, str] = {}
        self._tensor_names, self._node_names = Names(), Names()
        self._renamed: dict[str, str] = {}
        self._name_prefix = "size"
        self._vendor_domains: set[str] = set()
        for value in graph.inputs:
            self.bind(value, self._port_name(graph.description.input_name(value.name)))
            self.inputs.append(port(self.scope.tensors[value], value.shape, value.dtype))
        optional = []
        for value, default in graph.defaults.items():
            self.bind(value, name := self._port_name(value.name))
            self._weights[name] = default
            optional.append(port(name, value.shape, value.dtype))
        # ONNX lets an input be an output as it is.
        wanted = [graph.description.output_name(output.name) for output in graph.outputs]
        names = [
            name if self.scope.tensors.get(out.value) == name else self._port_name(name)
            for out, name in zip(graph.outputs, wanted)
        ]
        self.write_all()
        if not self.obstacles:
            for name, output in zip(names, graph.outputs):
                self._name_output(output.value, name)
        self.scope.inputs, self.scope.outputs = self.inputs + optional, self.outputs
        if layouts := self.described("layout"):
            self.notes.append(
                f'ONNX has no place for this, so it is kept only as the metadata "{PORTS_KEY}": {layouts}'
            )

    def _port_name(self, name_hint: str) -> str:
        name = self._tensor_names.claim(_legal_name(name_hint))
        if name != name_hint:
            note(f'"{_legal_name(name_hint)}" is named "{name}", as ONNX needs unique UTF-8 names')
        return name

    def _name_output(self, value: Value, name: str) -> None:
        written = self.get(value)
        is_renamed_input = written != name and any(written == given.name for given in self.inputs)
        if written in self._renamed or written in self._weights or is_renamed_input:
            written = self.emit("Identity", written)
        self._renamed[written] = name
        self.outputs.append(port(name, value.shape, value.dtype))

    def layer_count(self) -> int:
        return len(self.scope.nodes)

    def save(self, path: Path) -> list[Path]:
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        opsets += [helper.make_opsetid(domain, 1) for domain in sorted(self._vendor_domains)]
        model = helper.make_model(GraphProto(), opset_imports=opsets, ir_version=version, producer_name="mconv")
        self.scope.proto(self._renamed, model.graph)
        graph = self.graph
        named = [(value.name, value) for value in (*graph.inputs, *graph.defaults)]
        named += [(output.name, output.value) for output in graph.outputs]
        ports = {
            written.name: graph.description.port(name, value.shape)
            for written, (name, value) in zip(self.scope.inputs + self.outputs, named, strict=True)
        }
        write_description(model, graph.description, ports)
        return payloads.save(model, self._weights, path)

    def require_opset(self, opset: int) -> None:
        if opset <= self.opset:
            return
        if self.profile.opset is None:
            raise HigherOpsetNeeded(opset)
        raise Unsupported(f"it needs --opset {opset} or higher")

    # Tensors

    def write(self, node: Node) -> None:
        self._name_prefix = _legal_name(node.name)
        super().write(node)

    def constant(self, value: Value) -> str:
        assert value.const is not None
        return self._constant(value.const)

    def _constant(self, tensor: Tensor) -> str:
        if tensor.storage_form is not tensor and tensor.size > _SMALL_CONSTANT:
            return self.emit("Cast", self._constant(tensor.storage_form), to=payloads.ELEMENT_TYPES[tensor.dtype])
        if bits(tensor.dtype) == 4:
            self.require_opset(21)
        key = (tensor.dtype, tensor.shape, tensor.array().tobytes()) if tensor.size <= _SMALL_CONSTANT else tensor.key
        if key not in self._weight_names:
            name = self._weight_names[key] = self._tensor_names.claim(
                "constant" if tensor.size <= _SMALL_CONSTANT else f"{self._name_prefix}/weights"
            )
            self._weights[name] = tensor
        return self._weight_names[key]

    def is_stored(self, tensor: Tensor) -> bool:
        return tensor.storage_form.key in self._weight_names

    def numbers(self, content: Any, dtype: str = "int64") -> str:
        return self._constant(MemoryTensor(np.array(content, dtype)))

    # Nodes

    def emit_many(
        self,
        op: str,
        inputs: Iterable[Value | str | None],
        name_hints: Sequence[str],
        attrs: dict[str, Any],
        is_helper: bool = False,
    ) -> list[str]:
        names = [self.get(value) if isinstance(value, Value) else value or "" for value in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [
            self._tensor_names.claim(_legal_name(name_hint) or f"{self._name_prefix}/{op}") for name_hint in name_hints
        ]
        name = self._node_names.claim(f"{self._name_prefix}/{op}" if is_helper else self._name_prefix)
        self.scope.nodes.append(PendingNode(op, name, names, outputs, attrs))
        if "domain" in attrs:
            self._vendor_domains.add(attrs["domain"])
        return outputs

    def emit(self, op: str, *inputs: Value | str | None, **attrs: Any) -> str:
        """Writes a helper node with one result."""
        return self.emit_many(op, inputs, [""], attrs, is_helper=True)[0]

    def size_op(self, op: str, *operands: str) -> str:
        if op == "Signed":
            return operands[0]
        if op == "FloorDiv":  # Div rounds towards zero
            return self.emit("Div", self.emit("Sub", operands[0], self.emit("Mod", *operands)), operands[1])
        if op == "Concat":
            return self.emit(op, *operands, axis=0)
        return self.emit(op, *operands)

    def finish(self, node: Node, op: str, *inputs: Value | str | None, **attrs: Any) -> Rewritten:
        """Writes the ONNX node that gives the results of `node`. A handler returns what this returns."""
        for value, name in zip(node.outputs, self.emit_many(op, inputs, [value.name for value in node.outputs], attrs)):
            self.bind(value, name)
        return None

    @contextmanager
    def nested(self, name: str) -> Iterator[PendingGraph]:
        outer, self.scope = self.scope, self.scope.nested(self._node_names.claim(name))
        try:
            yield self.scope
        finally:
            self.scope = outer

    def declare(self, value: Value) -> None:
        """Adds an input to the current nested graph."""
        self.bind(value, self._tensor_names.claim(f"{self.scope.name}/input"))
        self.scope.inputs.append(port(self.scope.tensors[value], value.shape, value.dtype))

    def write_nested(self, body: Graph) -> None:
        results = zip(self.write_body(body), (output.value for output in body.outputs))
        self.scope.outputs = [port(self.emit("Identity", name), value.shape, value.dtype) for name, value in results]


def _legal_name(name: str) -> str:
    return name.encode(errors="replace").decode()


def prepare(graph: Graph, profile: Profile, findings: Findings) -> OnnxWriter:
    chosen = profile.opset or DEFAULT_OPSET
    if graph.decoder and not profile.opset:
        chosen = TRANSFORMER_OPSET
        note(f"a decoder is written in opset {chosen}, for its attention op; --opset 21 suits older runtimes")
    while True:
        try:
            return OnnxWriter(graph, profile, findings, chosen)
        except HigherOpsetNeeded as needed:
            chosen = needed.opset
