"""Every ncnn layer type: its params and its weights.

A param is written `id:name=default`. The default gives the type, and may be the name of an earlier
param. Without one the param is an integer that defaults to 0. `[int]` and `[float]` are arrays, and
`auto` is a default that the layer works out. Names that start with `_` are params that ncnn once
read, or that only steer its kernels: they do not change the result.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mconv.schemas import ncnn_weights as weights

FLOAT_MAX = 3.4028234663852886e38
UNSET = -233


@dataclass(frozen=True)
class Param:
    id: int
    name: str
    type: str  # int, float, text, [int] or [float]
    default: Any
    follows: str | None = None


@dataclass(frozen=True)
class LayerType:
    name: str
    params: dict[int, Param]
    weights: weights.Layout


def _param(text: str) -> Param:
    head, _, default = text.partition("=")
    number, name = head.split(":")
    special: dict[str, tuple[str, Any]] = {
        "": ("int", 0), "[int]": ("[int]", ()), "[float]": ("[float]", ()), "text": ("text", ""), "auto": ("int", None),
        "auto.": ("float", None), "max": ("float", FLOAT_MAX), "-max": ("float", -FLOAT_MAX),
    }  # fmt: skip
    if default in special:
        return Param(int(number), name, *special[default])
    if default[0].isalpha():
        return Param(int(number), name, "int", None, follows=default)
    return Param(int(number), name, *(("float", float(default)) if "." in default else ("int", int(default))))


def layer_type(name: str, params: str = "", layout: weights.Layout = weights.none) -> LayerType:
    declared = map(_param, f"{params} 30:_shape_hints=[int] 31:_feature_mask".split())
    return LayerType(name, {param.id: param for param in declared}, layout)


_WINDOW_1D = "1:kernel_w 2:dilation_w=1 3:stride_w=1 4:before_w 15:after_w=before_w"
_WINDOW_2D = (
    f"{_WINDOW_1D} 11:kernel_h=kernel_w 12:dilation_h=dilation_w 13:stride_h=stride_w 14:before_h=before_w "
    "16:after_h=before_h"
)
_WINDOW_3D = (
    f"{_WINDOW_2D} 21:kernel_d=kernel_w 22:dilation_d=dilation_w 23:stride_d=stride_w 24:before_d=before_w "
    "17:after_d=before_d"
)
_ACTIVATION = "9:activation 10:activation_params=[float]"
_FILTERS = f"0:num_output 5:has_bias 6:weight_count {_ACTIVATION}"
_GROUPS = "7:groups=1"
_CONV_1D = f"{_FILTERS} {_WINDOW_1D} 18:pad_value=0. 19:dynamic_weight"
_CONV_2D = f"{_FILTERS} {_WINDOW_2D} 18:pad_value=0. 19:dynamic_weight 8:int8"
_CONV_3D = f"{_FILTERS} {_WINDOW_3D} 18:pad_value=0."
_DECONV_1D = f"{_FILTERS} {_WINDOW_1D} 18:extra_w 20:output_w 28:dynamic_weight"
_DECONV_2D = f"{_FILTERS} {_WINDOW_2D} 18:extra_w 19:extra_h=extra_w 20:output_w 21:output_h=output_w 28:dynamic_weight"
_DECONV_3D = (
    f"{_FILTERS} {_WINDOW_3D} 18:extra_w 19:extra_h=extra_w 20:extra_d=extra_w 25:output_w 26:output_h=output_w "
    "27:output_d=output_w"
)
_POOL_1D = (
    "0:average 1:kernel_w 2:stride_w=1 3:before_w 14:after_w=before_w 4:is_global 5:pad_mode 6:count_pads "
    "7:adaptive 8:output_w"
)
_POOL_2D = (
    f"{_POOL_1D} 11:kernel_h=kernel_w 12:stride_h=stride_w 13:before_h=before_w 15:after_h=before_h "
    "18:output_h=output_w"
)
_POOL_3D = (
    f"{_POOL_2D} 21:kernel_d=kernel_w 22:stride_d=stride_w 23:before_d=before_w 16:after_d=before_d "
    "28:output_d=output_w"
)
_SIZES = "0:w 1:h 11:d 2:c"
_OFFSETS = "0:offset_w 1:offset_h 13:offset_d 2:offset_c 9:starts=[int] 11:axes=[int]"
_CROP = (
    f"{_OFFSETS} 3:size_w 4:size_h 14:size_d 5:size_c 6:cut_w 7:cut_h 15:cut_d 8:cut_c 10:ends=[int] "
    "19:start_formula=text 20:end_formula=text 21:axis_formula=text"
)
_RECURRENT = "0:num_output 1:weight_count 2:direction 8:int8"
_ROI = "0:output_w 1:output_h 2:scale=1."
_YOLO = "0:classes=20 1:anchors=5 2:confidence_threshold=0.01 3:nms_threshold=0.45 4:anchor_sizes=[float]"
_PRIOR_BOX = (
    "0:min_sizes=[float] 1:max_sizes=[float] 2:ratios=[float] 3:variance_0=0.1 4:variance_1=0.1 5:variance_2=0.2 "
    "6:variance_3=0.2 7:flip=1 8:clip 9:image_w 10:image_h 11:step_w=-233. 12:step_h=-233. 13:offset=0. "
    "14:whole_steps 15:centre_in_step"
)
_DETECTION_OUTPUT = (
    "0:classes 1:nms_threshold=0.05 2:top_k=300 3:keep_top_k=100 4:confidence_threshold=0.5 "
    "5:variance_0=0.1 6:variance_1=0.1 7:variance_2=0.2 8:variance_3=0.2"
)
_GEMM = (
    "0:alpha=1. 1:beta=1. 2:trans_a 3:trans_b 4:constant_a 5:constant_b 6:constant_c 7:m 8:n 9:k 10:c_form "
    "11:unit_axis 12:_packing 13:_element_type 14:trans_output 18:int8 20:_tile_m 21:_tile_n 22:_tile_k"
)
_ATTENTION = (
    "0:width 1:heads=1 2:weight_count 3:k_width=width 4:v_width=width 5:has_mask 6:scale=auto. 7:has_cache 18:int8"
)
_FOURIER = "0:n_fft 2:hop=auto 3:window_length=n_fft 4:window 5:center=1 7:normalized"
_1D, _2D, _3D = (weights.convolution(axes) for axes in ("w", "hw", "dhw"))

# A layer's place in this list is its number in a binary param file.
_TYPES = [
    layer_type("AbsVal"),
    layer_type("ArgMax", "0:with_values 1:top_k=1"),
    layer_type(
        "BatchNorm",
        "0:channels 1:epsilon=0.",
        weights.vectors("channels", scale="gain", mean="bias", variance="gain", bias="bias"),
    ),
    layer_type("Bias", "0:count", weights.vectors("count", bias="bias")),
    layer_type("BNLL"),
    layer_type("Concat", "0:axis"),
    layer_type("Convolution", f"{_CONV_2D} 7:_groups 17:_kernel_choice", _2D),
    layer_type("Crop", _CROP),
    layer_type("Deconvolution", _DECONV_2D, _2D),
    layer_type("Dropout", "0:scale=1."),
    layer_type("Eltwise", "0:operation 1:factors=[float]"),
    layer_type("ELU", "0:alpha=0.1"),
    layer_type("Embed", "0:num_output 1:rows 2:has_bias 3:weight_count 18:int8", weights.embed),
    layer_type("Exp", "0:base=-1. 1:scale=1. 2:shift=0."),
    layer_type("Flatten"),
    layer_type("InnerProduct", f"0:num_output 1:has_bias 2:weight_count 8:int8 {_ACTIVATION}", weights.inner_product),
    layer_type("Input", _SIZES),
    layer_type("Log", "0:base=-1. 1:scale=1. 2:shift=0."),
    layer_type("LRN", "0:within_channel 1:size=5 2:alpha=1. 3:beta=0.75 4:bias=1."),
    layer_type("MemoryData", f"{_SIZES} 21:untagged=1", weights.memory_data),
    layer_type("MVN", "0:divide 1:across_channels 2:epsilon=0.0001"),
    layer_type("Pooling", _POOL_2D),
    layer_type("Power", "0:power=1. 1:scale=1. 2:shift=0."),
    layer_type("PReLU", "0:count", weights.vectors("count", slope="slope")),
    layer_type(
        "Proposal", "0:stride=16 1:base_size=16 2:top_k=6000 3:keep_top_k=300 4:nms_threshold=0.7 5:min_size=16"
    ),
    layer_type("Reduction", "0:operation 1:all_axes=1 2:factor=1. 3:axes=[int] 4:keepdims 5:axes_fixed"),
    layer_type("ReLU", "0:slope=0."),
    layer_type(
        "Reshape", "0:w=-233 1:h=-233 11:d=-233 2:c=-233 3:_permute 6:formula=text 12:batch_in=233 13:batch_out=233"
    ),
    layer_type("ROIPooling", _ROI),
    layer_type("Scale", "0:count 1:has_bias", weights.scale),
    layer_type("Sigmoid"),
    layer_type("Slice", "0:sizes=[int] 1:axis 2:cuts=[int]"),
    layer_type("Softmax", "0:axis 1:axis_fixed"),
    layer_type("Split"),
    layer_type("SPP", "0:average 1:levels=1"),
    layer_type("TanH"),
    layer_type("Threshold", "0:threshold=0."),
    layer_type("Tile", "0:axis 1:count=1 2:repeats=[int]"),
    layer_type("RNN", _RECURRENT, weights.recurrent(1, 1)),
    layer_type("LSTM", f"{_RECURRENT} 3:hidden=num_output", weights.recurrent(4, 4)),
    layer_type("BinaryOp", "0:operation 1:has_scalar 2:scalar=0."),
    layer_type("UnaryOp", "0:operation"),
    layer_type("ConvolutionDepthWise", f"{_CONV_2D} {_GROUPS}", _2D),
    layer_type(
        "Padding",
        "0:before_h 1:after_h 2:before_w 3:after_w 4:mode 5:value=0. 6:count 7:front 8:behind",
        weights.vectors("count", values="bias"),
    ),
    layer_type("Squeeze", f"{_SIZES} 3:axes=[int]"),
    layer_type("ExpandDims", f"{_SIZES} 3:axes=[int]"),
    layer_type(
        "Normalize",
        "0:across_space 1:shared_scale 2:epsilon=0.0001 3:count 4:across_channels=1 9:epsilon_mode",
        weights.vectors("count", scale="gain"),
    ),
    layer_type("Permute", "0:order"),
    layer_type("PriorBox", _PRIOR_BOX),
    layer_type("DetectionOutput", _DETECTION_OUTPUT),
    layer_type(
        "Interp", "0:mode 1:scale_h=1. 2:scale_w=1. 3:output_h 4:output_w 5:like_second 6:align_corners 9:formula=text"
    ),
    layer_type("DeconvolutionDepthWise", f"{_DECONV_2D} {_GROUPS}", _2D),
    layer_type("ShuffleChannel", "0:groups=1 1:reverse"),
    layer_type(
        "InstanceNorm",
        "0:channels 1:epsilon=0.001 2:affine=1",
        weights.vectors("channels", "affine", scale="gain", bias="bias"),
    ),
    layer_type("Clip", "0:low=-max 1:high=max"),
    layer_type("Reorg", "0:block=1 1:mode"),
    layer_type("YoloDetectionOutput", _YOLO),
    layer_type("Quantize", "0:scale_count=1", weights.counted(scale="blob_scale")),
    layer_type("Dequantize", "0:scale_count=1 1:bias_count", weights.counted(scale="gain", bias="bias")),
    layer_type("Yolov3DetectionOutput", f"{_YOLO} 5:mask=[float] 6:strides=[float]"),
    layer_type("PSROIPooling", "0:output_w=7 1:output_h=7 2:scale=0.0625 3:num_output"),
    layer_type("ROIAlign", f"{_ROI} 3:samples 4:aligned 5:version"),
    layer_type("Packing", "0:packing=1 1:padded 2:type_from 3:type_to"),
    layer_type(
        "Requantize",
        "0:scale_count=1 1:output_scale_count=1 2:bias_count 3:activation 4:activation_params=[float]",
        weights.counted(scale="gain", output_scale="gain", bias="bias"),
    ),
    layer_type("Cast", "0:type_from 1:type_to"),
    layer_type("HardSigmoid", "0:alpha=0.2 1:beta=0.5"),
    layer_type("SELU", "0:alpha=1.67326324 1:gamma=1.050700987"),
    layer_type("HardSwish", "0:alpha=0.2 1:beta=0.5"),
    layer_type("Noop"),
    layer_type("PixelShuffle", "0:block=1 1:mode"),
    layer_type("DeepCopy"),
    layer_type("Mish"),
    layer_type("StatisticsPooling", "0:with_deviation"),
    layer_type("Swish"),
    layer_type("Gemm", _GEMM, weights.gemm),
    layer_type(
        "GroupNorm",
        "0:groups=1 1:channels 2:epsilon=0.001 3:affine=1",
        weights.vectors("channels", "affine", scale="gain", bias="bias"),
    ),
    layer_type(
        "LayerNorm", "0:size 1:epsilon=0.001 2:affine=1", weights.vectors("size", "affine", scale="gain", bias="bias")
    ),
    layer_type("Softplus"),
    layer_type("GRU", _RECURRENT, weights.recurrent(3, 4)),
    layer_type("MultiHeadAttention", _ATTENTION, weights.attention),
    layer_type("GELU", "0:approximate"),
    layer_type("Convolution1D", _CONV_1D, _1D),
    layer_type("Pooling1D", _POOL_1D),
    layer_type("ConvolutionDepthWise1D", f"{_CONV_1D} {_GROUPS}", _1D),
    layer_type("Convolution3D", _CONV_3D, _3D),
    layer_type("ConvolutionDepthWise3D", f"{_CONV_3D} {_GROUPS}", _3D),
    layer_type("Pooling3D", _POOL_3D),
    layer_type("MatMul", "0:trans_b"),
    layer_type("Deconvolution1D", _DECONV_1D, _1D),
    layer_type("DeconvolutionDepthWise1D", f"{_DECONV_1D} {_GROUPS}", _1D),
    layer_type("Deconvolution3D", _DECONV_3D, _3D),
    layer_type("DeconvolutionDepthWise3D", f"{_DECONV_3D} {_GROUPS}", _3D),
    layer_type("Einsum", "0:equation=[int]"),
    layer_type("DeformableConv2D", f"{_FILTERS} {_WINDOW_2D}", _2D),
    layer_type("GLU", "0:axis"),
    layer_type("Fold", f"0:_num_output {_WINDOW_2D} 20:output_w 21:output_h=output_w"),
    layer_type("Unfold", f"0:_num_output {_WINDOW_2D} 18:pad_value=0."),
    layer_type("GridSample", "0:mode=1 1:padding=1 2:align_corners 3:coordinates_first"),
    layer_type("CumulativeSum", "0:axis"),
    layer_type("CopyTo", _OFFSETS),
    layer_type("Erf"),
    layer_type("Diag", "0:offset"),
    layer_type("CELU", "0:alpha=1."),
    layer_type("Shrink", "0:bias=0. 1:threshold=0.5"),
    layer_type("RMSNorm", "0:size 1:epsilon=0.001 2:affine=1", weights.vectors("size", "affine", scale="gain")),
    layer_type("Spectrogram", f"{_FOURIER} 1:power 6:pad_mode=2 8:one_sided=1"),
    layer_type("InverseSpectrogram", f"{_FOURIER} 1:returns"),
    layer_type("Flip", "0:axes=[int]"),
    layer_type("SDPA", "5:has_mask 6:scale=0. 7:has_cache 18:int8"),
    layer_type("RotaryEmbed", "0:interleaved"),
]

LAYER_TYPES = {kind.name: kind for kind in _TYPES}
NAMES_BY_NUMBER = [kind.name for kind in _TYPES]
NOT_BUILT = ("ArgMax", "SPP")  # in ncnn's source, but switched off in its builds
