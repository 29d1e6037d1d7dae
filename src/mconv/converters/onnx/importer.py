"""The table of ONNX ops, and the builder that their handlers get.

An op without a handler is inlined from its function, if the model or the standard defines one.
"""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, defs, helper
from onnx.shape_inference import InferenceError

from mconv.converters.onnx.loading import tensor_of
from mconv.converters.onnx.ops import DOMAIN_PACKAGES, READERS, UPGRADES
from mconv.converters.onnx.payloads import ELEMENT_TYPES
from mconv.converters.onnx.ranks import Endings, RankChoices, require_valid_ranks
from mconv.converters.reader import require_inputs
from mconv.converters.registry import Form
from mconv.errors import Unsupported
from mconv.files.onnx_wire import attribute_type
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Graph, Value
from mconv.support.notes import note, note_detail

FIRST_MODERN_OPSET = 7

# Strings are held as indices into a list of labels. These ops move those of their first input, and those read them.
_MOVE_STRINGS = (
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather",
    "ai.onnx.ml.ArrayFeatureExtractor",
)  # fmt: skip
_READ_STRINGS = ("Shape", "Size", "Cast", "ai.onnx.ml.LabelEncoder", "ai.onnx.ml.CategoryMapper")

_REQUIRED: Any = object()
_Result = TypeVar("_Result")


# For an op whose handler takes only some forms: whether a node has one. Any other is read from its function body.
READ_FORMS: dict[str, Callable[[SourceNode, Sequence[Any]], bool]] = {}


class SourceNode:
    """A node, with access to its attributes that notices those which no one asked for."""

    def __init__(self, proto: NodeProto, opsets: Mapping[str, int], outer_attrs: Mapping[str, AttributeProto]) -> None:
        self.proto, self.opsets = proto, opsets
        self.domain = "" if proto.domain == "ai.onnx" else proto.domain
        self.type = f"{self.domain}.{proto.op_type}" if self.domain else proto.op_type
        self.version = opsets.get(self.domain, 1)
        given = {
            attr.name: outer_attrs.get(attr.ref_attr_name) if attr.ref_attr_name else attr for attr in proto.attribute
        }
        self.attrs = {name: attr for name, attr in given.items() if attr is not None}
        self.outer_attrs, self.unread = outer_attrs, set(self.attrs)

    @staticmethod
    def of(op_type: str, **attrs: Any) -> SourceNode:
        """A standard op that is a part of another, for its handler."""
        return SourceNode(helper.make_node(op_type, [], [], **attrs), {"": defs.onnx_opset_version()}, {})

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if name not in self.attrs:
            if default is _REQUIRED:
                raise Unsupported(f'it lacks the attribute "{name}"')
            return default
        return _attribute_value(self.attrs[name])

    def choice(self, name: str, options: Collection[Any], default: Any) -> Any:
        if (chosen := self.get(name, default)) not in options:
            raise Unsupported(f"mconv does not handle its {name}={chosen}, only {', '.join(map(str, options))}")
        return chosen

    def ignore(self, *names: str) -> None:
        """Marks attributes as read that cannot change the result."""
        self.unread -= set(names)

    def set(self, name: str, value: Any) -> None:
        self.attrs[name] = helper.make_attribute(name, value)

    def has_output(self, index: int) -> bool:
        return index < len(self.proto.output) and bool(self.proto.output[index])

    def schema(self) -> Any:
        if not defs.has(self.proto.op_type, self.version, self.domain):
            return None
        return defs.get_schema(self.proto.op_type, self.version, self.domain)

    def defaults(self) -> dict[str, AttributeProto]:
        """The attributes for which the standard has a default."""
        if (schema := self.schema()) is None:
            return {}
        return {name: attr.default_value for name, attr in schema.attributes.items() if attr.default_value.type}

    def require_all_read(self) -> None:
        if not self.unread:
            return
        defaults = self.defaults()
        for name in sorted(self.unread):
            if name not in defaults or _attribute_value(defaults[name]) != self.get(name):
                raise Unsupported(f'mconv does not handle its attribute "{name}"')


def _attribute_value(attr: AttributeProto) -> Any:
    attr.type = attribute_type(attr)
    value = helper.get_attribute_value(attr)
    if isinstance(value, list):
        return tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class TensorSequence:
    """An ONNX sequence. No target gets one: `ops/sequences.py` has the forms in which they are followed."""


def opsets_of(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}


def _part(graph: GraphProto, outputs: Sequence[int] | None) -> tuple[Sequence[NodeProto], list[str]]:
    """The nodes that the outputs at these places need, and the names of those outputs. Without places, all."""
    if outputs is None:
        return graph.node, [output.name for output in graph.output]
    names, nodes = [graph.output[at].name for at in outputs], []
    needed = set(names)
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(used_names(node))
    return nodes[::-1], names


def captured_names(graph: GraphProto, outputs: Sequence[int] | None = None) -> list[str]:
    """The names that a nested graph, or its part for some outputs, takes from the graphs around it."""
    nodes, results = _part(graph, outputs)
    own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    own |= {name for node in nodes for name in node.output}
    used = [*(name for node in nodes for name in used_names(node)), *results]
    return [name for name in dict.fromkeys(used) if name not in own]


def used_names(node: NodeProto) -> list[str]:
    nested = (name for attr in node.attribute if attr.HasField("g") for name in captured_names(attr.g))
    return [name for name in (*node.input, *nested) if name]


class Importer(Builder):
    def __init__(self, graph: Graph, model: ModelProto, path: Path, form: Form, ranks: RankChoices) -> None:
        super().__init__(graph)
        self.main, self.ranks, self._endings = graph, ranks, Endings(model.graph, used_names)
        self.model, self.path, self.form = model, path, form
        self.keeps_loops = form.keeps_loops
        self.functions = {(function.domain, function.name, function.overload): function for function in model.functions}
        self.visible: MutableMapping[str, Any] = {}
        self.output_names: Sequence[str] = ()  # of the model, or of the part that is read
        self.labels: dict[Value, Sequence[str]] = {}  # for the values that stand for strings
        self.pools: dict[Value, ops.MaxPool] = {}  # by the indices of their greatest elements
        self.has_flat_slopes = False
        self._depth = 0
        self._shared: dict[Hashable, Any] = {}

    def once(self, make: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """`make(self, *arguments)`, built once for all nodes that ask, as every layer of a model does for its mask."""
        key = self.graph, make, arguments
        if key not in self._shared:
            self._shared[key] = make(self, *arguments)
        return self._shared[key]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        shared = dict(self._shared)
        try:
            with super().attempt():
                yield
        except Exception:
            self._shared = shared
            raise

    def keeps_axes(self, op: SourceNode) -> bool:
        """Whether a node that squeezes at some sizes may leave that out, as only the shape of outputs shows it."""
        if self._depth or not self._endings.is_ending(op.proto.output[0]):
            return False
        note(f"{self.origins[-1]} drops a dynamic axis when that is 1; the outputs now always keep it")
        return True

    def decides_rank(self, condition: Dim, reason: str) -> bool:
        """Whether a condition on sizes holds, if the model works for just one answer. `reason` refuses any other."""
        holds = self.ranks.holds(self.main, condition, reason)
        if self.graph is self.main:  # a body may not run at all
            self.graph.equalities.append((condition, int(holds)))
        note_detail(
            f"the rank of the result of {self.origins[-1]} depends on {', '.join(sorted(dims.symbols_in(condition)))}, "
            "and the layers after it take only one rank; at other sizes, the source does not run either"
        )
        return holds

    def strings(self, labels: Sequence[str], indices: Value) -> Value:
        """What stands for the labels at `indices`: the place at which each first occurs."""
        places = {label: place for place, label in reversed([*enumerate(labels)])}
        if len(places) < len(labels):
            indices = self.gather(self.const([places[label] for label in labels], "int64"), indices, 0)
        self.labels[indices] = labels
        return indices

    def tensor(self, proto: TensorProto) -> Value:
        if proto.data_type == TensorProto.STRING:
            labels = [label.decode(errors="replace") for label in proto.string_data]
            return self.strings(labels, self.reshape(self.iota(len(labels), "int64"), proto.dims))
        stored = tensor_of(proto, self.path)
        return self.const(stored.astype(computed_as(stored.dtype)))

    def can_import(self, op: SourceNode) -> bool:
        if op.type in READERS or (op.proto.domain, op.proto.op_type, op.proto.overload) in self.functions:
            return True
        return (schema := op.schema()) is not None and (schema.has_function or schema.has_context_dependent_function)

    def import_node(self, op: SourceNode) -> dict[str, Any]:
        """The results of one node, whose inputs are among the visible values."""
        if not self.can_import(op):
            is_custom = op.schema() is None and op.domain not in DOMAIN_PACKAGES
            raise Unsupported(
                "it is a custom op, which is no part of ONNX" if is_custom else "mconv cannot convert this op"
            )
        inputs = [self.visible[name] if name else None for name in op.proto.input]
        function = self.functions.get((op.proto.domain, op.proto.op_type, op.proto.overload))
        has_handler = op.type in READERS and (op.type not in READ_FORMS or READ_FORMS[op.type](op, inputs))
        if function is not None or not has_handler:
            results = self._call(op, function or _standard_function(op, inputs), inputs)
        else:
            results = self._read(op, inputs)
        values = dict(zip(op.proto.output, [results] if isinstance(results, Value | TensorSequence) else results))
        if missing := [name for name in op.proto.output if name and values.get(name) is None]:
            raise Unsupported(f'mconv cannot compute its output "{missing[0]}"')
        return values

    def _read(self, op: SourceNode, inputs: list[Any]) -> Any:
        """Calls the op's handler."""
        while inputs and inputs[-1] is None:
            inputs.pop()
        has_strings = bool(self.labels) and any(self.visible[name] in self.labels for name in used_names(op.proto))
        if has_strings and op.type not in _MOVE_STRINGS + _READ_STRINGS:
            raise Unsupported("it works on strings, which mconv takes only as the labels of a result")
        if not op.domain and op.version < FIRST_MODERN_OPSET:
            op.ignore("consumed_inputs")  # a hint for working in place
            if op.type in UPGRADES:
                UPGRADES[op.type](self, op, inputs)
        require_inputs(READERS[op.type], len(inputs))
        if self.ranks.answers and (schema := op.schema()) and all(isinstance(x, Value) for x in inputs):
            require_valid_ranks(op.proto, schema, dict(zip(op.proto.input, map(_type_proto, inputs))))
        results = READERS[op.type](self, op, *inputs)
        op.require_all_read()
        if has_strings and op.type in _MOVE_STRINGS:
            self.labels[results] = self.labels[inputs[0]]
        return results

    def _call(self, op: SourceNode, function: FunctionProto, inputs: Sequence[Any]) -> list[Any]:
        attrs = op.defaults() | {attr.name: attr for attr in function.attribute_proto} | op.attrs
        arguments = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        return self._import_nested(function.node, arguments, function.output, op.opsets | opsets_of(function), attrs)  # type: ignore[operator]

    def import_graph(
        self,
        op: SourceNode,
        graph: GraphProto,
        arguments: Sequence[Any],
        captured: Mapping[str, Any],
        outputs: Sequence[int] | None = None,
    ) -> list[Any]:
        """The results of a graph that is an attribute of `op`, or those at some places."""
        if len(graph.input) != len(arguments):
            raise Unsupported(f"its sub-graph declares {len(graph.input)} inputs, but gets {len(arguments)}")
        known = {**captured, **{proto.name: self.tensor(proto) for proto in graph.initializer}}
        known |= {info.name: value for info, value in zip(graph.input, arguments, strict=True)}
        nodes, results = _part(graph, outputs)
        return self._import_nested(nodes, known, results, op.opsets, op.outer_attrs)

    def _import_nested(
        self,
        nodes: Iterable[NodeProto],
        known: dict[str, Any],
        results: Iterable[str],
        opsets: Mapping[str, int],
        attrs: Mapping[str, AttributeProto],
    ) -> list[Any]:
        outer, self.visible, self._depth = self.visible, ChainMap({}, known), self._depth + 1
        try:
            for node in nodes:
                try:
                    self.visible.update(self.import_node(SourceNode(node, opsets, attrs)))
                except Unsupported as error:
                    place = f" (inside it, at {node.op_type})" if self._depth == 1 else ""
                    raise type(error)(f"{error}{place}") from None
            return [self.visible.get(name) for name in results]
        finally:
            self.visible, self._depth = outer, self._depth - 1


def _version_for(op: SourceNode, versions: Sequence[int]) -> int:
    """The latest of a function's versions that the op's opset has, or else the first."""
    return max((version for version in versions if version <= op.version), default=versions[0])


def _type_proto(x: Value | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in x.shape]
    return helper.make_tensor_type_proto(ELEMENT_TYPES[x.dtype], shape)


def _standard_function(op: SourceNode, inputs: Sequence[Value | None]) -> FunctionProto:
    schema, node = op.schema(), helper.make_node(op.proto.op_type, op.proto.input, op.proto.output)
    node.attribute.extend(op.attrs.values())
    for attr, name in zip(node.attribute, op.attrs):
        attr.name = name
    if schema.has_function:
        version = _version_for(op, schema.function_opset_versions)
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    version = _version_for(op, schema.context_dependent_function_opset_versions)
    types = [_type_proto(x) for x in inputs]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [proto.SerializeToString() for proto in types]
        )
    except (InferenceError, RuntimeError):
        body = b""
    if not body:
        raise Unsupported("the standard does not define it by other ops for these inputs")
    return FunctionProto.FromString(body)


def format_labels(labels: Sequence[int | str]) -> str:
    if list(labels) == list(range(len(labels))):
        return f"0 to {len(labels) - 1}"
    return json.dumps(labels, ensure_ascii=False)


def integers_of(op: SourceNode, name: str, value: Value | None) -> list[int]:
    """Integers that older opsets give as an attribute, and newer ones as an input."""
    return value.integers(f"its {name}") if value else list(op.get(name, ()))
