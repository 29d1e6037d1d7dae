"""Ranks that depend on the input sizes, as after a Squeeze of a dynamic axis. The shared graph needs one rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from onnx import GraphProto, NodeProto, checker, defs, shape_inference

from mconv.analysis.sizing import input_symbols
from mconv.errors import Mismatch, NeedsShape
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph

_Build = TypeVar("_Build")

_MAX_BUILDS = 16
# With one tensor and single numbers as inputs, these give the same elements whichever axes of size 1 it has.
_POINTWISE = frozenset((
    "Identity", "Cast", "Dropout", "Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Reciprocal", "Exp", "Log",
    "Sin", "Cos", "Tanh", "Erf", "Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish",
    "Softplus", "Softsign", "Clip", "Not", "Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Equal", "Less",
    "LessOrEqual", "Greater", "GreaterOrEqual", "QuantizeLinear", "DequantizeLinear",
))  # fmt: skip


class RankChoices:
    """The answers, for one build of a graph, to conditions on the input sizes that decide a rank."""

    def __init__(self, answers: Mapping[Dim, bool]) -> None:
        self.answers = answers
        # The first condition that had no answer.
        self.open: Dim | None = None

    def holds(self, graph: Graph, condition: Dim, reason: str) -> bool:
        """Whether `condition`, which is 0 or 1, is taken to be 1."""
        if condition in self.answers:
            return self.answers[condition]
        if self.open is None and dims.symbols_in(condition) <= set(input_symbols(graph)):
            self.open = condition
        raise NeedsShape(reason)


def with_only_possible_ranks(build: Callable[[RankChoices], _Build], may_run: Callable[[_Build], bool]) -> _Build:
    """The build with the one set of answers under which the source may run. Otherwise the one without any."""
    first = build(choices := RankChoices({}))
    waiting, working = _branches(choices), list[_Build]()
    for _ in range(_MAX_BUILDS):
        if not waiting or len(working) > 1:
            break
        result = build(choices := waiting.pop())
        waiting += _branches(choices)
        if choices.open is None and may_run(result):
            working.append(result)
    return working[0] if len(working) == 1 and not waiting else first


def _branches(choices: RankChoices) -> list[RankChoices]:
    if choices.open is None:
        return []
    return [RankChoices({**choices.answers, choices.open: answer}) for answer in (False, True)]


def require_valid_ranks(node: NodeProto, schema: defs.OpSchema, types: Mapping[str, Any]) -> None:
    """Asks the standard, since mconv's readers take more ranks than runtimes do."""
    try:
        shape_inference.infer_node_outputs(schema, node, dict(types))
    except shape_inference.InferenceError as error:
        if "rank" in str(error).lower():
            raise Mismatch("the standard does not allow the ranks of its inputs") from None
    except checker.ValidationError:  # element types differ from the file's
        return


class Endings:
    """Tells which tensors of a graph go to its outputs element by element, so that only their shape shows a rank."""

    def __init__(self, graph: GraphProto, used_names: Callable[[NodeProto], list[str]]) -> None:
        self.graph, self.used_names = graph, used_names

    @cached_property
    def _users(self) -> dict[str, list[NodeProto]]:
        users = defaultdict(list)
        for node in self.graph.node:
            for name in self.used_names(node):
                users[name].append(node)
        return users

    @cached_property
    def _numbers(self) -> set[str]:
        tensors = [(tensor.name, tensor) for tensor in self.graph.initializer]
        tensors += [(node.output[0], node.attribute[0].t) for node in self.graph.node if _is_constant_tensor(node)]
        return {"", *(name for name, tensor in tensors if set(tensor.dims) <= {1})}

    def is_ending(self, name: str) -> bool:
        reached, waiting, nodes = {name}, [name], []
        while waiting:
            for node in self._users[waiting.pop()]:
                nodes.append(node)
                waiting += set(node.output) - reached
                reached.update(node.output)
        allowed = reached | self._numbers
        return all(node.op_type in _POINTWISE and allowed.issuperset(node.input) for node in nodes)


def _is_constant_tensor(node: NodeProto) -> bool:
    return node.op_type == "Constant" and len(node.attribute) == 1 and node.attribute[0].HasField("t")


def squeezed_name(branch: GraphProto) -> str:
    """The tensor that a branch of one result gives back, as it is or squeezed."""
    producers = {name: node for node in branch.node for name in node.output}
    name = branch.output[0].name if len(branch.output) == 1 else ""
    while (node := producers.pop(name, None)) is not None:
        name = node.input[0] if node.op_type in ("Identity", "Squeeze") and node.input else ""
    return name
