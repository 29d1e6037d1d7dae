"""How often `mconv check` names a convolution whose weights were scaled by 1.02.

Usage: python locating.py MODEL...

An ncnn model is converted to ONNX, and any other to ncnn. Each convolution of the result is damaged in turn.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import mconv
from mconv.converters.ncnn.reader import NcnnReader
from mconv.support.selection import Selection

FACTOR = 1.02


def damaged_onnx(path: Path, copy: Path) -> Iterator[str]:
    model = onnx.load(path)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose")):
        tensor = tensors[node.input[1]]
        original = tensor.raw_data
        tensor.raw_data = (np.frombuffer(original, "float32") * FACTOR).tobytes()
        onnx.save(model, copy)
        yield node.name
        tensor.raw_data = original


def damaged_ncnn(path: Path, copy: Path) -> Iterator[str]:
    shutil.copy(path, copy)
    for layer in NcnnReader(path, path.with_suffix(".bin"), Selection()).net.layers:
        if "onvolution" in layer.kind:
            weights, data = layer.weights["weight"], bytearray(path.with_suffix(".bin").read_bytes())
            data[weights.offset : weights.offset + weights.nbytes] = (weights.array() * FACTOR).tobytes()
            copy.with_suffix(".bin").write_bytes(data)
            yield layer.name


def main(sources: list[Path]) -> None:
    print("| Model | Target | Convolutions | Outputs differ | Named |\n|---|---|---|---|---|")
    for source in sources:
        suffix, damaged = (".onnx", damaged_onnx) if source.suffix == ".param" else (".param", damaged_ncnn)
        with tempfile.TemporaryDirectory() as folder:
            intact, copy = Path(folder, f"intact{suffix}"), Path(folder, f"damaged{suffix}")
            mconv.convert(source, intact, precision="fp32")
            checks = {name: mconv.check(source, copy) for name in damaged(intact, copy)}
        caught = {name: check.first_difference for name, check in checks.items() if check.verdict == "different"}
        missed = [name for name, first in caught.items() if not first or name not in first.target_layers]
        label = source.parent.name if source.stem == "model" else source.stem
        print(f"| {label} | {suffix} | {len(checks)} | {len(caught)} | {len(caught) - len(missed)} |", flush=True)
        for name in missed:
            print(f"{name}: {caught[name]}", file=sys.stderr)


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
