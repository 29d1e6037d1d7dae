"""Convolution and pooling."""

from openvino import opset16 as ops

from cases.openvino.table import BATCH, IMAGE, case, op
from helpers.ir_models import const, make, weights
from helpers.runtimes import signed


def window(count=2, **changes):
    return {
        "strides": [1] * count,
        "dilations": [1] * count,
        "pads_begin": [0] * count,
        "pads_end": [0] * count,
        "auto_pad": "explicit",
    } | changes


ODD = {"strides": [2, 3], "pads_begin": [1, 2], "pads_end": [2, 0]}
for changes in [
    {},
    ODD,
    {"dilations": [2, 1]},
    *(ODD | {"auto_pad": mode} for mode in ("same_upper", "same_lower", "valid")),
    {"auto_pad": "same_upper", "dilations": [2, 3], "strides": [2, 2]},
]:
    op(1, "Convolution", (1, 4, 6, 7), given=[weights(6, 4, 3, 2)], **window(**changes))
op(1, "Convolution", BATCH, given=[weights(6, 4, 3, 2)], **window(**ODD))
op(1, "Convolution", IMAGE, (6, 4, 3, 2), **window(**ODD))
op(1, "Convolution", (1, 4, 9), given=[weights(6, 4, 3)], **window(1, strides=[2], pads_end=[2]))
op(
    1,
    "Convolution",
    (1, 2, 4, 5, 6),
    given=[weights(3, 2, 2, 3, 1)],
    **window(3, strides=[1, 2, 3], pads_begin=[1, 0, 2], pads_end=[0, 2, 1]),
)
op(1, "GroupConvolution", IMAGE, given=[weights(2, 3, 2, 3, 2)], **window(**ODD))
op(1, "GroupConvolution", IMAGE, given=[weights(4, 1, 1, 3, 3)], **window(auto_pad="same_upper", strides=[2, 2]))
for changes in [
    {},
    ODD,
    ODD | {"output_padding": [1, 2]},
    {"strides": [2, 2], "auto_pad": "same_upper"},
    {"dilations": [2, 1]},
]:
    op(
        1,
        "ConvolutionBackpropData",
        IMAGE,
        given=[weights(4, 6, 3, 3)],
        **window(**{"output_padding": [0, 0]} | changes),
    )
for mode in ("same_upper", "same_lower"):
    op(
        1,
        "ConvolutionBackpropData",
        IMAGE,
        given=[weights(4, 6, 3, 3), [10, 14]],
        **window(strides=[2, 2], auto_pad=mode, output_padding=[0, 0]),
    )
op(
    1,
    "ConvolutionBackpropData",
    (1, 4, 5),
    given=[weights(4, 6, 4)],
    **window(1, strides=[2], pads_begin=[1], output_padding=[0]),
)
op(1, "GroupConvolutionBackpropData", BATCH, given=[weights(2, 2, 3, 3, 3)], **window(**ODD, output_padding=[1, 1]))
case(
    "DeformableConvolution",
    lambda x, offsets, mask: make(
        8,
        "DeformableConvolution",
        x,
        offsets,
        weights(6, 2, 3, 2),
        mask,
        **window(),
        group=2,
        deformable_group=2,
        bilinear_interpolation_pad=True,
    ),
    IMAGE,
    (1, 24, 3, 6),
    (1, 12, 3, 6),
)
EDGE = {"kernel": [2, 2], "strides": [2, 2], "pads_begin": [1, 1], "pads_end": [1, 1]}
POOLS = [
    {"kernel": [2, 2], "strides": [2, 2]}, {"kernel": [2, 2], "strides": [2, 2], "rounding_type": "ceil"},
    {"kernel": [3, 3], **ODD},
    {"kernel": [3, 4], "strides": [2, 3], "pads_begin": [1, 1], "pads_end": [0, 1], "rounding_type": "ceil"},
    {"kernel": [2, 2], "strides": [2, 2], "auto_pad": "valid", "rounding_type": "ceil"},
    {"kernel": [2, 3], "strides": [2, 2], "auto_pad": "same_upper"}, {"kernel": [2, 2], "auto_pad": "same_lower"},
]  # fmt: skip
for changes in POOLS:
    settings = window(**{"rounding_type": "floor"} | changes)
    op(1, "MaxPool", BATCH, **settings)
    for exclude in (True, False):
        op(1, "AvgPool", BATCH, **settings, **{"exclude-pad": exclude})
op(1, "MaxPool", IMAGE, **window(**EDGE, rounding_type="ceil"))  # keeps a window that lies wholly in the padding
op(14, "MaxPool", IMAGE, **window(**EDGE, rounding_type="ceil_torch"), index_element_type="i64", axis=0)
op(
    8,
    "MaxPool",
    BATCH,
    **window(kernel=[2, 3], dilations=[2, 1], strides=[1, 2], rounding_type="floor"),
    index_element_type="i32",
    axis=2,
)
op(1, "MaxPool", (1, 4, 9), **window(1, kernel=[3], strides=[2], rounding_type="floor"))
op(
    1,
    "AvgPool",
    (1, 2, 4, 5, 6),
    **window(3, kernel=[2, 3, 2], strides=[2, 1, 2], rounding_type="floor"),
    **{"exclude-pad": True},
)
for exclude in (True, False):
    op(
        14,
        "AvgPool",
        (1, 2, 4, 6),
        **window(**EDGE | {"kernel": [3, 3]}, rounding_type="ceil_torch"),
        **{"exclude-pad": exclude},
    )
op(16, "AvgPool", IMAGE, **window(kernel=[2, 2], dilations=[2, 3], rounding_type="floor"), **{"exclude-pad": True})
op(8, "AdaptiveAvgPool", BATCH, given=[[2, 3]])
case("AdaptiveMaxPool", lambda x: ops.adaptive_max_pool(x, const([2, 1], "int32"), "i32").output(0), IMAGE)
op(8, "AdaptiveMaxPool", signed(BATCH).round(), given=[[3, 4]], index_element_type="i32")  # with ties
op(3, "ExtractImagePatches", BATCH, sizes=[2, 3], strides=[2, 1], rates=[1, 2], auto_pad="same_lower")
op(
    15,
    "Col2Im",
    (2, 12, 24),
    given=[[5, 8], [2, 3]],
    strides=[1, 2],
    dilations=[1, 1],
    pads_begin=[1, 1],
    pads_end=[1, 1],
)
