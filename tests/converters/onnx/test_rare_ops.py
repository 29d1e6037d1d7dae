"""Ops that few models have, through every writer, against ONNX's reference implementation."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import mconv
from helpers.onnx_cases import TARGETS, assert_converts, source_results
from helpers.onnx_models import write_model
from helpers.runtimes import as_arrays, assert_close, run_converted, signed

# fmt: off
GRAPHS = {
    "determinants": ("y = Det(x)", {"x": (2, 4, 4)}, {}),
    "Gemm on a stack": ("y = Gemm<transA=1, transB=1>(x, w, c)", {"x": (2, 5, 3)}, {"w": (4, 5), "c": (4,)}),
    "Gemm of nothing": ("p = Gemm(e, w, c) y = Add(p, x)", {"x": (2, 4), "e": (2, 0)}, {"w": (0, 4), "c": (4,)}),
    "a bias after a reduction": ("r = ReduceMax<keepdims=0>(x, axes) a = Abs(r) m = Mul(a, c) y = Sub(c, m)",
                                 {"x": (3, 4, 5)}, {"c": (4,), "axes": [2]}),
    "fewer indices than columns": ("y = GatherElements(x, i)", {"x": (3, 5), "i": np.array([[2, 0], [-1, 1]])}, {}),
    "a cubic norm": ("y = GlobalLpPool<p=3>(x)", {"x": (2, 3, 5)}, {}),
    "a running log-sum": ("y = LogCumSumExp<axis=1>(x)", {"x": signed((2, 11, 3), 0, -200, 100)}, {}),
    "batch statistics": ("n, m, v = BatchNormalization<training_mode=1, momentum=0.75>(x, s, b, b, s) "
                         "t = Mul(m, v) y = Add(n, t)", {"x": (4, 3, 3)}, {"s": (3,), "b": (3,)}),
    "tests of constants": ("i = IsInf<detect_negative=0>(c) n = IsNaN(c) o = Or(i, n) m = Neg(x) y = Where(o, x, m)",
                           {"x": (2, 4)}, {"c": np.float32([np.inf, -np.inf, np.nan, 1])}),
    "unpooling": ("p, i = MaxPool<kernel_shape=[2,3], strides=[2,3]>(x) "
                  "y = MaxUnpool<kernel_shape=[2,3], strides=[2,3]>(p, i)", {"x": (1, 2, 4, 9)}, {}),
    "a scattered mean": ('y = ScatterND<reduction="mean">(x, i, u)',
                         {"x": (4, 3), "u": (3, 3), "i": np.array([[2], [0], [2]])}, {}),
    "a circular cache": ('y = TensorScatter<mode="circular">(x, u, at)',
                         {"x": (2, 3, 5, 4), "u": (2, 3, 2, 4), "at": np.array([4, 1])}, {}),
}
# fmt: on


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, tmp_path):
    body, given, weights = GRAPHS[name]
    inputs = dict(zip(given, as_arrays(given.values())))
    source = write_model(tmp_path / "source.onnx", inputs, body, 29, **weights)
    (want,) = ReferenceEvaluator(str(source)).run(None, inputs)
    for target in ("a.param", "b.xml", "c.onnx"):
        conversion = mconv.convert(source, tmp_path / target, check=False)
        assert_close(run_converted(conversion, [*inputs.values()])[0], want)


def test_the_phase_of_a_negative_real_bin_is_pi(tmp_path):
    """The formula is the one that PyTorch exports for atan2."""
    body = """s = STFT(x, step, window) re = Gather<axis=3>(s, zero) im = Gather<axis=3>(s, one) q = Div(im, re)
        a = Atan(q) up = Add(a, pi) down = Sub(a, pi) above = Greater(im, nothing) turned = Where(above, up, down)
        left = Less(re, nothing) phase = Where(left, turned, a) y = Gather<axis=2>(phase, zero)"""
    inputs = {"x": signed((1, 60, 1), 0, -2, -1)}
    weights = {"window": np.hanning(20).astype("float32"), "pi": np.float32(np.pi), "nothing": np.float32(0)}
    source = write_model(tmp_path / "a.onnx", inputs, body, step=5, zero=0, one=1, **weights)
    assert_converts(source, inputs, TARGETS[1:], wanted=[np.full((1, 9), np.pi)])


@pytest.mark.parametrize(("opset", "one_sided"), [(17, 1), (17, 0), (13, 1)])
def test_an_stft_stays_one_where_the_opset_has_it(tmp_path, opset, one_sided):
    inputs = {"x": signed((2, 43, 1))}
    source = write_model(tmp_path / "a.onnx", inputs, f"y = STFT<onesided={one_sided}>(x, step, w)", step=5, w=(12,))
    conversion = mconv.convert(source, tmp_path / "b.onnx", opset=opset, check=False, input_shapes={"x": (2, "T", 1)})
    assert_close(run_converted(conversion, [inputs["x"]])[0], source_results(source, inputs)[0])
    assert any(node.op_type == "STFT" for node in onnx.load(conversion.files[0]).graph.node) == (opset == 17)
