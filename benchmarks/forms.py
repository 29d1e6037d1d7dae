"""Times the forms that mconv chooses for ncnn against the plain ones, on one thread, and prints Markdown.

Usage: python forms.py

Each plain form is written out below. mconv's is what becomes of it on the way to ONNX and back.
"""

import tempfile
from pathlib import Path

import numpy as np
from inference import best_times, load

import mconv

FORMS = {
    "Convolution of a signal": ((80, 3000), ["Convolution1D 0=384 1=3 6=92160"]),
    "Depthwise convolution of a signal": ((256, 200), ["ConvolutionDepthWise1D 0=256 1=31 6=7936 7=256"]),
    "Transposed convolution of a signal": ((128, 200), ["Deconvolution1D 0=64 1=16 3=8 6=131072"]),
    "Pooling of a signal": ((64, 1000), ["Pooling1D 1=2 2=2 5=1"]),
    "Transposed convolution with a stride of 1": ((32, 56, 56), ["Deconvolution 0=32 1=3 4=1 6=9216"]),
    "Two filters for each channel": ((32, 56, 56), ["ConvolutionDepthWise 0=64 1=3 4=1 6=576 7=32"]),
    "First convolution on a picture": ((3, 128, 128), ["Convolution 0=24 1=3 3=2 4=1 6=648"]),
    "Many filters on a large image": ((4, 360, 640), ["Convolution 0=36 1=3 4=1 6=1296"]),
    "Convolution of a tiny map": ((256, 3, 3), ["Convolution 0=256 1=3 4=1 6=589824"]),
    "Depthwise block of 58 channels": (
        (24, 28, 28),
        ["Convolution 0=58 1=1 6=1392", "ConvolutionDepthWise 0=58 1=3 4=1 6=522 7=58", "Convolution 0=24 1=1 6=1392"],
    ),
    "Dilated convolution": ((64, 64, 64), ["Convolution 0=64 1=3 2=2 4=2 6=36864"]),
    "Maximum of 13 x 13": ((128, 13, 13), ["Pooling 1=13 3=6 5=1"]),
    "Channel shuffle": ((116, 28, 28), ["Reshape 0=784 1=58 2=2", "Permute 0=2", "Reshape 0=28 1=28 2=116"]),
    "Large kernel for an image": ((32, 128, 128), ["Convolution 0=3 1=9 4=4 6=7776"]),
    "Large kernel between few channels": ((12, 128, 64), ["Convolution 0=12 1=3 11=7 4=1 14=3 6=3024"]),
    "Few filters": ((3, 256, 256), ["Convolution 0=3 1=3 4=1 6=81"]),
    "Convolution of a volume": ((16, 16, 28, 28), ["Convolution3D 0=16 1=3 4=1 6=6912"]),
    "Transposed convolution of a volume": ((16, 16, 28, 28), ["Deconvolution3D 0=8 1=2 3=2 6=1024"]),
    "Cube": ((32, 52, 52), ["Power 0=3.0"]),
}


def measure(shape: tuple[int, ...], layers: list[str], folder: Path) -> float:
    lines = ["Input b0 0 1 b0"]
    for number, layer in enumerate(layers, 1):
        kind, params = layer.split(" ", 1)
        lines.append(f"{kind} b{number} 1 1 b{number - 1} b{number} {params}")
    (graph := folder / "graph.param").write_text("\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""]))
    shapes = {"b0": (1, *shape)}
    mconv.synth(graph, folder / "plain.param", input_shapes=shapes)
    mconv.convert(folder / "plain.param", folder / "between.onnx", input_shapes=shapes, check=False)
    mconv.convert(folder / "between.onnx", folder / "chosen.param", check=False)
    blobs = [np.random.default_rng(0).normal(size=shape).astype("float32")]
    plain, chosen = best_times([load(str(folder / f"{name}.param"), blobs, 1) for name in ("plain", "chosen")], 1)
    return plain / chosen


if __name__ == "__main__":
    print("| Form | Times as fast |\n|---|---|")
    for name, form in FORMS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {name} | {measure(*form, Path(scratch)):.1f} |", flush=True)
