"""The few lines that run a model in its own runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mconv.results import Port
from mconv.support import text

LANGUAGES = ("python", "cpp")
_C_TYPES = {"float32": "float", "float64": "double", "float16": "Ort::Float16_t", "bool": "bool"}


@dataclass(frozen=True)
class Model:
    """The inputs have fixed shapes, as the runtime takes them."""

    path: Path
    weights: Path
    inputs: Sequence[Port]
    outputs: Sequence[str]
    is_binary: bool


def snippet(model: Model, model_format: str, language: str) -> str:
    return "\n".join([*_WRITERS[model_format, language](model), ""])


def _c_string(name: object) -> str:
    """Octal escapes have a fixed length, and a question mark could start a trigraph."""
    return (
        '"'
        + "".join(
            chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
            for byte in text.encode(str(name))
        )
        + '"'
    )


def _zeros(port: Port) -> str:
    return f"np.zeros({port.shape}, {port.dtype!r})"


def _sizes(sizes: Sequence[object] | None) -> str:
    return ", ".join(map(str, sizes or ()))


def _ncnn_python(model: Model) -> list[str]:
    key: Callable[[str], object] = int if model.is_binary else str
    return [
        "import ncnn",
        "import numpy as np",
        "",
        "net = ncnn.Net()",
        f"net.load_param{'_bin' * model.is_binary}({str(model.path)!r})",
        f"net.load_model({str(model.weights)!r})",
        "extractor = net.create_extractor()",
        *(
            line
            for at, port in enumerate(model.inputs)
            for line in (
                f"input{at} = {_zeros(port)}",
                f"extractor.input({key(port.name)!r}, ncnn.Mat(input{at}).clone())",
            )
        ),
        f"outputs = [np.array(extractor.extract(name)[1]) for name in {[*map(key, model.outputs)]}]",
        "print([output.shape for output in outputs])",
    ]


def _onnx_python(model: Model) -> list[str]:
    return [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({str(model.path)!r})",
        "inputs = {" + ", ".join(f"{port.name!r}: {_zeros(port)}" for port in model.inputs) + "}",
        "outputs = session.run(None, inputs)",
        "print([output.shape for output in outputs])",
    ]


def _ir_python(model: Model) -> list[str]:
    return [
        "import numpy as np",
        "import openvino",
        "",
        "core = openvino.Core()",
        f"model = core.compile_model(core.read_model({str(model.path)!r}, {str(model.weights)!r}), 'CPU')",
        f"outputs = model([{', '.join(map(_zeros, model.inputs))}]).to_tuple()",
        "print([output.shape for output in outputs])",
    ]


def _main(headers: Sequence[str], body: Sequence[str]) -> list[str]:
    return [*(f"#include <{header}>" for header in headers), "", "int main() {", *(f"    {line}" for line in body), "}"]


def _ncnn_cpp(model: Model) -> list[str]:
    key = str if model.is_binary else _c_string
    body = [
        "ncnn::Net net;",
        f"if (net.load_param{'_bin' * model.is_binary}({_c_string(model.path)}) || "
        f"net.load_model({_c_string(model.weights)})) return 1;",
        "ncnn::Extractor extractor = net.create_extractor();",
    ]
    for at, port in enumerate(model.inputs):
        body += [
            f"ncnn::Mat input{at}({_sizes((port.shape or ())[::-1])});  // the innermost size comes first",
            f"input{at}.fill({'0' if port.dtype == 'int32' else '0.f'});",
            f"extractor.input({key(port.name)}, input{at});",
        ]
    for at, name in enumerate(model.outputs):
        body += [f"ncnn::Mat output{at};", f"if (extractor.extract({key(name)}, output{at})) return 1;"]
    return _main(["ncnn/net.h"], body)


def _onnx_cpp(model: Model) -> list[str]:
    body = [
        "Ort::Env env;",
        f"Ort::Session session(env, ORT_TSTR({_c_string(model.path)}), Ort::SessionOptions());",
        "Ort::AllocatorWithDefaultOptions allocator;",
        "std::vector<Ort::Value> inputs;",
    ]
    for at, port in enumerate(model.inputs):
        kind = _C_TYPES.get(port.dtype, f"{port.dtype}_t")
        body += [
            f"std::vector<int64_t> shape{at}{{{_sizes(port.shape)}}};",
            f"inputs.push_back(Ort::Value::CreateTensor<{kind}>(allocator, shape{at}.data(), shape{at}.size()));",
            f"std::fill_n(inputs[{at}].GetTensorMutableData<{kind}>(), "
            f"inputs[{at}].GetTensorTypeAndShapeInfo().GetElementCount(), {kind}());",
        ]
    body += [
        f"std::vector<const char*> input_names{{{', '.join(_c_string(port.name) for port in model.inputs)}}};",
        f"std::vector<const char*> output_names{{{', '.join(map(_c_string, model.outputs))}}};",
        "auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),",
        "                           output_names.data(), output_names.size());",
    ]
    return _main(["algorithm", "onnxruntime_cxx_api.h"], body)


def _ir_cpp(model: Model) -> list[str]:
    body = [
        "ov::Core core;",
        f"auto model = core.compile_model(core.read_model({_c_string(model.path)}, {_c_string(model.weights)}), "
        '"CPU");',
        "auto request = model.create_infer_request();",
    ]
    for at, port in enumerate(model.inputs):
        body += [
            f"ov::Tensor input{at}(model.input({at}).get_element_type(), ov::Shape{{{_sizes(port.shape)}}});",
            f"std::memset(input{at}.data(), 0, input{at}.get_byte_size());",
            f"request.set_input_tensor({at}, input{at});",
        ]
    body += [
        "request.infer();",
        *(f"ov::Tensor output{at} = request.get_output_tensor({at});" for at in range(len(model.outputs))),
    ]
    return _main(["cstring", "openvino/openvino.hpp"], body)


_WRITERS = {
    ("ncnn", "python"): _ncnn_python, ("onnx", "python"): _onnx_python, ("ir", "python"): _ir_python,
    ("ncnn", "cpp"): _ncnn_cpp, ("onnx", "cpp"): _onnx_cpp, ("ir", "cpp"): _ir_cpp,
}  # fmt: skip
