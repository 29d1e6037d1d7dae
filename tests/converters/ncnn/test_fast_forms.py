"""The writer chooses the forms that ncnn runs fastest, and each gives what onnxruntime gives for the source."""

import re

import ncnn
import numpy as np
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole


def converted(folder, shape, body, outputs="y", dynamic=None, **weights):
    """The conversion, and the lines of its layers as lists of words, without Inputs and Splits."""
    x = signed(shape)
    source = write_model(folder / "m.onnx", {"x": x}, body, outputs=outputs, **weights)
    wanted = run(source, [x], [mconv.Port("x", shape, "float32")])
    conversion = mconv.convert(source, folder / "m.param", check=False, input_shapes={"x": dynamic or shape})
    for got, want in zip(run_converted(conversion, [x]), wanted, strict=True):
        assert np.squeeze(got).shape == np.squeeze(want).shape
        assert_close(got.reshape(want.shape), want)
    lines = [line.split() for line in conversion.files[0].read_text().splitlines()[2:]]
    return conversion, [words for words in lines if words[0] not in ("Input", "Split")]


def kinds(layers):
    return " ".join(words[0] for words in layers)


AS_IMAGE = "Reshape {} Reshape"
FORMS = {
    "long signal": (
        (1, 20, 300), "y = Conv<pads=[1,2], strides=[2]>(x, w)", (24, 20, 3), AS_IMAGE.format("Convolution"),
    ),
    "short signal": ((1, 20, 9), "y = Conv(x, w)", (24, 20, 3), "Convolution1D"),
    "activation of a signal": (
        (1, 20, 300), "c = Conv<dilations=[2]>(x, w) y = Relu(c)", (24, 20, 3), AS_IMAGE.format("Convolution"),
    ),
    "depthwise signal": ((1, 12, 400), "y = Conv<group=12>(x, w)", (12, 1, 5), AS_IMAGE.format("ConvolutionDepthWise")),
    "transposed signal": (
        (1, 3, 7), "y = ConvTranspose<strides=[2], pads=[1,0], output_padding=[1]>(x, w)", (3, 5, 4),
        AS_IMAGE.format("Deconvolution"),
    ),
    "transposed with a stride of 1": (
        (1, 4, 5, 7), "y = ConvTranspose<pads=[2,0,1,1], dilations=[2,1], group=2>(x, w)", (4, 3, 3, 2),
        "ConvolutionDepthWise",
    ),
    "several filters a channel": (
        (1, 5, 6, 7), "y = Conv<group=5>(x, w)", (15, 1, 3, 2), "Concat ShuffleChannel ConvolutionDepthWise",
    ),
    "squeeze and excitation": (
        (1, 5, 5, 7), "p = GlobalAveragePool(x) c = Conv(p, w) g = Sigmoid(c) y = Mul(g, x)", (5, 5, 1, 1),
        "Pooling InnerProduct BinaryOp",
    ),
    "pooled signal": ((1, 8, 9), "y = AveragePool<kernel_shape=[3], pads=[1,0]>(x)", (1,), AS_IMAGE.format("Pooling")),
    "wide maximum": ((1, 3, 9, 8), "y = MaxPool<kernel_shape=[5,7], pads=[2,3,1,0]>(x)", (1,), "Pooling Pooling"),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMS)
def test_forms(name, tmp_path):
    shape, body, weight, wanted = FORMS[name]
    assert kinds(converted(tmp_path, shape, body, w=weight)[1]) == wanted


@pytest.mark.parametrize(("groups", "each"), [(2, 3), (2, 8), (3, 8), (4, 4), (8, 3)])
def test_a_channel_shuffle_is_one_layer(groups, each, tmp_path):
    shape = (1, groups * each, 3, 5)
    body = "r = Reshape(x, apart) t = Transpose<perm=[0,2,1,3,4]>(r) y = Reshape(t, joined)"
    _, layers = converted(tmp_path, shape, body, apart=np.int64([1, groups, each, 3, 5]), joined=np.int64(shape))
    assert kinds(layers) == "ShuffleChannel"


@pytest.mark.parametrize("dynamic", [None, (1, 3, "H", "W")])
def test_focus_is_one_layer(dynamic, tmp_path):
    cuts = " ".join(f"p{at} = Slice(x, s{at}, ends, axes, steps)" for at in range(4))
    starts = {f"s{at}": np.int64([at % 2, at // 2]) for at in range(4)}
    bounds = {"ends": np.int64([2**62] * 2), "axes": np.int64([2, 3]), "steps": np.int64([2, 2])}
    body = f"{cuts} c = Concat<axis=1>(p0, p1, p2, p3) y = Conv(c, w)"
    _, layers = converted(tmp_path, (1, 3, 8, 12), body, dynamic=dynamic, w=(5, 12, 3, 3), **starts, **bounds)
    assert [kind for kind in kinds(layers).split() if kind != "Reshape"] == ["Reorg", "Convolution"]


DILATED = "c = Conv<dilations=[3,2], pads=[3,2,1,4]>(x, w) y = Relu(c)"
FILTERS = signed((20, 16, 3, 3)) / 10


@pytest.mark.parametrize("dynamic", [None, (1, 16, "H", 27), (1, 16, "H", "W")])
def test_a_dilated_convolution_becomes_a_plain_one(dynamic, tmp_path):
    conversion, layers = converted(tmp_path, (1, 16, 22, 27), DILATED, dynamic=dynamic, w=FILTERS)
    (layer,) = [words for words in layers if words[0] == "Convolution"]
    assert "9=1" in layer and not [word for word in layer if word.startswith(("2=", "12="))]
    back = mconv.convert(conversion.files[0], tmp_path / "back.onnx", check=False)
    for height, width in (3, 1), (4, 2), (5, 9):
        x = signed([{"H": height, "W": width}.get(size, size) for size in dynamic or (1, 16, 22, 27)])
        source = write_model(tmp_path / "other.onnx", {"x": x}, DILATED, w=FILTERS)
        (want,) = run(source, [x], [mconv.Port("x", x.shape, "float32")])
        assert_close(run_converted(conversion, [x])[0], want[0])
        assert_close(run_converted(back, [x])[0], want)


def test_dilation_stays_for_a_release_without_shape_expressions(tmp_path):
    source = write_model(tmp_path / "m.onnx", {"x": signed((1, 16, 22, 27))}, DILATED, w=FILTERS)
    options = {"input_shapes": {"x": (1, 16, "H", "W")}, "ncnn_release": 20240820, "check": False}
    assert mconv.convert(source, tmp_path / "m.param", **options).cost.target_layers == 2


THIN = {
    "large kernel for an image": (
        (1, 17, 40, 37), (2, 17, 5, 6), "pads=[0,1,3,2]",
        "Convolution Slice Crop Crop BinaryOp Slice Crop Crop BinaryOp ReLU",
    ),
    "large kernel between 12 channels": (
        (1, 12, 47, 31), (12, 12, 7, 3), "pads=[6,1,4,0], dilations=[2,3]",
        "Convolution Slice Crop Crop Crop BinaryOp BinaryOp ReLU",
    ),
    "few filters": ((1, 3, 131, 128), (2, 3, 3, 3), "pads=[1,0,1,2]", "Convolution PixelShuffle Crop"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "is_dynamic"), [*((name, False) for name in THIN), *((name, True) for name in THIN if "large" in name)]
)
def test_a_convolution_with_few_channels_gets_more(name, is_dynamic, tmp_path):
    shape, weight, window, wanted = THIN[name]
    body, dynamic = f"c = Conv<{window}>(x, w, bias) y = Relu(c)", (*shape[:2], "H", "W") if is_dynamic else None
    _, layers = converted(tmp_path, shape, body, dynamic=dynamic, w=weight, bias=weight[:1])
    assert kinds(layers) == wanted


def test_the_tiles_of_fp16_weights_stay_in_fp16(tmp_path):
    source = write_model(tmp_path / "m.onnx", {"x": signed((1, 16, 40, 41))}, "y = Conv(x, w)", w=(3, 16, 9, 9))
    half = mconv.convert(source, tmp_path / "half.param", precision="fp16", check=False)
    assert half.files[1].stat().st_size == 4 + 2 * 16 * 3 * 9 * 9


@pytest.mark.parametrize(
    ("op", "axes", "keepdims"), [("ReduceMin", [0, 1, 2, 3], 0), ("ReduceL2", [0, 2, 3], 0), ("ReduceMax", [0, 1], 1)]
)
def test_a_reduction_takes_the_blob_as_it_is(op, axes, keepdims, tmp_path):
    body = f"r = {op}<keepdims={keepdims}, axes={axes}>(x) y = Neg(r)"
    assert kinds(converted(tmp_path, (1, 8, 3, 5), body)[1]).startswith("Reduction")


def test_the_samples_of_a_batch_stay_stacked_between_convolutions(tmp_path):
    body = """a = Conv<pads=[1,1,1,1]>(x, u) r = Relu(a) c = Conv(r, v) t = Tanh(c) s = Add(t, r)
        y = Conv<strides=[2,1]>(s, w)"""
    _, layers = converted(tmp_path, (3, 4, 5, 7), body, u=(6, 4, 3, 3), v=(6, 6, 1, 1), w=(2, 6, 2, 3))
    assert kinds(layers).split().count("Permute") == 2 and "ReLU" not in kinds(layers)


def test_an_affine_step_between_convolutions_leaves_no_layer(tmp_path):
    body = "c = Conv(x, v) h = HardSwish(c) m = Mul(h, factor) a = Add(m, addend) y = Conv<pads=[1,0,2,1]>(a, w)"
    numbers = {"factor": np.float32(0.6), "addend": np.float32(-0.5)}
    _, layers = converted(tmp_path, (1, 3, 5, 7), body, v=(4, 3, 1, 1), w=(2, 4, 3, 2), **numbers)
    assert kinds(layers) == "Convolution Convolution"


BLOCK = """a = Conv(x, u, c) s = Sigmoid(a) d = Conv<group=6, pads=[1,1,1,1]>(s, v, c) p = PRelu(d, slope)
    r = Add(p, s) y = Conv(r, w)"""
BLOCK_WEIGHTS = {"u": (6, 3, 1, 1), "v": (6, 1, 3, 3), "c": (6,), "slope": (6, 1, 1), "w": (5, 6, 1, 2)}


@pytest.mark.parametrize(("outputs", "channels"), [("y", 8), ("y p", 6)])
def test_channels_are_padded_only_where_nobody_sees_them(outputs, channels, tmp_path):
    _, layers = converted(tmp_path, (1, 3, 5, 7), BLOCK, outputs, **BLOCK_WEIGHTS)
    assert f"7={channels}" in layers[1]


def test_padded_channels_keep_fp16_weights_small(tmp_path):
    converted(tmp_path, (1, 3, 5, 7), BLOCK, **BLOCK_WEIGHTS)
    half = mconv.convert(tmp_path / "m.onnx", tmp_path / "half.param", precision="fp16", check=False)
    assert half.files[1].read_bytes().count(bytes.fromhex("476b3001")) == 3


@pytest.mark.parametrize(("stride", "masks"), [(1, ["31=64"]), (2, [])])
def test_a_first_convolution_with_packs_of_16_keeps_the_matrix_kernel(stride, masks, tmp_path):
    _, (layer,) = converted(tmp_path, (1, 3, 9, 8), f"y = Conv<strides=[{stride},{stride}]>(x, w)", w=(32, 3, 3, 3))
    assert [word for word in layer if word.startswith("31=")] == masks


@pytest.mark.parametrize(("shape", "masks"), [((1, 4, 250, 270), ["31=64"]), ((1, 4, 90, 80), [])])
def test_many_filters_on_a_large_image_do_without_winograd(shape, masks, tmp_path):
    _, (layer,) = converted(tmp_path, shape, "y = Conv(x, w)", w=(20, 4, 3, 3))
    assert [word for word in layer if word.startswith("31=")] == masks


@pytest.mark.parametrize(("shape", "is_masked"), [((1, 24, 6, 5), True), ((1, 24, 9, 8), False)])
def test_an_int8_convolution_of_a_tiny_map_does_without_winograd(shape, is_masked, tmp_path):
    body = """c = Clip(x, low) q = QuantizeLinear(c, step, zero) d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(codes, step, zero) y = Conv(d, w)"""
    numbers = {"step": np.float32(1 / 32), "zero": np.int8(0), "low": np.float32(-3)}
    _, layers = converted(tmp_path, shape, body, codes=whole((8, shape[1], 3, 3), -20, 21, "int8"), **numbers)
    assert "8=1" in layers[-1] and ("31=64" in layers[-1]) == is_masked


@pytest.mark.parametrize(("shape", "mask"), [((1, 3, 9, 8), "31=96"), ((1, 20, 9, 8), None), ((1, 20, 9, 4), "31=64")])
def test_slow_kernels_are_turned_off_and_the_layer_can_still_be_quantised(shape, mask, tmp_path):
    conversion, (layer,) = converted(tmp_path, shape, "c = Conv(x, w) y = Relu(c)", w=(24, shape[1], 3, 3))
    assert [word for word in layer if word.startswith("31=")] == ([mask] if mask else [])
    np.save(tmp_path / "x.npy", signed((16, *shape[1:])))
    options = {"precision": "int8", "calibrate": tmp_path / "x.npy", "check": False}
    small = mconv.convert(conversion.files[0], tmp_path / "small.param", **options)
    assert small.cost.target_bytes < 0.4 * conversion.cost.target_bytes


@pytest.mark.parametrize(("heads", "kinds"), [(1, ["Gemm"] * 2), (3, ["Gemm"] * 6), (5, ["MatMul"] * 2)])
def test_the_products_of_a_few_heads_stay_on_the_gpu(heads, kinds, tmp_path):
    body = "n = Sin(x) t = Transpose<perm=[0,1,3,2]>(n) s = MatMul(x, t) r = Relu(s) y = MatMul(r, n)"
    _, layers = converted(tmp_path, (1, heads, 150, 48), body)
    assert [words[0] for words in layers if words[0] in ("Gemm", "MatMul", "Permute")] == kinds


def test_the_products_of_dynamic_heads_suit_an_old_release(tmp_path):
    body = "t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)"
    _, layers = converted(tmp_path, (1, 2, 150, 48), body, dynamic=(1, 2, "150..400", 48))
    assert kinds(layers) == "MatMul"


def test_a_zero_point_of_0_takes_no_layer(tmp_path):
    body = "q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero)"
    _, layers = converted(tmp_path, (1, 5, 7), body, step=np.float32(0.013), zero=np.int8(0))
    assert [words for words in layers if words[0] == "BinaryOp" and words[-1] == "1=1"] == []


SHARED = "a = MatMul(x, w) b = Tanh(a) c = Gemm<transB=0>(b, w, bias) d = Tanh(c) y = MatMul(d, w)"


@pytest.mark.parametrize("rows", [1, 5])
def test_a_shared_weight_is_stored_once(rows, tmp_path):
    weight = signed((160, 160)) / 20
    conversion, _ = converted(tmp_path, (rows, 160), SHARED, w=weight, bias=(160,))
    others = [mconv.convert(tmp_path / "m.onnx", tmp_path / name, check=False) for name in ("n.xml", "n.onnx")]
    assert [each.cost.target_bytes < 1.1 * weight.nbytes for each in (conversion, *others)] == [True] * 3


@pytest.mark.parametrize("length", [1200, "T"])
def test_a_filter_bank_that_convolutions_share_is_stored_once(length, tmp_path):
    bank, names = signed((36, 1, 256)) / 16, "abcd"
    body = " ".join(f"{name} = Conv<strides=[{2**at}]>(x, w, bias)" for at, name in enumerate(names, 2))
    conversion, _ = converted(tmp_path, (1, 1, 1200), body, " ".join(names), (1, 1, length), w=bank, bias=(36,))
    assert conversion.cost.target_bytes < 1.1 * bank.nbytes


def test_equal_small_matrices_are_stored_once_where_there_are_many_rows(tmp_path):
    weight = signed((24, 24)) / 5
    body = "a = Gemm<transB=1>(x, u) b = Tanh(a) c = Gemm<transB=1>(b, v) r = Reshape(c, cube) y = Mul(r, w)"
    weights = {"u": weight, "v": weight.copy(), "w": weight.reshape(4, 6, 24), "cube": np.int64([4, 6, 24])}
    conversion, _ = converted(tmp_path, (24, 24), body, **weights)
    assert conversion.files[1].stat().st_size == weight.nbytes


def test_a_matrix_with_few_different_numbers_is_stored_as_a_table(tmp_path):
    body = "a = Mul(rows, columns) c = Cos(a) m = MatMul(x, c) y = Mul(m, c)"
    steps = np.arange(40, dtype="float32") % 7 - 3
    conversion, _ = converted(tmp_path, (40, 40), body, rows=steps[:, None], columns=steps[None] ** 2)
    assert conversion.files[1].stat().st_size == 2 * (4 + 4 * 256 + 40 * 40)


def test_a_recurrent_layer_that_is_unrolled_stores_its_weights_once(tmp_path):
    body = 'y = LSTM<hidden_size=40, activations=["Sigmoid","Relu","Relu"]>(x, w, r)'
    weights = {"w": signed((1, 160, 3)) / 4, "r": signed((1, 160, 40)) / 20}
    conversion, layers = converted(tmp_path, (12, 1, 3), body, **weights)
    assert conversion.files[1].stat().st_size < 1.2 * sum(each.nbytes for each in weights.values())
    assert "Crop" not in kinds(layers)


@pytest.mark.parametrize(
    ("shape", "body", "weights", "wanted"),
    [
        (
            (1, 100, 4, 5), "a = Conv<pads=[1,1,1,1]>(x, w) b = Tanh(a) y = Conv(b, w)", {"w": (100, 100, 3, 3)},
            "copies of shared weights: layer .*: 2 times",
        ),
        (
            (40, 1, 2), 'y = RNN<hidden_size=2, activations=["Relu"]>(x, w, r)', {"w": (1, 2, 2), "r": (1, 2, 2)},
            r"many layers: layer .*RNN.*: 2\d\d times",
        ),
    ],
)  # fmt: skip
def test_a_blow_up_is_named_with_its_factor(shape, body, weights, wanted, tmp_path):
    conversion, _ = converted(tmp_path, shape, body, **weights)
    assert any(re.search(wanted, warning) for warning in conversion.notes)


@pytest.mark.parametrize("dynamic", [None, ("n", 3, 20, 8)])
@pytest.mark.parametrize("features", [4, 8])
def test_a_position_bias_is_not_stored_for_each_window(features, dynamic, tmp_path):
    body = """k = Transpose<perm=[0,1,3,2]>(x) v = MatMul(x, w) s = MatMul(x, k) t = Add(s, bias)
        p = Softmax<axis=3>(t) o = MatMul(p, v) m = ReduceMean<axes=[0]>(o) y = Sub(o, m)"""
    conversion, layers = converted(tmp_path, (12, 3, 20, 8), body, dynamic=dynamic, w=(8, features), bias=(3, 20, 20))
    assert kinds(layers).count("SDPA") == (3 if features == 4 else 1)
    assert conversion.files[1].stat().st_size < 1.2 * 4 * 3 * 20 * 20


def test_equal_large_masks_are_stored_once_and_in_bytes(tmp_path):
    mask = np.where(signed((130, 140)) > 0, 0, -100).astype("float32")
    body = "a = Add(x, first) t = Tanh(a) y = Sub(t, second)"
    conversion, _ = converted(tmp_path, mask.shape, body, first=mask, second=mask.copy())
    assert conversion.files[1].stat().st_size < 0.3 * mask.nbytes


RESHAPES = {
    "a fixed first axis": ("c", "first", "h", "w"),
    "a dynamic first axis": ("h", "w", "rest"),
    "four axes": ("h", "c", "w", "first"),
}


@pytest.mark.parametrize("name", RESHAPES)
def test_a_reshape_by_other_blobs_keeps_the_first_axis(name, tmp_path):
    """Otherwise ncnn copies each element by itself."""
    body = f"""h = Shape<start=2, end=3>(x) w = Shape<start=3>(x) r = Reshape(x, rows) t = Transpose(r) u = MatMul(t, m)
        shape = Concat<axis=0>({", ".join(RESHAPES[name])}) v = Reshape(u, shape) y = Softmax<axis=0>(v)"""
    sizes = {"rows": [24, -1], "c": [6], "first": [4], "rest": [24], "m": (24, 24)}
    conversion, layers = converted(tmp_path, (1, 24, 8, 5), body, dynamic=(1, 24, "h", "w"), **sizes)
    net = ncnn.Net()
    net.load_param(str(conversion.files[0])), net.load_model(str(conversion.files[1]))
    extractor, x = net.create_extractor(), signed((24, 8, 5))
    extractor.input("x", ncnn.Mat(x))
    (words,) = [words for words in layers if words[0] == "Reshape" and words[2] != "1"]
    before, after = (np.array(extractor.extract(words[at])[1]) for at in (4, 4 + int(words[2])))
    assert len(before) == len(after)


VOLUMES = {
    "padded": ("Conv<pads=[1,0,2,2,1,0]>", (12, 8, 3, 2, 3)),
    "strided": ("Conv<strides=[2,3,2], pads=[1,1,0,0,1,1]>", (12, 8, 3, 3, 4)),
    "dilated": ("Conv<dilations=[2,1,2], strides=[3,1,1]>", (12, 8, 2, 3, 2)),
    "pointwise": ("Conv", (12, 8, 1, 1, 1)),
    "in time": ("Conv<strides=[2,1,1], pads=[1,0,0,2,0,0]>", (12, 8, 3, 1, 1)),
    "in space": ("Conv<strides=[2,2,2]>", (12, 8, 1, 3, 3)),
    "upsampling": ("ConvTranspose<strides=[2,2,2]>", (8, 12, 2, 2, 2)),
    "overlapping": ("ConvTranspose<strides=[2,1,2], pads=[1,0,1,2,1,0], output_padding=[1,0,1]>", (8, 12, 5, 2, 3)),
    "with gaps": ("ConvTranspose<strides=[3,3,1], output_padding=[2,1,0], dilations=[1,1,2]>", (8, 12, 2, 2, 2)),
}


@pytest.mark.parametrize(("batch", "dynamic"), [(1, None), (2, None), (1, (1, 8, "d", "h", "w"))])
@pytest.mark.parametrize("name", VOLUMES)
def test_a_3d_convolution_becomes_one_of_an_image(name, batch, dynamic, tmp_path):
    op, filters = VOLUMES[name]
    body = f"c = {op}(x, w, bias) r = Relu(c) y = Flatten<axis=3>(r)"
    _, layers = converted(tmp_path, (batch, 8, 6, 7, 9), body, dynamic=dynamic, w=filters, bias=(12,))
    assert "3D" not in kinds(layers)
    assert "ReLU" not in kinds(layers)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMean"])
def test_a_reduction_of_a_column_is_a_global_pooling(op, tmp_path):
    _, layers = converted(tmp_path, (1, 6, 9, 1), f"y = {op}<axes=[2]>(x)")
    assert kinds(layers) == "Pooling Reshape"


@pytest.mark.parametrize("channels", [3, 8])
def test_a_blob_with_four_axes_is_padded_as_it_is(channels, tmp_path):
    weights = {"pads": [0, 0, 1, 0, 2, 0, 0, 2, 1, 3], "value": np.float32(-1.5)}
    _, layers = converted(tmp_path, (1, channels, 3, 4, 5), "y = Pad(x, pads, value)", **weights)
    assert kinds(layers) == "Padding"


def test_the_input_of_a_dynamic_volume_states_its_rank(tmp_path):
    body = "y = Conv<pads=[1,1,1,1,1,1]>(x, w)"
    conversion, _ = converted(tmp_path, (1, 8, 3, 4, 5), body, dynamic=(1, 8, "d", "h", "w"), w=(8, 8, 3, 3, 3))
    (port,) = mconv.convert(conversion.files[0], tmp_path / "back.onnx", check=False).inputs
    assert (port.shape[:2], len(port.shape)) == ((1, 8), 5)


@pytest.mark.parametrize("dynamic", [None, ("steps", "n", 20)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset=1, ", 3)])
def test_the_sequences_of_a_batch_share_one_layer(op, gates, direction, dynamic, tmp_path):
    count = 2 if direction == "bidirectional" else 1
    weights = {"w": (count, gates * 6, 20), "r": (count, gates * 6, 6), "bias": (count, gates * 12)}
    body = f'y, h = {op}hidden_size=6, direction="{direction}">(x, w, r, bias)'
    _, layers = converted(tmp_path, (7, 3, 20), body, outputs="y h", dynamic=dynamic, **weights)
    assert kinds(layers).count(op.partition("<")[0]) == 1


def test_a_nan_in_one_sequence_leaves_the_others_right(tmp_path):
    body = "n = ReduceL2<axes=[2]>(x) u = Div(x, n) y = LSTM<hidden_size=6>(u, w, r)"
    x = signed((7, 3, 20))
    x[2, 0] = 0
    source = write_model(tmp_path / "m.onnx", {"x": x}, body, w=(1, 24, 20), r=(1, 24, 6))
    (want,) = run(source, [x], [mconv.Port("x", x.shape, "float32")])
    (got,) = run_converted(mconv.convert(source, tmp_path / "m.param", check=False), [x])
    assert_close(got.reshape(want.shape)[:, :, 1:], want[:, :, 1:])
