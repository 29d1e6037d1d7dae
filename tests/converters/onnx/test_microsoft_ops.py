"""onnxruntime's own ops, written by hand and by its optimiser and quantisers."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import mconv
from helpers.onnx_cases import TARGETS, assert_converts, node, write_nodes
from helpers.onnx_models import write_model
from helpers.runtimes import TOLERANCE, signed, whole

ms = partial(node, domain="com.microsoft")
ONE_LEVEL = 0.02  # a value near a tie may be rounded to the next of 256 levels
CASES = {}


def case(name, *nodes, outputs="y", tolerance=TOLERANCE, dynamic=None, opset=17, **given):
    """Names that start with x are inputs, and a tuple is the shape of random floats."""
    arrays = {
        key: signed(value, seed, -1, 1) if isinstance(value, tuple) else np.asarray(value)
        for seed, (key, value) in enumerate(given.items())
    }
    CASES[name] = nodes, outputs, tolerance, dynamic, opset, arrays


def scales(*shape):
    return signed(shape, 9, 0.01, 0.03)


def random_bytes(*shape, seed=0):
    return whole(shape, 0, 256, "uint8", seed)


case(
    "FusedConv",
    ms("FusedConv", "x w b x2", "c", activation="HardSigmoid", activation_params=[0.3, 0.4], pads=[1, 0, 1, 0]),
    ms("FusedConv", "c v", activation="Clip", activation_params=[-0.2, 0.5], group=2),
    x=(1, 3, 5, 6), x2=(1, 4, 5, 5), w=(4, 3, 3, 2), b=(4,), v=(6, 2, 1, 1),
)  # fmt: skip
case(
    "FusedGemm",
    ms("FusedGemm", "x w b", activation="LeakyRelu", activation_alpha=0.3, transB=1, alpha=2.0, beta=0.5),
    x=(2, 5), w=(4, 5), b=(4,),
)  # fmt: skip
case(
    "FusedMatMul",
    ms("FusedMatMul", "x x2", alpha=0.5, transA=1, transBatchA=1, transB=1),
    x=(3, 2, 4), x2=(2, 5, 3),
)  # fmt: skip
case(
    "activations",
    ms("BiasGelu", "x b", "p"), ms("FastGelu", "x b", "q"), ms("QuickGelu", "x", "r"), ms("Gelu", "x", "s"),
    outputs="p q r s", x=signed((1, 3, 5), 0, -4, 4), b=(5,),
)  # fmt: skip
case(
    "norms",
    ms("SkipLayerNormalization", "x x2 g h b", "p mean inverse sum", epsilon=0.1),
    ms("SkipSimplifiedLayerNormalization", "x sum g b", "q"),
    node("SimplifiedLayerNormalization", "x g", "r", axis=-1, epsilon=0.2),
    outputs="p q r sum mean inverse", x=(1, 3, 6), x2=(1, 3, 6), g=(6,), h=(6,), b=(6,),
)  # fmt: skip
case(
    "forerunners of standard ops",
    ms("CDist", "x w", "d", metric="euclidean"), ms("Trilu", "d", "t", upper=0), ms("Pad", "t pads", "p"),
    ms("Range", "zero four", "r"), ms("ExpandDims", "r one", "i"), ms("GatherND", "p i"),
    x=(3, 5), w=(4, 5), pads=[1, 0, 0, 2], zero=0, four=4, one=np.int32(1),
)  # fmt: skip
case(
    "ConvTransposeWithDynamicPads",
    ms("ConvTransposeWithDynamicPads", "x w pads", strides=[2, 2]),
    x=(1, 2, 3, 4), w=(2, 3, 3, 3), pads=[1, 0, 0, 1],
)  # fmt: skip

PADDED = np.int32([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]])
for kind, mask in {
    "a mask": PADDED,
    "lengths": np.int32([4, 2]),
    "ends and starts": np.int32([5, 4, 1, 0]),
    "a mask for each query": PADDED[:, None] | np.eye(5, dtype="int32"),
}.items():
    case(
        f"Attention with {kind}",
        ms("Attention", "x w b x2 - x3", num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.7),
        x=(2, 5, 7), x2=mask, x3=(1, 2, 5, 5), w=(7, 14), b=(14,),
    )  # fmt: skip
case(
    "Attention with a past",
    ms("Attention", "x w b x2 x3", "y present", num_heads=2, unidirectional=1),
    outputs="y present", x=(2, 3, 8), x2=PADDED, x3=(2, 2, 2, 2, 4), w=(8, 24), b=(24,),
)  # fmt: skip
case(
    "QAttention",
    ms("QAttention", "x w b s t x2 z", num_heads=2),
    x=random_bytes(2, 5, 8), x2=PADDED, w=whole((8, 24), -60, 60, "int8"), b=(24,), s=np.float32(0.01), t=scales(24),
    z=np.uint8(120),
)  # fmt: skip
case(
    "MultiHeadAttention with a past",
    ms("MultiHeadAttention", "x x2 x3 b x4 - x5 x6", "y k v", num_heads=2, unidirectional=1),
    outputs="y k v", x=(2, 3, 8), x2=(2, 3, 8), x3=(2, 3, 8), x4=PADDED, x5=(2, 2, 2, 4), x6=(2, 2, 2, 4), b=(24,),
)  # fmt: skip
case(
    "MultiHeadAttention on heads",
    ms("MultiHeadAttention", "x x2 x3 b", num_heads=2),
    x=(1, 3, 8), x2=(1, 2, 5, 4), x3=(1, 2, 5, 4), b=(24,),
)  # fmt: skip
case(
    "RotaryEmbedding",
    ms("RotaryEmbedding", "x x2 cos sin", "p"),
    ms("RotaryEmbedding", "x first cos sin", "q", interleaved=1, num_heads=2, rotary_embedding_dim=4),
    ms("RotaryEmbedding", "x3 x2 cos sin", "r"),
    outputs="p q r", x=(1, 3, 12), x2=[[4, 0, 2]], x3=(1, 2, 3, 4), first=[2], cos=(7, 2), sin=(7, 2),
)  # fmt: skip
case(
    "causal MultiHeadAttention with more keys than queries",
    ms("MultiHeadAttention", "x x2 x2 - x3", num_heads=2, unidirectional=1),
    x=(1, 3, 16), x2=(1, 5, 16), x3=np.int32([[2, -1, 1, 0, 1]]),
)  # fmt: skip
gqa = partial(ms, "GroupQueryAttention", outputs="y k v", num_heads=4, kv_num_heads=2)
case(
    "GroupQueryAttention on a prompt",
    gqa("x - - - - last total cos sin", do_rotary=1, local_window_size=2),
    outputs="y k v", x=(1, 5, 128), last=np.int32([4]), total=np.int32(5), cos=(9, 8), sin=(9, 8),
)  # fmt: skip
case(
    "GroupQueryAttention on sequences of unequal length",
    gqa("x x2 x3 x4 x5 x6 total cos sin", do_rotary=1, rotary_interleaved=1),
    outputs="y k v", x=(2, 1, 64), x2=(2, 1, 32), x3=(2, 1, 32), x4=(2, 2, 4, 16), x5=(2, 2, 4, 16),
    x6=np.int32([4, 2]), total=np.int32(5), cos=(9, 8), sin=(9, 8),
)  # fmt: skip
case(
    "GroupQueryAttention with a cap and a sink",
    gqa("x - - x2 x3 last total - - - x4 sink", softcap=0.8, scale=0.9),
    outputs="y k v", x=(1, 2, 64), x2=(1, 2, 3, 8), x3=(1, 2, 3, 8), x4=(1, 1, 2, 5), last=np.int32([4]),
    total=np.int32(5), sink=(4,),
)  # fmt: skip
IDS = {"x": whole((2, 5), 0, 9), "x2": whole((2, 5), 0, 2), "x3": PADDED}
case(
    "EmbedLayerNormalization",
    ms("EmbedLayerNormalization", "x x2 w p s g h x3", "y lengths sum"),
    outputs="y lengths sum", **IDS, w=(9, 4), p=(7, 4), s=(2, 4), g=(4,), h=(4,),
)  # fmt: skip
case(
    "QEmbedLayerNormalization",
    ms("QEmbedLayerNormalization", "x x2 w p s g h x3 a c a c a z o z o z", "y lengths"),
    outputs="y lengths", **IDS, w=random_bytes(9, 4), p=random_bytes(7, 4, seed=1), s=random_bytes(2, 4, seed=2),
    g=random_bytes(4, seed=3), h=random_bytes(4, seed=4), a=np.float32(0.01), c=np.float32(0.02), z=np.uint8(100),
    o=np.uint8(130),
)  # fmt: skip

for bits in (2, 4, 8):
    case(
        f"MatMulNBits of {bits} bits",
        ms("MatMulNBits", "x w s z - b", "p", K=40, N=30, bits=bits, block_size=16),
        ms("MatMulNBits", "x w s", "q", K=40, N=30, bits=bits, block_size=16),
        outputs="p q", x=(1, 2, 40), w=random_bytes(30, 3, 2 * bits), s=scales(30, 3),
        z=random_bytes(30, -(-3 * bits // 8)), b=(30,),
    )  # fmt: skip
    case(
        f"GatherBlockQuantized of {bits} bits",
        ms("GatherBlockQuantized", "w x s z", bits=bits, block_size=16),
        x=[[3, 0, 6]], w=random_bytes(7, 6 * bits), s=scales(7, 3), z=random_bytes(7, -(-3 * bits // 8)),
    )  # fmt: skip
case(
    "MatMulNBits with groups, from a file",
    ms("MatMulNBits", "x w s z g", K=128, N=80, block_size=32),
    x=(2, 128), w=random_bytes(80, 4, 16), s=scales(320), z=signed((320,), 1, 5, 9), g=whole((128,), 0, 4),
)  # fmt: skip
for axis, shape in enumerate([(2, 32), (20, 2)]):
    case(
        f"GatherBlockQuantized of int4 along axis {axis}",
        ms("GatherBlockQuantized", "w x s z", block_size=16, quantize_axis=axis),
        opset=21, x=[[3, 0, 19]], w=whole((20, 32), -8, 8, ml_dtypes.int4), s=scales(*shape),
        z=whole(shape, -8, 8, ml_dtypes.int4),
    )  # fmt: skip
for code in (0, 1):
    case(
        f"MatMulBnb4 of type {code}",
        ms("MatMulBnb4", "x w s", K=35, N=33, block_size=16, quant_type=code),
        x=(2, 35), w=random_bytes(578), s=scales(73),
    )  # fmt: skip
case(
    "MatMulIntegerToFloat",
    ms("MatMulIntegerToFloat", "x w s t z o b", "p"), ms("MatMulIntegerToFloat", "x w t s z", "q"),
    outputs="p q", x=random_bytes(2, 5), w=random_bytes(5, 4, seed=1), s=np.float32(0.01), t=scales(4),
    z=np.uint8(9), o=random_bytes(4), b=(4,),
)  # fmt: skip
case(
    "MatMulInteger16",
    ms("MatMulInteger16", "x w"),
    x=whole((2, 5), -500, 500, "int16"), w=whole((5, 3), -100, 100, "int16"),
)  # fmt: skip
case(
    "QLinearWhere and QLinearSoftmax",
    ms("QLinearWhere", "x x2 s z x3 t z s z", "w"), ms("QLinearSoftmax", "w s z u o", axis=1, opset=11),
    tolerance=ONE_LEVEL, x=whole((2, 2, 3), 0, 2, "bool"), x2=random_bytes(2, 2, 3), x3=random_bytes(2, 2, 3, seed=1),
    s=np.float32(0.03), t=np.float32(0.02), z=np.uint8(100), u=np.float32(1 / 256), o=np.uint8(0),
)  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_op(name, tmp_path):
    nodes, outputs, tolerance, dynamic, opset, arrays = CASES[name]
    inputs = {key: array for key, array in arrays.items() if key.startswith("x")}
    weights = {key: array for key, array in arrays.items() if key not in inputs}
    source = write_nodes(tmp_path / "a.onnx", nodes, inputs, outputs, opset, dynamic, **weights)
    assert_converts(source, inputs, tolerance=tolerance)


def test_weights_of_4_bits_stay_that_small(tmp_path):
    nodes = [ms("GatherBlockQuantized", "e x t", "g"), ms("MatMulNBits", "g w s", K=256, N=512, block_size=128)]
    weights = {"e": random_bytes(512, 128), "t": scales(512, 2), "w": random_bytes(512, 2, 64), "s": scales(512, 2)}
    source = write_nodes(tmp_path / "a.onnx", nodes, inputs := {"x": np.int64([[5, 500]])}, "y", **weights)
    for conversion in assert_converts(source, inputs, TARGETS[:2]):
        assert conversion.files[-1].stat().st_size < 1.1 * source.stat().st_size


def test_the_check_feeds_a_decoder_the_lengths_that_it_demands(tmp_path):
    nodes = [
        node("ReduceSum", "mask one", "count", keepdims=0),
        node("Sub", "count one", "index"),
        node("Cast", "index", "last", to=onnx.TensorProto.INT32),
        node("Shape", "mask", "length", start=1),
        node("Cast", "length", "total", to=onnx.TensorProto.INT32),
        gqa("x - - keys values last total cos sin", do_rotary=1),
    ]
    past = signed((1, 2, 3, 16))
    inputs = {"x": signed((1, 2, 128)), "mask": np.ones((1, 5), "int64"), "keys": past, "values": -past}
    dynamic = {"x": (1, "new", 128), "mask": (1, "all"), "keys": (1, 2, "past", 16), "values": (1, 2, "past", 16)}
    tables = {"cos": signed((512, 8), 1), "sin": signed((512, 8), 2)}
    source = write_nodes(tmp_path / "a.onnx", nodes, inputs, "y k v", dynamic=dynamic, one=[1], **tables)
    assert_converts(source, inputs, TARGETS[:2])  # ncnn's caches cannot be fed from outside
    for name, states in (("checked.onnx", 2), ("checked.param", 3)):
        conversion = mconv.convert(source, tmp_path / name)
        assert conversion.check.verdict == "equivalent"
        assert (len(conversion.inputs), len(conversion.state)) == (2 + states, states)


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return path.with_name("optimized.onnx")


def op_types(path):
    return {each.op_type for each in onnx.load(path).graph.node}


IMAGE = {"x": signed((1, 3, 8, 10))}


def network(path, width):
    body = """a = Conv<pads=[1,1,1,1]>(x, w1, b1) r = Relu(a) d = Conv<pads=[1,1,1,1], group=32>(r, w2) s = Sigmoid(d)
        m = Mul(s, d) e = Conv(m, w3) t = Add(e, r) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)
        g = GlobalAveragePool(p) h = Conv(g, w3) q = Mul(p, h) j = Concat<axis=1>(q, p)
        u = Resize<mode="linear">(j, , twice) v = AveragePool<kernel_shape=[3,3]>(u) y = Conv(v, w4)"""
    weights = {"w1": (32, 3, 3, 3), "b1": (32,), "w2": (32, 1, 3, 3), "w3": signed((32, 32, 1, 1)) / 8}
    return write_model(path, IMAGE, body, w4=(width, 64, 2, 1), twice=np.float32([1, 1, 2, 2]), **weights)


def test_channels_in_blocks(tmp_path):
    source = optimized(network(tmp_path / "a.onnx", width=20))
    if "ReorderOutput" not in op_types(source):
        pytest.skip("onnxruntime has no blocks of channels on this processor")
    written = assert_converts(source, IMAGE)[0].files[0]
    assert sum(each.op_type == "Transpose" for each in onnx.load(written).graph.node) <= 3
    with pytest.raises(mconv.ModelError, match="ORT_ENABLE_EXTENDED"):
        mconv.convert(optimized(network(tmp_path / "a.onnx", width=32)), tmp_path / "b.onnx")


class OneImage(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([IMAGE])

    def get_next(self):
        return next(self.samples, None)


def test_a_quantised_network_with_channels_last(tmp_path):
    body = """a = Conv<pads=[1,1,1,1]>(x, w1) p = MaxPool<kernel_shape=[2,2]>(a) c = Conv(p, w2) l = LeakyRelu(c)
        s = Add(l, p) v = AveragePool<kernel_shape=[2,3]>(s) e = Conv(v, w2) y = GlobalAveragePool(e)"""
    source = write_model(tmp_path / "a.onnx", IMAGE, body, w1=(8, 3, 3, 3), w2=(8, 8, 1, 1))
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(source)), source)
    quantization.quantize_static(
        source, source, OneImage(), per_channel=True, reduce_range=True, activation_type=quantization.QuantType.QUInt8
    )
    source = optimized(source)
    assert {"QLinearConv", "NhwcMaxPool", "QLinearAdd"} <= op_types(source)
    assert_converts(source, IMAGE, tolerance=ONE_LEVEL)


def test_a_dynamically_quantised_network_with_a_batch(tmp_path):
    body = """t = Transpose<perm=[1,0,2]>(x) all, last = LSTM<hidden_size=8>(t, w, r) h = Squeeze(last, first)
        m = MatMul(h, v) y = Add(m, b)"""
    inputs = {"x": signed((1, 4, 6))}
    source = write_model(tmp_path / "a.onnx", inputs, body, w=(1, 32, 6), r=(1, 32, 8), v=(8, 5), b=(5,), first=[0])
    model = onnx.load(source)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    quantization.quantize_dynamic(onnx.shape_inference.infer_shapes(model), source, per_channel=True, reduce_range=True)
    source = optimized(source)
    assert {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"} <= op_types(source)
    assert assert_converts(source, inputs, tolerance=ONE_LEVEL)[-1].inputs[0].shape == (4, 6)
