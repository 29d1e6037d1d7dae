"""Writes small ONNX models from ONNX's own text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper

from support.runtimes import signed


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
