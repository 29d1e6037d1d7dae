"""Writes a small pose network as ncnn, with random weights: 17 heat maps at a quarter of the image's size.

Usage: python pose_network.py pose.param
"""

import sys
import tempfile
from pathlib import Path

import mconv

JOINTS = 17
RELU6 = "9=3 -23310=2,0.0,6.0"
lines = ["Input image 0 1 image"]


def layer(kind, inputs, params="", name=None):
    name = name or f"{kind.lower()}{len(lines)}"
    lines.append(f"{kind} {name} {len(inputs)} 1 {' '.join(inputs)} {name} {params}")
    return name


def pointwise(x, inputs, outputs, activation="", name=None):
    return layer("Convolution", [x], f"0={outputs} 1=1 5=1 6={inputs * outputs} {activation}", name)


def inverted_block(x, inputs, outputs, stride):
    wide, is_residual = 3 * inputs, stride == 1 and inputs == outputs
    if is_residual:  # in ncnn, a blob feeds one layer only
        lines.append(f"Split {x}_split 1 2 {x} {x}_main {x}_skip")
    y = pointwise(f"{x}_main" if is_residual else x, inputs, wide, RELU6)
    y = layer("ConvolutionDepthWise", [y], f"0={wide} 1=3 3={stride} 4=1 5=1 6={9 * wide} 7={wide} {RELU6}")
    y = pointwise(y, wide, outputs)
    return layer("BinaryOp", [y, f"{x}_skip"]) if is_residual else y


def main(path):
    x, width = layer("Convolution", ["image"], f"0=8 1=3 3=2 4=1 5=1 6=216 {RELU6}"), 8
    for outputs, stride in ((16, 2), (16, 1), (24, 2), (24, 1), (32, 2)):
        x, width = inverted_block(x, width, outputs, stride), outputs
    for _ in range(2):
        x = layer("DeconvolutionDepthWise", [x], f"0={width} 1=4 3=2 4=1 5=1 6={16 * width} 7={width} 9=1")
        x = pointwise(x, width, width, "9=1")
    pointwise(x, width, JOINTS, name="heat_maps")
    blobs = sum(int(line.split()[3]) for line in lines)
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph.param")
        graph.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
        mconv.synth(graph, path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
