"""Sampling."""

import itertools

from openvino import opset16 as ops

from cases.openvino.table import BATCH, IMAGE, TOKENS, case, op, size
from helpers.ir_models import make, weights
from helpers.runtimes import signed


def interpolation(mode, by="sizes", coordinates="half_pixel", rounding="round_prefer_floor", **changes):
    settings = {
        "mode": mode,
        "shape_calculation_mode": by,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": rounding,
    }
    return settings | {"antialias": False, "pads_begin": [0] * 4, "pads_end": [0] * 4, "cube_coeff": -0.75} | changes


for mode, coordinates, sizes in itertools.product(
    ("linear_onnx", "linear", "cubic", "nearest"),
    ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn"),
    ([9, 16], [3, 4]),
):
    op(11, "Interpolate", IMAGE, given=[sizes, [2, 3]], **interpolation(mode, coordinates=coordinates))
for rounding, scales in itertools.product(
    ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"), ([2.0, 4.0], [0.5, 1.5])
):
    op(11, "Interpolate", IMAGE, given=[scales, [2, 3]], **interpolation("nearest", "scales", "asymmetric", rounding))
for mode in ("linear_onnx", "cubic"):
    op(11, "Interpolate", BATCH, given=[[1.5, 1.5], [2, 3]], **interpolation(mode, "scales"))
for mode in ("linear_onnx", "linear", "bilinear_pillow", "bicubic_pillow"):
    op(11, "Interpolate", (1, 2, 11, 14), given=[[4, 5], [2, 3]], **interpolation(mode, antialias=True))
op(11, "Interpolate", (1, 2, 11, 14), given=[[15, 5], [2, 3]], **interpolation("bicubic_pillow", cube_coeff=-0.5))
op(11, "Interpolate", (1, 5, 7, 3), given=[[10, 9], [1, 2]], **interpolation("linear"))
op(
    11,
    "Interpolate",
    IMAGE,
    given=[[9, 9], [2, 3]],
    **interpolation("cubic", cube_coeff=-0.5, pads_begin=[0, 0, 1, 0], pads_end=[0, 0, 0, 2]),
)
op(
    11,
    "Interpolate",
    (1, 4, 7),
    given=[[12], [2]],
    **interpolation("linear_onnx", pads_begin=[0] * 3, pads_end=[0] * 3),
)
op(
    11,
    "Interpolate",
    (1, 2, 3, 4, 5),
    given=[[5, 6, 7], [2, 3, 4]],
    **interpolation("linear_onnx", pads_begin=[0] * 5, pads_end=[0] * 5),
)
op(4, "Interpolate", IMAGE, given=[[1, 4, 10, 21], [1.0, 1.0, 2.0, 3.0]], **interpolation("linear_onnx", "scales"))
op(4, "Interpolate", IMAGE, given=[[8, 9], [1.0, 1.0], [2, 3]], **interpolation("nearest"))
case(
    "resize like another",
    lambda x, y: ops.add(y, make(11, "Interpolate", x, size(y, [2, 3]), [2, 3], **interpolation("linear_onnx"))),
    IMAGE,
    (1, 4, 9, 12),
)
for mode, aligned, sizes in itertools.product(("nearest", "linear"), (True, False), ([9, 16], [3, 4])):
    op(
        1,
        "Interpolate",
        IMAGE,
        given=[sizes],
        mode=mode,
        axes=[2, 3],
        align_corners=aligned,
        antialias=False,
        pads_begin=[0],
        pads_end=[0],
    )
for mode, padding in itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")):
    op(
        9,
        "GridSample",
        BATCH,
        signed((2, 3, 6, 2), 1, -1.2, 1.2),
        mode=mode,
        padding_mode=padding,
        align_corners=padding == "border",
    )
for kind in ("NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR"):
    op(8, kind, signed((1, 12, 6, 1), 0, 0, 255))
op(8, "NV12toRGB", signed((1, 4, 6, 1), 0, 0, 255), signed((1, 2, 3, 2), 1, 0, 255))
for kind in ("DFT", "IDFT"):
    op(7, kind, (2, 5, 6, 2), given=[[1, 2]])
    op(7, kind, (2, 5, 6, 2), given=[[2, 0], [4, 3]])
op(9, "RDFT", TOKENS, given=[[1, 2]])
op(9, "IRDFT", (2, 5, 4, 2), given=[[1, 2]])
op(9, "IRDFT", (2, 5, 4, 2), given=[[2], [7]])
for transposed in (True, False):
    op(15, "STFT", (2, 40), given=[weights(6), 8, 3], transpose_frames=transposed)
