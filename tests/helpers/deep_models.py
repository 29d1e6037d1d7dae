"""A deep residual network with two heads, and copies of it with a fault in one place."""

from pathlib import Path

import numpy as np
import onnx

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import signed

BLOCKS = 10
LAYERS = 5 * BLOCKS + 6


def deep_net(name="net", replaced=(), **changed):
    """Each node has the name of its result. `replaced` are pairs of texts, and `changed` has functions for weights."""
    shapes = {"stem_w": (6, 3, 3, 3), "map_w": (2, 6, 1, 1), "dense_w": (11, 6)}
    body = "r0 = Conv<pads=[1,1,1,1]>(x, stem_w)"
    for n in range(1, BLOCKS + 1):
        shapes |= {f"w{n}": (6, 6, 3, 3), f"b{n}": (6,), f"v{n}": (6, 6, 1, 1)}
        body += f""" c{n} = Conv<pads=[1,1,1,1]>(r{n - 1}, w{n}, b{n}) a{n} = Relu(c{n}) d{n} = Conv(a{n}, v{n})
            s{n} = Add(d{n}, r{n - 1}) r{n} = LeakyRelu<alpha=0.5>(s{n})"""
    body += f""" side = Conv(r6, map_w) map = Softplus(side)
        pool = GlobalAveragePool(r{BLOCKS}) flat = Flatten(pool) y = Gemm<transB=1>(flat, dense_w)"""
    for old, new in replaced:
        assert old in body
        body = body.replace(old, new)
    weights = {key: signed(shape, seed, -0.3, 0.3) for seed, (key, shape) in enumerate(shapes.items())}
    weights = {key: changed.get(key, np.asarray)(values) for key, values in weights.items()}
    path = write_model(Path(f"{name}.onnx"), {"x": signed((1, 3, 9, 12))}, body, outputs="y map", **weights)
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, path)
    return path


def in_format(path, suffix):
    return path if suffix == path.suffix else mconv.convert(path, path.with_suffix(suffix), check=False).files[0]
