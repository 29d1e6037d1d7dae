"""Normalisations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.normalization import affine, standardize, window_lrn

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter


@reads("BatchNormInference")
def read_batch_norm(
    b: Builder, layer: Layer, first: Value, second: Value, third: Value, mean: Value, variance: Value
) -> Value:
    x, scale, bias = (first, second, third) if layer.opset >= 5 else (third, first, second)
    return b.op(ops.BatchNormalization, x, scale, bias, mean, variance, epsilon=layer.number("epsilon"))


@reads("GroupNormalization")
def read_group_norm(b: Builder, layer: Layer, x: Value, scale: Value, bias: Value) -> Value:
    return b.op(
        ops.GroupNormalization, x, scale, bias, groups=layer.integer("num_groups"), epsilon=layer.number("epsilon")
    )


@reads("MVN")
def read_mvn(b: Builder, layer: Layer, x: Value, stated_axes: Value | None = None) -> Value:
    named = stated_axes.integers("its axes") if stated_axes else layer.ints("reduction_axes", "")
    if stated_axes is None:  # the old form looks only at whether the channels are among the axes
        across_channels = 1 in named if named else layer.flag("across_channels", False)
        named = [*range(1 if across_channels else 2, x.rank)]
    axes, epsilon = sorted({b.axis(x, axis) for axis in named}), layer.number("eps")
    is_inside = layer.choice("eps_mode", ("inside_sqrt", "outside_sqrt"), "inside_sqrt") == "inside_sqrt"
    if not layer.flag("normalize_variance"):
        return b.sub(x, b.reduce(ops.ReduceMean, x, axes))
    if axes and is_inside and axes == list(range(axes[0], x.rank)):
        return b.op(ops.LayerNormalization, x, None, None, axis=axes[0], epsilon=epsilon)
    return standardize(b, x, axes, epsilon, is_inside)


@reads("NormalizeL2")
def read_normalize_l2(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    named = axes.integers("its axes")
    if not named:
        return b.cast(b.cast(x, "bool"), "float32")
    guard = ops.Add if layer.choice("eps_mode", ("add", "max")) == "add" else ops.Max
    return b.div(x, b.op(ops.Sqrt, b.apply(guard, b.reduce(ops.ReduceSumSquare, x, named), layer.number("eps"))))


@reads("GRN")
def read_grn(b: Builder, layer: Layer, x: Value) -> Value:
    return b.div(x, b.op(ops.Sqrt, b.add(b.reduce(ops.ReduceSumSquare, x, [1]), layer.number("bias"))))


@reads("LRN", limits="an odd size and a whole bias")
def read_lrn(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    named, size = sorted(b.axis(x, axis) for axis in axes.integers("its axes")), layer.integer("size")
    alpha, beta, bias = map(layer.number, ("alpha", "beta", "bias"))
    if size % 2 == 0 or not bias.is_integer():
        raise Unsupported(
            "with an even size or a fractional bias, OpenVINO's CPU plugin departs from the specification"
        )
    if named == [1]:
        return b.op(ops.LRN, x, size=size, alpha=alpha, beta=beta, bias=bias)
    return window_lrn(b, x, named, size // 2, size // 2, alpha / size ** len(named), beta, bias)


# Writing


@writes(ops.LayerNormalization)
def write_layer_norm(w: OpenVinoWriter, node: ops.LayerNormalization) -> Value:
    (y,) = w.finish(
        node,
        "MVN",
        node.x,
        w.numbers(range(node.axis, node.x.rank)),
        eps=node.epsilon,
        normalize_variance=True,
        eps_mode="INSIDE_SQRT",
    )
    return affine(w.b, y, node.scale, node.bias)


@writes(ops.GroupNormalization)
def write_group_norm(w: OpenVinoWriter, node: ops.GroupNormalization) -> Value:
    """The layers that OpenVINO's own converter makes of it."""
    return node.as_layer_norm(w.b)


@writes(ops.LRN)
def write_lrn(w: OpenVinoWriter, node: ops.LRN) -> Rewritten:
    if node.x.rank != 4 or node.size % 2 == 0:
        return w.expand(node)
    if not isinstance(node.x.shape[1], int) and w.profile.has(quirks.LRN_NEEDS_STATIC_CHANNELS):
        return w.expand(node)
    if not float(node.bias).is_integer() and w.profile.has(quirks.LRN_TRUNCATES_BIAS):
        return w.expand(node)
    return w.finish(node, "LRN", node.x, w.numbers([1]), **node.attributes())
