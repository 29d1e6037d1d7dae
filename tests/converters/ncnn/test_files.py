"""ncnn's files: every storage of weights, the binary graph, old forms, and weights that do not fit."""

import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

import mconv
from helpers.ncnn_models import SMALL_NET, one_layer, with_weights, write_graph
from helpers.runtimes import assert_close, run, run_converted, signed

WEIGHTS, BIAS = signed(27, 1), signed(1, 2).tobytes()
TABLE, INDICES = signed(256, 3), np.arange(27, dtype="uint8") * 9


@pytest.mark.parametrize(
    "stored",
    [
        struct.pack("<I", 0) + WEIGHTS.tobytes(),
        struct.pack("<I", 0x0002C056) + WEIGHTS.tobytes(),
        struct.pack("<I", 0x01306B47) + WEIGHTS.astype("float16").tobytes() + bytes(2),
        struct.pack("<I", 0x01348B83) + (WEIGHTS.view("uint32") >> 16).astype("uint16").tobytes() + bytes(2),
        struct.pack("<I", 1) + TABLE.tobytes() + INDICES.tobytes() + bytes(1),
    ],
    ids=["fp32", "fp32 with a tag", "fp16", "bf16", "table"],
)
@pytest.mark.parametrize("target", ["out.onnx", "out.param", "out.xml"])
def test_storage(stored, target, tmp_path):
    source = write_graph(tmp_path / "model.param", one_layer("Convolution 0=1 1=3 5=1 6=27", 1))
    source.with_suffix(".bin").write_bytes(stored + BIAS)
    x = [signed((3, 5, 6))]
    assert_close(
        run_converted(mconv.convert(source, tmp_path / target, check=False), x)[0], run(source, x, outputs=["out0"])[0]
    )


def test_float_weights_with_int8_scales_are_quantised_as_ncnn_does(tmp_path):
    source = write_graph(tmp_path / "model.param", one_layer("Convolution 0=3 1=1 6=27 8=2", 1))
    source.with_suffix(".bin").write_bytes(
        bytes(4) + WEIGHTS.tobytes() + np.float32([20, 0, 90, 30]).tobytes()
    )  # one channel is dead
    x = [signed((9, 5, 6))]
    assert_close(
        run_converted(mconv.convert(source, tmp_path / "out.onnx", check=False), x)[0],
        run(source, x, outputs=["out0"])[0],
    )


def test_requantised_blobs_flow_between_int8_layers(tmp_path):
    lines = [
        *one_layer("Convolution 0=8 1=3 5=1 6=216 8=102 9=1", 1),
        "Split s 1 2 out0 a b",
        "Convolution c 1 1 a y 0=4 1=1 6=32 8=2",
        "ConvolutionDepthWise d 1 1 b z 0=8 1=3 6=72 7=8 8=1",
    ]
    source = with_weights(tmp_path, lines)
    for target in ("out.onnx", "out.param"):
        assert mconv.convert(source, tmp_path / target).status == "ok"
    assert (tmp_path / "out.bin").read_bytes() == source.with_suffix(".bin").read_bytes()


@pytest.mark.parametrize(
    ("change", "words"), [(-8, 'run out in the array "bias" of layer 5 "last"'), (12, "12 of its")]
)
def test_weights_must_be_used_up_exactly(change, words, tmp_path):
    weights = with_weights(tmp_path, SMALL_NET).with_suffix(".bin")
    data = weights.read_bytes()
    weights.write_bytes((data + bytes(12))[: len(data) + change])
    with pytest.raises(mconv.ModelError, match=words):
        mconv.convert(tmp_path / "model.param", tmp_path / "out.onnx")


def test_binary_graph(tmp_path):
    words = [
        7767517,
        3,
        3,
        16,
        0,
        1,
        0,
        2,
        2,
        0,
        4,
        1,
        3,
        -233,
        26,
        1,
        1,
        0,
        1,
        0,
        np.float32(0.25).view("int32"),
        -233,
    ]
    words += [27, 1, 1, 1, 2, -23406, 5, *np.frombuffer(b"-1,0c\0\0\0", "<i4"), -233]
    source = tmp_path / "model.param.bin"
    source.write_bytes(np.array(words, "<i4").tobytes())
    conversion = mconv.convert(source, to="onnx")
    assert (conversion.status, conversion.outputs) == ("ok", [mconv.Port("2", (1, "C", "H*W"), "float32")])
    source.write_bytes(source.read_bytes()[:-8])
    with pytest.raises(mconv.ModelError, match="ends inside layer 2"):
        mconv.convert(source, to="onnx")


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("ReLU 7=1", "param 7 is unknown"),
        ("Softmax 0=1", "lacks 1=1"),
        ("Concat 0=1.0", "must be an integer"),
        ("Eltwise -23301=2,1,2.0", "mixes integers and floats"),
        ("Reshape 0=-1 12=0", "ncnn's batch"),
        ("Reshape 0=5 1=5", "do not match"),
        ("Interp", "no kind of resizing"),
        ("BinaryOp", "one input and no scalar"),
        ("Embed 0=2 1=2 3=5", "no multiple of 2"),
        ("Gemm 5=1 8=2 9=2 18=400", "block-quantised"),
        ("ROIAlign 0=2 1=2", "1 inputs"),
        ("ArgMax", "cannot convert"),
        ("my.Layer 0=1", "custom layer"),
    ],
)
def test_refusals_name_the_layer_and_the_cause(layer, words, tmp_path):
    source = write_graph(tmp_path / "model.param", one_layer(layer, 1))
    with pytest.raises(mconv.ModelError) as caught:
        mconv.convert(source, to="onnx", input_shapes="1,2,3,4")
    (obstacle,) = caught.value.obstacles
    assert obstacle.place == f'layer 1 "layer" ({layer.split()[0]})'
    assert words in obstacle.reason


def test_layers_that_are_cut_off_need_not_be_convertible(tmp_path):
    source = with_weights(tmp_path, [*SMALL_NET, "my.Head head 1 1 out boxes 0=3"])
    with pytest.raises(mconv.ModelError, match="--output-tensor out"):
        mconv.convert(source, to="onnx")
    assert mconv.convert(source, to="onnx", output_tensors=["out"], check=False).outputs[0].name == "out"


def test_old_forms_convert_with_a_warning(tmp_path):
    x = signed((2, 5, 6))
    old = write_graph(tmp_path / "old.param", one_layer("Reduction 0=3 1=0 -23303=2,2,3", 1))
    conversion = mconv.convert(old, to="onnx", input_shapes="1,2,5,6")
    assert (conversion.status, len(conversion.notes)) == ("undecided", 1)
    assert_close(run_converted(conversion, [x])[0], x.mean(axis=(1, 2)))

    old.write_text("2 2\nInput data 0 1 data 2 5 6\nPooling pool 1 1 data out 1 0 1 0 1\n")
    conversion = mconv.convert(old, to="onnx", check=False)
    assert "2017" in conversion.notes[0]
    assert_close(run_converted(conversion, [x])[0], x.mean(axis=(1, 2)))


def test_a_header_that_counts_too_few_layers_is_followed(tmp_path):
    source = with_weights(tmp_path, SMALL_NET)
    source.write_text(source.read_text().replace("\n6 7\n", "\n5 7\n"))
    conversion = mconv.convert(source, to="onnx")
    assert (conversion.status, conversion.outputs[0].name) == ("ok", "c")
    assert "counts 5 layers, but there are 6" in conversion.notes[0]


def test_the_example_plugin(tmp_path):
    runpy.run_path(Path(__file__).parents[3] / "examples" / "plugin.py")
    source = with_weights(tmp_path, one_layer("ScaledSine 0=3 1=2.5", 1))
    conversion, x = mconv.convert(source, to="onnx", input_shapes="1,3,?,?"), signed((3, 4, 5))
    assert conversion.status == "undecided"  # ncnn has no such layer to compare with
    assert_close(
        run_converted(conversion, [x])[0],
        np.sin(2.5 * x) * np.fromfile(source.with_suffix(".bin"), "float32").reshape(3, 1, 1),
    )


def test_every_op_of_a_plugin(tmp_path):
    @mconv.ncnn_layer("Everything", params={0: (0,)})
    def everything(layer, x):
        rows, columns = layer.shape(x)
        y = layer.concat([layer.slice(x, 1, None, None, -1), layer.gather(x, layer.constant(layer.params[0]), 1)], 1)
        y = layer.matmul(layer.transpose(y, (1, 0)), layer.apply("Where", layer.apply("Less", x, 0), 0, x))
        return [layer.reshape(y, ((columns + 2) * columns,)), layer.reduce("Max", layer.reshape(x, (rows, -1)), [0])]

    source = write_graph(tmp_path / "model.param", one_layer("Everything -23300=2,2,0", 1, outputs=2))
    x = signed((4, 3))
    first, second = run_converted(mconv.convert(source, to="onnx", input_shapes="1,?,?", check=False), [x])
    assert_close(first, (np.concatenate([x[:, ::-1], x[:, [2, 0]]], 1).T @ np.maximum(x, 0)).ravel())
    assert_close(second, x.max(axis=0))
