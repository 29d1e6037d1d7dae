"""The lines that run a model in ncnn."""

from __future__ import annotations

from collections.abc import Callable

from mconv.converters.loops import C_LOOP_HEADERS, Loop, c_loop, python_loop
from mconv.converters.snippets import Model, c_program, c_sizes, c_string, numpy_zeros


def _loader(model: Model) -> str:
    return "load_param_bin" if model.is_binary else "load_param"


def _python(model: Model) -> list[str]:
    key: Callable[[str], object] = int if model.is_binary else str
    lines = [
        "import ncnn",
        "import numpy as np",
        "",
        "net = ncnn.Net()",
        f"net.{_loader(model)}({str(model.path)!r})",
        f"net.load_model({str(model.weights)!r})",
    ]
    outputs = f"outputs = [np.array(extractor.extract(name)[1]) for name in {[*map(key, model.outputs)]}]"
    if model.loop:
        name = "int(name)" if model.is_binary else "name"
        call = [
            "extractor = net.create_extractor()",
            "for name, mat in ({name: as_mat(array) for name, array in inputs.items()} | state).items():",
            f"    extractor.input({name}, mat)",
            outputs,
            "# Caches have a layout of their own, so they stay Mats, and type=1 leaves them as they are.",
            f"state = {{given: extractor.extract({name}, type=1)[1] for given, name, _, _ in STATE}}",
        ]
        empty = "ncnn.Mat() if 0 in shape else as_mat(np.zeros(shape, dtype))"
        lines += [
            "",
            "",
            "def as_mat(array):",
            "    return ncnn.Mat(array).clone()  # without a clone, it only borrows",
            "",
        ]
        return lines + python_loop(model.loop, empty, call)
    lines.append("extractor = net.create_extractor()")
    for index, port in enumerate(model.inputs):
        lines.append(f"input{index} = {numpy_zeros(port)}")
        lines.append(f"extractor.input({key(port.name)!r}, ncnn.Mat(input{index}).clone())")
    lines.append(outputs)
    lines.append("print([output.shape for output in outputs])")
    return lines


def _cpp(model: Model) -> list[str]:
    key = str if model.is_binary else c_string
    body = [
        "ncnn::Net net;",
        f"if (net.{_loader(model)}({c_string(model.path)}) || net.load_model({c_string(model.weights)})) return 1;",
    ]
    if model.loop:
        return c_program([*C_LOOP_HEADERS, "ncnn/net.h"], body + _cpp_loop(model, model.loop, key))
    body.append("ncnn::Extractor extractor = net.create_extractor();")
    for index, port in enumerate(model.inputs):
        sizes, zero = c_sizes((port.shape or ())[::-1]), "0" if port.dtype == "int32" else "0.f"
        body.append(f"ncnn::Mat input{index}({sizes});  // the innermost size comes first")
        body.append(f"input{index}.fill({zero});")
        body.append(f"extractor.input({key(port.name)}, input{index});")
    return c_program(["ncnn/net.h"], body + _cpp_outputs(model, key))


def _cpp_outputs(model: Model, key: Callable[[str], str]) -> list[str]:
    lines = []
    for index, name in enumerate(model.outputs):
        lines += [f"ncnn::Mat output{index};", f"if (extractor.extract({key(name)}, output{index})) return 1;"]
    return lines


def _cpp_loop(model: Model, loop: Loop, key: Callable[[str], str]) -> list[str]:
    blob = "int" if model.is_binary else "const char*"
    lines = [f"struct State {{ {blob} input; {blob} output; ncnn::Mat mat; }};", "std::vector<State> state{"]
    for each in loop.state:
        sizes = "" if 0 in each.initial_shape else c_sizes(each.initial_shape[::-1])
        lines.append(f"    {{{key(each.input)}, {key(each.output)}, ncnn::Mat({sizes})}},")
    lines += ["};", "for (auto& each : state) if (!each.mat.empty()) each.mat.fill(0.f);"]
    call = ["ncnn::Extractor extractor = net.create_extractor();"]
    for at, feed in enumerate(loop.feeds):
        kind = "int" if feed.port.dtype == "int32" else "float"
        size = "count" if feed.content == "tokens" else f"int(input{at}.total())"
        call += [
            f"ncnn::Mat input{at}({c_sizes(feed.sizes[::-1])});",
            f"for (int i = 0; i < {size}; i++) (({kind}*)input{at})[i] = {feed.c_element()};",
            f"extractor.input({key(feed.port.name)}, input{at});",
        ]
    call += [
        "for (auto& each : state) extractor.input(each.input, each.mat);",
        *_cpp_outputs(model, key),
        "// Caches have a layout of their own, and the type 1 leaves them as they are.",
        "for (auto& each : state) if (extractor.extract(each.output, each.mat, 1)) return 1;",
    ]
    return lines + c_loop(loop, call, ("(const float*)output0", "output0.w * output0.h", "output0.w"))


SNIPPETS = {"python": _python, "cpp": _cpp}
