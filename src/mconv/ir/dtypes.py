"""Element types, and their bytes."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

FP16_MAX, FP16_MIN_NORMAL, FP16_MAX_INTEGER = 65504.0, 2.0**-14, 2048

# Types that numpy lacks: bits per element, and the numpy type that holds their values.
_FOREIGN = {"bfloat16": (16, "float32"), "int4": (4, "int8"), "uint4": (4, "uint8")}
_WIDENED = {"float16": "float32", "bfloat16": "float32", "float64": "float32", "uint32": "int64", "uint64": "int64"}


@cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(_FOREIGN[dtype][1] if dtype in _FOREIGN else dtype)


@cache
def bits(dtype: str) -> int:
    return _FOREIGN[dtype][0] if dtype in _FOREIGN else np.dtype(dtype).itemsize * 8


def byte_count(count: int, dtype: str) -> int:
    return (count * bits(dtype) + 7) // 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def computed_as(dtype: str) -> str:
    """The type that arithmetic is done in. Like the CPU runtimes, mconv computes all floats in float32."""
    return _WIDENED.get(dtype, dtype)


def decode(data: bytes | memoryview, dtype: str, count: int) -> Array:
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("uint32") << 16).view("float32")
    if bits(dtype) == 4:
        pairs = np.frombuffer(data, numpy_type(dtype))
        return np.stack([(pairs << 4) >> 4, pairs >> 4], axis=1).ravel()[:count]
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<"))


def encode(values: Array, dtype: str) -> bytes | memoryview:
    if dtype == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("<u2").tobytes()
    if bits(dtype) == 4:
        nibbles = np.pad(values.astype("uint8") & 15, (0, values.size % 2))
        return (nibbles[0::2] | nibbles[1::2] << 4).tobytes()
    return np.ascontiguousarray(values, np.dtype(dtype).newbyteorder("<")).view("uint8").data
