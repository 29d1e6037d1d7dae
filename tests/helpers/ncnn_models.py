"""Writes small ncnn models."""

import mconv


def write_graph(path, lines):
    """The header is worked out from the lines."""
    blobs = sum(int(line.split()[3]) for line in lines)
    path.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
    return path


def with_weights(folder, lines, name="model"):
    """A model with random weights, whose graph stays exactly as it is given."""
    path = folder / f"{name}.param"
    mconv.synth(write_graph(folder / "graph.txt", lines), path)
    return write_graph(path, lines)


def one_layer(text, inputs, outputs=1):
    """From "Type id=value ..." to lines, with blobs named in0, in1, ... and out0, out1, ..."""
    kind, _, params = text.partition(" ")
    blobs = [f"in{index}" for index in range(inputs)], [f"out{index}" for index in range(outputs)]
    return [
        *(f"Input {blob} 0 1 {blob}" for blob in blobs[0]),
        " ".join([kind, "layer", str(inputs), str(outputs), *blobs[0], *blobs[1], params]),
    ]


def with_numbers_for_names(path):
    """As another converter writes it."""
    lines, numbers = path.read_text().splitlines(), {}
    for at, line in enumerate(lines[2:], 2):
        kind, _, *rest = line.split()
        end = 2 + int(rest[0]) + int(rest[1])
        blobs = [numbers.setdefault(blob, str(len(numbers))) for blob in rest[2:end]]
        lines[at] = " ".join([kind, f"layer_{at - 2}", *rest[:2], *blobs, *rest[end:]])
    path.write_text("\n".join([*lines, ""]))
    return path


SMALL_NET = [
    "Input data 0 1 data",
    "Convolution first 1 1 data a 0=8 1=3 3=2 4=1 5=1 6=216 9=3 -23310=2,0.000000e+00,6.000000e+00",
    "Split fork 1 2 a a0 a1",
    "ConvolutionDepthWise depth 1 1 a0 b 0=8 1=3 4=1 5=1 6=72 7=8 9=1",
    "BinaryOp sum 2 1 a1 b c",
    "Convolution last 1 1 c out 0=5 1=1 5=1 6=40",
]
