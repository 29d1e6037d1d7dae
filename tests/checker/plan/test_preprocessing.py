"""Presets compute the recipes as their frameworks state them, and numbers for another range get a warning."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mconv
from helpers.commands import json_of, refusal
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted

pytestmark = pytest.mark.usefixtures("in_own_folder")
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 5, 7)).astype("float32")


def per_channel(*numbers):
    return np.float32(numbers).reshape(3, 1, 1)


RECIPES = {
    "imagenet": lambda rgb: (rgb / 255 - per_channel(0.485, 0.456, 0.406)) / per_channel(0.229, 0.224, 0.225),
    "0..1": lambda rgb: rgb / 255,
    "-1..1": lambda rgb: rgb / 127.5 - 1,
    "caffe": lambda rgb: rgb[:, ::-1] - per_channel(103.939, 116.779, 123.68),
}


@pytest.fixture(autouse=True)
def files(in_own_folder):
    write_model("a.onnx", {"x": PIXELS}, "y = Neg(x)")
    Image.fromarray(PIXELS[0].transpose(1, 2, 0).astype("uint8")).save("picture.png")
    Image.new("RGB", (7, 5), (1, 0, 2)).save("dark.png")
    np.save("pixels.npy", PIXELS)
    np.save("scaled.npy", PIXELS / 255)


@pytest.mark.parametrize("preset", RECIPES)
def test_a_preset_is_its_recipe(preset):
    result = mconv.convert("a.onnx", "b.param", preprocess=preset, check=False)
    assert_close(run_converted(result, [PIXELS])[0], -RECIPES[preset](PIXELS))
    assert json_of(f"check a.onnx b.param --preprocess {preset} --input picture.png")["warnings"] == []


def test_a_preset_can_take_bgr():
    result = mconv.convert("a.onnx", "b.onnx", preprocess="imagenet", reverse_channels=True, check=False)
    assert_close(run_converted(result, [PIXELS[:, ::-1].copy()])[0], -RECIPES["imagenet"](PIXELS))


def test_each_input_has_its_own_preset():
    write_model("two.onnx", {"a": PIXELS, "b": PIXELS}, "y = Sub(a, b)")
    result = mconv.convert("two.onnx", "b.onnx", preprocess={"a": "caffe", "b": "0..1"})
    assert_close(run_converted(result, [PIXELS, PIXELS])[0], RECIPES["caffe"](PIXELS) - PIXELS / 255)
    assert "--preprocess NAME=PRESET for any of a, b" in refusal("convert two.onnx b.onnx --preprocess 0..1", 2)


def test_a_batch_and_a_snippet_take_presets():
    Path("options.toml").write_text('[models."a.onnx"]\npreprocess = "-1..1"\ncheck = false\n')
    (item,) = mconv.batch("a.onnx", to="onnx", out="out", options="options.toml", jobs=1).models
    assert mconv.check("a.onnx", item.files[0], mean=127.5, scale=127.5).verdict == "equivalent"
    plain = mconv.convert("a.onnx", "plain.param", check=False).files[0]
    assert "127.5, 127.5, 127.5" in mconv.inspect(plain, snippet="python", preprocess="-1..1").snippet


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--preprocess torch", "choose imagenet, 0..1, -1..1 or caffe"),
        ("--preprocess 0..1 --mean x=3", "0..1 is --mean 0 --scale 255"),
        ("--preprocess 0..1 --preprocess caffe", "given twice"),
        ("--preprocess caffe --reverse-channels", "give only --mean 103.939,116.779,123.68 --scale 1"),
        ("--preprocess imagenet --input-shape 1,1,5,7", "does not fit the 1 channels"),
    ],
)
def test_what_is_unclear_is_refused(options, said):
    assert said in refusal(f"convert a.onnx b.onnx {options}", 2)


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ("--mean 0.485,0.456,0.406 --scale 0.229,0.224,0.225 --input picture.png", "imagenet"),
        ("--mean 0.5 --scale 0.5 --input pixels.npy", "-1..1"),
        ("--mean 0.5 --scale 0.5 --input dark.png", "-1..1"),
        ("--mean 127.5 --scale 0.007843137 --input picture.png", "-1..1"),
        ("--mean 1 --scale 127.5 --input picture.png", "-1..1"),
        ("--scale 0.003921569 --input picture.png", "0..1"),
    ],
)
def test_numbers_for_scaled_pixels_get_the_right_ones_in_a_warning(options, recipe):
    (warning,) = json_of(f"convert a.onnx b.onnx {options}")["check"]["warnings"]
    _, mean, _, scale = shlex.split(warning.partition("for such pixels, give ")[2])
    result = mconv.convert("a.onnx", "b.onnx", mean=mean, scale=scale, inputs="picture.png")
    assert result.check.warnings == []
    assert_close(run_converted(result, [PIXELS])[0], -RECIPES[recipe](PIXELS))


def test_samples_that_are_scaled_already():
    (warning,) = mconv.convert("a.onnx", "b.onnx", preprocess="imagenet", inputs={"x": PIXELS / 255}).check.warnings
    assert "meant for pixels from 0 to 255" in warning
    assert json_of("convert a.onnx b.onnx --mean 0.5 --scale 0.5 --input scaled.npy")["check"]["warnings"] == []
    assert json_of("convert a.onnx b.onnx --preprocess 0..1 --input dark.png")["check"]["warnings"] == []


@pytest.mark.parametrize("options", ["--calibrate picture.png --mean 0.5", "--calibrate scaled.npy --preprocess 0..1"])
def test_the_samples_of_a_calibration_are_compared_too(options):
    write_model("conv.onnx", {"x": PIXELS}, "y = Conv(x, w)", w=(4, 3, 3, 3))
    notes = json_of(f"convert conv.onnx b.param --precision int8 --no-check {options}")["notes"]
    assert any(note.startswith('the samples of --calibrate for "x"') for note in notes)
