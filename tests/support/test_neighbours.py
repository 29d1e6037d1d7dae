"""No command overwrites the weights of another model, whatever its graph is called."""

import struct
from pathlib import Path

import onnx
import pytest

import mconv
from helpers.commands import json_of, mconv_command, refusal
from helpers.ncnn_models import with_weights
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted, signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")
X, W = signed((1, 300)), signed((300, 5), 1)
LINES = ["Input x 0 1 x 0=8", "InnerProduct y 1 1 x y 0=4 2=32"]
# The same graph as ncnn2mem writes it.
BINARY = struct.pack("<20i", 7767517, 2, 2, 16, 0, 1, 0, 0, 8, -233, 15, 1, 1, 0, 1, 0, 4, 2, 32, -233)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def neighbour(name):
    """An ncnn model with its graph in `name` and its weights in mine.bin."""
    graph = with_weights(Path(), LINES, "mine").rename(name)
    Path("graph.txt").unlink()
    if name.endswith(".bin"):
        graph.write_bytes(BINARY)


@pytest.fixture(autouse=True)
def source(tmp_path):
    return write_model(tmp_path / "other.onnx", {"x": X}, "y = MatMul(x, w)", w=W)


@pytest.mark.parametrize("target", ["mine.xml", "mine.param"])
@pytest.mark.parametrize(
    "name", ["mine.param.txt", "mine.param.bin", "mine.txt", "mine.proto", "mine", "mine.param.bak", "mine-opt.param"]
)
def test_a_target_that_would_take_the_weights_is_refused(name, target):
    neighbour(name)
    before = contents()
    assert f"the weights of {name}" in refusal(f"convert other.onnx {target} --no-check", 2)
    assert contents() == before


def test_the_default_target_steps_aside(source):
    neighbour("mine.param.txt")
    source.rename("mine.onnx")
    before = contents()
    assert json_of("onnx2ir mine.onnx --no-check")["files"] == ["mine.ov.xml", "mine.ov.bin"]
    assert before.items() <= contents().items()


def test_synth_spares_them_too():
    neighbour("mine.param.bin")
    with_weights(Path(), LINES, "second")
    before = contents()
    assert "the weights of mine.param.bin" in refusal("synth second.param mine.param", 2)
    assert contents() == before


def test_a_binary_graph_is_not_taken_for_old_weights():
    neighbour("mine.param.bin")
    assert "is an ncnn graph" in refusal("convert other.onnx mine.param.xml --no-check", 2)
    assert Path("mine.param.bin").read_bytes() == BINARY


def test_the_external_data_of_an_onnx_model_is_spared(source):
    onnx.save(onnx.load(source), "large.onnx", save_as_external_data=True, location="mine.bin")
    before = contents()
    assert "the weights of large.onnx" in refusal("convert other.onnx mine.xml --no-check", 2)
    assert contents() == before


def test_a_report_does_not_take_their_place():
    neighbour("mine.param.txt")
    before = contents()
    assert "the weights of mine.param.txt" in refusal("convert other.onnx out.onnx --save-reference mine.bin", 2)
    assert before.items() <= contents().items()


@pytest.mark.parametrize("target", ["mine.xml", "mine.param"])
def test_an_earlier_result_is_replaced(target, source):
    Path("mine.txt").write_text("Notes on the model\n")
    assert mconv_command(f"convert other.onnx {target} --precision fp16 --no-check").exit_code == 0
    assert_close(run_converted(mconv.convert(source, target, check=False), [X])[0], X @ W)
