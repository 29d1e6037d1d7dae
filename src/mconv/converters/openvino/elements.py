"""OpenVINO's element types, and the constants in the .bin file."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from mconv.converters.openvino.xml import Layer
from mconv.errors import Unsupported
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array, bits, computed_as
from mconv.ir.graph import Value
from mconv.ir.tensors import Computed, FileTensor

STORED_TYPES = {
    "f32": "float32", "f16": "float16", "bf16": "bfloat16", "f64": "float64", "boolean": "bool", "i4": "int4",
    "u4": "uint4", "i8": "int8", "u8": "uint8", "i16": "int16", "u16": "uint16", "i32": "int32", "u32": "uint32",
    "i64": "int64", "u64": "uint64",
}  # fmt: skip
TYPE_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}
_ALIASES = {"fp32": "f32", "fp16": "f16", "fp64": "f64", "bool": "boolean", "bin": "u1"}
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
# Float types that are read through a lookup table: the integer type that stores them, and their name in ml_dtypes.
_TABLE_TYPES = {
    "nf4": ("uint4", ""), "f4e2m1": ("uint4", "float4_e2m1fn"), "f8e4m3": ("uint8", "float8_e4m3fn"),
    "f8e5m2": ("uint8", "float8_e5m2"), "f8e8m0": ("uint8", "float8_e8m0fnu"),
}  # fmt: skip
_PACKED_BITS = {"u1": 1, "u2": 2}


def element_type(layer: Layer, key: str, default: str | None = None) -> str:
    """The type as it is stored."""
    name = layer.string(key, default).lower()
    name = _ALIASES.get(name, name)
    if name not in STORED_TYPES:
        raise Unsupported(f"no target has tensors of the type {name}")
    return STORED_TYPES[name]


def port_type(precision: str) -> str | None:
    return STORED_TYPES.get(_ALIASES.get(precision.lower(), precision.lower()))


def read_constant(b: Builder, layer: Layer, weights: Path) -> Value:
    name, shape = layer.string("element_type").lower(), layer.ints("shape")
    if name in _PACKED_BITS:
        dtype = "uint8"
    elif name in _TABLE_TYPES:
        dtype, _ = _TABLE_TYPES[name]
    else:
        dtype = element_type(layer, "element_type")
    offset, count = layer.integer("offset"), math.prod(shape)
    length = (count * _PACKED_BITS.get(name, bits(dtype)) + 7) // 8
    if min((offset, *shape)) < 0 or layer.integer("size") < length:
        raise Unsupported(f"its shape needs {length} bytes, but it has {layer.integer('size')} at offset {offset}")
    if name in _PACKED_BITS:
        packed = FileTensor(weights, offset, (length,), "uint8")
        return b.const(Computed(shape, "uint8", lambda: _unpack(packed.array(), name)[:count]))
    if dtype == "bool":  # any byte but 0 is true
        return b.const(FileTensor(weights, offset, shape, "uint8").astype("bool"))
    stored = FileTensor(weights, offset, shape, dtype)
    if name in _TABLE_TYPES:
        return b.gather(b.const(_lookup_table(name), "float32"), b.cast(b.const(stored), "int32"), 0)
    return b.const(stored.astype(computed_as(dtype)))


def _unpack(data: Array, name: str) -> Array:
    """One byte for each element. u1 starts at the high bit of a byte, and u2 at the low ones."""
    return np.unpackbits(data) if name == "u1" else (data[:, None] >> np.arange(0, 8, 2) & 3).ravel()


def _lookup_table(name: str) -> Array:
    if name == "nf4":
        return np.array(_NF4)
    import ml_dtypes

    storage, dtype = _TABLE_TYPES[name]
    return np.arange(2 ** bits(storage), dtype="uint8").view(getattr(ml_dtypes, dtype))
