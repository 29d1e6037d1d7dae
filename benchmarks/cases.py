"""Generates the models that show how mconv scales."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

_WIDTH, _LAYERS = 16384, 3  # each matrix has 1 GiB, so that no single one fits the memory limit either


def heavy(path: Path) -> Path:
    """3 GiB of weights as ONNX's MatMul has them, which is the transpose of ncnn's dense layer."""
    rng, data, nodes, weights = np.random.default_rng(0), path.with_suffix(".data"), [], []
    with data.open("wb") as file:
        for layer in range(_LAYERS):
            tensor = TensorProto(
                name=f"w{layer}", dims=[_WIDTH] * 2, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
            )
            for key, value in {"location": data.name, "offset": file.tell(), "length": 4 * _WIDTH**2}.items():
                tensor.external_data.add(key=key, value=str(value))
            for _ in range(_WIDTH // 256):
                file.write(((rng.random((256, _WIDTH), "float32") - 0.5) * np.float32(4 / _WIDTH**0.5)).data)
            weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"y{layer}"]),
                helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]),
            ]
    return _save(path, nodes, weights, [1, _WIDTH], f"x{_LAYERS}")


def deep(path: Path, layers: int) -> Path:
    """A chain of residual blocks, each of five layers."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for block in range(layers // 5):
        x, name = f"x{block}", f"block{block}"
        weights.append(onnx.numpy_helper.from_array(rng.normal(0, 0.1, (4, 4, 3, 3)).astype("float32"), f"{name}w"))
        nodes += [
            helper.make_node("Conv", [x, f"{name}w"], [f"{name}a"], pads=[1] * 4),
            helper.make_node("Tanh", [f"{name}a"], [f"{name}b"]),
            helper.make_node("MaxPool", [f"{name}b"], [f"{name}c"], kernel_shape=[3, 3], pads=[1] * 4),
            helper.make_node("Add", [f"{name}c", x], [f"{name}d"]),
            helper.make_node("Sigmoid", [f"{name}d"], [f"x{block + 1}"]),
        ]
    return _save(path, nodes, weights, [1, 4, "H", "W"], f"x{layers // 5}")


def _save(path: Path, nodes: list, weights: list, shape: list, output: str) -> Path:
    ports = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("x0", output))
    graph = helper.make_graph(nodes, path.stem, *ports, weights)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )
    return path
