"""The faults of ncnn's runtime that the writer works around. Each has a test that shows it.

Releases are numbered as ncnn's Python package is. The fixed faults still count, since applications keep the
release that they were built with.
"""

from __future__ import annotations

from mconv.converters.profile import Quirk

DIVISION_IS_APPROXIMATE = Quirk(
    "division-is-approximate", "ncnn", "BinaryOp divides by an estimated reciprocal, so that 7 / 7 may be below 1"
)
FUNCTIONS_MISS_WHOLE_RESULTS = Quirk(
    "functions-miss-whole-results", "ncnn", "exp, log and pow are approximate even where the result is a whole number"
)
POW_NEEDS_POSITIVE_BASE = Quirk(
    "pow-needs-positive-base", "ncnn", "BinaryOp's pow gives 2.4e38 for a base of 0 or less"
)
INFINITIES_GET_LOST = Quirk(
    "infinities-get-lost",
    "ncnn",
    "vector kernels give NaN for log(0), 1/0, 1/inf and atan(inf), and exp is finite",
)
THRESHOLD_PASSES_NAN = Quirk("threshold-passes-nan", "ncnn", "on Windows, Threshold gives 1 for NaN")
SINE_LEAVES_ITS_RANGE = Quirk("sine-leaves-its-range", "ncnn", "sin and cos grow without bound for inputs above 10^7")
ROI_POOLING_MISSES_EDGES = Quirk(
    "roi-pooling-misses-edges", "ncnn", "on x86, ROIPooling may start a bin a pixel early if the bins' size is whole"
)
HARD_SIGMOID_MUST_RISE = Quirk(
    "hard-sigmoid-must-rise", "ncnn", "HardSigmoid and HardSwish are wrong in some elements unless alpha is positive"
)
SAME_PADS_GO_NEGATIVE = Quirk(
    "same-pads-go-negative", "ncnn", "a SAME pad mode shifts an axis on which the kernel is smaller than the stride"
)
SOFTPLUS_OVERFLOWS = Quirk("softplus-overflows", "ncnn", "Softplus gives infinity for inputs above 88")
LOG_SUM_EXP_OVERFLOWS = Quirk(
    "log-sum-exp-overflows", "ncnn", "Reduction's LogSumExp gives infinity for inputs above 88"
)
RESHAPE_COPIES_PACKED_CHANNELS = Quirk(
    "reshape-copies-packed-channels",
    "ncnn",
    "a Reshape from four axes to three with c=0 copies the packed number of channels, not the real one",
)
AVERAGE_COUNTS_SAME_PADS = Quirk(
    "average-counts-same-pads", "ncnn", "average Pooling counts the pads of a SAME pad mode, even when told not to"
)
NEAREST_MISSES_PIXEL = Quirk(
    "nearest-misses-pixel", "ncnn", "Interp's nearest mode rounds its step to float32, and so may take the wrong pixel"
)
GRID_SAMPLE_REFLECTS_ONCE = Quirk(
    "grid-sample-reflects-once", "ncnn", "GridSample reflects only once, and gives 0 for positions further outside"
)
GRID_SAMPLE_ROUNDS_HALF_UP = Quirk(
    "grid-sample-rounds-half-up", "ncnn", "GridSample's nearest mode rounds a half up, where PyTorch's rounds to even"
)
DETECTION_SKIPS_DECODING = Quirk(
    "detection-skips-decoding",
    "ncnn",
    "DetectionOutput leaves a box with a high background score undecoded, but still reports it for other classes",
)
INT8_PAD_SPILLS_SIGN = Quirk(
    "int8-pad-spills-sign", "ncnn", "on x86, a negative pad value of int8 data becomes -1 in seven of eight channels"
)
INT8_WINOGRAD_OVERFLOWS = Quirk(
    "int8-winograd-overflows", "ncnn", "an int8 convolution by Winograd's method wraps around on sums above 2^31 / 576"
)
INTERP_ROUNDS_COORDINATES = Quirk(
    "interp-rounds-coordinates",
    "ncnn",
    "on Vulkan, Interp computes coordinates in fp16, and so takes other pixels, even on an axis that is not resized",
)
PERMUTE_MISREADS_ODD_AREAS = Quirk(
    "permute-misreads-odd-areas", "ncnn", "on Vulkan, Permute is wrong within packed channels whose area is odd"
)
INTERP_READS_BEFORE_ONE_PIXEL = Quirk(
    "interp-reads-before-one-pixel", "ncnn", "on an axis of 1, a linear Interp reads before its blob, and may give NaN"
)

TILE_IGNORES_DEPTH = Quirk(
    "tile-ignores-depth", "ncnn", "Tile returns its input when only d is repeated", fixed_in=(1, 0, 20260114)
)
STRING_NEEDS_COMMA = Quirk(
    "string-needs-comma", "ncnn", "a quoted param without a comma is misread", fixed_in=(1, 0, 20260114)
)
ELEMENTWISE_IGNORES_DEPTH = Quirk(
    "elementwise-ignores-depth",
    "ncnn",
    "some element-wise layers work on only the first depth slice of a blob with four axes",
    fixed_in=(1, 0, 20260526),
)
PRELU_SKIPS_VOLUMES = Quirk(
    "prelu-skips-volumes", "ncnn", "PReLU returns a blob with four axes unchanged", fixed_in=(1, 0, 20260526)
)
LAYER_NORM_SKIPS_VOLUMES = Quirk(
    "layer-norm-skips-volumes",
    "ncnn",
    "LayerNorm and RMSNorm return a blob with four axes unchanged",
    fixed_in=(1, 0, 20260526),
)
ALIGNED_INTERP_DIVIDES_BY_ZERO = Quirk(
    "aligned-interp-divides-by-zero",
    "ncnn",
    "Interp with align_corner divides by 0 for an output size of 1, and may give NaN",
    fixed_in=(1, 0, 20261020),
)
LONG_FRACTION_OVERFLOWS = Quirk(
    "long-fraction-overflows",
    "ncnn",
    "a param with ten or more digits after the point is read as another number",
    fixed_in=(1, 0, 20261020),
)
PACKED_CROSS_CACHE_CRASHES = Quirk(
    "packed-cross-cache-crashes",
    "ncnn",
    "MultiHeadAttention across two sequences crashes on a filled cache if its heads are a multiple of 4",
)
DEPTHWISE_MISREADS_A_ROW = Quirk(
    "depthwise-misreads-a-row",
    "ncnn",
    "on ARM in fp16, a 3 x 3 depthwise convolution with a stride of 2 is wrong in one column at half of all widths",
)
GROUP_NORM_FAILS_ON_LARGE_AREAS = Quirk(
    "group-norm-fails-on-large-areas", "ncnn", "on Mesa's Vulkan, GroupNorm is wrong for an image of 400 x 400 pixels"
)
