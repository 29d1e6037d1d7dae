"""What `inspect` counts, and the code that it prints."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import mconv
from helpers.commands import json_of, mconv_command
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import signed

pytestmark = [
    pytest.mark.usefixtures("as_users_run_it"),
    pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"]),
]


def test_counts_and_shapes(suffix):
    mconv.convert(classifier(Path("a.onnx")), f"b{suffix}", check=False)
    report = json_of(f"inspect b{suffix} --input-shape 1,3,20,24")
    assert report["flops"] == 2 * (10 * 24 * (8 * 27 + 8 * 9 + 8 * 8) + 12 * 8)
    assert 0 <= report["weight_count"] - (216 + 8 + 72 + 64 + 96 + 12) < 8  # some formats store axes as weights
    (layer,) = [layer for layer in report["layers"] if layer["name"] == "c3_layer"]
    assert layer["outputs"][0]["shape"][-3:] == [8, 10, 24]
    assert "8, 10, 24]" in mconv_command(f"inspect b{suffix} --layers --input-shape 1,3,20,24").stdout


def test_the_python_snippet_runs_and_keeps_names_as_text(suffix):
    name = "x');\\\"??/*"
    source = write_model(Path("a.onnx"), {"x": signed((1, 3, 6, 7))}, "y = Conv(x, w)", w=(4, 3, 2, 2))
    source.write_bytes(_renamed(source, name))
    target = mconv.convert(source, f"it's {suffix}", check=False).files[0]
    code = mconv_command(f'inspect "{target}" --snippet python').stdout
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ("[(4, 5, 6)]" if suffix == ".param" else "[(1, 4, 5, 6)]")
    cpp = mconv.inspect(target, snippet="cpp").snippet
    assert "int main()" in cpp and name not in cpp and (suffix == ".xml" or r"x');\134\042\077\077/*" in cpp)


def _renamed(path, name):
    model = onnx.load(path)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    return model.SerializeToString()
