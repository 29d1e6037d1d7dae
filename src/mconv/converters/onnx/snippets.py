"""The lines that run a model in onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.converters.loops import C_LOOP_HEADERS, Feed, Loop, c_loop, python_loop
from mconv.converters.snippets import Model, c_program, c_sizes, c_string, c_type, numpy_zeros
from mconv.results import Port

_RUN = (
    "auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),",
    "                           output_names.data(), output_names.size());",
)


def _python(model: Model) -> list[str]:
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({str(model.path)!r})",
    ]
    if model.loop and model.loop.state:
        call = [
            f"outputs = session.run({list(model.outputs)} + [name for _, name, _, _ in STATE], inputs | state)",
            f"state = dict(zip(state, outputs[{len(model.outputs)}:]))",
        ]
        return lines + python_loop(model.loop, "np.zeros(shape, dtype)", call)
    return [
        *lines,
        "inputs = {" + ", ".join(f"{port.name!r}: {numpy_zeros(port)}" for port in model.inputs) + "}",
        "outputs = session.run(None, inputs)",
        "print([output.shape for output in outputs])",
    ]


def _cpp(model: Model) -> list[str]:
    body = [
        "Ort::Env env;",
        f"Ort::Session session(env, ORT_TSTR({c_string(model.path)}), Ort::SessionOptions());",
        "Ort::AllocatorWithDefaultOptions allocator;",
    ]
    if model.loop and model.loop.state:
        return c_program([*C_LOOP_HEADERS, "onnxruntime_cxx_api.h"], body + _cpp_loop(model, model.loop))
    body += _cpp_tensors("inputs", [Feed(port, "zeros") for port in model.inputs])
    body += [*_cpp_names([port.name for port in model.inputs], model.outputs), *_RUN]
    return c_program(["algorithm", "onnxruntime_cxx_api.h"], body)


def _cpp_tensors(name: str, feeds: Sequence[Feed]) -> list[str]:
    lines = [f"std::vector<Ort::Value> {name};"]
    for at, feed in enumerate(feeds):
        kind, shape, tensor = c_type(feed.port.dtype, "Ort::Float16_t"), f"{name}_shape{at}", f"{name}[{at}]"
        element = f"{kind}(float({feed.c_element()}))" if feed.port.dtype == "float16" else feed.c_element()
        lines += [
            f"std::vector<int64_t> {shape}{{{c_sizes(feed.sizes)}}};",
            f"{name}.push_back(Ort::Value::CreateTensor<{kind}>(allocator, {shape}.data(), {shape}.size()));",
            f"for (size_t i = 0, n = {tensor}.GetTensorTypeAndShapeInfo().GetElementCount(); i < n; i++)",
            f"    {tensor}.GetTensorMutableData<{kind}>()[i] = {element};",
        ]
    return lines


def _cpp_names(inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    return [
        f"std::vector<const char*> input_names{{{', '.join(map(c_string, inputs))}}};",
        f"std::vector<const char*> output_names{{{', '.join(map(c_string, outputs))}}};",
    ]


def _cpp_loop(model: Model, loop: Loop) -> list[str]:
    lines = _cpp_tensors(
        "state", [Feed(Port(each.input, each.initial_shape, each.dtype), "zeros") for each in loop.state]
    )
    inputs = [*(feed.port.name for feed in loop.feeds), *(each.input for each in loop.state)]
    lines += _cpp_names(inputs, [*model.outputs, *(each.output for each in loop.state)])
    call = [
        *_cpp_tensors("inputs", loop.feeds),
        "for (auto& each : state) inputs.push_back(std::move(each));",
        *_RUN,
        f"std::move(outputs.begin() + {len(model.outputs)}, outputs.end(), state.begin());",
    ]
    info = "outputs[0].GetTensorTypeAndShapeInfo()"
    return lines + c_loop(
        loop, call, ("outputs[0].GetTensorData<float>()", f"{info}.GetElementCount()", f"{info}.GetShape().back()")
    )


SNIPPETS = {"python": _python, "cpp": _cpp}
