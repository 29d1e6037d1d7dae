"""Activations, as layers of their own and fused into others."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from mconv.converters.ncnn import layout, quirks
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import axis_of, choose, constants, weight
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.idioms import shrink
from mconv.ir.node import Node
from mconv.schemas.ncnn_layers import FLOAT_MAX

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

# Layers that are one op. Their params have the names of its attributes, except for those in _PARAM_NAMES.
_SINGLE_OPS: dict[str, tuple[type[Node], tuple[str, ...]]] = {
    "AbsVal": (ops.Abs, ()), "Sigmoid": (ops.Sigmoid, ()), "TanH": (ops.Tanh, ()), "Erf": (ops.Erf, ()),
    "Mish": (ops.Mish, ()), "Swish": (ops.Swish, ()), "Softplus": (ops.Softplus, ()), "BNLL": (ops.Softplus, ()),
    "ELU": (ops.Elu, ("alpha",)), "CELU": (ops.Celu, ("alpha",)), "SELU": (ops.Selu, ("alpha", "gamma")),
    "HardSigmoid": (ops.HardSigmoid, ("alpha", "beta")), "HardSwish": (ops.HardSwish, ("alpha", "beta")),
}  # fmt: skip
_PARAM_NAMES = {"gamma": "lambda"}
_LAYERS = {op: kind for kind, (op, _) in _SINGLE_OPS.items() if op is not ops.Softplus}
# Fused activations from number 1 on, with their params in order.
_FUSED: dict[type[Node], tuple[str, ...]] = {
    ops.Relu: (), ops.LeakyRelu: ("alpha",), ops.Clip: ("low", "high"), ops.Sigmoid: (), ops.Mish: (),
    ops.HardSwish: ("alpha", "beta"),
}  # fmt: skip


@reads(*_SINGLE_OPS)
def read_single_op(b: Builder, layer: Layer, x: Value) -> Value:
    op, names = _SINGLE_OPS[layer.kind]
    return _activation(b, op, x, {name: layer.params[_PARAM_NAMES.get(name, name)] for name in names})


def _activation(b: Builder, op: type[Node], x: Value, attributes: dict[str, Any]) -> Value:
    if op in (ops.HardSigmoid, ops.HardSwish) and attributes["alpha"] <= 0:
        raise Unsupported("its alpha is not positive, so ncnn's result for an element depends on its place in memory")
    return b.op(op, x, **attributes)


@writes(*_LAYERS)
def write_single_op(w: NcnnWriter, node: Node) -> Rewritten:
    is_gate = isinstance(node, ops.HardSigmoid | ops.HardSwish)
    if is_gate and node.attributes()["alpha"] <= 0 and w.profile.has(quirks.HARD_SIGMOID_MUST_RISE):
        return w.expand(node)
    params = {_PARAM_NAMES.get(name, name): value for name, value in node.attributes().items()}
    _activate(w, node, _LAYERS[type(node)], **params)
    return None


@writes(ops.Softplus)
def write_softplus(w: NcnnWriter, node: ops.Softplus) -> None:
    w.elementwise(node, "BNLL" if w.profile.has(quirks.SOFTPLUS_OVERFLOWS) else "Softplus")


def read_fused(b: Builder, layer: Layer, x: Value) -> Value:
    if not layer.activation_type:
        return x
    op, names = choose(list(_FUSED.items()), layer.activation_type, "activation", first=1)
    if len(layer.activation_params) < len(names):
        raise Unsupported(f"its activation needs {len(names)} params, but has {len(layer.activation_params)}")
    return _activation(b, op, x, dict(zip(names, layer.activation_params)))


def _activate(w: NcnnWriter, node: Node, kind: str, **params: Any) -> None:
    if type(node) in _FUSED and node.x.use_count == 1 and (producer := w.fusable_layers.pop(node.x, None)):
        producer.params["activation_type"] = list(_FUSED).index(type(node)) + 1
        producer.params["activation_params"] = tuple(getattr(node, name) for name in _FUSED[type(node)])
        producer.outputs[0].name_hint = node.y.name
        w.alias(node.y, node.x)
    else:
        w.elementwise(node, kind, **params)


@reads("ReLU")
def read_relu(b: Builder, layer: Layer, x: Value) -> Value:
    if x.dtype == "int8":
        quantized = b.op(ops.Trunc, read_relu(b, layer, b.cast(x, "float32")))
        return b.cast(quantized, "int8")
    return b.op(ops.LeakyRelu, x, alpha=layer.slope) if layer.slope else b.op(ops.Relu, x)


@writes(ops.Relu, ops.LeakyRelu)
def write_relu(w: NcnnWriter, node: ops.Relu | ops.LeakyRelu) -> None:
    _activate(w, node, "ReLU", slope=node.alpha if isinstance(node, ops.LeakyRelu) else 0)


@reads("Clip")
def read_clip(b: Builder, layer: Layer, x: Value) -> Value:
    if x.dtype == "int8":
        raise Unsupported("it would read int8 data as floats")
    low = -math.inf if layer.min <= -FLOAT_MAX else layer.min
    high = math.inf if layer.max >= FLOAT_MAX else layer.max
    return b.clip(x, low, high)


@writes(ops.Clip)
def write_clip(w: NcnnWriter, node: ops.Clip) -> None:
    blobs = w.blobs(node.x)
    if not is_float(node.x.dtype) and blobs and node.low <= 0 and 0 < blobs[0].table_rows <= node.high + 1:
        w.alias(node.y, node.x)  # Embed clamps by itself
    else:
        _activate(w, node, "Clip", min=node.low, max=node.high)


@reads("GELU")
def read_gelu(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.Gelu, x, approximate="tanh" if layer.fast_gelu else "none")


@writes(ops.Gelu)
def write_gelu(w: NcnnWriter, node: ops.Gelu) -> None:
    w.elementwise(node, "GELU", fast_gelu=int(node.approximate == "tanh"))


@reads("PReLU")
def read_prelu(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.num_slope != 1:
        b.same_size(x.shape[1], layer.num_slope, "the channels of its input and of its slopes")
    return b.op(ops.PRelu, x, b.along(weight(b, layer, "slope"), 1, x.rank))


@writes(ops.PRelu)
def write_prelu(w: NcnnWriter, node: ops.PRelu) -> Rewritten:
    x, slope = node.x, node.slope
    varying = [axis for axis, size in enumerate(slope.shape, x.rank - slope.rank) if size != 1]
    if slope.const is None or len(varying) != 1 or x.shape != node.y.shape or dims.product(x.shape[: varying[0]]) != 1:
        return w.expand(node)
    shape = x.shape[varying[0] :]
    if len(shape) > layout.MAX_AXES or w.profile.has(quirks.PRELU_SKIPS_VOLUMES):
        shape = layout.by_channel(shape)
    return w.finish(node, "PReLU", [w.blob(x, shape)], shape, constants(slope=slope), num_slope=slope.const.size)


@reads("Threshold")
def read_threshold(b: Builder, layer: Layer, x: Value) -> Value:
    return b.cast(b.apply(ops.Greater, x, layer.threshold), "float32")


@reads("Shrink")
def read_shrink(b: Builder, layer: Layer, x: Value) -> Value:
    return shrink(b, x, layer.lambd, layer.bias)


@reads("GLU")
def read_glu(b: Builder, layer: Layer, x: Value) -> Value:
    axis = axis_of(x, layer.axis)
    half = x.shape[axis] // 2
    return b.mul(b.slice(x, axis, 0, half), b.op(ops.Sigmoid, b.slice(x, axis, half, 2 * half)))
