"""Which release of ncnn first had what the writer uses. Releases are dates, as ncnn's tags are.

An older release does not load a newer layer, but it ignores a newer param in silence and computes something else.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mconv.converters.ncnn.assembly import NO_VULKAN
from mconv.converters.ncnn.param import KNOWN_TYPES
from mconv.converters.registry import NCNN
from mconv.ir.dims import Shape

assert NCNN.oldest_release
OLDEST, _NEWEST = NCNN.oldest_release, 20261020

_LAYERS = {
    "RMSNorm": 20240820,
    **dict.fromkeys(("Spectrogram", "InverseSpectrogram"), 20241226),
    "Flip": 20250916,
    **dict.fromkeys(("SDPA", "RotaryEmbed", "Shrink"), 20260113),  # an earlier Shrink keeps what it should make 0
}
_DECONVOLUTIONS = ("Deconvolution", "Deconvolution1D", "DeconvolutionDepthWise", "DeconvolutionDepthWise1D")
# These count where they do not have their default.
_PARAMS = {
    **{(kind, "dynamic_weight"): 20240102 for kind in _DECONVOLUTIONS},
    **{(kind, "int8_scale_term"): 20240820 for kind in ("RNN", "LSTM", "GRU")},
    ("MultiHeadAttention", "scale"): 20240820,
    ("Embed", "int8_scale_term"): 20241226,
    ("Gemm", "quantize_term"): 20241226,
    ("MultiHeadAttention", "quantize_term"): 20241226,
    ("Reshape", "shape_expr"): 20250428,
    ("Crop", "starts_expr"): 20250428,
    ("Interp", "size_expr"): 20250428,
    ("MultiHeadAttention", "kv_cache"): 20260113,
    ("Interp", "dynamic_target_size"): _NEWEST,
}
SHAPE_EXPRESSIONS = _PARAMS["Reshape", "shape_expr"]
_FIRST_NEW_OPERATION = {"UnaryOp": 20, "BinaryOp": 12}
_NEW_OPERATIONS = 20260526
# The layers that learnt late to take a blob with four axes.
_FOUR_AXES = {
    "Softmax": 20250428,
    "ExpandDims": 20260113,
    **dict.fromkeys(
        ("CumulativeSum", "Dequantize", "GLU", "LayerNorm", "MVN", "PReLU", "Quantize", "RMSNorm", "Requantize"),
        20260526,
    ),
    **dict.fromkeys(("AbsVal", "BNLL", "Erf", "Exp", "Log", "Power", "Shrink", "Softplus", "Threshold"), 20260526),
    **dict.fromkeys(("InstanceNorm", "Normalize", "Scale", "ShuffleChannel", "StatisticsPooling"), 20260526),
}
_FIRST_BLOCK_QUANTIZATION, BLOCK_QUANTIZATION = 400, _NEWEST
_BICUBIC = 3
_MAX_OLD_EXPRESSION = 240  # characters


class Need(NamedTuple):
    """Something that a layer uses, and the first release that has it."""

    release: int
    feature: str

    @property
    def is_for_dynamic_sizes(self) -> bool:
        return self.feature.endswith("_expr")


def first_with_layer(kind: str, operation: int = 0) -> int:
    if operation >= _FIRST_NEW_OPERATION.get(kind, operation + 1):
        return _NEW_OPERATIONS
    return _LAYERS.get(kind, OLDEST)


def first_with_param(kind: str, name: str) -> int:
    return _PARAMS[kind, name]


def first_with_four_axes(kind: str) -> int:
    return _FOUR_AXES.get(kind, OLDEST)


def first_with_right_shader(kind: str, params: Mapping[str, Any], inputs: Sequence[Shape]) -> int | None:
    """For a layer whose shader crashes or is wrong in earlier releases."""
    has_mask_for_each_head = kind == "MultiHeadAttention" and params["attn_mask"] and len(inputs[-1]) == 3
    return _NEWEST if kind in ("Erf", "CELU") or has_mask_for_each_head else None


def newest_need(kind: str, params: Mapping[str, Any], shapes: Sequence[Shape]) -> Need:
    """`shapes` are those of the layer's inputs and of its first output."""
    return max([*_new_features(kind, params, shapes), *_repaired_faults(kind, params, shapes)])


def _repaired_faults(kind: str, params: Mapping[str, Any], shapes: Sequence[Shape]) -> Iterator[Need]:
    """The forms that earlier releases load, but compute otherwise."""
    source, result = shapes[0], shapes[-1]
    if not params.get("_featmask", 0) & NO_VULKAN and (release := first_with_right_shader(kind, params, shapes[:-1])):
        yield Need(release, f"{kind} on Vulkan")
    for name in (name for name, text in params.items() if isinstance(text, str) and len(text) > _MAX_OLD_EXPRESSION):
        yield Need(_NEWEST, f"{kind} with more than {_MAX_OLD_EXPRESSION} characters in {name}")
    if kind.startswith("Convolution") and params.get("dynamic_weight"):
        if any(params.get(f"{name}_h", params[f"{name}_w"]) != params[f"{name}_w"] for name in ("stride", "dilation")):
            yield Need(20240820, f"{kind} with computed weights and unequal strides or dilations")
    elif kind == "Tile" and len(source) == len(result) == 4 and source[0] == result[0] and source[1] != result[1]:
        yield Need(20260113, "Tile along the depth")
    elif kind == "LRN" and params["local_size"] % 2 == 0:
        yield Need(_NEWEST, "LRN of an even size")
    elif kind == "RotaryEmbed" and not params.get("interleaved") and shapes[1][-1] == source[-1]:
        yield Need(_NEWEST, "RotaryEmbed with tables of the full width")
    elif kind == "Interp":
        if any(params.get(name, 1) % 1 for name in ("height_scale", "width_scale")):
            yield Need(_NEWEST, "Interp with a fractional scale")
        if params["resize_type"] == _BICUBIC and any(isinstance(size, int) and size < 4 for size in source[1:]):
            yield Need(_NEWEST, "bicubic Interp of fewer than four pixels")


def _new_features(kind: str, params: Mapping[str, Any], shapes: Sequence[Shape]) -> Iterator[Need]:
    yield Need(first_with_layer(kind), f"the layer {kind}")
    if kind in _FIRST_NEW_OPERATION and (operation := params.get("op_type")):
        yield Need(first_with_layer(kind, operation), f"{kind} 0={operation}")
    for param in KNOWN_TYPES[kind].params.values():
        if (kind, param.name) in _PARAMS and params.get(param.name, param.default) != param.default:
            yield Need(_PARAMS[kind, param.name], f"{kind} with {param.name}")
    if 4 in (len(shapes[0]), len(shapes[-1])):
        yield Need(first_with_four_axes(kind), f"{kind} on four axes")
    if params.get("quantize_term", 0) >= _FIRST_BLOCK_QUANTIZATION:
        yield Need(BLOCK_QUANTIZATION, f"{kind} with block-quantised weights")
    if kind == "MultiHeadAttention":
        width = params["embed_dim"]
        if params["weight_data_size"] != width * width:
            yield Need(_PARAMS[kind, "scale"], f"{kind} with queries of another width")
