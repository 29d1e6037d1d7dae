"""Looking elements up by their numbers."""

from __future__ import annotations

import numpy as np

from mconv.converters.ncnn.ops import int8
from mconv.converters.ncnn.ops.common import optional_weight
from mconv.converters.ncnn.param import Layer
from mconv.converters.ncnn.reader import reads
from mconv.converters.ncnn.writer import NcnnWriter, constants, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value

_MAX_PIECES = 16  # with more, one matrix product is cheaper than cutting and joining
_LARGEST_SELECTOR = 1 << 27  # elements


@reads("Embed")
def read_embed(b: Builder, layer: Layer, x: Value) -> Value:
    if x.dtype != "int32":
        raise Unsupported("it would read the bits of floats as row numbers")
    if any(size != 1 for size in x.shape[1:-1]):
        raise Unsupported(f"it reads only the first row of its input, which has the shape {list(x.shape[1:])}")
    rows = b.gather(int8.layer_weight(b, layer), b.clip(b.reshape(x, (1, -1)), 0, layer.input_dim - 1), 0)
    bias = optional_weight(b, layer, "bias")
    return b.add(rows, bias) if bias else rows


@writes(ops.Gather)
def write_gather(w: NcnnWriter, node: ops.Gather) -> Rewritten:
    b, (x, indices) = w.b, node.inputs
    size = x.shape[node.axis]
    if x.const and node.axis == 0 and (numbers := w.row_numbers(indices)):
        width = x.const.size // x.const.shape[0]
        params = {"num_output": width, "input_dim": size, "weight_data_size": x.const.size}
        return w.finish(
            node, "Embed", [numbers], (*numbers.shape, width), constants(weight=b.cast(x, "float32")), **params
        )
    if indices.const and indices.const.size and not node.zero_outside:
        places = indices.array().ravel().astype("int64")
        steps = set(np.diff(places).tolist())
        if len(steps) == 1 and min(steps) > 0 and places[0] >= 0:
            return b.slice(x, node.axis, int(places[0]), int(places[-1]) + 1, min(steps))
        runs = np.split(places, np.flatnonzero((np.diff(places) != 1) | (places[1:] == 0)) + 1)
        if len(runs) <= _MAX_PIECES:
            starts = [int(run[0]) + (size if run[0] < 0 else 0) for run in runs]
            return b.concat(
                [b.slice(x, node.axis, start, start + len(run)) for start, run in zip(starts, runs)], node.axis
            )
    if dims.at_most(_LARGEST_SELECTOR, size * dims.product(indices.shape)):
        raise Unsupported(
            f"ncnn can only pick {dims.product(indices.shape)} of {size} entries by a matrix product, "
            "which would be too large"
        )
    return w.expand(node)
