"""`check --reduce` cuts both files down to the layers that differ."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import mconv
from helpers.checking import model
from helpers.commands import json_of, mconv_command
from helpers.deep_models import LAYERS, deep_net, in_format
from helpers.ncnn_models import with_numbers_for_names
from helpers.onnx_models import first_result
from helpers.runtimes import assert_close, signed

pytestmark = pytest.mark.usefixtures("in_own_folder")


def slight(values):
    return values * 1.1


def gross(values):
    return -values[::-1]


def reduced(source, target, **options):
    check = mconv.check(source, target, reduce="part", **options)
    assert check.verdict == "different" and check.reduction, check
    assert sorted(check.reduction.files) == sorted(Path("part").iterdir())
    return check


@pytest.mark.parametrize(
    ("source", "target"), [(".onnx", ".param"), (".param", ".xml"), (".xml", ".onnx"), (".param", ".param")]
)
def test_a_damaged_weight_is_taken_down_to_its_layer(source, target):
    whole = in_format(deep_net(), source)
    part = reduced(whole, in_format(deep_net("bad", v7=slight), target)).reduction
    assert part.source_layers == part.target_layers == ["d7"]
    assert part.total_bytes == sum(path.stat().st_size for path in part.files) < 6000
    assert json_of(part.command.removeprefix("mconv "), 1)["reason"] == part.reason == 'output "d7" differs'


def test_the_part_has_the_values_that_the_source_computes_from_the_given_input():
    x, w = signed((1, 3, 9, 12)), onnx.numpy_helper.to_array(onnx.load(deep_net()).graph.initializer[0])
    part = reduced("net.onnx", deep_net("bad", w1=slight), inputs={"x": np.concatenate([x, x])}).reduction
    assert (part.source_layers, part.total_layers) == (["c1"], LAYERS)
    stem = first_result(Path("stem.onnx"), {"x": x}, "y = Conv<pads=[1,1,1,1]>(x, w)", w=w)
    assert_close(np.load("part/inputs.npz")["r0"], stem)


@pytest.mark.parametrize("change", [slight, gross])
def test_a_renamed_and_fused_layer_is_paired_with_all_that_it_stands_for(change):
    """Once its weights are mended the part passes, so it does not fail for being cut at the wrong tensors."""
    target = with_numbers_for_names(in_format(deep_net("bad", w4=change), ".param"))
    check = reduced(deep_net(), target)
    assert check.reduction.source_layers == ["c4", "a4"] and not any("confirm" in line for line in check.warnings)
    mconv.convert("part/source.onnx", "right.param", check=False)
    Path("right.bin").replace("part/target.bin")
    assert json_of(check.reduction.command.removeprefix("mconv "))["verdict"] == "equivalent"


def test_a_renamed_source_that_is_more_fused_than_the_target():
    source = with_numbers_for_names(in_format(deep_net(), ".param"))
    assert reduced(source, deep_net("bad", w4=gross)).reduction.target_layers == ["c4", "a4"]


def test_of_a_fault_in_every_layer_the_first_is_shown_with_a_doubt():
    text = "(float[1,9] x) => (float[1,9] y) { a = Abs(x) b = MatMul(a, w) c = MatMul(b, w) y = MatMul(c, w) }"
    w = signed((9, 9))
    check = reduced(model("a", text, w=w), model("b", text, w=w.T))
    assert check.reduction.source_layers == ["b"] and "no run could confirm" in check.warnings[-1]


@pytest.mark.parametrize(
    ("old", "new", "layers"),
    [
        ("Add(d5, r4)", "Add(d5, r3)", ["s5"]),
        ("Softplus(side)", "Sigmoid(side)", ["map"]),
        ("Relu(c8)", "Sqrt(c8)", ["a8"]),
        ("Conv(r6, map_w)", "Conv<strides=[2,1]>(r6, map_w)", ["side"]),
    ],
    ids=["wiring", "branch", "NaN", "shape"],
)
def test_other_kinds_of_faults(old, new, layers):
    assert reduced(deep_net(), deep_net("bad", [(old, new)])).reduction.source_layers == layers


def test_a_part_is_widened_until_the_error_passes_the_limit():
    text = """(float[1,40] x) => (float[1,40] y) { a = Abs(x) b = Sin(a) c = Mul(b, gain) d = Add(c, offset)
        e = Sub(d, b) f = Neg(e) y = Sigmoid(f) }"""
    offset = signed((1, 40), 3, -1e-2, 1e-2)
    right, wrong = (model(name, text, gain=gain, offset=offset) for name, gain in (("a", 1.0), ("b", 1.0003)))
    assert reduced(right, wrong, tolerance=5e-4).reduction.source_layers == ["c", "d", "e"]


def test_a_target_that_does_not_load_is_taken_down_to_the_layer_that_stops_it():
    target = in_format(deep_net("bad"), ".param")
    target.write_text(re.sub(r"BinaryOp( +s6 )", r"NoSuchLayer\1", target.read_text()))
    part = reduced(deep_net(), target).reduction
    assert part.target_layers == ["s6"] and "refuses target.param: layer NoSuchLayer" in part.reason


def test_a_wrong_shape_is_shown_where_it_arises_and_not_where_it_stops_the_runtime():
    check = reduced(deep_net(), deep_net("bad", [("Conv(a5, v5)", "Conv<strides=[2,2]>(a5, v5)")]))
    assert "refuses" in check.reason and set(check.reduction.source_layers) <= {"d5", "s5"}


def test_a_part_at_the_input_keeps_the_preprocessing():
    options = {"mean": "1,2,3", "scale": 2.0, "reverse_channels": True}
    target = mconv.convert(deep_net("bad", stem_w=slight), "bad.param", check=False, **options).files[0]
    part = reduced(deep_net(), target, **options).reduction
    assert part.source_layers == ["r0"] and "--mean x=1.0,2.0,3.0 --scale x=2.0 --reverse-channels" in part.command


def test_it_says_when_nothing_smaller_fails():
    text = "(float[1,40] x) => (float[1,40] y) { a = Mul(x, gain) y = Sub(a, x) }"
    check = reduced(model("a", text, gain=1.01), model("b", text, gain=1.0103))
    assert check.reduction.source_layers == ["a", "y"] and "no smaller part" in check.warnings[-1]


def test_another_interface_leaves_nothing_to_cut():
    one, two = (
        "(float[4] x) => (float[4] y) { y = Abs(x) }",
        "(float[4] x, float[4] z) => (float[4] y) { y = Add(x, z) }",
    )
    check = mconv.check(model("a", one), model("b", two), reduce="part")
    assert (check.verdict, check.reduction) == ("different", None) and not Path("part").exists()
    assert "nothing was written to part" in check.warnings[-1]


@pytest.mark.posix
def test_names_stay_text_in_the_command_and_the_script(monkeypatch):
    name, folder = "$(touch${IFS}hit);'a=b", "-it's a $folder"
    for path, gain in (("a.param", 2), ("b.param", 3)):
        lines = ["Input x 0 1 x", f"AbsVal abs 1 1 x {name}", f"BinaryOp mul 1 1 {name} file 0=2 1=1 2={gain}.0"]
        Path(path).write_text("\n".join(["7767517", "4 4", *lines, "Sigmoid end 1 1 file y", ""]))
    result = mconv_command(f"check a.param b.param --input-shape 1,5,7 --reduce {shlex.quote(folder)}")
    command = result.stdout.splitlines()[-1].strip()
    assert 'reduced to 1 of 3 layers: "mul"' in result.stdout
    assert json_of(command.removeprefix("mconv "), 1)["reason"] == 'output "file" differs'
    Path("mconv").write_text('#!/bin/sh\nprintf "%s\\n" "$PWD" "$@"\n')
    Path("mconv").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    place, *words = subprocess.check_output([f"./{folder}/reproduce.sh"], text=True).splitlines()
    assert Path(place).name == folder and f"{name}=1,5,7" in words and not [*Path().rglob("hit")]
