"""ONNX files: where their weights lie, their metadata, and the standard's own cases."""

import numpy as np
import onnx
import pytest

import mconv
from conformance import SUFFIXES, is_all_float32, judge, load_cases
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted, signed
from mconv.converters.onnx.loading import load_model

X = {"x": signed((2, 300))}


def test_weights_stay_on_disk_wherever_they_are(tmp_path):
    source = write_model(tmp_path / "source.onnx", X, "a = MatMul(x, w) y = MatMul(a, v)", w=(300, 200))
    model = onnx.load(source)
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["v"], value=onnx.numpy_helper.from_array(signed((200, 100))))
    )
    onnx.save(model, source)
    assert load_model(source).ByteSize() < 1000
    assert mconv.convert(source, to="ncnn").status == "ok"


def test_external_data_must_lie_beside_the_model(tmp_path):
    model = onnx.load(write_model(tmp_path / "source.onnx", X, "y = MatMul(x, w)", w=(300, 20)))
    onnx.save(model, tmp_path / "source.onnx", save_as_external_data=True, location="source.bin")
    assert mconv.convert(tmp_path / "source.onnx", to="ncnn").files[1].name == "source.ncnn.bin"
    model.graph.initializer[0].external_data[0].value = "../source.bin"
    (tmp_path / "source.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(mconv.ModelError, match="outside its folder"):
        mconv.convert(tmp_path / "source.onnx", to="ncnn")


@pytest.mark.parametrize("is_constant_node", [False, True])
@pytest.mark.parametrize("keeps_old_location", [False, True])
def test_a_file_whose_external_data_onnx_has_taken_in(is_constant_node, keeps_old_location, tmp_path):
    source, w = tmp_path / "source.onnx", signed((300, 20), 1)
    model = onnx.load(write_model(source, X, "y = MatMul(x, w)", w=w))
    if is_constant_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    onnx.save(model, source, save_as_external_data=True, location="old.data", convert_attribute=True)
    model = onnx.load(source)
    (tmp_path / "old.data").unlink()
    tensor = model.graph.node[0].attribute[0].t if is_constant_node else model.graph.initializer[0]
    assert tensor.HasField("data_location")
    if keeps_old_location:
        tensor.external_data.add(key="location", value="old.data")
    onnx.save(model, source)
    assert load_model(source).ByteSize() < 1000
    assert_close(run_converted(mconv.convert(source, to="ir", check=False), [X["x"]])[0], X["x"] @ w)


@pytest.mark.parametrize("opset", range(13, 24))
def test_opsets_and_metadata(opset, tmp_path):
    model = onnx.load(
        write_model(
            tmp_path / "source.onnx",
            X,
            "a = LayerNormalization(x, w) b = Gelu(a) c = Mish(b) d = HardSwish(c) y = ReduceMax(d, i)",
            opset=20,
            w=(300,),
            i=[0],
        )
    )
    model.doc_string = "What it does"
    onnx.helper.set_model_props(model, {"names": "{0: 'person'}"})
    onnx.save(model, tmp_path / "source.onnx")
    conversion = mconv.convert(tmp_path / "source.onnx", tmp_path / "out.onnx", opset=opset, check=opset in (13, 23))
    written = onnx.load(conversion.files[0])
    assert (conversion.status, written.opset_import[0].version) == ("ok", opset)
    assert (written.doc_string, written.metadata_props) == (model.doc_string, model.metadata_props)


def test_the_opset_rises_only_when_it_must(tmp_path):
    source = write_model(tmp_path / "source.onnx", {"x": np.int32([5, 6])}, "y = BitwiseNot(x)", opset=18)
    assert onnx.load(mconv.convert(source, tmp_path / "out.onnx").files[0]).opset_import[0].version == 18
    with pytest.raises(mconv.ModelError, match="--opset 18"):
        mconv.convert(source, tmp_path / "out.onnx", opset=17)


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        (X, "y = Relu<leak=0.5>(x)", 'attribute "leak"'),
        (X, "y = Add(x, nothing)", 'its input "nothing"'),
        (X, "y = Add(x, z) z = Relu(y)", "depends on itself"),
        ({"x": np.ones(3)}, "y = Relu(x)", "--precision fp32"),
    ],
)
def test_refusals(inputs, body, words, tmp_path):
    with pytest.raises(mconv.ModelError, match=words):
        mconv.convert(write_model(tmp_path / "source.onnx", inputs, body), to="ir")


def test_one_name_for_two_axes_does_not_make_them_equal(tmp_path):
    model = onnx.load(
        write_model(
            tmp_path / "source.onnx",
            {"x": signed((1, 3, 4, 4))},
            "s = Shape(x) t = Transpose<perm=[0,1,3,2]>(x) y = Reshape(t, s)",
        )
    )
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "size"
    onnx.save(model, tmp_path / "source.onnx")
    conversion = mconv.convert(tmp_path / "source.onnx", to="ncnn")
    assert (conversion.status, conversion.inputs[0].shape) == ("ok", (3, "size", "W"))


@pytest.mark.parametrize("target", SUFFIXES)
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.slow
def test_node_tests_in_float32(target, half, monkeypatch):
    """`make conformance` runs them all."""
    monkeypatch.delenv("MCONV_DEBUG")
    cases = [case for case in load_cases() if "expanded" not in case[0] and is_all_float32(case)][half::2]
    verdicts = {case[0]: judge(case, target)[0] for case in cases}
    assert [name for name, verdict in verdicts.items() if verdict == "wrong"] == []
    assert sum(verdict.startswith("pass") for verdict in verdicts.values()) > 0.9 * len(cases)
