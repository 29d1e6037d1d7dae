"""Small models at the edges of what ops, rules and size formulas cover, each against onnxruntime."""

import re

import numpy as np
import onnx
import pytest

import mconv
from helpers.ir_models import make, save
from helpers.ncnn_models import one_layer, with_weights
from helpers.onnx_models import assert_right_at, write_model
from helpers.runtimes import assert_close, run, run_converted, signed

ALL, NCNN, IR = ("onnx", "ir", "ncnn"), ("ncnn",), ("ir",)
NUMBERS = {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "v0": [0], "v1": [1], "v2": [2], "v3": [3], "end": [2**63 - 1]}
NUMBERS |= {
    name: np.float32(number)
    for name, number in {
        "least": -150,
        "f0": 0,
        "f3": 3,
        "minus_half": -0.5,
        "f1": 1,
        "f4": 4,
        "low": -8,
        "high": 200,
    }.items()
}
CASES = []


def case(name, targets, body, *shapes, outputs="y", values=signed, **weights):
    """The sizes in which the shapes differ are dynamic."""
    used = {key: number for key, number in NUMBERS.items() if re.search(rf"\b{key}\b", body)}
    CASES.append(pytest.param(targets, body, [values(shape) for shape in shapes], outputs, used | weights, id=name))


def halves(shape):
    """With zeros and ties."""
    return np.round(signed(shape) * 2) / 2 + 0


body = """m = ReduceMax<keepdims=0>(x) k = Greater(m, f0) y = If(k) <then_branch = t () => (a)
    { r = Relu(x) l = Log(r) a = Max(l, low) }, else_branch = e () => (b) { b = Neg(x) }>"""
case("the logarithm of 0 in a branch", NCNN, body, (1, 5, 16))

case("NaN is true", IR, "m = Mod<fmod=1>(x, x) k = Cast<to=9>(m) y = Where(k, f3, m)", (1, 5, 16), values=halves)

# Fusions of OpenVINO
ROUNDED = "q = QuantizeLinear{0}(t, step, zero) d = DequantizeLinear{0}(q, step, zero)"
PER_TENSOR = {"step": np.float32(0.125), "zero": np.int8(0), "w": np.float32([1, -2, 3, 0.5]).reshape(2, 2, 1, 1)}
BIAS, IMAGES = np.float32([-0.75, 3]), ((1, 2, 3, 5), (1, 2, 4, 7))
body = f"""t = Conv<strides=[1,2]>(x, w, bias) {ROUNDED.format("")} s = Shape(d) n = Gather(s, i3)
    r = Range(i0, n, i1) f = Cast<to=1>(r) y = Add(d, f)"""
case("the size of a quantised convolution", IR, body, *IMAGES, values=halves, bias=BIAS, **PER_TENSOR)
body = f"c = Conv(x, w) t = Add(c, bias) {ROUNDED.format('')} y = Add(d, c)"
case("a bias after a shared convolution", IR, body, *IMAGES, values=halves, bias=BIAS[:, None, None], **PER_TENSOR)
body = f"k = Transpose<perm=[0,1,3,2]>(x) t = MatMul(x, k) {ROUNDED.format('<axis=1>')} y = Identity(d)"
case("a quantiser for each head", IR, body, *IMAGES, values=halves, step=np.float32([0.25, 0.5]), zero=np.int8([0, 0]))
body = "k = Transpose<perm=[0,1,3,2]>(x) t = MatMul(x, k) y = Mul(t, gains)"
case("factors along a dynamic axis of a product", IR, body, (2, 3, 5, 8), (2, 3, 1, 8), gains=(5,))

body = "c = Conv(x, w) d = Div(c, f0) y = Clip(d, low, high)"
case("a convolution divided by 0", ALL, body, IMAGES[0], w=PER_TENSOR["w"])
body = "m = ReduceMax<axes=[1]>(x) d = Div(x, m) y = Cast<to=6>(d)"
case("a number divided by itself is 1", ALL, body, (1, 4, 3, 5), (1, 4, 3, 16))
body = f"t = Identity(x) {ROUNDED.format('<axis=1>')} y = Gather<axis=2>(d, order)"
scales = {"step": np.float32([0.25, 0.5, 0.125]), "zero": np.uint8([100, 0, 240])}
case("a gather after a scale for each channel", IR, body, (2, 3, 5), order=[[-2, -1, 0, 1, 2]], **scales)

body = 'm = ReduceMax<axes=[2,3]>(x) y = Resize<mode="linear">(m, , ratios)'
case("a resize of one pixel", ALL, body, *IMAGES, ratios=np.float32([1, 1, 1.5, 2.5]))

body = f"""t = Identity(x) {ROUNDED.format("")} s = Shape<start=1>(d) f = Cast<to=1>(s) r = Sqrt(f) n = Cast<to=7>(r)
    y = Slice(d, v0, n, v1)"""
case("a quantised model that measures a size", ("onnx", "ir"), body, (2, 5), (2, 17), values=halves, **PER_TENSOR)

for maker in ("Sqrt(x)", "Mod<fmod=1>(f3, x)"):
    case(f"NaN of {maker} is not at least 0", ALL, f"r = {maker} y = GreaterOrEqual(r, f0)", (1, 5, 16), values=halves)
body = "a = ArgMax<axis=1, keepdims=0>(x) m = ReduceMax<keepdims=0>(a) p = Mul(m, ends) y = Pad(x, p)"
case("one pad from the data", ("onnx", "ir"), body, (2, 4, 3), (3, 4, 3), ends=[0, 0, 0, 0, 0, 1])

# Indices and sizes
POSITIONS = "s = Shape(x) n = Gather(s, i1) r = Range(i0, n, i1)"
for to in (9, 2):
    body = f"{POSITIONS} t = Cast<to={to}>(r) i = Cast<to=7>(t) e = Gather(table, i) y = Add(x, e)"
    case(f"positions cast to type {to}", ALL, body, (1, 5, 4), (1, 300, 4), table=(512, 4))
body = """top = Slice(x, v0, v3, v1) n = Shape<start=1, end=2>(top) m = Neg(n) start = Div(m, v2)
    y = Slice(top, start, end, v1)"""
case("the last half of a short axis", ALL, body, (1, 8, 6), (1, 1, 6), (1, 2, 6))
for name, rounding in {
    "Div": "q = Div(m, v2)",
    "fmod": "q = Mod<fmod=1>(m, v3)",
    "Cast": "c = Cast<to=1>(m) d = Div(c, f4) q = Cast<to=7>(d)",
}.items():
    body = f"n = Shape<start=1>(x) m = Sub(n, six) {rounding} f = Cast<to=1>(q) y = Add(x, f)"
    case(f"{name} of a size that may be negative", ALL, body, (2, 1), (2, 5), (2, 13), six=[6])
for start in ("v3", "n"):
    body = f"n = Shape<start=1>(x) a = Add({start}, v2) s = Neg(a) y = Slice(x, s, first, v1, back)"
    case(f"backwards from before the start by {start}", ALL, body, (2, 1), (2, 4), (2, 7), first=[-99], back=[-1])
body = "n = Shape<start=1>(x) m = Sub(n, v2) a = Abs(m) f = Cast<to=1>(a) y = Mul(x, f)"
case("an Abs of a size", IR, body, (2, 1), (2, 5))
body = "s = Slice(x, v1, end, v1) t = Unsqueeze(s, v0) u = Flatten<axis=3>(t) r = ReduceSum(u) y = Add(x, r)"
case("a cut that leaves nothing", ("onnx", "ir"), body, (2, 1, 3), (2, 4, 5))
body = "s = Slice(x, v1, end, v1) h = Hardmax<axis=1>(s) y = Concat<axis=1>(x, h)"
case("the best of nothing", ("onnx", "ir"), body, (2, 1), (2, 4))
body = """n = Shape<start=1>(x) c = Cast<to=2>(n) k = Cast<to=7>(c) m = Sub(k, v1) s = Concat<axis=0>(m, v1)
    y = Expand(x, s)"""
case("a size through uint8", IR, body, (1, 3), (1, 5))
body = "m = Mul(x, f4) c = Cast<to=6>(m) r = ReduceMean<axes=[0]>(c) y = Cast<to=1>(r)"
case("a mean of integers", ALL, body, (4, 6, 8, 3), (4, 3, 5, 3))
body = """n = Shape<start=1>(x) t = Greater(n, v3)
    i = If(t) <then_branch = a () => (float[] p) { p = Relu(x) }, else_branch = b () => (float[] q) { q = Sin(x) }>
    k = Abs(i) c = Cos(k) g = Concat<axis=0>(c, c, c) m = Mul(g, f4) y = Softmax(m)"""
case("larger tensors after a branch", IR, body, (4, 3), (9, 20))
body = "n = Shape<start=1>(x) m = Mod(v1, n) f = Cast<to=1>(m) s = Slice(x, m, end, v1) y = Add(s, f)"
case("1 modulo a size", ("onnx",), body, (2, 1), (2, 5))
body = "g = Gather<axis=1>(x, order) f = Floor(g) y = Conv(f, w)"
case("a cycle of channels", IR, body, (2, 4, 3, 5), order=[0, 2, 3, 1], w=(6, 4, 2, 3))
for rounding in ("Floor", "Ceil", "Round", "Cast<to=6>"):
    body = f"q = Div(x, widths) y = {rounding}(q)"
    counts = lambda shape: np.arange(-400, 400, dtype="float32").reshape(shape)  # noqa: E731
    case(f"{rounding} of a quotient", ALL, body, (800, 1), values=counts, widths=np.float32([7, 14, 41, 82]))
body = """n = Shape<start=1>(x) k = Sub(n, v1) s = Concat<axis=0>(k, v1) e = Expand(x, s) a = Add(e, f1)
    y = Concat<axis=0>(x, a)"""
case("no copies", IR, body, (1, 1), (1, 3))
body = "r = Relu(x) i = Reciprocal(r) k = Add(i, f4) y = Mod<fmod=1>(x, k)"
case("the remainder by infinity", ALL, body, (3, 8), values=halves)
for shift in (1, 5):
    body = "c = Cast<to=1>(x) p = Add(c, shift) l = Log(p) m = Mul(l, f4) b = Cast<to=7>(m) y = Min(b, last)"
    distances = lambda shape, shift=shift: np.arange(64).reshape(shape) + 1 - shift  # noqa: E731
    case(f"buckets from {1 - shift}", NCNN, body, (1, 64), values=distances, shift=np.float32(shift), last=12)

# Activations
for alpha in (-0.3, 0.0):
    body = f"c = Conv(x, w) g = HardSigmoid<alpha={alpha}>(c) y = Mul(c, g) z = HardSigmoid<alpha={alpha}>(x)"
    case(f"a hard gate of slope {alpha}", NCNN, body, (1, 3, 5), outputs="y z", w=(3, 3, 1))
for falling in ("y = HardSwish(p)", "y = LeakyRelu<alpha=-0.5>(p)", "t = Tanh(p) y = Abs(t)"):
    body = f"c = Conv(x, w) p = MaxPool<kernel_shape=[2,3]>(c) {falling}"
    case(f"{falling} after a maximum", IR, body, (1, 3, 5, 6), w=(4, 3, 1, 2))
for op in ("Add", "Mul"):
    body = f"a = {op}(table, x) q = QuantizeLinear(a, scale, zero) y = DequantizeLinear(q, scale, zero)"
    numbers = {"table": (1, 4, 1, 1), "scale": np.float32(0.05), "zero": np.int8(0)}
    case(f"{op} of a constant first, then a quantiser", IR, body, (1, 4, 3, 5), (1, 4, 6, 5), **numbers)
body = "t = Tanh(x) g = HardSigmoid<alpha=0.0, beta=0.0>(t) m = Mul(t, g) y = Add(m, x)"
case("a hard gate that is shut", ALL, body, (3, 5), (3, 8))

for op in ("HardSigmoid<beta=0.0>", "HardSigmoid<alpha=0.0>", "Selu<alpha=0.0>", "Selu<gamma=0.0>", "Celu<alpha=-2.0>"):
    case(op, IR, f"y = {op}(x)", (2, 9))

case("an Abs of joined vectors", IR, "c = Concat<axis=0>(x, x) y = Softsign(c)", (5,))

case(
    "the root of a Softplus", IR, "m = Mul(x, k) s = Softplus(m) r = Sqrt(s) y = Mul(r, r)", (4, 500), k=np.float32(20)
)

body = "p = Relu(x) n = Neg(x) r = Relu(n) m = Mul(slopes, r) y = Add(p, m)"
case("slopes that add channels", ALL, body, (2, 1, 3, 5), (2, 1, 3, 2), slopes=(4, 1, 1))

body = "t = Transpose<perm=[0,2,1]>(x) a = Add(t, one) y = Softmax<axis=1>(a)"
case("a number that adds an axis", IR, body, (2, 3, 5), one=(1, 1, 1, 1))

body = "p, q = Split<axis=1>(x) c = Cast<to=9>(q) y = Cast<to=1>(c)"
case("a part cast to bool", IR, body, (2, 4, 6), values=halves)
body = "u = Unsqueeze(x, v2) r = ReduceMin<axes=[0, 3]>(u) y = Pad(r, amounts)"
case("a new axis before a reduction", IR, body, (2, 3, 5), amounts=[0, 2, 0, 0, 0, 0, 1, 0])

case("a matrix times a stack", IR, "m = MatMul(x, w) y = Add(m, f1)", (5, 6), (3, 6), w=(2, 6, 1))

# Windows
case("one column of one channel", IR, "y = Conv<strides=[1,2]>(x, w)", (1, 1, 8, 4), (1, 1, 8, 9), w=(4, 1, 3, 3))
case("a padded kernel of 1", IR, "y = Conv<pads=[1,2]>(x, w, c)", (1, 2, 3), (1, 2, 1), w=(2, 2, 1), c=(2,))
case("LRN over any number of channels", IR, "y = LRN<size=5, alpha=0.3>(x)", (3, 5, 10, 1), (3, 2, 4, 1))
body = "r = Relu(x) y = Conv<pads=[1,0,1,2], strides=[2,2]>(r, w)"
case("a padded 1x1 convolution with a stride", IR, body, (2, 3, 5, 6), w=(2, 3, 1, 1))
for rounding in ("round_prefer_floor", "round_prefer_ceil"):
    body = f'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="{rounding}">(x, , , sizes)'
    case(f"{rounding} near ties", ALL, body, (1, 1, 7, 9), sizes=[1, 1, 16, 14])
    case(
        f"{rounding} near ties of any size",
        ALL,
        body,
        *((1, 1, n, n + 2) for n in range(1, 24, 2)),
        sizes=[1, 1, 16, 14],
    )
body = 'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[3]>(x, w)'
case("a transposed SAME kernel below its stride", ALL, body, (1, 2, 4), (1, 2, 7), w=(2, 3, 2))
body = 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2,2]>(x, w)'
case("SAME_LOWER on a volume", NCNN, body, (1, 2, 4, 5, 6), (1, 2, 5, 4, 3), w=(3, 2, 3, 3, 2))
body = "p = Pad(x, amounts) y = ConvTranspose<pads=[2,2,2,2], strides=[3,2]>(p, w)"
case("a pad before a transposed convolution", IR, body, (1, 4, 5, 6), amounts=[0, 0, 1, 2, 0, 0, 0, 1], w=(4, 3, 2, 2))
case("a shift of one element", ALL, "y = Pad(x, amounts)", (1, 2, 1), (1, 2, 4), amounts=[0, 0, -1, 0, 0, 1])
for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
    body = f'y = Resize<coordinate_transformation_mode="align_corners", nearest_mode="{rounding}">(x, , scales)'
    case(
        f"aligned nearest by {rounding}",
        IR,
        body,
        *((1, 1, n, 3) for n in range(1, 17)),
        scales=np.float32([1, 1, 3, 1]),
    )
for mode in ("SAME_LOWER", "SAME_UPPER"):
    body = f'y = Conv<auto_pad="{mode}", strides=[2, 2]>(x, w)'
    case(f"{mode} of a narrow kernel", NCNN, body, (1, 4, 9, 8), (1, 4, 6, 13), w=(4, 4, 5, 1))

# Infinities that become finite again
for name, body in {
    "log": "t = Log(r)",
    "reciprocal": "t = Reciprocal(r)",
    "rsqrt": "s = Sqrt(r) t = Reciprocal(s)",
    "power of -0": "n = Neg(r) z = Mul(n, f0) t = Pow(z, minus_half)",
    "slope": "s = Reciprocal(r) a = Add(x, f1) t = PRelu(a, s)",
    "quotient by an underflow": "m = Mul(x, high) k = Clip(m, least, f4) e = Exp(k) t = Div(x, e)",
    "rounded quotient": "n = Sub(x, f4) q = Div(n, r) t = Floor(q)",
    "dividend": "i = Reciprocal(r) q = Div(i, f3) t = Round(q)",
    "integer": "i = Reciprocal(r) c = Cast<to=6>(i) f = Cast<to=1>(c) t = Mul(f, r)",
    "quotient": "n = Sub(x, f4) t = Div(n, r)",
    "power": "e = Sub(x, f1) t = Pow(r, e)",
    "1 / inf": "i = Reciprocal(r) s = Add(i, f1) t = Div(x, s)",
    "sigmoid": "m = Mul(x, high) e = Exp(m) s = Add(e, f1) t = Div(x, s)",
    "fused sigmoid": "m = Mul(x, high) e = Exp(m) s = Add(e, f1) t = Reciprocal(s)",
    "atan": "i = Reciprocal(r) t = Atan(i)",
    "atanh": "c = Min(r, f1) n = Neg(c) a = Atanh(c) b = Atanh(n) h = Min(a, f4) t = Add(h, b)",
    "log of an overflow": "m = Mul(x, high) k = Max(m, low) e = Exp(k) t = Log(e)",
}.items():
    body = f"r = Relu(x) {body} u = Max(t, low) y = Min(u, high)"
    case(f"infinite {name}", NCNN, body, (1, 3, 8, 7), values=halves)


body = "m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum<keepdims=0>(e, v1) q = Div(e, s) y = Neg(q)"
case("a sum of powers that has lost its axis", IR, body, (3, 3, 5))
case("one matrix for a stack of constant ones", IR, "y = MatMul(x, w)", (2, 3, 5), (1, 3, 5), w=(2, 5, 4))
body = """a = Slice(x, v0, v2, v1) b = Slice(x, v2, end, v1) t = Cast<to=9>(a) f = Cast<to=1>(t) n = Neg(b)
    y = Concat<axis=1>(n, f)"""
case("the truth of one of two slices", IR, body, (3, 4, 5), values=halves)
body = "n = LayerNormalization<axis=2>(x, g) y = Mul(n, w)"
case("one normalised channel for several factors", IR, body, (2, 4, 3, 10), (2, 1, 3, 10), g=(3, 10), w=(4, 1, 1))
body = "y = Conv<pads=[2, 2, 0, 1], strides=[3, 3], dilations=[1, 2]>(x, w, b)"
case("a column of nothing but padding", IR, body, (1, 4, 3, 1), w=(4, 4, 2, 1), b=(4,))
body = "a = Add(x, f3) c = Clip(a, f0, six) s = Mul(x, c) m = Mul(s, thirty) i = Cast<to=7>(m) y = Cast<to=1>(i)"
numbers = {"six": np.float32(6), "thirty": np.float32(30)}
# OpenVINO fuses these ops by itself, and rounds differently then.
case("a hard swish of exact numbers", ("onnx", "ncnn"), body, (2, 4, 3, 5), values=halves, **numbers)
body = "c = Conv<pads=[0, 3, 0, 4], dilations=[1, 2]>(x, w) y = Slice(c, v1, v0, v3)"
case("an empty cut of a padded convolution", ("onnx", "ir"), body, (2, 4, 6, 1), w=(6, 4, 2, 3))
body = "r = Sqrt(x) c = Concat<axis=1>(x, r) t = Transpose<perm=[0, 2, 1]>(c) k = Less(t, f1) y = Cast<to=1>(k)"
case("a comparison of moved NaN", NCNN, body, (1, 3, 8))
body = "m = Mul(x, high) c = Celu<alpha=-0.3>(m) q = QuantizeLinear(c, f3, zero) y = DequantizeLinear(q, f3, zero)"
case("a quantised overflow of Celu", NCNN, body, (1, 16), values=halves, zero=np.uint8(128))
body = "s = Shape(x) d = Sub(v2, s) q = Div(v1, d) a = Abs(q) f = Cast<to=1>(a) y = Mul(x, f)"
case("the size of a quotient by a negative size", IR, body, (3,), (5,))
body = """s = Shape<start=2>(x) f = Cast<to=1>(s) e = Cast<to=7>(f) c = Slice(x, last, e, v2) m = Mul(c, c)
    y = MatMul(m, w)"""
case("one column for a stack of constant matrices", IR, body, (1, 16, 5), (1, 16, 7), last=[-1], w=(2, 1, 8))


@pytest.mark.parametrize(("targets", "body", "arrays", "outputs", "weights"), CASES)
def test_edge_case(targets, body, arrays, outputs, weights, tmp_path):
    shape = [sizes[0] if len(set(sizes)) == 1 else "?" for sizes in zip(*(array.shape for array in arrays))]
    assert_right_at(tmp_path, body, {"x": shape}, [{"x": array} for array in arrays], targets, outputs, **weights)


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2<axes=[1]>(x) y = Div(x, n)",
        "s = Mul(x, x) m = ReduceSum(s, axes) a = Add(m, small) r = Sqrt(a) y = Div(x, r)",
        "n = Neg(x) e = Exp(n) a = Add(e, one) y = Reciprocal(a)",
        "r = Relu(x) a = Add(r, small) y = Log(a)",
        "c = Conv(x, w) a = Add(c, small) y = Div(x, a)",
    ],
)
def test_ordinary_quotients_and_logarithms_keep_their_shaders(body, tmp_path):
    numbers = {"axes": [1], "small": np.float32(0.001), "one": np.float32(1), "w": (4, 4, 1, 1)}
    source = write_model(tmp_path / "model.onnx", {"x": signed((1, 4, 3, 5))}, body, **numbers)
    lines = mconv.convert(source, tmp_path / "model.param", check=False).files[0].read_text().splitlines()
    assert not {line.split()[0] for line in lines} & {"Log", "Exp", "Power"}


def test_half_of_a_convolved_size_has_a_plain_formula(tmp_path):
    body = "c = Conv(x, w) n = Shape<start=2>(c) h = Div(n, two) y = ConstantOfShape(h)"
    source = write_model(tmp_path / "model.onnx", {"x": signed((1, 2, 9))}, body, w=(2, 2, 5), two=[2])
    conversion = mconv.convert(source, tmp_path / "out.onnx", input_shapes="1,2,W", check=False)
    assert conversion.outputs[0].shape == ("W//2-2",)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("HardSigmoid 0=-0.3", "alpha is not positive"),
        ("Pooling 1=1 11=3 2=2 5=3", "SAME pads are negative"),
        ("Pooling 1=5 2=2", "smaller than its kernel"),
        ("Padding 2=4 4=2", "mirrors more than its input has"),
    ],
)
def test_a_layer_that_ncnn_computes_by_accident_is_refused(layer, reason, tmp_path):
    source = with_weights(tmp_path, one_layer(layer, 1))
    with pytest.raises(mconv.ModelError, match=reason):
        mconv.convert(source, tmp_path / "out.onnx", input_shapes="1,3,5,4", check=False)


@pytest.mark.parametrize(
    ("start", "stop", "bounds"), [("v3", "end", (4, None)), ("n", "nine", (1, 8)), ("v0", "odd", None)]
)
def test_sizes_at_which_ncnn_would_have_an_empty_tensor_are_ruled_out(start, stop, bounds, tmp_path):
    body = f"""n = Shape<start=1>(x) odd = Mod(n, v2) c = Concat<axis=1>(x, table)
        y = Slice({"c" if start == "n" else "x"}, {start}, {stop}, v1)"""
    source = write_model(tmp_path / "model.onnx", {"x": signed((2, 5))}, body, nine=[9], table=(2, 9), **NUMBERS)
    if bounds is None:
        with pytest.raises(mconv.ModelError, match="empty for some values of W"):
            mconv.convert(source, tmp_path / "out.param", input_shapes="2,W", check=False)
    else:
        conversion = mconv.convert(source, tmp_path / "out.param", input_shapes="2,W")
        assert (conversion.status, conversion.inputs[0].bounds) == ("ok", {"W": bounds})


@pytest.mark.parametrize("data", ["x", "table"])
def test_a_constant_index_outside_its_axis_is_refused(data, tmp_path):
    body = f"g = Gather({data}, index) y = Add(x, g)"
    source = write_model(tmp_path / "model.onnx", {"x": signed((4,))}, body, table=(4,), index=[4])
    with pytest.raises(mconv.ModelError, match="index 4 lies outside an axis of size 4"):
        mconv.convert(source, tmp_path / "out.xml", check=False)


@pytest.mark.parametrize("indices", [[3, 0], [-4, -1], [-3, 2]])
def test_openvino_gathers_zeros_beyond_a_dynamic_axis(indices, tmp_path):
    source = save(tmp_path / "model.xml", lambda x: make(8, "Gather", x, indices, 1), [(2, -1)])
    for target in ("out.onnx", "out.param"):
        conversion = mconv.convert(source, tmp_path / target, check=False)
        for x in (signed((2, 2)), signed((2, 7))):
            assert_close(run_converted(conversion, [x])[0], run(source, [x])[0])


@pytest.mark.parametrize("mask", ["shrink_axis_mask", "new_axis_mask"])
def test_the_stride_of_an_added_or_dropped_axis_plays_no_part(mask, tmp_path):
    masks = {"begin_mask": [0, 1], "end_mask": [0, 1], mask: [1, 0]}
    source = save(
        tmp_path / "m.xml", lambda x: make(1, "StridedSlice", x, [-1, 0], [0, 0], [-2, -1], **masks), [(3, 4)]
    )
    conversion, x = mconv.convert(source, tmp_path / "out.onnx", check=False), signed((3, 4))
    assert_close(run_converted(conversion, [x])[0], run(source, [x])[0])


def test_a_slice_that_openvino_leaves_partly_unset_is_refused(tmp_path):
    masks = {"begin_mask": [0, 0], "end_mask": [0, 0], "shrink_axis_mask": [1, 0], "new_axis_mask": [0, 1]}
    source = save(tmp_path / "m.xml", lambda x: make(1, "StridedSlice", x, [1, 0], [2, 0], [1, 1], **masks), [(3, 4)])
    with pytest.raises(mconv.ModelError, match="leaves part of its result unset"):
        mconv.convert(source, tmp_path / "out.onnx", check=False)


def test_a_cut_by_two_sizes_is_bounded_or_refused_for_ncnn(tmp_path):
    def convert(body):
        source = write_model(tmp_path / "model.onnx", {"x": signed((1, 2, 4, 5))}, body, flat=[1, 2, -1], **NUMBERS)
        return mconv.convert(source, tmp_path / "out.param", input_shapes="1,2,H,W", check=False)

    (port,) = convert("f = Reshape(x, flat) y = Slice(f, v1, end, v2)").inputs
    assert port.bounds == {"H": (2, None), "W": (2, None)}
    with pytest.raises(mconv.ModelError, match="empty for some values"):
        convert("h = Shape<start=2, end=3>(x) y = Slice(x, h, end, v3)")


@pytest.mark.parametrize("rounding", ["ceil", "ceil_torch"])
def test_openvino_rounds_up_after_same_pads(rounding, tmp_path):
    window = {"kernel": [2], "strides": [3], "dilations": [1], "pads_begin": [0], "pads_end": [0]}
    window |= {"auto_pad": "same_upper", "rounding_type": rounding}
    source = save(tmp_path / "model.xml", lambda x: make(14, "MaxPool", x, **window).output(0), [(1, 2, -1)])
    conversion = mconv.convert(source, tmp_path / "out.onnx", check=False)
    for x in (signed((1, 2, length)) for length in range(4, 10)):
        np.testing.assert_array_equal(run_converted(conversion, [x])[0], run(source, [x])[0])


def test_an_input_that_is_always_empty_gives_ncnn_no_sizes(tmp_path):
    body = "s = Shape(x) n = Gather(s, i0) r = Range(i0, n, i1) y = Cast<to=1>(r)"
    source = write_model(tmp_path / "model.onnx", {"x": signed((2, 0))}, body, i0=0, i1=1)
    model = onnx.load(source)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    onnx.save(model, source)
    with pytest.raises(mconv.ModelError, match="always empty"):
        mconv.convert(source, tmp_path / "out.param", check=False)


def test_a_dynamic_batch_is_shuffled_in_openvino(tmp_path):
    source = save(tmp_path / "model.xml", lambda x: make(1, "ShuffleChannels", x, axis=0, group=2), [(-1, 3, 5, 7)])
    x, conversion = signed((6, 3, 5, 7)), mconv.convert(source, tmp_path / "out.xml", check=False)
    assert_close(run_converted(conversion, [x])[0], run(source, [x])[0])


def test_a_padded_deconvolution_before_a_cropping_one(tmp_path):
    lines = [
        "Input in0 0 1 in0",
        "Deconvolution a 1 1 in0 a 0=1 1=2 6=8 18=1",
        "Deconvolution y 1 1 a y 0=3 1=3 4=1 6=27",
    ]
    source, x = with_weights(tmp_path, lines), signed((2, 3, 5))
    conversion = mconv.convert(source, tmp_path / "out.xml", input_shapes="1,2,3,5", check=False)
    assert_close(run_converted(conversion, [x[None]])[0][0], run(source, [x], outputs=["y"])[0])


def test_regions_are_pooled_with_exact_bins_in_ncnn(tmp_path):
    body = "y = MaxRoiPool<pooled_shape=[7,3], spatial_scale=0.5>(x, r)"
    corners = [(2, 4, 2 + 2 * width, 4 + 2 * height) for width, height in zip(range(24), range(29, 5, -1))]
    corners += [(-9.2, -3, 15.1, 70), (60, 50, 80, 90), (9, 9, 3, 3)]
    cases = [{"x": signed((1, 5, 33, 26)), "r": np.float32([[0, *region]])} for region in corners]
    assert_right_at(tmp_path, body, None, cases, NCNN)


def test_a_sine_of_a_huge_angle_stays_a_sine_in_ncnn(tmp_path):
    x = signed((1, 5, 16)) * 3e4
    source = write_model(tmp_path / "model.onnx", {"x": x}, "a = Mul(x, x) y = Sin(a)")
    (y,) = run_converted(mconv.convert(source, tmp_path / "out.param", check=False), [x])
    assert np.abs(y).max() <= 1


def test_a_dynamic_quantizer_rounds_exactly_next_to_a_tie(tmp_path):
    ties = (np.arange(-153, 102, dtype="float32") + 0.5) * np.float32(5 / 255)
    cases = [{"x": np.float32([[-3, 2, *np.nextafter(ties, ties + way)]])} for way in (-1, 0, 1)]
    assert_right_at(tmp_path, "y, s, z = DynamicQuantizeLinear(x)", None, cases, ALL)


def test_a_reshape_that_would_copy_a_size_at_zero_bounds_the_input(tmp_path):
    body = "c = Slice(x, v1, end, v2) s = Shape<start=2>(c) t = Concat<axis=0>(s, rest) y = Reshape(c, t)"
    cases = [{"x": signed((2, 3, width))} for width in (2, 7)]
    weights = {"v1": [1], "v2": [2], "end": [2**62], "rest": [-1]}
    for conversion in assert_right_at(tmp_path, body, "2,3,W", cases, ("onnx", "ir"), **weights):
        assert conversion.inputs[0].bounds == {"W": (2, None)}


def test_a_cut_that_is_empty_for_some_pairs_of_sizes_is_refused_for_ncnn(tmp_path):
    body = "h = Shape<start=1, end=2>(x) w = Shape<start=2>(x) d = Sub(h, w) n = Add(d, five) y = Slice(x, v0, n, v2)"
    source = write_model(tmp_path / "model.onnx", {"x": signed((1, 9, 7))}, body, five=[5], v0=[0], v2=[2])
    with pytest.raises(mconv.ModelError, match="is empty for some values of H"):
        mconv.convert(source, tmp_path / "out.param", input_shapes="1,H,W", check=False)


def test_keepdims_of_2_is_refused(tmp_path):
    source = write_model(tmp_path / "model.onnx", {"x": signed((4, 5))}, "y = ReduceMax<keepdims=2, axes=[1]>(x)")
    with pytest.raises(mconv.ModelError, match="keepdims=2"):
        mconv.convert(source, tmp_path / "out.xml", check=False)


def test_a_slope_that_is_larger_than_its_input_is_refused(tmp_path):
    source = save(tmp_path / "model.xml", lambda x, slope: make(1, "PRelu", x, slope), [(1, 3), (2, 3)])
    with pytest.raises(mconv.ModelError, match="slope is larger"):
        mconv.convert(source, tmp_path / "out.onnx", check=False)


def test_a_reshape_after_a_loop_whose_first_input_is_left_out(tmp_path):
    body = """l = Loop(count, true, x) <body = b (int64 i, bool go, float[] t) => (bool on, float[] u)
        { on = Identity(go) u = Max(t, t) }> s = Shape<start=2>(l) t = Concat<axis=0>(s, rest) y = Reshape(l, t)"""
    cases = [{"x": signed((4, 9, width))} for width in (2, 7)]
    assert_right_at(tmp_path, body, "4,9,W", cases, ALL, count=np.int64(9), true=np.bool_(True), rest=[4, 9])


@pytest.mark.parametrize("target", ["out.onnx", "out.param"])
def test_a_simple_nearest_resize_rounds_by_whether_it_shrinks(target, tmp_path):
    modes = {"mode": "nearest", "nearest_mode": "simple", "coordinate_transformation_mode": "asymmetric"}
    source = save(
        tmp_path / "m.xml",
        lambda x: make(11, "Interpolate", x, [7], [3], shape_calculation_mode="sizes", **modes),
        [(1, 2, 3, -1)],
    )
    conversion = mconv.convert(source, tmp_path / target, check=False)
    for x in (signed((1, 2, 3, 4)), signed((1, 2, 3, 10))):
        assert_close(run_converted(conversion, [x])[0], run(source, [x])[0])


def test_a_size_that_ncnn_merges_with_another_is_found_by_division(tmp_path):
    body = "s = Shape<start=1, end=2>(x) f = Cast<to=1>(s) m = Mul(x, f) y = ReduceMax<axes=[0]>(m)"
    source = write_model(tmp_path / "model.onnx", {"x": signed((3, 2, 4, 5, 6))}, body, opset=17)
    conversion = mconv.convert(source, tmp_path / "out.param", input_shapes="3,C,D,H,6", check=False)
    x = signed((3, 7, 2, 5, 6))
    assert_close(run_converted(conversion, [x.reshape(21, 2, 5, 6)])[0], (x * 7).max(0))


def test_a_formula_that_is_too_long_for_one_shape_expression(tmp_path):
    body = """n = Shape<end=1>(x) m = Sub(n, five) a = Slice(x, m, last, v1) k = Sub(v3, n)
        y = Slice(a, k, first, v1, back)"""
    cases = [{"x": signed(shape)} for shape in [(2, 13), (4, 12), (7, 16)]]
    numbers = {"back": [-2], "first": [-(2**63) + 1], "five": [5], "last": [2**63 - 1], "v1": [1], "v3": [3]}
    (conversion,) = assert_right_at(tmp_path, body, "H:1..8,W:12..", cases, NCNN, **numbers)
    assert "Interp" in conversion.files[0].read_text()


def test_a_cut_that_is_empty_at_a_few_small_sizes_gets_a_bound_above_them(tmp_path):
    source = save(tmp_path / "m.xml", lambda x: make(7, "Roll", x, [6], [1]), [(2, -1)])
    conversion, x = mconv.convert(source, tmp_path / "out.param", check=False), signed((2, 9))
    assert conversion.inputs[0].bounds == {"L": (7, None)}
    assert_close(run_converted(conversion, [x])[0], run(source, [x])[0])


def test_a_volume_gets_bounds_below_those_of_an_ordinary_image(tmp_path):
    body = "f = Reshape(x, flat) i = ArgMax(f) y = Gather(f, i)"
    cases = [{"x": signed((1, 2, 3, 4, 5))}]
    (conversion,) = assert_right_at(tmp_path, body, "1,2,D,H,W", cases, NCNN, flat=[-1])
    assert conversion.inputs[0].bounds == dict.fromkeys("DHW", (1, 128))


def test_a_loop_over_a_bounded_size_is_written_out(tmp_path):
    body = """s = Shape(x) n = Gather(s, i1) y, all = Loop(n, , start) <body = b (int64 i, bool c, float[2] h)
        => (bool d, float[2] next, float[2] out) { d = Identity(c) column = Gather<axis=1>(x, i)
        m = Mul(h, column) next = Sin(m) out = Add(next, column) }>"""
    cases = [{"x": signed((2, length))} for length in (1, 3, 5)]
    assert_right_at(tmp_path, body, "2,1..5", cases, NCNN, "y all", i1=1, start=(2,))
