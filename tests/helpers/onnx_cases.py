"""Converts an ONNX model to every format, and compares each result with onnxruntime's in this process."""

import numpy as np
import onnx
from onnx import helper

import mconv
from helpers.runtimes import TOLERANCE, assert_close, run, run_converted

TARGETS = ("t.onnx", "i.xml", "n.param")


def write_nodes(path, nodes, inputs, outputs, opset=17, dynamic=None, ml_opset=3, **weights):
    """`inputs` maps names to arrays, and `dynamic` some of the names to the shapes that the file states."""
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (dynamic or {}).get(name, x.shape)
        )
        for name, x in inputs.items()
    ]
    stored = [onnx.numpy_helper.from_array(np.asarray(content), name) for name, content in weights.items()]
    graph = helper.make_graph(nodes, "model", declared, [onnx.ValueInfoProto(name=n) for n in outputs.split()], stored)
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", ml_opset))]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def node(op_type, inputs, outputs="y", domain="", **attrs):
    """A "-" stands for an input or output that is left out."""
    names = [[name.strip("-") for name in side.split()] for side in (inputs, outputs)]
    lists = {key: value.ravel().tolist() if isinstance(value, np.ndarray) else value for key, value in attrs.items()}
    return helper.make_node(op_type, *names, domain=domain, **lists)


def source_results(path, inputs):
    ports = [mconv.Port(name, array.shape, array.dtype.name) for name, array in inputs.items()]
    outputs = [output.name for output in onnx.load(path).graph.output]
    return run(path, [*inputs.values()], ports, outputs)


def assert_converts(path, inputs, targets=TARGETS, tolerance=TOLERANCE, wanted=None):
    """Returns the conversions. Where ncnn has dropped the batch, it gets the samples one by one."""
    wanted, arrays, conversions = wanted or source_results(path, inputs), [*inputs.values()], []
    for target in targets:
        conversions.append(conversion := mconv.convert(path, path.with_name(target), check=False))
        if len(conversion.inputs[0].shape) < arrays[0].ndim and len(arrays[0]) > 1:
            samples = [run_converted(conversion, [x[at : at + 1] for x in arrays]) for at in range(len(arrays[0]))]
            results = [np.stack(each) for each in zip(*samples)]
        else:
            results = run_converted(conversion, arrays)
        for got, want in zip(results, wanted, strict=True):
            assert_close(got, want, tolerance)
    return conversions
