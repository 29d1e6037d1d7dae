"""Reads and writes ncnn's graph files: text, binary and the text format of 2017."""

from __future__ import annotations

import math
import re
import struct
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mconv.errors import ModelError
from mconv.files import recognition, repair
from mconv.ir import dims
from mconv.ir.dims import Shape
from mconv.ir.graph import Origin
from mconv.ir.tensors import Tensor
from mconv.schemas.ncnn_layers import FLOAT_MAX, LAYER_TYPES, NAMES_BY_NUMBER, LayerType, Param, axis_param, layer_type
from mconv.support import limits, text

_ARRAY_IDS, _STRING_IDS, _END_OF_PARAMS = -23300, -23400, -233
_CUSTOM_BIT = 256
_INT32 = np.iinfo("int32")
_PYTHON_TYPES = {"int": int, "[int]": int, "float": float, "[float]": float, "text": str}
# Before ids, params were listed in a fixed order. For these layers it is the order of today's ids.
_POSITIONAL = {
    "Input": 3, "Convolution": 7, "Deconvolution": 7, "Pooling": 5, "InnerProduct": 3, "PReLU": 1, "ReLU": 1,
    "BatchNorm": 1, "Scale": 2, "Bias": 1, "LRN": 4, "Power": 3,
}  # fmt: skip


# The first has the custom layers: those that mconv knows, and those of plugins.
KNOWN_TYPES: ChainMap[str, LayerType] = ChainMap(
    {name: layer_type(name) for name in ("YoloV5Focus", "rife.Warp")}, LAYER_TYPES
)


class Bits(int):
    """Four bytes of a binary param file, which the layer may read as an integer or as a float."""


@dataclass(eq=False)
class Layer:
    """One layer of a file, whose params read as attributes. `problem` says why it cannot be used, if it cannot."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    number: int = 0
    written: dict[int, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    problem: str = ""
    repeated: list[int] = field(default_factory=list)  # ids that the file gives several values

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["params"][name]
        except KeyError:
            raise AttributeError(name) from None

    def set_written(self, number: int, value: Any) -> None:
        if self.written.get(number, value) != value:
            self.repeated.append(number)
        self.written[number] = value

    @property
    def origin(self) -> Origin:
        return Origin(str(self.number), self.name, self.kind)

    @property
    def is_int8(self) -> bool:
        return bool(self.params.get("int8_scale_term") or self.params.get("quantize_term"))

    def per_axis(self, stem: str, axes: str) -> tuple[Any, ...]:
        return tuple(self.params[axis_param(stem, axis)] for axis in axes)


@dataclass
class Net:
    """The layers of a file. `uncounted` ones lie beyond the count in the header, where ncnn stops reading."""

    layers: list[Layer]
    uncounted: list[Layer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_net(path: Path) -> Net:
    data = text.read_whole(path)
    net = _parse_binary(path, data) if recognition.is_binary_param(data) else _parse_text(path, data)
    limits.require(len(net.layers + net.uncounted), limits.MAX_LAYERS, f"{path} has", "layers")
    if not net.layers:
        raise ModelError(f"{path} has no layers", "check that the file is whole")
    for number, layer in enumerate(net.layers + net.uncounted):
        layer.number = number
        if layer.kind in KNOWN_TYPES:
            try:
                layer.params = with_defaults(KNOWN_TYPES[layer.kind], _typed_params(KNOWN_TYPES[layer.kind], layer))
            except ValueError as error:
                if not layer.problem:
                    layer.problem = str(error)
        elif not layer.problem:
            layer.problem = "it is a custom layer, which is no part of ncnn"
    net.notes += [f"{path.name}: {warning}" for warning in _warnings(net.layers)]
    return net


def _warnings(layers: Sequence[Layer]) -> Iterator[str]:
    """Warnings of params that ncnn silently loses: the first of each kind."""
    if layer := next((layer for layer in layers if layer.repeated), None):
        yield f"{layer.origin} gives its param {layer.repeated[0]} twice; like ncnn, mconv takes the last"
    if layer := next((layer for layer in layers if layer.kind == "Input" and layer.problem), None):
        yield f"the size on {layer.origin} is ignored, as {layer.problem}"
    for layer in layers:
        if layer.outputs and re.fullmatch(r"-?\d+=[-+.,\deE]+", layer.outputs[-1]):
            yield f'by the counts of {layer.origin}, "{layer.outputs[-1]}" is the name of a blob, and no param'
            break


def with_defaults(kind: LayerType, given: Mapping[str, Any]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for param in kind.params.values():
        params[param.name] = given.get(param.name, params[param.default_from] if param.default_from else param.default)
    if unknown := given.keys() - params.keys():
        raise TypeError(f"{kind.name} has no param {min(unknown)}")
    return params


def _typed_params(kind: LayerType, layer: Layer) -> dict[str, Any]:
    if unknown := sorted(set(layer.written) - set(kind.params)):
        raise ValueError(f"its param {unknown[0]} is unknown, and may come from a newer or a changed ncnn")
    declared = {kind.params[number]: value for number, value in layer.written.items()}
    return {param.name: _typed(param, value) for param, value in declared.items() if param.name != "_shape_hints"}


def _as_float(number: int | float, from_bits: bool) -> float:
    if isinstance(number, int) and (from_bits or isinstance(number, Bits)):
        return struct.unpack("<f", struct.pack("<i", number))[0]
    return float(np.float32(number))


def _typed(param: Param, value: Any) -> Any:
    if param.type == "text" and isinstance(value, str):
        return value
    if param.type == "float" and isinstance(value, int | float):
        return _as_float(value, False)
    if param.type == "int" and isinstance(value, int):
        return int(value)
    if param.type == "[int]" and isinstance(value, list) and all(isinstance(item, int) for item in value):
        return tuple(map(int, value))
    if param.type == "[float]" and isinstance(value, list):
        if len({type(item) for item in value if item}) > 1:
            raise ValueError(
                f"its param {param.id} mixes integers and floats, which ncnn misreads; write all with a point"
            )
        return tuple(_as_float(item, from_bits=param.name == "mask") for item in value)
    # ncnn falls back on the default here, or misreads the value, depending on its release.
    if value == param.default or (value == "inf" and param.default == FLOAT_MAX):
        return param.default
    wanted = {
        "int": "an integer",
        "float": "a number",
        "text": "a string",
        "[int]": "an array of integers",
        "[float]": "an array",
    }
    raise ValueError(f"its param {param.id} ({param.name}) must be {wanted[param.type]}, but is {value}")


def _parse_text(path: Path, data: bytes) -> Net:
    repaired = repair.repair_param(path, data)
    has_magic = repaired.text.startswith(str(repair.NCNN_MAGIC))
    header, *rows = repaired.rows
    layers = [_parse_row(path, row, has_magic) for row in rows]
    count, blob_count = map(int, header.tokens)
    net = Net(layers[:count], layers[count:], repaired.summary(path))
    if not has_magic:
        net.notes.append(f"{path.name} is in ncnn's format of 2017, which ncnn itself no longer loads")
    if count != len(layers):
        effect = "like ncnn, mconv ignores the rest" if count < len(layers) else "the file may be cut off"
        net.notes.append(f"{path.name}: the header counts {count} layers, but there are {len(layers)}; {effect}")
    elif blob_count != (blobs := sum(len(layer.outputs) for layer in layers)):
        net.notes.append(f"{path.name}: the header counts {blob_count} blobs, but there are {blobs}")
    return net


def _parse_row(path: Path, row: repair.Row, has_magic: bool) -> Layer:
    try:
        kind, name, inputs, outputs, *rest = row.tokens
        middle, end = int(inputs), int(inputs) + int(outputs)
        if not 0 <= middle <= end <= len(rest):
            raise ValueError(f"it counts {inputs} inputs and {outputs} outputs, but names {len(rest)} blobs")
        layer = Layer(kind, name, rest[:middle], rest[middle:end])
        if all("=" in token for token in rest[end:]):
            for token in rest[end:]:
                layer.set_written(*_parse_param(token))
        elif not has_magic and len(rest) - end <= _POSITIONAL.get(kind, 0):
            numbers = [_parse_number(token) for token in rest[end:]]
            layer.written = dict(enumerate(numbers[::-1] if kind == "Input" else numbers))
        else:
            layer.problem = "the order of its params in the format of 2017 is not certain"
    except ValueError as error:
        place = f'{path}, line {row.line}, layer "{" ".join(row.tokens[:2])}"'
        raise ModelError(f"{place}: {error}", "correct the line, or get the file again") from None
    return layer


def _parse_number(token: str) -> int | float:
    if re.fullmatch(r"[-+]?[0-9]{1,10}", token) and -(2**31) <= int(token) < 2**31:
        return int(token)
    token = re.sub(r"(\.[0-9]*)f$", r"\1", token)  # some converters wrote C literals
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", token) and abs(float(token)) < 3.40283e38:
        return max(-FLOAT_MAX, min(float(token), FLOAT_MAX))
    raise ValueError(f'"{token[:40]}" is not a number that ncnn reads')


def _parse_param(token: str) -> tuple[int, Any]:
    key, _, value = token.partition("=")
    if re.match(r'[A-Za-z"]', value):
        if '"' in value and not re.fullmatch(r'"[^"]*"', value):
            raise ValueError(f"the quotes in {token[:40]} do not enclose its value")
        return int(key), value.strip('"')
    if not value:
        raise ValueError(f"its param {key} has no value; no space may follow the =")
    numbers = [_parse_number(item) for item in value.removesuffix(",").split(",")]
    if int(key) > _ARRAY_IDS:
        return int(key), numbers if "," in value else numbers[0]
    if numbers[0] != len(numbers) - 1:
        raise ValueError(f"the array {key} announces {numbers[0]} numbers, but has {len(numbers) - 1}")
    return _ARRAY_IDS - int(key), numbers[1:]


def _parse_binary(path: Path, data: bytes) -> Net:
    words = (word for (word,) in struct.iter_unpack("<i", data[: len(data) // 4 * 4]))
    layers: list[Layer] = []
    try:
        _, count, _ = _take(words, 3)
        limits.require(count, limits.MAX_LAYERS, f"{path} counts", "layers")
        for number in range(count):
            index, inputs, outputs = _take(words, 3)
            kind = NAMES_BY_NUMBER[index] if 0 <= index < len(NAMES_BY_NUMBER) else f"Custom{index & ~_CUSTOM_BIT}"
            layer = Layer(kind, f"layer{number}", [*map(str, _take(words, inputs))], [*map(str, _take(words, outputs))])
            while (key := next(words)) != _END_OF_PARAMS:
                if key <= _STRING_IDS:
                    length = next(words)
                    letters = np.array(_take(words, (length + 3) // 4), "<i4").tobytes()[:length]
                    layer.set_written(_STRING_IDS - key, letters.decode(errors="replace"))
                elif key <= _ARRAY_IDS:
                    layer.set_written(_ARRAY_IDS - key, [*map(Bits, _take(words, next(words)))])
                else:
                    layer.set_written(key, Bits(next(words)))
            layers.append(layer)
    except StopIteration:
        raise ModelError(f"{path} ends inside layer {len(layers)}", "the file is cut off; get it again") from None
    except ValueError as error:
        raise ModelError(f"{path} is damaged in layer {len(layers)}: {error}", "get the file again") from None
    net = Net(layers)
    if any(words):
        net.notes.append(f"{path.name}: the header counts {count} layers; like ncnn, mconv ignores what follows them")
    return net


def _take(words: Iterator[int], count: int) -> list[int]:
    if count < 0:
        raise ValueError(f"it has a count of {count}")
    return [next(words) for _ in range(count)]


def int32_fault(kind: str, params: Mapping[str, Any], shapes: Iterable[Shape]) -> str:
    """What ncnn's ints cannot hold of a layer with results of these shapes, if anything."""
    for param in KNOWN_TYPES[kind].params.values():
        if (value := params.get(param.name)) is not None and "float" not in param.type:
            numbers = re.findall(r"(?<![.\d])-?\d+(?![.\de])", value) if param.type == "text" else value
            for number in map(int, numbers if param.type != "int" else [value]):
                if not _INT32.min <= number <= _INT32.max:
                    return f"it needs {number:,} as {param.name} of {kind}, and ncnn's params hold only int32"
    for shape in shapes:
        count = math.prod(size if isinstance(size, int) else int(max(dims.bounds(size)[0], 0)) for size in shape)
        if count > _INT32.max:
            return f"it needs a blob of {count:,} elements, and ncnn counts them in an int32"
    return ""


def format_net(layers: Sequence[Layer], as_written: bool = False) -> bytes:
    """A param file that old and new releases of ncnn read alike. `as_written` keeps params that we do not use."""
    lines = [str(repair.NCNN_MAGIC), f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for layer in layers:
        params = _written_params(layer) if as_written else _non_default_params(layer)
        counts = f"{len(layer.inputs)} {len(layer.outputs)}"
        words = [*layer.inputs, *layer.outputs, *(_format_param(*param) for param in sorted(params.items()))]
        lines.append(" ".join([layer.kind, layer.name, counts, *words]))
    return text.encode("\n".join([*lines, ""]))


def blob_numbers(layers: Sequence[Layer], ports: Sequence[str]) -> dict[str, int]:
    """The ports come first, so that their numbers stay the same whatever lies between them."""
    names = dict.fromkeys([*ports, *(name for layer in layers for name in layer.outputs)])
    return {name: number for number, name in enumerate(names)}


def format_binary(layers: Sequence[Layer], blobs: Mapping[str, int]) -> bytes:
    """A binary param, for `load_param_bin`."""
    words: list[float] = [repair.NCNN_MAGIC, len(layers), len(blobs)]
    for layer in layers:
        words += [NAMES_BY_NUMBER.index(layer.kind), len(layer.inputs), len(layer.outputs)]
        words += [blobs[name] for name in (*layer.inputs, *layer.outputs)]
        for number, value in sorted(_non_default_params(layer).items()):
            if isinstance(value, str):
                letters = value.encode()
                words += [_STRING_IDS - number, len(letters)]
                words += np.frombuffer(letters + bytes(-len(letters) % 4), "<i4").tolist()
            else:
                words += [_ARRAY_IDS - number, len(value), *value] if isinstance(value, list) else [number, value]
        words.append(_END_OF_PARAMS)
    return b"".join(
        struct.pack("<f", max(-FLOAT_MAX, min(word, FLOAT_MAX))) if isinstance(word, float) else struct.pack("<i", word)
        for word in words
    )


def _non_default_params(layer: Layer) -> dict[int, Any]:
    params = {}
    for number, param in KNOWN_TYPES[layer.kind].params.items():
        value, convert = layer.params[param.name], _PYTHON_TYPES[param.type]
        if value != (layer.params[param.default_from] if param.default_from else param.default):
            params[number] = [*map(convert, value)] if param.type.startswith("[") else convert(value)
    return params


def _written_params(layer: Layer) -> dict[int, Any]:
    """The params as the file gave them. A binary file does not say which are floats, so the layer table must."""
    declared = KNOWN_TYPES[layer.kind].params if layer.kind in KNOWN_TYPES else {}
    floats = {number for number, param in declared.items() if "float" in param.type and param.name != "mask"}
    return {
        number: _typed(declared[number], value) if number in floats else value
        for number, value in layer.written.items()
    }


def _format_param(number: int, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{_ARRAY_IDS - number}=" + ",".join(map(_format_number, [len(value), *value]))
    return f'{number}="{value}"' if isinstance(value, str) else f"{number}={_format_number(value)}"


def _format_number(value: float) -> str:
    """A number as text. Nine digits keep every float32, and stay clear of quirks.LONG_FRACTION_OVERFLOWS."""
    if isinstance(value, float):
        return f"{max(-FLOAT_MAX, min(value, FLOAT_MAX)):.8e}"
    return str(int(value))
