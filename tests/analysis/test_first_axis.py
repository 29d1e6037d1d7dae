"""ncnn has no batch, so a dynamic first axis goes. One whose entries mix, such as time or tokens, must not."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import first_result, write_model
from helpers.runtimes import assert_close, run_converted, signed

WEIGHTS = {
    "zero": [0], "one": [1], "both": [1, 2], "far": [10**9], "at": np.array(0),
    "w": (1, 16, 8), "r": (1, 16, 4), "kernel": (4, 8, 3), "dense": (8, 1), "rows": [-1, 4], "wide": [-1, 8],
    "line": (2, 1, 3), "images": [-1, 2, 2, 2],
}  # fmt: skip
MIXING = {
    "recurrent": "s = Unsqueeze(x, one) h = LSTM<hidden_size=4>(s, w, r) y = Squeeze(h, both)",
    "attention": "t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
    "convolved": "t = Transpose(x) s = Unsqueeze(t, zero) y = Conv(s, kernel)",
    "softmax": "y = Softmax<axis=0>(x)",
    "centred": "m = ReduceMean<axes=[0]>(x) y = Sub(x, m)",
    "scaled by its peak": "m = ReduceMax(x) y = Div(x, m)",
    "running sum": "y = CumSum(x, at)",
    "first row": "f = Slice(x, zero, one, zero) y = Sub(x, f)",
    "scaled by its length": "n = Shape<end=1>(x) f = Cast<to=1>(n) y = Mul(x, f)",
    "reshaped across": "t = Transpose(x) y = Reshape(t, wide)",
}
BATCHES = {
    "softmax": "y = Softmax<axis=1>(x)",
    "recurrent": "s = Unsqueeze(x, zero) h = LSTM<hidden_size=4>(s, w, r) y = Reshape(h, rows)",
    "merged and parted": "a = Reshape(x, rows) b = Softmax(a) y = Reshape(b, wide)",
    "transposed and back": "t = Transpose(x) s = Softmax<axis=0>(t) y = Transpose(s)",
    "open slice": "s = Slice(x, zero, far, zero) y = Tanh(s)",
    "squeezed": "m = MatMul(x, dense) y = Squeeze(m)",
}


def converted(folder, body, **options):
    source = write_model(folder / "source.onnx", {"x": signed((5, 8))}, body, **WEIGHTS)
    return mconv.convert(source, to="ncnn", check=False, **{"input_shapes": "N,8"} | options)


def expected(folder, body, x):
    return first_result(folder / "fixed.onnx", {"x": x}, body, **WEIGHTS)


@pytest.mark.parametrize("body", MIXING.values(), ids=MIXING)
def test_an_axis_whose_entries_mix_stays(body, tmp_path):
    conversion = converted(tmp_path, body)
    assert conversion.inputs[0].shape == ("N", 8)
    assert any("not known to be a batch" in note for note in conversion.notes)
    for x in (signed((5, 8)), signed((3, 8), 1)):
        assert_close(run_converted(conversion, [x])[0], expected(tmp_path, body, x))


@pytest.mark.parametrize("body", BATCHES.values(), ids=BATCHES)
def test_a_batch_goes(body, tmp_path):
    conversion = converted(tmp_path, body)
    assert conversion.inputs[0].shape == (8,)
    x = signed((3, 8))
    one_by_one = np.stack([run_converted(conversion, [sample])[0] for sample in x])
    assert_close(one_by_one.ravel(), expected(tmp_path, body, x).ravel())


def test_an_axis_that_can_neither_go_nor_stay_is_refused(tmp_path):
    body = 's = Reshape(x, images) c = GridSample<mode="bicubic">(s, s) y = CumSum(c, at)'
    with pytest.raises(mconv.ModelError, match=r"N is not known to be a batch: .*\(CumSum\)") as refusal:
        converted(tmp_path, body)
    assert "--input-shape" in refusal.value.hint
    conversion = converted(tmp_path, body, input_shapes="1,8")
    x = signed((1, 8))
    assert_close(run_converted(conversion, [x[0]])[0], expected(tmp_path, body, x))


def test_a_statistic_over_the_batch_of_a_convolution_takes_in_all_samples(tmp_path):
    body = "s = Unsqueeze(x, one) c = Conv(s, line) m = ReduceMax(c) y = Sub(c, m)"
    x = signed((3, 8))
    assert_close(run_converted(converted(tmp_path, body), [x])[0], expected(tmp_path, body, x))


def test_samples_that_share_only_the_range_of_a_quantiser_are_a_batch(tmp_path):
    body = "q, scale, offset = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, offset)"
    conversion, x = converted(tmp_path, body), signed((1, 8))
    assert conversion.inputs[0].shape == (8,)
    assert_close(run_converted(conversion, [x[0]])[0], expected(tmp_path, body, x))
