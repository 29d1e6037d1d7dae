"""The lines that run a model in OpenVINO."""

from __future__ import annotations

from mconv.converters.loops import C_LOOP_HEADERS, Loop, c_loop, python_loop
from mconv.converters.snippets import Model, c_program, c_sizes, c_string, c_type, numpy_zeros


def _python(model: Model) -> list[str]:
    lines = [
        "import numpy as np",
        "import openvino",
        "",
        "core = openvino.Core()",
        f"model = core.compile_model(core.read_model({str(model.path)!r}, {str(model.weights)!r}), 'CPU')",
    ]
    if loop := model.loop:
        lines.append("request = model.create_infer_request()  # it keeps any state that has no ports")
        call = [
            f"results = request.infer({'inputs | state' if loop.state else 'inputs'})",
            f"outputs = [results[name] for name in {list(model.outputs)}]",
        ]
        if loop.state:
            call.append("state = {given: results[name] for given, name, _, _ in STATE}")
        return lines + python_loop(loop, "np.zeros(shape, dtype)", call)
    return [
        *lines,
        f"outputs = model([{', '.join(map(numpy_zeros, model.inputs))}]).to_tuple()",
        "print([output.shape for output in outputs])",
    ]


def _cpp(model: Model) -> list[str]:
    body = [
        "ov::Core core;",
        f'auto model = core.compile_model(core.read_model({c_string(model.path)}, {c_string(model.weights)}), "CPU");',
        "auto request = model.create_infer_request();",
    ]
    if model.loop:
        return c_program([*C_LOOP_HEADERS, "cstring", "openvino/openvino.hpp"], body + _cpp_loop(model, model.loop))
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


def _cpp_loop(model: Model, loop: Loop) -> list[str]:
    """The request keeps any state that has no ports."""
    lines, call = [], []
    if loop.state:
        lines += [
            "struct State { const char* input; const char* output; ov::Shape shape; };",
            "std::vector<State> state{",
        ]
        lines += [
            f"    {{{c_string(s.input)}, {c_string(s.output)}, {{{c_sizes(s.initial_shape)}}}}}," for s in loop.state
        ]
        lines += [
            "};",
            "for (auto& each : state) {",
            "    ov::Tensor zeros(model.input(each.input).get_element_type(), each.shape);",
            "    if (zeros.get_size()) std::memset(zeros.data(), 0, zeros.get_byte_size());",
            "    request.set_tensor(each.input, zeros);",
            "}",
        ]
    for at, feed in enumerate(loop.feeds):
        name, kind = c_string(feed.port.name), c_type(feed.port.dtype, "ov::float16")
        shape = c_sizes([f"size_t({size})" for size in feed.sizes])
        call += [
            f"ov::Tensor input{at}(model.input({name}).get_element_type(), ov::Shape{{{shape}}});",
            f"for (size_t i = 0; i < input{at}.get_size(); i++) (({kind}*)input{at}.data())[i] = {feed.c_element()};",
            f"request.set_tensor({name}, input{at});",
        ]
    call += ["request.infer();"]
    call += [f"ov::Tensor output{at} = request.get_tensor({c_string(name)});" for at, name in enumerate(model.outputs)]
    if loop.state:
        call += [
            "for (auto& each : state) {  // a copy, as the next call overwrites the output",
            "    ov::Tensor next = request.get_tensor(each.output), copy(next.get_element_type(), next.get_shape());",
            "    next.copy_to(copy);",
            "    request.set_tensor(each.input, copy);",
            "}",
        ]
    return lines + c_loop(loop, call, ("output0.data<float>()", "output0.get_size()", "output0.get_shape().back()"))


SNIPPETS = {"python": _python, "cpp": _cpp}
