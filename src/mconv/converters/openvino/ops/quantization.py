"""The forms that steer OpenVINO's int8 transformations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.passes.quantized import IntegerWeights, KeepFloat
from mconv.converters.writer import Rewritten
from mconv.passes.quantized import MAX_SIGNED_WEIGHT

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter


@writes(IntegerWeights)
def write_integer_weights(w: OpenVinoWriter, node: IntegerWeights) -> Rewritten:
    """OpenVINO splits the weights as it loads, so the file holds them once."""
    values, shape = node.values, node.y.shape
    if node.split_axis is not None:
        types = [(values.shape, "int8")]
        (inner,) = w.emit("Clamp", [values], types, min=-MAX_SIGNED_WEIGHT, max=MAX_SIGNED_WEIGHT)
        (rest,) = w.emit("Subtract", [values, inner], types, auto_broadcast="numpy")
        (values,) = w.emit("Concat", [inner, rest], [(shape, "int8")], axis=node.split_axis)
    (floats,) = w.finish(node, "Convert", values, destination_type="f32")
    return w.finish(node, "Multiply", floats, node.scale, auto_broadcast="numpy")


@writes(KeepFloat)
def write_keep_float(w: OpenVinoWriter, node: KeepFloat) -> Rewritten:
    return w.finish(node, "Maximum", node.x, w.numbers(-math.inf, "float32"), auto_broadcast="numpy")
