"""What the writer does for phones: the layers that it protects, and what they compute in 16 bits."""

import numpy as np
import pytest

import mconv
from helpers.fp16_cases import LOWEST, MASK, MASK_WEIGHTS, Case, job, layers_of, masks_of, run_in_16_bits
from helpers.graphs import build_graph
from helpers.ncnn_models import one_layer, with_weights
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole
from mconv.converters.dispatch import prepare_writer
from mconv.converters.ncnn.islands import Level
from mconv.converters.profile import Profile
from mconv.ir import ops

ISLAND = Level.ISLAND
f32 = np.float32


X, SCORES, PADDED = signed((1, 6, 20)), signed((1, 5, 8)), np.array([[1] * 5 + [0] * 3])
IDS, TABLE = whole((1, 12), 0, 3000, "int64"), (3002, 3)
PEAKS = np.where(np.arange(2500) == np.array([[2049], [2499], [7]]), 9, signed((3, 2500)))
QDQ = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
NORM = "p = Mul(d, d) v = ReduceMean<axes=[1]>(p) e = Add(v, eps) r = Sqrt(e) y = Div(d, r)"
# fmt: off
EXACT_IN_BF16 = {
    "ids into Embed": Case("y = Gather(t, n)", {"n": IDS}, set(), {"t": TABLE}),
    "ids used twice": Case("a = Gather(t, n) b = Gather(u, n) y = Add(a, b)", {"n": IDS}, set(),
                           {"t": TABLE, "u": TABLE}),
    "ids in two axes": Case("y = Gather(t, n)", {"n": IDS.reshape(1, 4, 3)}, {"Reshape"}, {"t": TABLE}),
    "computed indices": Case("p = Add(n, two) y = Gather(t, p)", {"n": IDS},
                             {"BinaryOp", "Threshold", "GridSample", "Reshape"}, {"two": 2, "t": TABLE}),
    "rows of the best": Case(
        "n = Relu(x) v, i = TopK(n, k) f = Cast<to=1>(i) q = Div(f, width) y = Cast<to=7>(q)",
        {"x": f32(signed((1, 9100), 0, -9, 90).round())},
        {"AbsVal", "BinaryOp", "Clip", "CumulativeSum", "GridSample", "Padding", "Reduction", "Reshape", "Threshold",
         "UnaryOp"}, {"k": [60], "width": f32(91)}),
    "a large token": Case("y = Equal(n, end)", {"n": 50250 + np.arange(12)[None]},
                          {"BinaryOp", "AbsVal", "Threshold"}, {"end": 50256}),
    "a long ArgMax": Case("y = ArgMax<axis=1>(x)", {"x": PEAKS}, {"BinaryOp", "Clip", "Reduction"}),
    "a kept layer": Case("a = Conv(x, u) [middle] b = Conv(a, u) c = Relu(b) d = Conv(c, u) y = Add(d, a)",
                         {"x": signed((1, 8, 5, 7))}, {"Convolution"}, {"u": (8, 8, 1, 1)}, ("middle",)),
    "a kept activation": Case("a = Conv(x, u) b = Conv(a, u) [act] y = Relu(b)",
                              {"x": signed((1, 8, 5, 7))}, {"Convolution"}, {"u": (8, 8, 1, 1)}, ("act",)),
}
CASES = EXACT_IN_BF16 | {
    "a short ArgMax": Case("y = ArgMax<axis=2>(x)", {"x": X}, set()),
    "a mask by product": Case(f"{MASK} s = Add(x, d) y = Softmax(s)", {"x": SCORES, "m": PADDED},
                              {"BinaryOp", "Clip", "Reduction", "Threshold"}, MASK_WEIGHTS),
    "a mask of attention": Case(
        f"{MASK} k = Transpose<perm=[0,2,1]>(x) p = MatMul(x, k) s = Add(p, d) w = Softmax(s) y = MatMul(w, x)",
        {"x": signed((1, 80, 16)), "m": (np.arange(80) // 10 == 4).astype("int64")[None]},
        {"BinaryOp", "Clip", "Reduction", "Threshold"}, MASK_WEIGHTS),
    "an encoder block": Case(
        "a = Cast<to=1>(m) b = Sub(one, a) c = Cast<to=9>(b) d = Where(c, fill, b) x = Gather(t, n) "
        + "".join(f"{p}1 = MatMul(x, w{p}) {p}2 = Reshape({p}1, heads) {p} = Transpose<perm=[0,2,1,3]>({p}2) "
                  for p in "qkv")
        + "kt = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, kt) s = Add(p, d) w = Softmax(s) o = MatMul(w, v) "
        "j = Transpose<perm=[0,2,1,3]>(o) r = Reshape(j, joined) y = MatMul(r, wo)",
        {"n": IDS, "m": (np.arange(12) < 7).astype("int64")[None]},
        {"BinaryOp", "Clip", "Reduction", "Threshold"},
        MASK_WEIGHTS | {"t": (3000, 8), "heads": [1, 12, 2, 4], "joined": [1, 12, 8]}
        | {f"w{p}": (8, 8) for p in "qkvo"}),
    "a mask by Where": Case("c = Equal(m, zero) s = Where(c, fill, x) y = Softmax(s)", {"x": SCORES, "m": PADDED},
                            set(), {"zero": 0, "fill": f32(-np.inf)}),
    "two masks by Where": Case("c = Equal(m, zero) s = Where(c, fill, x) t = Where(k, fill, s) y = Softmax(t)",
                               {"x": SCORES, "m": PADDED}, {"BinaryOp", "Clip", "Reshape"},
                               {"zero": 0, "fill": LOWEST, "k": np.arange(8) % 3 == 1}),
    "a constant mask": Case("s = Add(x, k) y = Softmax(s)", {"x": SCORES}, set(),
                            {"k": np.triu(np.full((5, 8), LOWEST), 1)}),
    "a large factor": Case("a = Tanh(x) b = Mul(a, k) c = Abs(b) d = Sqrt(c) y = Neg(d)", {"x": X},
                           {"BinaryOp", "AbsVal", "UnaryOp"}, {"k": f32(1e7)}),
    "an open limit": Case("y = Max(x, k)", {"x": X}, set(), {"k": f32(-np.inf)}),
    "a tiny factor": Case("a = Tanh(x) y = Mul(a, k)", {"x": X}, {"BinaryOp"}, {"k": f32(1e-9)}),
    "small divisors": Case("y = Div(x, k)", {"x": X / 100}, {"BinaryOp"}, {"k": signed((20,), 1, 1e-6, 2e-5)}),
    "a fine quantisation": Case(QDQ, {"x": X * 4e-4}, set(), {"s": f32(1e-5), "z": np.uint8(128)}),
    "a norm over channels": Case(f"m = ReduceMean<axes=[1]>(x) d = Sub(x, m) {NORM}",
                                 {"x": 400 * signed((1, 12, 3, 5))}, set(), {"eps": f32(1e-6)}),
    "an RMS norm over channels": Case(f"d = Neg(x) {NORM}", {"x": 400 * signed((1, 12, 3, 5))}, set(),
                                      {"eps": f32(1e-6)}),
    "a sum of squares": Case("p = Mul(x, x) s = ReduceSum(p, axes) r = Sqrt(s) y = Div(x, r)", {"x": 400 * X},
                             {"UnaryOp", "Reduction"}, {"axes": [2]}),
    "bounded squares": Case("t = Tanh(x) p = Mul(t, t) y = ReduceSum(p, axes)", {"x": X}, set(), {"axes": [2]}),
    "an L2 norm of zeros": Case("n = ReduceL2<axes=[2]>(x) m = Max(n, eps) y = Div(x, m)",
                                {"x": 200 * X * f32(np.arange(6) > 0)[:, None]}, {"Reduction", "BinaryOp"},
                                {"eps": f32(1e-12)}),
    "a spelled-out softmax over two axes": Case("e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)", {"x": 10 * X},
                                                {"UnaryOp", "Reduction", "BinaryOp"}, {"axes": [1, 2]}),
    "Where over Log": Case("c = Greater(x, zero) l = Log(x) p = Mul(x, l) y = Where(c, p, zero)",
                           {"x": np.maximum(X, 0)}, set(), {"zero": f32(0)}),
    "Where over Exp": Case("c = Greater(x, zero) e = Exp(x) y = Where(c, x, e)", {"x": 20 * X}, set(),
                           {"zero": f32(0)}),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_an_island_is_small_closed_and_exact(name, tmp_path):
    case = CASES[name]
    conversion, want = case.convert(tmp_path)
    assert_close(run_converted(conversion, [*case.inputs.values()])[0], want)
    layers = layers_of(conversion)
    island = [layer for layer in layers if layer.params["_featmask"] == ISLAND]
    assert {layer.kind for layer in island} - {"Split", "MemoryData"} == case.protected
    assert bool(island) == any("on phones" in note for note in conversion.notes)
    producers = {blob: layer for layer in layers for blob in layer.outputs}
    for producer in (producers[blob] for layer in island for blob in layer.inputs):
        assert producer in island or producer.kind == "Input" or masks_of([producer]) == [("DeepCopy", 16)]
    again = mconv.convert(conversion.files[0], tmp_path / "again.param", check=False)
    assert_close(run_converted(again, [*case.inputs.values()])[0], want)
    assert not island or masks_of(layers_of(again)) == masks_of(layers)


def test_ids_and_islands_survive_bf16(tmp_path):
    results = [case.convert(tmp_path / str(index)) for index, case in enumerate(EXACT_IN_BF16.values())]
    jobs = [job(conversion, case.inputs.values()) for (conversion, _), case in zip(results, EXACT_IN_BF16.values())]
    for got, (_, want) in zip(run_in_16_bits("bf16", jobs, tmp_path), results, strict=True):
        assert_close(got, want, 0.03 if want.dtype == "float32" else 0)


def test_a_constant_that_is_shared_in_two_shapes_reaches_an_island_unrounded(tmp_path):
    body = "a = Mul(x, u) s = ReduceMax(a) b = Add(z, v) [kept] c = Mul(b, v) y = Mul(c, s)"
    inputs, table = {"x": signed((20, 30), 1), "z": signed((5, 4, 30), 2)}, signed((20, 30))
    conversion, _ = Case(body, inputs, set(), {"u": table, "v": table.reshape(5, 4, 30)}, ("kept",)).convert(tmp_path)
    layers = layers_of(conversion)
    (constant,) = [layer for layer in layers if layer.kind == "MemoryData"]
    assert constant.params["_featmask"] == ISLAND
    assert [layer.params["_featmask"] for layer in layers if layer.kind == "Reshape"].count(ISLAND) == 1


def test_a_plain_network_gets_no_mask(tmp_path):
    assert not masks_of(layers_of(mconv.convert(classifier(tmp_path / "a.onnx"), tmp_path / "a.param", check=False)))


def test_a_quantisation_has_only_factors_that_fp16_holds(tmp_path):
    layers = layers_of(CASES["a fine quantisation"].convert(tmp_path)[0])
    factors = [layer.b for layer in layers if layer.kind == "BinaryOp" and layer.op_type == 2]
    assert factors and all(2**-14 <= factor <= 65504 for factor in factors)


def test_a_row_that_is_all_masked_stays_uniform(tmp_path):
    conversion, _ = CASES["a mask by product"].convert(tmp_path)
    assert_close(run_converted(conversion, [SCORES, 0 * PADDED])[0], np.full(SCORES.shape, 1 / 8))


def test_the_log_under_a_where_never_sees_zero(tmp_path):
    case = CASES["Where over Log"]
    conversion, _ = case.convert(tmp_path)
    (log,) = [layer for layer in layers_of(conversion) if layer.kind == "UnaryOp" and layer.op_type == 8]
    assert run(conversion.files[0], [case.inputs["x"]], conversion.inputs, log.inputs)[0].min() > 0


def test_a_long_axis_is_resized_in_fp32_on_vulkan(tmp_path):
    x = signed((2, 2, 3072))
    lines = one_layer("Interp 0=2 3=4 4=3072", 1)
    source = with_weights(tmp_path, lines)
    conversion = mconv.convert(source, tmp_path / "b.param", input_shapes={"in0": (1, *x.shape)}, check=False)
    assert masks_of(layers_of(conversion)) == [("Interp", Level.ARITHMETIC)]
    want, repaired = run_converted(conversion, [x])[0], job(conversion, [x])
    faulty, got = run_in_16_bits("vulkan", [(str(source), *repaired[1:]), repaired], tmp_path)
    assert np.abs(faulty - want).max() > 0.5, "ncnn has fixed interp-rounds-coordinates: set its fixed_in"
    assert_close(got, want, 0.01)


def test_layers_are_protected_by_name():
    graph = build_graph(lambda b, x: b.op(ops.Erf, b.op(ops.Sigmoid, b.op(ops.Tanh, x))), (1, 5))
    writer = prepare_writer(graph, Profile("ncnn"))
    names = [layer.name for layer in writer.layers]
    writer.protect({names[2]: True}, "it drifts")
    writer.protect({names[2]: False, names[3]: False}, "it drifts")
    assert masks_of(writer.layers) == [("DeepCopy", 16), ("Sigmoid", 23), ("Erf", 1)]
    assert [layer.name for layer in writer.layers if layer.kind != "DeepCopy"] == names
    assert f'on phones, fp32 is kept for "{names[2]}", as it drifts' in writer.notes


def test_a_nearest_resize_finds_its_pixels_in_16_bits(tmp_path):
    body = 's = Shape(like) y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric">(x, , , s)'
    inputs = {"x": f32(whole((1, 2, 14, 26), -99, 99)), "like": signed((1, 2, 46, 44))}
    source, shapes = write_model(tmp_path / "a.onnx", inputs, body), {"x": "1,2,H,W", "like": "1,2,h,w"}
    path = mconv.convert(source, to="ncnn", input_shapes=shapes, check=False).files[0]
    fed = {name: (array[0].tolist(), "float32") for name, array in inputs.items()}
    (got,) = run_in_16_bits("bf16", [(str(path), fed, "y")], tmp_path)
    ports = [mconv.Port(name, array.shape, "float32") for name, array in inputs.items()]
    np.testing.assert_array_equal(got, run(source, [*inputs.values()], ports)[0][0])
