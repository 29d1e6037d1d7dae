"""Embed and the gathers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn import releases
from mconv.converters.ncnn.ops import int8, reads, writes
from mconv.converters.ncnn.ops.common import constants, optional_weight
from mconv.converters.ncnn.ops.picking import as_positions, pick_along, pick_elements
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.passes.assignments import varying_line

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_MAX_PIECES = 16  # with more, picking is cheaper than cutting and joining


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
    b, x, indices = w.b, node.x, node.indices
    size = x.shape[node.axis]
    if x.const and node.axis == 0 and (int32_indices := w.int32_indices(indices)):
        width = x.const.size // x.const.shape[0]
        params = {"num_output": width, "input_dim": size, "weight_data_size": x.const.size}
        arrays = constants(weight=b.cast(x, "float32"))
        if x.dtype == "int8" and w.profile.may_use(releases.first_with_param("Embed", "int8_scale_term")):
            arrays = constants(weight=x, weight_scales=b.const([1], "float32"))
            params["int8_scale_term"] = 1
        return w.finish(node, "Embed", [int32_indices], (*int32_indices.shape, width), arrays, **params)
    if indices.const and indices.const.size and not node.zero_outside:
        positions = indices.array().ravel().astype("int64")
        differences = set(np.diff(positions).tolist())
        if len(differences) == 1 and min(differences) > 0 and positions[0] >= 0:
            return b.slice(x, node.axis, int(positions[0]), int(positions[-1]) + 1, min(differences))
        runs = np.split(positions, np.flatnonzero((np.diff(positions) != 1) | (positions[1:] == 0)) + 1)
        if len(runs) <= _MAX_PIECES:
            starts = [int(run[0]) + (size if run[0] < 0 else 0) for run in runs]
            return b.concat(
                [b.slice(x, node.axis, start, start + len(run)) for start, run in zip(starts, runs)], node.axis
            )
    return pick_along(w, b.cast(x, "float32"), as_positions(w, indices, size), node.axis)


@writes(ops.GatherElements)
def write_gather_elements(w: NcnnWriter, node: ops.GatherElements) -> Value:
    b, x, indices = w.b, node.cropped(w.b), node.indices
    line = varying_line(b, indices)
    if line and line[0] == node.axis:  # PyTorch repeats the indices of whole rows
        return b.gather(x, b.reshape(line[1], (-1,)), node.axis)
    return pick_elements(w, b.cast(x, "float32"), as_positions(w, indices, x.shape[node.axis]), node.axis)
