"""Finds each layer's arrays in the .bin file, and writes such a file.

The file has no names and no lengths, and ncnn accepts one that is too long. Using it up exactly is
the only sign that it belongs to the graph.
"""

from __future__ import annotations

import io
import math
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mconv.converters.ncnn.param import KNOWN_TYPES, Layer, Net, read_net
from mconv.errors import ModelError, WeightsError
from mconv.files.recognition import mistaken
from mconv.ir.dtypes import Array, byte_count
from mconv.ir.tensors import Computed, FileTensor, Mapped, MemoryTensor, Tensor
from mconv.schemas.ncnn_weights import Weight

_TAGS = {"float32": 0, "float16": 0x01306B47, "bfloat16": 0x01348B83, "int8": 0x000D4B38}
_TYPES_BY_TAG = {tag: dtype for dtype, tag in _TAGS.items()} | {0x0002C056: "float32"}
_TABLE_SIZE, _TABLE_TAG = 256, 1
MIN_TABLE_WEIGHTS = 512  # fewer would save little more than the table takes
_MAX_SEARCHED = 2**16  # elements
_MAX_KEY_SIZE = 2**14  # elements of a tensor that is its own key
_ONE = np.float32(1)
_OTHER_MODEL = "the weights belong to another model, or are damaged; name the right file with --weights"


def layout(layer: Layer) -> list[Weight] | None:
    """The arrays of a layer, or None if there is no telling."""
    if layer.kind not in KNOWN_TYPES or not layer.params:
        return None
    try:
        arrays = list(KNOWN_TYPES[layer.kind].weights(layer))
        if empty := [weight for weight in arrays if min(weight.shape) <= 0]:
            raise ValueError(f'its array "{empty[0].name}" would have the shape {list(empty[0].shape)}')
    except ValueError as error:
        layer.problem = str(error)
        return None
    return arrays


def attach_placeholders(net: Net) -> None:
    """Gives the layers stand-in weights, for looking at a graph whose weights are not at hand."""
    for layer in net.layers:
        for weight in layout(layer) or ():
            layer.weights[weight.name] = Computed(weight.shape, "float32", partial(np.broadcast_to, _ONE, weight.shape))


def attach(net: Net, path: Path) -> Layer | None:
    """Gives the layers their weights. Returns the first layer from which on their places are uncertain."""
    layouts = [(layer, layout(layer)) for layer in net.layers]
    if not path.exists() and not any(arrays for _, arrays in layouts):
        return None
    opaque = next((layer for layer, arrays in layouts if arrays is None), None)
    if path.is_file() and (error := mistaken(path)):
        raise error
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            offset = _attach_from(file, path, 0, layouts)
            if offset < size and net.uncounted:
                offset = _attach_from(file, path, offset, [(layer, layout(layer)) for layer in net.uncounted])
    except OSError as error:
        hint = "name them with --weights FILE, or make random ones with `mconv synth`"
        raise WeightsError(f"cannot read the weights {path}: {error.strerror}", hint) from None
    except ModelError:
        if opaque is None:
            raise
        return opaque
    if offset < size and opaque is None:
        raise WeightsError(
            f"{path} does not fit the graph: {size - offset:,} of its {size:,} bytes are left over", _OTHER_MODEL
        )
    return opaque if offset < size else None


def fits_weights(graph: Path, weights: Path) -> bool:
    """Raises ModelError where it certainly does not."""
    return attach(read_net(graph), weights) is None


def byte_ranges(net: Net, path: Path) -> dict[Layer, range]:
    """Where the arrays of each layer lie, as far as that is certain."""
    opaque, ranges, offset = attach(net, path), {}, 0
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        for layer in net.layers:
            arrays, start = layout(layer), offset
            if not (arrays and opaque and opaque.number < layer.number):
                offset = _attach_from(file, path, start, [(layer, arrays)])
                ranges[layer] = range(start, offset)
    return ranges


def _attach_from(file: BinaryIO, path: Path, offset: int, layouts: Sequence[tuple[Layer, list[Weight] | None]]) -> int:
    size = file.seek(0, 2)
    for layer, arrays in layouts:
        for weight in arrays or ():
            layer.weights[weight.name], offset = _locate(file, path, offset, weight)
            if offset > size:
                message = (
                    f"{path} does not fit the graph: "
                    f'its {size:,} bytes run out in the array "{weight.name}" of {layer.origin}'
                )
                raise WeightsError(message, _OTHER_MODEL)
    return offset


def _locate(file: BinaryIO, path: Path, offset: int, weight: Weight) -> tuple[Tensor, int]:
    """One array, and where the next begins."""
    dtype: str | None = weight.dtype
    if weight.tagged:
        file.seek(offset)
        dtype = _TYPES_BY_TAG.get(int.from_bytes(file.read(4), "little"))
        offset += 4
    if dtype:
        tensor: Tensor = FileTensor(path, offset, weight.shape, dtype)
    else:  # any other tag announces a table
        table = FileTensor(path, offset, (_TABLE_SIZE,), "float32")
        offset += table.nbytes
        indices = FileTensor(path, offset, weight.shape, "uint8")
        tensor = Mapped(weight.shape, "float32", [indices], lambda positions: table.array()[positions])
    length = byte_count(math.prod(weight.shape), dtype or "uint8")
    return tensor, offset + length + -length % 4  # arrays are padded to 4 bytes


def write_array(file: BinaryIO, weight: Weight, tensor: Tensor) -> None:
    assert tensor.size == math.prod(weight.shape), f"{weight} cannot hold {tensor.shape}"
    # Older releases of ncnn would take bfloat16 for a table.
    stored = (
        tensor.storage_form
        if weight.tagged and tensor.storage_form.dtype in ("float16", "int8")
        else tensor.astype(weight.dtype)
    )
    if weight.tagged:
        file.write(_TAGS[stored.dtype].to_bytes(4, "little"))
    stored.write(file)
    file.write(bytes(-stored.nbytes % 4))


def content_key(tensor: Tensor, max_compared: int = _MAX_KEY_SIZE) -> Hashable:
    """Equal for equal tensors, if they have at most so many elements or are known to be the same."""
    if tensor.size > max_compared:
        return tensor.key
    content = tensor.array().tobytes()
    if tensor.size <= _MAX_KEY_SIZE:
        return content
    from hashlib import sha256

    return sha256(content).digest()


def stored_bytes(count: int, distinct: int) -> int:
    """The size of so many floats in the file, if mconv has computed them."""
    is_table = MIN_TABLE_WEIGHTS <= count <= _MAX_SEARCHED and distinct <= _TABLE_SIZE
    return 4 * _TABLE_SIZE + count if is_table else 4 * count


def table_of(tensor: Tensor, is_likely: bool = False) -> Array | None:
    """The bits of the different floats, if they are few enough for a table, as in a Fourier matrix.

    Unless that is likely, a tensor is not read for it if it is large, or can be copied from the source's file.
    """
    is_cheap = tensor.largest_source <= _MAX_SEARCHED and not isinstance(tensor, FileTensor)
    if tensor.dtype != "float32" or tensor.size < MIN_TABLE_WEIGHTS:
        return None
    if not is_likely and not (is_cheap and tensor.storage_form.dtype == "float32"):
        return None
    table = np.zeros(0, "uint32")
    for chunk in tensor.chunks():
        # np.unique would import numpy.ma, which is slow.
        numbers = np.sort(np.append(table, _bits(chunk)))
        table = numbers[np.append(True, numbers[1:] != numbers[:-1])]
        if table.size > _TABLE_SIZE:
            return None
    return table


def _bits(floats: Array) -> Array:
    return np.asarray(floats, "float32").view("uint32")


def _write_as_table(file: BinaryIO, table: Array, tensor: Tensor) -> None:
    file.write(_TABLE_TAG.to_bytes(4, "little"))
    MemoryTensor(np.pad(table, (0, _TABLE_SIZE - table.size))).write(file)
    Mapped(tensor.shape, "uint8", [tensor], lambda floats: table.searchsorted(_bits(floats))).write(file)
    file.write(bytes(-tensor.size % 4))


def write_weights(layers: Sequence[Layer], path: Path, are_quantized: bool = False) -> None:
    with path.open("wb") as file:
        for layer in layers:
            for weight in KNOWN_TYPES[layer.kind].weights(layer):
                tensor = layer.weights[weight.name]
                is_likely = are_quantized or layer.kind == "MemoryData"  # masks have few different numbers
                if weight.tagged and (table := table_of(tensor, is_likely)) is not None:
                    _write_as_table(file, table, tensor)
                else:
                    write_array(file, weight, tensor)
