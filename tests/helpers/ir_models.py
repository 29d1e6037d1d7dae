"""Builds small IR models with OpenVINO's own op API."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.utils.node_factory import NodeFactory

from helpers.runtimes import signed


def const(values, dtype=None):
    array = np.asarray(values, dtype)
    return ov.op.Constant(np.array(array, "float32" if dtype is None and array.dtype == "float64" else None, order="C"))


def weights(*shape, seed=7, low=-1.0, high=1.0):
    return const(signed(shape, seed, low, high))


def make(opset, kind, *inputs, **attrs):
    """Any op in any version, also those without a Python function."""
    nodes = [item if isinstance(item, ov.Node | ov.Output) else const(item) for item in inputs]
    return NodeFactory(f"opset{opset}").create(
        kind, [node.output(0) if isinstance(node, ov.Node) else node for node in nodes], attrs
    )


def parameter(shape, dtype="float32", name=None):
    node = ov.op.Parameter(ov.Type(np.dtype(dtype)), ov.PartialShape(list(shape)))
    if name:
        node.friendly_name = name
        node.output(0).set_names({name})
    return node


def outputs_of(results):
    listed = results if isinstance(results, list | tuple) else [results]
    return [port for item in listed for port in (item.outputs() if isinstance(item, ov.Node) else [item])]


def save(path, build, shapes, dtypes=None, fp16=False):
    """`build` gets one Parameter for each shape, and returns the outputs."""
    parameters = [
        parameter(shape, dtype, f"in{index}")
        for index, (shape, dtype) in enumerate(zip(shapes, dtypes or ["float32"] * len(shapes)))
    ]
    results = outputs_of(build(*parameters))
    for index, port in enumerate(results):
        if not port.get_names():
            port.set_names({f"out{index}"})
    ov.save_model(ov.Model(results, parameters), path, compress_to_fp16=fp16)
    return path


def small_net(x):
    y = ops.relu(
        ops.add(
            ops.convolution(x, weights(8, 3, 3, 3), [2, 2], [1, 1], [1, 1], [1, 1], name="conv"), weights(1, 8, 1, 1)
        ),
        name="relu",
    )
    return ops.convolution(y, weights(5, 8, 1, 1), [1, 1], [0, 0], [0, 0], [1, 1], name="head")
