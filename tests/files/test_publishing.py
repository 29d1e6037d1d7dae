"""Interruptions, full disks and rival runs lose nothing, and leave nothing behind."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mconv
from helpers.commands import mconv_command, names_in, refusal
from helpers.onnx_models import classifier
from mconv.files import publishing
from mconv.support import locks, scratch

pytestmark = pytest.mark.usefixtures("as_users_run_it")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
CONVERT = ["convert", "new.onnx", "out/m.param"]


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def start(setup, *arguments, **settings):
    command = [sys.executable, "-c", f"{setup}\nfrom mconv.cli import main\nmain()", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **settings)


@pytest.fixture
def pairs(tmp_path):
    """The files of an earlier conversion, which lie in out/, and those that new.onnx gives."""
    mconv.convert(classifier(tmp_path / "old.onnx"), "out/m.param", output_tensors=["s"], check=False)
    mconv.convert(classifier(tmp_path / "new.onnx"), "wanted/m.param", check=False)
    return contents("out"), contents("wanted")


@posix_only
@pytest.mark.parametrize("moves", range(5))
def test_a_kill_never_leaves_a_graph_beside_other_weights(moves, pairs):
    setup = f"""
import os, pathlib
done, replace = [], pathlib.Path.replace
def dying(*paths):
    len(done) == {moves} and os.kill(os.getpid(), 9)
    done.append(replace(*paths))
    len(done) == {moves} and os.kill(os.getpid(), 9)
pathlib.Path.replace = dying"""
    assert start(setup, *CONVERT, "--no-check").wait() == -signal.SIGKILL
    left = {name: data for name, data in contents("out").items() if name[0] != "."}
    assert left in pairs or "m.param" not in left
    mconv.convert("new.onnx", "out/m.param", precision="fp16", check=False)  # unlike the weights that were left
    assert names_in(Path("out")) == ["m.bin", "m.param"] and contents("out") not in pairs


@posix_only
def test_the_run_after_a_kill_spares_what_the_user_has_put_there_since(pairs):
    setup = "import os, pathlib; pathlib.Path.replace = lambda *paths: (os.rename(*paths), os.kill(os.getpid(), 9))"
    assert start(setup, *CONVERT, "--no-check").wait() == -signal.SIGKILL
    Path("out/m.bin").write_bytes(b"mine")
    assert "would overwrite out/m.bin" in refusal(" ".join(CONVERT), 2)
    assert contents("out") == {"m.bin": b"mine"}


@pytest.mark.parametrize("moves", range(4))
@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.EIO, "I/O error"), 3)])
def test_a_fault_between_two_moves_brings_the_old_pair_back(moves, error, code, pairs, monkeypatch):
    replace, calls = Path.replace, itertools.count()

    def failing(*paths):
        replace(*paths)
        if next(calls) == moves:
            raise error

    monkeypatch.setattr(Path, "replace", failing)
    assert mconv_command(f"{' '.join(CONVERT)} --no-check").exit_code == code
    assert contents("out") == pairs[0]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_no_child_outlives_a_signal_during_the_check(name, pairs, tmp_path, monkeypatch):
    for folder in ("stuck", "temp"):
        (tmp_path / folder).mkdir()
    (tmp_path / "stuck/onnxruntime.py").write_text("import os, time; os.mkdir(f'pid{os.getpid()}'); time.sleep(600)")
    setup = "import signal; signal.signal(2, signal.default_int_handler); signal.signal(1, signal.SIG_DFL)"
    search_path = os.pathsep.join(["stuck", str(Path(mconv.__file__).parents[1])])
    run = start(setup, *CONVERT, env=os.environ | {"PYTHONPATH": search_path, "TMPDIR": str(tmp_path / "temp")})
    (child,) = wait_until(lambda: [path.name[3:] for path in tmp_path.glob("pid*")])
    run.send_signal(getattr(signal, name))
    _, errors = run.communicate()
    wait_until(lambda: not is_running(child))
    assert pairs[0].items() <= contents("out").items()
    if name != "SIGKILL":
        assert (run.returncode, errors, contents("out"), contents("temp")) == (130, "", pairs[0], {})
    else:
        assert contents("temp")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
        mconv.convert("new.onnx", "out/m.param", check=False)
        assert (contents("out"), contents("temp")) == (pairs[1], {})


@posix_only
def test_only_abandoned_temporary_folders_of_this_user_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("mconv-checkout", "mconv-scratch-notes", "mconv-scratch-abcd1234"):
        (tmp_path / name).mkdir()
    (tmp_path / "mconv-scratch-link1234").symlink_to("mconv-checkout")
    before = names_in(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        scratch.clear_temporary_folders()
    assert names_in(tmp_path) == before
    before.remove("mconv-scratch-abcd1234")

    def use(number):
        with scratch.temporary_folder() as folder:
            (folder / "file").write_text(str(number))
            scratch.clear_temporary_folders()
            return int((folder / "file").read_text())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(100))) == list(range(100))
    assert (names_in(tmp_path), names_in(tmp_path / "mconv-checkout")) == (before, [])


@posix_only
def test_a_full_disk_leaves_the_old_pair(pairs):
    run = start("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", *CONVERT)
    assert (run.wait(), contents("out")) == (3, pairs[0])
    assert "cannot write out/m.param" in run.stderr.read()


@posix_only
def test_a_read_only_folder_leaves_the_old_pair(pairs, monkeypatch):
    if os.geteuid() == 0:  # permissions do not bind root

        def refused(path, *arguments, **settings):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

        monkeypatch.setattr(os, "open", refused)
    Path("out").chmod(0o555)
    assert "cannot write out/m.param" in refusal(" ".join(CONVERT))
    assert contents("out") == pairs[0]


def test_rival_runs_do_not_mix(tmp_path, monkeypatch):
    replace, order = Path.replace, []

    def slow(origin, destination):
        order.append((origin if destination.parent == tmp_path else destination).parent)
        time.sleep(0.005)
        replace(origin, destination)

    def run(number):
        with publishing.staging(tmp_path / "m.param") as folder:
            staged = [folder / "m.param", folder / "m.bin"]
            for path in staged:
                path.write_text(str(number))
            publishing.publish(staged, tmp_path)

    monkeypatch.setattr(Path, "replace", slow)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(16)))
    assert len(list(itertools.groupby(order))) == 16
    assert (names_in(tmp_path), len(set(contents(tmp_path).values()))) == (["m.bin", "m.param"], 1)


def test_locks_work_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_FCNTL", None)
    lock = locks.try_lock(tmp_path / "lock")
    assert lock is not None and locks.try_lock(tmp_path / "lock") is None
    locks.release(tmp_path / "lock", lock)
    assert names_in(tmp_path) == []


def test_the_weights_of_a_neighbour_in_the_other_format_are_spared(tmp_path):
    classifier(tmp_path / "m.onnx")
    for line in ("onnx2ir m.onnx", "onnx2ncnn m.onnx", "onnx2ir m.onnx"):
        assert mconv_command(f"{line} --no-check").exit_code == 0
    assert names_in(tmp_path) == ["m.bin", "m.ncnn.bin", "m.ncnn.param", "m.onnx", "m.xml"]
    assert "the weights of m.xml" in refusal("convert m.onnx m.param", 2)
    assert mconv.check("m.onnx", "m.xml").verdict == "equivalent"


def test_the_same_input_gives_the_same_bytes(tmp_path):
    subprocess.run([sys.executable, Path(__file__).parents[2] / "examples/image_encoder.py", "m.xml"], check=True)
    script = """import mconv, sys
source = "m.xml"
for name in ("a.onnx", "b.param", "c.xml", "d.param", "e.onnx"):
    source = mconv.convert(source, f"{sys.argv[1]}/{name}", check=False).files[0]"""
    for seed in "123":
        subprocess.run([sys.executable, "-c", script, seed], check=True, env=os.environ | {"PYTHONHASHSEED": seed})
    assert contents("1") == contents("2") == contents("3")
