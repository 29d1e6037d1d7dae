"""The text form of a graph, for people to read. Nothing parses it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mconv.ir.dims import Sym
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.tensors import SMALL, Tensor
from mconv.support.text import printable

_INDENT = "  "
_MAX_ELEMENTS_SHOWN = 8
_PLAIN_NAME = re.compile(r"[\w./-]+", re.ASCII)


def format_graph(graph: Graph) -> str:
    """One line for each node. Attributes at their defaults are left out, and only short constants are read."""
    lines = [*_Printer().graph(graph, "graph")]
    lines += [f"assume {a} == {b}" for a, b in dict.fromkeys(graph.equalities)]
    lines += [f"assume {a} broadcasts with {b}" for a, b in dict.fromkeys(graph.broadcasts)]
    return "".join(f"{printable(line)}\n" for line in lines)


class _Printer:
    """Gives each value a name of its own: the source's, or else a number."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._count = 0

    def graph(self, graph: Graph, title: str) -> Iterator[str]:
        inputs = [self._definition(value) for value in graph.inputs]
        inputs += [f"{self._definition(value)} = {_constant(default)}" for value, default in graph.defaults.items()]
        yield f"{title}({', '.join(inputs)}) {{"
        for node in graph.nodes:
            yield from _indented(self._node(node))
        outputs = []
        for output in graph.outputs:
            use = self._use(output.value)
            outputs.append(f"{use} as {_quoted(output.name)}" if output.name else use)
        yield f"{_INDENT}return {', '.join(outputs)}"
        yield "}"

    def _node(self, node: Node) -> Iterator[str]:
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        arguments = [self._use(value) for value in inputs]
        bodies = {}
        for name, attribute in node.attributes().items():
            if isinstance(attribute, Graph):
                bodies[name] = attribute
            elif node.signature.attributes[name].is_required or attribute != getattr(type(node), name):
                arguments.append(f"{name}={format_attribute(attribute)}")
        line = f"{node.op_type}({', '.join(arguments)})"
        if node.outputs:
            line = f"{', '.join(map(self._definition, node.outputs))} = {line}"
        if node.defines:
            line += f" defines {', '.join(node.defines)}"
        if node.origins:
            line += f"  ; {', '.join(map(str, node.origins))}"
        yield line
        for name, body in bodies.items():
            yield from _indented(self.graph(body, name))

    def _definition(self, value: Value) -> str:
        return f"{self._name(value)}: {_type(value)}"

    def _use(self, value: Value | None) -> str:
        if value is None:
            return "None"
        if value.const is not None and value not in self._names:
            return _constant(value.const)
        return self._name(value)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            name = value.name
            while not name or name in self._taken:
                self._count += 1
                name = f"{value.name}.{self._count}" if value.name else str(self._count)
            self._taken.add(name)
            self._names[value] = f"%{name if _PLAIN_NAME.fullmatch(name) else _quoted(name)}"
        return self._names[value]


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (_INDENT + line for line in lines)


def _quoted(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _type(item: Value | Tensor) -> str:
    return f"{item.dtype}[{','.join(map(str, item.shape))}]"


def _constant(tensor: Tensor) -> str:
    if tensor.size <= _MAX_ELEMENTS_SHOWN and tensor.largest_source <= SMALL:
        return f"{_type(tensor)}{{{', '.join(map(format_attribute, tensor.array().ravel().tolist()))}}}"
    if tensor.storage_form is not tensor:
        return f"{_type(tensor)}{{stored as {tensor.storage_form.dtype}}}"
    return f"{_type(tensor)}{{...}}"


def format_attribute(item: Any) -> str:
    if isinstance(item, tuple | list):
        return f"[{','.join(map(format_attribute, item))}]"
    if isinstance(item, str):
        return _quoted(item)
    if isinstance(item, float | np.floating):
        return f"{item:.7g}"
    if item is None or isinstance(item, int | np.integer | Sym):
        return str(item)
    # Other objects may hold weights.
    return item.__name__ if isinstance(item, type) else f"<{type(item).__name__}>"
