"""Runs the code that `inspect` prints, with a ramp in the place of each input of zeros."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import openvino
import pytest

# Each prints every element of `output`.
_ELEMENTS = {
    ".param": "ncnn::Mat flat = output.reshape(output.w * output.h * output.d * output.c);"
    "for (int i = 0; i < flat.w; i++) std::cerr << flat[i] << ' ';",
    ".onnx": "for (size_t i = 0; i < output.GetTensorTypeAndShapeInfo().GetElementCount(); i++)"
    "std::cerr << output.GetTensorData<float>()[i] << ' ';",
    ".xml": "for (size_t i = 0; i < output.get_size(); i++) std::cerr << output.data<float>()[i] << ' ';",
}


def ramp(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)) * 3 % 7).reshape(shape).astype(dtype)


def run_python(code, _path):
    """The flat outputs of the last call, and the tokens if it generates."""
    printed = []
    names = {"ramp": ramp, "print": printed.append}
    exec(code.replace("np.zeros([", "ramp(["), names)
    assert printed == [names.get("tokens", [output.shape for output in names["outputs"]])]
    return [output.ravel() for output in names["outputs"]], names.get("tokens")


def run_cpp(code, path):
    code = re.sub(r"((?:data|pixels)\d+\[i\] = (?:\S+\(float\()?)0", r"\1i * 3 % 7", code)
    printing = f'for (auto& output : outputs) {{ std::cerr << "\\noutput "; {_ELEMENTS[path.suffix]} }}\n'
    end = code.rindex("past += count;" if "past += count;" in code else "}")
    Path("main.cpp").write_text(code[:end] + printing + code[end:])
    flags = ["-std=c++17", "-Wall", "-Werror", *compiler_flags(path.suffix)]
    subprocess.run([os.environ.get("CXX", "c++"), "main.cpp", "-o", "main", *flags], check=True)
    done = subprocess.run(["./main"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr
    rows = re.findall(r"^output (.*)", done.stderr, re.MULTILINE)
    count = len(rows) // 8 if "past += count;" in code else len(rows)
    tokens = [*map(int, done.stdout.split())] if "tokens" in code else None
    return [np.array(row.split(), float) for row in rows[-count:]], tokens


def compiler_flags(suffix):
    if suffix == ".xml":
        folder = Path(openvino.__file__).parent
        return _linking(folder / "include", next(folder.glob("libs/libopenvino.so*")))
    name, header = {".param": ("ncnn", "net.h"), ".onnx": ("onnxruntime", "onnxruntime_cxx_api.h")}[suffix]
    if not (prefix := os.environ.get(f"MCONV_{name.upper()}_PREFIX")):
        pytest.skip(f"{name.upper()}_PREFIX does not name an installation of {name} for C++")
    (include,) = (path.parent for path in Path(prefix, "include").rglob(header))
    return _linking(include, next(Path(prefix).glob(f"lib*/lib{name}.so")))


def _linking(include, library):
    return ["-isystem", include, library, f"-L{library.parent}", f"-Wl,-rpath,{library.parent}"]
