"""The lines that run a model in onnxruntime."""

from __future__ import annotations

from mconv.converters.loops import PRINT_SHAPES, Feed, python_loop
from mconv.converters.snippets import (
    Model,
    c_calls,
    c_data,
    c_program,
    c_sizes,
    c_string,
    python_inputs,
)
from mconv.results.conversions import Port

_HALF = "Ort::Float16_t"


def _python(model: Model) -> list[str]:
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({str(model.path)!r})",
    ]
    if model.loop and model.loop.state:
        call = [
            *python_inputs(model.feeds),
            f"outputs = session.run({list(model.outputs)} + [name for _, name, _, _ in STATE], inputs | state)",
            f"state = dict(zip(state, outputs[{len(model.outputs)}:]))",
        ]
        return lines + python_loop(model.loop, "np.zeros(shape, dtype)", call)
    call = [*python_inputs(model.feeds), "outputs = session.run(None, inputs)"]
    return lines + python_loop(model.loop, "", call) if model.loop else [*lines, *call, PRINT_SHAPES]


def _cpp(model: Model) -> list[str]:
    state = model.loop.state if model.loop else []
    inputs = [*(feed.port.name for feed in model.feeds), *(each.input for each in state)]
    outputs = [*model.outputs, *(each.output for each in state)]
    body = [
        "Ort::Env env;",
        f"Ort::Session session(env, ORT_TSTR({c_string(model.path)}), Ort::SessionOptions());",
        "auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);",
        f"std::vector<const char*> input_names{{{', '.join(map(c_string, inputs))}}};",
        f"std::vector<const char*> output_names{{{', '.join(map(c_string, outputs))}}};",
    ]
    call = ["std::vector<Ort::Value> inputs;"]
    for at, feed in enumerate(model.feeds):
        call += _cpp_tensor("inputs", f"data{at}", feed)
    if state:
        body.append("std::vector<Ort::Value> state;")
        for at, each in enumerate(state):
            body += _cpp_tensor("state", f"zeros{at}", Feed(Port(each.input, each.initial_shape, each.dtype), 0))
        call.append("for (auto& each : state) inputs.push_back(std::move(each));")
    call += [
        "auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),",
        "                           output_names.data(), output_names.size());",
    ]
    if state:
        call += [
            f"std::move(outputs.begin() + {len(model.outputs)}, outputs.end(), state.begin());",
            f"outputs.erase(outputs.begin() + {len(model.outputs)}, outputs.end());",
        ]
    report = [
        "for (auto& output : outputs) {",
        "    if (!output.IsTensor()) continue;",
        "    for (int64_t size : output.GetTensorTypeAndShapeInfo().GetShape()) std::cout << size << ' ';",
        "    std::cout << std::endl;",
        "}",
    ]
    info = "outputs[0].GetTensorTypeAndShapeInfo()"
    scores = "outputs[0].GetTensorData<float>()", f"{info}.GetElementCount()", f"{info}.GetShape().back()"
    return c_program(["#include <onnxruntime_cxx_api.h>"], body + c_calls(model, call, report, scores))


def _cpp_tensor(tensors: str, data: str, feed: Feed) -> list[str]:
    """Appends a tensor that borrows its elements from the vector `data`."""
    pointer = f"reinterpret_cast<bool*>({data}.data())" if feed.port.dtype == "bool" else f"{data}.data()"
    shape = f"{data}_shape"
    tensor = f"Ort::Value::CreateTensor(memory, {pointer}, {data}.size(), {shape}.data(), {shape}.size())"
    return [
        *c_data(data, feed, _HALF),
        f"std::vector<int64_t> {shape}{{{c_sizes(feed.sizes)}}};",
        f"{tensors}.push_back({tensor});",
    ]


SNIPPETS = {"python": _python, "cpp": _cpp}
