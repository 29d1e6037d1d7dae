"""What makes converted models fast and conversions frugal, shown by counts rather than by the clock."""

import sys
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import pytest
from openvino import opset13 as ops

import mconv
from helpers.ir_models import const, save, weights
from helpers.ncnn_models import write_graph
from helpers.onnx_models import write_model
from helpers.runtimes import signed
from mconv.ir import tensors


def layers_of(source, **options):
    """Of the checked ncnn form, without the layers that only wire it."""
    conversion = mconv.convert(source, source.with_name("lean.param"), tolerance=1e-4, **options)
    assert conversion.status == "ok"
    kinds = Counter(layer.type for layer in mconv.inspect(conversion.files[0]).layers)
    return {kind: count for kind, count in kinds.items() if kind not in ("Input", "Split")}


def attention(path, inputs, heads, keys="x", mask="", also="", early=False):
    def projected(name, source, perm):
        return f"""{name}0 = MatMul({source}, w{name}) {name}b = Add({name}0, b)
            {name}1 = {f"Mul({name}b, scale)" if early and name != "v" else f"Identity({name}b)"}
            {name}2 = Reshape({name}1, apart) {name} = Transpose<perm={perm}>({name}2)"""

    body = f"""{projected("q", "x", [0, 2, 1, 3])} {projected("k", keys, [0, 2, 3, 1])}
        {projected("v", keys, [0, 2, 1, 3])}
        s = MatMul(q, k) t = Mul(s, scale) {f"m = Add(t, {mask})" if mask else "m = Identity(t)"}
        p = Softmax<axis=-1>(m) o = MatMul(p, v) u = Transpose<perm=[0,2,1,3]>(o)
        r = Reshape(u, joined) y = MatMul(r, wo)"""
    width = inputs[keys].shape[-1]
    arrays = {
        "wq": (10, 12),
        "wk": (width, 12),
        "wv": (width, 12),
        "wo": (12, 10),
        "b": (12,),
        "scale": np.float32(0.1),
    }
    shapes = {"apart": np.int64([0, 0, heads, -1]), "joined": np.int64([0, 0, 12])}
    return write_model(path, inputs, body, outputs=f"y {also}", **arrays, **shapes)


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("tokens", [1, 5, "L"])
@pytest.mark.parametrize("keys", ["x", "z"])
def test_a_block_of_attention_is_one_layer(heads, tokens, keys, tmp_path):
    inputs = {"x": signed((1, 5, 10))} | ({"z": signed((1, 7, 6))} if keys == "z" else {})
    source = attention(tmp_path / "m.onnx", inputs, heads, keys)
    found = layers_of(source, input_shapes={"x": (1, tokens, 10)})
    assert found == {"MultiHeadAttention": 1} or (tokens == 1 and "Softmax" not in found)


@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (1, 1, 5, 5), (1, 3, 5, 5), (1, 3, 1, 5)])
def test_attention_keeps_its_mask(shape, tmp_path):
    source = attention(tmp_path / "m.onnx", {"x": signed((1, 5, 10)), "mask": signed(shape)}, 3, mask="mask")
    assert layers_of(source)["MultiHeadAttention"] == 1


def test_a_factor_before_the_heads_joins_the_attention(tmp_path):
    source = attention(tmp_path / "m.onnx", {"x": signed((1, 5, 10))}, 3, early=True)
    # A factor cannot go into weights that are stored in fp16.
    halved = mconv.convert(source, tmp_path / "half.xml", precision="fp16", check=False).files[0]
    assert layers_of(source) == layers_of(halved) == {"MultiHeadAttention": 1}


def test_attention_whose_keys_are_an_output_stays_apart(tmp_path):
    found = layers_of(attention(tmp_path / "m.onnx", {"x": signed((1, 5, 10))}, 3, also="k1"))
    assert (found["SDPA"], "MultiHeadAttention" in found) == (1, False)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (
            "a = Transpose<perm=[0,1,3,2]>(x) b = Transpose<perm=[0,1,3,2]>(x) y = Mul(a, b)",
            {"Permute": 1, "UnaryOp": 1},
        ),
        ("a = Relu(x) y = Clip(a, low, high)", {"Clip": 1}),
        ("a = Conv(x, w) b = Mul(a, c) d = Add(b, c) y = Relu(d)", {"Convolution": 1}),
    ],
)
def test_steps_are_joined(body, wanted, tmp_path):
    arrays = {"low": np.float32(-0.5), "high": np.float32(1.5), "w": (2, 3, 1, 2), "c": (2, 1, 1)}
    assert layers_of(write_model(tmp_path / "m.onnx", {"x": signed((1, 3, 4, 5))}, body, **arrays)) == wanted


@pytest.mark.parametrize(("factor", "layers"), [(-0.7, 1), (0.0, 2)])
def test_a_bias_moves_past_the_scale_of_fp16_weights_unless_that_is_zero(factor, layers, tmp_path):
    def build(x):
        y = ops.convolution(x, weights(2, 3, 1, 2), [1, 1], [0, 0], [0, 0], [1, 1])
        return ops.add(ops.multiply(y, const([[[1.3]], [[factor]]])), weights(2, 1, 1))

    found = layers_of(save(tmp_path / "m.xml", build, [(1, 3, 4, 5)], fp16=True))
    assert found.pop("Convolution") == 1
    assert 1 <= sum(count for kind, count in found.items() if kind != "MemoryData") <= layers


@pytest.mark.parametrize("seed", range(40))
def test_every_part_of_a_lazy_tensor_is_numpys(seed, tmp_path):
    rng = np.random.default_rng(seed)
    want = signed(tuple(rng.choice([1, 3, 7, 140], 3)), seed).astype("float16")
    (tmp_path / "data").write_bytes(b"pad" + want.tobytes())
    tensor = tensors.FileTensor(tmp_path / "data", 3, want.shape, "float16")
    for step in rng.choice(["turn", "cut", "reshape", "widen"], 4):
        if step == "turn":
            perm = tuple(rng.permutation(want.ndim).tolist())
            tensor, want = tensors.transposed(tensor, perm), want.transpose(perm)
        elif step == "cut":
            axis = int(rng.integers(want.ndim))
            start = int(rng.integers(want.shape[axis]))
            want = want.take(range(start, want.shape[axis]), axis)
            tensor = tensors.Sliced(tensor, want.shape, axis, start)
        elif step == "reshape":
            want = want.reshape(want.shape[::-1])
            tensor = tensor.reshaped(want.shape)
        else:
            tensor, want = tensor.astype("float32"), want.astype("float32")
    start, stop = sorted(rng.integers(0, want.size + 1, 2).tolist())
    np.testing.assert_array_equal(tensor.run(start, stop), want.ravel()[start:stop])
    np.testing.assert_array_equal(np.concatenate([*tensor.chunks()]), want.ravel())


@pytest.mark.parametrize("target", ["out.param", "out.xml", "out.onnx"])
def test_weights_never_come_into_memory_whole(target, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_TRANSPOSED_CHUNK", tensors.CHUNK // 4)
    source = write_model(tmp_path / "m.onnx", {"x": signed((1, 4096))}, "y = MatMul(x, w)", w=(4096, 4096))
    tracemalloc.start()
    try:
        mconv.convert(source, tmp_path / target, precision="fp16", check=False)
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_no_depth_meets_the_recursion_limit(tmp_path):
    kinds, depth = ["TanH", "Pooling {} 1=3 3=1", "Permute {} 0=1", "Padding {} 0=1"], 3 * sys.getrecursionlimit()
    lines = ["Input in 0 1 b0 0=5 1=6 2=4"]
    for at in range(depth):
        kind, wiring = kinds[at % len(kinds)], f"l{at} 1 1 b{at} b{at + 1}"
        lines.append(kind.format(wiring) if "{" in kind else f"{kind} {wiring}")
    source = write_graph(tmp_path / "m.param", lines)
    for name in ("a.onnx", "b.xml", "c.param"):
        source = mconv.convert(source, tmp_path / name, check=False).files[0]
    assert len(onnx.load(tmp_path / "a.onnx").graph.node) >= depth <= len(source.read_text().splitlines())
