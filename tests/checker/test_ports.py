"""The two files' interfaces are compared too, and the target is loaded as it lies on disk."""

from pathlib import Path

import numpy as np
import openvino
import pytest
from openvino import opset13 as ops

import mconv
from helpers.checking import assert_told_apart, model
from helpers.ncnn_models import with_weights

pytestmark = pytest.mark.usefixtures("as_users_run_it")


def test_shapes_of_any_rank_are_compared():
    text = "(float[2,3,4,5,6] x) => (y) { y = Reshape(x, ?) }"
    for wrong in ([6, 5, 4, 3, 2], [6, 4, 5, 6]):
        assert_told_apart(text, "p", "q", p=[2, 3, 4, 5, 6], q=wrong)


def test_ncnn_may_merge_neighbouring_axes_only():
    text = "(float[1,12,5,6] x) => (y) { y = Reshape(x, shape) }"
    source = model("a", text, shape=[2, 3, 2, 5, 6])
    for shape, verdict in (([1, 6, 2, 5, 6], "equivalent"), ([1, 4, 3, 5, 6], "different")):
        target = mconv.convert(model("b", text, shape=shape), "b.param", check=False).files[0]
        assert mconv.check(source, target).verdict == verdict


def test_another_rank_is_a_warning():
    source, target = (
        model(name, f"(float[1,6] x) => (float[{shape}] y) {{ y = Reshape(x, s) }}", s=sizes)
        for name, shape, sizes in (("a", "1,6", [1, 6]), ("b", "6", [6]))
    )
    check = mconv.check(source, target)
    assert (check.verdict, check.warnings) == (
        "equivalent",
        ['output "y" is [1, 6] in the source and [6] in the target'],
    )


@pytest.mark.parametrize(
    ("own", "other", "verdict"),
    [("int64", "int8", "different"), ("float", "int32", "different"), ("int64", "int32", "equivalent")],
)
def test_element_types_are_compared(own, other, verdict):
    text = "({}[1,6] x) => (y) {{ y = Cast<to=1>(x) }}"
    check = mconv.check(model("a", text.format(own)), model("b", text.format(other)))
    assert check.verdict == verdict and f"{other} in the target" in check.reason + "".join(check.warnings)


def test_a_renamed_input_does_not_shift_the_others():
    source = model("a", "(float[1,6] p, float[1,6] q) => (y) { y = Sub(p, q) }")
    check = mconv.check(source, model("b", "(float[1,6] q, float[1,6] r) => (y) { y = Sub(r, q) }"))
    assert check.verdict == "equivalent" and '"p" with "r"' in check.warnings[0]


def test_openvino_ports_are_paired_by_name():
    source = model("a", "(float[1,6] p, float[1,6] q) => (y, z) { y = Sub(p, q) z = Neg(p) }")
    q, p = (ops.parameter([1, 6], np.float32, name=name) for name in "qp")
    results = ops.negative(p), ops.subtract(p, q)
    for node, name in zip((q, p, *results), "qpzy"):
        node.output(0).set_names({name})
    openvino.save_model(openvino.Model([*results], [q, p]), "b.xml", False)
    assert mconv.check(source, "b.xml").verdict == "equivalent"


def test_a_target_that_lacks_an_output_of_an_ncnn_model(tmp_path):
    lines = ["Input x 0 1 x 0=6", "TanH t 1 1 x t", "Split s 1 2 t a b", "AbsVal u 1 1 a y", "Sigmoid v 1 1 b z"]
    source = with_weights(tmp_path, lines)
    mconv.convert(source, "y.onnx", output_tensors=["y"], check=False)
    assert 'lacks the output "z"' in (check := mconv.check(source, "y.onnx")).reason and check.verdict == "different"
    assert mconv.check(source, "y.onnx", output_tensors=["y"]).verdict == "equivalent"
    mconv.convert(source, "t.onnx", output_tensors=["t"], check=False)
    assert 'compared up to "t"' in mconv.check(source, "t.onnx").warnings[0]


@pytest.mark.parametrize(("suffix", "encoding"), [(".param", "utf-8-sig"), (".param", "utf-16"), (".xml", None)])
def test_a_file_that_its_runtime_refuses_is_a_source_but_no_target(suffix, encoding):
    source = model("a", "(float[1,6] x) => (y) { y = Tanh(x) }")
    path = mconv.convert(source, f"b{suffix}", check=False).files[0]
    text = path.read_text()
    path.write_bytes(text.encode(encoding) if encoding else text.replace(" id=", "\u00a0id=").encode())
    assert (mconv.check(source, path).verdict, mconv.check(path, source).verdict) == ("different", "equivalent")


def test_a_reference_with_a_dynamic_batch_serves_ncnn():
    text = "(float[N,3,4,5] x) => (y) { y = ?(x) }"
    mconv.check(model("a", text.replace("?", "Tanh")), save_reference="saved.npz")
    for op, verdict in (("Tanh", "equivalent"), ("Sin", "different")):
        mconv.convert(model("b", text.replace("?", op)), "b.param", check=False)
        check = mconv.check(Path("saved.npz"), "b.param")
        assert check.verdict == verdict
        assert verdict == "different" or (2, 3, 4, 5) in [shapes["x"] for shapes in check.input_shapes]
