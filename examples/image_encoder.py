"""Writes a small image encoder of the kind that latent diffusion models use, as OpenVINO IR with fp16 weights.

Usage: python image_encoder.py encoder.xml
"""

import os
import sys
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
import openvino as ov
from openvino import opset13 as ops

GROUPS = 4
rng = np.random.default_rng(0)


def weights(*shape, mean=0.0, spread=0.1):
    return ops.constant(rng.normal(mean, spread, shape).astype("float32"))


def channels_of(x):
    return x.get_output_partial_shape(0)[1].get_length()


def conv(x, outputs, kernel=3, stride=1):
    inputs, pads = channels_of(x), [kernel // 2] * 2
    filters = weights(outputs, inputs, kernel, kernel, spread=(inputs * kernel**2) ** -0.5)
    return ops.add(ops.convolution(x, filters, [stride] * 2, pads, pads, [1, 1]), weights(1, outputs, 1, 1))


def group_norm(x):
    """In the five steps that exporters make of it."""
    grouped = ops.reshape(x, [0, GROUPS, -1], special_zero=True)
    normal = ops.reshape(ops.mvn(grouped, [2], True, 1e-6, "inside_sqrt"), ops.shape_of(x), special_zero=False)
    return ops.add(ops.multiply(normal, weights(1, channels_of(x), 1, 1, mean=1)), weights(1, channels_of(x), 1, 1))


def residual_block(x, outputs):
    y = conv(ops.swish(group_norm(conv(ops.swish(group_norm(x)), outputs))), outputs)
    return ops.add(y, x if channels_of(x) == outputs else conv(x, outputs, kernel=1))


def attention_block(x):
    width = channels_of(x)
    pixels = ops.transpose(ops.reshape(group_norm(x), [0, 0, -1], special_zero=True), [0, 2, 1])
    q, k, v = (ops.matmul(pixels, weights(width, width, spread=width**-0.5), False, True) for _ in range(3))
    shares = ops.softmax(ops.multiply(ops.matmul(q, k, False, True), np.float32(width**-0.5)), -1)
    mixed = ops.transpose(ops.matmul(shares, v, False, False), [0, 2, 1])
    return ops.add(x, ops.reshape(mixed, ops.shape_of(x), special_zero=False))


def main(path):
    image = ops.parameter([1, 3, -1, -1], np.float32, name="image")
    x = conv(image, 16)
    for width in (16, 32, 32):
        x = conv(residual_block(x, width), width, stride=2)
    latent = conv(ops.swish(group_norm(attention_block(x))), 4)
    latent.output(0).set_names({"latent"})
    path.parent.mkdir(parents=True, exist_ok=True)
    ov.save_model(ov.Model([latent], [image], "image_encoder"), path, compress_to_fp16=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
