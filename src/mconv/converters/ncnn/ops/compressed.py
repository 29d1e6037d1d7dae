"""Dense layers on compressed weights, as Gemm with blocks of int8. Its blocks of int4 have no fast kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn.ops import writes
from mconv.converters.ncnn.ops.common import constants
from mconv.converters.ncnn.ops.linear import constant_gemm_params
from mconv.converters.ncnn.passes.compressed import BLOCK_SIZE
from mconv.ir import dims, ops
from mconv.ir.dtypes import Array
from mconv.ir.tensors import Tensor, Window
from mconv.schemas.ncnn_weights import INT8_BLOCKS
from mconv.support.notes import note

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_INT8_MAX = 127


class _Blocks(Tensor):
    """The signed values or the divisors of Gemm's blocks, which have no zero points.

    A block is exact if its values less their zero point fit int8. Otherwise it is rounded to a coarser scale.
    """

    def __init__(self, values: Tensor, scales: Tensor, zero_points: Tensor, gives_scales: bool) -> None:
        rows, columns = values.shape
        shape, dtype = ((rows, columns // BLOCK_SIZE), "float32") if gives_scales else (values.shape, "int8")
        super().__init__(shape, dtype, values, scales, zero_points)
        self.parts, self.gives_scales = (values, scales, zero_points), gives_scales
        self.chunk //= BLOCK_SIZE if gives_scales else 1

    def window(self, index: Window) -> Array:
        values, scales, zero_points = (part.window((index[0], slice(0, part.shape[1]))) for part in self.parts)
        rows, groups = scales.shape
        centred = values.reshape(rows, groups, -1, BLOCK_SIZE).astype("int16") - zero_points[..., None, None]
        block_scales = scales[..., None, None]
        factors = np.float32(_INT8_MAX) / np.maximum(np.abs(centred).max(-1, keepdims=True), _INT8_MAX)
        if self.gives_scales:
            result = factors / np.where(block_scales == 0, 1, np.abs(block_scales))
        else:
            result = np.rint(centred * (factors * np.sign(block_scales)))
        return result.astype(self.dtype).reshape(rows, -1)[:, index[1]]


@writes(ops.CompressedLinear)
def write_compressed_linear(w: NcnnWriter, node: ops.CompressedLinear) -> None:
    parts = constants(values=node.weight, scales=node.scale, zero_points=node.zero_point)
    arrays = {"b": _Blocks(**parts, gives_scales=False), "b_scales": _Blocks(**parts, gives_scales=True)}
    (outputs, inputs), rows = node.weight.shape, dims.product(node.x.shape[:-1])
    params = constant_gemm_params(node.weight, node.bias) | {"quantize_term": INT8_BLOCKS[BLOCK_SIZE]}
    # With its own, shorter tiles, ncnn reads the weights in strides, which takes twice as long for a single token.
    params["_constant_TILE_K"] = inputs
    w.finish(node, "Gemm", [w.blob(node.x, (rows, inputs))], (rows, outputs), arrays | constants(c=node.bias), **params)
    w.rounds_activations = True
    note(
        "compressed weights go into blocks of int8, for which ncnn rounds activations to 8 bits; "
        "--compressed-weights exact keeps float arithmetic, in a larger file"
    )
