"""Cases for the rules that only make a model quicker. See cases/rules.py."""

import math

import numpy as np

from cases.rules import IMAGE, TOKENS, conv, declines, dense, fires, half_precision, per_channel, with_output
from mconv.converters.ncnn.passes import attention_masks, convolutions, fast_forms, thin_convolutions, volumes
from mconv.converters.onnx.passes import fast_forms as onnx_forms
from mconv.converters.onnx.passes.fast_forms import prelu_to_relus, preprocess_planes, softmax_by_planes
from mconv.ir import ops
from mconv.ir.ops.indexing import from_the_start
from mconv.passes.rules import activations, layer_inputs, layer_pairs, norms, simplify, slices, weights

ONE_IMAGE = (1, 4, 5, 7)


def features(b, x):
    """Six channels that no later op can be folded into."""
    return b.op(ops.Tanh, conv(b, x))


def second_conv(b, x, pad=0, group=1):
    window = {"strides": (1, 1), "dilations": (1, 1), "pads": ((pad, 0), (pad, 2 * pad))}
    return b.op(ops.Conv, x, b.weights(12, 6 // group, 2, 1), b.weights(12), group=group, **window)


def after(first, then):
    return lambda b, x: then(b, first(b, x))


# Activations


def ramp(b, x, high=6):
    return b.clip(b.add(x, 3), 0, high)


rule = activations.fuse_hard_sigmoid
fires(rule, "division", after(conv, lambda b, x: b.div(ramp(b, x), 6)), "Conv HardSigmoid")
fires(rule, "product", after(features, lambda b, x: b.mul(0.25, ramp(b, x, 4))), "Conv Tanh HardSigmoid")
declines(rule, "other height", after(conv, lambda b, x: b.div(ramp(b, x), 5)))
declines(rule, "on an input", lambda b, x: b.div(ramp(b, x), 6))

rule = activations.fuse_clipped_swish
fires(rule, "divided gate", after(conv, lambda b, x: b.mul(b.div(ramp(b, x), 6), x)), "Conv HardSwish")
fires(rule, "divided input", after(conv, lambda b, x: b.mul(b.div(x, 4), ramp(b, x, 4))), "Conv HardSwish")
fires(rule, "not divided", after(conv, lambda b, x: b.mul(x, ramp(b, x))), "Conv HardSwish Mul")
declines(rule, "exact input", lambda b, x: b.mul(x, ramp(b, x)))
declines(rule, "other gate", after(conv, lambda b, x: b.mul(x, ramp(b, b.op(ops.Neg, x)))))
declines(rule, "no top", after(conv, lambda b, x: b.mul(x, ramp(b, x, math.inf))))


def tanh_gelu(cube, weight=0.044715):
    def build(b, x):
        inner = b.mul(b.add(x, b.mul(cube(b, x), weight)), math.sqrt(2 / math.pi))
        return b.mul(b.mul(x, 0.5), b.add(b.op(ops.Tanh, inner), 1))

    return build


rule = activations.fuse_gelu
fires(rule, "tanh of a power", tanh_gelu(lambda b, x: b.apply(ops.Pow, x, 3)), "Gelu")
fires(rule, "tanh of products", tanh_gelu(lambda b, x: b.mul(x, b.mul(x, x))), "Gelu")
declines(rule, "tanh of a square", tanh_gelu(lambda b, x: b.mul(x, x)))
declines(rule, "tanh of another cubic", tanh_gelu(lambda b, x: b.apply(ops.Pow, x, 3), 0.045))

rule = activations.limit_to_clip
fires(rule, "floor", after(conv, lambda b, x: b.apply(ops.Max, -0.4, x)), "Conv Clip")
fires(rule, "floor of 0", after(conv, lambda b, x: b.apply(ops.Max, x, 0)), "Conv Relu")
fires(rule, "ceiling", after(conv, lambda b, x: b.apply(ops.Min, x, 0)), "Conv Clip")
fires(rule, "no limit", after(conv, lambda b, x: b.apply(ops.Min, x, math.inf)), "Conv")
declines(rule, "an input may be infinite", lambda b, x: b.apply(ops.Max, x, 0.5))

rule = activations.fuse_leaky_relu
fires(rule, "plain", lambda b, x: b.op(ops.Max, b.mul(0.2, x), x), "LeakyRelu")
declines(rule, "steep", lambda b, x: b.op(ops.Max, b.mul(1.2, x), x))


def two_relus(negate):
    return lambda b, x: b.add(b.op(ops.Relu, x), b.mul(b.weights(4, 1, 1), b.op(ops.Relu, negate(b, x))))


rule = activations.fuse_prelu
fires(rule, "negation", two_relus(lambda b, x: b.op(ops.Neg, x)), "PRelu")
fires(rule, "product", two_relus(lambda b, x: b.mul(x, -1)), "PRelu")
declines(rule, "other factor", two_relus(lambda b, x: b.mul(x, -2)))


def softmax(peak_axes, total_axes):
    def build(b, x):
        powers = b.op(ops.Exp, b.sub(x, b.reduce(ops.ReduceMax, x, peak_axes)))
        return b.div(powers, b.reduce(ops.ReduceSum, powers, total_axes))

    return build


rule = activations.fuse_softmax
fires(rule, "inner axis", softmax([1], [1]), "Softmax")
fires(rule, "other axis", softmax([1], [2]), "ReduceMax Sub Softmax")
declines(rule, "two axes", softmax([1, 2], [1, 2]))

# Simplifications

rule = simplify.expand_power
fires(rule, "cube", lambda b, x: b.apply(ops.Pow, x, 3), "Mul Mul")
fires(rule, "fourth", lambda b, x: b.apply(ops.Pow, x, 4), "Mul Mul")


def summed(shape):
    return lambda b, x: b.reshape(b.reduce(ops.ReduceSum, x, [1], keepdims=False), shape)


rule = simplify.keep_reduced_axes
fires(rule, "same place", summed((2, 1, 3, 5)), "ReduceSum")
declines(rule, "other place", summed((2, 3, 1, 5)))


def reduced_after_transpose(axes, keepdims=False):
    return lambda b, x: b.reduce(ops.ReduceMax, b.transpose(x, (0, 2, 3, 1)), axes, keepdims)


rule = simplify.reduce_before_transpose
fires(rule, "pixels", reduced_after_transpose([1, 2]), "ReduceMax")
fires(rule, "rows", reduced_after_transpose([1]), "ReduceMax Transpose")
declines(rule, "axes stay", reduced_after_transpose([1], keepdims=True))

# Slices

rule = slices.merge_slices
fires(rule, "one axis", lambda b, x: b.slice(b.slice(x, 3, 1, 5), 3, 1, 3), "Slice")
declines(rule, "two axes", lambda b, x: b.slice(b.slice(x, 3, 1, 5), 2, 1, 3))
declines(rule, "with a step", lambda b, x: b.slice(b.slice(x, 3, 0, 5, 2), 3, 1, 3))


def cut_conv(axis, start, stop):
    def build(b, x):
        window = {"strides": (2, 1), "dilations": (1, 2), "pads": ((2, 2), (3, 4))}
        return b.slice(b.op(ops.Conv, x, b.weights(6, 4, 2, 3), **window), axis, start, stop)

    return build


rule = slices.slice_to_smaller_pads
fires(rule, "both ends", cut_conv(3, 1, 4), "Conv")
declines(rule, "more than the pads", cut_conv(3, 4, 8))
declines(rule, "with a stride", cut_conv(2, 1, 3))
declines(rule, "channels", cut_conv(1, 1, 3))


def focus(*phases):
    def build(b, x):
        height, width = x.shape[2:]
        return b.concat([b.slice(b.slice(x, 2, row, height, 2), 3, column, width, 2) for row, column in phases], 1)

    return build


EVEN, COLUMNS_FIRST = (2, 3, 4, 6), ((0, 0), (1, 0), (0, 1), (1, 1))
rule = slices.fuse_space_to_depth
fires(rule, "rows first", focus((0, 0), (0, 1), (1, 0), (1, 1)), "SpaceToDepth", EVEN)
fires(rule, "columns first", focus(*COLUMNS_FIRST), "SpaceToDepth Gather", EVEN)
declines(rule, "a phase twice", focus((0, 0), (0, 1), (1, 0), (1, 0)), EVEN)

# Around layers with weights

rule = weights.invert_constant
fires(rule, "divisor", lambda b, x: b.div(conv(b, x), per_channel(b)), "Conv Mul")
fires(rule, "subtrahend", lambda b, x: b.sub(dense(b, x), b.weights(4)), "Linear Add", TOKENS)
declines(rule, "zero", lambda b, x: b.div(conv(b, x), 0))
declines(rule, "minuend", lambda b, x: b.sub(per_channel(b), conv(b, x)))

rule = weights.move_before_reshape
fires(rule, "bias", lambda b, x: b.add(b.reshape(conv(b, x), (2, 6, -1)), b.weights(6, 1)), "Conv Add Reshape")
fires(rule, "scale", lambda b, x: b.mul(b.reshape(dense(b, x), (6, 4)), b.weights(4)), "Linear Mul Reshape", TOKENS)
declines(rule, "channels move", lambda b, x: b.add(b.reshape(conv(b, x), (2, -1, 6)), b.weights(6)))
declines(rule, "along the pixels", lambda b, x: b.add(b.reshape(conv(b, x), (2, 6, -1)), b.weights(6)))


def flattened_dense(shape):
    return lambda b, x: b.reshape(dense(b, b.reshape(x, (6, 5))), shape)


rule = weights.drop_reshapes_around_linear
fires(rule, "restored", flattened_dense((2, 3, 4)), "Linear", TOKENS)
declines(rule, "other shape", flattened_dense((3, 2, 4)), TOKENS)

rule = layer_inputs.merge_factors
fires(rule, "two factors", after(features, lambda b, x: b.div(b.mul(x, 10), -2.3)), "Conv Tanh Mul")
fires(rule, "they cancel", after(features, lambda b, x: b.mul(b.div(x, 6), 6)), "Conv Tanh")
declines(rule, "may be an index", lambda b, x: b.div(b.mul(x, 10), 3))
declines(rule, "split for fp16", after(features, lambda b, x: b.mul(b.mul(x, 1000), 1000)))


def into_conv(op, operand, **settings):
    return after(features, lambda b, x: second_conv(b, b.apply(op, x, operand(b)), **settings))


def into_dense(op):
    return lambda b, x: b.op(ops.Linear, b.op(op, b.op(ops.Tanh, dense(b, x)), b.weights(4, low=0.5)), b.weights(3, 4))


def scale_into_half_precision(b, x):
    y = b.op(ops.Tanh, b.op(ops.Conv, x, b.weights(4, 4, 1, 1), strides=(1, 1), dilations=(1, 1), pads=((0, 0),) * 2))
    return conv(b, b.mul(y, 0.3), half_precision(b))


rule = layer_inputs.fold_input_scale
fires(rule, "padded", into_conv(ops.Mul, per_channel, pad=1), "Conv Tanh Conv")
fires(rule, "groups", into_conv(ops.Mul, per_channel, group=3), "Conv Tanh Conv")
fires(rule, "dense layer", into_dense(ops.Mul), "Linear Tanh Linear", TOKENS)
declines(rule, "weights would vanish in fp16", into_conv(ops.Mul, lambda b: 1 / 255))
declines(rule, "along the width", into_conv(ops.Mul, lambda b: b.weights(2, low=0.5)))
declines(rule, "fp16 weight", scale_into_half_precision)
declines(rule, "shared", with_output(after(features, lambda b, x: b.mul(x, 2)), lambda b, x, y: second_conv(b, y)))

rule = layer_inputs.fold_input_shift
fires(rule, "groups", into_conv(ops.Add, per_channel, group=2), "Conv Tanh Conv")
fires(rule, "dense layer", into_dense(ops.Add), "Linear Tanh Linear", TOKENS)
declines(rule, "padded", into_conv(ops.Add, per_channel, pad=1))
declines(rule, "the bias would cancel digits", into_conv(ops.Add, lambda b: -120))

rule = layer_inputs.fold_channel_order
fires(rule, "a cycle", lambda b, x: conv(b, b.gather(x, [1, 3, 0, 2], 1)), "Conv")
declines(rule, "a channel twice", lambda b, x: conv(b, b.gather(x, [1, 1, 0, 2], 1)))

# For ncnn


def affine_into_conv(factor, addend):
    return after(features, lambda b, x: second_conv(b, b.add(b.mul(x, factor), addend), pad=1))


def one_plus_exp(b, x, one=1):
    return b.add(one, b.op(ops.Exp, x))


rule = fast_forms.fuse_sigmoid
fires(rule, "reciprocal", lambda b, x: b.op(ops.Reciprocal, one_plus_exp(b, b.op(ops.Neg, x))), "Sigmoid")
fires(rule, "quotient", after(conv, lambda b, x: b.div(x, one_plus_exp(b, x))), "Conv Neg Sigmoid Mul")
declines(rule, "exact quotient", lambda b, x: b.div(x, one_plus_exp(b, x)))
declines(rule, "other addend", lambda b, x: b.op(ops.Reciprocal, one_plus_exp(b, x, 2)))
declines(rule, "as the dividend", lambda b, x: b.div(one_plus_exp(b, x), b.op(ops.Exp, x)))

rule = fast_forms.shift_to_pad_value
fires(rule, "with a factor", affine_into_conv(-0.6, 0.4), "Conv Tanh Pad Conv", ONE_IMAGE)
fires(rule, "alone", affine_into_conv(1, -0.7), "Conv Tanh Pad Conv", ONE_IMAGE)
declines(rule, "large shift", affine_into_conv(1, 100), ONE_IMAGE)
declines(rule, "per channel", into_conv(ops.Add, per_channel, pad=1), ONE_IMAGE)

rule = norms.affine_to_batch_norm
AFFINE = after(features, lambda b, x: b.add(b.mul(x, per_channel(b)), 0.3))
fires(rule, "one image", AFFINE, "Conv Tanh BatchNormalization", ONE_IMAGE)
declines(rule, "a batch", AFFINE, IMAGE)
declines(rule, "may be rounded next", lambda b, x: b.add(b.mul(x, b.weights(4, 1, 1)), 0.5), ONE_IMAGE)


def filter_bank(columns):
    """16 rows of 1024, with an entry in each row for each of `columns(row)`."""

    def build(b, x):
        places = np.concatenate([1024 * row + np.asarray(columns(row)) for row in range(16)])
        entries = b.full((16 * 1024,), 0), b.const(places, "int64"), b.weights(len(places))
        return b.op(ops.Linear, x, b.reshape(b.op(ops.ScatterElements, *entries, axis=0), (16, 1024)), b.weights(16))

    return build


rule = fast_forms.split_banded_matrix
BANDS = "Slice Linear " * 3 + "Concat Add"
fires(rule, "bands", filter_bank(lambda row: [9 * row + 5, 9 * row + 30]), BANDS, (3, 1024))
declines(rule, "spread out", filter_bank(lambda row: [row, 1000 - row]), (3, 1024))


def wrapped(table):
    def build(b, x):
        indices = b.gather(b.const(table, "int64"), b.cast(b.apply(ops.Greater, x, 0), "int64"), 0)
        return from_the_start(b, indices, 5)

    return build


rule = simplify.drop_index_wrapping
fires(rule, "from a table", wrapped([3, 0]), "Greater Cast Gather")
declines(rule, "a negative entry", wrapped([3, -1]))


# Two convolutions in a row


def widening(b, x, bias=True):
    window = {"strides": (2, 1), "dilations": (1, 2), "pads": ((1, 0), (2, 1))}
    return b.op(ops.Conv, x, b.weights(12, 4, 2, 2), b.weights(12) if bias else None, **window)


def pointwise(outputs, pad=0, stride=1, gain=1):
    window = {"strides": (stride, 1), "dilations": (1, 1), "pads": ((pad, 0), (0, 0))}
    return lambda b, x: b.op(ops.Conv, x, b.mul(b.weights(outputs, 12, 1, 1), gain), b.weights(outputs), **window)


def upsampling(kernel=(2, 2), strides=(2, 2), pad=0, bias=True):
    window = {"strides": strides, "dilations": (1, 1), "pads": ((pad, 0), (0, 0)), "output_padding": (0, 0)}
    return lambda b, x: b.op(ops.ConvTranspose, x, b.weights(12, 2, *kernel), b.weights(2) if bias else None, **window)


rule = layer_pairs.merge_pointwise
fires(rule, "narrowing", after(widening, pointwise(5)), "Conv")
fires(rule, "one bias", after(lambda b, x: widening(b, x, bias=False), pointwise(12)), "Conv")
declines(rule, "a bottleneck", after(widening, pointwise(64)))
declines(rule, "padded", after(widening, pointwise(5, pad=1)))
declines(rule, "strided", after(widening, pointwise(5, stride=2)))
declines(rule, "too small for fp16", after(widening, pointwise(5, gain=1e-4)))
declines(rule, "used twice", with_output(widening, lambda b, x, y: pointwise(5)(b, y)))

rule = layer_pairs.merge_upsampling
fires(rule, "twice as large", after(widening, upsampling()), "Conv DepthToSpace")
fires(rule, "three times", after(widening, upsampling((3, 3), (3, 3), bias=False)), "Conv DepthToSpace")
declines(rule, "overlapping", after(widening, upsampling((3, 3))))
declines(rule, "oblong", after(widening, upsampling((2, 1), (2, 1))))
declines(rule, "cropped", after(widening, upsampling(pad=1)))


def shuffled(mode):
    return after(widening, lambda b, x: b.op(ops.DepthToSpace, x, blocksize=2, mode=mode))


rule = layer_pairs.move_before_shuffle
for mode in ("CRD", "DCR"):
    fires(rule, mode, after(shuffled(mode), lambda b, x: b.add(x, b.weights(3, 1, 1))), "Conv Add DepthToSpace")
fires(rule, "a clip", after(shuffled("CRD"), lambda b, x: b.clip(x, -0.2, 0.3)), "Conv Clip DepthToSpace")
declines(rule, "a bias for each column", after(shuffled("CRD"), lambda b, x: b.add(x, b.weights(x.shape[3]))))


# Convolutions in ncnn

WIDE_IMAGE = (1, 16, 21, 26)


def dilated(dilations, pads=((1, 3), (2, 0)), outputs=20, stride=1):
    window = {"strides": (stride, 1), "dilations": dilations, "pads": pads}
    return lambda b, x: b.op(ops.Conv, x, b.mul(b.weights(outputs, 16, 3, 3), 0.1), b.weights(outputs), **window)


for rule in convolutions.remove_dilation, convolutions.remove_dilation_at_any_size:
    fires(
        rule,
        "rows",
        dilated((2, 1)),
        "Pad Reshape Reshape Reshape Conv Reshape Reshape Reshape Slice Slice",
        WIDE_IMAGE,
    )
    both = "Pad Reshape Transpose Reshape Conv Reshape Transpose Reshape Slice Slice"
    fires(rule, "both axes", dilated((3, 2)), both, (1, 16, 21, 27))
    declines(rule, "mostly borders", dilated((9, 9), ((9, 9), (9, 9))), WIDE_IMAGE)
    declines(rule, "few channels", dilated((2, 2), outputs=8), WIDE_IMAGE)
    declines(rule, "strided", dilated((2, 2), stride=2), (1, 16, 42, 26))
    declines(rule, "few pixels", dilated((2, 2)), (1, 16, 9, 14))


def thin(outputs, kernel):
    window = {"strides": (1, 1), "dilations": (1, 1), "pads": ((2, 0), (4, 2))}
    return lambda b, x: b.op(ops.Conv, x, b.weights(outputs, x.shape[1], *kernel), b.weights(outputs), **window)


rule = thin_convolutions.tile_large_kernel
fires(rule, "few outputs", thin(2, (5, 6)), "Conv Split Slice Slice Add Split Slice Slice Add", (1, 16, 37, 33))
fires(rule, "rows", thin(6, (3, 5)), "Conv Split Slice Slice Slice Add Add", (1, 5, 37, 33))
declines(rule, "full packs", thin(8, (5, 5)), (1, 8, 37, 33))
declines(rule, "a first layer", thin(16, (5, 6)), (1, 3, 37, 33))
declines(rule, "many on both sides", thin(16, (5, 6)), (1, 8, 37, 33))
declines(rule, "many zeros", thin(2, (7, 7)), (1, 136, 37, 37))
declines(rule, "few pixels", thin(2, (5, 6)), (1, 16, 17, 33))

rule = thin_convolutions.compute_blocks_of_pixels
fires(rule, "partial blocks", thin(2, (3, 3)), "Conv DepthToSpace Slice Slice", (1, 3, 129, 126))
declines(rule, "a full vector of inputs", thin(2, (3, 3)), (1, 8, 129, 126))
declines(rule, "few pixels", thin(2, (3, 3)), ONE_IMAGE)


def cropped_and_turned(b, x):
    return b.transpose(b.slice(x, 1, 1, 4), (0, 3, 1, 2))


rule = convolutions.activate_before_moving
MOVED = after(conv, cropped_and_turned)
fires(rule, "a leak", after(MOVED, lambda b, x: b.op(ops.LeakyRelu, x, alpha=0.3)), "Conv LeakyRelu Slice Transpose")
RECTIFIED = after(after(conv, lambda b, x: b.op(ops.Relu, x)), cropped_and_turned)
fires(rule, "a second limit", after(RECTIFIED, lambda b, x: b.clip(x, 0, 0.5)), "Conv Relu Clip Slice Transpose")
declines(rule, "used twice", with_output(MOVED, lambda b, x, y: b.op(ops.Relu, y)))
declines(rule, "no convolution", after(cropped_and_turned, lambda b, x: b.op(ops.Relu, x)))


def turned_twice(first, shape, second):
    return lambda b, x: b.transpose(b.reshape(b.transpose(x, first), shape), second)


rule = simplify.merge_transposes_past_ones
fires(rule, "dropped", turned_twice((3, 1, 0, 2), (5, 2, 3), (0, 2, 1)), "Reshape Transpose", (2, 1, 3, 5))
fires(rule, "added", turned_twice((2, 0, 1), (3, 1, 3, 3), (3, 1, 2, 0)), "Reshape Transpose", (3, 3, 3))
fires(rule, "cancelling", turned_twice((1, 0, 2), (3, 2, 1, 5), (1, 0, 2, 3)), "Reshape", TOKENS)
declines(rule, "merged axes", turned_twice((1, 0, 2), (3, 10), (1, 0)), TOKENS)


# Forms for onnxruntime


def as_planes(prepare):
    return lambda b, x: b.transpose(prepare(b, x), (0, 3, 1, 2))


def normalized_bgr(b, x):
    swapped = b.op(ops.Gather, x, b.const([2, 1, 0], "int64"), axis=3)
    return b.div(b.sub(swapped, b.weights(3)), b.weights(1, 1, 1, 3, low=1, high=2))


rule = preprocess_planes
fires(rule, "swap, mean and scale", as_planes(normalized_bgr), "Transpose Gather Sub Div", (2, 4, 5, 3))
declines(rule, "many channels", as_planes(lambda b, x: b.mul(x, b.weights(8))), (2, 4, 5, 8))
declines(rule, "a mean picture", as_planes(lambda b, x: b.sub(x, b.weights(4, 5, 3))), (2, 4, 5, 3))


def prelu(*shape):
    return lambda b, x: b.op(ops.PRelu, x, b.weights(*shape, low=-3, high=3))


rule = prelu_to_relus
fires(rule, "an image", prelu(3, 1, 1), "Mul Relu Relu Mul Add", (2, 3, 40, 50))
declines(rule, "a small image", prelu(3, 1, 1), (2, 3, 4, 5))
declines(rule, "a slope for each column", prelu(50), (2, 3, 40, 50))

rule = softmax_by_planes
fires(rule, "channels", lambda b, x: b.op(ops.Softmax, x, axis=1), "ReduceMax Sub Exp ReduceSum Div", (2, 3, 20, 30))
declines(rule, "short rows", lambda b, x: b.op(ops.Softmax, x, axis=2), (2, 3, 20, 30))


def expanded(op, shape=(2, 4, 3, 5)):
    return lambda b, x, y: b.op(op, b.expand(y, shape), x)


rule = simplify.drop_expand_before_broadcast
fires(rule, "divisor", lambda b, x, y: b.div(x, b.expand(y, IMAGE)), "Div", IMAGE, (2, 4, 3, 1))
fires(rule, "minuend", expanded(ops.Sub), "Sub", IMAGE, (1, 4, 1, 5))
declines(rule, "it gives the shape", expanded(ops.Add), (2, 4, 3, 1), (2, 4, 3, 1))


# Attention over windows

WINDOWS = [(3, 2, 5, 2), (3, 2, 2, 9), (3, 2, 9, 2)]
BIAS, SHIFT = (1, 2, 5, 9), (3, 1, 5, 9)


def shifted_windows(b, query, key, value, shift=None):
    scores = b.add(b.mul(b.op(ops.MatMul, query, key), 0.3), b.weights(*BIAS))
    if shift:
        scores = b.reshape(b.add(b.add(b.unsqueeze(scores, 0), shift), shift), scores.shape)
    return b.op(ops.MatMul, b.op(ops.Softmax, scores, axis=3), value)


def windows(mask):
    def build(b, query, key, value, *given):
        return b.op(ops.Attention, query, b.move_axis(key, -1, -2), value, mask(b, *given), scale=0.3)

    return build


rule = attention_masks.join_masks
fires(rule, "bias and shift", shifted_windows, "Add Unfolded Add Transpose Attention", *WINDOWS, SHIFT)
ONE_SENTENCE = [(1, 2, 5, 4), (1, 2, 4, 9), (1, 2, 9, 4), (1, 1, 1, 9)]
fires(rule, "bias and padding", shifted_windows, "Add Unfolded Add Transpose Attention", *ONE_SENTENCE)
declines(rule, "one mask", shifted_windows, *WINDOWS)
declines(rule, "few keys", shifted_windows, *WINDOWS[:2], (3, 2, 9, 4), SHIFT)

rule = attention_masks.split_heads
BY_HEAD = "Split Split Split Attention Attention Concat"
fires(rule, "bias", windows(lambda b: b.weights(*BIAS)), f"Transpose {BY_HEAD}", *WINDOWS)
fires(rule, "padding", windows(lambda b, mask: mask), f"Transpose {BY_HEAD}", *WINDOWS, (3, 1, 1, 9))
fires(
    rule,
    "both",
    windows(lambda b, shift: b.add(shift, b.weights(*BIAS))),
    f"Transpose Add Add {BY_HEAD}",
    *WINDOWS,
    SHIFT,
)
fires(rule, "few keys", windows(lambda b: b.weights(*BIAS)), "Transpose Unfolded Attention", *WINDOWS[:2], (3, 2, 9, 4))
declines(rule, "one mask for all", windows(lambda b: b.weights(5, 9)), *WINDOWS)


# Convolutions of volumes

VOLUME = (1, 8, 5, 6, 7)


def conv_3d(kernel, strides=(1, 1, 1), group=1, pads=((0, 0),) * 3, **window):
    op = ops.ConvTranspose if "output_padding" in window else ops.Conv
    channels = (8, 12) if op is ops.ConvTranspose else (12, 8 // group)
    window |= {"strides": strides, "dilations": (1, 1, 1), "pads": pads, "group": group}
    return lambda b, x: b.op(op, x, b.weights(*channels, *kernel), b.weights(12), **window)


for rule in volumes.convolve_slices, volumes.convolve_slices_at_any_size:
    fires(
        rule,
        "depth alone",
        conv_3d((3, 1, 1), (2, 1, 1), pads=((1, 2), (0, 0), (0, 0))),
        "Reshape Conv Reshape",
        VOLUME,
    )
    fires(
        rule,
        "dense",
        conv_3d((2, 3, 2)),
        "Slice Slice Concat Reshape Reshape Reshape Conv Reshape Slice Reshape Reshape",
        VOLUME,
    )
    fires(
        rule,
        "transposed",
        conv_3d((3, 2, 2), (2, 2, 1), output_padding=(1, 0, 0)),
        f"Pad Slice Slice Concat {'Reshape ' * 3}ConvTranspose {'Reshape ' * 4}Transpose Reshape Slice",
        VOLUME,
    )
    declines(rule, "groups", conv_3d((2, 3, 2), group=2), VOLUME)
    declines(rule, "little work", conv_3d((1, 1, 1)), (1, 8, 2, 3, 4))


# Slow kernels of onnxruntime

LARGE_IMAGE = (2, 3, 27, 30)


def mish_of_sigmoid(b, x):
    gate = b.op(ops.Sigmoid, x)
    share = b.mul(gate, b.sub(2, gate))
    return b.mul(x, b.div(share, b.sub(2, share)))


fires(activations.fuse_mish, "of a sigmoid", mish_of_sigmoid, "Mish")

rule = onnx_forms.mish_from_sigmoid
fires(rule, "large", lambda b, x: b.op(ops.Mish, b.mul(x, 9)), "Mul Sigmoid Sub Mul Sub Div Mul", LARGE_IMAGE)
declines(rule, "small", lambda b, x: b.op(ops.Mish, x))


def bicubic(down, across, **more):
    def build(b, x):
        sizes = (*x.shape[:2], x.shape[2] * down, x.shape[3] * across)
        return b.op(ops.Resize, x, sizes=sizes, mode="cubic", **{"coordinates": "half_pixel"} | more)

    return build


rule, BY_BLOCKS = onnx_forms.cubic_to_convolution, "Reshape Pad Conv DepthToSpace Reshape"
fires(rule, "twice", bicubic(2, 2), BY_BLOCKS, LARGE_IMAGE)
fires(rule, "three times", bicubic(3, 3, cubic_a=-0.5), BY_BLOCKS, LARGE_IMAGE)
declines(rule, "unequal factors", bicubic(2, 4), LARGE_IMAGE)
declines(rule, "aligned corners", bicubic(2, 2, coordinates="align_corners"), LARGE_IMAGE)
