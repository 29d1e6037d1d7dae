"""Constant data. Weights stay on disk, and their transforms wait, until a writer asks for the bytes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SMALL = 1024  # elements; up to here a tensor is cheap to compute and to keep
CHUNK = 1 << 20  # elements moved at a time; a multiple of 8, so packed types split at whole bytes

# Types that numpy lacks: bits per element, and the numpy type that holds their values.
_FOREIGN = {"bfloat16": (16, "float32"), "int4": (4, "int8"), "uint4": (4, "uint8")}
_WIDENED = {"float16": "float32", "bfloat16": "float32", "float64": "float32", "uint32": "int64", "uint64": "int64"}


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(_FOREIGN[dtype][1] if dtype in _FOREIGN else dtype)


def bits(dtype: str) -> int:
    return _FOREIGN[dtype][0] if dtype in _FOREIGN else np.dtype(dtype).itemsize * 8


def byte_count(count: int, dtype: str) -> int:
    return (count * bits(dtype) + 7) // 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def computed_as(dtype: str) -> str:
    """The type that arithmetic is done in. Like the CPU runtimes, mconv computes all floats in float32."""
    return _WIDENED.get(dtype, dtype)


def decode(data: bytes, dtype: str, count: int) -> Array:
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("uint32") << 16).view("float32")
    if bits(dtype) == 4:
        pairs = np.frombuffer(data, numpy_type(dtype))
        return np.stack([(pairs << 4) >> 4, pairs >> 4], axis=1).ravel()[:count]
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<"))


def encode(values: Array, dtype: str) -> bytes:
    if dtype == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("<u2").tobytes()
    if bits(dtype) == 4:
        nibbles = np.pad(values.astype("uint8") & 15, (0, values.size % 2))
        return (nibbles[0::2] | nibbles[1::2] << 4).tobytes()
    return values.astype(np.dtype(dtype).newbyteorder("<"), copy=False).tobytes()


class Tensor:
    """A row-major constant of known shape and type, whose values may not be in memory."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self._kept: Array | None = None

    @property
    def nbytes(self) -> int:
        return byte_count(self.size, self.dtype)

    @property
    def compact(self) -> Tensor:
        """The same values in the 16-bit type that they were stored in, if they were."""
        return self

    def array(self) -> Array:
        if self._kept is not None:
            return self._kept
        values = self._load().reshape(self.shape)
        if self.size <= SMALL:
            self._kept = values
        return values

    def _load(self) -> Array:
        raise NotImplementedError

    def chunks(self) -> Iterator[Array]:
        flat = self.array().ravel()
        return (flat[start : start + CHUNK] for start in range(0, self.size, CHUNK))

    def write(self, file: BinaryIO) -> None:
        for chunk in self.chunks():
            file.write(encode(chunk, self.dtype))

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Computed(shape, self.dtype, self.array)

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.compact.dtype:
            return self.compact
        return self if dtype == self.dtype else Converted(self, dtype)


class Held(Tensor):
    """Values in memory."""

    def __init__(self, values: Array, dtype: str | None = None) -> None:
        super().__init__(values.shape, dtype or values.dtype.name)
        self._kept = values

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Held(self.array().reshape(shape), self.dtype)


class Stored(Tensor):
    """A range of a file."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(shape, dtype)
        self.path, self.offset = path, offset

    def _read(self, start: int, count: int) -> Array:
        length = byte_count(count, self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + byte_count(start, self.dtype))
            data = file.read(length)
        if len(data) < length:
            raise OSError(f"{self.path} became shorter while it was being read")
        return decode(data, self.dtype, count)

    def _load(self) -> Array:
        return self._read(0, self.size)

    def chunks(self) -> Iterator[Array]:
        return (self._read(start, min(CHUNK, self.size - start)) for start in range(0, self.size, CHUNK))

    def write(self, file: BinaryIO) -> None:
        if self.size <= SMALL or not self._copy_in_kernel(file):
            super().write(file)

    def _copy_in_kernel(self, file: BinaryIO) -> bool:
        file.flush()
        start, done = file.tell(), 0
        with self.path.open("rb") as source:
            while done < self.nbytes:
                try:
                    step = os.copy_file_range(
                        source.fileno(), file.fileno(), self.nbytes - done, self.offset + done, start + done
                    )
                except (AttributeError, OSError):  # not Linux, or a file system without it
                    return False
                if not step:
                    return False
                done += step
        file.seek(start + done)
        return True

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Stored(self.path, self.offset, shape, self.dtype)


class Converted(Tensor):
    """Another tensor in another type."""

    def __init__(self, source: Tensor, dtype: str) -> None:
        super().__init__(source.shape, dtype)
        self.source = source

    @property
    def compact(self) -> Tensor:
        widened = self.dtype == "float32" and self.source.dtype in ("float16", "bfloat16")
        return self.source if widened else self

    def _convert(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return values.astype(numpy_type(self.dtype))

    def _load(self) -> Array:
        return self._convert(self.source.array())

    def chunks(self) -> Iterator[Array]:
        return map(self._convert, self.source.chunks())

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Converted(self.source.reshaped(shape), self.dtype)


class Computed(Tensor):
    """The result of a function, which runs when the values are needed and is not remembered."""

    def __init__(self, shape: tuple[int, ...], dtype: str, compute: Callable[[], Any]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute

    def _load(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._compute()).astype(numpy_type(self.dtype), copy=False)


def transposed(tensor: Tensor, perm: tuple[int, ...]) -> Tensor:
    """Reorders the axes, and keeps 16-bit storage."""
    source = tensor.compact
    shape = tuple(source.shape[axis] for axis in perm)
    return Computed(shape, source.dtype, lambda: source.array().transpose(perm)).astype(tensor.dtype)
