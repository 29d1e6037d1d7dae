"""Reads from an ncnn model what decides the size of each layer's error in fp16."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mconv.checker.specs import Array, ModelFile
from mconv.converters.ncnn.assembly import NO_FP16_ARITHMETIC, NO_FP16_STORAGE, NO_VULKAN, NO_WINOGRAD, TAKE_INT32
from mconv.converters.ncnn.device_faults import KEEP_CHANNELS, is_halving_depthwise
from mconv.converters.ncnn.param import Layer, read_net
from mconv.converters.ncnn.weights import attach
from mconv.ir.tensors import Tensor
from mconv.phones.specs import FP16_MAX, Activation, LayerSpec, Mode, Weights

_FORKS = ("Input", "MemoryData", "Split", "Noop", "DeepCopy")
_MOVES = (
    "AbsVal", "Clip", "Concat", "CopyTo", "Crop", "ExpandDims", "Flatten", "Flip", "Packing", "Padding", "Permute",
    "PixelShuffle", "Reorg", "Reshape", "ShuffleChannel", "Slice", "Squeeze", "Tile", "Unfold",
)  # fmt: skip
_FUNCTIONS = (
    "CELU", "ELU", "Erf", "GELU", "GroupNorm", "HardSigmoid", "HardSwish", "InstanceNorm", "LayerNorm", "LRN",
    "Mish", "Normalize", "RMSNorm", "SELU", "Sigmoid", "Softmax", "Swish", "TanH",
)  # fmt: skip
_NORMS = ("GroupNorm", "InstanceNorm", "LayerNorm", "Normalize", "RMSNorm", "Softmax")
# UnaryOp's numbers for floor, ceil and sign, and for the functions that are exact or rounded once.
_DECIDING, _PLAIN = (2, 3, 20), (0, 1, 2, 3, 4, 5, 18, 19, 20)
_ADDING, _EXTREMES = (0, 1, 7), (4, 5)  # BinaryOp's numbers; Reduction has the same for max and min
# All that are 0 for negative numbers count as ReLU.
_ACTIVATIONS: dict[int, Activation] = {1: "relu", 3: "relu", 4: "sigmoid", 6: "relu"}


def layer_specs(model: ModelFile) -> list[LayerSpec]:
    """In the order of the file."""
    net = read_net(model.path)
    attach(net, model.weights)
    specs = []
    for layer in net.layers:
        mask = layer.params.get("_featmask", 0)
        mode = Mode.FP32 if mask & NO_FP16_STORAGE else Mode.FP32_ARITHMETIC if mask & NO_FP16_ARITHMETIC else Mode.FP16
        activation = _ACTIVATIONS.get(layer.params.get("activation_type", 0), "")
        spec = replace(_spec(layer), mode=mode, takes_integers=layer.kind in TAKE_INT32)
        specs.append(replace(spec, activation=activation) if spec.kind == "product" else spec)
    return specs


def _spec(layer: Layer) -> LayerSpec:
    kind, params = layer.kind, layer.params
    if kind in _FORKS:
        return LayerSpec("fork")
    if not params or layer.is_int8:  # a custom layer, or one that adds integers
        return LayerSpec("exact")
    mask = params.get("_featmask", 0)
    if kind == "Permute" and layer.order_type in KEEP_CHANNELS[4] and not mask & NO_VULKAN:
        return LayerSpec("exact", fault="odd areas" if layer.order_type in KEEP_CHANNELS[3] else "odd volumes")
    if kind == "Interp" and layer.resize_type == 1:
        return LayerSpec("exact", fault="nearest")
    if kind == "Interp":
        return LayerSpec("function", fault="linear")
    if kind in _MOVES or (kind == "ReLU" and not layer.slope):
        return LayerSpec("move")
    if kind in _FUNCTIONS:
        return LayerSpec("function", gives_probabilities=kind in ("Sigmoid", "Softmax"), normalizes=kind in _NORMS)
    if kind in ("UnaryOp", "Threshold"):
        operation = params.get("op_type", _DECIDING[0])
        return LayerSpec("exact" if operation in _PLAIN else "function", may_decide=operation in _DECIDING)
    if kind == "Reduction":
        return LayerSpec("move" if layer.operation in _EXTREMES else "sum")
    if kind.startswith("Pooling"):
        if not layer.pooling_type:
            return LayerSpec("move")
        window = math.prod(size for name, size in params.items() if name.startswith("kernel_"))
        return LayerSpec("exact") if layer.global_pooling else LayerSpec("sum", terms=window or -1)
    if kind in ("MultiHeadAttention", "SDPA", "LSTM", "GRU", "RNN"):
        return LayerSpec("block", terms=params.get("embed_dim", 0))
    return _product(layer) or _affine(layer) or LayerSpec("exact")


def _product(layer: Layer) -> LayerSpec | None:
    kind, stored = layer.kind, layer.weights
    if kind in ("Gemm", "MatMul", "Einsum"):
        if not (name := next((name for name in "ba" if name in stored), "")):
            return LayerSpec("product")
        by_rows = layer.transB if name == "b" else not layer.transA
        weights = _weights(stored[name], stored.get("c"), -int(name == "b"), by_rows=by_rows)
        return LayerSpec("product", terms=layer.constantK, weights=weights)
    if not kind.startswith(("Convolution", "Deconvolution", "Deformable", "InnerProduct")):
        return None
    if "weight" not in stored:
        return LayerSpec("product")
    tensor = stored["weight"]
    weights = _weights(tensor, stored.get("bias"), -int(kind == "InnerProduct"))
    if tensor.shape[1] == 1:
        weights = weights._replace(shares=None)
    terms = math.prod(tensor.shape[1:])
    if kind.startswith("Deconvolution"):  # each result gets only a part of the kernel
        parts = math.prod(size for name, size in layer.params.items() if name.startswith("stride_"))
        terms, weights = max(terms // parts, 1), weights._replace(rows=weights.rows / parts)
    spec = LayerSpec("product", terms=terms, weights=weights, winograd=_winograd_tile(layer, tensor))
    return replace(spec, fault="last columns") if is_halving_depthwise(kind, layer.params) else spec


def _weights(tensor: Tensor, bias: Tensor | None, axis: int, by_rows: bool = True) -> Weights:
    """Of a matrix, or of filters. Unless it goes `by_rows`, each column of the matrix gives an output."""
    rows, columns = [], np.zeros(tensor.shape[1])
    for chunk in tensor.chunks(math.prod(tensor.shape[1:])):
        filters = chunk.astype("float32", copy=False).reshape(-1, tensor.shape[1], math.prod(tensor.shape[2:]))
        rows.append(np.einsum("oik,oik->o", filters, filters))
        columns += np.einsum("oik,oik->i", filters, filters)
        if rows[-1].max() > FP16_MAX**2 and np.abs(filters).max() > FP16_MAX:
            rows[-1] *= np.inf
    outputs, inputs = (np.concatenate(rows), columns)[:: 1 if by_rows else -1]
    biases = _squares(bias) if bias and bias.size == outputs.size else np.zeros(1)
    return Weights(axis, outputs, inputs / max(inputs.sum(), 1e-300), biases, tensor.dtype == "float16")


def _squares(tensor: Tensor) -> Array:
    return np.square(tensor.array().ravel(), dtype="float64")


def _winograd_tile(layer: Layer, weight: Tensor) -> int:
    if layer.kind != "Convolution" or weight.shape[2:] != (3, 3) or layer.params["_featmask"] & NO_WINOGRAD:
        return 0
    if {*layer.per_axis("stride", "hw"), *layer.per_axis("dilation", "hw")} != {1} or max(weight.shape[:2]) < 16:
        return 0
    return 6 if max(weight.shape[:2]) <= 128 else 4 if min(weight.shape[:2]) >= 16 else 2


def _affine(layer: Layer) -> LayerSpec | None:
    """A layer with a gain and a bias for each channel, which are rounded too."""
    stored, one = layer.weights, np.ones(1)
    if layer.kind == "BinaryOp" and layer.with_scalar and layer.op_type in _ADDING and layer.b % 1:
        return LayerSpec("product", terms=1, weights=Weights(0, one, None, one * layer.b**2, True))
    if layer.kind == "BatchNorm" and stored:
        scale, mean, variance, bias = (stored[name].array() for name in ("scale", "mean", "variance", "bias"))
        gains = scale / np.sqrt(np.maximum(variance.astype("float64") + layer.eps, 1e-8))
        return LayerSpec("product", terms=1, weights=Weights(0, gains**2, None, (bias - gains * mean) ** 2, False))
    if layer.kind == "Scale" and stored:
        biases = _squares(stored["bias"]) if "bias" in stored else 0 * one
        return LayerSpec("product", terms=1, weights=Weights(0, _squares(stored["scale"]), None, biases, False))
    return None
