"""The pre-process section of an OpenVINO file: mean values or a mean image, which OpenVINO subtracts from one input.

It does so in v11 too. It reads only the first such section, ignores its scales and its `mean-precision`, and takes
an image to have the type of the input.
"""

from __future__ import annotations

import math
from pathlib import Path

from mconv.converters.openvino import elements
from mconv.converters.openvino.xml import Body, Layer
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import computed_as, is_float
from mconv.ir.graph import Origin, Value
from mconv.ir.tensors import FileTensor


class Means:
    def __init__(self, body: Body) -> None:
        section = body.element.find("pre-process")
        self.channels = [] if section is None else section.findall("channel")
        self.input_name = "" if section is None else section.get("reference-layer-name", "").strip()
        self.means = [(channel, mean) for channel in self.channels if (mean := channel.find("mean")) is not None]
        self.has_scales = any(channel.find("scale") is not None for channel in self.channels)
        self.parameters = [layer for layer in body.of_kind("parameter") if layer.outputs]
        self.origin = Origin("pre-process", f"{self.input_name or 'input'}/mean", "Mean")

    def ends(self) -> list[int]:
        """The offset in the weights at which each channel of a mean image ends."""
        spans = [(mean.get("offset", ""), mean.get("size", "")) for _, mean in self.means]
        return [int(offset) + int(size) for offset, size in spans if offset.isdecimal() and size.isdecimal()]

    def parameter(self) -> Layer:
        if self.input_name:
            found = [layer for layer in self.parameters if layer.name == self.input_name]
        else:
            found = [layer for layer in self.parameters if len(layer.stated_sizes()) == 4] or self.parameters
        if not found:
            raise Unsupported(f'it is for the input "{self.input_name}", which the model does not have')
        return found[0]

    def subtract(self, b: Builder, x: Value, weights: Path) -> Value:
        layer = self.parameter()
        dtype, sizes = elements.element_type(layer, "element_type"), layer.stated_sizes()
        if not is_float(dtype):
            raise Unsupported(f"mconv does not subtract a mean from {dtype}, as runtimes differ where it overflows")
        if not 2 <= len(sizes) <= 5 or not all(size.isdecimal() for size in sizes):
            raise Unsupported("like OpenVINO, mconv subtracts a mean only from an input with 2 to 5 fixed sizes")
        count, *plane = map(int, sizes if len(sizes) == 3 else sizes[1:])
        try:
            means = {int(channel.get("id", self.channels.index(channel))): mean for channel, mean in self.means}
            if len(self.means) != count or sorted(means) != list(range(count)):
                raise Unsupported(f"it must have one mean for each of the {count} channels")
            ordered = [means[number] for number in range(count)]
            if not self.ends():
                values = b.const([float(mean.get("value", "")) for mean in ordered], dtype)
                return b.op(ops.Sub, x, b.reshape(b.cast(values, x.dtype), (count, *[1] * len(plane))))
            images = [FileTensor(weights, int(mean.get("offset", "")), (1, *plane), dtype) for mean in ordered]
        except ValueError:
            raise Unsupported("its means must all have a number as their value, or all an offset and a size") from None
        for mean, image in zip(ordered, images):
            if mean.get("value") is not None or mean.get("size") != str(image.nbytes) or image.offset < 0:
                raise Unsupported(f"each channel of its mean image must be {math.prod(plane)} {dtype} numbers")
        return b.op(ops.Sub, x, b.concat([b.const(image.astype(computed_as(dtype))) for image in images], 0))
