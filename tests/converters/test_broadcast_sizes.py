"""Of two dynamic sizes that broadcast against each other, either may be 1."""

from pathlib import Path

import pytest

import mconv
from helpers.checking import model
from helpers.onnx_models import assert_right_at
from helpers.runtimes import assert_close, run, run_converted, signed

WEIGHTS = {"zero": signed(()) * 0, "w": (3, 8, 3, 3)}
IMAGES = [((1, 4, 5, 8), (1, 4, 5, 8)), ((1, 4, 5, 8), (1, 4, 1, 1)), ((1, 4, 1, 8), (1, 4, 6, 1))]
BODIES = {
    "difference": "y = Sub(a, b)",
    "choice": "c = Greater(b, zero) y = Where(c, a, b)",
    "expanded": "s = Add(a, b) n = Shape(s) e = Expand(b, n) c = Concat<axis=1>(s, e) y = Conv<pads=[1,1,1,1]>(c, w)",
    "flattened": "s = Mul(a, b) y = Flatten(s)",
    "slope": "s = Add(a, b) y = PRelu(s, b)",
}


def cases(shapes):
    return [{"a": signed(a), "b": signed(b, 1)} for a, b in shapes]


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_images(body, tmp_path):
    shapes = {"a": "N,4,H,W", "b": "n,4,h,w"}
    (conversion,) = assert_right_at(tmp_path, body, shapes, cases(IMAGES), ["ncnn"], **WEIGHTS)
    assert [port.shape for port in conversion.inputs] == [(4, "H", "W"), (4, "h", "w")]


def test_axes_that_may_broadcast_are_not_merged(tmp_path):
    body = "u = Unsqueeze(a, at) v = Unsqueeze(b, at) p = Concat<axis=2>(u, u) q = Concat<axis=2>(v, v) y = Sub(p, q)"
    shapes = [((3, 2, 4, 5), (3, 2, 4, 5)), ((3, 2, 4, 5), (1, 2, 4, 5)), ((1, 2, 4, 5), (3, 2, 4, 5))]
    body = f"{body.replace('y =', 'd =')} y = CumSum(d, first)"
    assert_right_at(tmp_path, body, {"a": "A,2,4,5", "b": "B,2,4,5"}, cases(shapes), ["ncnn"], at=[2], first=0)


def test_a_mask_of_attention(tmp_path):
    body = "k = Transpose<perm=[0,1,3,2]>(a) s = MatMul(a, k) m = Add(s, b) p = Softmax(m) y = MatMul(p, a)"
    shapes = [((1, 2, 5, 4), (1, 1, 5, 5)), ((1, 2, 5, 4), (1, 1, 1, 5)), ((1, 2, 5, 4), (1, 1, 1, 1))]
    assert_right_at(tmp_path, body, {"a": "1,2,T,4", "b": "1,1,Q,K"}, cases(shapes), ["ncnn", "ir", "onnx"])


@pytest.mark.usefixtures("in_own_folder")
@pytest.mark.parametrize("target", ["b.param", "b.xml", "b.onnx"])
def test_a_state_that_starts_as_one_pixel_and_shares_the_names_of_the_image(target):
    text = """(float[N,3,H,W] x, float[N,C,H,W] state) => (y) { p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        s = Shape(p) e = Expand(state, s) c = Concat<axis=1>(p, e) y = Conv(c, w) }"""
    source = model("a", text, w=(3, 6, 1, 1))
    conversion = mconv.convert(source, Path(target), check=False)
    for state in ((1, 1, 1, 1), (1, 3, 4, 6)):
        arrays = [signed((1, 3, 8, 12)), signed(state, 1)]
        ports = [mconv.Port(name, array.shape, "float32") for name, array in zip(("x", "state"), arrays)]
        assert_close(run_converted(conversion, arrays)[0], run(source, arrays, ports)[0])
