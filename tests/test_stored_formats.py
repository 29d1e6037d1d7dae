"""Files of version 1 of each stored format, spelled out as release 0.1 writes them, must keep opening."""

import json
from pathlib import Path

import numpy as np
import pytest

import mconv

NET = "7767517\n2 2\nInput x 0 1 x 0=4\nAbsVal abs 1 1 x y\n"
CONVERTED_NET = (
    "7767517\n2 2\n"
    "Input                    x                        0 1 x\n"
    "AbsVal                   abs                      1 1 x y\n"
)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/net.param").write_bytes(NET.encode())
    Path("models/net.bin").touch()


def test_pipeline_json():
    stages = [
        {"name": "day_a", "model": "day_a.xml", "inputs": ["in"], "outputs": ["out"], "asset": "s.bin",
         "group": "day", "split_is_guess": True},
        {"name": "day_b", "model": "day_b.onnx", "inputs": ["in", "gain", "table"], "outputs": ["out"],
         "group": "day", "split_is_guess": False, "input_shapes": {"in": [1, 3, "H", "W"]}},
    ]  # fmt: skip
    document = {
        "format": "mconv-pipeline",
        "version": 1,
        "numbers": ["7"],
        "assets": ["a.bin"],
        "groups": [{"name": "day", "numbers": ["512", "2"]}],
        "stages": stages,
        "wires": [{"from": {"stage": "day_a", "tensor": "out"}, "to": {"stage": "day_b", "tensor": "in"}}],
        "feeds": [
            {"to": {"stage": "day_b", "tensor": "gain"}, "constant": 0.5},
            {"to": {"stage": "day_b", "tensor": "table"}, "asset": "a.bin"},
        ],
    }
    Path("old.json").write_text(json.dumps(document))
    mconv.export_pipeline("old.json", "new.json")
    assert json.loads(Path("new.json").read_text()) == document
    mconv.export_pipeline("old.json", "new.txt")
    assert Path("new.txt").read_text() == "7\na.bin\n512 2\nday_a.xml s.bin in out\nday_b.onnx in gain table out\n"


@pytest.mark.parametrize("perturbed_runs", [0, 2])
def test_reference(perturbed_runs):
    manifest = {
        "format": "mconv-reference", "version": 1, "source": "net.param",
        "inputs": [{"name": "x", "shape": [1, 4], "dtype": "float32", "table_rows": 0}], "states": [],
        "outputs": ["y"], "arithmetic": "fp32", "detections": [], "constants": [],
        "rounds": [{"sequences": [1, 1], "echoes": perturbed_runs}],
    }  # fmt: skip
    arrays = {}
    for case, values in enumerate([[0.7, 0.3, 0.02, -0.5], [0.1, -0.8, -0.4, 1.0, 0.3, -0.6]]):
        arrays[f"0/{case}/input/0"] = np.float32([values])
        for part in ("output", *(f"echo{run}" for run in range(perturbed_runs))):
            arrays[f"0/{case}/{part}/0"] = np.abs(np.float32(values))
    np.savez_compressed("old.npz", manifest=json.dumps(manifest), **arrays)
    assert mconv.check("old.npz", "models/net.param").verdict == "equivalent"
    Path("models/net.param").write_text(NET.replace("AbsVal", "ReLU"))
    assert mconv.check("old.npz", "models/net.param").verdict == "different"


def test_batch_options():
    Path("models/skipped.param").write_text(NET)
    Path("models/net.bin").rename("elsewhere.bin")
    np.save("x.npy", np.float32([[1, -2, 3, -4, 5, -6]]))
    Path("old.toml").write_text("""
        version = 1

        [models."net.param"]
        input-shape = "x=1,6"
        input-tensor = []
        output-tensor = ["y"]
        weights = "elsewhere.bin"
        precision = "fp32"
        opset = 14
        check = true
        keep-float = "abs"
        input = "x=x.npy"
        samples = 1
        seed = 3
        tolerance = 1e-4
        top-k = 2
        timeout = 60
        mean = 0.5
        scale = [2]
        reverse-channels = false

        [models."skipped.*"]
        skip = true
        calibrate = "pictures"
        min-cosine = 0.99
    """)
    (item,) = mconv.batch("models", to="onnx", out="out", options="old.toml").models
    assert (item.name, item.status, item.message) == ("net.param", "ok", "")
    assert item.inputs == [mconv.Port("x", (1, 6), "float32")]


def test_batch_state():
    def signature(size, sha256):
        return {"size": size, "mtime_ns": 1798277433056718660, "sha256": sha256}

    empty = signature(0, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855")
    code = "bbb568241a0f5ae73632d070450869498a0c0befa991b7e2b6b2e0709c9c17c1"
    record = {
        "version": 1,
        "settings": {
            "mconv": code,
            "options": {"precision": "keep", "opset": None, "check": False},
            "named": ["../models/net.param", "../models/net.bin"],
        },
        "read": {
            "../models/net.param": signature(49, "b132f49a90bd8210aa2bcfc977d97338bdb99edf2b907b8aacaf91d87e7a3e78"),
            "../models/net.bin": empty,
        },
        "written": {
            "net.param": signature(126, "3ab46df5601d1b058d2bbb5218a436a30c448a0bec4b5363c70cdf3b0970b693"),
            "net.bin": empty,
        },
        "result": {
            "status": "ok",
            "message": "",
            "inputs": [{"name": "x", "shape": ["W"], "dtype": "float32"}],
            "outputs": [{"name": "y", "shape": ["W"], "dtype": "float32"}],
            "notes": [],
        },
    }
    Path("out/.mconv-state").mkdir(parents=True)
    (path := Path("out/.mconv-state/9746c511024b24e759b4af51f6183968.json")).write_text(json.dumps(record, indent=1))
    Path("out/net.param").write_bytes(CONVERTED_NET.encode())
    Path("out/net.bin").touch()

    # It tells that the files are the batch's own, which a later release converts again.
    (item,) = mconv.batch("models", to="ncnn", out="out", check=False).models
    assert (item.is_unchanged, item.status, item.files[0].name) == (False, "ok", "net.param")

    path.write_text(json.dumps(record | {"settings": json.loads(path.read_text())["settings"]}))
    Path("out/net.param").write_bytes(CONVERTED_NET.encode())
    (item,) = mconv.batch("models", to="ncnn", out="out", check=False).models
    assert (item.is_unchanged, item.outputs) == (True, [mconv.Port("y", ("W",), "float32")])
