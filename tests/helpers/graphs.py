"""Builds small graphs of the shared IR, and runs them in onnxruntime or ncnn."""

import numpy as np

from helpers.runtimes import run, signed
from mconv.converters.dispatch import prepare_writer
from mconv.converters.profile import Profile
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Origin, Output, Value


class SmallBuilder(Builder):
    """Each node comes from a source layer of its own, which is named after its op."""

    def __init__(self, graph):
        super().__init__(graph)
        self.seed = 50

    def insert(self, node):
        self.origins = (Origin(str(len(self.graph.nodes)), node.op_type, node.op_type),)
        return super().insert(node)

    def weights(self, *shape, low=-1, high=1):
        self.seed += 1
        return self.const(signed(shape, self.seed, low, high))


def build_graph(build, *inputs, dtypes=None):
    """An input is an array or a shape. `build` gets a builder and the inputs, and returns one result or a list."""
    values = []
    for number, given in enumerate(inputs):
        shape, dtype = (given.shape, given.dtype.name) if isinstance(given, np.ndarray) else (given, "float32")
        values.append(Value(shape, dtypes[number] if dtypes else dtype, f"in{number}"))
    graph = Graph(values)
    results = build(SmallBuilder(graph), *values)
    results = results if isinstance(results, list) else [results]
    graph.outputs = [Output(f"out{number}", value) for number, value in enumerate(results)]
    return graph


def op_types(graph):
    return " ".join(node.op_type for node in graph.nodes)


def run_graph(graph, arrays, path):
    writer = prepare_writer(graph, Profile("ncnn" if path.suffix == ".param" else "onnx"))
    assert not writer.obstacles
    return run(writer.save(path)[0], arrays, writer.inputs, [port.name for port in writer.outputs])
