"""Every ncnn layer type: its params and its weights.

A param is written `id:name=default`, with the name that it has in ncnn's source. The default gives the
type, and may be the name of an earlier param. Without one the param is an integer that defaults to 0.
`[int]` and `[float]` are arrays, and `auto` is a default that the layer works out. A leading `_` marks a
param that ncnn once read, or that only steers its kernels: it does not change the result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mconv.schemas import ncnn_weights as weights

FLOAT_MAX = 3.4028234663852886e38
MAX_EXPRESSION_LENGTH = 255
UNSET = -233
# The params of the spatial axes d, h and w that are not named like kernel_d, kernel_h and kernel_w.
_PARAMS_BY_SIDE = {
    "pad_begin": {"d": "pad_front", "h": "pad_top", "w": "pad_left"},
    "pad_end": {"d": "pad_behind", "h": "pad_bottom", "w": "pad_right"},
    "output_pad": {"d": "output_pad_behind", "h": "output_pad_bottom", "w": "output_pad_right"},
}


class Param(NamedTuple):
    """One param of a layer type. With `default_from`, its default is the value of that param."""

    id: int
    name: str
    type: str  # int, float, text, [int] or [float]
    default: Any
    default_from: str | None = None


class LayerType(NamedTuple):
    name: str
    params: dict[int, Param]
    weights: weights.Layout


def axis_param(stem: str, axis: str) -> str:
    """The name of the param that sets `stem`, such as "kernel" or "pad_begin", for one spatial axis."""
    return _PARAMS_BY_SIDE[stem][axis] if stem in _PARAMS_BY_SIDE else f"{stem}_{axis}"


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
        return Param(int(number), name, "int", None, default_from=default)
    if "." in default:
        return Param(int(number), name, "float", float(default))
    return Param(int(number), name, "int", int(default))


def layer_type(name: str, params: str = "", layout: weights.Layout = weights.none) -> LayerType:
    declared = map(_param, f"{params} 30:_shape_hints=[int] 31:_featmask".split())
    return LayerType(name, {param.id: param for param in declared}, layout)


_WINDOW_1D = "1:kernel_w 2:dilation_w=1 3:stride_w=1 4:pad_left 15:pad_right=pad_left"
_WINDOW_2D = (
    f"{_WINDOW_1D} 11:kernel_h=kernel_w 12:dilation_h=dilation_w 13:stride_h=stride_w 14:pad_top=pad_left "
    "16:pad_bottom=pad_top"
)
_WINDOW_3D = (
    f"{_WINDOW_2D} 21:kernel_d=kernel_w 22:dilation_d=dilation_w 23:stride_d=stride_w 24:pad_front=pad_left "
    "17:pad_behind=pad_front"
)
_ACTIVATION = "9:activation_type 10:activation_params=[float]"
_FILTERS = f"0:num_output 5:bias_term 6:weight_data_size {_ACTIVATION}"
_GROUPS = "7:group=1"
_CONV_1D = f"{_FILTERS} {_WINDOW_1D} 18:pad_value=0. 19:dynamic_weight"
_CONV_2D = f"{_FILTERS} {_WINDOW_2D} 18:pad_value=0. 19:dynamic_weight 8:int8_scale_term"
_CONV_3D = f"{_FILTERS} {_WINDOW_3D} 18:pad_value=0."
_DECONV_1D = f"{_FILTERS} {_WINDOW_1D} 18:output_pad_right 20:output_w 28:dynamic_weight"
_DECONV_2D = (
    f"{_FILTERS} {_WINDOW_2D} 18:output_pad_right 19:output_pad_bottom=output_pad_right 20:output_w "
    "21:output_h=output_w 28:dynamic_weight"
)
_DECONV_3D = (
    f"{_FILTERS} {_WINDOW_3D} 18:output_pad_right 19:output_pad_bottom=output_pad_right "
    "20:output_pad_behind=output_pad_right 25:output_w 26:output_h=output_w 27:output_d=output_w"
)
_POOL_1D = (
    "0:pooling_type 1:kernel_w 2:stride_w=1 3:pad_left 14:pad_right=pad_left 4:global_pooling 5:pad_mode "
    "6:avgpool_count_include_pad 7:adaptive_pooling 8:out_w"
)
_POOL_2D = (
    f"{_POOL_1D} 11:kernel_h=kernel_w 12:stride_h=stride_w 13:pad_top=pad_left 15:pad_bottom=pad_top 18:out_h=out_w"
)
_POOL_3D = (
    f"{_POOL_2D} 21:kernel_d=kernel_w 22:stride_d=stride_w 23:pad_front=pad_left 16:pad_behind=pad_front 28:out_d=out_w"
)
_SIZES = "0:w 1:h 11:d 2:c"
_OFFSETS = "0:woffset 1:hoffset 13:doffset 2:coffset 9:starts=[int] 11:axes=[int]"
_CROP = (
    f"{_OFFSETS} 3:outw 4:outh 14:outd 5:outc 6:woffset2 7:hoffset2 15:doffset2 8:coffset2 10:ends=[int] "
    "19:starts_expr=text 20:ends_expr=text 21:axes_expr=text"
)
_RECURRENT = "0:num_output 1:weight_data_size 2:direction 8:int8_scale_term"
_ROI = "0:pooled_width 1:pooled_height 2:spatial_scale=1."
_YOLO = "0:num_class=20 1:num_box=5 2:confidence_threshold=0.01 3:nms_threshold=0.45 4:biases=[float]"
_PRIOR_BOX = (
    "0:min_sizes=[float] 1:max_sizes=[float] 2:aspect_ratios=[float] 3:variances[0]=0.1 4:variances[1]=0.1 "
    "5:variances[2]=0.2 6:variances[3]=0.2 7:flip=1 8:clip 9:image_width 10:image_height 11:step_width=-233. "
    "12:step_height=-233. 13:offset=0. 14:step_mmdetection 15:center_mmdetection"
)
_DETECTION_OUTPUT = (
    "0:num_class 1:nms_threshold=0.05 2:nms_top_k=300 3:keep_top_k=100 4:confidence_threshold=0.5 "
    "5:variances[0]=0.1 6:variances[1]=0.1 7:variances[2]=0.2 8:variances[3]=0.2"
)
_GEMM = (
    "0:alpha=1. 1:beta=1. 2:transA 3:transB 4:constantA 5:constantB 6:constantC 7:constantM 8:constantN 9:constantK "
    "10:constant_broadcast_type_C 11:output_N1M 12:_output_elempack 13:_output_elemtype 14:output_transpose "
    "18:quantize_term 20:_constant_TILE_M 21:_constant_TILE_N 22:_constant_TILE_K"
)
_ATTENTION = (
    "0:embed_dim 1:num_heads=1 2:weight_data_size 3:kdim=embed_dim 4:vdim=embed_dim 5:attn_mask 6:scale=auto. "
    "7:kv_cache 18:quantize_term"
)
_FOURIER = "0:n_fft 2:hoplen=auto 3:winlen=n_fft 4:window_type 5:center=1 7:normalized"
_1D, _2D, _3D = (weights.convolution(axes) for axes in ("w", "hw", "dhw"))

# A layer's place in this list is its number in a binary param file.
_TYPES = [
    layer_type("AbsVal"),
    layer_type("ArgMax", "0:out_max_val 1:topk=1"),
    layer_type(
        "BatchNorm",
        "0:channels 1:eps=0.",
        weights.vectors("channels", scale="gain", mean="bias", variance="gain", bias="bias"),
    ),
    layer_type("Bias", "0:bias_data_size", weights.vectors("bias_data_size", bias="bias")),
    layer_type("BNLL"),
    layer_type("Concat", "0:axis"),
    layer_type("Convolution", f"{_CONV_2D} 7:_group 17:_impl_type", _2D),
    layer_type("Crop", _CROP),
    layer_type("Deconvolution", _DECONV_2D, _2D),
    layer_type("Dropout", "0:scale=1."),
    layer_type("Eltwise", "0:op_type 1:coeffs=[float]"),
    layer_type("ELU", "0:alpha=0.1"),
    layer_type("Embed", "0:num_output 1:input_dim 2:bias_term 3:weight_data_size 18:int8_scale_term", weights.embed),
    layer_type("Exp", "0:base=-1. 1:scale=1. 2:shift=0."),
    layer_type("Flatten"),
    layer_type(
        "InnerProduct",
        f"0:num_output 1:bias_term 2:weight_data_size 8:int8_scale_term {_ACTIVATION}",
        weights.inner_product,
    ),
    layer_type("Input", _SIZES),
    layer_type("Log", "0:base=-1. 1:scale=1. 2:shift=0."),
    layer_type("LRN", "0:region_type 1:local_size=5 2:alpha=1. 3:beta=0.75 4:bias=1."),
    layer_type("MemoryData", f"{_SIZES} 21:load_type=1", weights.memory_data),
    layer_type("MVN", "0:normalize_variance 1:across_channels 2:eps=0.0001"),
    layer_type("Pooling", _POOL_2D),
    layer_type("Power", "0:power=1. 1:scale=1. 2:shift=0."),
    layer_type("PReLU", "0:num_slope", weights.vectors("num_slope", slope="slope")),
    layer_type(
        "Proposal",
        "0:feat_stride=16 1:base_size=16 2:pre_nms_topN=6000 3:after_nms_topN=300 4:nms_thresh=0.7 5:min_size=16",
    ),
    layer_type("Reduction", "0:operation 1:reduce_all=1 2:coeff=1. 3:axes=[int] 4:keepdims 5:fixbug0"),
    layer_type("ReLU", "0:slope=0."),
    layer_type(
        "Reshape",
        "0:w=-233 1:h=-233 11:d=-233 2:c=-233 3:_permute 6:shape_expr=text 12:input_batch_axis=233 "
        "13:output_batch_axis=233",
    ),
    layer_type("ROIPooling", _ROI),
    layer_type("Scale", "0:scale_data_size 1:bias_term", weights.scale),
    layer_type("Sigmoid"),
    layer_type("Slice", "0:slices=[int] 1:axis 2:indices=[int]"),
    layer_type("Softmax", "0:axis 1:fixbug0"),
    layer_type("Split"),
    layer_type("SPP", "0:pooling_type 1:pyramid_height=1"),
    layer_type("TanH"),
    layer_type("Threshold", "0:threshold=0."),
    layer_type("Tile", "0:axis 1:tiles=1 2:repeats=[int]"),
    layer_type("RNN", _RECURRENT, weights.recurrent(1, 1)),
    layer_type("LSTM", f"{_RECURRENT} 3:hidden_size=num_output", weights.recurrent(4, 4)),
    layer_type("BinaryOp", "0:op_type 1:with_scalar 2:b=0."),
    layer_type("UnaryOp", "0:op_type"),
    layer_type("ConvolutionDepthWise", f"{_CONV_2D} {_GROUPS}", _2D),
    layer_type(
        "Padding",
        "0:top 1:bottom 2:left 3:right 4:type 5:value=0. 6:per_channel_pad_data_size 7:front 8:behind",
        weights.vectors("per_channel_pad_data_size", values="bias"),
    ),
    layer_type("Squeeze", "0:squeeze_w 1:squeeze_h 11:squeeze_d 2:squeeze_c 3:axes=[int]"),
    layer_type("ExpandDims", "0:expand_w 1:expand_h 11:expand_d 2:expand_c 3:axes=[int]"),
    layer_type(
        "Normalize",
        "0:across_spatial 1:channel_shared 2:eps=0.0001 3:scale_data_size 4:across_channel=1 9:eps_mode",
        weights.vectors("scale_data_size", scale="gain"),
    ),
    layer_type("Permute", "0:order_type"),
    layer_type("PriorBox", _PRIOR_BOX),
    layer_type("DetectionOutput", _DETECTION_OUTPUT),
    layer_type(
        "Interp",
        "0:resize_type 1:height_scale=1. 2:width_scale=1. 3:output_height 4:output_width 5:dynamic_target_size "
        "6:align_corner 9:size_expr=text",
    ),
    layer_type("DeconvolutionDepthWise", f"{_DECONV_2D} {_GROUPS}", _2D),
    layer_type("ShuffleChannel", "0:group=1 1:reverse"),
    layer_type(
        "InstanceNorm",
        "0:channels 1:eps=0.001 2:affine=1",
        weights.vectors("channels", "affine", scale="gain", bias="bias"),
    ),
    layer_type("Clip", "0:min=-max 1:max=max"),
    layer_type("Reorg", "0:stride=1 1:mode"),
    layer_type("YoloDetectionOutput", _YOLO),
    layer_type("Quantize", "0:scale_data_size=1", weights.counted(scale="blob_scale")),
    layer_type("Dequantize", "0:scale_data_size=1 1:bias_data_size", weights.counted(scale="gain", bias="bias")),
    layer_type("Yolov3DetectionOutput", f"{_YOLO} 5:mask=[float] 6:anchors_scale=[float]"),
    layer_type("PSROIPooling", "0:pooled_width=7 1:pooled_height=7 2:spatial_scale=0.0625 3:output_dim"),
    layer_type("ROIAlign", f"{_ROI} 3:sampling_ratio 4:aligned 5:version"),
    layer_type("Packing", "0:out_elempack=1 1:use_padding 2:cast_type_from 3:cast_type_to"),
    layer_type(
        "Requantize",
        "0:scale_in_data_size=1 1:scale_out_data_size=1 2:bias_data_size 3:activation_type 4:activation_params=[float]",
        weights.counted(scale_in="gain", scale_out="gain", bias="bias"),
    ),
    layer_type("Cast", "0:type_from 1:type_to"),
    layer_type("HardSigmoid", "0:alpha=0.2 1:beta=0.5"),
    layer_type("SELU", "0:alpha=1.67326324 1:lambda=1.050700987"),
    layer_type("HardSwish", "0:alpha=0.2 1:beta=0.5"),
    layer_type("Noop"),
    layer_type("PixelShuffle", "0:upscale_factor=1 1:mode"),
    layer_type("DeepCopy"),
    layer_type("Mish"),
    layer_type("StatisticsPooling", "0:include_stddev"),
    layer_type("Swish"),
    layer_type("Gemm", _GEMM, weights.gemm),
    layer_type(
        "GroupNorm",
        "0:group=1 1:channels 2:eps=0.001 3:affine=1",
        weights.vectors("channels", "affine", scale="gain", bias="bias"),
    ),
    layer_type(
        "LayerNorm",
        "0:affine_size 1:eps=0.001 2:affine=1",
        weights.vectors("affine_size", "affine", scale="gain", bias="bias"),
    ),
    layer_type("Softplus"),
    layer_type("GRU", _RECURRENT, weights.recurrent(3, 4)),
    layer_type("MultiHeadAttention", _ATTENTION, weights.attention),
    layer_type("GELU", "0:fast_gelu"),
    layer_type("Convolution1D", _CONV_1D, _1D),
    layer_type("Pooling1D", _POOL_1D),
    layer_type("ConvolutionDepthWise1D", f"{_CONV_1D} {_GROUPS}", _1D),
    layer_type("Convolution3D", _CONV_3D, _3D),
    layer_type("ConvolutionDepthWise3D", f"{_CONV_3D} {_GROUPS}", _3D),
    layer_type("Pooling3D", _POOL_3D),
    layer_type("MatMul", "0:transB"),
    layer_type("Deconvolution1D", _DECONV_1D, _1D),
    layer_type("DeconvolutionDepthWise1D", f"{_DECONV_1D} {_GROUPS}", _1D),
    layer_type("Deconvolution3D", _DECONV_3D, _3D),
    layer_type("DeconvolutionDepthWise3D", f"{_DECONV_3D} {_GROUPS}", _3D),
    layer_type("Einsum", "0:equation_mat=[int]"),
    layer_type("DeformableConv2D", f"{_FILTERS} {_WINDOW_2D}", _2D),
    layer_type("GLU", "0:axis"),
    layer_type("Fold", f"0:_num_output {_WINDOW_2D} 20:output_w 21:output_h=output_w"),
    layer_type("Unfold", f"0:_num_output {_WINDOW_2D} 18:pad_value=0."),
    layer_type("GridSample", "0:sample_type=1 1:padding_mode=1 2:align_corner 3:permute_fusion"),
    layer_type("CumulativeSum", "0:axis"),
    layer_type("CopyTo", _OFFSETS),
    layer_type("Erf"),
    layer_type("Diag", "0:diagonal"),
    layer_type("CELU", "0:alpha=1."),
    layer_type("Shrink", "0:bias=0. 1:lambd=0.5"),
    layer_type(
        "RMSNorm", "0:affine_size 1:eps=0.001 2:affine=1", weights.vectors("affine_size", "affine", scale="gain")
    ),
    layer_type("Spectrogram", f"{_FOURIER} 1:power 6:pad_type=2 8:onesided=1"),
    layer_type("InverseSpectrogram", f"{_FOURIER} 1:returns"),
    layer_type("Flip", "0:axes=[int]"),
    layer_type("SDPA", "5:attn_mask 6:scale=0. 7:kv_cache 18:int8_scale_term"),
    layer_type("RotaryEmbed", "0:interleaved"),
]

LAYER_TYPES = {kind.name: kind for kind in _TYPES}
NAMES_BY_NUMBER = [kind.name for kind in _TYPES]
NOT_BUILT = ("ArgMax", "SPP")  # in ncnn's source, but switched off in its builds
