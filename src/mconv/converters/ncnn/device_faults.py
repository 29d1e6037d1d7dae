"""Feature masks that keep single layers away from their faults on Vulkan and ARM. They cost nothing in fp32."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from mconv.analysis.ranges import Ranges
from mconv.converters.ncnn import quirks, releases
from mconv.converters.ncnn.assembly import NO_FP16_ARITHMETIC, NO_VULKAN, PendingLayer
from mconv.converters.ncnn.param import KNOWN_TYPES, with_defaults
from mconv.converters.profile import Profile
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph
from mconv.ir.ops.sampling import whole_factor

_USUAL_SIZE = 1024  # what a dynamic size of an input is taken to reach
_MAX_HALVES = 1024  # fp16 has the halves of the numbers up to here
_MAX_GROUP_NORM_AREA = 2**16  # 257 x 257 is still right, and 400 x 400 is not
_NEAREST = 1
# By the rank of the blob, the orders of Permute that leave the channels where they are.
KEEP_CHANNELS = {3: (1,), 4: (1, 2, 3, 4, 5)}


def avoid_device_faults(layer: PendingLayer, profile: Profile) -> None:
    mask = 0
    if layer.kind == "Interp" and profile.has(quirks.INTERP_ROUNDS_COORDINATES) and not _has_exact_coordinates(layer):
        mask = NO_FP16_ARITHMETIC
    elif _has_faulty_shader(layer, profile):
        mask = NO_VULKAN
    elif profile.has(quirks.DEPTHWISE_MISREADS_A_ROW) and _may_leave_two_columns(layer):
        mask = NO_FP16_ARITHMETIC
    elif release := releases.first_with_right_shader(layer.kind, layer.params, [blob.shape for blob in layer.inputs]):
        mask = 0 if profile.may_use(release) else NO_VULKAN
    if mask:
        layer.params = layer.params | {"_featmask": layer.params.get("_featmask", 0) | mask}


def _has_faulty_shader(layer: PendingLayer, profile: Profile) -> bool:
    if layer.kind == "Permute":
        return profile.has(quirks.PERMUTE_MISREADS_ODD_AREAS) and _may_pack_odd_areas(layer)
    return layer.kind == "GroupNorm" and profile.has(quirks.GROUP_NORM_FAILS_ON_LARGE_AREAS) and _may_be_large(layer)


def _has_exact_coordinates(layer: PendingLayer) -> bool:
    """Those of a power of 2 are, as long as fp16 has their last digit."""
    source, result = layer.inputs[0].shape, layer.outputs[0].shape
    ranges = Ranges(Graph(), max_size=_USUAL_SIZE)

    def is_exact(size: Dim, new: Dim) -> bool:
        factor = whole_factor(size, new) or whole_factor(new, size) or 3
        is_short = max(ranges.size(size).high, ranges.size(new).high) <= _MAX_HALVES
        return size == 1 or (is_short and math.log2(factor).is_integer())

    is_aligned = layer.params.get("align_corner") and layer.params["resize_type"] != _NEAREST
    return len(source) == 1 or (not is_aligned and all(map(is_exact, source[1:], result[1:])))


def _may_be_large(layer: PendingLayer) -> bool:
    area = dims.product(layer.inputs[0].shape[1:])
    return Ranges(Graph(), max_size=_USUAL_SIZE).size(area).high > _MAX_GROUP_NORM_AREA


def _may_pack_odd_areas(layer: PendingLayer) -> bool:
    channels, *area = layer.inputs[0].shape
    if layer.params["order_type"] not in KEEP_CHANNELS.get(1 + len(area), ()):
        return False
    may_be_packed = not isinstance(channels, int) or channels % 4 == 0
    return may_be_packed and dims.product(area) % 2 != 0


def is_halving_depthwise(kind: str, params: Mapping[str, Any]) -> bool:
    """Whether it is a float 3 x 3 depthwise convolution with a stride of 2, for which ARM has a kernel of its own."""
    if kind != "ConvolutionDepthWise" or params["int8_scale_term"] or params["group"] != params["num_output"]:
        return False
    geometry = [params[f"{name}_{axis}"] for name in ("kernel", "stride", "dilation") for axis in "hw"]
    return geometry == [3, 3, 2, 2, 1, 1] and params["weight_data_size"] in (0, 9 * params["group"])


def _may_leave_two_columns(layer: PendingLayer) -> bool:
    """The kernel takes eight channels and four columns at a time, and its fault is in the code for two."""
    if not is_halving_depthwise(layer.kind, with_defaults(KNOWN_TYPES[layer.kind], layer.params)):
        return False
    channels, _, width = layer.outputs[0].shape
    return channels % 8 == 0 and width % 4 not in (0, 1)
