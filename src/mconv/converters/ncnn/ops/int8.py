"""int8 inference. ncnn's scales multiply, its quantised values stop at -127, and it has no zero points."""

from __future__ import annotations

import numpy as np

from mconv.converters.ncnn.ops import reads
from mconv.converters.ncnn.ops.activations import read_fused
from mconv.converters.ncnn.ops.common import optional_weight, weight
from mconv.converters.ncnn.param import Layer
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.ops.normalization import affine
from mconv.ir.ops.unary import round_half_away
from mconv.ir.tensors import Computed, MemoryTensor, Tensor
from mconv.schemas.ncnn_layers import FLOAT_MAX
from mconv.support.notes import note_detail

_INT8_MAX = 127


def _scale_and_zero_point(b: Builder, scales: Array) -> list[Value]:
    """The scale and zero point of ONNX. A scale of 0 marks a dead channel."""
    with np.errstate(all="ignore"):
        inverse = np.where(scales == 0, 0, 1 / scales)
    return [b.const(inverse, "float32"), b.const(np.zeros(scales.shape), "int8")]


def _blob_scale(layer: Layer, name: str) -> Array:
    scale = layer.weights[name].array().reshape(())
    if not 0 < scale < np.inf:
        raise Unsupported(f"its {name.replace('_', ' ')} is {scale}")
    return scale


def _quantize(b: Builder, x: Value, scale: Array) -> Value:
    return b.op(ops.QuantizeLinear, b.clip(x, low=float(-_INT8_MAX / scale)), *_scale_and_zero_point(b, scale), axis=0)


def layer_input(b: Builder, layer: Layer, x: Value) -> Value:
    """The input of a convolution or dense layer, rounded as the layer rounds it."""
    if "input_scale" not in layer.weights:
        if x.dtype == "int8":
            raise Unsupported("it would read int8 data as floats")
        return x
    b.round_to("int8")
    scale = _blob_scale(layer, "input_scale")
    return b.op(
        ops.DequantizeLinear,
        x if x.dtype == "int8" else _quantize(b, x, scale),
        *_scale_and_zero_point(b, scale),
        axis=0,
    )


def pad_value(layer: Layer) -> float:
    """An int8 layer pads after it has quantised."""
    if "input_scale" not in layer.weights:
        return float(layer.pad_value)
    return float(np.trunc(layer.pad_value) / _blob_scale(layer, "input_scale"))


def layer_output(b: Builder, layer: Layer, y: Value) -> Value:
    y = read_fused(b, layer, y)
    return _quantize(b, y, _blob_scale(layer, "output_scale")) if "output_scale" in layer.weights else y


def layer_weight(b: Builder, layer: Layer, name: str = "weight", axis: int = 0) -> Value:
    """Weights that are float, or int8 with scales along `axis`."""
    if f"{name}_scales" not in layer.weights:
        return weight(b, layer, name)
    stored, scales = layer.weights[name], layer.weights[f"{name}_scales"].array()
    shape = stored.shape
    if scales.ndim > 1:
        stored = stored.reshaped((scales.size, -(-stored.size // scales.size)))
    scales = np.repeat(scales, stored.shape[axis] // scales.size)
    quantized = stored
    if stored.dtype != "int8":
        if not hasattr(layer, "activation_type"):
            raise Unsupported(f'it has int8 scales, but its array "{name}" is {stored.dtype}')
        quantized = Computed(
            shape, "int8", lambda: _round_array(stored.array() * scales.reshape(-1, *(1,) * (len(shape) - 1)))
        )
    return b.reshape(
        b.op(ops.DequantizeLinear, b.const(quantized), *_scale_and_zero_point(b, scales), axis=axis), shape
    )


def _round_array(scaled: Array) -> Array:
    return np.clip(np.sign(scaled) * np.floor(np.abs(scaled) + 0.5), -_INT8_MAX, _INT8_MAX)


def note_dynamic_quantization(b: Builder, layer: Layer) -> None:
    if layer.is_int8:
        b.round_to("int8")
        note_detail(
            f"ncnn rounds the activations of int8 {layer.kind} layers as it runs; the result keeps them in float32"
        )


def _scaled(b: Builder, x: Value, scale: Value | None, bias: Value | None = None) -> Value:
    if x.rank == 2:  # a vector is one channel
        scale, bias = (None if vector is None else b.slice(vector, 0, 0, 1) for vector in (scale, bias))
    return affine(b, b.cast(x, "float32"), scale, bias, axis=1)


def _round_to_int8(b: Builder, x: Value) -> Value:
    return b.cast(b.clip(round_half_away(b, x), -_INT8_MAX, _INT8_MAX), "int8")


@reads("Quantize")
def read_quantize(b: Builder, layer: Layer, x: Value) -> Value:
    b.round_to("int8")
    return _round_to_int8(b, _scaled(b, x, weight(b, layer, "scale")))


@reads("Dequantize", "Requantize")
def read_dequantize(b: Builder, layer: Layer, x: Value) -> Value:
    if x.dtype != "int32":
        raise Unsupported(f"it would read {x.dtype} data as int32")
    bias = optional_weight(b, layer, "bias")
    if layer.kind == "Dequantize":
        return _scaled(b, x, weight(b, layer, "scale"), bias)
    y = read_fused(b, layer, _scaled(b, x, weight(b, layer, "scale_in"), bias))
    return _round_to_int8(b, _scaled(b, y, weight(b, layer, "scale_out")))


@reads("Cast")
def read_cast(b: Builder, layer: Layer, x: Value) -> Value:
    """A Cast layer. 16-bit floats come back as float32 at the next layer, so only their rounding remains."""
    if layer.type_from == layer.type_to:
        return x
    if layer.type_to == 1 and (layer.type_from == 3) == (x.dtype == "int8"):
        return b.cast(x, "float32")
    if (layer.type_from, layer.type_to, x.dtype) == (1, 2, "float32"):
        return b.cast(b.cast(x, "float16"), "float32")
    raise Unsupported(
        f"it casts {x.dtype} data from type {layer.type_from} to type {layer.type_to}, "
        "which ncnn's CPUs do in different ways"
    )


def quantized_weights(node: ops.WeightedLayer) -> dict[str, Tensor]:
    """The int8 weights and scales of a layer. A float layer has none."""
    if (quantization := node.int8) is None:
        return {}
    is_dead = np.abs(quantization.scales) < 1 / FLOAT_MAX
    weight_scales = np.where(is_dead, 0, 1 / np.where(is_dead, 1, quantization.scales))
    scales = {"weight_scales": weight_scales, "input_scale": [1 / quantization.input_scale]}
    return {"weight": quantization.values} | {
        name: MemoryTensor(np.array(values, "float32")) for name, values in scales.items()
    }
