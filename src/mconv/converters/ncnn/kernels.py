"""Steers ncnn's choice among its kernels for a convolution."""

from __future__ import annotations

from mconv.ir import ops

MAX_DIRECT_CHANNELS = 16  # up to here ncnn does not turn a convolution into a matrix product
_NO_SGEMM, _NO_WINOGRAD = 32, 64  # bits of a feature mask


def slow_kernels(node: ops.Convolution) -> int:
    """The feature mask that turns off kernels which ncnn would prefer, and which are slower here.

    ncnn has kernels of their own for 3 x 3 filters on a picture, but uses them only for few outputs.
    """
    if not isinstance(node, ops.Conv) or node.int8 or node.group > 1 or set(node.dilations) != {1}:
        return 0
    outputs, inputs, *kernel = node.weight.shape
    if kernel != [3, 3] or inputs not in (1, 2, 3) or not isinstance(outputs, int) or outputs % 8:
        return 0
    is_passed_over = {(1, 1): outputs > 8, (2, 2): outputs > MAX_DIRECT_CHANNELS}.get(tuple(node.strides))  # type: ignore[arg-type]
    return _NO_SGEMM | _NO_WINOGRAD if is_passed_over else 0
