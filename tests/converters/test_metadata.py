"""What describes a model goes with it: metadata, and the layouts, bounds and other names of its ports."""

import numpy as np
import onnx
import onnxruntime
import openvino as ov
import pytest
from openvino import opset13 as ops

import mconv
from helpers.ir_models import parameter
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted, signed

SHAPE = ov.PartialShape("[1,3,32..64,..48]")
RT_INFO = {
    ("model_info", "labels"): 'cat dog <&"> кот',
    ("model_info", "resize type"): "fit",
    ("training", "data set", "100%"): "pets",
    ("author",): "A. N. Other",
}
PROPERTIES = {"names": "{0: 'person'}", "a key <&>": "two\nlines\tand a tab", "empty": "", "version": "8.1", "xml": "é"}


def converted(source, route, **options):
    """Takes the model through a format for each suffix in `route`."""
    for step, suffix in enumerate(route.split()):
        conversion = mconv.convert(source, source.with_name(f"step{step}.{suffix}"), check=False, **options)
        source = conversion.files[0]
    return conversion


@pytest.fixture
def ir(tmp_path):
    x = parameter(SHAPE, name="image")
    x.set_layout(ov.Layout("NCHW"))
    x.output(0).set_names({"image", "pixels"})
    y = ops.tanh(ops.transpose(x, [0, 2, 3, 1]), name="scores")
    y.output(0).set_names({"scores", "heat"})
    model = ov.Model([y], [x], "pets")
    model.get_results()[0].set_layout(ov.Layout("NHWC"))
    for path, value in RT_INFO.items():
        model.set_rt_info(value, list(path))
    ov.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
    return tmp_path / "m.xml"


@pytest.fixture
def described_onnx(tmp_path):
    model = onnx.load(write_model(tmp_path / "m.onnx", {"x": signed((1, 6))}, "y = Tanh(x)"))
    onnx.helper.set_model_props(model, PROPERTIES)
    model.doc_string, model.domain, model.model_version = "What it does", "org.example", 7
    model.graph.name, model.graph.doc_string = "pets", "How it does it"
    model.graph.metadata_props.add(key="stage", value="second")
    model.graph.output[0].doc_string = "From -1 to 1"
    model.graph.input[0].type.denotation = "TENSOR"
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("route", ["xml", "onnx xml", "onnx onnx xml"])
def test_openvino_finds_labels_layouts_bounds_and_names_again(route, ir):
    conversion = converted(ir, route)
    model = ov.Core().read_model(conversion.files[0])
    assert {path: model.get_rt_info(list(path)).astype(str) for path in RT_INFO} == RT_INFO
    (given,), (result,) = model.get_parameters(), model.get_results()
    assert (str(given.get_layout()), str(result.get_layout())) == ("[N,C,H,W]", "[N,H,W,C]")
    assert (given.get_partial_shape(), model.get_friendly_name()) == (SHAPE, "pets")
    assert (model.input().get_names(), model.output().get_names()) == ({"image", "pixels"}, {"scores", "heat"})
    x = signed((1, 3, 33, 5))
    assert_close(run_converted(conversion, [x])[0], np.tanh(x.transpose(0, 2, 3, 1)))


def test_onnx_runtime_finds_the_labels_and_a_note_tells_of_the_rest(ir):
    conversion = converted(ir, "onnx")
    metadata = onnxruntime.InferenceSession(conversion.files[0]).get_modelmeta().custom_metadata_map
    assert metadata["model_info labels"] == RT_INFO["model_info", "labels"]
    (note,) = conversion.notes
    assert all(words in note for words in ("mconv.ports", "the layout of"))


@pytest.mark.parametrize("route", ["xml", "onnx xml"])
def test_a_size_of_at_most_1_stays_dynamic(route, tmp_path):
    x = parameter(ov.PartialShape("[2,..1,3]"), name="x")
    ov.save_model(ov.Model([ops.concat([x, np.ones((2, 4, 3), "float32")], 1)], [x]), tmp_path / "m.xml")
    conversion = converted(tmp_path / "m.xml", route)
    assert ov.Core().read_model(conversion.files[0]).input().partial_shape == x.get_partial_shape()
    assert [run_converted(conversion, [signed((2, size, 3))])[0].shape[1] for size in (0, 1)] == [4, 5]


def test_a_stated_shape_replaces_the_bounds(ir):
    conversion = converted(ir, "xml", input_shapes={"image": (1, 3, "H", 100)})
    (given,) = ov.Core().read_model(conversion.files[0]).get_parameters()
    assert (given.get_partial_shape(), str(given.get_layout())) == (ov.PartialShape([1, 3, -1, 100]), "[N,C,H,W]")


@pytest.mark.parametrize("route", ["onnx", "xml onnx", "xml xml onnx"])
def test_onnx_keeps_its_metadata(route, described_onnx):
    path = converted(described_onnx, route).files[0]
    found = onnxruntime.InferenceSession(path).get_modelmeta()
    assert found.custom_metadata_map == PROPERTIES
    assert (found.description, found.domain, found.version) == ("What it does", "org.example", 7)
    assert (found.graph_name, found.graph_description) == ("pets", "How it does it")
    graph, original = onnx.load(path).graph, onnx.load(described_onnx).graph
    assert (graph.input, graph.metadata_props) == (original.input, original.metadata_props)
    assert graph.output[0].doc_string == "From -1 to 1"


def test_openvino_finds_onnx_metadata_where_its_own_importer_puts_it(described_onnx):
    for path in (described_onnx, converted(described_onnx, "xml").files[0]):
        assert ov.Core().read_model(path).get_rt_info(["framework", "names"]).astype(str) == PROPERTIES["names"]


@pytest.mark.parametrize("entry", ["{", "[]", '{"x": {"layout": 3}}', '{"x": {"bounds": ["", "9..2"]}}'])
def test_a_damaged_entry_about_ports_stays_plain_metadata(entry, described_onnx):
    model = onnx.load(write_model(described_onnx, {"x": signed((1, 6))}, "y = Tanh(x)"))
    onnx.helper.set_model_props(model, {"mconv.ports": entry})
    onnx.save(model, described_onnx)
    assert onnx.load(converted(described_onnx, "xml onnx").files[0]).metadata_props == model.metadata_props


def test_what_ncnn_has_no_place_for_goes_beside_it(ir, described_onnx):
    text = converted(ir, "param").files[2].read_text(encoding="utf-8")
    assert all(words in text for words in ("model_info labels", "layout", "aliases"))
    text = converted(described_onnx, "param").files[2].read_text(encoding="utf-8")
    assert "names:" in text and "doc_string" in text


def test_a_plain_model_needs_no_note(tmp_path):
    source = write_model(tmp_path / "m.onnx", {"x": signed((6,))}, "y = Tanh(x)")
    assert [converted(source, route).notes for route in ("xml onnx", "xml param")] == [[], []]
