"""`convert --reduce` cuts the source down to the layers that are converted wrongly."""

from pathlib import Path

import pytest

import mconv
from helpers.commands import json_of, names_in
from helpers.deep_models import deep_net, in_format
from mconv.converters.ncnn.ops import READERS
from mconv.converters.ncnn.writer import NcnnWriter
from mconv.ir import dims, ops
from mconv.workflows.conversion import writing

pytestmark = pytest.mark.usefixtures("in_own_folder")


def plant_in_writers(monkeypatch, applies):
    """Every writer pads the convolutions for which `applies` holds on one side."""
    prepare_writer = writing.prepare_writer

    def faulty(graph, profile):
        for node in graph.nodes:
            if isinstance(node, ops.Conv) and applies(node):
                node.pads = ((2, 0), (2, 0))
        return prepare_writer(graph, profile)

    monkeypatch.setattr(writing, "prepare_writer", faulty)


def reduced(source, target, **options):
    with pytest.raises(mconv.NotEquivalentError, match="part has a part that fails too") as raised:
        mconv.convert(source, target, reduce="part", **options)
    return raised.value.conversion.check.reduction


@pytest.mark.parametrize(("source", "target"), [(".onnx", ".xml"), (".xml", ".param"), (".param", ".onnx")])
def test_a_fault_of_a_writer_is_reproduced_by_converting_the_part(source, target, monkeypatch):
    whole = in_format(deep_net(), source)
    with monkeypatch.context() as patch:
        plant_in_writers(patch, lambda node: any(origin.name == "c7" for origin in node.origins))
        part = json_of(f"convert {whole} out{target} --reduce part", 1)["check"]["reduction"]
        assert "c7" in part["source_layers"] and len(part["source_layers"]) <= 2
        assert part["command"].startswith(f"mconv convert part/source{source} part/target{target} ")
        assert json_of(part["command"].removeprefix("mconv "), 1)["check"]["reason"] == part["reason"]
    assert json_of(part["command"].removeprefix("mconv "))["status"] == "ok"


def test_a_fault_of_a_reader_stays_in_the_part(monkeypatch):
    source = in_format(deep_net(replaced=[("Relu(c5)", "Tanh(c5)")]), ".param")
    monkeypatch.setitem(READERS, "TanH", lambda b, layer, x: b.op(ops.Sigmoid, x))
    assert reduced(source, "out.onnx", output_tensors=["y"]).source_layers == ["a5"]
    assert "Sigmoid" not in Path("part/source.param").read_text()


def test_a_fault_that_needs_dynamic_sizes_keeps_them(monkeypatch):
    plant_in_writers(monkeypatch, lambda node: node.name == "c3" and not dims.is_static(node.x.shape))
    part = reduced(deep_net(), "out.onnx", input_shapes="1,3,H,W", precision="fp16", keep_float=["c3", "c9"])
    assert part.source_layers == ["c3"]
    assert part.command.endswith("--precision fp16 --keep-float c3 --input-shape r2=1,6,S0,S1")


def test_a_target_that_does_not_load_is_found_by_halving(monkeypatch):
    save = NcnnWriter.save

    def faulty(writer, path):
        files = save(writer, path)
        path.write_text(path.read_text().replace("\nELU ", "\nElu "))
        return files

    monkeypatch.setattr(NcnnWriter, "save", faulty)
    part = reduced(deep_net(replaced=[("Relu(c2)", "Elu(c2)")]), "out.param")
    assert part.source_layers == ["a2"] and part.reason.startswith("ncnn refuses")


def test_a_right_conversion_writes_no_folder():
    assert mconv.convert(deep_net(), "out.param", reduce="part").check.reduction is None
    assert names_in(Path()) == ["net.onnx", "out.bin", "out.param"]
