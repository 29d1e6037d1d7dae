"""What differs between operating systems, with the command in a process of its own. `make test-windows` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mconv
from helpers.commands import names_in
from helpers.onnx_models import classifier

pytestmark = pytest.mark.usefixtures("as_users_run_it")
COMMAND = [sys.executable, "-m", "mconv"]
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def run(*arguments, **variables):
    return subprocess.run([*COMMAND, *map(str, arguments)], input=b"", capture_output=True, env=os.environ | variables)


def test_each_runtime_is_timed_and_its_files_are_replaced_in_a_folder_of_any_name():
    (folder := Path("Bär 模型")).mkdir()
    mconv.convert(classifier(folder / "a.onnx"), folder / "a.xml", check=False)
    for command, source, target in [("ir2ncnn", "a.xml", "b.param"), ("ncnn2onnx", "b.param", "a.onnx")]:
        done = run(command, folder / source, folder / target, "--json", PYTHONIOENCODING="cp1252")
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        assert Path(report["files"][0]) == folder / target
        assert min(report["cost"]["source_seconds"], report["cost"]["target_seconds"]) > 0
    assert names_in(folder) == ["a.bin", "a.onnx", "a.xml", "b.bin", "b.param"]


def test_a_source_is_not_overwritten_under_other_letter_case():
    before = classifier(Path("net.onnx")).read_bytes()
    is_one_file = Path("NET.ONNX").exists()
    assert run("convert", "net.onnx", "NET.ONNX", "--no-check").returncode == (2 if is_one_file else 0)
    assert Path("net.onnx").read_bytes() == before


def test_two_runs_on_one_target_leave_one_whole_model(tmp_path):
    classifier(Path("a.onnx"))
    runs = [subprocess.Popen([*COMMAND, "convert", "a.onnx", "out/b.param", "--no-check"], **PIPES) for _ in range(2)]
    assert [(each.communicate(), each.returncode)[1] for each in runs] == [0, 0]
    assert names_in(tmp_path / "out") == ["b.bin", "b.param"]


def test_an_interrupt_during_the_check_leaves_nothing(tmp_path):
    classifier(Path("a.onnx"))
    Path("stop.py").write_text(
        "import signal\nfrom mconv.checker import rounds\n"
        "rounds._Run._play_all = lambda _: signal.raise_signal(signal.SIGTERM)"
    )
    assert run("convert", "a.onnx", "out/b.xml", "--plugin", "stop.py").returncode == 130
    assert names_in(tmp_path / "out") == []


def test_a_closed_pipe_is_no_error():
    with subprocess.Popen([*COMMAND, "inspect", classifier(Path("a.onnx")), "--layers"], **PIPES) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
