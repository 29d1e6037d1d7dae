"""The forms of opsets before 7, and the experimental ops of early exporters."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import mconv
from helpers.onnx_cases import assert_converts, node, source_results, write_nodes
from helpers.runtimes import assert_close, signed

X = {"x": signed((1, 3, 6, 5))}
WEIGHTS = {"c": signed((3,), 1), "plane": signed((3, 6), 2), "each": signed((3, 6, 5), 3, 0.5, 2)}
WEIGHTS |= {"first": [1, -4], "end": [5, 100], "axes": [2, 3], "two": np.float32(2), "three": np.float32(3)}

# onnxruntime runs these as they are.
EXPERIMENTAL = {
    "ImageScaler": [node("ImageScaler", "x", scale=0.5, bias=[1.0, -2.0, 3.0])],
    "Affine and Scale": [node("Affine", "x", "a", alpha=-2.0, beta=1.0), node("Scale", "a", scale=3.0)],
    "Crop": [node("Crop", "x", border=[1, 2, 0, 1])],
    "Crop to a size": [node("Crop", "x", border=[2, 1, 0, 0], scale=[4, 2])],
    "ScaledTanh": [node("ScaledTanh", "x", alpha=1.7, beta=0.6)],
    "ParametricSoftplus": [node("ParametricSoftplus", "x", alpha=1.7, beta=0.6)],
    "DynamicSlice": [node("DynamicSlice", "x first end axes")],
    "MeanVarianceNormalization": [node("MeanVarianceNormalization", "x")],
    "mean of all channels": [node("MeanVarianceNormalization", "x", across_channels=1, normalize_variance=0)],
    "statistics of each position": [node("BatchNormalization", "x each each each each", spatial=0)],
}


@pytest.mark.parametrize("name", EXPERIMENTAL)
def test_experimental_op(name, tmp_path):
    assert_converts(write_nodes(tmp_path / "a.onnx", EXPERIMENTAL[name], X, "y", 7, **WEIGHTS), X)


def column(name):
    return node("Unsqueeze", name, "column", axes=[1, 2] if name == "c" else [2])


# It lacks these, so each has its counterpart of opset 7.
OLD_AND_NEW = {
    "broadcast along an axis": (
        [node("Sub", "x c", broadcast=1, axis=1, consumed_inputs=[0, 0])],
        [column("c"), node("Sub", "x column")],
    ),
    "broadcast of a matrix": (
        [node("Greater", "x plane", "g", broadcast=1, axis=1), node("Cast", "g", to="FLOAT")],
        [column("plane"), node("Greater", "x column", "g"), node("Cast", "g", to=TensorProto.FLOAT)],
    ),
    "PRelu": ([node("PRelu", "x c")], [column("c"), node("PRelu", "x column")]),
    "Dropout and Concat": (
        [node("Dropout", "x", "d", is_test=1), node("Concat", "d x")],
        [node("Concat", "x x", axis=1)],
    ),
    "Pad and Reshape": (
        [node("Pad", "x", "p", paddings=[0, 0, 1, 2, 0, 0, 0, 3]), node("Reshape", "p", shape=[0, -1])],
        [node("Pad", "x", "p", pads=[0, 0, 1, 2, 0, 0, 0, 3]), node("Flatten", "p")],
    ),
    "Tile": ([node("Tile", "x two three")], [node("Concat", "x x", axis=3)]),
    "Upsample": (
        [node("Upsample", "x", height_scale=2.0, width_scale=3.0, mode="bilinear")],
        [node("Upsample", "x", scales=[1.0, 1.0, 2.0, 3.0], mode="linear")],
    ),
    "fills": (
        [
            node("Shape", "x", "s"),
            node("ConstantFill", "s", "f", input_as_shape=1, value=2.0),
            node("GivenTensorFill", "", "g", shape=[3, 1, 1], values=WEIGHTS["c"]),
            node("Sum", "x f g"),
        ],
        [column("c"), node("Add", "x two", "a"), node("Add", "a column")],
    ),
}


@pytest.mark.parametrize("name", OLD_AND_NEW)
def test_form_of_opset_1(name, tmp_path):
    old, new = OLD_AND_NEW[name]
    wanted = source_results(write_nodes(tmp_path / "new.onnx", new, X, "y", 7, **WEIGHTS), X)
    assert_converts(write_nodes(tmp_path / "old.onnx", old, X, "y", 1, **WEIGHTS), X, wanted=wanted)


def test_the_check_runs_an_opset_that_onnxruntime_lacks(tmp_path):
    nodes = [
        node("Mul", "x c", "m", broadcast=1, axis=1),
        node("PRelu", "m c", "p"),
        node("Reshape", "p", shape=[3, 30]),
    ]
    source, c = write_nodes(tmp_path / "a.onnx", nodes, X, "y", 3, c=WEIGHTS["c"]), WEIGHTS["c"][:, None]
    product = X["x"].reshape(3, 30) * c
    assert_close(source_results(source, X)[0], np.where(product > 0, product, product * c))
    assert_converts(source, X, ["b.xml"])


def test_the_first_version_of_the_format(tmp_path):
    """It has no opsets, and its attributes have no types."""
    x = signed((2, 3))
    nodes = [node("LeakyRelu", "x", "r", alpha=0.25), node("Transpose", "r", perm=[1, 0])]
    model = onnx.load(write_nodes(tmp_path / "a.onnx", nodes, {"x": x}, "y"))
    model.ir_version = 1
    del model.opset_import[:]
    for each in model.graph.node:
        each.attribute[0].ClearField("type")
    onnx.save(model, tmp_path / "a.onnx")
    assert_converts(tmp_path / "a.onnx", {"x": x}, wanted=[np.maximum(x, x / 4).T])
    assert mconv.check(tmp_path / "a.onnx", tmp_path / "t.onnx").verdict == "equivalent"
