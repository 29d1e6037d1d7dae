"""A decoder is checked on prompts and the steps after them, with each side on its own state."""

import numpy as np
import pytest

import mconv
from helpers.decoders import HEAD_SIZE, LAYERS, VOCABULARY, Decoder
from helpers.runtimes import signed


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    return {"ir": Decoder().ir(folder / "a.xml"), "onnx": Decoder().onnx(folder / "b.onnx")}


def converted(decoder, suffix, folder):
    return mconv.convert(decoder.ir(folder / "faulty.xml"), folder / f"out{suffix}", check=False).files[0]


@pytest.mark.parametrize(("form", "suffix"), [("ir", ".onnx"), ("onnx", ".param"), ("onnx", ".xml")])
def test_a_right_decoder_passes(form, suffix, sources, tmp_path):
    conversion = mconv.convert(sources[form], tmp_path / f"out{suffix}")
    exercised = " ".join(conversion.check.exercised)
    assert conversion.status == "ok" and "padded on the left" in exercised and "padded on the right" in exercised
    assert ("a batch of 2" in exercised) == (suffix != ".param")
    # Caches that are ports on both sides are compared too.
    assert len(conversion.check.outputs) == (1 + 2 * LAYERS if suffix == ".xml" else 1)
    assert mconv.check(sources[form], conversion.files[0]).verdict == "equivalent"


@pytest.mark.parametrize(
    ("fault", "suffix", "shows_in_the_prompt"),
    [
        ("drops the cache", ".onnx", False),
        ("shifts the cache", ".onnx", False),
        ("restarts its positions", ".param", False),
        ("counts its own positions", ".param", True),
        ("ignores the mask", ".param", True),
    ],
)
def test_a_wrong_decoder_is_different(fault, suffix, shows_in_the_prompt, sources, tmp_path):
    check = mconv.check(sources["ir"], converted(Decoder(fault=fault), suffix, tmp_path))
    assert check.verdict == "different" and '"logits" differs' in check.reason
    assert ("after the prompt, which matches" in check.reason) != shows_in_the_prompt


def test_an_ncnn_cache_that_is_wired_to_another_layer_is_different(sources, tmp_path):
    target = converted(Decoder(), ".param", tmp_path)
    first, second = (f" past_key_values.{layer}.value.next " for layer in (0, 1))
    text = target.read_text().replace(first, "\0").replace(second, first).replace("\0", second)
    target.write_text(text)
    assert mconv.check(sources["ir"], target).verdict != "equivalent"


def test_a_target_that_ignores_the_beams_is_different(sources, tmp_path, monkeypatch):
    def without_reordering(graph):
        gathers = [node for node in graph.nodes if isinstance(node, mconv.ir.ops.Gather) and node.x in graph.inputs]
        graph.substitute({node.y: node.x for node in gathers})

    monkeypatch.setattr("mconv.converters.onnx.passes.branch_around_initial_values", without_reordering)
    with pytest.raises(mconv.NotEquivalentError) as error:
        mconv.convert(sources["ir"], tmp_path / "out.onnx")
    assert "a batch of 2" in error.value.conversion.check.outputs[0].detail


def test_a_reference_keeps_the_steps(sources, tmp_path):
    mconv.check(sources["onnx"], save_reference=tmp_path / "reference.npz")
    for fault, verdict in (("", "equivalent"), ("restarts its positions", "different")):
        target = mconv.convert(Decoder(fault=fault).onnx(tmp_path / "a.onnx"), tmp_path / "b.param", check=False)
        assert mconv.check(tmp_path / "reference.npz", target.files[0]).verdict == verdict


def test_a_given_prompt_is_continued(sources, tmp_path):
    prompt = {"input_ids": np.array([[0, 0, 7, VOCABULARY - 1]]), "attention_mask": np.array([[0, 0, 1, 1]])}
    check = mconv.convert(sources["ir"], tmp_path / "out.param", inputs=prompt).check
    assert check.verdict == "equivalent"
    assert [shapes["attention_mask"] for shapes in check.input_shapes] == [(1, 4), (1, 5), (1, 6), (1, 7)]


def test_a_given_cache_is_fed(sources, tmp_path):
    given = {"input_ids": np.array([[5]]), "attention_mask": np.ones((1, 4), int), "position_ids": np.array([[3]])}
    names = [f"past_key_values.{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
    given |= {name: signed((1, 2, 3, HEAD_SIZE), seed) for seed, name in enumerate(names)}
    check = mconv.convert(sources["onnx"], tmp_path / "out.xml", inputs=given).check
    assert check.verdict == "equivalent" and check.input_shapes[0][names[0]] == (1, 2, 3, HEAD_SIZE)
    with pytest.raises(mconv.UsageError, match="layout of its own"):
        mconv.convert(sources["onnx"], tmp_path / "other.param", inputs=given)
