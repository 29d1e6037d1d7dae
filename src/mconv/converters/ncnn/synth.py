"""Seeded random weights for a graph that comes without any.

Plain random weights make a deep network's signal die out or blow up. So each blob is followed by a
sample of the numbers that it will hold, and each layer's weights are scaled to bring them back to
one size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from mconv.converters.file_names import companion
from mconv.converters.ncnn import weights
from mconv.converters.ncnn.layout import AXIS_LETTERS
from mconv.converters.ncnn.param import KNOWN_TYPES, Layer, Net, format_net, read_net
from mconv.converters.obstacles import Obstacles
from mconv.errors import UsageError
from mconv.ir.dtypes import Array
from mconv.ir.tensors import Computed, MemoryTensor, Tensor
from mconv.schemas.ncnn_weights import Weight
from mconv.support.selection import Selection

_SAMPLES = 2048
_INPUT_RMS = 0.3  # of pixels between 0 and 1; a larger input does less harm than a smaller one
_BIAS_SPREAD = 0.05  # more would drown the part of the signal that comes from the input
_GATED_SPREAD = 3.0  # where Swish and its kin act like ReLU, which passes every size on alike
_GATE_SPREAD = 0.01  # such a gate opens up to 6, so a signal that grows would grow ever faster
_NARROW_LOSS = 2.0
_LOGIT_SPREAD = 0.25  # keeps a softmax or sigmoid from saturating
_PEAK_OVER_SPREAD = 4.0  # where int8 clips
_SATURATING = ("Softmax", "Sigmoid", "HardSigmoid", "TanH", "DetectionOutput")
_PASS_THROUGH = (
    "Split", "Permute", "Reshape", "Flatten", "Concat", "Dropout", "Noop", "Squeeze", "ExpandDims", "Slice", "Crop",
    "BinaryOp",
)  # fmt: skip
_NORMALIZING = ("LayerNorm", "GroupNorm", "InstanceNorm", "RMSNorm", "MVN", "Embed", "MemoryData")
_GATED = ("Swish", "HardSwish", "GELU", "Mish", "Clip")


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-np.clip(x, -30, 30)))


def _hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "ReLU": lambda x, slope=0: np.where(x > 0, x, slope * x), "PReLU": lambda x, *_: np.maximum(x, 0.2 * x),
    "Clip": np.clip, "Sigmoid": _sigmoid, "TanH": np.tanh, "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x, *line: x * _hard_sigmoid(x, *line), "Swish": lambda x: x * _sigmoid(x),
    "GELU": lambda x, *_: x * _sigmoid(1.7 * x), "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Dropout": np.multiply, "AbsVal": np.abs,
}  # fmt: skip
_FUSED = ("", "ReLU", "ReLU", "Clip", "Sigmoid", "Mish", "HardSwish")
_ARITHMETIC: dict[int, Callable[..., Array]] = {0: np.add, 1: np.subtract, 2: np.multiply, 4: np.maximum, 5: np.minimum}


def _rms(sample: Array) -> float:
    return float(np.clip(np.sqrt(np.mean(np.square(sample))), 1e-6, 1e6))


def _is_data_vector(weight: Weight) -> bool:
    """Whether it is a constant vector. That may be a factor or a divisor, so its values lie around 1."""
    return weight.role == "data" and max(weight.shape) == math.prod(weight.shape)


def _mean(weight: Weight) -> float:
    return 1 if _is_data_vector(weight) else 0


class _Synthesizer:
    def __init__(self, layers: Sequence[Layer], seed: int) -> None:
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.samples: dict[str, Array] = {}
        self.logits: set[str] = set()
        self.gated: set[str] = set()
        # What goes into a hard sigmoid made of several layers: a Clip whose result multiplies something.
        self.gates: set[str] = set()
        factors: set[str] = set()
        for layer in reversed(layers):
            is_factor = not factors.isdisjoint(layer.outputs)
            if layer.kind == "BinaryOp" and (is_factor or layer.params.get("op_type") == 2):
                factors.update(layer.inputs)
            if (layer.kind == "Clip" and is_factor) or (layer.kind == "BinaryOp" and self.gates & {*layer.outputs}):
                self.gates.update(layer.inputs)
            if layer.kind in _GATED or (
                layer.kind in ("Split", "BinaryOp", "BatchNorm", "Scale") and not self.gated.isdisjoint(layer.outputs)
            ):
                self.gated.update(layer.inputs)
            if layer.kind in _SATURATING or (layer.kind in _PASS_THROUGH and self.logits.issuperset(layer.outputs)):
                self.logits.update(layer.inputs)

    def _normal(self) -> Array:
        return self.rng.standard_normal(_SAMPLES)

    def fill(self, layer: Layer, arrays: list[Weight]) -> None:
        """Gives a layer its weights, and its outputs their sample."""
        inputs = [self.samples.get(blob, self._normal()) for blob in layer.inputs]
        if not inputs:
            inputs = [self._normal() * _INPUT_RMS]
        spread, input_rms = self._output_spread(layer), _rms(inputs[0])
        output = self._output(layer, arrays, inputs, spread) if layer.params else inputs[0]
        self.samples.update(dict.fromkeys(layer.outputs, output))
        spreads = {weight.name: self._weight_spread(layer, weight, input_rms, spread) for weight in arrays}
        for index, weight in enumerate(arrays):
            seed = (self.seed, layer.number, index)
            if weight.role == "weight_scale":
                tensor = _int8_scales(weight, spreads[weight.name.removesuffix("_scales")])
            elif weight.role == "blob_scale":
                tensor = _int8_scales(weight, _rms(output) if weight.name == "output_scale" else input_rms)
            elif f"{weight.name}_scales" in spreads:
                tensor = _random(weight, seed, 0, 127 / _PEAK_OVER_SPREAD, "int8")
            elif weight.role in ("gain", "slope"):
                tensor = _random(weight, seed, 0.2 if weight.role == "slope" else 1, 0.1, "float32")
            else:
                tensor = _random(weight, seed, _mean(weight), spreads[weight.name], "float32")
            layer.weights[weight.name] = tensor

    def _output_spread(self, layer: Layer) -> float:
        """The standard deviation that suits what follows the layer."""
        fused = dict(enumerate(_FUSED)).get(layer.params.get("activation_type", 0))
        if not self.gates.isdisjoint(layer.outputs):
            return _GATE_SPREAD
        if not self.logits.isdisjoint(layer.outputs) or fused == "Sigmoid":
            return _LOGIT_SPREAD
        if not self.gated.isdisjoint(layer.outputs) or fused in _GATED:
            return _GATED_SPREAD
        return 1.0

    def _weight_spread(self, layer: Layer, weight: Weight, input_rms: float, spread: float) -> float:
        if weight.role == "data":
            return 0.05 if _is_data_vector(weight) else min(weight.shape[-2:]) ** -0.5
        if weight.role != "weight":
            return 1.0 if weight.role == "table" else _BIAS_SPREAD * spread
        inputs = weight.shape[-1]
        if "kernel_w" in layer.params:
            inputs = math.prod(weight.shape[1:])
            if layer.kind.startswith("Deconvolution"):  # only some taps meet each output
                strides = [value for name, value in layer.params.items() if name.startswith("stride_")]
                inputs = max(inputs // math.prod(strides), 1)
        elif layer.kind == "Gemm":
            inputs = layer.constantK
        # With few channels, most draws lose a little of the signal, and a few lucky ones make up the mean.
        spread *= 1 + _NARROW_LOSS / max(weight.shape[0], 8)
        return spread / math.sqrt(inputs) / (1 if weight.name in ("recurrence", "projection", "out") else input_rms)

    def _output(self, layer: Layer, arrays: list[Weight], inputs: list[Array], spread: float) -> Array:
        x, settings = inputs[0], [value for name, value in layer.params.items() if name[0] != "_"]
        if layer.kind == "MemoryData" and arrays:
            return _mean(arrays[0]) + self._normal() * self._weight_spread(layer, arrays[0], 1, 1)
        if layer.kind in _NORMALIZING:
            return self._normal()
        if layer.kind in ("LSTM", "GRU", "RNN", "MultiHeadAttention"):
            return 0.4 * self._normal()
        if any(weight.role == "weight" for weight in arrays):
            y, fused = self._normal() * spread, layer.params.get("activation_type", 0)
            try:
                return _ACTIVATIONS[_FUSED[fused]](y, *layer.activation_params) if fused else y
            except (TypeError, IndexError):  # a broken activation is for the converter to report
                return y
        if layer.kind in _ACTIVATIONS:
            return _ACTIVATIONS[layer.kind](x, *settings)
        if layer.kind == "Pooling" and not layer.pooling_type:
            return np.maximum(x, self.rng.permutation(x))
        if layer.kind == "Concat":
            return self.rng.choice(np.concatenate(inputs), _SAMPLES)
        if layer.kind == "Eltwise":
            return reduce(_ARITHMETIC[{0: 2, 1: 0}.get(layer.op_type, 4)], inputs)
        if layer.kind == "BinaryOp" and layer.op_type in _ARITHMETIC:
            return np.clip(_ARITHMETIC[layer.op_type](x, layer.b if layer.with_scalar else inputs[-1]), -1e6, 1e6)
        if layer.kind == "BinaryOp" and layer.op_type == 3 and layer.b:
            return x / layer.b
        return x


def _int8_scales(weight: Weight, spread: float) -> Tensor:
    return MemoryTensor(np.full(weight.shape, 127 / _PEAK_OVER_SPREAD / spread, "float32"))


def _random(weight: Weight, seed: tuple[int, ...], mean: float, spread: float, dtype: str) -> Tensor:
    def draw() -> Array:
        # Uniform numbers are the quickest to draw, and have no outliers.
        values = np.random.default_rng(seed).random(weight.shape, "float32")
        values -= 0.5
        values *= spread * math.sqrt(12)
        values += mean
        return np.rint(values) if dtype == "int8" else values

    return Computed(weight.shape, dtype, draw)


def synthesize(source: Path, target: Path, selection: Selection, seed: int) -> tuple[list[Path], list[str]]:
    net, obstacles = read_net(source), Obstacles()
    synthesizer = _Synthesizer(net.layers, seed)
    layouts = [weights.layout(layer) for layer in net.layers]
    for layer, arrays in zip(net.layers, layouts):
        if layer.problem and layer.kind in KNOWN_TYPES:
            obstacles.add(layer.origin, layer.problem)
        elif arrays is None:
            note = f"the custom layer {layer.kind} is taken to have no weights"
            if note not in net.notes:
                net.notes.append(note)
        with obstacles.at(layer.origin):
            synthesizer.fill(layer, arrays or [])
    if obstacles:
        raise obstacles.error(f"no weights can be made for {source.name}", "correct these layers")
    with companion(target).open("wb") as file:
        for layer, arrays in zip(net.layers, layouts):
            for weight in arrays or ():
                weights.write_array(file, weight, layer.weights[weight.name])
    target.write_bytes(_with_hints(net, selection))
    return [target, companion(target)], net.notes


def _with_hints(net: Net, selection: Selection) -> bytes:
    """The graph as it was written, except for the sizes on its Input layers."""
    input_layers = {layer.outputs[0]: layer for layer in net.layers if layer.kind == "Input" and layer.outputs}
    for name, shape in selection.shapes_of(list(input_layers)).items():
        if not 2 <= len(shape) <= 5 or shape[0] != 1 or not all(isinstance(size, int) for size in shape):
            raise UsageError(
                f'the shape of "{name}" must be a batch of 1 followed by 1 to 4 numbers',
                f"write it like {name}=1,3,224,224",
            )
        ids = {param.name: param.id for param in KNOWN_TYPES["Input"].params.values()}
        input_layers[name].written = {
            ids[letter]: size for letter, size in zip(AXIS_LETTERS[len(shape) - 1], shape[1:])
        }
    return format_net(net.layers, as_written=True)
