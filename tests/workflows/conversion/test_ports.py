"""Ports as an application wants them: their names, their layout, and inputs that become constants."""

from pathlib import Path

import numpy as np
import pytest

import mconv
from helpers.commands import json_of, mconv_command, refusal
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, run_converted, signed
from helpers.tflite_models import quantized_net, run_in_litert, small_net

TARGETS = pytest.mark.parametrize("name", ["b.onnx", "b.xml", "b.param"])
pytestmark = pytest.mark.usefixtures("in_own_folder")
IMAGE, FILTERS = signed((1, 3, 9, 12)), signed((4, 3, 3, 3), 1)


def two_outputs():
    body = "maps = Conv(image, w) scores = Sigmoid(maps)"
    return write_model(Path("a.onnx"), {"image": IMAGE}, body, outputs="maps scores", w=FILTERS)


def names_of(conversion):
    return [port.name for port in conversion.inputs + conversion.outputs]


@TARGETS
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"rename": {"image": "data", "scores": "output"}}, ["data", "maps", "output"]),
        ({"rename": ["maps=scores", "scores=maps"]}, ["image", "scores", "maps"]),
        ({"port_names": "numbered"}, ["in0", "out0", "out1"]),
        ({"port_names": "numbered", "rename": "maps=boxes"}, ["in0", "boxes", "out1"]),
    ],
)
def test_ports_get_new_names(options, names, name):
    conversion = mconv.convert(source := two_outputs(), name, **options)
    assert names_of(conversion) == names
    for got, want in zip(
        run_converted(conversion, [IMAGE]), run(source, [IMAGE], mconv.inspect(source).inputs), strict=True
    ):
        assert_close(got, want)
    check = mconv.check(source, name, **options)
    assert (check.verdict, check.warnings) == ("equivalent", [])


def test_names_that_have_changed_places_differ_without_the_option():
    mconv.convert(two_outputs(), "b.param", rename=["maps=scores", "scores=maps"])
    assert mconv.check("a.onnx", "b.param").verdict == "different"


@pytest.mark.parametrize(
    ("flags", "words", "exit_code"),
    [
        ("--rename imag=data", 'did you mean "image"', 3),
        ("--rename maps=scores", 'two ports would be named "scores"', 2),
        ("--rename data", "OLD=NEW", 2),
        ("--port-names numbers", "keep or numbered", 2),
        ("--channels-first picture", 'no port named "picture"', 3),
        ("--fix-input picture=1", 'no input named "picture"', 3),
        ("--fix-input image=1,2", "one for each element", 2),
        ("--fix-input image=half", "no numbers", 2),
        ("--fix-input image=gone.npy", "cannot read gone.npy", 3),
    ],
)
def test_wrong_options(flags, words, exit_code):
    assert words in refusal(f"convert {two_outputs()} b.param {flags}", exit_code)


@TARGETS
def test_channels_first_leaves_no_transpose(name, tmp_path):
    source, x = small_net(tmp_path / "a.tflite", dynamic=(1, 2)), signed((1, 14, 11, 3))
    ports = names_of(mconv.inspect(source))
    options = {"channels_first": ports, "input_shapes": "1,H:8..40,W,3", "mean": "1,2,3"}
    conversion = mconv.convert(source, name, port_names="numbered", **options)
    assert conversion.status == "ok" and conversion.inputs[0].shape[-3:] == (3, "H", "W")
    assert conversion.inputs[0].bounds == {"H": (8, 40)}
    assert not any(layer.type in ("Transpose", "Permute") for layer in mconv.inspect(name).layers)
    ((want,),) = run_in_litert(source, [[x - np.float32([1, 2, 3])]])
    assert_close(run_converted(conversion, [x.transpose(0, 3, 1, 2)])[0], want.transpose(0, 3, 1, 2))
    assert mconv.check(source, name, **options).verdict == "equivalent"


def test_channels_first_of_a_quantised_model_and_against_a_reference(tmp_path):
    source, x = quantized_net(tmp_path / "a.tflite", "int8")
    conversion = mconv.convert(source, "b.param", channels_first="t0", save_reference="a.npz")
    assert conversion.inputs[0].shape == (16, 10, 12) and conversion.inputs[0].zero_point == -20
    got = run_converted(conversion, [x.transpose(0, 3, 1, 2)])[0]
    assert np.abs(got - run_in_litert(source, [[x]])[0][0][0]).max() <= 1
    assert mconv.check("a.npz", "b.param", channels_first="t0").verdict == "equivalent"
    assert mconv.check("a.npz", mconv.convert(source, "c.onnx").files[0]).verdict == "equivalent"


def test_channels_first_with_calibration(tmp_path):
    source, samples = small_net(tmp_path / "a.tflite"), signed((16, 9, 12, 3))
    conversion = mconv.convert(source, "b.param", channels_first="t0", precision="int8", calibrate={"t0": samples})
    assert conversion.status == "ok" and conversion.inputs[0].shape == (3, 9, 12)


def resized_by_an_input():
    body = 's = Concat<axis=0>(ones, ratio, ratio) y = Resize<mode="linear">(x, , s)'
    inputs = {"ratio": np.float32([0.25]), "x": signed((1, 3, 32, 48))}
    return write_model(Path("a.onnx"), inputs, body, ones=np.ones(2, "float32")), [*inputs.values()]


@TARGETS
@pytest.mark.parametrize("value", ["0.25", "ratio.npy"])
def test_an_input_becomes_a_constant(value, name):
    source, arrays = resized_by_an_input()
    np.save("ratio.npy", arrays[0])
    conversion = mconv.convert(source, name, fix_inputs=f"ratio={value}", input_shapes="1,3,32,48")
    assert conversion.status == "ok" and names_of(conversion) == ["x", "y"]
    assert_close(
        run_converted(conversion, arrays[1:])[0],
        run(source, arrays, [mconv.Port(name, None, "float32") for name in ("ratio", "x")])[0],
    )
    assert mconv_command(f"check a.onnx {name} --fix-input ratio={value}").exit_code == 0
    assert mconv_command(f"check a.onnx {name} --fix-input ratio=0.5").exit_code == 1


@pytest.mark.parametrize("suffix", [".xml", ".param"])
def test_other_sources_take_constants_too(suffix):
    inputs = {"gains": signed((1, 5), 1), "x": signed((1, 5))}
    source = mconv.convert(write_model(Path("a.onnx"), inputs, "y = Mul(x, gains)"), f"a{suffix}").files[0]
    conversion = mconv.convert(source, "b.onnx", fix_inputs={"gains": [1, -2, 3, -4, 5]})
    assert conversion.status == "ok"
    assert_close(run_converted(conversion, [inputs["x"]])[0], inputs["x"] * [1, -2, 3, -4, 5])
    assert mconv.check(source, "b.onnx", fix_inputs="gains=1,-2,3,-4,5").verdict == "equivalent"


def test_a_refusal_offers_to_fix_the_input():
    assert "--fix-input ratio=1" in refusal(f"convert {resized_by_an_input()[0]} b.param")


def test_the_hint_for_a_built_in_nms_is_the_raw_head():
    body = """
        c = Conv(image, w) r = Reshape(c, rows) head = Sigmoid(r) t = Transpose<perm=[0,2,1]>(head)
        boxes, scores = Split<axis=2>(t, parts) best = ReduceMax<axes=[2]>(scores) label = ArgMax<axis=2>(scores)
        ranked = Transpose<perm=[0,2,1]>(best) kept = NonMaxSuppression(boxes, ranked, most, overlap)
        y = Gather<axis=1>(label, kept)"""
    weights = {"rows": np.int64([1, 7, -1]), "parts": np.int64([4, 3]), "most": np.int64([5])}
    write_model(Path("a.onnx"), {"image": IMAGE}, body, w=signed((7, 3, 3, 3)), overlap=np.float32([0.5]), **weights)
    assert "stop before it with --output-tensor head;" in refusal("convert a.onnx b.param")
    assert [port["shape"] for port in json_of("convert a.onnx b.param --output-tensor head")["outputs"]] == [[7, 70]]


def test_a_batch_takes_the_options_and_watches_the_file_of_a_constant(tmp_path):
    (tmp_path / "models").mkdir()
    resized_by_an_input()[0].rename("models/a.onnx")
    keys = 'fix-input = "ratio=ratio.npy"\nrename = "y=small"\nport-names = "numbered"\nbinary-param = true'
    Path("options.toml").write_text(f'[models."*"]\n{keys}\nc-headers = true\nchannels-first = "y"')
    for ratio, shape, is_unchanged in ((0.25, (12, 3, 8), False), (0.25, (12, 3, 8), True), (0.5, (24, 3, 16), False)):
        np.save("ratio.npy", [ratio])
        (item,) = mconv.batch("models", to="ncnn", out="out", options="options.toml").models
        assert (item.status, names_of(item), item.outputs[0].shape) == ("ok", ["in0", "small"], shape)
        assert (item.is_unchanged, item.outputs[0].index) == (is_unchanged, 1)
    assert [path.name for path in item.files] == ["a.param.bin", "a.bin", "a.id.h", "a.mem.h"]
