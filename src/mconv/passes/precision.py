"""Changes the type in which weights are stored. Arithmetic stays in float32."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from mconv.ir import ops
from mconv.ir.dtypes import FP16_MAX, FP16_MIN_NORMAL
from mconv.ir.graph import Graph
from mconv.ir.node import Node
from mconv.ir.tensors import Mapped, Tensor, Transposed
from mconv.support.notes import note_detail

PRECISIONS = ("keep", "fp32", "fp16", "int8")

_FLOAT16_RANGE = FP16_MIN_NORMAL, FP16_MAX  # of a tensor's peak; below it even the largest values would be subnormal


def set_precision(graph: Graph, precision: str, float_layers: Container[str]) -> None:
    """With int8, the weights that are still float become fp16."""
    for node in graph.walk():
        for slot, value in enumerate(node.inputs):
            if value is None or value.const is None or value.dtype != "float32":
                continue
            if precision == "int8" and (value.producer or (isinstance(node, ops.WeightedLayer) and node.int8)):
                continue
            if precision == "fp32" or node.comes_from(float_layers):
                value.const, value.producer = _as_float32(value.const), None
            elif slot in node.weight_slots() and value.const.storage_form.dtype != "float16":
                value.const, value.producer = as_float16(node, value.const), None


def _as_float32(weights: Tensor) -> Tensor:
    """Hides the 16-bit form, which writers would prefer."""
    return weights if weights.storage_form is weights else Mapped(weights.shape, "float32", [weights], np.asarray)


def as_float16(node: Node, weights: Tensor) -> Tensor:
    """Rounded, unless they would overflow or vanish."""
    untransposed = weights.source if isinstance(weights, Transposed) else weights
    peak = max((float(max(chunk.max(), -chunk.min())) for chunk in untransposed.chunks()), default=0)
    if peak and not _FLOAT16_RANGE[0] <= peak <= _FLOAT16_RANGE[1]:
        note_detail(f"{node.origins[0]} keeps its weights as they are: their peak of {peak:.3g} does not suit fp16")
        return weights
    return weights.astype("float16").astype("float32")
