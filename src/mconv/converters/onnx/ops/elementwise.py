"""Arithmetic, logic and activations."""

from __future__ import annotations

import math

from mconv.converters.onnx.payloads import ELEMENT_TYPES
from mconv.converters.onnx.writer import Writer, writes
from mconv.converters.target import Rewritten
from mconv.ir.graph import Node
from mconv.ir.ops.elementwise import BINARY, COMPARISONS, UNARY
from mconv.ir.tensors import bits, is_float

_UNCHANGED = {*UNARY, *BINARY, *COMPARISONS, "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "Softplus", "IsNaN", "IsInf"}


@writes(*_UNCHANGED - {"Trunc", "FloorDiv", "Atan2"})
def write_unchanged(w: Writer, node: Node) -> None:
    if node.op.startswith("Bitwise"):
        w.need(18)
    w.finish(node, node.op, *node.inputs, **node.attrs)


@writes("Mod", "FMod")
def write_mod(w: Writer, node: Node) -> Rewritten:
    x, y = node.inputs
    if node.op == "Mod" and is_float(x.dtype):
        rest = w.b.op("FMod", x, y)
        return w.b.where(w.b.apply("Less", w.b.mul(w.b.op("Sign", rest), y), 0), w.b.add(rest, y), rest)
    return w.finish(node, "Mod", x, y, fmod=int(node.op == "FMod"))


@writes("PRelu")
def write_prelu(w: Writer, node: Node) -> Rewritten:
    return w.finish(node, "PRelu", *node.inputs) if node.x.shape == node.y.shape else w.expand(node)


@writes("HardSwish")
def write_hard_swish(w: Writer, node: Node) -> Rewritten:
    is_standard = math.isclose(node.alpha, 1 / 6, rel_tol=1e-6) and node.beta == 0.5
    return w.finish(node, "HardSwish", node.x) if is_standard and w.opset >= 14 else w.expand(node)


@writes("Gelu", "Mish")
def write_recent_activation(w: Writer, node: Node) -> Rewritten:
    return w.finish(node, node.op, node.x, **node.attrs) if w.opset >= {"Gelu": 20, "Mish": 18}[node.op] else w.expand(node)


@writes("Clip")
def write_clip(w: Writer, node: Node) -> None:
    w.finish(node, "Clip", node.x, *(w.b.const(limit, node.x.dtype) if math.isfinite(limit) else None for limit in (node.low, node.high)))


@writes("Cast")
def write_cast(w: Writer, node: Node) -> Rewritten:
    if bits(node.x.dtype) != 4:
        return w.finish(node, "Cast", node.x, to=ELEMENT_TYPES[node.to])
    if w.opset < 21 and not w.may_raise:
        w.graph.note("4-bit weights are stored in 8 bits, as ONNX holds them only from opset 21")
        return w.b.cast(w.b.const(node.x.const.astype("int8")), node.to)  # type: ignore[union-attr]
    # Runtimes unpack 4 bits in DequantizeLinear, but few do in Cast.
    floats = w.emit("DequantizeLinear", node.x, w.numbers(1, "float32"))
    return w.finish(node, "Cast", floats, to=ELEMENT_TYPES[node.to])


@writes("Where")
def write_where(w: Writer, node: Node) -> Rewritten:
    condition, a, b = node.inputs
    if a.dtype in ("bool", "int8", "int16", "uint16"):
        return w.b.cast(w.b.where(condition, w.b.cast(a, "int32"), w.b.cast(b, "int32")), a.dtype)
    return w.finish(node, "Where", *node.inputs)
