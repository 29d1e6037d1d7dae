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
    for at, port in enumerate(model.inputs):
        lines.append(f"input{at} = {numpy_zeros(port)}")
        lines.append(f"extractor.input({key(port.name)!r}, ncnn.Mat(input{at}).clone())")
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
    for at, port in enumerate(model.inputs):
        body += [
            f"ncnn::Mat input{at}({c_sizes((port.shape or ())[::-1])});  // the innermost size comes first",
            f"input{at}.fill({'0' if port.dtype == 'int32' else '0.f'});",
            f"extractor.input({key(port.name)}, input{at});",
        ]
    for at, name in enumerate(model.outputs):
        body += [f"ncnn::Mat output{at};", f"if (extractor.extract({key(name)}, output{at})) return 1;"]
    return c_program(["ncnn/net.h"], body)


SNIPPETS = {"python": _python, "cpp": _cpp}
