"""Replaces the random ops of an ONNX model with ops that give the check's fixed noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mconv.checker.inputs import noise
from mconv.checker.specs import Draw

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
_OLDEST_OPSET = 9  # that can count up to a size


def with_fixed_noise(proto: Any, draws: Sequence[Draw]) -> Any:
    if any(entry.version < _OLDEST_OPSET for entry in proto.opset_import if entry.domain in ("", "ai.onnx")):
        proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    found = [pair for holder in (proto.graph, *proto.functions) for pair in _random_nodes(holder)]
    described = [(node.output[0], "Normal" in node.op_type) for _, node in found]
    for (holder, node), stream in zip(found, noise.streams(described, draws)):
        place = next(at for at, other in enumerate(holder.node) if other is node)
        for offset, new in enumerate(_Replacement(node, stream).nodes, 1):
            holder.node.insert(place + offset, new)
        del holder.node[place]
    return proto


def _random_nodes(holder: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its graph or function. A then branch comes before its else branch."""
    for node in holder.node:
        if node.op_type in _RANDOM and node.domain in ("", "ai.onnx"):
            yield holder, node
        for attr in sorted(node.attribute, key=lambda attr: attr.name, reverse=True):
            if attr.HasField("g"):
                yield from _random_nodes(attr.g)


class _Replacement:
    """`nodes` use only such forms of ops as all opsets share."""

    def __init__(self, node: Any, stream: int) -> None:
        self.nodes: list[Any] = []
        self.prefix, self.table = node.output[0], noise.table(stream, "Normal" in node.op_type)
        attrs = {attr.name: helper.get_attribute_value(attr) for attr in node.attribute}
        dtype = TensorProto.FLOAT
        if node.op_type == "Multinomial":
            result, dtype = self._classes(node.input[0], attrs.get("sample_size", 1)), TensorProto.INT32
        else:
            if "Normal" in node.op_type:
                self.table = self.table * attrs.get("scale", 1) + attrs.get("mean", 0)
            else:
                self.table = self.table * (attrs.get("high", 1) - attrs.get("low", 0)) + attrs.get("low", 0)
            result = self._noise(self._op("Shape", node.input[0]) if node.input else self._integers(attrs["shape"]))
        if node.op_type == "Bernoulli":  # as the standard's function has it, which onnxruntime runs
            result = self._op("Greater", result, self._floats(node.input[0]))
        if "dtype" in attrs or node.op_type == "Multinomial" or not node.input:
            self._op("Cast", result, to=attrs.get("dtype", dtype))
        elif node.op_type == "Bernoulli":
            self._op("CastLike", result, node.input[0])
        self.nodes[-1].output[0] = node.output[0]

    def _op(self, kind: str, *inputs: str, **attrs: Any) -> str:
        name = f"{self.prefix} (noise {len(self.nodes)})"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attrs))
        return name

    def _integers(self, numbers: Any) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(numbers, "int64")))

    def _floats(self, x: str) -> str:
        return self._op("Cast", x, to=TensorProto.FLOAT)

    def _positions(self, shape: str) -> str:
        """The number of each element."""
        ones = self._op("ConstantOfShape", shape, value=numpy_helper.from_array(np.ones(1, "float32")))
        flat = self._op("Reshape", ones, self._integers([-1]))
        numbers = self._op("Reshape", self._op("NonZero", flat), self._integers([-1]))
        return self._op("Reshape", numbers, shape)

    def _noise(self, shape: str) -> str:
        positions, period = self._positions(shape), self._integers(noise.PERIOD)
        places = self._op("Sub", positions, self._op("Mul", self._op("Div", positions, period), period))
        return self._op("Gather", self._op("Constant", value=numpy_helper.from_array(self.table)), places)

    def _classes(self, logits: str, count: int) -> str:
        """For each uniform number, the first class at which the summed probabilities pass it."""
        batch, classes = (self._op("Gather", self._op("Shape", logits), self._integers([axis])) for axis in (0, 1))
        numbers = self._floats(self._positions(classes))
        is_summed = self._op("Not", self._op("Greater", self._op("Reshape", numbers, self._integers([-1, 1])), numbers))
        sums = self._op("MatMul", self._op("Softmax", self._floats(logits), axis=1), self._floats(is_summed))
        targets = self._noise(self._op("Concat", batch, self._integers([count, 1]), axis=0))
        has_passed = self._op("Greater", self._op("Reshape", sums, self._integers([0, 1, -1])), targets)
        return self._op("ArgMax", self._floats(has_passed), axis=2, keepdims=0)
