"""Many models at once: with `mconv batch`, here and on a Dask cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lxml import etree

import mconv
from helpers.commands import json_of, mconv_command, refusal
from helpers.ncnn_models import SMALL_NET, with_weights
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import signed
from mconv.support import signatures
from mconv.workflows.batches import state
from mconv.workflows.batches.options_file import options_by_model

pytestmark = pytest.mark.usefixtures("as_users_run_it")
QUICK = "batch models --to onnx --out out --no-check"


@pytest.fixture
def zoo(as_users_run_it):
    Path("models/deep").mkdir(parents=True)
    classifier(Path("models/a.onnx"))
    with_weights(Path("models/deep"), SMALL_NET, "b")


def converted(line):
    return [item["name"] for item in json_of(line)["models"] if not item["is_unchanged"]]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[8] ^= 1
    path.write_bytes(data)


def test_one_process_serves_many_models_and_a_crash_loses_only_its_own():
    Path("models").mkdir()
    for name in "abde":
        write_model(Path(f"models/{name}.onnx"), {"x": signed((1, 9))}, "y = Relu(x)")
    with_weights(Path("models"), SMALL_NET, "c")
    Path("plugin.py").write_text(
        "import os\n"
        "with open('pids', 'a+') as file:\n"
        "    print(os.getpid(), file=file, flush=True)\n"
        "    if len(open('pids').read().split()) == 3:\n"
        "        os.abort()\n"
    )
    result = mconv.batch("models", to="ncnn", out="out", plugins=["plugin.py"], jobs=1)
    assert [item.status for item in result.models] == ["ok", "ok", "error", "ok", "ok"]
    first, second, crashed, third, fourth = Path("pids").read_text().split()
    assert first == second == crashed != third == fourth


@pytest.mark.usefixtures("zoo")
def test_a_bad_model_stops_nothing():
    Path("models/broken.xml").write_text("version https://git-lfs")
    Path("models/labels.xml").write_text('<?xml version="1.0"?><annotation/>')
    write_model(Path("models/dead.onnx"), {"x": signed((1, 4))}, "y = Sub(x, x)")
    result = mconv_command("batch models --to ir --out out --jobs 2 --junit out/junit.xml")
    assert result.exit_code == 3 and "4 models: 2 ok, 1 refused, 1 could not decide" in result.stdout
    assert sorted(path.as_posix() for path in Path("out").rglob("*.bin")) == [
        "out/a.bin",
        "out/dead.bin",
        "out/deep/b.bin",
    ]
    cases = {
        case.get("name"): case.xpath("string(error/@type)") for case in etree.parse("out/junit.xml").iter("testcase")
    }
    assert cases == {"a.onnx": "", "broken.xml": "error", "dead.onnx": "undecided", "deep/b.param": ""}
    Path("options.toml").write_text('[models."deep/*"]\nprecision = "fp16"\ntolerance = 3e-5')
    assert json_of("batch models --to ir --out out --options options.toml", 1)["status"] == "different"
    Path("models/broken.xml").unlink()
    assert json_of("batch models --to ir --out out", 4)["status"] == "undecided"


@pytest.mark.usefixtures("zoo")
def test_only_what_changed_is_converted_again(monkeypatch):
    assert converted(QUICK) == ["a.onnx", "deep/b.param"]
    written = Path("out/a.onnx").stat().st_mtime_ns
    os.utime("models/a.onnx", (0, 0))
    assert converted(QUICK) == [] and Path("out/a.onnx").stat().st_mtime_ns == written
    flip_a_byte(Path("models/deep/b.bin"))
    assert converted(QUICK) == ["deep/b.param"]
    times = Path("models/deep/b.bin").stat()
    flip_a_byte(Path("models/deep/b.bin"))
    os.utime("models/deep/b.bin", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert converted(QUICK) == ["deep/b.param"]
    Path("out/a.onnx").unlink()
    assert converted(QUICK) == ["a.onnx"]
    Path("options.toml").write_text('[models."b.param"]\nprecision = "fp16"')
    assert converted(f"{QUICK} --options options.toml") == ["deep/b.param"]
    monkeypatch.setattr(state, "mconv_digest", lambda: "another version")
    assert len(converted(f"{QUICK} --options options.toml")) == 2


@pytest.mark.usefixtures("zoo")
def test_version_1_of_the_state_and_a_damaged_one():
    converted(QUICK)
    first, second = Path("out/.mconv-state").iterdir()
    record = json.loads(first.read_text())
    assert record["version"] == 1 and record.keys() == {"version", "settings", "read", "written", "result"}
    second.write_text("{")
    assert len(converted(QUICK)) == 1


@pytest.mark.usefixtures("zoo")
def test_options_for_single_models():
    Path("options.toml").write_text(
        'version = 1\n[models."*"]\ninput-shape = "1,3,20,24"\n[models."deep/b.param"]\noutput-tensor = ["c"]\n'
        '[models."a.*"]\nskip = true\n[models."typo"]\nopset = 13'
    )
    report = json_of(f"{QUICK} --options options.toml")
    ((output,),) = (item["outputs"] for item in report["models"])
    assert (output["name"], output["shape"], output["dtype"]) == ("c", [1, 8, 10, 12], "float32")
    assert report["skipped"] == [{"name": "a.onnx", "reason": "the options file says so"}]
    assert "matches no model" in report["notes"][0]
    Path("options.toml").write_text("")
    assert options_by_model(Path("options.toml"), [])[1] == ["options.toml holds no options"]
    Path("options.toml").write_text('[models."*"]\nprecison = "fp16"')
    assert "precison" in refusal(f"{QUICK} --options options.toml")


@pytest.mark.usefixtures("zoo")
def test_no_model_takes_the_place_of_another():
    classifier(Path("models/deep/b.onnx"))
    converted(QUICK)
    assert sorted(path.name for path in Path("out/deep").iterdir()) == ["b_onnx.onnx", "b_param.onnx"]
    with_weights(Path("models/deep"), SMALL_NET, "b_onnx")
    refused = [item["message"] for item in json_of(QUICK, 3)["models"] if item["status"] == "error"]
    assert len(refused) == 1 and "out/deep/b_onnx.onnx is also the target of models/deep/b.onnx" in refused[0]
    before = Path("models/a.onnx").read_bytes()
    assert "would overwrite" in json_of("batch models/a.onnx --to onnx --out models", 3)["models"][0]["message"]
    assert Path("models/a.onnx").read_bytes() == before


@pytest.mark.posix
def test_linked_folders_are_followed_and_what_is_skipped_is_listed():
    for folder in ("models/v2", "models/.cache", "elsewhere", "out/old"):
        Path(folder).mkdir(parents=True)
        with_weights(Path(folder), SMALL_NET, "it's $a #1: 100%\né")
    links = {"latest": "v2", "linked": "../elsewhere", "v2/loop": "..", "up": "..", "gone": "no", "made": "../out/old"}
    for name, destination in links.items():
        Path("models", name).symlink_to(destination)
    Path("elsewhere/back").symlink_to("../models/v2")
    for name in ("labels.xml", "net.mnn", "net.failed.onnx", "README.md"):
        Path("models", name).write_text("<!-- a > b -->\n<labels/>")
    report = json_of(QUICK)
    assert [item["files"] for item in report["models"]] == [
        [f"out/{folder}/it's $a #1: 100%\né.onnx"] for folder in ("linked", "v2")
    ]
    assert {each["name"]: each["reason"] for each in report["skipped"]} == {
        ".cache": "it is hidden",
        "gone": "it is a broken link",
        "labels.xml": "it is XML, but no model",
        "latest": "it is the same folder as models/v2",
        "linked/back": "it is the same folder as models/v2",
        "made": "it holds the results",
        "net.failed.onnx": "it has failed an earlier check",
        "net.mnn": "mconv does not read .mnn models",
        "up": "it links to a folder above itself",
        "v2/loop": "it links to a folder above itself",
    }
    assert "skipped labels.xml: it is XML, but no model" in mconv_command(QUICK).stdout
    Path("labels").mkdir()
    Path("models/labels.xml").rename("labels/a.xml")
    assert "a.xml: it is XML, but no model" in refusal("batch labels --to onnx --out out")


def small_models(count):
    Path("models").mkdir()
    for number in range(count):
        classifier(Path(f"models/{number}.onnx"))


@pytest.mark.posix
def test_an_interrupted_run_resumes():
    count = 150  # a warm process is done with a few before the signal arrives
    small_models(count)
    with subprocess.Popen(
        [sys.executable, "-m", "mconv", *QUICK.split(), "--jobs", "1"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as run:
        wait_for(lambda: list(Path("out").glob(".mconv-state/*.json")))
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130 and b"Traceback" not in run.stderr.read()
    assert 0 < len(converted(QUICK)) < count == len(list(Path("out").glob("*.onnx")))


@pytest.mark.posix
def test_a_cluster_that_loses_a_worker():
    from distributed import Client, LocalCluster

    small_models(6)
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(**settings, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as pool,
    ):
        pids = client.run(os.getpid)
        running = pool.submit(mconv.batch, "models", to="ncnn", out="out", scheduler=cluster.scheduler_address)
        wait_for(lambda: all(client.processing().values()))
        os.kill(next(iter(pids.values())), signal.SIGKILL)
        result = running.result()
        assert client.run(os.getpid) != pids
    assert [item.status for item in result.models] == ["ok"] * 6


def test_the_digest_covers_the_whole_package(tmp_path, monkeypatch):
    monkeypatch.setattr(signatures, "__file__", str(tmp_path / "support" / "signatures.py"))
    Path("converters").mkdir()
    digests = set()
    for code in ("old", "new"):
        Path("converters/writer.py").write_text(code)
        digests.add(signatures.mconv_digest.__wrapped__())
    assert len(digests) == 2
