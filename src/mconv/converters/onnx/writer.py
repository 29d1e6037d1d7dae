"""The state of writing one ONNX model, and what the op handlers may ask of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from onnx import helper

from mconv.converters.onnx import payloads
from mconv.converters.onnx.draft import DraftGraph, DraftNode
from mconv.converters.source import port
from mconv.converters.target import Names, Rewritten, Target, registrar
from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Atom, Dim, Sym
from mconv.ir.graph import Graph, Node, Value
from mconv.ir.sizing import growing_symbols
from mconv.ir.tensors import Held, Tensor, bits
from mconv.passes.liveness import count_uses, needed_nodes

DEFAULT_OPSET = 17
_TINY = 16  # elements; a Cast node would take more room than 16-bit storage saves


class HigherOpsetNeeded(Exception):
    def __init__(self, opset: int) -> None:
        self.opset = opset


class Writer(Target):
    handlers: ClassVar[dict[str, Callable[[Any, Node], Rewritten]]] = {}
    unpacks = True

    def __init__(self, graph: Graph, opset: int, may_raise: bool) -> None:
        super().__init__(graph)
        self.opset, self.may_raise = opset, may_raise
        self.scope = DraftGraph("main")
        self._weights: dict[str, Tensor] = {}
        self._weight_names: dict[object, str] = {}
        self._tensor_names, self._node_names = Names(), Names()
        self._renamed: dict[str, str] = {}
        self._stem = "size"
        self._may_be_zero = growing_symbols(graph)
        for value in graph.inputs:
            self.bind(value, self._port_name(value.name))
            self.inputs.append(port(self.scope.tensors[value], value.shape, value.dtype))
        # ONNX lets an input be an output as it is.
        names = [out.name if self.scope.tensors.get(out.value) == out.name else self._port_name(out.name) for out in graph.outputs]
        self.write_all()
        if not self.obstacles:
            for name, output in zip(names, graph.outputs):
                self._name_output(output.value, name)
        self.scope.inputs, self.scope.outputs = self.inputs, self.outputs

    def _port_name(self, wish: str) -> str:
        name = self._tensor_names.claim(_legal(wish))
        if name != wish:
            self.graph.note(f'"{_legal(wish)}" is named "{name}", as ONNX needs unique UTF-8 names')
        return name

    def _name_output(self, value: Value, name: str) -> None:
        held = self.get(value)
        if held in self._renamed or held in self._weights or any(held == given.name != name for given in self.inputs):
            held = self.emit("Identity", held)
        self._renamed[held] = name
        self.outputs.append(port(name, value.shape, value.dtype))

    def save(self, path: Path) -> list[Path]:
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(self.scope.proto(self._renamed), opset_imports=opsets, ir_version=version, producer_name="mconv")
        return payloads.save(model, self._weights, path)

    def need(self, opset: int) -> None:
        if opset > self.opset:
            raise HigherOpsetNeeded(opset) if self.may_raise else Unsupported(f"it needs --opset {opset} or higher")

    # Tensors

    def write(self, node: Node) -> None:
        self._stem = _legal(node.origins[-1].name) if node.origins else node.op
        super().write(node)

    def alias(self, value: Value, same: Value) -> None:
        self.bind(value, self.get(same))

    def bind(self, value: Value, name: str) -> None:
        self.scope.tensors[value] = name
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, Sym):
                core, offset = dims.split_offset(dim)
                self.scope.measures.setdefault(core, (name, axis, offset))

    def get(self, value: Value | str | None) -> str:
        if not isinstance(value, Value):
            return value or ""
        if value not in self.scope.tensors:
            self.write_pending([value])
        if value not in self.scope.tensors:
            assert value.const is not None
            self.scope.tensors[value] = self._constant(value.const)
        return self.scope.tensors[value]

    def _constant(self, tensor: Tensor) -> str:
        if tensor.compact is not tensor and tensor.size > _TINY:
            return self.shared("Cast", self._constant(tensor.compact), to=payloads.ELEMENT_TYPES[tensor.dtype])
        if bits(tensor.dtype) == 4:
            self.need(21)
        key = (tensor.dtype, tensor.shape, tensor.array().tobytes()) if tensor.size <= _TINY else tensor
        if key not in self._weight_names:
            name = self._weight_names[key] = self._tensor_names.claim("constant" if tensor.size <= _TINY else f"{self._stem}/weights")
            self._weights[name] = tensor
        return self._weight_names[key]

    def numbers(self, content: Any, dtype: str = "int64") -> str:
        return self._constant(Held(np.array(content, dtype)))

    # Nodes

    def emit_many(self, op: str, inputs: Iterable[Value | str | None], wishes: Sequence[str], attrs: dict[str, Any]) -> list[str]:
        names = [self.get(value) for value in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self._tensor_names.claim(_legal(wish) or f"{self._stem}/{op}") for wish in wishes]
        self.scope.nodes.append(DraftNode(op, self._node_names.claim(self._stem), names, outputs, attrs))
        return outputs

    def emit(self, op: str, *inputs: Value | str | None, **attrs: Any) -> str:
        """A helper node with one result."""
        return self.emit_many(op, inputs, [""], attrs)[0]

    def shared(self, op: str, *inputs: str, **attrs: Any) -> str:
        """Like `emit`, unless the same was computed before."""
        key = (op, *inputs, *attrs.items())
        if key not in self.scope.computed:
            self.scope.computed[key] = self.emit(op, *inputs, **attrs)
        return self.scope.computed[key]

    def finish(self, node: Node, op: str, *inputs: Value | str | None, **attrs: Any) -> Rewritten:
        """The ONNX node that gives the results of `node`. A handler returns what this returns."""
        for value, name in zip(node.outputs, self.emit_many(op, inputs, [value.name for value in node.outputs], attrs)):
            self.bind(value, name)
        return None

    @contextmanager
    def nested(self, name: str) -> Iterator[DraftGraph]:
        outer, self.scope = self.scope, self.scope.nested(self._node_names.claim(name))
        try:
            yield self.scope
        finally:
            self.scope = outer

    def declare(self, value: Value) -> None:
        """An input of the current nested graph."""
        self.bind(value, self._tensor_names.claim(f"{self.scope.name}/input"))
        self.scope.inputs.append(port(self.scope.tensors[value], value.shape, value.dtype))

    def write_body(self, body: Graph) -> None:
        results = [output.value for output in body.outputs]
        nodes = needed_nodes(body.nodes, results)
        self.uses.update(count_uses(nodes, results))
        for node in nodes:
            self.write(node)
        self.scope.outputs = [port(self.emit("Identity", value), value.shape, value.dtype) for value in results]

    # Sizes

    def may_be_empty(self, value: Value) -> bool:
        return 0 in value.shape or any(name[0] == "#" or name in self._may_be_zero for name in dims.symbols_in(value.shape))

    def define(self, name: str, vector: str, index: int) -> None:
        self.scope.computed["symbol", name] = self.shared("Gather", vector, self.numbers([index]))

    def sizes(self, sizes: Sequence[Dim]) -> str:
        """An int64 vector."""
        if dims.is_static(sizes):
            return self.numbers(sizes)
        parts = [self._size(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.shared("Concat", *parts, axis=0)

    def scalar(self, size: Dim) -> str:
        return self.numbers(size) if isinstance(size, int) else self.shared("Squeeze", self._size(size))

    def _size(self, size: Dim) -> str:
        if isinstance(size, int):
            return self.numbers([size])
        core, offset = dims.split_offset(size)
        if core in self.scope.measures:
            tensor, axis, included = self.scope.measures[core]
            name, offset = self.shared("Gather", self.shared("Shape", tensor), self.numbers([axis])), offset - included
        else:
            assert isinstance(core, Sym)
            name = self._atom(core.atom) if core.atom else self._polynomial(core)
        return self.shared("Add", name, self.numbers([offset])) if offset else name

    def _polynomial(self, size: Sym) -> str:
        total = ""
        for monomial, factor in size.terms.items():
            term, *others = [self._size(dims.from_atom(atom)) for atom in monomial] + [self.numbers([factor])] * (factor != 1)
            for other in others:
                term = self.shared("Mul", term, other)
            total = self.shared("Add", total, term) if total else term
        return total

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            if ("symbol", atom.name) not in self.scope.computed:
                raise Unsupported(f"it needs the size {atom.name}, which no tensor before it has")
            return self.scope.computed["symbol", atom.name]
        a, b = map(self._size, atom.args)
        if atom.kind == "div" and not all(dims.at_most(0, arg) for arg in atom.args):
            a = self.shared("Sub", a, self.shared("Mod", a, b))  # Div rounds towards zero
        return self.shared(atom.kind.capitalize(), a, b)


def _legal(name: str) -> str:
    return name.encode(errors="replace").decode()


writes = registrar(Writer.handlers)


def prepare(graph: Graph, opset: int | None) -> Writer:
    chosen = opset or DEFAULT_OPSET
    while True:
        try:
            return Writer(graph, chosen, may_raise=opset is None)
        except HigherOpsetNeeded as needed:
            chosen = needed.opset
