"""What mconv works out about the inputs and outputs of an ncnn graph, and what `synth` and ncnn to ncnn do."""

import numpy as np
import pytest

import mconv
from helpers.ncnn_models import SMALL_NET, one_layer, with_weights, write_graph
from helpers.runtimes import assert_close, run, run_converted, signed

CLASSIFIER = [
    "Convolution c 1 1 in0 a 0=4 1=3 3=2 6=108",
    "Pooling p 1 1 a b 1=2 2=2 5=1",
    "InnerProduct out0 1 1 b out0 0=3 2=108",
]


@pytest.mark.parametrize(
    ("lines", "shape", "dtype"),
    [
        (SMALL_NET, (1, 3, "H", "W"), "float32"),
        (["Input in0 0 1 in0 0=20 1=30 2=3", *CLASSIFIER[:2]], (1, 3, "H", "W"), "float32"),
        (["Input in0 0 1 in0 0=13 1=14 2=3", *CLASSIFIER], (1, 3, 14, 13), "float32"),
        (one_layer("Convolution1D 0=2 1=3 6=30", 1), (1, 5, "W"), "float32"),
        (one_layer("LSTM 0=2 1=40", 1), (1, "H", 5), "float32"),
        (one_layer("Embed 0=2 1=9 3=18", 1), (1, "W"), "int32"),
    ],
)
def test_rank_and_channels_come_from_the_graph(lines, shape, dtype, tmp_path):
    conversion = mconv.convert(with_weights(tmp_path, lines), to="onnx")
    assert (conversion.status, conversion.inputs[0].shape, conversion.inputs[0].dtype) == ("ok", shape, dtype)


@pytest.mark.parametrize(
    "lines",
    [
        one_layer("Sigmoid", 1),
        ["Input in0 0 1 in0", *CLASSIFIER],
        [*one_layer("Pooling 1=2", 1), "Squeeze s 1 1 out0 y 0=1 1=1 2=1"],
    ],
    ids=["no rank", "only the area is fixed", "the rank depends on the size"],
)
def test_what_cannot_be_worked_out_is_asked_for(lines, tmp_path):
    with pytest.raises(mconv.ModelError, match="--input-shape"):
        mconv.convert(with_weights(tmp_path, lines), to="onnx")


def test_the_checker_finds_sizes_that_fit(tmp_path):
    lines = [
        "Input x 0 1 x",
        "Split s 1 3 x a b unused",
        "Convolution down 1 1 a c 0=3 1=8 3=8 6=576",
        "Interp up 1 1 c d 0=1 1=8.0 2=8.0",
        "Concat out 2 1 b d out",
    ]
    conversion = mconv.convert(with_weights(tmp_path, lines), to="onnx")
    assert (conversion.status, [port.name for port in conversion.outputs]) == ("ok", ["out"])
    assert [[size % 8 for size in shapes["x"][2:]] for shapes in conversion.check.input_shapes] == [[0, 0]] * 4


def test_a_dense_layer_on_too_small_an_input_is_followed_with_a_warning(tmp_path):
    conversion = mconv.convert(
        with_weights(tmp_path, ["Input in0 0 1 in0", *CLASSIFIER]), to="onnx", input_shapes="1,3,10,10"
    )
    assert conversion.status == "ok"
    assert "gets 16 values, but its weights are for 36" in conversion.notes[0]


@pytest.mark.parametrize("activation", ["ReLU", "Swish", "GELU", "HardSwish", "Clip"])
def test_synthetic_weights_keep_a_deep_network_alive(activation, tmp_path):
    lines, settings = ["Input x0 0 1 x0"], "0=0.0 1=6.0" if activation == "Clip" else ""
    for depth in range(60):
        lines += [
            f"Convolution c{depth} 1 1 x{depth} y{depth} 0=32 1=3 4=1 5=1 6=9216",
            f"{activation} a{depth} 1 1 y{depth} x{depth + 1} {settings}",
        ]
    source = with_weights(tmp_path, lines)
    first, second = (
        run(source, [signed((32, 40, 40), seed, -1, 1)], [mconv.Port("x0", (32, 40, 40), "float32")], ["x60"])[0]
        for seed in (0, 1)
    )
    assert 0.01 < first.std() < 100
    assert np.abs(first - second).max() > 0.01 * np.ptp(first)


def test_synth_is_seeded_and_writes_the_size_hint(tmp_path):
    graph = write_graph(tmp_path / "graph.txt", SMALL_NET)
    made = [
        mconv.synth(graph, tmp_path / f"{name}.param", seed=seed, input_shapes="1,3,9,12")
        for name, seed in zip("abc", (0, 0, 1))
    ]
    first, same, other = (result.files[1].read_bytes() for result in made)
    assert first == same != other
    assert made[0].inputs == [mconv.Port("data", (3, 9, 12), "float32")]


def test_ncnn_to_ncnn_fuses_and_keeps_the_rest(tmp_path):
    lines = [
        *one_layer("ConvolutionDepthWise 0=16 1=3 5=1 6=144 7=16", 1), "BatchNorm n 1 1 out0 a 0=16",
        "Scale s 1 1 a b 0=16 1=1",
        "Dropout d 1 1 b c", "ReLU r 1 1 c e", "ShuffleChannel shuffle 1 1 e f 0=2",
        "Convolution exact 1 1 f g 0=16 1=1 6=256 31=3",
        "Yolov3DetectionOutput head 1 1 g boxes 0=3 1=2 2=0.3 -23304=4,9.0,14.0,23.0,27.0 -23305=2,0.0,1.0 "
        "-23306=1,8.0",
    ]  # fmt: skip
    conversion = mconv.convert(with_weights(tmp_path, lines), tmp_path / "small.param", input_shapes="1,16,7,9")
    written = conversion.files[0].read_text().splitlines()[2:]
    assert conversion.status == "ok"
    assert [line.split()[0] for line in written] == [
        "Input",
        "ConvolutionDepthWise",
        "ShuffleChannel",
        "Convolution",
        "Yolov3DetectionOutput",
    ]
    assert written[3].endswith("31=3")


@pytest.mark.parametrize("pooling", ["ROIPooling", "ROIAlign 5=1"])
@pytest.mark.parametrize("target", ["m.xml", "m.onnx"])
def test_the_first_of_a_varying_number_of_proposals_is_pooled(pooling, target, tmp_path):
    kind, _, version = pooling.partition(" ")
    lines = [
        "Input image 0 1 image",
        *one_layer("Proposal 2=100 3=12", 3),
        f"{kind} pool 2 1 image out0 y 0=3 1=5 2=0.0625 {version}",
    ]
    arrays = {
        "image": signed((4, 5, 7)),
        "in0": signed((18, 5, 7), 2),
        "in1": signed((36, 5, 7), 1, -0.3, 0.3),
        "in2": np.float32([80, 112, 1]),
    }
    shapes = {name: (1, *array.shape) for name, array in arrays.items()}
    inputs = arrays | {"image": signed((2, 4, 5, 7))}
    assert (
        mconv.convert(with_weights(tmp_path, lines), tmp_path / target, input_shapes=shapes, inputs=inputs).status
        == "ok"
    )


def test_a_width_that_the_layers_hold_to_a_few_values_is_not_called_free(tmp_path):
    """ncnn's Reshape takes a blob of any size without complaint."""
    layers = ["Input x 0 1 x", "Convolution c 1 1 x a 0=8 1=4 11=6 3=4 13=6 6=576", "Reshape y 1 1 a y 0=8"]
    source = with_weights(tmp_path, layers)
    with pytest.raises(mconv.ModelError, match="fits only W from 4 to 7") as refusal:
        mconv.convert(source, to="onnx", input_shapes="1,3,6,W")
    assert refusal.value.hint.endswith("--input-shape x=1,3,6,4..7")
    conversion = mconv.convert(source, to="onnx", input_shapes="1,3,6,4..7")
    assert (conversion.status, conversion.inputs[0].bounds) == ("ok", {"W": (4, 7)})


def assert_right_at_sizes(source, target, stated, shapes):
    conversion = mconv.convert(source, source.with_name(target), input_shapes=stated, check=False)
    for shape in shapes:
        x = signed(shape)
        (want,) = run(source, [x], [mconv.Port("in0", shape, "float32")], ["out0"])
        assert_close(run_converted(conversion, [x if target.endswith("param") else x[None]])[0], want)
    return conversion


@pytest.mark.parametrize(
    ("layer", "target", "stated", "shapes"),
    [
        ("LayerNorm 0=6", "m.onnx", "1,2,H,W", [(2, 5, 6), (2, 1, 6)]),
        ("RMSNorm 0=6 2=0", "m.onnx", "1,2,D,H,W", [(2, 3, 5, 6), (2, 5, 2, 3), (2, 3, 4, 5)]),
    ],
)
def test_dynamic_sizes_decide_which_axes_are_normalised(layer, target, stated, shapes, tmp_path):
    assert_right_at_sizes(with_weights(tmp_path, one_layer(layer, 1)), target, stated, shapes)


@pytest.mark.parametrize(("hint", "shape"), [("", (1, 2, "H", 6)), ("0=3 1=2 2=2", (1, 2, 2, 3))])
def test_the_weights_of_a_normalisation_fix_the_width_unless_the_file_suggests_another(hint, shape, tmp_path):
    source = with_weights(tmp_path, [f"Input x 0 1 x {hint}", "LayerNorm y 1 1 x y 0=6"])
    assert mconv.convert(source, to="onnx", input_shapes="1,2,H,W", check=False).inputs[0].shape == shape


def test_same_pads_that_are_negative_at_some_sizes_convert_for_the_others(tmp_path):
    source = with_weights(tmp_path, one_layer("Convolution 0=2 1=1 11=3 3=3 13=1 4=-234 6=12", 1))
    assert_right_at_sizes(source, "m.param", "1,2,H,W", [(2, 5, 7), (2, 3, 4)])
    conversion = mconv.convert(source, to="onnx", input_shapes="1,2,H,W")
    assert conversion.status == "ok"
    assert "no defined result at some sizes" in conversion.notes[0]


def test_the_hint_has_a_size_where_a_small_product_is_fixed(tmp_path):
    source = with_weights(tmp_path, one_layer("InnerProduct 0=3 2=210", 1))
    with pytest.raises(mconv.ModelError, match="one input size only") as refusal:
        mconv.convert(source, to="onnx", input_shapes="1,2,H,W")
    assert refusal.value.hint.endswith("--input-shape in0=1,2,5,7")
