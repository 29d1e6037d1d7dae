"""Describes a custom ncnn layer to mconv: `mconv ncnn2onnx model.param --plugin plugin.py`."""

import mconv


@mconv.ncnn_layer("ScaledSine", params={0: 0, 1: 1.0}, weights=lambda params: [((params[0], 1, 1), False)])
def scaled_sine(layer, x):
    """sin(frequency * x), times one stored gain per channel. Param 0 is the channel count, and 1 the frequency."""
    (gains,) = layer.weights
    return layer.apply("Mul", layer.apply("Sin", layer.apply("Mul", x, layer.params[1])), gains)
