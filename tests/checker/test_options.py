"""The user's inputs and limits, saved references, and results for CI."""

import json
from pathlib import Path

import numpy as np
import pytest
from lxml import etree
from PIL import Image

import mconv
from helpers.commands import json_of, mconv_command, refusal
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole
from mconv.checker.compare import measures
from mconv.testing import assert_equivalent

pytestmark = pytest.mark.usefixtures("as_users_run_it")
PIXELS = whole((20, 24, 3), 0, 256, "uint8")


@pytest.fixture
def pair(as_users_run_it):
    """Two models that lie 1% apart."""
    classifier(Path("a.onnx"))
    classifier(Path("b.onnx"), w4=lambda values: values * 1.01)


def stored(part, path="ref.npz"):
    with np.load(path) as arrays:
        return [arrays[key] for key in arrays if f"/{part}/0" in key]


@pytest.mark.usefixtures("pair")
def test_samples_of_every_kind_are_what_is_fed():
    Path("folder").mkdir()
    np.save("folder/1.npy", signed((3, 20, 24), 1))
    np.savez("folder/2.npz", x=signed((2, 3, 20, 24), 2), label=0)
    Image.fromarray(PIXELS).save("folder/3.PNG")
    Image.fromarray(PIXELS).convert("L").resize((50, 7)).save("folder/4.jpg")
    report = json_of("check a.onnx a.onnx --input x=folder --save-reference ref.npz")
    assert report["samples"] == 5 and "0 to 255" in report["warnings"][0]
    wanted = [signed((3, 20, 24), 1), *signed((2, 3, 20, 24), 2), PIXELS.transpose(2, 0, 1)]
    assert all(np.array_equal(got, want[None]) for got, want in zip(stored("input"), wanted))
    assert json_of("check a.onnx a.onnx --input folder --samples 2")["samples"] == 2


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("--input wide.npy", 3, "takes [1, 3, 20, 24]"),
        ("--input objects.npy", 3, "no array of numbers"),
        ("--input broken.png", 3, "cannot read the image"),
        ("--input nowhere", 3, "no such file"),
        ("--input z=wide.npy", 3, 'no input named "z"'),
        ("--tolerance loose", 2, "is no tolerance"),
        ("--samples 0", 2, "from 1"),
        ("--report a.onnx", 2, "would overwrite"),
        ("--mean 1,2", 2, "3 channels"),
        ("--scale 0", 2, "cannot be 0"),
    ],
)
def test_bad_options(options, code, words):
    np.save("wide.npy", signed((3, 20, 25)))
    np.save("objects.npy", np.array([{}]))
    Path("broken.png").write_bytes(b"\x89PNG")
    assert words in refusal(f"check a.onnx b.onnx {options}", code)


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    ("options", "code"),
    [("", 1), ("--tolerance fp16", 0), ("--tolerance 0.05", 0), ("--tolerance 1e-4", 1), ("--min-cosine 0.999", 0)],
)
def test_tolerances(options, code):
    assert mconv_command(f"check a.onnx b.onnx {options}").exit_code == code


@pytest.mark.usefixtures("pair")
def test_the_seed_picks_the_inputs():
    for name, seed in (("1", 5), ("2", 5), ("3", 6)):
        report = json_of(f"check a.onnx --seed {seed} --samples 3 --save-reference {name}.npz")
        assert report["samples"] == 3 * 5 + 1  # in each range, and for a black image
    first, same, other = (stored("input", f"{name}.npz") for name in "123")
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_top_k_agreement():
    scores = np.arange(12, dtype="float32")[None]
    first = write_model(Path("a.onnx"), {"x": scores}, "y = Relu(x)")
    second = write_model(Path("b.onnx"), {"x": scores}, "y = Sub(x, w)", w=np.eye(12, dtype="float32")[11] * 20)
    ranking = mconv.check(first, second, inputs={"x": [scores[0], scores[0, ::-1]]}, top_k=4).outputs[0].ranking
    assert ranking == mconv.Ranking(4, 0.5, 0.875, 2)


def test_integers_fit_their_table():
    model = write_model(Path("a.onnx"), {"ids": whole((1, 60), 0, 3, "int64")}, "y = Gather(w, ids)", w=(37, 4))
    mconv.convert(model, "b.param", save_reference="ref.npz")
    assert 30 < np.max(stored("input")) < 37 and np.min(stored("input")) >= 0
    np.save("ids.npy", np.full(60, 37))
    assert "picks from 37 rows" in refusal("check a.onnx b.param --input ids.npy")


@pytest.mark.usefixtures("pair")
def test_junit_has_a_case_for_each_output_and_for_a_refusal():
    mconv_command("check a.onnx b.onnx --junit out/check.xml")
    suite = etree.parse("out/check.xml")
    assert suite.xpath("//testcase/@name") == ["y", "s"] and suite.xpath("//testcase[failure]/@name") == ["y"]
    assert "y_layer" in suite.xpath("string(//failure)") and suite.getroot().get("failures") == "1"
    refusal("convert missing.onnx c.param --junit out/check.xml")
    assert "cannot read" in etree.parse("out/check.xml").xpath("string(//error/@message)")


@pytest.mark.usefixtures("pair")
def test_assert_equivalent():
    assert assert_equivalent("a.onnx", "b.onnx", tolerance="fp16").outputs[0].cosine > 0.999
    with pytest.raises(AssertionError, match='the first difference is at "y_layer"'):
        assert_equivalent("a.onnx", "b.onnx")


@pytest.mark.usefixtures("pair")
def test_a_reference_stands_in_for_its_model():
    json_of("convert a.onnx a.param --save-reference ref.npz")
    Path("a.onnx").unlink()
    assert json_of("check ref.npz a.param")["verdict"] == "equivalent"
    assert json_of("check ref.npz b.onnx", 1)["reason"] == 'output "y" differs'
    assert "fixes the inputs" in refusal("check ref.npz b.onnx --seed 3", 2)
    Path("cut.npz").write_bytes(Path("ref.npz").read_bytes()[:900])
    assert "no whole reference" in refusal("check cut.npz b.onnx")


def test_version_1_of_the_reference_format():
    """Spelled out, so that no later change of the writer can hide a change of the reader."""
    manifest = {
        "format": "mconv-reference", "version": 1, "source": "old.onnx", "arithmetic": "fp32", "states": [],
        "inputs": [{"name": "x", "shape": [1, 6], "dtype": "float32", "table_rows": 0}], "outputs": ["y"],
        "detections": [], "constants": [], "rounds": [{"sequences": [1], "echoes": 0}],
    }  # fmt: skip
    x = signed((1, 6))
    np.savez("ref.npz", manifest=json.dumps(manifest), **{"0/0/input/0": x, "0/0/output/0": np.abs(x)})
    for op, verdict in (("Abs", "equivalent"), ("Relu", "different")):
        assert mconv.check("ref.npz", write_model(Path("a.onnx"), {"x": x}, f"y = {op}(x)")).verdict == verdict
    np.savez("ref.npz", manifest=json.dumps(manifest | {"version": 2}))
    assert "update mconv" in refusal("check ref.npz a.onnx")


@pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"])
@pytest.mark.parametrize("axis", [1, 3])
def test_preprocessing_is_built_in(suffix, axis):
    raw = np.moveaxis(PIXELS[None].astype("float32"), 3, axis).copy()
    source = write_model(Path("a.onnx"), {"x": raw}, "y = MatMul(x, w)", w=(raw.shape[-1], 5))
    steps = {"mean": (120, 110, 100), "scale": "x=50,60,70", "reverse_channels": True}
    conversion = mconv.convert(source, f"b{suffix}", **steps)
    assert conversion.status == "ok"
    prepared = np.moveaxis((PIXELS[None, ..., ::-1] - np.float32([120, 110, 100])) / np.float32([50, 60, 70]), 3, axis)
    assert_close(
        run_converted(conversion, [raw])[0], run(source, [prepared], [mconv.Port("x", raw.shape, "float32")], ["y"])[0]
    )
    assert mconv.check(source, conversion.files[0], **steps | {"reverse_channels": False}).verdict == "different"


def test_an_empty_batch_of_scores_has_no_offset_and_no_best_class():
    empty = np.zeros((0, 100), "float32")
    assert measures.offset_of(empty) == 0 and measures.ranking_agreement([(empty, empty)], 5) is None
