"""mconv reads the ncnn models that it writes, and converts them back without options."""

import pytest

import mconv
from helpers.checking import model
from helpers.decoders import Decoder
from helpers.ncnn_models import write_graph

pytestmark = pytest.mark.usefixtures("in_own_folder")

# The graph, its weights, and the shapes of the inputs after the way back.
MODELS = {
    "ids and a mask": (
        """(int64[B,L] ids, int64[B,L] mask) => (float[B,L,8] y) {
            x = Gather(table, ids)  keys = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, keys)
            seen = Cast<to=9>(mask)  rows = Unsqueeze(seen, second)  masked = Where(rows, scores, low)
            shares = Softmax(masked)  y = MatMul(shares, x) }""",
        {"table": (50, 8), "second": [1], "low": -1e4},
        [(1, "W"), (1, "W1")],
    ),
    "frames that overlap": (
        """(float[1,L] x) => (y) {
            a = Slice(x, zero, back, one)  b = Slice(x, one, end, one)  d = Sub(a, b)
            p, q = Split<axis=1>(d)  y = Mul(p, q) }""",
        {"zero": [0], "back": [-1], "one": [1], "end": [2**31]},
        [(1, "W")],
    ),
    "a number beside a signal": (
        "(float[1,L,4] x, float gain) => (float[1,L,4] y) { y = Mul(x, gain) }",
        {},
        [(1, "H", 4), (1, 1)],
    ),
    "a picture that is cropped to a fixed size": (
        "(float[1,2,H,W] x) => (y) { c = Slice(x, starts, ends, axes)  f = Flatten(c)  y = MatMul(f, w) }",
        {"starts": [0, 0], "ends": [5, 3], "axes": [2, 3], "w": (30, 4)},
        [(1, 2, "H", "W")],
    ),
}


def there_and_back(source, suffix):
    written = mconv.convert(source, "there.param", check=False)
    inspection = mconv.inspect("there.param", snippet="python")
    assert not any(inspection.obstacles.values())
    assert [(port.name, port.dtype) for port in inspection.inputs] == [
        (port.name, port.dtype) for port in written.inputs
    ]
    back = mconv.convert("there.param", f"back{suffix}")
    assert back.status == "ok", back.check.reason
    return written, back


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize("name", MODELS)
def test_dynamic_sizes_stay_dynamic_and_fixed_ones_fixed(name, suffix):
    text, weights, shapes = MODELS[name]
    _, back = there_and_back(model("source", text, **weights), suffix)
    assert [port.shape for port in back.inputs] == shapes


def test_a_decoder_keeps_its_state():
    written, back = there_and_back(Decoder().onnx("source.onnx"), ".onnx")
    assert [state.input for state in back.state] == [state.input for state in written.state] != []


def test_stated_sizes_give_way_to_the_user_and_to_the_graph(tmp_path):
    def shape(layers, **options):
        path = write_graph(tmp_path / "a.param", ["Input x 0 1 x 0=-1 1=5 2=3", *layers])
        return mconv.inspect(path, **options).inputs[0].shape

    assert shape(["TanH t 1 1 x y"]) == (3, 5, "W")
    assert shape(["TanH t 1 1 x y"], input_shapes="1,3,H,W") == (3, "H", "W")
    eight_means = ["Reduction m 1 1 x m 0=3 1=0 -23303=1,2 5=1", "Reshape r 1 1 m y 0=8"]
    with pytest.raises(mconv.ModelError, match=r"state the size.* --input-shape"):
        mconv.convert(write_graph(tmp_path / "b.param", ["Input x 0 1 x 0=-1 1=5 2=3", *eight_means]), "b.onnx")
