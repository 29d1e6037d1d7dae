"""The faults of OpenVINO's CPU plugin that the writer works around. Each has a test that shows it."""

from __future__ import annotations

from mconv.converters.profile import Quirk

INTEGERS_ARE_INT32 = Quirk(
    "integers-are-int32", "ir", "int64, uint32 and uint64 tensors are computed as signed 32-bit integers"
)
SIZES_ARE_NEVER_NEGATIVE = Quirk(
    "sizes-are-never-negative",
    "ir",
    "a number computed from a dynamic size is taken for 0 or more, so a Minimum or Maximum of it is folded away",
)
FUSED_DIVIDE_MISROUNDS = Quirk(
    "fused-divide-misrounds", "ir", "an integer Divide that is fused with its neighbours ignores its rounding mode"
)
FUSED_PRELU_MISREADS_SLOPE = Quirk(
    "fused-prelu-misreads-slope",
    "ir",
    "a PReLU is fused into a MatMul as if its slope went along the last axis, and the model is refused",
)
REDUCTION_MISREADS_CHANNELS = Quirk(
    "reduction-misreads-channels",
    "ir",
    "a constant per channel that is fused into a reduction of three axes goes along the wrong axis",
)
IDLE_LOOP_IS_STALE = Quirk(
    "idle-loop-is-stale", "ir", "a Loop that does not run gives what it collected on the call before"
)
DYNAMIC_SEQUENCE_IGNORES_LENGTHS = Quirk(
    "dynamic-sequence-ignores-lengths",
    "ir",
    "a recurrent layer with a dynamic batch or time axis runs past its lengths",
)
BODY_MISFUSES_FAKE_QUANTIZE = Quirk(
    "body-misfuses-fake-quantize",
    "ir",
    "in a loop, a product before a FakeQuantize takes the first channel's factor for all channels",
)
SHARED_CONVOLUTION_MISFUSES_BIAS = Quirk(
    "shared-convolution-misfuses-bias",
    "ir",
    "after a dynamic convolution with two users, a FakeQuantize takes the first channel's bias for all channels",
)
QUANTIZER_MISFUSES_CONSTANT = Quirk(
    "quantizer-misfuses-constant",
    "ir",
    "a dynamic FakeQuantize misreads a constant per channel in the arithmetic before it, "
    "if that comes first or meets an input of the model",
)
MATMUL_MISFUSES_CONSTANTS = Quirk(
    "matmul-misfuses-constants",
    "ir",
    "a MatMul takes in constants along another axis than a static last one, and the model is refused",
)
INFINITY_MOVES_INTO_WEIGHTS = Quirk(
    "infinity-moves-into-weights", "ir", "an infinite factor is folded into the weights before it, which gives NaN"
)
INT8_SUMS_SATURATE = Quirk(
    "int8-sums-saturate", "ir", "on x86 without VNNI, int8 kernels add two products in 16 bits, and saturate there"
)
SIGNED_INPUT_HALVES_WEIGHTS = Quirk(
    "signed-input-halves-weights",
    "ir",
    "on x86 without VNNI, a transposed or 3-D convolution of signed int8 drops the last bit of its weights",
)
TRANSPOSED_MISREADS_ZERO_POINT = Quirk(
    "transposed-misreads-zero-point",
    "ir",
    "the int8 transformations miscompute a transposed convolution whose weights have a zero point",
)
SLICE_BEFORE_GATHER_IS_DROPPED = Quirk(
    "slice-before-gather-is-dropped",
    "ir",
    "a Slice from 0 is dropped before a GatherElements, and the model is then refused for its shapes",
)
EMPTY_MATMUL_FAILS = Quirk(
    "empty-matmul-fails", "ir", "a MatMul that sums over an empty axis may be refused, or leave its output unset"
)
EMPTY_BLOCKS_FAIL = Quirk("empty-blocks-fail", "ir", "SpaceToDepth and DepthToSpace refuse an empty image")
NEGATIVE_PAD_CRASHES = Quirk(
    "negative-pad-crashes", "ir", "a Pad that crops more than the size of an axis corrupts memory"
)
DYNAMIC_TILE_IS_WRONG = Quirk(
    "dynamic-tile-is-wrong", "ir", "a Tile with dynamic sizes or repeats may misplace elements, or leave them unset"
)
BROADCAST_MIXES_LAYOUTS = Quirk(
    "broadcast-mixes-layouts", "ir", "a dynamic Broadcast of one pixel after a pooling may put the channels last"
)
UNSEEDED_NOISE_IS_SHARED = Quirk(
    "unseeded-noise-is-shared", "ir", "RandomUniform layers with the same inputs and no seeds give the same numbers"
)
SUBTRACTED_NOISE_IS_FROZEN = Quirk(
    "subtracted-noise-is-frozen", "ir", "noise of a fixed shape is drawn only once, at loading, if it is subtracted"
)
ZERO_MEANS_DEFAULT = Quirk("zero-means-default", "ir", "HardSigmoid and Selu take their default for a parameter of 0")
PAD_MISFUSES_INTO_DECONVOLUTION = Quirk(
    "pad-misfuses-into-deconvolution",
    "ir",
    "a Pad is taken off the pads of a transposed convolution, whatever its stride",
)
ALIGNED_NEAREST_MISSES_PIXEL = Quirk(
    "aligned-nearest-misses-pixel",
    "ir",
    "Interpolate rounds its step with align_corners, and so may take the wrong pixel",
)
ABS_SINKS_INTO_CONCAT = Quirk(
    "abs-sinks-into-concat", "ir", "an Abs of joined vectors is moved before the Concat, for its other users too"
)
STRIDE_MOVES_PAST_PADS = Quirk(
    "stride-moves-past-pads", "ir", "the stride of a 1x1 convolution is moved to the layer before it, whatever its pads"
)
ACTIVATION_MOVES_BEFORE_MAX_POOL = Quirk(
    "activation-moves-before-max-pool",
    "ir",
    "an activation after a MaxPool is fused into the convolution before it, even one such as Swish that also falls",
)
SOFTPLUS_GOES_NEGATIVE = Quirk("softplus-goes-negative", "ir", "SoftPlus gives -2e-6 for some inputs below -17")
LRN_NEEDS_STATIC_CHANNELS = Quirk(
    "lrn-needs-static-channels", "ir", "LRN with a dynamic number of channels finds no kernel at some sizes"
)
BRANCH_RESULT_GETS_LOST = Quirk(
    "branch-result-gets-lost", "ir", "a dynamic result of an If is lost when the memory for later layers has to grow"
)
PADDED_POINTWISE_CRASHES = Quirk(
    "padded-pointwise-crashes",
    "ir",
    "a 1-D convolution with a kernel of 1 and unequal pads may crash if dynamic",
)
SINGLE_COLUMN_IS_WRONG = Quirk(
    "single-column-is-wrong", "ir", "a convolution of one channel with strides (1, n) is wrong if it gives one column"
)
COLUMN_IS_MISSLICED = Quirk(
    "column-is-missliced", "ir", "a Slice is wrong after a dynamic transposed convolution with one channel and column"
)
CHANNEL_ORDER_IS_INVERTED = Quirk(
    "channel-order-is-inverted",
    "ir",
    "a new order of channels is moved into a later convolution, but not inverted",
)
DIVISION_IS_APPROXIMATE = Quirk(
    "division-is-approximate", "ir", "Divide multiplies by a reciprocal, so that 41 / 41 may be below 1"
)
SCALAR_LOSES_AXES = Quirk(
    "scalar-loses-axes", "ir", "after a Transpose, a constant of one element does not add its axes to the result"
)
BOOLEAN_CAST_NEEDS_ONE_OUTPUT = Quirk(
    "boolean-cast-needs-one-output", "ir", "a Convert to boolean is refused after a layer with several outputs"
)
REDUCTION_MOVES_NEW_AXIS = Quirk(
    "reduction-moves-new-axis", "ir", "an axis that a Reshape adds is misplaced by a reduction that keeps its axes"
)
EMPTY_BROADCAST_IS_DROPPED = Quirk(
    "empty-broadcast-is-dropped", "ir", "a Broadcast from 1 to 0 elements gives 1 if arithmetic with a number follows"
)
MATMUL_NEEDS_EQUAL_STACKS = Quirk(
    "matmul-needs-equal-stacks", "ir", "a dynamic matrix times a stack of constant ones may find no kernel"
)
LRN_TRUNCATES_BIAS = Quirk("lrn-truncates-bias", "ir", "LRN drops the fraction of its bias")
NMS_SUPPRESSES_AT_THRESHOLD = Quirk(
    "nms-suppresses-at-threshold", "ir", "NonMaxSuppression also drops a box whose IoU equals the threshold"
)
REGIONS_NEED_STATIC_WIDTH = Quirk(
    "regions-need-static-width", "ir", "ROIAlign and ROIPooling refuse regions whose last size is dynamic"
)
INTERPOLATE_IS_SPATIAL_ONLY = Quirk(
    "interpolate-is-spatial-only", "ir", "Interpolate refuses some sets of axes that include the batch or the channels"
)
INTERPOLATE_COPIES_SAME_SHAPE = Quirk(
    "interpolate-copies-same-shape", "ir", "Interpolate copies its input whenever the shape stays, whatever the scales"
)
GREATER_HOLDS_FOR_NAN = Quirk("greater-holds-for-nan", "ir", "Greater and GreaterEqual are true for NaN")
FUSED_NAN_TEST_HOLDS = Quirk("fused-nan-test-holds", "ir", "IsNaN after a LogSoftmax is true for every number")
NAN_BECOMES_FALSE = Quirk("nan-becomes-false", "ir", "a Convert to boolean that is fused gives false for NaN")
SOFTMAX_IGNORES_LOST_AXIS = Quirk(
    "softmax-ignores-lost-axis", "ir", "a quotient of Exp and its sum becomes a Softmax even if the sum drops its axis"
)
SHUFFLED_BATCH_FAILS = Quirk(
    "shuffled-batch-fails", "ir", "a shuffle of a dynamic first axis by constant Reshapes does not compile"
)
TRUTH_OF_A_SIZE_IS_THE_SIZE = Quirk(
    "truth-of-a-size-is-the-size", "ir", "a size that is converted to boolean and back keeps its value as a bound"
)
NORM_CANNOT_WIDEN = Quirk(
    "norm-cannot-widen", "ir", "MVN takes in the factors for several channels, and fails if its input has only one"
)
ZERO_KEEPS_ITS_SIGN = Quirk("zero-keeps-its-sign", "ir", "Abs leaves -0 as it is, so a quotient by it is -infinity")
VECTOR_PRODUCT_GAINS_AXIS = Quirk(
    "vector-product-gains-axis", "ir", "the int8 transformations give a vector times a matrix a first axis of 1"
)
