"""The ops that prepare features, and those that attach labels to a result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from mconv.converters.onnx.importer import Importer, SourceNode, format_labels
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.ml.scores import class_labels, feature_rows
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.support.notes import note

_FIRST_WITH_NAN_KEYS = 4  # the version of LabelEncoder


def _per_feature(b: Importer, x: Value, values: Sequence[float]) -> Value:
    if len(values) > 1 and x.rank > 2:
        raise Unsupported(f"runtimes differ on which axis has the features of a tensor of rank {x.rank}")
    if len(values) > 1:
        b.same_size(x.shape[-1] if x.rank else 1, len(values), "the numbers of its features and of its values")
    return b.const(values if len(values) > 1 else values[0], x.dtype)


@reads("ai.onnx.ml.Scaler")
def read_scaler(b: Importer, op: SourceNode, x: Value) -> Value:
    x = b.cast(x, "float32")
    return b.mul(b.sub(x, _per_feature(b, x, op.get("offset", (0,)))), _per_feature(b, x, op.get("scale", (1,))))


@reads("ai.onnx.ml.Normalizer")
def read_normalizer(b: Importer, op: SourceNode, x: Value) -> Value:
    kinds: dict[str, type[ops.Reduction]] = {"MAX": ops.ReduceMax, "L1": ops.ReduceL1, "L2": ops.ReduceL2}
    x = b.cast(x, "float32")
    norm = b.reduce(kinds[op.choice("norm", kinds, "MAX")], x, [-1])
    return b.div(x, b.add(norm, b.cast(b.apply(ops.Equal, norm, 0), "float32")))


@reads("ai.onnx.ml.Binarizer")
def read_binarizer(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.cast(b.apply(ops.Greater, b.cast(x, "float32"), op.get("threshold", 0.0)), x.dtype)


@reads("ai.onnx.ml.Imputer")
def read_imputer(b: Importer, op: SourceNode, x: Value) -> Value:
    op.ignore("replaced_value_float", "replaced_value_int64", "imputed_value_floats", "imputed_value_int64s")
    kind = "float" if is_float(x.dtype) else "int64"
    replaced, values = op.get(f"replaced_value_{kind}", 0), _per_feature(b, x, op.get(f"imputed_value_{kind}s"))
    is_replaced = b.op(ops.IsNaN, x) if math.isnan(replaced) else b.apply(ops.Equal, x, replaced)
    return b.where(is_replaced, values, x)


@reads("ai.onnx.ml.ArrayFeatureExtractor")
def read_feature_extractor(b: Importer, op: SourceNode, x: Value, indices: Value) -> Value:
    y = b.gather(x, b.reshape(indices, (dims.product(indices.shape),)), -1)
    return b.unsqueeze(y, 0) if x.rank == 1 else y


@reads("ai.onnx.ml.FeatureVectorizer")
def read_feature_vectorizer(b: Importer, op: SourceNode, *parts: Value) -> Value:
    rows = zip((feature_rows(b, part) for part in parts), op.get("inputdimensions"), strict=True)
    return b.concat([b.pad(part, [(0, width - part.shape[1])]) for part, width in rows], 1)


@reads("ai.onnx.ml.OneHotEncoder")
def read_one_hot_encoder(b: Importer, op: SourceNode, x: Value) -> Value:
    op.ignore("zeros")  # without it, an unknown category is an error
    categories = b.const(op.get("cats_int64s"), "int64")
    return b.cast(b.op(ops.Equal, b.unsqueeze(b.cast(x, "int64"), -1), categories), "float32")


def _looked_up(b: Importer, op: SourceNode, x: Value, keys: Sequence[Any], values: Sequence[Any], dtype: str) -> Value:
    """The value of each element's key. `values` has one more, for all other elements."""
    if len(values) != len(keys) + 1:
        raise Unsupported(f"it has {len(keys)} keys and {len(values) - 1} values")
    if x in b.labels:
        known = {key: place for place, key in enumerate(keys)}
        places = b.gather(b.const([known.get(label, len(keys)) for label in b.labels[x]], "int64"), x, 0)
    else:
        column = b.unsqueeze(x, -1)
        matches = b.op(ops.Equal, column, b.const(keys, x.dtype))
        if is_float(x.dtype) and np.isnan(keys).any() and op.version >= _FIRST_WITH_NAN_KEYS:
            matches = b.op(ops.Or, matches, b.op(ops.And, b.op(ops.IsNaN, column), b.const(np.isnan(keys))))
        from_end = b.mul(b.cast(matches, "float32"), np.arange(len(keys), 0, -1))
        places = b.cast(b.sub(len(keys), b.reduce(ops.ReduceMax, from_end, [-1], keepdims=False)), "int64")
    return b.strings(values, places) if dtype == "string" else b.gather(b.const(values, dtype), places, 0)


def _entries(b: Importer, tensor: TensorProto) -> tuple[list[Any], str]:
    value = b.tensor(tensor)
    return (list(b.labels[value]), "string") if value in b.labels else (value.array().ravel().tolist(), value.dtype)


def _list_of(b: Importer, op: SourceNode, side: str) -> tuple[list[Any], str]:
    for kind, dtype in (("int64s", "int64"), ("floats", "float32"), ("strings", "string")):
        if entries := op.get(f"{side}_{kind}", ()):
            return list(entries), dtype
    return _entries(b, op.get(f"{side}_tensor"))


def _default(b: Importer, op: SourceNode, dtype: str) -> Any:
    op.ignore("default_int64", "default_float", "default_string")
    if "default_tensor" in op.attrs:
        return _entries(b, op.get("default_tensor"))[0][0]
    if dtype == "string":
        return op.get("default_string", "_Unused")
    return op.get("default_float", -0.0) if is_float(dtype) else op.get("default_int64", -1)


@reads("ai.onnx.ml.LabelEncoder", "ai.onnx.ml.CategoryMapper")
def read_label_encoder(b: Importer, op: SourceNode, x: Value) -> Value:
    if strings := op.get("classes_strings", ()) or op.get("cats_strings", ()):  # these map in both directions
        integers = op.get("cats_int64s", range(len(strings)))
        keys, values, dtype = (strings, integers, "int64") if x in b.labels else (integers, strings, "string")
    else:
        (keys, _), (values, dtype) = _list_of(b, op, "keys"), _list_of(b, op, "values")
    return _looked_up(b, op, x, keys, [*values, _default(b, op, dtype)], dtype)


@reads("ai.onnx.ml.ZipMap")
def read_zip_map(b: Importer, op: SourceNode, scores: Value) -> Value:
    labels, rows = class_labels(op), feature_rows(b, scores)
    b.same_size(rows.shape[1], len(labels), "the numbers of its scores and of its labels")
    note(f'"{op.proto.output[0]}" is no list of maps, but a tensor with the columns {format_labels(labels)}')
    return rows
