"""Changes the type in which weights are stored. Arithmetic stays in float32."""

from __future__ import annotations

import numpy as np

from mconv.ir.graph import Graph, Node
from mconv.ir.tensors import Computed, Tensor

PRECISIONS = ("keep", "fp32", "fp16")

# Only these operands are rounded: a bias, an epsilon or a table of angles does not survive it.
_WEIGHT_SLOTS = {
    "Conv": [1], "ConvTranspose": [1], "DeformConv": [1], "Linear": [1], "Gather": [0], "LSTM": [1, 2], "GRU": [1, 2],
    "RNN": [1, 2],
}  # fmt: skip
_FLOAT16_RANGE = (1e-3, 65504)  # of a tensor's peak; below it too many values would be subnormal


def set_precision(graph: Graph, precision: str) -> None:
    for node in graph.walk() if precision != "keep" else ():
        for slot, value in enumerate(node.inputs):
            if value is None or value.const is None or value.dtype != "float32":
                continue
            if precision == "fp32":
                value.const, value.producer = Computed(value.const.shape, "float32", value.const.array), None
            elif (
                slot in (node.kept.rounded if node.op == "Native" else _WEIGHT_SLOTS.get(node.op, ()))
                and value.const.compact.dtype != "float16"
            ):
                value.const, value.producer = _halved(graph, node, value.const), None


def _halved(graph: Graph, node: Node, weights: Tensor) -> Tensor:
    peak = max((float(np.abs(chunk).max()) for chunk in weights.chunks()), default=0)
    if peak and not _FLOAT16_RANGE[0] <= peak <= _FLOAT16_RANGE[1]:
        graph.note(f"{node.origins[0]} keeps its weights as they are: their peak of {peak:.3g} does not suit fp16")
        return weights
    return weights.astype("float16").astype("float32")
