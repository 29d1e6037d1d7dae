"""Constant data. Weights stay on disk, and their transforms wait, until a writer asks for the bytes."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from mconv.ir.dtypes import Array, bits, byte_count, decode, encode, numpy_type

Window: TypeAlias = tuple[slice, ...]

SMALL = 1024  # elements; up to here a tensor is cheap to compute and to keep
CHUNK = 1 << 20  # elements moved at a time
_TRANSPOSED_CHUNK = 1 << 23  # larger, as each takes one read for every row of its source
_MAX_COMPARED = 1 << 14  # elements; larger tensors in memory are told apart by their address
_COPIED_BYTES = 1 << 18  # at a time; a buffer that stays in the cache is quicker than a copy in the kernel
_MIN_READ_BYTES, _CACHE_LINE, _STRIP = 512, 64, 32


class Tensor:
    """A row-major constant of known shape and type, whose values may not be in memory.

    A subclass defines `run` or `window`, and each of the two falls back on the other.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, *sources: Tensor) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self.depth: int = 1
        # Whether a part costs less than the whole, and how many elements are best fetched at a time.
        self.streams: bool = True
        self.chunk: int = sources[0].chunk if sources else CHUNK
        # The most elements that this tensor, or any that it derives from, has.
        self.largest_source: int = self.size
        for source in sources:
            self.depth = max(self.depth, source.depth + 1)
            self.streams &= source.streams or source.size <= CHUNK
            self.chunk = max(self.chunk, source.chunk)
            self.largest_source = max(self.largest_source, source.largest_source)
        self._values: Array | None = None

    @property
    def nbytes(self) -> int:
        return byte_count(self.size, self.dtype)

    @property
    def storage_form(self) -> Tensor:
        """The same values in the 16-bit type that they were stored in, if they were."""
        return self

    @property
    def key(self) -> Hashable:
        """Equal for tensors that are known to be equal, without reading a file. It finds weights that layers share."""
        return self

    def array(self) -> Array:
        if self._values is not None:
            return self._values
        values = self.window(tuple(slice(0, size) for size in self.shape))
        if self.size <= SMALL:
            self._values = values
        return values

    def run(self, start: int, stop: int) -> Array:
        """A range of the elements of the flattened tensor."""
        parts = [_flattened(self.window(index)) for index in _windows_of_run(self.shape, start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, numpy_type(self.dtype)), *parts])

    def window(self, index: Window) -> Array:
        """A box of elements, by one slice for each axis."""
        sizes = tuple(cut.stop - cut.start for cut in index)
        if sizes == self.shape:
            return self.run(0, self.size).reshape(sizes)
        first, row = index[0].start, math.prod(self.shape[1:])
        if sizes[1:] == self.shape[1:]:
            return self.run(first * row, index[0].stop * row).reshape(sizes)
        result, step = np.empty(sizes, numpy_type(self.dtype)), max(self.chunk // row, 1)
        for at in range(0, sizes[0], step):
            rows = self.run((first + at) * row, min(first + at + step, index[0].stop) * row)
            result[at : at + step] = rows.reshape(-1, *self.shape[1:])[:, *index[1:]]
        return result

    def chunks(self, multiple: int = 8) -> Iterator[Array]:
        """Flat parts, each of a multiple of that many elements. With 8, packed types split at whole bytes."""
        step = max(self.chunk // multiple, 1) * multiple
        source = self if self.streams else MemoryTensor(np.ascontiguousarray(self.array()), self.dtype)
        return (source.run(start, min(start + step, self.size)) for start in range(0, self.size, step))

    def write(self, file: BinaryIO) -> None:
        for chunk in self.chunks():
            file.write(encode(chunk, self.dtype))

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Reshaped(self, shape)

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.storage_form.dtype:
            return self.storage_form
        return self if dtype == self.dtype else Converted(self, dtype)


def _windows_of_run(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Window]:
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        at, skipped = divmod(start, row)
        if not skipped and stop - start >= row:
            yield slice(at, stop // row), *(slice(0, size) for size in shape[1:])
            start = stop // row * row
        else:
            end = min(stop, (at + 1) * row)
            yield from ((slice(at, at + 1), *rest) for rest in _windows_of_run(shape[1:], skipped, end - at * row))
            start = end


def _flattened(values: Array) -> Array:
    """Copies a transposed matrix in strips that fit the cache, which is several times as fast."""
    if values.ndim < 2 or values.size < _STRIP**2 or abs(values.strides[-1]) < _CACHE_LINE:
        return values.ravel()
    result = np.empty(values.shape, values.dtype)
    for start in range(0, values.shape[-1], _STRIP):
        result[..., start : start + _STRIP] = values[..., start : start + _STRIP]
    return result.ravel()


class MemoryTensor(Tensor):
    """Values in memory."""

    def __init__(self, values: Array, dtype: str | None = None) -> None:
        super().__init__(values.shape, dtype or values.dtype.name)
        self._values = values

    @property
    def key(self) -> Hashable:
        values = self.array()
        if self.size <= _MAX_COMPARED:
            return self.dtype, self.shape, values.tobytes()
        return self.dtype, self.shape, values.ctypes.data, values.strides

    def window(self, index: Window) -> Array:
        return np.asarray(self.array()[index])

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return MemoryTensor(self.array().reshape(shape), self.dtype)


class FileTensor(Tensor):
    """A range of a file."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(shape, dtype)
        self.path, self.offset = path, offset

    @property
    def key(self) -> Hashable:
        return self.path, self.offset, self.shape, self.dtype

    def _read_into(self, file: io.FileIO, start: int, buffer: Array) -> None:
        file.seek(self.offset + start * bits(self.dtype) // 8)
        done = 0
        while done < buffer.size:
            if not (step := file.readinto(buffer[done:].data)):
                raise OSError(f"{self.path} became shorter while it was being read")
            done += step

    def run(self, start: int, stop: int) -> Array:
        skipped = start % 2 if bits(self.dtype) == 4 else 0
        data = np.empty(byte_count(stop - start + skipped, self.dtype), "uint8")
        with io.FileIO(self.path) as file:
            self._read_into(file, start, data)
        return decode(data.data, self.dtype, stop - start + skipped)[skipped:]

    def window(self, index: Window) -> Array:
        """Reads the rows of the box one by one, where they are long enough for that to pay."""
        sizes = [cut.stop - cut.start for cut in index]
        split = max((axis for axis, size in enumerate(sizes) if size != self.shape[axis]), default=0)
        length = byte_count(math.prod(sizes[split:]), self.dtype)
        if not split or length < _MIN_READ_BYTES or bits(self.dtype) == 4:
            return super().window(index)
        outer = [range(cut.start, cut.stop) for cut in index[:split]]
        corners = np.ix_(*outer, *([cut.start] for cut in index[split:]))
        starts = np.ravel_multi_index(corners, self.shape).ravel().tolist()
        data = np.empty((len(starts), length), "uint8")
        with io.FileIO(self.path) as file:
            for start, row in zip(starts, data):
                self._read_into(file, start, row)
        return decode(data.ravel().data, self.dtype, math.prod(sizes)).reshape(sizes)

    def write(self, file: BinaryIO) -> None:
        buffer = np.empty(min(self.nbytes, _COPIED_BYTES), "uint8")
        with io.FileIO(self.path) as source:
            for done in range(0, self.nbytes, _COPIED_BYTES):
                part = buffer[: self.nbytes - done]
                self._read_into(source, done * 8 // bits(self.dtype), part)
                file.write(part.data)

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return FileTensor(self.path, self.offset, shape, self.dtype)


class Reshaped(Tensor):
    """Another tensor in another shape."""

    def __init__(self, source: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(shape, source.dtype, source)
        self.source = source

    @property
    def key(self) -> Hashable:
        return Reshaped, self.source.key, self.shape

    def run(self, start: int, stop: int) -> Array:
        return self.source.run(start, stop)

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return self.source if shape == self.source.shape else Reshaped(self.source, shape)


class Transposed(Tensor):
    """Another tensor with its axes permuted."""

    def __init__(self, source: Tensor, perm: tuple[int, ...]) -> None:
        super().__init__(tuple(source.shape[axis] for axis in perm), source.dtype, source)
        self.source, self.perm, self.chunk = source, perm, _TRANSPOSED_CHUNK

    @property
    def key(self) -> Hashable:
        return Transposed, self.source.key, self.perm

    def window(self, index: Window) -> Array:
        source_index = tuple(index[self.perm.index(axis)] for axis in range(len(index)))
        return self.source.window(source_index).transpose(self.perm)


class Sliced(Tensor):
    """A range of one axis."""

    def __init__(self, source: Tensor, shape: tuple[int, ...], axis: int, start: int) -> None:
        super().__init__(shape, source.dtype, source)
        self.source, self.axis, self.start = source, axis, start

    @property
    def key(self) -> Hashable:
        return Sliced, self.source.key, self.shape, self.axis, self.start

    def window(self, index: Window) -> Array:
        shifted = slice(index[self.axis].start + self.start, index[self.axis].stop + self.start)
        return self.source.window((*index[: self.axis], shifted, *index[self.axis + 1 :]))


class Mapped(Tensor):
    """A function of single elements of other tensors, which broadcast."""

    def __init__(
        self, shape: tuple[int, ...], dtype: str, operands: Sequence[Tensor], function: Callable[..., Any]
    ) -> None:
        super().__init__(shape, dtype, *operands)
        self.operands, self.function = operands, function

    def window(self, index: Window) -> Array:
        parts = [operand.window(_broadcast_window(operand.shape, index)) for operand in self.operands]
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*parts)).astype(numpy_type(self.dtype), copy=False)


def _broadcast_window(shape: tuple[int, ...], index: Window) -> Window:
    """The part of an operand that a window of the broadcast result needs."""
    own = index[len(index) - len(shape) :]
    return tuple(slice(0, 1) if size == 1 else cut for size, cut in zip(shape, own))


class Converted(Mapped):
    """Another tensor in another type."""

    def __init__(self, source: Tensor, dtype: str) -> None:
        super().__init__(source.shape, dtype, [source], np.asarray)
        self.source = source

    @property
    def key(self) -> Hashable:
        return Converted, self.source.key, self.dtype

    @property
    def storage_form(self) -> Tensor:
        widened = self.dtype == "float32" and self.source.dtype in ("float16", "bfloat16")
        return self.source if widened else self

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Converted(self.source.reshaped(shape), self.dtype)


class Packed(Tensor):
    """Pairs of 4-bit numbers as bytes, the first in the low bits. Signed numbers are raised by 8."""

    def __init__(self, source: Tensor) -> None:
        super().__init__((*source.shape[:-1], source.shape[-1] // 2), "uint8", source)
        self.source = source

    def run(self, start: int, stop: int) -> Array:
        numbers = (self.source.run(2 * start, 2 * stop) + (8 if self.source.dtype == "int4" else 0)).astype("uint8")
        return numbers[::2] | numbers[1::2] << 4


class Computed(Tensor):
    """The result of a function, which runs whenever any of the values are needed."""

    def __init__(self, shape: tuple[int, ...], dtype: str, compute: Callable[[], Any], *sources: Tensor) -> None:
        super().__init__(shape, dtype, *sources)
        self._compute, self.streams = compute, False

    def window(self, index: Window) -> Array:
        with np.errstate(all="ignore"):
            whole = np.asarray(self._compute()).astype(numpy_type(self.dtype), copy=False)
        return np.asarray(whole.reshape(self.shape)[index])


def transposed(tensor: Tensor, perm: tuple[int, ...]) -> Tensor:
    """Reorders the axes, and keeps 16-bit storage. Turning a matrix back gives the original, which can be copied."""
    source = tensor.storage_form
    if isinstance(source, Transposed):
        perm = tuple(source.perm[axis] for axis in perm)
        source = source.source
    return (source if list(perm) == sorted(perm) else Transposed(source, perm)).astype(tensor.dtype)
