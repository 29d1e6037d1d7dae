"""Random numbers. OpenVINO has uniform ones only."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.openvino import elements, quirks
from mconv.converters.openvino.importer import number, reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import computed_as, is_float
from mconv.ir.graph import Value
from mconv.support.notes import note_detail

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_NEARLY_ZERO = 2.0**-30  # whose logarithm is finite


@reads("RandomUniform", limits="floats; ncnn: the noise becomes an input")
def read_random_uniform(b: Builder, layer: Layer, shape: Value, low: Value, high: Value) -> Value:
    dtype = computed_as(elements.element_type(layer, "output_type"))
    if not is_float(dtype):
        raise Unsupported("mconv does not handle random integers")
    sizes, draw = tuple(b.as_sizes(shape, low=0)), layer.origin.name
    seeds = layer.integer("global_seed", 0), layer.integer("op_seed", 0)
    seed = float((seeds[0] * 4099 + seeds[1]) % 2**24) if any(seeds) else None
    if low.const is None or high.const is None:
        noise = b.cast(b.op(ops.RandomUniform, shape=sizes, draw=draw, seed=seed), dtype)
        return b.add(b.mul(noise, b.reshape(b.sub(high, low), ())), b.reshape(low, ()))
    ends = number(low, "its least number"), number(high, "its greatest number")
    return b.cast(b.op(ops.RandomUniform, shape=sizes, draw=draw, seed=seed, low=ends[0], high=ends[1]), dtype)


def _computed_zero(w: OpenVinoWriter) -> Value:
    """A 0 that comes from the smallest input, so that OpenVINO does not take what follows for a constant."""
    b = w.b
    parameters = [value for value, port in w.scope.tensors.items() if port.layer.type == "Parameter"]
    inputs = [value for value in parameters if value.const is None and value.sizes is None and 0 not in value.shape]
    if not inputs:
        if any(isinstance(node, ops.Sub) for node in w.graph.walk()):
            raise Unsupported("the model has no input, so OpenVINO would draw the noise that it subtracts only once")
        return b.const(0, "float32")
    x = min(inputs, key=lambda value: dims.bounds(dims.product(value.shape))[::-1])
    is_set = b.cast(b.cast(b.reshape(x, (dims.product(x.shape),)), "bool"), "float32")
    return b.apply(ops.Min, b.reduce(ops.ReduceSum, is_set, [0], keepdims=False), 0)


def _uniform(w: OpenVinoWriter, node: ops.Random, low: float, high: float) -> Value:
    w.random_layers += 1
    seeds = {"global_seed": 0, "op_seed": 0}
    if node.seed is not None or w.profile.has(quirks.UNSEEDED_NOISE_IS_SHARED):
        seeds = {"global_seed": int(np.float32(node.seed or 0).view("uint32")), "op_seed": w.random_layers}
        if node.seed is None:
            note_detail("the noise is new on each call, but in OpenVINO it starts over whenever the model is loaded")
    ends = [w.b.const(end, "float32") for end in (low, high)]
    if dims.is_static(node.shape) and w.profile.has(quirks.SUBTRACTED_NOISE_IS_FROZEN):
        ends[0] = w.b.add(_computed_zero(w), ends[0])
    return w.finish(node, "RandomUniform", w.sizes(node.shape), *ends, opset=8, output_type="f32", **seeds)[0]


@writes(ops.RandomUniform)
def write_random_uniform(w: OpenVinoWriter, node: ops.RandomUniform) -> Value:
    if node.low >= node.high:  # OpenVINO refuses that
        return node.from_standard(w.b, _uniform(w, node, 0, 1))
    return _uniform(w, node, node.low, node.high)


@writes(ops.RandomNormal)
def write_random_normal(w: OpenVinoWriter, node: ops.RandomNormal) -> Value:
    """By the Box-Muller transform."""
    b, first, second = w.b, _uniform(w, node, _NEARLY_ZERO, 1), _uniform(w, node, 0, 2 * math.pi)
    radius = b.op(ops.Sqrt, b.mul(b.op(ops.Log, first), -2))
    return node.from_standard(b, b.mul(radius, b.op(ops.Cos, second)))
