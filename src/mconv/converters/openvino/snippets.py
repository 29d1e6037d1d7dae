"""The lines that run a model in OpenVINO."""

from __future__ import annotations

from mconv.converters.snippets import Model, c_program, c_sizes, c_string, numpy_zeros


def _python(model: Model) -> list[str]:
    return [
        "import numpy as np",
        "import openvino",
        "",
        "core = openvino.Core()",
        f"model = core.compile_model(core.read_model({str(model.path)!r}, {str(model.weights)!r}), 'CPU')",
        f"outputs = model([{', '.join(map(numpy_zeros, model.inputs))}]).to_tuple()",
        "print([output.shape for output in outputs])",
    ]


def _cpp(model: Model) -> list[str]:
    body = [
        "ov::Core core;",
        f'auto model = core.compile_model(core.read_model({c_string(model.path)}, {c_string(model.weights)}), "CPU");',
        "auto request = model.create_infer_request();",
    ]
    for at, port in enumerate(model.inputs):
        body += [
            f"ov::Tensor input{at}(model.input({at}).get_element_type(), ov::Shape{{{c_sizes(port.shape)}}});",
            f"std::memset(input{at}.data(), 0, input{at}.get_byte_size());",
            f"request.set_input_tensor({at}, input{at});",
        ]
    body += [
        "request.infer();",
        *(f"ov::Tensor output{at} = request.get_output_tensor({at});" for at in range(len(model.outputs))),
    ]
    return c_program(["cstring", "openvino/openvino.hpp"], body)


SNIPPETS = {"python": _python, "cpp": _cpp}
