"""Converted decoders generate what their sources do, driven by the `state` of the conversion alone."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import mconv
from helpers.commands import json_of
from helpers.decoders import HEAD_SIZE, LAYERS, VOCABULARY, WIDTH, Decoder, calls, source_logits, target_logits
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, signed


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The file of a family in a form, and its scores."""
    folder = tmp_path_factory.mktemp("decoders")

    @cache
    def make(family, form):
        path = (
            Decoder(family).ir(folder / f"{family}.xml")
            if form == "ir"
            else Decoder(family).onnx(folder / f"{family}.onnx")
        )
        return path, source_logits(path, calls())

    return make


def layers(conversion):
    return Counter(line.split()[0] for line in conversion.files[0].read_text().splitlines()[2:])


@pytest.mark.parametrize("suffix", [".param", ".onnx", ".xml"])
@pytest.mark.parametrize(
    ("family", "form"), [("llama", "ir"), ("llama", "onnx"), ("gpt2", "ir"), ("capped", "onnx"), ("speech", "ir")]
)
def test_one_model_serves_the_prompt_and_the_steps(family, form, suffix, source, tmp_path):
    path, wanted = source(family, form)
    conversion = mconv.convert(path, tmp_path / f"out{suffix}", check=False)
    assert_close(target_logits(conversion, calls()), wanted)


@pytest.mark.parametrize(("form", "hidden"), [("onnx", 0), ("ir", 2 * LAYERS)])
def test_the_json_lists_hidden_and_visible_state_alike(form, hidden, source, tmp_path):
    report = json_of(f"convert {source('llama', form)[0]} {tmp_path}/out.param --no-check")
    output = "past_key_values.0.key.next" if hidden else "present.0.key"
    first = {"input": "past_key_values.0.key", "output": output, "dtype": "float32", "initial_shape": [2, 0, HEAD_SIZE]}
    assert first in report["state"] and len(report["state"]) == 2 * LAYERS
    assert report["states"] == hidden


def test_a_decoder_that_is_fixed_to_single_steps_keeps_its_caches(source, tmp_path):
    path = source("llama", "ir")[0]
    conversion = mconv.convert(path, tmp_path / "out.param", input_shapes={"input_ids": (1, 1)})
    assert conversion.status == "ok" and "4 steps of 1 token" in conversion.check.exercised
    assert layers(conversion)["SDPA"] == LAYERS


def test_ncnn_gets_its_own_layers_and_one_mask(source, tmp_path):
    found = layers(mconv.convert(source("llama", "ir")[0], tmp_path / "out.param", check=False))
    assert (found["SDPA"], found["RotaryEmbed"], found["RMSNorm"]) == (LAYERS, 2 * LAYERS, 2 * LAYERS + 1)
    assert not found.keys() & {"Concat", "Softmax", "GridSample", "Gemm", "Tile"}


@pytest.mark.parametrize("opset", [None, 17])
def test_onnx_gets_its_own_ops_unless_the_opset_lacks_them(opset, source, tmp_path):
    path, wanted = source("llama", "ir")
    conversion = mconv.convert(path, tmp_path / "out.onnx", opset=opset, check=False)
    found = Counter(node.op_type for node in onnx.load(conversion.files[0]).graph.node)
    native = (found["Attention"], found["RotaryEmbedding"], found["RMSNormalization"])
    assert native == ((0, 0, 0) if opset else (LAYERS, 2 * LAYERS, 2 * LAYERS + 1))
    assert found["Where"] == 1
    assert_close(target_logits(conversion, calls()), wanted)


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_a_tied_embedding_is_stored_once(suffix, source, tmp_path):
    model, table = onnx.load(source("llama", "onnx")[0]), None
    for tensor in model.graph.initializer:
        if tensor.dims == [VOCABULARY, WIDTH]:
            table = onnx.numpy_helper.to_array(tensor)
    model.graph.node[-1].input[1] = "copy"
    model.graph.initializer.append(onnx.numpy_helper.from_array(table.T.copy(), "copy"))
    onnx.save(model, tmp_path / "twice.onnx")
    conversion = mconv.convert(tmp_path / "twice.onnx", tmp_path / f"out{suffix}", check=False)
    assert conversion.files[-1].stat().st_size < (tmp_path / "twice.onnx").stat().st_size - 0.9 * table.nbytes
    assert_close(target_logits(conversion, calls()), source("llama", "onnx")[1])


@pytest.mark.parametrize(
    ("sliding", "form", "suffix"), [((0,), "ir", ".param"), ((1,), "onnx", ".xml"), ((0, 1), "ir", ".onnx")]
)
def test_a_cache_that_is_cut_to_a_sliding_window(sliding, form, suffix, tmp_path):
    decoder, lengths = Decoder(sliding=sliding), (20, 1, 9, 1, 2)
    path = decoder.ir(tmp_path / "a.xml") if form == "ir" else decoder.onnx(tmp_path / "a.onnx")
    conversion = mconv.convert(path, tmp_path / f"out{suffix}", check=False)
    assert_close(target_logits(conversion, calls(lengths)), source_logits(path, calls(lengths)))


@pytest.mark.parametrize(
    ("suffix", "release"), [(".param", None), (".param", 20250428), (".onnx", None), (".xml", None)]
)
def test_keys_of_the_encoder_are_computed_on_the_first_call_only(suffix, release, source, tmp_path):
    path, wanted = source("speech", "ir")
    feeds = list(calls())
    for feed in feeds[1:]:
        feed["encoder_hidden_states"] = np.full((1, 2, WIDTH), np.nan, "float32")
    conversion = mconv.convert(path, tmp_path / f"out{suffix}", ncnn_release=release, check=False)
    assert_close(target_logits(conversion, feeds), wanted)
    if suffix == ".param" and not release:
        assert layers(conversion)["MultiHeadAttention"] == LAYERS
    elif suffix == ".onnx":
        graph = onnx.load(conversion.files[0]).graph
        assert not any("encoder_hidden_states" in node.input for node in graph.node if node.op_type != "Shape")


@pytest.mark.parametrize("family", ["llama", "speech"])
def test_a_release_without_sdpa_gets_caches_that_are_never_empty(family, source, tmp_path):
    path, wanted = source(family, "ir")
    conversion = mconv.convert(path, tmp_path / "out.param", ncnn_release=20250428, check=False)
    assert conversion.oldest_release == 20250428 and all(0 not in each.initial_shape for each in conversion.state)
    assert any("computes on each call" in note for note in conversion.notes) == (family == "speech")
    assert_close(target_logits(conversion, calls()), wanted)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", ".onnx", ".param"),
        ("llama", ".param", ".onnx"),
        ("capped", ".param", ".xml"),
        ("speech", ".param", ".onnx"),
    ],
)
def test_a_converted_decoder_converts_again(family, first, second, source, tmp_path):
    path, wanted = source(family, "ir")
    middle = mconv.convert(path, tmp_path / f"middle{first}", check=False)
    conversion = mconv.convert(middle.files[0], tmp_path / f"out{second}", check=False)
    ports = {port.name: port for port in conversion.inputs}

    def fitted(name, array):
        return array.reshape(1, *array.shape[1 - len(ports[name].shape) :]) if first == ".param" else array

    feeds = [
        {name: fitted(name, feed[name]).astype(ports[name].dtype) for name in feed.keys() & ports} for feed in calls()
    ]
    assert_close(target_logits(conversion, feeds), wanted)


@pytest.mark.parametrize(
    ("family", "suffix"),
    [("llama", ".param"), ("speech", ".param"), ("llama", ".onnx"), ("speech", ".xml"), ("gpt2", None)],
)
def test_the_snippet_generates_the_tokens_of_the_source(family, suffix, source, tmp_path, capsys):
    path = source(family, "ir")[0]
    model = mconv.convert(path, tmp_path / f"out{suffix}", check=False).files[0] if suffix else path
    names = {}
    exec(mconv.inspect(model, snippet="python").snippet, names)
    tokens, speech = names["tokens"], np.zeros((1, 3, WIDTH), "float32")
    assert capsys.readouterr().out == f"{tokens}\n" and len(tokens) == 11
    for count in (3, 10):  # the source, on all tokens so far at once
        (feed,) = calls([count], padding=0)
        feed |= {"input_ids": np.array([tokens[:count]]), "encoder_hidden_states": speech}
        assert source_logits(path, [feed]).argmax() == tokens[count]
    assert "tokens.push_back" in mconv.inspect(model, snippet="cpp").snippet


def test_state_of_a_fixed_size_is_found_by_its_name_or_its_layer(tmp_path):
    inputs = {
        "x": signed((3, 1, 4)),
        "h": signed((1, 1, 5)),
        "gain_state": signed((3, 1, 4)),
        "image": signed((3, 1, 4)),
    }
    body = "y, last = GRU<hidden_size=5>(x, w, r, , , h) new_gain_state = Add(x, gain_state) image_out = Neg(image)"
    path = write_model(
        tmp_path / "a.onnx", inputs, body, outputs="y last new_gain_state image_out", w=(1, 15, 4), r=(1, 15, 5)
    )
    conversion = mconv.convert(path, tmp_path / "b.param")
    assert (conversion.status, conversion.states) == ("ok", 0)
    assert conversion.state == [
        mconv.State("h", "last", "float32", (1, 5)),
        mconv.State("gain_state", "new_gain_state", "float32", (3, 1, 4)),
    ]
    names = {}
    exec(mconv.inspect(path, snippet="python").snippet, names)
    assert np.abs(names["state"]["gain_state"]).max() == 0 and names["state"]["h"].shape == (1, 1, 5)


def test_ncnn_refuses_a_cache_that_is_read_before_it_is_extended(tmp_path):
    path = Decoder(fault="shifts the cache").ir(tmp_path / "a.xml")
    with pytest.raises(mconv.ModelError) as refusal:
        mconv.convert(path, tmp_path / "b.param", check=False)
    (obstacle,) = refusal.value.obstacles
    assert "past_key_values.1.value" in obstacle.place and "no empty tensors" in obstacle.reason


@pytest.mark.posix
def test_ncnn_still_crashes_on_a_cross_cache_whose_heads_pack(source, tmp_path):
    """The case of the quirk packed-cross-cache-crashes, which needs two calls and a process of its own."""
    script = f"""
import mconv
from helpers.decoders import calls, target_logits
from mconv.converters.profile import Profile

has = Profile.has
Profile.has = lambda profile, quirk: quirk.name != "packed-cross-cache-crashes" and has(profile, quirk)
target_logits(mconv.convert({str(source("speech", "ir")[0])!r}, "out.param", check=False), calls())
"""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})
    assert done.returncode < 0, "ncnn has fixed packed-cross-cache-crashes: set its fixed_in"


@pytest.mark.device
@pytest.mark.parametrize("device", ["arm", "vulkan"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "capped", "speech"])
def test_ids_positions_and_left_padding_survive_fp16(family, device, source, tmp_path):
    python = os.environ.get("MCONV_ARM_PYTHON") if device == "arm" else None
    path = source(family, "ir")[0]
    written = mconv.convert(path, tmp_path / "out.param", check=False).files[0]
    check = mconv.check(path, written, devices=[device], device_python=python)
    assert check.verdict == "equivalent", check.reason
