"""The faults of onnxruntime's CPU provider that the writer works around. Each has a test that shows it."""

from __future__ import annotations

from mconv.converters.profile import Quirk

WHERE_LACKS_TYPES = Quirk("where-lacks-types", "onnx", "Where has no kernel for bool and some narrow integers")
PAD_LACKS_TYPES = Quirk("pad-lacks-types", "onnx", "Pad has no kernel for 16-bit integers")
BLOCK_MOVES_LACK_TYPES = Quirk(
    "block-moves-lack-types", "onnx", "DepthToSpace and SpaceToDepth have no kernel for most integer types"
)
GEMM_LACKS_INTEGERS = Quirk("gemm-lacks-integers", "onnx", "Gemm has no kernel for integers")
LRN_IS_RESTRICTED = Quirk(
    "lrn-is-restricted", "onnx", "LRN refuses all but four axes, an odd size, and a positive alpha and beta"
)
SAME_PADS_IGNORE_DILATION = Quirk(
    "same-pads-ignore-dilation",
    "onnx",
    "with auto_pad=SAME_* and dilations, Conv is refused and MaxPool pads too little",
)
SAME_PADS_GO_NEGATIVE = Quirk(
    "same-pads-go-negative",
    "onnx",
    "with auto_pad=SAME_* and a stride above the kernel size, Conv shifts its windows and MaxPool is refused",
)
OUTPUT_PADDING_BELOW_STRIDE = Quirk(
    "output-padding-below-stride",
    "onnx",
    "ConvTranspose refuses an output_padding that reaches the stride, even if it is below the dilation",
)
OPTIMIZER_ROUNDS_WEIGHTS = Quirk(
    "optimizer-rounds-weights",
    "onnx",
    "the optimiser rounds float weights to 8 bits between a DequantizeLinear with one scale and a QuantizeLinear",
)
OPTIMIZER_REGROUPS_INTEGERS = Quirk(
    "optimizer-regroups-integers", "onnx", "the optimiser turns 1 / x * y into y / x for integers too"
)
POOL_PADS_BELOW_KERNEL = Quirk("pool-pads-below-kernel", "onnx", "pooling refuses a pad as large as its kernel")
RESIZE_IS_SPATIAL_ONLY = Quirk(
    "resize-is-spatial-only", "onnx", "a linear or cubic Resize refuses most axes other than those of an image"
)
RESIZE_COPIES_SAME_SHAPE = Quirk(
    "resize-copies-same-shape", "onnx", "Resize copies its input whenever the shape stays, whatever the scales"
)
