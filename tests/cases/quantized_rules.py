"""Cases of the rules that serve the passes for quantised models."""

import numpy as np

from cases.rules import declines, fires, with_output
from helpers.runtimes import signed, whole
from mconv.converters.ncnn.passes import affine, dynamic_quantization
from mconv.ir import ops
from mconv.passes.rules import quantization

IMAGE = (1, 4, 3, 5)
CHANNELS = np.array([0.5, -2, 3, 1.5]).reshape(4, 1, 1)


def picked(pick, scale=0.25):
    def build(b, x):
        zero_point = b.const(100, "uint8")
        levels = pick(b, b.op(ops.QuantizeLinear, x, b.const(0.25, "float32"), zero_point))
        return b.op(ops.DequantizeLinear, levels, b.const(scale, "float32"), zero_point)

    return build


def gathered(b, x, indices):
    return picked(lambda b, levels: b.op(ops.Gather, levels, indices, axis=1, zero_outside=True))(b, x)


def clipped(low, high):
    return lambda b, x: b.cast(b.clip(b.cast(x, "int32"), low, high), "uint8")


def largest(b, x):
    return b.reduce(ops.ReduceMax, x, [1], keepdims=True)


rule = quantization.dequantize_early
fires(rule, "a maximum", picked(largest), "QuantizeLinear DequantizeLinear ReduceMax")
declines(rule, "a negative scale", picked(largest, -0.25))
declines(rule, "a level of 0 from outside", gathered, IMAGE, whole(3, 0, 9, "int64"))
declines(rule, "a pair", picked(lambda b, x: x))

rule = quantization.clip_before_quantizing
fires(rule, "fewer levels", picked(clipped(97, 104)), "Clip QuantizeLinear DequantizeLinear")
declines(rule, "levels outside the type", picked(clipped(300, 310)))


def rescaled_sums(weight_step=1.0, dtype="uint8"):
    def build(b, x, zero_point, scale):
        centred = b.sub(*(b.cast(b.cast(value, dtype), "float32") for value in (x, zero_point)))
        weights = b.const(whole((4, 4, 2, 1), -9, 9) * weight_step, "float32")
        sums = b.op(ops.Conv, centred, weights, strides=(1, 1), dilations=(1, 1), pads=((1, 0), (0, 0)))
        return b.mul(b.cast(b.cast(b.op(ops.Round, sums), "int32"), "float32"), b.mul(scale, CHANNELS))

    return build


rule = dynamic_quantization.scale_before_layer
INTEGERS = whole(IMAGE, 0, 255, "uint8"), np.array(77, "uint8"), np.array(0.03, "float32")
fires(rule, "whole sums", rescaled_sums(), "Cast Cast Sub Mul Conv", *INTEGERS)
declines(rule, "fractions as weights", rescaled_sums(weight_step=0.3), *INTEGERS)
declines(rule, "fractions as inputs", rescaled_sums(dtype="float32"), IMAGE, *INTEGERS[1:])
declines(rule, "a scale for each column", rescaled_sums(), *INTEGERS[:2], (5,))


def read_twice(second=lambda b, x: x, axis=1, group=1):
    def build(b, x):
        both = b.concat([x, second(b, x)], axis)
        weights = b.const(signed((6, both.shape[1] // group, 1, 2)))
        return b.op(ops.Conv, both, weights, None, strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)), group=group)

    return build


rule = quantization.join_split_weights
fires(rule, "the same channels twice", read_twice(), "Conv")
declines(rule, "other channels", read_twice(lambda b, x: b.op(ops.Neg, x)))
declines(rule, "the same rows twice", read_twice(axis=2))
declines(rule, "groups", read_twice(group=2))


def scaled(before=lambda b, x: x, scale=CHANNELS, shift=0.5):
    return lambda b, x: b.op(affine.Affine, before(b, x), *(b.const(each, "float64") for each in (scale, shift)))


def convolution(outputs, inputs):
    window = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 0), (0, 1))}
    return lambda b, x: b.op(ops.Conv, x, b.weights(outputs, inputs, 2, 2), b.weights(outputs), **window)


def relu(b, x):
    return b.op(ops.Relu, scaled()(b, x))


def turned(b, x):
    return b.transpose(x, (0, 1, 3, 2))


rule = affine.merge_affines
fires(rule, "two", scaled(scaled(), -3.0, 1.0), "Affine")
declines(rule, "one", scaled())

rule = affine.absorb_arithmetic
fires(rule, "a difference", scaled(lambda b, x: b.sub(x, CHANNELS)), "Affine")
fires(rule, "a quotient", scaled(lambda b, x: b.div(x, 3)), "Affine")
declines(rule, "from a constant", scaled(lambda b, x: b.sub(2, x)))
declines(rule, "along another axis", scaled(lambda b, x: b.mul(x, b.weights(5))))

rule = affine.scale_before_relu
fires(rule, "negative", scaled(relu, -3.0), "Affine Relu Affine")
declines(rule, "mixed signs", scaled(relu))

rule = affine.scale_before_moving
fires(rule, "one number", scaled(turned, -3.0), "Affine Transpose")
declines(rule, "channels", scaled(turned))

rule = affine.fold_affine
fires(rule, "small weights", scaled(convolution(4, 4)), "Conv", IMAGE)
declines(rule, "weights for a table", scaled(convolution(4, 32)), (1, 32, 3, 5))
declines(rule, "beyond fp16", scaled(convolution(4, 4), 1000.0), IMAGE)
declines(rule, "used twice", with_output(convolution(4, 4), lambda b, x, y: scaled()(b, y)), IMAGE)

rule = affine.spell_out_affine
fires(rule, "an image", scaled(), "BatchNormalization", IMAGE)
fires(rule, "a batch", scaled(), "Mul Add")
fires(rule, "a change of sign", scaled(scale=-1.0), "Sub", IMAGE)
declines(rule, "computed numbers", lambda b, x: b.op(affine.Affine, x, x, x))
