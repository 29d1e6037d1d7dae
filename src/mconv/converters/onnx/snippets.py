"""The lines that run a model in onnxruntime."""

from __future__ import annotations

from mconv.converters.snippets import Model, c_program, c_sizes, c_string, numpy_zeros

_C_TYPES = {"float32": "float", "float64": "double", "float16": "Ort::Float16_t", "bool": "bool"}


def _python(model: Model) -> list[str]:
    return [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({str(model.path)!r})",
        "inputs = {" + ", ".join(f"{port.name!r}: {numpy_zeros(port)}" for port in model.inputs) + "}",
        "outputs = session.run(None, inputs)",
        "print([output.shape for output in outputs])",
    ]


def _cpp(model: Model) -> list[str]:
    body = [
        "Ort::Env env;",
        f"Ort::Session session(env, ORT_TSTR({c_string(model.path)}), Ort::SessionOptions());",
        "Ort::AllocatorWithDefaultOptions allocator;",
        "std::vector<Ort::Value> inputs;",
    ]
    for at, port in enumerate(model.inputs):
        kind = _C_TYPES.get(port.dtype, f"{port.dtype}_t")
        body += [
            f"std::vector<int64_t> shape{at}{{{c_sizes(port.shape)}}};",
            f"inputs.push_back(Ort::Value::CreateTensor<{kind}>(allocator, shape{at}.data(), shape{at}.size()));",
            f"std::fill_n(inputs[{at}].GetTensorMutableData<{kind}>(), "
            f"inputs[{at}].GetTensorTypeAndShapeInfo().GetElementCount(), {kind}());",
        ]
    body += [
        f"std::vector<const char*> input_names{{{', '.join(c_string(port.name) for port in model.inputs)}}};",
        f"std::vector<const char*> output_names{{{', '.join(map(c_string, model.outputs))}}};",
        "auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),",
        "                           output_names.data(), output_names.size());",
    ]
    return c_program(["algorithm", "onnxruntime_cxx_api.h"], body)


SNIPPETS = {"python": _python, "cpp": _cpp}
