"""The lines that run a model in ncnn."""

from __future__ import annotations

from collections.abc import Callable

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
        "extractor = net.create_extractor()",
    ]
    for index, port in enumerate(model.inputs):
        lines.append(f"input{index} = {numpy_zeros(port)}")
        lines.append(f"extractor.input({key(port.name)!r}, ncnn.Mat(input{index}).clone())")
    lines.append(f"outputs = [np.array(extractor.extract(name)[1]) for name in {[*map(key, model.outputs)]}]")
    lines.append("print([output.shape for output in outputs])")
    return lines


def _cpp(model: Model) -> list[str]:
    key = str if model.is_binary else c_string
    body = [
        "ncnn::Net net;",
        f"if (net.{_loader(model)}({c_string(model.path)}) || net.load_model({c_string(model.weights)})) return 1;",
        "ncnn::Extractor extractor = net.create_extractor();",
    ]
    for index, port in enumerate(model.inputs):
        sizes, zero = c_sizes((port.shape or ())[::-1]), "0" if port.dtype == "int32" else "0.f"
        body.append(f"ncnn::Mat input{index}({sizes});  // the innermost size comes first")
        body.append(f"input{index}.fill({zero});")
        body.append(f"extractor.input({key(port.name)}, input{index});")
    for index, name in enumerate(model.outputs):
        body.append(f"ncnn::Mat output{index};")
        body.append(f"if (extractor.extract({key(name)}, output{index})) return 1;")
    return c_program(["ncnn/net.h"], body)


SNIPPETS = {"python": _python, "cpp": _cpp}
