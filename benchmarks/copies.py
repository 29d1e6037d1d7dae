"""Counts the blobs that ncnn copies between the GPU and the CPU under Vulkan, and prints Markdown.

Usage: python copies.py MODEL.param...

Inputs and outputs lie on the CPU, so one of each gives two copies at least.
"""

import sys
from pathlib import Path

from mconv.converters.ncnn.param import Layer, read_net
from mconv.converters.ncnn.vulkan import cpu_layers


def copies(layers: list[Layer]) -> int:
    on_cpu = {*cpu_layers(layers), *(layer.name for layer in layers if layer.kind == "Input")}
    taken_on_gpu = {blob for layer in layers if layer.name not in on_cpu for blob in layer.inputs}
    return sum((layer.name in on_cpu) == (blob in taken_on_gpu) for layer in layers for blob in layer.outputs)


if __name__ == "__main__":
    print("| Model | Layers | On the CPU | Copies |\n|---|---|---|---|")
    for path in map(Path, sys.argv[1:]):
        layers = read_net(path).layers
        print(f"| {path.stem} | {len(layers)} | {len(cpu_layers(layers))} | {copies(layers)} |")
