"""The command as scripts see it: exit codes, JSON, and the files that it leaves."""

import importlib.metadata
import json
import os
import queue
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from openvino import opset13 as ops

import mconv
from helpers.commands import mconv_command, names_in
from helpers.ir_models import const, save, small_net
from helpers.ncnn_models import SMALL_NET, one_layer, with_weights
from mconv.cli import terminal
from mconv.cli.arguments import group
from mconv.converters.ncnn.writer import NcnnWriter
from mconv.ir import ops as ir_ops

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("as_users_run_it")


@pytest.fixture
def ir(tmp_path):
    return save(tmp_path / "net.xml", small_net, [(1, 3, -1, -1)])


def test_json_is_alone_on_stdout_and_describes_the_target(ir):
    result = mconv_command("convert net.xml out.param --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"], report["files"]) == (0, "ok", ["out.param", "out.bin"])
    floats = {"dtype": "float32", "range": None, "bounds": {}, "scale": None, "zero_point": None, "index": None}
    assert report["inputs"] == [{"name": "in0", "shape": [3, "H", "W"], **floats, "finite": True}]
    assert report["outputs"] == [{"name": "out0", "shape": [5, "(H+1)//2", "(W+1)//2"], **floats, "finite": False}]
    assert report["check"]["verdict"] == "equivalent"
    first, second, *_ = (shapes["in0"][2:] for shapes in report["check"]["input_shapes"])
    assert len({*first, *second}) == 4


def test_default_names_never_overwrite_the_source(ir, tmp_path):
    weights = ir.with_suffix(".bin").read_bytes()
    for line in ("ir2ncnn net.xml", "ir2onnx net.xml", "ncnn2ir net.ncnn.param", "onnx2ir net.onnx other.xml"):
        assert mconv_command(f"{line} --no-check").exit_code == 0
    assert {"net.ncnn.param", "net.onnx", "net.ncnn.ov.xml", "other.bin"} <= set(names_in(tmp_path))
    clash = mconv_command("convert net.xml net.param")
    assert (clash.exit_code, ir.with_suffix(".bin").read_bytes()) == (2, weights)
    assert "net.ncnn.param" in clash.stderr


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("convert net.xml out.tflite", 2, "end it in .onnx"),
        ("ncnn2onnx net.xml", 2, "is OpenVINO IR, not ncnn"),
        ("ir2onnx net.xml out.param", 2, "end it in .onnx"),
        ("ir2onnx net.xml --opset 9", 2, "13 to 23"),
        ("ir2ncnn net.xml --opset 17", 2, "only ONNX"),
        ("ir2onnx net.xml --input-shape 1,3,0,4", 2, '"0" in --input-shape'),
        ("ir2onnx net.xml --plugin missing.py", 2, "missing.py"),
        ("ir2onnx missing.xml", 3, "No such file"),
        ("ir2onnx net.bin", 3, "name net.xml"),
        ("ir2onnx net.xml --weights missing.bin", 3, "missing.bin are missing"),
        ("ir2onnx net.xml --input-shape image=1,3,8,8", 3, 'its inputs are "in0"'),
        ("ir2onnx net.xml --input-shape 1,4,8,8", 3, "4 against 3"),
        ("ir2onnx net.xml --output-tensor relo", 3, '"relu"'),
        ("ir2onnx net.xml net.xml/out.onnx", 3, "cannot write"),
        ("synth net.xml out.param", 3, "only for ncnn"),
    ],
)
def test_errors_name_the_way_out_and_leave_nothing(line, code, words, ir, tmp_path):
    result = mconv_command(f"{line} --json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (code, "error")
    assert words in result.stderr
    assert "hint: " in result.stderr
    assert names_in(tmp_path) == ["net.bin", "net.xml"]


@pytest.mark.parametrize("target", ["out.param", "out.xml"])
def test_check_finds_one_damaged_weight(target, ir, tmp_path):
    assert mconv_command(f"convert net.xml {target} --no-check").exit_code == 0
    assert mconv_command(f"check net.xml {target}").exit_code == 0
    stored = np.fromfile("out.bin", "float32")
    stored[40] += 0.25
    stored.tofile("out.bin")
    result = mconv_command(f"check net.xml {target}")
    assert result.exit_code == 1
    assert "NOT equivalent" in result.stdout


def test_check_takes_shapes_and_outputs_from_the_other_file(tmp_path):
    with_weights(tmp_path, SMALL_NET)
    assert mconv_command("ncnn2onnx model.param --input-shape 1,3,9,12 --output-tensor b --no-check").exit_code == 0
    for line in ("check model.param model.onnx", "check model.onnx model.onnx"):
        report = json.loads(mconv_command(f"{line} --json").stdout)
        assert (report["status"], report["outputs"][0]["name"], report["input_shapes"]) == (
            "ok",
            "b",
            [{"data": [1, 3, 9, 12]}],
        )


def test_a_wrong_result_is_kept_under_another_name(ir, tmp_path, monkeypatch):
    monkeypatch.setitem(NcnnWriter.handlers, ir_ops.Relu, lambda w, node: w.elementwise(node, "AbsVal"))
    result = mconv_command("convert net.xml out.param --json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (1, "different")
    assert names_in(tmp_path) == ["net.bin", "net.xml", "out.failed.bin", "out.failed.param"]


def test_a_constant_output_leaves_the_check_undecided_but_writes_the_model(tmp_path):
    with_weights(tmp_path, one_layer("Clip 0=1000.0 1=2000.0", 1))
    result = mconv_command("ncnn2onnx model.param --input-shape 1,4,5")
    assert (result.exit_code, (tmp_path / "model.onnx").exists()) == (4, True)
    assert "constant" in result.stdout


def test_the_suggested_cut_works(tmp_path):
    def detector(x):
        features = ops.relu(x, name="the features")
        return [ops.non_zero(ops.sigmoid(features, name="scores")), ops.non_zero(features)]

    save(tmp_path / "net.xml", detector, [(1, 9)])
    refusal = mconv_command("ir2ncnn net.xml")
    assert refusal.exit_code == 3
    assert refusal.stderr.count("depends on the data") == 2
    options = refusal.stderr.strip().partition("stop before them with ")[2].partition("; or")[0]
    report = json.loads(mconv_command(f"ir2ncnn net.xml {options} --json").stdout)
    assert (report["status"], {port["name"] for port in report["outputs"]}) == ("ok", {"the_features"})


@pytest.mark.parametrize("start", ["net.xml", "net.onnx", "net.ncnn.param"])
def test_cutting_at_both_ends(start, ir):
    mconv.convert(ir, to="onnx", check=False)
    mconv.convert(ir, to="ncnn", check=False)
    conversion = mconv.convert(
        start, "part.onnx", input_tensors=["relu"], output_tensors=["out0"], input_shapes="1,8,5,6"
    )
    assert (conversion.status, conversion.inputs) == ("ok", [mconv.Port("relu", (1, 8, 5, 6), "float32")])


def test_inspect_tells_which_targets_are_open_without_weights(tmp_path):
    save(tmp_path / "net.xml", lambda x: ops.non_zero(ops.add(x, const(1.0))), [(2, 3)]).with_suffix(".bin").unlink()
    report = json.loads(mconv_command("inspect net.xml --json").stdout)
    assert (report["obstacles"]["onnx"], len(report["obstacles"]["ncnn"]), report["weight_bytes"]) == ([], 1, None)
    assert "to ncnn: blocked" in mconv_command("inspect net.xml --layers").stdout


def test_unusual_paths(tmp_path):
    folder = tmp_path / "my-models" / "模型 v1.2"
    folder.mkdir(parents=True)
    source = with_weights(folder, SMALL_NET, name="a-b")
    assert mconv.convert(source, to="onnx").files == [folder / "a-b.onnx"]
    assert mconv.convert(folder / "a-b.onnx", folder / "new" / "c d.param").status == "ok"


def test_the_checkout_shim_runs_and_imports_no_runtime_for_help():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "cli.py", "--help"], capture_output=True, text=True, check=True
    )
    assert "ncnn2onnx" in done.stdout
    assert not {"numpy", "onnx", "openvino", "ncnn"} & {
        line.split("|")[-1].strip() for line in done.stderr.splitlines()
    }


@pytest.mark.parametrize(
    ("script", "model", "route"),
    [("image_encoder.py", "m.xml", "ir2ncnn"), ("pose_network.py", "m.param", "ncnn2onnx")],
)
def test_examples(script, model, route):
    subprocess.run([sys.executable, ROOT / "examples" / script, model], check=True, env=os.environ)
    assert mconv_command(f"{route} {model}").exit_code == 0


def commands_of(parent, path=()):
    for name, command in parent.commands.items():
        if not command.hidden:
            yield " ".join([*path, name])
        yield from commands_of(command, (*path, name)) if hasattr(command, "commands") else ()


@pytest.mark.parametrize("command", list(commands_of(group)))
def test_help_has_an_example(command):
    assert f"mconv {command}" in mconv_command(f"{command} --help").stdout.partition("Example")[2]


def test_version():
    assert importlib.metadata.version("mconv") in mconv_command("--version").stdout


@pytest.mark.parametrize(
    ("words", "offer"),
    [
        ("mconv ir2n", "plain,ir2ncnn"),
        ("mconv convert a --precision fp1", "plain,fp16"),
        ("mconv convert mod", "file,mod"),
    ],
)
def test_shell_completion(words, offer):
    asked = {"_MCONV_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    done = subprocess.run([sys.executable, "-m", "mconv"], env=os.environ | asked, capture_output=True, text=True)
    assert done.stdout.split() == [offer]


def test_a_log_names_a_long_step_while_it_runs(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(terminal, "_QUIET_S", 0.001)
    monkeypatch.setattr(terminal, "say", lambda line, file: lines.put(line))
    with terminal.progress() as progress:
        progress("simulating")
        said = (line for line in iter(lambda: lines.get(timeout=60), None) if "starting" not in line)
        assert [next(said), next(said)] == ["simulating", "still simulating"]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_shows_progress_in_colour_unless_asked_not_to(no_color, ir):
    screen, device = os.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    with subprocess.Popen([sys.executable, "-m", "mconv", "ir2onnx", ir], stderr=device, env=environment):
        os.close(device)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    assert b"checking on " in shown  # which outlasts a frame of the spinner, as it starts the runtimes
    assert bool(re.search(rb"\x1b\[3\d", shown)) == (not no_color)
