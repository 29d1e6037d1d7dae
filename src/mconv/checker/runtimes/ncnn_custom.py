"""The two custom layers that many ncnn models use, in numpy, so that such models can be checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ncnn
import numpy as np

from mconv.checker.specs import Array

_alive: list[Any] = []  # ncnn keeps no reference to a layer that Python made


def _focus(image: Array) -> Array:
    channels, height, width = image.shape
    cells = image[:, : height // 2 * 2, : width // 2 * 2].reshape(channels, height // 2, 2, width // 2, 2)
    return cells.transpose(4, 2, 0, 1, 3).reshape(4 * channels, height // 2, width // 2)


def _warp(image: Array, flow: Array) -> Array:
    _, height, width = image.shape
    rows, columns = np.indices((height, width))
    x, y = np.clip(columns + flow[0], 0, width - 1), np.clip(rows + flow[1], 0, height - 1)
    left, top = np.floor(x).astype(int), np.floor(y).astype(int)
    right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
    upper, lower = (image[:, row, left] * (1 - (x - left)) + image[:, row, right] * (x - left) for row in (top, bottom))
    return upper * (1 - (y - top)) + lower * (y - top)


class _NumpyLayer(ncnn.Layer):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Array]) -> None:
        ncnn.Layer.__init__(self)
        self.one_blob_only = False
        self.function = function
        _alive.append(self)

    def forward(self, bottoms: Any, tops: Any, options: Any) -> int:
        result = np.ascontiguousarray(self.function(*(np.array(bottom) for bottom in bottoms)), "float32")
        tops[0].clone_from(ncnn.Mat(result))
        return 0


def register_custom_layers(net: Any, graph: bytes) -> None:
    functions: dict[str, Callable[..., Array]] = {"YoloV5Focus": _focus, "rife.Warp": _warp}
    for name, function in functions.items():
        if f"\n{name} ".encode() in graph:
            net.register_custom_layer(name, lambda function=function: _NumpyLayer(function), lambda layer: None)
