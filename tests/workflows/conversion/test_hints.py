"""A refusal offers only what works, in words that a shell takes as they are."""

import re
import shlex

import onnx
import pytest

import mconv
from helpers.commands import mconv_command
from helpers.onnx_models import write_model
from helpers.runtimes import signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")
IMAGE = {"x": signed((1, 4, 6, 5))}
WEIGHTS = {"w": (4, 4, 1, 1), "zero": 0}


def hints(options="", target="b.param"):
    """The hint, as the first two words and the options of each way. Each is run to see that it works."""
    refusal = mconv_command(f"convert a.onnx {target} {options}")
    assert refusal.exit_code == 3
    ways = {}
    for way in refusal.stderr.strip().rpartition("hint: ")[2].split("; or "):
        found = re.search(r"with (--.*?)( in place of your .*)?$", way)
        ways[" ".join(way.split()[:2])] = shlex.split(found[1]) if found else way
        if found:
            kept = "" if found[2] else options
            assert mconv_command(f"convert a.onnx {target} --no-check {kept} {found[1]}").exit_code == 0
    return ways


def test_both_halves_and_another_target():
    body = """a = Conv(x, w) f = Flatten<axis=3>(a) p = ReduceMax<axes=[1], keepdims=0>(f) n = NonZero(p)
        i = Gather(n, zero) rows = Gather(f, i) h = MatMul(rows, u) y = Tanh(h)"""
    write_model("a.onnx", IMAGE, body, u=(5, 3), **WEIGHTS)
    assert hints() == {
        "stop before": ["--output-tensor", "a"],
        "convert it": "convert it to OpenVINO IR",
        "start after": ["--input-tensor", "rows", "--input-shape", "rows=?,5"],
    }


def test_a_cut_passes_the_obstacles_that_only_the_writer_sees():
    write_model("a.onnx", IMAGE, "a = Conv(x, w) n = NonZero(a) y = local.Mine(n)", **WEIGHTS)
    assert hints() == {"stop before": ["--output-tensor", "a"]}
    assert hints(target="c.xml") == {"stop before": ["--output-tensor", "n"]}
    assert hints("--output-tensor n")["stop before"] == ["--output-tensor", "a"]


def test_the_network_behind_a_custom_op_is_offered_if_the_file_has_its_shape():
    model = onnx.load(write_model("a.onnx", IMAGE, "a = local.Mine(x) y = Conv(a, w)", **WEIGHTS))
    assert list(hints()) == ["mconv found"]
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, (1, 4, "h", 5)))
    onnx.save(model, "a.onnx")
    assert hints() == {"start after": ["--input-tensor", "a", "--input-shape", "a=1,4,?,5"]}


SORTED = "n = Shape<start=3>(x) a = Conv(x, w) s, i = TopK(a, n)"


def test_fixed_sizes():
    write_model("a.onnx", IMAGE, f"{SORTED} y = Neg(s)", **WEIGHTS)
    assert hints("--input-shape 1,4,6,W")["fix the"] == ["--input-shape", "x=1,4,6,224"]


def test_fixed_sizes_that_are_not_enough_come_with_the_cut():
    write_model("a.onnx", IMAGE, f"{SORTED} y = NonZero(s)", **WEIGHTS)
    ways = hints("--input-shape 1,4,6,W")
    assert "fix the" not in ways
    assert ways["stop before"] == ["--input-shape", "x=1,4,6,224", "--output-tensor", "s"]


def test_an_opset_that_is_too_old():
    write_model("a.onnx", IMAGE | {"g": signed((1, 2, 2, 2))}, "y = GridSample(x, g)")
    assert hints("--opset 13", "b.onnx") == {"leave out": "leave out --opset"}


@pytest.mark.parametrize("name, offered", [("a b'; $(c) `d`", "a b'; $(c) `d`"), ("two\nlines", "a")])
def test_names_stay_text(name, offered):
    model = onnx.load(write_model("a.onnx", IMAGE, "a = Conv(x, w) r = Relu(a) y = local.Mine(r)", **WEIGHTS))
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = name
    onnx.save(model, "a.onnx")
    assert hints() == {"stop before": ["--output-tensor", offered]}
    with pytest.raises(mconv.ModelError) as refusal:
        mconv.convert("a.onnx", to="ncnn")
    assert type(refusal.value) is mconv.ModelError


def test_a_side_input_to_many_layers_is_computed_again():
    """As the style of a speech synthesiser is. Cutting there too would take a tensor for each layer."""
    styles = " ".join(f"s{at} = MatMul(style, u)" for at in range(20))
    layers = " ".join(f"m{at} = MatMul(h{at}, u) h{at + 1} = Add(m{at}, s{at})" for at in range(20))
    body = f"{styles} a = Abs(x) n = NonZero(a) c = Cast<to=1>(n) h0 = Transpose(c) {layers} y = Tanh(h20)"
    write_model("a.onnx", {"x": signed((3, 4)), "style": signed((1, 2))}, body, u=(2, 2))
    ways = hints()
    assert ways["stop before"] == ["--output-tensor", "a"]
    assert ways["start after"] == ["--input-tensor", "h0", "--input-shape", "h0=?,2"]
