"""TFLite files as people have them: in bundles and folders, beside their exports, cut off, and without the extra."""

import zipfile
from pathlib import Path

import pytest

import mconv
from helpers.commands import json_of, refusal
from helpers.tflite_models import small_net
from mconv.converters import dispatch

pytestmark = pytest.mark.usefixtures("in_own_folder")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "models").mkdir()
    return small_net(tmp_path / "models" / "net.tflite")


def test_a_bundle_names_its_models(source):
    with zipfile.ZipFile("hands.task", "w") as bundle:
        for name in ("palm.tflite", "landmarks.tflite"):
            bundle.write(source, name)
    message = refusal("convert hands.task b.param")
    assert all(words in message for words in ("MediaPipe bundle", "palm.tflite", "landmarks.tflite", "zipfile -e"))


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_a_file_that_is_cut_off_is_called_so(share, source):
    source.write_bytes(source.read_bytes()[: int(share * source.stat().st_size)])
    assert "cut off or damaged" in refusal(f"convert {source} b.param")
    assert not Path("b.param").exists()


def test_without_the_extra_the_error_gives_the_command(source, monkeypatch):
    monkeypatch.setattr(dispatch, "find_spec", lambda name: None)
    assert "pip install ai-edge-litert" in refusal(f"convert {source} b.param")


def test_a_folder_stands_for_its_one_model(source):
    assert json_of("convert models models/b.onnx")["status"] == "ok"
    assert '"b.onnx", "net.tflite"' in refusal("convert models c.onnx")


def test_in_a_batch_an_export_keeps_its_name_beside_its_source(source):
    mconv.convert(source, "models/net.onnx", check=False)
    batch = mconv.batch("models", to="ir", out="out")
    assert batch.status == "ok"
    assert {item.name: item.files[0].name for item in batch.models} == {
        "net.onnx": "net.xml",
        "net.tflite": "net_tflite.xml",
    }
