"""Writes small ONNX models from ONNX's own text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper

import mconv
from helpers.runtimes import assert_close, run, run_converted, signed

SUFFIXES = {"ncnn": ".param", "ir": ".xml", "onnx": ".onnx"}


def write_model(path, inputs, body, opset=17, outputs="y", functions="", **weights):
    """`inputs` maps names to arrays. A weight is an array, or the shape of random floats."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header}\nmodel () => () {{ {body} }}\n{functions}")
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for seed, (name, content) in enumerate(weights.items(), 50):
        model.graph.initializer.append(
            numpy_helper.from_array(
                signed(content, seed, -1, 1) if isinstance(content, tuple) else np.asarray(content), name
            )
        )
    onnx.save(model, path)
    return path


def classifier(path, **changed):
    """Three convolutions with a skip, and 12 classes. Each node is named after its result."""
    weights = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (12, 8), "b4": (12,)}
    body = """c1 = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w1, b1) r1 = Relu(c1)
        c2 = Conv<pads=[1,1,1,1], group=8>(r1, w2) r2 = Relu(c2) c3 = Conv(r2, w3) s = Add(c3, r1)
        p = GlobalMaxPool(s) f = Flatten(p) y = Gemm<transB=1>(f, w4, b4)"""
    model = onnx.load(write_model(path, {"x": signed((1, 3, 20, 24))}, body, outputs="y s", **weights))
    for node in model.graph.node:
        node.name = f"{node.output[0]}_layer"
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(changed.get(tensor.name, np.asarray)(numpy_helper.to_array(tensor)), tensor.name)
        )
    onnx.save(model, path)
    return path


def first_result(path, inputs, body, **weights):
    """What onnxruntime makes of such a model, for inputs of just these sizes."""
    ports = [mconv.Port(name, array.shape, array.dtype.name) for name, array in inputs.items()]
    return run(write_model(path, inputs, body, **weights), [*inputs.values()], ports)[0]


def assert_right_at(folder, body, input_shapes, cases, targets, outputs="y", **weights):
    """Converts a model once for each target, and compares it with onnxruntime on each case, which names its arrays."""
    wanted = []
    for case in cases:
        ports = [mconv.Port(name, array.shape, array.dtype.name) for name, array in case.items()]
        source = write_model(folder / "source.onnx", case, body, outputs=outputs, **weights)
        wanted.append(run(source, [*case.values()], ports, outputs.split()))
    conversions = []
    for target in targets:
        path = folder / f"{target}{SUFFIXES[target]}"
        conversions.append(mconv.convert(source, path, check=False, input_shapes=input_shapes))
        for case, results in zip(cases, wanted):
            for got, want in zip(run_converted(conversions[-1], [*case.values()]), results, strict=True):
                assert_close(got, want)
    return conversions
