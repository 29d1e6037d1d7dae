"""The runtime of each format, by its key. The checker has its own table, to share no mistake with a converter."""

from __future__ import annotations

from typing import NamedTuple


class Runtime(NamedTuple):
    """`runner` is a module in this folder with a function `load`. `package` is the name for both pip and import."""

    name: str
    runner: str
    package: str = ""
    # Whether a tensor of a high rank may come with its first axes merged.
    merges_axes: bool = False


RUNTIMES = {
    "ir": Runtime("OpenVINO", "openvino_runner", "openvino"),
    "ncnn": Runtime("ncnn", "ncnn_runner", "ncnn", merges_axes=True),
    "onnx": Runtime("onnxruntime", "onnx_runner", "onnxruntime"),
    "tflite": Runtime("LiteRT", "tflite_runner"),
    "torch": Runtime("PyTorch", "torch_runner"),
    "paddle": Runtime("Paddle Inference", "paddle_runner"),
    "chain": Runtime("a stage's runtime", "chain_runner", merges_axes=True),
}
PACKAGES = sorted(each.package for each in RUNTIMES.values() if each.package)
