"""A mismatch is traced to its layer, and shown on a page."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from lxml import html
from PIL import Image

import mconv
from helpers.commands import json_of, mconv_command
from helpers.ncnn_models import with_numbers_for_names
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")


def faulty(suffix, **changed):
    return mconv.convert(classifier(Path("damaged.onnx"), **changed), f"other{suffix}", check=False).files[0]


@pytest.mark.parametrize("suffix", [".param", ".xml", ".onnx"])
@pytest.mark.parametrize(("weight", "layer"), [("w1", "c1_layer"), ("w3", "c3_layer")])
def test_a_small_fault_is_found_by_name(suffix, weight, layer):
    target = faulty(suffix, **{weight: lambda values: values * 1.02})
    first = json_of(f"check {classifier(Path('net.onnx'))} {target}", 1)["first_difference"]
    assert (first["kind"], first["paired_by"]) == ("break", "name")
    assert layer in first["source_layers"] and layer in first["target_layers"]
    assert first["error_before"] < 1e-5 < 1e-3 < first["error"]


@pytest.mark.parametrize("suffix", [".param", ".xml"])
def test_every_runtime_can_be_the_source(suffix):
    source = mconv.convert(classifier(Path("net.onnx")), f"net{suffix}", check=False).files[0]
    first = mconv.check(source, classifier(Path("bad.onnx"), w2=lambda values: values * 1.02)).first_difference
    assert "c2_layer" in first.source_layers and "c2_layer" in first.target_layers


@pytest.mark.parametrize(
    "change", [lambda values: values * 1.02, lambda values: -values[::-1]], ids=["slight", "gross"]
)
def test_renamed_tensors_are_paired_by_value(change):
    source = classifier(Path("net.onnx"))
    assert mconv.check(source, with_numbers_for_names(faulty(".param"))).verdict == "equivalent"
    first = mconv.check(source, with_numbers_for_names(faulty(".param", w2=change))).first_difference
    assert first.kind == "break" and first.paired_by != "name"
    assert "c2_layer" in first.source_layers and first.target_layers == ["layer_3"]


def test_rounding_is_told_from_a_break():
    body = " ".join(f"t{at + 1} = Mul(t{at}, w)" for at in range(80))
    first, second = (
        write_model(Path(f"{name}.onnx"), {"t0": signed((1, 50))}, body, outputs="t80", w=np.float32(factor))
        for name, factor in (("a", 1.01), ("b", 1.01004))
    )
    result = mconv_command(f"check {first} {second}")
    assert result.exit_code == 1 and "no one layer is at fault" in result.stdout


def test_the_page_stands_alone_and_keeps_names_as_text():
    hostile = '<script>alert("x")</script>\x1b[2J'
    for path in classifier(Path("a.onnx")), classifier(Path("b.onnx"), w3=lambda values: values * 1.02):
        model = onnx.load(path)
        model.graph.node[4].name = model.graph.node[5].output[0] = model.graph.node[6].input[0] = hostile
        model.graph.output[1].name = hostile
        onnx.save(model, path)
    result = mconv_command("check a.onnx b.onnx --report page.html --junit check.xml")
    assert result.exit_code == 1 and "\x1b" not in result.output
    page = html.parse("page.html").getroot()
    assert not page.xpath("//script | //link | //*[@href] | //*[@src and not(starts-with(@src, 'data:'))]")
    assert "NOT equivalent" in page.text_content() and '<script>alert("x")' in page.xpath(
        "string(//text[@class='first'])"
    )
    assert len(page.xpath("//circle")) == 9
    pictures = [Image.open(io.BytesIO(base64.b64decode(re.sub(".*,", "", src)))) for src in page.xpath("//img/@src")]
    assert [picture.size for picture in pictures] == [(24, 10)] * 3
    assert np.array(pictures[2]).max() == 255
