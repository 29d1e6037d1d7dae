"""The descriptor, its JSON form, and converting and fusing its models."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import mconv
from helpers.commands import json_of, mconv_command, names_in, refusal
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted, signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")
EXAMPLES = Path(__file__).parents[3] / "examples"
TOKENS = """-1 0.20 1e3 shared.bin a.b.bin Front.vdnn inp mask.1 score
    1.0 249 dusk_s_enc.vdnn input_0 output_0 dusk_s_dec.vdnn input_0 input_1 output_0 output_1
    1.0 07 dusk_s_enc.vdnn input_0 output_0 dusk_s_dec.vdnn input_0 input_1 output_0 output_1
    Seg.vdnn Seg.bin im map"""
X = signed((1, 2, 4, 5))


def written(text, name="camera.txt"):
    Path(name).write_text(text)
    return Path(name)


def stage(name, inputs, body, outputs, **weights):
    """An ONNX model, or one converted from it."""
    source = write_model(Path("scratch.onnx"), dict.fromkeys(inputs.split(), X), body, outputs=outputs, **weights)
    mconv.convert(source, name, check=False)
    source.unlink()


@pytest.fixture
def two_stages(as_users_run_it):
    stage("one.xml", "x", "a = Abs(x) b = Neg(x)", "a b")
    stage("two.param", "p q", "d = Sub(p, q) y = Mul(d, w)", "y", w=np.float32(3))
    return written("one.vdnn x a b two.vdnn p q y")


def test_the_grammar():
    report = json_of(f"inspect {written(TOKENS)}")
    assert (report["numbers"], report["assets"]) == (["-1", "0.20", "1e3"], ["shared.bin", "a.b.bin"])
    assert [(stage["inputs"], stage["outputs"], stage["group"], stage["asset"]) for stage in report["stages"]][::2] == [
        (["inp"], ["mask.1", "score"], None, None),
        (["input_0", "input_1"], ["output_0", "output_1"], "dusk_s", None),
        (["input_0", "input_1"], ["output_0", "output_1"], "dusk_s_1", None),
    ]
    assert (report["stages"][-1]["group"], report["stages"][-1]["asset"]) == (None, "Seg.bin")
    assert [group["numbers"] for group in report["groups"]] == [["1.0", "249"], ["1.0", "07"]]
    assert report["repeats"] == {"dusk_s_enc.vdnn": 2, "dusk_s_dec.vdnn": 2}
    assert len(report["missing_models"]) == 4 and all(stage["split_is_guess"] for stage in report["stages"])
    assert "6 stages on 4 models" in mconv_command("inspect camera.txt").stdout


@pytest.mark.parametrize(
    "text", [TOKENS, TOKENS.replace(" ", "\n"), TOKENS.replace(".vdnn", ".engine"), "net.onnx", "1 a.xml 7 8"]
)
def test_to_json_and_back(text):
    json_of(f"pipeline export {written(text)} camera.json")
    json_of("pipeline export camera.json back.txt")
    assert Path("back.txt").read_text().split() == text.split()


def test_the_real_model_splits_the_tensors_and_shows_what_it_lacks():
    model = onnx.load(write_model(Path("net.onnx"), {"out": X, "b": X}, "c = Add(out, b) y = Abs(c)"))
    model.graph.node[1].output[0] = model.graph.output[0].name = "123"
    onnx.save(model, "net.onnx")
    first, second = mconv.inspect_pipeline(written("net.vdnn out b gone 123 next.vdnn x y")).stages
    assert (first.inputs, first.outputs, first.lacking, first.split_is_guess) == (
        ["out", "b"],
        ["gone", "123"],
        ["gone"],
        False,
    )
    assert second.group is None


VERSION_1 = {
    "format": "mconv-pipeline", "version": 1, "numbers": ["0.20"], "assets": [],
    "groups": [{"name": "g", "numbers": ["1"]}],
    "stages": [
        {"name": "one", "model": "one.vdnn", "inputs": ["x"], "outputs": ["a", "b"], "group": "g",
            "split_is_guess": False},
        {"name": "two", "model": "two.vdnn", "inputs": ["p", "q"], "outputs": ["y"], "group": "g",
            "split_is_guess": False},
    ],
    "wires": [{"from": {"stage": "one", "tensor": "a"}, "to": {"stage": "two", "tensor": "p"}}],
    "feeds": [{"to": {"stage": "two", "tensor": "q"}, "constant": 0.5}],
}  # fmt: skip


def as_json(**changes):
    return written(json.dumps(VERSION_1 | changes), "camera.json")


def test_version_1_of_the_json_form_opens_whole():
    mconv.export_pipeline(as_json(), "again.json")
    assert json.loads(Path("again.json").read_text()) == VERSION_1
    assert "left out" in mconv.export_pipeline("again.json", "tokens.txt").notes[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "update mconv"),
        ({"numbers": [0.2]}, "$.numbers[0]"),
        ({"groups": []}, 'the group "g"'),
        (
            {"wires": [{"from": {"stage": "two", "tensor": "y"}, "to": {"stage": "one", "tensor": "x"}}]},
            "does not come later",
        ),
        ({"assets": ["../secret.bin"]}, "outside its folder"),
    ],
)
def test_bad_json(changes, words):
    assert words in refusal(f"inspect {as_json(**changes)}")


@pytest.mark.parametrize("entry", ["../up.onnx x y", "/etc/a.bin a.onnx x y", "a.onnx ..\\a.bin x y", "C:a.onnx x y"])
def test_entries_stay_in_their_folder(entry):
    assert "outside its folder" in refusal(f"pipeline convert {written(entry)} --to onnx --out out --skip-missing")
    assert names_in(Path()) == ["camera.txt"]


@pytest.mark.posix
def test_links_stay_in_their_folder():
    Path("in").mkdir()
    written("secret", "secret.bin")
    Path("in/a.bin").symlink_to("../secret.bin")
    assert "link to a file outside" in refusal(
        f"pipeline convert {written('a.bin a.vdnn x y', 'in/p.txt')} --to onnx --out out --skip-missing"
    )


@pytest.mark.parametrize(("to", "suffix"), [("ncnn", ".param"), ("ir", ".xml")])
def test_an_asset_with_the_name_of_its_stages_weights(to, suffix):
    stage("Seg.onnx", "im", "map = Conv(im, w)", "map", w=(3, 2, 2, 2))
    written("the asset", "Seg.bin")
    report = json_of(
        f"pipeline convert {written('0.20 lost.bin Seg.vdnn Seg.bin im map 1 Seg.vdnn im map')} --to {to} --out out"
    )
    assert len(report["models"]) == 1 and report["notes"] == ["the asset lost.bin is missing"]
    assert (
        Path("out/camera.txt").read_text().split()
        == f"0.20 assets/lost.bin Seg{suffix} assets/Seg.bin im map 1 Seg{suffix} im map".split()
    )
    assert Path("out/assets/Seg.bin").read_text() == "the asset"
    assert mconv.check("Seg.onnx", f"out/Seg{suffix}").verdict == "equivalent"
    assert mconv.inspect_pipeline("out/camera.txt").missing_assets == ["assets/lost.bin"]
    assert "would overwrite" in refusal(f"pipeline convert camera.txt --to {to} --out .", 2)


@pytest.mark.parametrize("name", ["camera.txt", "assets/Seg.bin"])
def test_only_the_descriptor_and_the_assets_of_an_earlier_run_are_replaced(name):
    stage("Seg.onnx", "im", "map = Conv(im, w)", "map", w=(3, 2, 2, 2))
    written("the asset", "Seg.bin")
    line = f"pipeline convert {written('Seg.vdnn Seg.bin im map')} --to ncnn --out out --no-check"
    Path("out/assets").mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert f"would overwrite out/{name}" in refusal(line, 2) and Path("out", name).read_text() == "mine"
    Path("out", name).unlink()
    json_of(line)
    written("a later asset", "Seg.bin")
    json_of(line)
    assert Path("out/assets/Seg.bin").read_text() == "a later asset"


@pytest.mark.usefixtures("two_stages")
def test_missing_models_are_listed_before_any_work():
    written("one.vdnn x a b first.vdnn x y second.vdnn p q y")
    message = refusal("pipeline convert camera.txt --to onnx --out out")
    assert "first.vdnn" in message and "second.vdnn" in message and not Path("out").exists()
    json_of("pipeline convert camera.txt --to onnx --out out --skip-missing --bind second=two.param --no-check")
    assert Path("out/camera.txt").read_text().split()[::4] == ["one.onnx", "first.vdnn", "p"]
    assert names_in(Path("out")) == [".mconv-state", "camera.txt", "one.onnx", "second.onnx"]


@pytest.mark.parametrize("suffix", [".onnx", ".param", ".xml"])
def test_ambiguous_wiring_is_asked_for(two_stages, suffix):
    assert "--wire one:a=two:p" in refusal(f"pipeline fuse camera.txt fused{suffix}")
    fused = mconv.fuse_pipeline(two_stages, f"fused{suffix}", wires=["one:b=two:p", "one:a=two:q"])
    assert fused.status == "ok"
    assert_close(run_converted(fused, [X])[0], (-X - np.abs(X)) * 3)


@pytest.mark.usefixtures("two_stages")
@pytest.mark.parametrize("feed", [{"constant": 0.5}, {"asset": "q.bin"}, {"asset": "q.npy"}], ids=str)
def test_wires_and_feeds_of_the_json_form(feed):
    np.full(X.shape, 0.5, "<f4").tofile("q.bin")
    np.save("q.npy", np.full(X.shape[1:], 0.5))
    source = as_json(feeds=[{"to": {"stage": "two", "tensor": "q"}, **feed}])
    fused = mconv.fuse_pipeline(source, "fused.onnx", group="g")
    assert [port.name for port in fused.inputs + fused.outputs] == ["x", "b", "y"] and fused.status == "ok"
    assert_close(run_converted(fused, [X])[1], (np.abs(X) - 0.5) * 3)


@pytest.mark.usefixtures("two_stages")
@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("--wire two:y=one:x", 2, "a later one"),
        ("--wire one:z=two:p", 3, '"z"'),
        ("--wire one:a=two:z", 3, '"z"'),
        ("--group g", 3, "no group"),
    ],
)
def test_bad_wires(options, code, words):
    assert words in refusal(f"pipeline fuse camera.txt fused.onnx {options}", code)


def test_fusing_keeps_metadata_and_defaults():
    level = np.float32([0.5])
    models = {
        "one": write_model(Path("one.onnx"), {"x": X, "level": level}, "a = Sub(x, level)", outputs="a", level=level),
        "two": write_model(Path("two.onnx"), {"a": X}, "y = Tanh(a)"),
    }
    for name, path in models.items():
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"licence": "MIT", "role": name})
        onnx.save(model, path)
    json_of(f"pipeline fuse {written('one.vdnn x a two.vdnn a y')} out.onnx --no-check")
    session = onnxruntime.InferenceSession("out.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata == {"licence": "MIT", "one/role": "one", "two/role": "two"}
    assert_close(session.run(None, {"x": X})[0], np.tanh(X - 0.5))
    assert_close(session.run(None, {"x": X, "level": np.float32([-1])})[0], np.tanh(X + 1))


def test_the_example_fuses_three_formats(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "camera/camera.txt"])
    runpy.run_path(str(EXAMPLES / "diffusion_pipeline.py"), run_name="__main__")
    for name in ("night.onnx", "night.param"):
        report = json_of(f"pipeline fuse camera/camera.txt {name} --group night")
        assert [port["name"] for port in report["inputs"]] == ["image", "time"]
        assert len(report["check"]["input_shapes"]) == 4
