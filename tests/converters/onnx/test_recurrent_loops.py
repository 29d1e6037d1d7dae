"""Loops that are recurrent layers, and recurrent layers that become loops."""

import numpy as np
import onnx
import pytest

from helpers.onnx_models import assert_right_at
from helpers.runtimes import signed

WEIGHTS = {
    "zero": 0, "one": 1, "yes": True, "first": [0], "unit": np.float32(1), "nothing": np.float32(0),
    "h0": (1, 5), "c0": (1, 5), "w1": (3, 5), "r1": (5, 5), "u1": (5, 5), "w3": (3, 15), "r3": (15, 5), "b3": (15,),
    "w4": (3, 20), "r4": (5, 20), "b4": (20,), "both": (8, 20), "parts": [15, 5],
    "lw": (1, 20, 3), "lr": (1, 20, 5), "lb": (1, 40),
}  # fmt: skip
KERAS_LSTM = """a = MatMul(v, w4) b = MatMul(h, r4) s = Add(a, b) z = Add(s, b4) zi, zf, zg, zo = Split<axis=1>(z)
    gi = Sigmoid(zi) gf = Sigmoid(zf) gg = Tanh(zg) go = Sigmoid(zo)
    kept = Mul(gf, c) new = Mul(gi, gg) c2 = Add(kept, new) squashed = Tanh(c2) h2 = Mul(go, squashed)"""
JOINED_LSTM = """j = Concat<axis=1>(h, v) z = MatMul(j, both) zs, zg = Split<axis=1>(z, parts) gates = Sigmoid(zs)
    go, gf, gi = Split<axis=1>(gates) gg = Tanh(zg)
    kept = Mul(c, gf) new = Mul(gg, gi) c2 = Add(new, kept) squashed = Tanh(c2) h2 = Mul(squashed, go)"""
LSTM_OF_ONE_STEP = """vs = Unsqueeze(v, first) hs = Unsqueeze(h, first) cs = Unsqueeze(c, first)
    all, hn, cn = LSTM<hidden_size=5>(vs, lw, lr, lb, "", hs, cs) h2 = Squeeze(hn, first) c2 = Squeeze(cn, first)"""
GATES_OF_GRU = """a = MatMul(v, w3) b = Gemm<transB=1>(h, r3, b3) az, ar, an = Split<axis=1>(a)
    bz, br, bn = Split<axis=1>(b) sz = Add(az, bz) z = Sigmoid(sz) sr = Sub(ar, br) r = Sigmoid(sr) c2 = Identity(c)"""
CANDIDATE = "rn = Mul(r, bn) sn = Add(an, rn) m = Tanh(sn)"
TORCH_GRU = f"{GATES_OF_GRU} {CANDIDATE} d = Sub(h, m) e = Mul(d, z) h2 = Add(e, m)"
GRU_THAT_ADMITS = f"{GATES_OF_GRU} {CANDIDATE} k = Sub(unit, z) d = Mul(k, h) e = Mul(z, m) h2 = Add(d, e)"
GRU_THAT_RESETS_FIRST = TORCH_GRU.replace("rn = Mul(r, bn)", "rh = Mul(r, h) rn = MatMul(rh, u1)")
TWO_RNNS = """a = MatMul(v, w1) b = MatMul(c, r1) s = Add(a, b) c2 = Tanh(s)
    d = MatMul(c2, u1) e = MatMul(h, r1) t = Sub(d, e) h2 = Tanh(t)"""


def looped(step, results="h2, c2, out", more="out = Identity(h2)"):
    """As tf2onnx writes it: with a counter of its own, and with the bound as a carried value."""
    return f"""shape = Shape(x) n = Gather(shape, one) start = Less(zero, n)
        count, bound, hT, cT, y = Loop("", start, zero, n, h0, c0)
        <body = body (int64 i, bool on, int64 time, int64 end, h, c) => (again, later, same, {results}) {{
            later = Add(time, one) same = Identity(end) again = Less(later, end) v = Gather<axis=1>(x, time)
            {step} {more} }}>"""


def right_at(folder, body, cases, targets, stated=(1, "T", 3)):
    inputs = [{"x": x} for x in cases]
    return assert_right_at(folder, body, {"x": stated}, inputs, targets, "y hT cT", **WEIGHTS)


@pytest.mark.parametrize(
    ("step", "layer"),
    [
        (KERAS_LSTM, "LSTM"),
        (JOINED_LSTM, "LSTM"),
        (LSTM_OF_ONE_STEP, "LSTM"),
        (TORCH_GRU, "GRU"),
        (GRU_THAT_ADMITS, "GRU"),
        (TWO_RNNS, "RNN"),
    ],
    ids=["keras", "joined", "one step", "torch", "admits", "stacked"],
)
def test_a_cell_becomes_a_layer_of_any_length(tmp_path, step, layer):
    (conversion,) = right_at(tmp_path, looped(step), [signed((1, 1, 3)), signed((1, 6, 3))], ["ncnn"])
    assert f"\n{layer} " in conversion.files[0].read_text()


@pytest.mark.parametrize(
    ("step", "layer"),
    [
        (KERAS_LSTM, "LSTM"),
        (GRU_THAT_RESETS_FIRST, "GRU"),
        (KERAS_LSTM.replace("gf = Sigmoid(zf)", "peep = Add(zf, c) gf = Sigmoid(peep)"), "Loop"),
        (KERAS_LSTM.replace("Tanh(c2)", "Tanh(c)"), "Loop"),
        (KERAS_LSTM.replace("Add(kept, new)", "Sub(kept, new)"), "Loop"),
        (KERAS_LSTM.replace("b = MatMul(h, r4)", "sh = Sin(h) b = MatMul(sh, r4)"), "Loop"),
        (TORCH_GRU.replace("Add(an, rn)", "Sum(an, rn, h)"), "Loop"),
        (TORCH_GRU.replace("Mul(r, bn)", "Mul(r, an)"), "Loop"),
    ],
    ids=["lstm", "gru", "peephole", "old cell", "difference", "not linear", "ungated state", "gated input"],
)
def test_only_a_true_cell_replaces_a_loop(tmp_path, step, layer):
    conversion, _ = right_at(tmp_path, looped(step), [signed((1, 4, 3))], ["onnx", "ir"], (1, 4, 3))
    assert {node.op_type for node in onnx.load(conversion.files[0]).graph.node} & {"LSTM", "GRU", "Loop"} == {layer}


MASK = "size = ReduceL1<axes=[1]>(v) real = Greater(size, nothing)"
BY_WHERE = f"{MASK} h3 = Where(real, h2, h) c3 = Where(real, c2, c) out = Where(real, h2, nothing)"
BY_PRODUCTS = f"""{MASK} padding = Not(real) p = Cast<to=1>(real) q = Cast<to=1>(padding) hp = Mul(p, h2) hq = Mul(h, q)
    h3 = Add(hp, hq) cp = Mul(p, c2) cq = Mul(q, c) c3 = Add(cq, cp) out = Identity(h3)"""


@pytest.mark.parametrize(
    ("step", "masking"),
    [
        (KERAS_LSTM, BY_WHERE),
        (KERAS_LSTM, BY_PRODUCTS),
        (TORCH_GRU, BY_WHERE.replace("Where(real, c2, c)", "Identity(c)")),
    ],
)
def test_a_masked_cell_skips_any_steps_in_ncnn(tmp_path, step, masking):
    masks = [[1, 1, 0, 0], [0, 0, 1, 0, 1, 1, 0], [0, 0], [1]]
    cases = [signed((1, len(mask), 3)) * np.array(mask, "float32")[:, None] for mask in masks]
    right_at(tmp_path, looped(step, "h3, c3, out", masking), cases, ["ncnn"])


@pytest.mark.parametrize(
    ("op", "gates", "attrs", "more"),
    [
        ("LSTM", 4, 'activations=["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "Elu", "ScaledTanh"], '
         "activation_alpha=[0.3, 0.7, 1.5], activation_beta=[0.4, 0.6]", ", lengths, h0, h0"),
        ("LSTM", 4, "clip=0.7", ', "", h0, h0, peepholes'),
        ("LSTM", 4, "input_forget=1", ""),
        ("GRU", 3, 'activations=["HardSigmoid", "Tanh", "HardSigmoid", "Relu"], linear_before_reset=1, '
         "activation_alpha=[0.2, 0.3], activation_beta=[0.5, 0.4]", ", lengths, h0"),
        ("GRU", 3, 'activations=["HardSigmoid", "Tanh", "HardSigmoid", "Tanh"]', ""),
    ],
)  # fmt: skip
def test_variants_of_recurrent_layers(tmp_path, op, gates, attrs, more):
    body = f'y, last = {op}<hidden_size=5, direction="bidirectional", {attrs}>(x, w, r, b{more})'
    weights = {"w": (2, 5 * gates, 3), "r": (2, 5 * gates, 5), "b": (2, 10 * gates), "h0": (2, 2, 5)}
    others = {"peepholes": (2, 15), "lengths": np.array([4, 2], "int32")}
    cases = [{"x": signed((4, 2, 3))}]
    assert_right_at(tmp_path, body, None, cases, ("onnx", "ir", "ncnn"), "y last", **weights, **others)
