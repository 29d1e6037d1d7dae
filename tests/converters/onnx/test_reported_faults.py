"""Kinds of faults that users of other converters have reported, as small ONNX graphs through every writer."""

import numpy as np
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import as_arrays, assert_close, run, run_converted, signed, whole

END = np.iinfo("int64").max
GRAPHS = {}


def graph(name, body, dynamic=None, **given):
    """Names that start with x are inputs. With `dynamic`, the model is converted for that shape of x."""
    GRAPHS[name] = body, dynamic, given


def floats(*values):
    return np.float32(values)


# A batch axis that moves, and ranks above 4
graph(
    "attention moves axis 0",
    "a = Reshape(x, s) t = Transpose<perm=[2,0,3,1,4]>(a) q = Gather(t, i) k = Gather(t, j) v = Gather(t, l) "
    "kt = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, kt) w = Softmax(p) y = MatMul(w, v)",
    x=(1, 5, 24),
    s=[1, 5, 3, 2, 4],
    i=0,
    j=1,
    l=2,
)
graph(
    "window partition",
    "a = Reshape(x, s) t = Transpose<perm=[0,1,3,2,4,5]>(a) b = Reshape(t, r) y = MatMul(b, w)",
    x=(1, 8, 12, 3),
    s=[1, 2, 4, 3, 4, 3],
    r=[6, 16, 3],
    w=(3, 5),
)
graph("a batch of two images", "y = Conv(x, w)", x=(2, 3, 8, 9), w=(4, 3, 3, 3))
graph(
    "global pooling keeps its rank",
    "p = GlobalAveragePool(x) c = Conv(x, w) j = Concat<axis=1>(p, c) y = Conv(j, v)",
    x=(1, 8, 7, 7),
    w=(4, 8, 7, 7),
    v=(3, 12, 1, 1),
)
graph(
    "global pooling, resized",
    'p = GlobalAveragePool(x) r = Resize<mode="linear">(p, , , s) y = Concat<axis=1>(r, x)',
    x=(1, 8, 7, 6),
    s=[1, 8, 7, 6],
)
# Broadcasting and axes
for left, right in [
    ((5, 2), (2,)),
    ((4, 4), (4,)),
    ((1, 4, 4, 4), (4,)),
    ((8, 4, 5, 4), (8, 1, 5, 4)),
    ((2, 3), (1, 3)),
    ((1, 32, 8, 8), (1, 1, 1, 1)),
]:
    graph(f"broadcast {left} {right}", "a = Sub(x, x2) y = Mul(a, w)", x=left, x2=right, w=right)
for size in (8, 32):
    graph(f"slope on the last axis {size}", "y = PRelu(x, w)", x=(8, size), w=(size,))
for opset in (11, 13):
    for axis in ("<axis=1>", "", "<axis=-1>"):
        graph(f"softmax {opset} {axis}", f"y = Softmax{axis}(x)", x=(1, 4, 3, 5), opset=opset)
for kind in ("L1", "LogSum", "LogSumExp"):
    graph(f"axes of Reduce{kind}", f"y = Reduce{kind}<axes=[1]>(x)", x=signed((2, 3, 4), 0, 0.1, 2), opset=13)
graph("axes as an input", "y = ReduceMean(x, a)", x=(1, 3, 4, 5), a=[2, 3], opset=18)
# Windows
graph("pooling rounds down", "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", "1,1,?,?", x=(1, 1, 4, 7))
graph(
    "no window starts in the padding",
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
    "1,3,?,?",
    x=(1, 3, 5, 5),
)
graph(
    "the divisor at a rounded edge",
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)",
    x=(1, 1, 4, 4),
    opset=19,
)
graph(
    "unequal pads",
    "p = Pad(x, a) y = Conv<group=4, strides=[2,2]>(p, w)",
    "1,4,?,?",
    x=(1, 4, 9, 11),
    a=[0, 0, 1, 2, 0, 0, 3, 0],
    w=(4, 1, 5, 5),
)
for side in ("UPPER", "LOWER"):
    graph(
        f"SAME_{side}",
        f'a = MaxPool<kernel_shape=[2,2], auto_pad="SAME_{side}">(x) y = AveragePool<kernel_shape=[3,2], '
        f'strides=[2,2], auto_pad="SAME_{side}">(a)',
        "1,2,?,?",
        x=(1, 2, 13, 12),
    )
graph(
    "reflected pads", 'p = Pad<mode="reflect">(x, a) y = Conv(p, w)', x=(1, 2, 9, 9), a=[0, 0, 3, 3] * 2, w=(1, 2, 7, 7)
)
graph(
    "grouped deconvolution",
    "y = ConvTranspose<group=2, strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)",
    x=(1, 4, 5, 6),
    w=(4, 3, 3, 3),
)
# Resizing and movement
graph(
    "a size that no scale gives",
    'r = Resize<mode="nearest">(x, , , s) y = Add(r, w)',
    x=(1, 1, 86, 86),
    s=[1, 1, 256, 256],
    w=(1, 1, 256, 256),
)
for mode in ("linear", "cubic"):
    graph(
        f"a fractional scale, {mode}",
        f'y = Resize<mode="{mode}">(x, , s)',
        "1,3,?,?",
        x=(1, 3, 7, 7),
        s=floats(1, 1, 1.5, 1.5),
    )
graph("antialias", 'y = Resize<mode="cubic", antialias=1>(x, , s)', x=(1, 1, 6, 6), s=floats(1, 1, 0.5, 0.5), opset=18)
graph("nearest rounding", 'y = Resize<nearest_mode="round_prefer_ceil">(x, , , s)', x=(1, 1, 1, 26), s=[1, 1, 1, 64])
graph("Upsample", 'y = Upsample<mode="linear">(x, s)', x=(1, 2, 3, 4), s=floats(1, 1, 2, 3), opset=9)
for mode in ("DCR", "CRD"):
    graph(f"depth to space {mode}", f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)', x=(1, 8, 2, 3))
graph("space to depth", "y = SpaceToDepth<blocksize=2>(x)", x=(1, 3, 4, 6))
graph(
    "slices with steps",
    "a = Slice(x, i, e, h, t) b = Slice(x, j, e, h, t) y = Concat<axis=1>(a, b)",
    "1,3,?,?",
    x=(1, 3, 8, 10),
    i=[0, 1],
    j=[1, 0],
    e=[END, END],
    h=[2, 3],
    t=[2, 2],
)
graph(
    "slices backwards", "y = Slice(x, i, e, h, t)", x=(1, 3, 8, 7), i=[END, 0], e=[-END - 1, END], h=[2, 3], t=[-1, 3]
)
graph(
    "a reshape that follows the size",
    "c = Conv(x, w) r = Reshape(c, s) y = Transpose<perm=[0,1,3,2]>(r)",
    "1,3,?,?",
    x=(1, 3, 12, 6),
    w=(18, 3, 1, 1),
    s=[1, 3, 6, -1],
)
graph(
    "shape arithmetic",
    "s = Shape(x) a = Slice(s, i, j) b = Cast<to=6>(a) c = Cast<to=7>(b) t = Concat<axis=0>(k, c) r = Reshape(x, "
    "t) y = Transpose<perm=[0,2,1]>(r)",
    "1,8,1,?",
    x=(1, 8, 1, 23),
    i=[3],
    j=[4],
    k=[1, 8],
)
graph(
    "channels last before a flatten",
    "c = Conv(x, w) r = Flatten(c) y = MatMul(r, v)",
    x=(1, 3, 4, 5),
    w=(6, 3, 1, 1),
    v=(120, 3),
)
# Recurrent and dense layers
for linear in (0, 1):
    graph(
        f"GRU with a batch {linear}",
        f"y, z = GRU<hidden_size=5, linear_before_reset={linear}>(x, w, r, b, , xh)",
        x=(2, 6, 4),
        xh=(1, 6, 5),
        w=(1, 15, 4),
        r=(1, 15, 5),
        b=(1, 30),
        outputs="y z",
    )
graph(
    "bidirectional LSTM",
    't = Transpose<perm=[1,0,2]>(x) l = LSTM<hidden_size=5, direction="bidirectional">(t, w, r, b) '
    "u = Transpose<perm=[0,2,1,3]>(l) v = Reshape(u, s) y = Transpose<perm=[1,0,2]>(v)",
    "1,?,10",
    x=(1, 3, 10),
    w=(2, 20, 10),
    r=(2, 20, 5),
    b=(2, 40),
    s=[-1, 1, 10],
)
graph(
    "Gemm in every form",
    "c = Constant<value_floats=[1.0,-2.0,3.0]>() a = Gemm<alpha=0.5, beta=2.0>(x, w, c) y = Gemm<transA=1, "
    "transB=1>(a, x2)",
    x=(2, 8),
    x2=(4, 2),
    w=(8, 3),
)
# Valid graphs that break assumptions
graph(
    "weights from nodes",
    "c = Conv(x, w) s = Unsqueeze(v, a) y = PRelu(c, s)",
    x=(1, 3, 8, 8),
    w=(4, 3, 3, 3),
    v=(4,),
    a=[1, 2],
)
graph(
    "BatchNorm after a bias",
    "c = Conv<group=4>(x, w, b) y = BatchNormalization(c, s, t, m, v)",
    x=(1, 4, 6, 6),
    w=(4, 1, 3, 3),
    b=(4,),
    s=(4,),
    t=(4,),
    m=(4,),
    v=signed(4, 0, 0.2, 2),
)
graph("ArgMax", "y = ArgMax<axis=1>(x)", x=(1, 20, 4))
graph("aliased outputs", "y = Relu(x) z = Identity(y)", x=(2, 3), outputs="y z")
graph("an infinite limit", "c = Clip(x, a, b) y = Log(c)", x=(1, 8), a=np.float32(1e-10), b=np.float32(np.inf))
graph(
    "fp16 weights of odd length",
    "a = Cast<to=1>(w) b = Cast<to=1>(v) c = Conv(x, a) y = Conv(c, b)",
    x=(1, 1, 5, 513),
    w=signed((1, 1, 3, 3)).astype("float16"),
    v=signed((2, 1, 3, 3)).astype("float16"),
)
graph(
    "a local function",
    "y = local.Twice<slope=0.3>(x)",
    x=(2, 3),
    functions=(
        '<domain: "local", opset_import: ["" : 17]> Twice<slope>(a) => (c) { b = LeakyRelu<alpha: '
        "float = @slope>(a) c = Add(b, a) }"
    ),
)
graph(
    "a branch that sees outer values",
    "a = Relu(x) y = If(xc) <then_branch = t () => (float[2,3] p) { p = Mul(a, w) }, "
    "else_branch = e () => (float[2,3] q) { q = Neg(x) }>",
    x=(2, 3),
    xc=np.array(True),
    w=(3,),
)
graph(
    "a sequence",
    "s = SplitToSequence<axis=1, keepdims=0>(x) a = SequenceAt(s, i) t = SequenceInsert(s, a) "
    "y = ConcatFromSequence<axis=0, new_axis=1>(t)",
    x=(2, 3, 4),
    i=-2,
)
graph(
    "opset 7",
    "a = Slice<starts=[1], ends=[9], axes=[2]>(x) b = Pad<pads=[0,0,1,0,0,2], value=0.5>(a) "
    "c = Clip<min=-1.0>(b) y = Unsqueeze<axes=[0]>(c)",
    x=(2, 3, 4),
    opset=7,
)
# Quantisation
STEP, ZERO = np.float32(0.03), np.uint8(23)
graph(
    "QDQ",
    "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) f = DequantizeLinear<axis=0>(w, t) y = Conv(d, f)",
    x=(1, 3, 8, 8),
    s=STEP,
    z=ZERO,
    w=whole((4, 3, 3, 3), -127, 128, "int8"),
    t=floats(0.01, 0, 1e-25, 0.02),
)
graph(
    "QLinear ops",
    "q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, w, t, o, s, z, b) a = com.microsoft.QLinearAdd(c, s, "
    "z, c, s, z, u, z) p = com.microsoft.QLinearSigmoid(a, u, z, t, z) f = Flatten(p) y = com.microsoft.QGemm(f, "
    "t, z, v, t, o)",
    x=(1, 2, 3, 3),
    s=STEP,
    z=ZERO,
    u=np.float32(0.07),
    t=np.float32(0.011),
    o=np.int8(0),
    w=whole((4, 2, 2, 2), -60, 60, "int8"),
    v=whole((16, 3), -60, 60, "int8"),
    b=whole((4,), -999, 999),
)


@pytest.mark.parametrize("target", ["out.param", "out.xml", "out.onnx"])
@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, target, tmp_path):
    body, dynamic, given = GRAPHS[name]
    names = [key for key in given if key.startswith("x")]
    inputs = dict(zip(names, as_arrays([given[key] for key in names])))
    source = write_model(
        tmp_path / "source.onnx", inputs, body, **{key: value for key, value in given.items() if key not in names}
    )
    ports = [mconv.Port(key, array.shape, array.dtype.name) for key, array in inputs.items()]
    wanted = run(source, list(inputs.values()), ports, given.get("outputs", "y").split())
    for shapes in {None, dynamic}:
        conversion = mconv.convert(source, tmp_path / target, input_shapes=shapes, check=False)
        for got, want in zip(run_converted(conversion, list(inputs.values())), wanted, strict=True):
            assert_close(got, want)


def test_fp16_storage_spares_what_it_would_damage(tmp_path):
    body = "a = Mul(x, t) c = Cos(a) m = Abs(x) e = Add(m, tiny) d = Div(c, e) b = MatMul(d, w) y = MatMul(b, v)"
    weights = {
        "t": np.linspace(1, 31416, 32, dtype="float32"),
        "tiny": np.float32(1e-12),
        "w": signed((32, 32), 1, -1e5, 1e5),
        "v": signed((32, 8), 2, -1e-7, 1e-7),
    }
    source = write_model(tmp_path / "source.onnx", {"x": signed((1, 32))}, body, **weights)
    exact, halved = (
        mconv.convert(source, tmp_path / f"{precision}.param", precision=precision, check=False)
        for precision in ("keep", "fp16")
    )
    assert halved.files[1].read_bytes() == exact.files[1].read_bytes()
    assert sum("does not suit fp16" in note for note in halved.notes) == 2


def test_what_ncnn_cannot_load_is_refused(tmp_path):
    source = write_model(
        tmp_path / "source.onnx",
        {"x": signed((1, 20, 4))},
        "m = ReduceMax<axes=[2], keepdims=0>(x) y = NonZero(m) z = local.Mine(m)",
        outputs="y z",
    )
    with pytest.raises(mconv.ModelError, match=r"custom op.*\n.*--output-tensor m"):
        mconv.convert(source, to="ncnn")
    with pytest.raises(mconv.ModelError, match="depends on the data"):
        mconv.convert(source, to="ncnn", output_tensors=["y"])
    assert mconv.convert(source, to="ncnn", output_tensors=["m"]).status == "ok"
