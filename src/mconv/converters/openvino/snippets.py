"""The lines that run a model in OpenVINO."""

from __future__ import annotations

from mconv.converters.loops import PRINT_SHAPES, python_loop
from mconv.converters.snippets import Model, c_calls, c_data, c_program, c_sizes, c_string, not_as_saved, python_inputs
from mconv.files import repair
from mconv.support import text

_WHY_F32 = "Some CPUs would compute in 16 bits, which mconv has not checked."


def _require_loadable(model: Model) -> None:
    if repair.repair_xml(model.path, text.read_whole(model.path)).repairs:
        raise not_as_saved(model)


def _python(model: Model) -> list[str]:
    _require_loadable(model)
    lines = [
        "import numpy as np",
        "import openvino",
        "",
        "core = openvino.Core()",
        f"model = core.read_model({str(model.path)!r}, {str(model.weights)!r})",
        f"# {_WHY_F32}",
        "model = core.compile_model(model, 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})",
    ]
    lines.append("request = model.create_infer_request()  # it keeps any state that has no ports")
    if model.loop and model.loop.state:
        call = [
            *python_inputs(model.feeds),
            "results = request.infer(inputs | state)",
            f"outputs = [results[name] for name in {list(model.outputs)}]",
            "state = {given: results[name] for given, name, _, _ in STATE}",
        ]
        return lines + python_loop(model.loop, "np.zeros(shape, dtype)", call)
    call = [
        *python_inputs(model.feeds),
        "outputs = request.infer([*inputs.values()]).to_tuple()",
    ]  # names may be lacking
    return lines + python_loop(model.loop, "", call) if model.loop else [*lines, *call, PRINT_SHAPES]


def _cpp(model: Model) -> list[str]:
    _require_loadable(model)
    state = model.loop.state if model.loop else []
    body = [
        "ov::Core core;",
        f"// {_WHY_F32}",
        f'auto model = core.compile_model(core.read_model({c_string(model.path)}, {c_string(model.weights)}), "CPU",',
        "                                ov::hint::inference_precision(ov::element::f32));",
        "auto request = model.create_infer_request();  // it keeps any state that has no ports",
    ]
    if state:
        body += [
            "struct State { const char* input; const char* output; ov::Shape shape; };",
            "std::vector<State> state{",
            *(f"    {{{c_string(s.input)}, {c_string(s.output)}, {{{c_sizes(s.initial_shape)}}}}}," for s in state),
            "};",
            "for (auto& each : state) {",
            "    ov::Tensor zeros(model.input(each.input).get_element_type(), each.shape);",
            "    if (zeros.get_size()) std::fill_n(static_cast<char*>(zeros.data()), zeros.get_byte_size(), 0);",
            "    request.set_tensor(each.input, zeros);",
            "}",
        ]

    def key(at: int, name: str) -> str:
        """Ports need not have names, but those between which state lies do."""
        return c_string(name) if state else f"size_t({at})"

    call = []
    for at, feed in enumerate(model.feeds):
        shape = c_sizes([size if size.isdigit() else f"size_t({size})" for size in feed.sizes])
        call += [
            *c_data(f"data{at}", feed, "ov::float16"),
            f"auto input{at} = model.input({key(at, feed.port.name)});",
            f"ov::Shape shape{at}{{{shape}}};",
            f"request.set_tensor(input{at}, ov::Tensor(input{at}.get_element_type(), shape{at}, data{at}.data()));",
        ]
    call += ["request.infer();", "std::vector<ov::Tensor> outputs{"]
    call += [*(f"    request.get_tensor(model.output({key(*pair)}))," for pair in enumerate(model.outputs)), "};"]
    if state:
        call += [
            "for (auto& each : state) {  // a copy, as the next call overwrites the output",
            "    ov::Tensor next = request.get_tensor(each.output), copy(next.get_element_type(), next.get_shape());",
            "    next.copy_to(copy);",
            "    request.set_tensor(each.input, copy);",
            "}",
        ]
    report = ["for (auto& output : outputs) std::cout << output.get_shape() << std::endl;"]
    scores = "outputs[0].data<float>()", "outputs[0].get_size()", "outputs[0].get_shape().back()"
    return c_program(["#include <openvino/openvino.hpp>"], body + c_calls(model, call, report, scores))


SNIPPETS = {"python": _python, "cpp": _cpp}
