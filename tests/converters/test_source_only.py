"""A format that is only a source takes a folder, a record and a runner. They are added to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import mconv

# A file is "GAIN" and one byte for each element, by which the model multiplies its input.
READER = """
from mconv.converters.obstacles import Obstacles
from mconv.converters.reader import Reader
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.results.conversions import Port

class GainReader(Reader):
    format = "gain"

    def __init__(self, path, selection):
        super().__init__(path, path, selection)
        self.gains = list(path.read_bytes()[4:])
        self.shape = (1, len(self.gains))

    def origins(self):
        return [Origin("0", "gain", "Gain")]

    def layer_outputs(self):
        return [self.stated_ports()[1]]

    def weight_count(self):
        return len(self.gains)

    def stated_ports(self):
        return [Port("x", self.shape, "float32")], [Port("y", self.shape, "float32")]

    def build_graph(self, sizes):
        b = Builder(Graph([x := Value(self.shape, "float32", "x")]))
        b.origins = tuple(self.origins())
        b.graph.outputs = [Output("y", b.mul(x, b.const(self.gains, "float32")))]
        return b.graph, Obstacles()
"""
RUNNER = """
import numpy as np
from mconv.checker.runtimes.runner import Runner

class load(Runner):
    def infer(self, inputs):
        return [inputs[0] * np.frombuffer(self.model.path.read_bytes()[4:], "uint8")]
"""
RECORD = 'Format(key="gain", name="Gain", suffix=".gain", magic=b"GAIN", reader="mconv.converters.gain:GainReader")'


def insert(path, after, text):
    before, found, rest = path.read_text().partition(after)
    assert found
    path.write_text(before + found + text + rest)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    copy = shutil.copytree(Path(mconv.__file__).parent, tmp_path_factory.mktemp("package") / "mconv")
    (copy / "converters/gain").mkdir()
    (copy / "converters/gain/__init__.py").write_text(READER)
    insert(copy / "converters/registry.py", "FORMATS = {each.key: each for each in (", f"\n{RECORD},\n")
    (copy / "checker/runtimes/gain_runner.py").write_text(RUNNER)
    insert(copy / "checker/runtimes/table.py", "RUNTIMES = {", '"gain": Runtime("numpy", "gain_runner"),')
    return copy


@pytest.fixture
def run(package, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/net.gain").write_bytes(b"GAIN\x02\x03\x07")

    def run(line, exit_code=0):
        command, environment = (
            [sys.executable, "-m", "mconv", *line.split(), "--json"],
            {"PYTHONPATH": str(package.parent)},
        )
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, check=False)
        assert done.returncode == exit_code, done.stderr
        return json.loads(done.stdout)

    return run


def test_it_converts_and_is_checked(run, tmp_path):
    assert run("gain2onnx models/net.gain")["check"]["verdict"] == "equivalent"
    session = onnxruntime.InferenceSession(tmp_path / "models/net.onnx")
    assert session.run(None, {"x": np.float32([[1, -2, 0.5]])})[0].tolist() == [[2, -6, 3.5]]


def test_it_is_inspected(run):
    found = run("inspect models/net.gain")
    assert found["format"] == "gain" and found["obstacles"] == {"ir": [], "ncnn": [], "onnx": []}
    assert run("inspect models/net.gain --snippet python", 2)["error"] == "mconv has no snippet for Gain"


@pytest.mark.posix
def test_a_batch_and_make_find_it(run, package, tmp_path):
    (item,) = run("batch models --to ncnn --out batch --no-check")["models"]
    assert item["status"] == "ok" and (tmp_path / "batch/net.param").exists()
    command = ["make", "--dry-run", "-f", package / "cli/rules.mk", "convert", "TO=ir"]
    assert "convert 'models/net.gain' 'build/net.xml'" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_it_is_no_target(run):
    refusal = run("convert models/net.gain copy.gain", 2)
    assert refusal["error"] == "the name copy.gain is for Gain, which mconv reads but does not write"
    assert refusal["hint"] == "end it in .onnx, .param or .xml"
