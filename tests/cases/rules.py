"""For each rewrite rule, graphs on which it fires and graphs on which it must not."""

import math
from dataclasses import dataclass

import numpy as np

from helpers.runtimes import signed, whole
from mconv.converters.ncnn.passes import fp16_forms
from mconv.ir import ops
from mconv.passes.rules import activations, attention, norms, quantization, simplify, weights

IMAGE, TOKENS = (2, 4, 3, 5), (2, 3, 5)


@dataclass
class Case:
    """`result` is the ops that the rule leaves, or None if it must not fire."""

    rule: object
    name: str
    build: object
    inputs: tuple
    result: str | None


CASES = []


def fires(rule, name, build, result, *inputs):
    CASES.append(Case(rule, name, build, inputs or (IMAGE,), result))


def declines(rule, name, build, *inputs):
    CASES.append(Case(rule, name, build, inputs or (IMAGE,), None))


def with_output(first, then):
    """The result of `first` is an output too."""

    def build(b, x):
        inner = first(b, x)
        return [then(b, x, inner), inner]

    return build


# Activations


def hard_sigmoid(b, x):
    return b.op(ops.HardSigmoid, x, alpha=0.3, beta=0.4)


def gelu_gate(b, x, divisor=2**0.5):
    return b.add(b.op(ops.Erf, b.div(x, divisor)), 1)


rule = activations.fuse_swish
fires(rule, "gate last", lambda b, x: b.mul(x, b.op(ops.Sigmoid, x)), "Swish")
fires(rule, "gate first", lambda b, x: b.mul(b.op(ops.Sigmoid, x), x), "Swish")
declines(rule, "other gate", lambda b, x, y: b.mul(x, b.op(ops.Sigmoid, y)), IMAGE, IMAGE)
declines(rule, "shared gate", with_output(lambda b, x: b.op(ops.Sigmoid, x), lambda b, x, gate: b.mul(x, gate)))

rule = activations.fuse_hard_swish
fires(rule, "own slope", lambda b, x: b.mul(hard_sigmoid(b, x), x), "HardSwish")
declines(rule, "other gate", lambda b, x: b.mul(x, hard_sigmoid(b, b.op(ops.Neg, x))))

rule = activations.fuse_mish
fires(rule, "plain", lambda b, x: b.mul(x, b.op(ops.Tanh, b.op(ops.Softplus, x))), "Mish")
declines(rule, "no softplus", lambda b, x: b.mul(x, b.op(ops.Tanh, x)))

rule = activations.fuse_gelu
fires(rule, "half first", lambda b, x: b.mul(b.mul(x, 0.5), gelu_gate(b, x)), "Gelu")
fires(rule, "half last", lambda b, x: b.mul(b.mul(x, gelu_gate(b, x)), 0.5), "Gelu")
fires(rule, "half in the gate", lambda b, x: b.mul(b.div(gelu_gate(b, x), 2), x), "Gelu")
declines(rule, "no half", lambda b, x: b.mul(x, gelu_gate(b, x)))
declines(rule, "other width", lambda b, x: b.mul(b.mul(x, 0.5), gelu_gate(b, x, 1.41)))

rule = activations.prelu_to_leaky_relu
fires(rule, "one slope", lambda b, x: b.apply(ops.PRelu, x, np.full((4, 1, 1), -0.3)), "LeakyRelu")
declines(rule, "many slopes", lambda b, x: b.op(ops.PRelu, x, b.weights(4, 1, 1)))
declines(rule, "wider slope", lambda b, x: b.apply(ops.PRelu, x, np.full((2, 3), 0.3)), (3,))

# Attention

QKV = (2, 3, 4), (2, 4, 5), (2, 5, 6)  # the keys are transposed
MASK = signed((3, 5))
MASK_WITH_EMPTY_ROW = np.where([[0] * 5, [1] * 5, [0, 1, 0, 0, 1]], -np.inf, MASK).astype("float32")


def attend(axis=2, nan_becomes=None, gives_weights=False):
    def build(b, query, key, value, mask=None):
        scores = b.div(b.op(ops.MatMul, query, key), -1.5)
        softmax = b.op(ops.Softmax, b.add(mask, scores) if mask else scores, axis=axis)
        if nan_becomes is not None:
            softmax = b.where(b.op(ops.IsNaN, softmax), nan_becomes, softmax)
        y = b.op(ops.MatMul, softmax, value)
        return [y, softmax] if gives_weights else y

    return build


def scaled_attention(b, query, key, value):
    key = b.transpose(b.div(key, -3), (0, 2, 1))
    return b.op(ops.Attention, b.mul(query, 0.7), key, value, scale=2.0)


def attention_with_scaled_features(b, query, key, value):
    return b.op(ops.Attention, b.mul(query, b.weights(4)), b.transpose(key, (0, 2, 1)), value, scale=2.0)


rule = attention.fuse_attention
fires(rule, "no mask", attend(), "Transpose Attention", *QKV)
fires(rule, "mask", attend(), "Transpose Attention", *QKV, MASK)
declines(rule, "softmax over queries", attend(axis=1), *QKV)
declines(rule, "weights are an output", attend(gives_weights=True), *QKV)
declines(rule, "mask adds queries", attend(), (2, 1, 4), *QKV[1:], MASK)

rule = attention.fuse_guarded_attention
fires(rule, "no mask", attend(nan_becomes=0), "Transpose Attention", *QKV)
GUARDED = "Transpose GreaterOrEqual Cast ReduceMax Clip Attention Mul"
fires(rule, "a query sees no key", attend(nan_becomes=0), GUARDED, *QKV, MASK_WITH_EMPTY_ROW)
declines(rule, "other guard", attend(nan_becomes=0.2), *QKV)

rule = attention.fold_attention_scales
fires(rule, "before and after a transpose", scaled_attention, "Transpose Attention", *QKV)
declines(rule, "no scalar", attention_with_scaled_features, *QKV)

# Weights


def conv(b, x, weight=None, bias=None):
    window = {"strides": (1, 2), "dilations": (1, 1), "pads": ((0, 1), (1, 0))}
    return b.op(ops.Conv, x, weight or b.weights(6, 4, 2, 3), bias or b.weights(6), **window)


def dense(b, x):
    return b.op(ops.Linear, x, b.weights(4, 5))


def per_channel(b):
    return b.weights(6, 1, 1, low=-2, high=-0.5)


def batch_norm(b, x, mean=None):
    channels = x.shape[1]
    scale, bias, variance = b.weights(channels), b.weights(channels), b.weights(channels, low=0.5)
    return b.op(ops.BatchNormalization, x, scale, bias, mean or b.weights(channels), variance, epsilon=0.1)


def scale_of_shared_weight(b, x):
    weight = b.weights(6, 4, 2, 3)
    return [b.mul(conv(b, x, weight), per_channel(b)), conv(b, x, weight)]


def half_precision(b):
    return b.const(b.weights(6, 4, 2, 3).const.astype("float16").astype("float32"))


rule = weights.matmul_to_linear
fires(rule, "matrix", lambda b, x: b.op(ops.MatMul, x, b.weights(5, 4)), "Linear", TOKENS)
fires(rule, "more axes", lambda b, x: b.op(ops.MatMul, x, b.weights(1, 1, 5, 4)), "Linear Reshape", TOKENS)
declines(rule, "stack of matrices", lambda b, x: b.op(ops.MatMul, x, b.weights(2, 5, 4)), TOKENS)
declines(rule, "constant first", lambda b, x: b.op(ops.MatMul, b.weights(4, 3), x), TOKENS)

rule = weights.fold_bias
fires(rule, "convolution", lambda b, x: b.add(per_channel(b), conv(b, x)), "Conv")
fires(rule, "dense layer", lambda b, x: b.add(dense(b, x), b.weights(4)), "Linear", TOKENS)
declines(rule, "along the width", lambda b, x: b.add(conv(b, x), b.weights(2)))
declines(rule, "computed bias", lambda b, x, bias: b.add(conv(b, x, bias=bias), per_channel(b)), IMAGE, (6,))
declines(rule, "shared result", with_output(conv, lambda b, x, y: b.add(y, per_channel(b))))

rule = weights.fold_scale
fires(rule, "convolution", lambda b, x: b.mul(conv(b, x), per_channel(b)), "Conv")
fires(rule, "dense layer", lambda b, x: b.mul(-0.5, dense(b, x)), "Linear", TOKENS)
declines(rule, "shared weight", scale_of_shared_weight)
declines(rule, "fp16 weight", lambda b, x: b.mul(conv(b, x, half_precision(b)), per_channel(b)))

rule = weights.fold_bias_past_scale
fires(rule, "fp16 weight", lambda b, x: b.add(b.mul(conv(b, x, half_precision(b)), -0.7), per_channel(b)), "Conv Mul")
fires(rule, "plain", lambda b, x: b.add(b.mul(conv(b, x), per_channel(b)), per_channel(b)), "Conv Mul")
declines(rule, "tiny scale", lambda b, x: b.add(b.mul(conv(b, x), 1e-5), per_channel(b)))
declines(rule, "zero by zero", lambda b, x: b.apply(ops.Add, b.mul(conv(b, x), 0), 0))

rule = weights.fold_batch_norm
fires(rule, "convolution", lambda b, x: batch_norm(b, conv(b, x)), "Conv")
fires(rule, "dense layer", lambda b, x: batch_norm(b, dense(b, x)), "Linear", (3, 5))
declines(rule, "along the tokens", lambda b, x: batch_norm(b, dense(b, x)), TOKENS)
declines(rule, "computed mean", lambda b, x, mean: batch_norm(b, conv(b, x), mean), IMAGE, (6,))

rule = weights.fold_pad
fires(rule, "zeros", lambda b, x: conv(b, b.pad(x, [(1, 2), (0, 3)])), "Conv")
declines(rule, "other value", lambda b, x: conv(b, b.pad(x, [(1, 2), (0, 3)], value=-1.0)))
declines(rule, "reflection", lambda b, x: conv(b, b.pad(x, [(1, 2), (0, 3)], "reflect")))
declines(rule, "channels", lambda b, x: conv(b, b.pad(x, [(1, 0), (0, 0), (0, 0)])), (2, 3, 3, 5))

# Normalisations


def divide_by_rms(b, x, axes, epsilon=0.1):
    return b.div(x, b.op(ops.Sqrt, b.add(b.reduce(ops.ReduceMean, b.mul(x, x), axes), epsilon)))


def center(b, x, axes):
    return b.sub(x, b.reduce(ops.ReduceMean, x, axes))


def layer_norm(b, x, axis, *weights):
    return b.op(ops.LayerNormalization, x, *weights, axis=axis, epsilon=0.1)


def group_norm(b, x, groups=2):
    return b.op(ops.GroupNormalization, x, groups=groups, epsilon=0.1)


def grouped(normalize, groups=2):
    return lambda b, x: b.reshape(normalize(b, b.reshape(x, (2, groups, -1))), x.shape)


rule = norms.fuse_layer_norm
fires(rule, "two axes", lambda b, x: divide_by_rms(b, center(b, x, [2, 3]), [2, 3]), "LayerNormalization")
declines(rule, "other axes", lambda b, x: divide_by_rms(b, center(b, x, [3]), [2, 3]))
declines(rule, "channels", lambda b, x: divide_by_rms(b, center(b, x, [1]), [1]))

rule = norms.fuse_rms_norm
fires(rule, "epsilon", lambda b, x: divide_by_rms(b, x, [3]), "RMSNormalization")
fires(rule, "no epsilon", lambda b, x: divide_by_rms(b, x, [2, 3], 0), "RMSNormalization")
declines(rule, "channels", lambda b, x: divide_by_rms(b, x, [1]))
declines(rule, "many epsilons", lambda b, x: divide_by_rms(b, x, [3], b.weights(3, 1, low=0.1)))

rule = norms.fuse_group_norm
fires(rule, "from a layer norm", grouped(lambda b, x: layer_norm(b, x, 2)), "GroupNormalization")
fires(rule, "from an instance norm", grouped(group_norm), "GroupNormalization")
declines(rule, "groups cut channels", grouped(lambda b, x: layer_norm(b, x, 2), groups=3))
declines(rule, "over all groups", grouped(lambda b, x: layer_norm(b, x, 1)))
declines(rule, "with a scale", grouped(lambda b, x: layer_norm(b, x, 2, b.weights(30))))

rule = norms.fold_norm_scale
fires(rule, "layer norm", lambda b, x: b.mul(layer_norm(b, x, 3), b.weights(1, 5)), "LayerNormalization")
fires(rule, "instance norm", lambda b, x: b.mul(layer_norm(b, x, 2), b.weights(4, 1, 1)), "GroupNormalization")
fires(rule, "group norm", lambda b, x: b.mul(b.weights(4, 1, 1), group_norm(b, x)), "GroupNormalization")
declines(rule, "after a bias", lambda b, x: b.mul(layer_norm(b, x, 3, None, b.weights(5)), b.weights(5)))
declines(rule, "other axis", lambda b, x: b.mul(layer_norm(b, x, 3), b.weights(3, 1)))

rule = norms.fold_norm_bias
fires(rule, "after a scale", lambda b, x: b.add(layer_norm(b, x, 3, b.weights(5)), b.weights(5)), "LayerNormalization")
fires(rule, "group norm", lambda b, x: b.add(group_norm(b, x), b.weights(4, 1, 1)), "GroupNormalization")
declines(rule, "rms norm", lambda b, x: b.add(b.op(ops.RMSNormalization, x, axis=3, epsilon=0.1), b.weights(5)))
declines(rule, "mixed axes", lambda b, x: b.add(layer_norm(b, x, 2, b.weights(3, 5)), b.weights(4, 1, 1)))

# Simplifications


def two_transposes(second):
    return lambda b, x: [b.op(ops.Neg, b.transpose(x, perm)) for perm in ((0, 2, 1, 3), second)]


def row_maximum_is(number):
    return lambda b, x: b.apply(ops.Equal, b.reduce(ops.ReduceMax, x, [1]), number)


def shuffle(split, perm, shape=(1, 2, 6, 10)):
    return lambda b, x: b.reshape(b.transpose(b.reshape(x, split), perm), shape)


rule = simplify.drop_identity_reshape
fires(rule, "same shape", lambda b, x: b.op(ops.Neg, b.op(ops.Reshape, x, shape=IMAGE)), "Neg")
declines(rule, "other shape", lambda b, x: b.reshape(x, (4, 2, 3, 5)))

rule = simplify.merge_reshapes
fires(rule, "two", lambda b, x: b.reshape(b.reshape(x, (8, 15)), (6, 20)), "Reshape")
declines(rule, "transpose between", lambda b, x: b.reshape(b.transpose(b.reshape(x, (8, 15)), (1, 0)), (6, 20)))

rule = simplify.merge_transposes
fires(rule, "two", lambda b, x: b.transpose(b.transpose(x, (1, 2, 0, 3)), (0, 3, 1, 2)), "Transpose")
declines(rule, "one", lambda b, x: b.transpose(b.op(ops.Neg, x), (0, 3, 1, 2)))

rule = simplify.share_transposes
fires(rule, "same order", two_transposes((0, 2, 1, 3)), "Transpose Neg Neg")
declines(rule, "other order", two_transposes((0, 1, 3, 2)))

rule = simplify.merge_casts
fires(rule, "lossless", lambda b, x: b.cast(b.cast(x, "int64"), "float32"), "Cast", whole(TOKENS, -9, 9))
declines(rule, "truncation", lambda b, x: b.cast(b.cast(x, "int32"), "float32"))

rule = simplify.drop_neutral_operand
fires(rule, "0 + x - 0", lambda b, x: b.op(ops.Neg, b.apply(ops.Sub, b.apply(ops.Add, 0, x), 0)), "Neg")
fires(rule, "1 * x / 1", lambda b, x: b.op(ops.Neg, b.apply(ops.Div, b.apply(ops.Mul, 1, x), 1)), "Neg")
declines(rule, "0 - x", lambda b, x: b.apply(ops.Sub, 0, x))
declines(rule, "1 / x", lambda b, x: b.apply(ops.Div, 1, x))
declines(rule, "broadcast", lambda b, x: b.apply(ops.Add, x, np.zeros((2, 3))), (3,))

rule = simplify.merge_clips
fires(rule, "relu", lambda b, x: b.clip(b.op(ops.Relu, x), -0.5, 1.5), "Clip")
fires(rule, "clip", lambda b, x: b.clip(b.clip(x, -1.0, 0.5), -0.5, 1.5), "Clip")
declines(rule, "ranges apart", lambda b, x: b.clip(b.clip(x, -1.0, -0.5), 0.5, 1.5))

rule = simplify.expand_power
POSITIVE = signed(TOKENS, low=0.5)
fires(rule, "square", lambda b, x: b.apply(ops.Pow, x, 2), "Mul")
fires(rule, "one", lambda b, x: b.op(ops.Neg, b.apply(ops.Pow, x, 1)), "Neg")
fires(rule, "inverse", lambda b, x: b.apply(ops.Pow, x, -1), "Reciprocal")
fires(rule, "root", lambda b, x: b.apply(ops.Pow, x, 0.5), "Sqrt", POSITIVE)
fires(rule, "inverse root", lambda b, x: b.apply(ops.Pow, x, -0.5), "Sqrt Abs Reciprocal", POSITIVE)
fires(rule, "with an epsilon", lambda b, x: b.apply(ops.Pow, b.add(x, 0.1), -0.5), "Add Sqrt Reciprocal", POSITIVE)
declines(rule, "fifth", lambda b, x: b.apply(ops.Pow, x, 5))
declines(rule, "constant base", lambda b, x: b.apply(ops.Pow, 2, x))

rule = simplify.reciprocal_to_division
fires(rule, "reciprocal", lambda b, x, y: b.mul(b.op(ops.Reciprocal, y), x), "Div", IMAGE, (3, 1))
fires(rule, "1 / y", lambda b, x, y: b.mul(x, b.div(1, y)), "Div", IMAGE, (3, 1))
declines(rule, "2 / y", lambda b, x, y: b.mul(x, b.div(2, y)), IMAGE, (3, 1))
declines(rule, "integers", lambda b, x: b.mul(x, b.div(1, x)), whole(TOKENS, 1, 9))

rule = simplify.find_fully_masked_rows
fires(rule, "-inf", row_maximum_is(-math.inf), "GreaterOrEqual Cast ReduceMax Less", MASK_WITH_EMPTY_ROW)
declines(rule, "+inf", row_maximum_is(math.inf), MASK)

rule = simplify.drop_empty_product
fires(rule, "no terms", lambda b, x, y: b.op(ops.Linear, x, b.weights(3, 0), y), "Reshape Expand", (2, 0), (3,))
declines(rule, "no rows", lambda b, x: b.op(ops.MatMul, x, b.weights(3, 2)), (0, 3))

rule = simplify.gather_to_slice
fires(rule, "one index", lambda b, x: b.gather(x, -2, 1), "Slice Reshape")
declines(rule, "any indices", lambda b, x: b.gather(x, [2, 0], 1))
declines(rule, "outside", lambda b, x: b.op(ops.Gather, x, b.const(4, "int64"), axis=1, zero_outside=True))

rule = simplify.fuse_depth_to_space
DEEP = (1, 8, 3, 5)
fires(rule, "CRD", shuffle((1, 2, 2, 2, 3, 5), (0, 1, 4, 2, 5, 3)), "DepthToSpace", DEEP)
fires(rule, "DCR", shuffle((1, 2, 2, 2, 3, 5), (0, 3, 4, 1, 5, 2)), "DepthToSpace", DEEP)
declines(rule, "blocks transposed", shuffle((1, 2, 2, 2, 3, 5), (0, 1, 4, 3, 5, 2)), DEEP)
declines(rule, "blocks not square", shuffle((1, 2, 1, 4, 3, 5), (0, 1, 4, 2, 5, 3), (1, 2, 3, 20)), DEEP)

# The source's own rounding. These inputs need none, but some lie outside the range.

QUARTERS = (whole(TOKENS, -200, 200) / 4).astype("float32")


def qdq(b, x, output_scale=0.25, output_zero_point=100):
    quantized = b.op(ops.QuantizeLinear, x, b.const(0.25, "float32"), b.const(100, "uint8"))
    return b.op(ops.DequantizeLinear, quantized, b.const(output_scale, "float32"), b.const(output_zero_point, "uint8"))


def dequantize(b, x):
    return b.op(ops.DequantizeLinear, x, b.const(0.25, "float32"), b.const(100, "uint8"))


def fake_quantize(low, high, levels=256):
    return lambda b, x: b.op(ops.FakeQuantize, x, *(b.const(end, "float32") for end in (low, high) * 2), levels=levels)


rule = quantization.qdq_to_clip
fires(rule, "one scale", qdq, "Clip", QUARTERS)
fires(rule, "two scales", lambda b, x: qdq(b, x, 0.5, 90), "Max Min Mul Add Clip", QUARTERS)
declines(rule, "integer input", dequantize, whole(TOKENS, 0, 255, "uint8"))

rule = quantization.fake_quantize_to_clip
fires(rule, "one range", fake_quantize(-25, 38.75), "Clip", QUARTERS)
fires(rule, "per row", fake_quantize([[-25], [0], [-60]], [[38.75], [63.75], [3.75]]), "Max Min Clip", QUARTERS)
declines(rule, "four bits", fake_quantize(-2, 1.75, levels=16))
declines(rule, "inverted range", fake_quantize(1, -1))


# Forms that are safe in fp16, for ncnn


def divided_by_rms(b, x, axes=(1,)):
    return b.div(x, b.op(ops.Sqrt, b.add(b.reduce(ops.ReduceMean, b.mul(x, x), axes), 0.01)))


def centered_on(b, x, axes):
    return b.sub(x, b.reduce(ops.ReduceMean, x, axes))


def where_positive(b, x, function):
    return b.where(b.apply(ops.Greater, x, 0), b.op(function, x), -3)


rule = fp16_forms.fuse_inner_layer_norm
fires(
    rule, "channels", lambda b, x: divided_by_rms(b, centered_on(b, x, [1])), "Transpose LayerNormalization Transpose"
)
declines(rule, "centered on another axis", lambda b, x: divided_by_rms(b, centered_on(b, x, [2])))

rule = fp16_forms.fuse_inner_rms_norm
fires(rule, "channels", divided_by_rms, "Transpose RMSNormalization Transpose")
declines(rule, "no square", lambda b, x: b.div(x, b.op(ops.Sqrt, b.reduce(ops.ReduceMean, b.op(ops.Abs, x), [1]))))

rule = fp16_forms.guard_unchosen_elements
fires(rule, "logarithm", lambda b, x: where_positive(b, x, ops.Log), "Greater Where Log Where")
declines(rule, "finite everywhere", lambda b, x: where_positive(b, x, ops.Tanh))
