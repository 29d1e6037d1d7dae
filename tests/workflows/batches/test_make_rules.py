"""The rules for make never call a stale or broken result up to date."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import mconv
from helpers.commands import mconv_command
from helpers.ncnn_models import SMALL_NET, with_weights
from helpers.onnx_models import classifier
from mconv.workflows.batches import make_records

pytestmark = pytest.mark.posix
RULES = Path(mconv.__file__).parent / "cli" / "rules.mk"
QUICK = "CONVERT_FLAGS = --no-check"


@pytest.fixture(autouse=True)
def project(as_users_run_it, monkeypatch):
    monkeypatch.setenv("MAKEFLAGS", "")
    Path("models").mkdir()
    with_weights(Path("models"), SMALL_NET, "net")
    write_makefile(QUICK)


def write_makefile(*lines, above=""):
    Path("Makefile").write_text(
        "\n".join([f"MCONV = {sys.executable} -m mconv", "TO = ncnn", above, f"include {RULES}", *lines, ""])
    )


def run_make(line):
    return subprocess.run(["make", *shlex.split(line)], capture_output=True, text=True)


def make(line):
    """The command and the source of each call of mconv that make shows."""
    done = run_make(line)
    assert done.returncode == 0, done.stderr
    calls = re.findall(r"^MCONV_RECORD=.* -m mconv (.*) \|\| \{", done.stdout, re.MULTILINE)
    return [" ".join(shlex.split(call)[:2]) for call in calls]


def error_of(line):
    done = run_make(line)
    assert done.returncode == 2
    return done.stderr


def unchanged():
    """What make is told when it asks."""
    return dict(make_records.unchanged(Path("build/.mconv-state/make")))


def replace_with_a_twin(path):
    """Other content of the same size and time."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_result_is_made_again_when_its_files_or_its_command_change():
    converted = ["convert models/net.param"]
    assert make("convert") == converted
    assert run_make("--question convert").returncode == 0
    assert make("-n convert CONVERT_FLAGS='--no-check --precision fp16'") == converted
    write_makefile(QUICK, "$(OUT)/net.param: CONVERT_FLAGS += --precision fp16")
    assert make("-n convert") == converted
    write_makefile(QUICK, "lean: CONVERT_FLAGS += --precision fp16", "lean: convert")
    assert make("-n lean") == converted
    Path("build/net.bin").unlink()
    assert make("convert") == converted and Path("build/net.bin").exists()
    Path("models/net.param").unlink()
    os.utime(classifier(Path("models/net.onnx")), (0, 0))
    assert make("-n convert") == ["convert models/net.onnx"]


def test_a_record_holds_only_while_all_files_and_mconv_are_the_same(monkeypatch):
    model = onnx.load(classifier(Path("models/a.onnx")))
    onnx.save(model, "models/a.onnx", save_as_external_data=True, location="tensors", size_threshold=64)
    Path("samples").mkdir()
    np.save("samples/x.npy", np.ones((1, 3, 8, 8), "float32"))
    Path("plugin.py").write_text("# none\n")
    shutil.copy("models/net.bin", "other.bin")
    for name, source in (("a", "a.onnx"), ("net", "net.param --weights other.bin --plugin plugin.py --input samples")):
        monkeypatch.setenv("MCONV_RECORD", f"build/.mconv-state/make/{name}.json")
        assert mconv_command(f"convert --no-check models/{source} build/{name}.param").exit_code == 0
    files = {
        "a": "models/a.onnx models/tensors build/a.param build/a.bin",
        "net": "models/net.param other.bin plugin.py samples/x.npy",
    }
    for name, paths in files.items():
        for path in map(Path, paths.split()):
            assert unchanged() == {"a": "ok", "net": "ok"}
            replace_with_a_twin(path)
            assert unchanged().keys() == files.keys() - {name}, path
            replace_with_a_twin(path)
    Path("samples/new.npy").touch()
    assert unchanged() == {"a": "ok"}
    Path("build/.mconv-state/make/net.json").write_text("[]")
    assert unchanged() == {"a": "ok"}
    monkeypatch.setattr(make_records, "installation", lambda: "a later version")
    assert unchanged() == {}


def test_an_update_of_mconv_counts_in_the_run_that_installs_it():
    shutil.copytree(Path(mconv.__file__).parent, "site/mconv")
    settings = f"MCONV = env PYTHONPATH=site {sys.executable} -m mconv\nMCONV_NEEDS = install"
    write_makefile(QUICK, "install:", "\t$(UPDATE)", above=settings)
    assert make("convert") == ["convert models/net.param"]
    assert make("convert") == []
    assert make("convert UPDATE='echo >> site/mconv/errors.py'") == ["convert models/net.param"]


def test_flags_that_the_shell_computes_are_never_taken_for_the_same():
    Path("flags").write_text("--no-check")
    write_makefile("CONVERT_FLAGS = $$(cat flags)")
    assert make("convert") == make("-n convert") == ["convert models/net.param"]


def test_check_knows_how_the_model_was_converted():
    write_makefile()
    make("convert CONVERT_FLAGS='--no-check --precision fp16 --mean 2 --scale 50 --output-tensor c --seed 3'")
    weights = Path("build/net.bin").read_bytes()
    done = run_make("check")
    assert done.returncode == 0 and "conversion: --output-tensor, --seed, --mean, --scale" in done.stderr
    assert Path("build/net.bin").read_bytes() == weights and make("check") == []
    assert make("-n convert") == ["convert models/net.param"]
    assert "NOT equivalent" in run_make("check CHECK_FLAGS='--mean 0 --min-cosine 0.9999'").stdout
    assert make("-n check") == ["check models/net.param"]


def test_a_conversion_that_failed_or_was_killed_is_done_again():
    make("convert")
    Path("plugin.py").write_text("import os\nos.killpg(0, 9)\n")
    killed = subprocess.run(["make", "convert", "CONVERT_FLAGS=--plugin plugin.py"], start_new_session=True)
    assert killed.returncode == -9 and make("-n convert") == ["convert models/net.param"]
    Path("models/net.bin").write_bytes(b"cut")
    assert "net.bin" in error_of("convert") and not Path("build/net.param").exists()


def test_an_undecided_result_counts_only_while_that_is_accepted():
    write_makefile()
    Path("models/net.param").write_text("7767517\n2 2\nInput x 0 1 x 0=4\nBinaryOp zero 1 1 x y 0=2 1=1 2=0.0\n")
    Path("models/net.bin").write_bytes(b"")
    assert make("convert ACCEPT_UNDECIDED=1") == make("-n convert") == ["convert models/net.param"]
    assert make("-n convert ACCEPT_UNDECIDED=1") == []


def test_names_stay_text():
    name = 'it\'s  a: $(error x)/#1 100% "é"=`b`,&'
    Path("models", name).parent.mkdir()
    for suffix in (".param", ".bin"):
        Path("models/net" + suffix).rename(f"models/{name}{suffix}")
    write_makefile(QUICK, "CHECK_FLAGS = --seed 3")
    assert make("check") == [f"{command} models/{name}.param" for command in ("convert", "check")]
    assert Path(f"build/{name}.bin").exists() and make("check") == []


@pytest.mark.parametrize("name", ["a;b", "a*", "a?", "a[1]", "a|b", "a\\b", "a\tb"])
def test_a_name_that_make_cannot_take_is_refused(name):
    Path(f"models/{name}.onnx").touch()
    assert re.search(r'cannot take the name of "models/a.*\.onnx"; rename it', error_of("convert"))


def test_trees_that_cannot_work_are_refused():
    assert 'cannot take the folder "my models"' in error_of("convert SRC='my models'")
    assert "SRC and OUT are both models" in error_of("convert OUT=./models")
    assert "there is no model in nothing" in error_of("convert SRC=nothing")
    Path("models/gone.onnx").symlink_to("nothing")
    assert 'cannot read "models/gone.onnx"' in error_of("convert")
    Path("models/gone.onnx").unlink()
    Path("models/net.onnx").touch()
    assert {"models/net.onnx", "models/net.param"} == set(re.findall('"(.*?)"', error_of("build/net.param")))
    assert Path("models/net.param").exists()


def test_which_files_are_models():
    for folder in ("elsewhere", "beside", "models/.cache", "models/build"):
        Path(folder).mkdir()
        Path(folder, "a.onnx").touch()
    for name, destination in {"linked": "../elsewhere", "up": "..", "linked/loop": "."}.items():
        Path("models", name).symlink_to(destination)
    texts = {
        "net.xml": '\ufeff<?xml version="1.0"?>\n<!-- not a <net> -->\n<labels/>',
        "net.failed.onnx": "",
        "ir.xml": '<?xml version="1.0"?>\n<net\nname="a">',
        "pointer.xml": "version https://git-lfs",
        "page.xml": "<!DOCTYPE html><HTML>",
    }
    for name, content in texts.items():
        Path("models", name).write_text(content)
    found = ("ir.xml", "linked/a.onnx", "net.param", "page.xml", "pointer.xml")
    assert make("-n convert SRC=./models/ OUT=models/build") == [f"convert ./models/{name}" for name in found]


def test_a_source_may_be_made_by_another_rule():
    write_makefile(QUICK, "models/new.onnx:", "\tfetch $@")
    assert make("-n build/new.param") == ["convert models/new.onnx"]


def test_only_files_that_the_rules_have_made_are_replaced_or_removed():
    Path("build").mkdir()
    Path("build/net.param").write_text("mine")
    assert "which mconv has not written" in error_of("convert") and Path("build/net.param").read_text() == "mine"
    Path("build/net.param").unlink()
    make("convert")
    before = Path("build/net.bin").read_bytes()
    Path("build/net.param").unlink()
    make("convert CONVERT_FLAGS='--no-check --precision fp16'")
    assert len(Path("build/net.bin").read_bytes()) < len(before)
