"""Each of TFLite's ops, in all three targets against LiteRT."""

import struct

import numpy as np
import pytest

import mconv
from helpers.runtimes import as_arrays, assert_close, run_converted, signed, whole
from helpers.tflite_models import Graph, run_in_litert
from mconv.converters.tflite.ops import READERS

IMAGE, ROWS = (1, 7, 10, 4), (1, 5, 6)
POSITIVE, MASK = signed(ROWS, 3, 0.2, 3), signed(ROWS, 4) > 0
BOOL, INT = {"results": ["bool"]}, {"results": ["int32"]}
STRIDES = {"strideH": 2, "strideW": 3}
POOL = {"options": "Pool2D", "filterHeight": 3, "filterWidth": 2, **STRIDES}
PADS = [[0, 0], [1, 2], [3, 0]]


def case(kind, *inputs, **settings):
    """A tuple or an array is fed, and a list or a `const` is a constant."""
    return pytest.param(kind, inputs, settings, id=kind)


class const:
    def __init__(self, content, dtype=None):
        self.array = signed(content, 9) if isinstance(content, tuple) else np.asarray(content, dtype)


def resizes(kind, options):
    modes = ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    return [case(kind, IMAGE, size, options=options, **mode) for mode in modes for size in ([14, 20], [5, 17])]


CASES = [
    *(case(kind, ROWS) for kind in ["ABS", "CEIL", "COS", "EXP", "FLOOR", "LOGISTIC", "NEG", "RELU", "ROUND", "SIGN",
        "SIN", "TANH", "ELU", "SQUARE"]),
    *(case(kind, signed(ROWS) * 4) for kind in ["RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "LOG_SOFTMAX"]),
    *(case(kind, POSITIVE) for kind in ("LOG", "SQRT", "RSQRT")),
    *(case(kind, ROWS, (1, 5, 1)) for kind in ["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"]),
    *(case(kind, ROWS, POSITIVE) for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "ATAN2")),
    *(case(kind, whole(ROWS, -20, 20), [3, -4, 5, 2, 7, -1], **INT) for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD")),
    *(case("ADD", ROWS, ROWS, options="Add", fusedActivationFunction=number) for number in (1, 2, 3)),
    case("POW", POSITIVE, ROWS),
    case("ADD_N", ROWS, ROWS, ROWS),
    case("PRELU", IMAGE, const((1, 1, 4))),
    *(
        case(kind, np.round(signed(ROWS)), np.round(signed(ROWS, 1)), **BOOL)
        for kind in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
    ),
    *(case(kind, MASK, POSITIVE > 1, **BOOL) for kind in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", MASK, **BOOL),
    case("SELECT", const([True, False, True]), (3, 4), (3, 4)),
    case("SELECT_V2", MASK, ROWS, (1, 1, 6)),
    case("CAST", signed(ROWS) * 9, **INT),
    case("LEAKY_RELU", ROWS, options="LeakyRelu", alpha=0.3),
    *(case("GELU", ROWS, options="Gelu", approximate=each) for each in (False, True)),
    case("SOFTMAX", ROWS, options="Softmax", beta=0.7),
    case("L2_NORMALIZATION", ROWS, options="L2Norm"),
    *(case(kind, IMAGE, [1, -2], options="Reducer") for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
    case("REDUCE_PROD", ROWS, [2], options="Reducer", keepDims=True),
    *(case(kind, signed(ROWS) > end, [1], options="Reducer", **BOOL) for kind,
        end in (("REDUCE_ANY", 1.5), ("REDUCE_ALL", -1.5))),
    case("ARG_MAX", IMAGE, [3], options="ArgMax", outputType=2, **INT),
    case("ARG_MIN", IMAGE, [1], options="ArgMin", outputType=2, **INT),
    case("TOPK_V2", ROWS, const(3, "int32"), results=["float32", "int32"]),
    case("CUMSUM", ROWS, const(1, "int32"), options="Cumsum", exclusive=True, reverse=True),
    # Layers
    *(case("CONV_2D", IMAGE, const((5, 3, 2, 4)), const((5,)), options="Conv2D", padding=each, **STRIDES)
        for each in (0, 1)),
    case("CONV_2D", IMAGE, const((6, 2, 3, 2)), const((6,)), options="Conv2D", strideH=1, strideW=1, dilationHFactor=3,
        dilationWFactor=2, fusedActivationFunction=1),
    case("DEPTHWISE_CONV_2D", IMAGE, const((1, 2, 3, 8)), const((8,)), options="DepthwiseConv2D", depthMultiplier=2,
        **STRIDES),
    case("CONV_3D", (1, 5, *IMAGE[1:]), const((2, 3, 2, 4, 3)), const((3,)), options="Conv3D", strideD=1, **STRIDES),
    case("TRANSPOSE_CONV", [1, 13, 29, 3], const((3, 3, 4, 4)), IMAGE, const((3,)), options="TransposeConv", **STRIDES),
    case("TRANSPOSE_CONV", [1, 16, 32, 3], const((3, 3, 4, 4)), IMAGE, options="TransposeConv", padding=1, **STRIDES),
    case("FULLY_CONNECTED", IMAGE, const((3, 40)), const((3,)), options="FullyConnected"),
    case("FULLY_CONNECTED", ROWS, const((3, 6)), None, options="FullyConnected", keepNumDims=True),
    case("BATCH_MATMUL", ROWS, (1, 4, 5), options="BatchMatMul", adjX=True, adjY=True),
    case("BATCH_MATMUL", ROWS, const((6, 3)), options="BatchMatMul"),
    *(case(kind, IMAGE, padding=each, **POOL) for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        for each in (0, 1)),
    case("LOCAL_RESPONSE_NORMALIZATION", IMAGE, options="LocalResponseNormalization", radius=1, bias=2, alpha=0.3,
        beta=0.6),
    *resizes("RESIZE_BILINEAR", "ResizeBilinear"),
    *resizes("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    case("DEPTH_TO_SPACE", (1, 3, 5, 8), options="DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", (1, 4, 6, 3), options="SpaceToDepth", blockSize=2),
    # Movement
    case("RESHAPE", IMAGE, [1, -1, 8]),
    case("RESHAPE", IMAGE, options="Reshape", newShape=[1, 14, 20]),
    case("SQUEEZE", (1, 5, 1, 6), options="Squeeze", squeezeDims=[2]),
    case("EXPAND_DIMS", ROWS, [-1]),
    case("TRANSPOSE", IMAGE, [0, 2, 3, 1]),
    case("CONCATENATION", ROWS, (1, 5, 2), options="Concatenation", axis=-1),
    case("PACK", ROWS, ROWS, options="Pack", valuesCount=2, axis=2),
    case("UNPACK", (1, 5, 2), options="Unpack", num=2, axis=-1, results=["float32"] * 2),
    case("SPLIT", const(2, "int32"), ROWS, options="Split", numSplits=3, results=["float32"] * 3),
    case("SPLIT_V", ROWS, [1, -1], const(1, "int32"), options="SplitV", numSplits=2, results=["float32"] * 2),
    case("SLICE", IMAGE, [0, 2, 1, 0], [1, -1, 5, 3]),
    case("STRIDED_SLICE", IMAGE, [0, -2, 1, 2], [1, 0, -1, 3], [1, -2, 3, 1], options="StridedSlice", endMask=2,
        shrinkAxisMask=8),
    case("STRIDED_SLICE", ROWS, [0, 1, 0], [0, 4, 0], [1, 1, 1], options="StridedSlice", ellipsisMask=1, newAxisMask=4),
    case("STRIDED_SLICE", ROWS, [0, 1, 2], [1, 3, 2], [1, 1, 1], options="StridedSlice", offset=True),
    case("PAD", ROWS, PADS),
    case("PADV2", ROWS, PADS, const(-3, "float32")),
    *(case("MIRROR_PAD", ROWS, PADS, options="MirrorPad", mode=mode) for mode in (0, 1)),
    case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [1, 1]]),
    case("BATCH_TO_SPACE_ND", (6, 4, 4, 3), [2, 3], [[1, 0], [1, 1]]),
    case("REVERSE_V2", ROWS, [1]),
    case("REVERSE_SEQUENCE", (2, 5, 3), [4, 2], options="ReverseSequence", seqDim=1),
    case("TILE", ROWS, [1, 2, 3]),
    case("BROADCAST_TO", (1, 5, 1), [1, 5, 6]),
    case("FILL", [1, 3, 4], signed(())),
    case("GATHER", ROWS, [[4, 0], [1, 1]], options="Gather", axis=-1),
    case("GATHER", ROWS, whole((1, 3), 0, 5), options="Gather", axis=1, batchDims=1),
    case("EMBEDDING_LOOKUP", whole((4,), 0, 9), const((9, 5))),
    case("GATHER_ND", ROWS, [[0, 4], [0, 1]]),
    case("SCATTER_ND", [[3], [0], [3]], (3, 4), [5, 4]),
    case("ONE_HOT", whole((1, 5), -1, 4), const(3, "int32"), const(2, "float32"), const(-1, "float32"),
        options="OneHot", axis=1),
    case("WHERE", MASK, results=["int64"]),
]  # fmt: skip
# Sizes that depend on the data.
NOT_IN_NCNN = ("WHERE",)
# test_models.py and test_detections.py have these, which need more than one op.
IN_MODELS = """
    ASSIGN_VARIABLE CALL_ONCE DENSIFY DEQUANTIZE IF QUANTIZE READ_VARIABLE STABLEHLO_COMPOSITE
    TFLite_Detection_PostProcess UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN VAR_HANDLE WHILE
    BROADCAST_ARGS RANGE RANK SHAPE ZEROS_LIKE Convolution2DTransposeBias
"""


@pytest.mark.parametrize(("kind", "inputs", "settings"), CASES)
def test_an_op_computes_what_litert_does(kind, inputs, settings, tmp_path):
    graph, fed, numbers = Graph(), [], []
    for item in as_arrays(inputs):
        if isinstance(item, np.ndarray):
            fed.append(item)
            item = graph.input(item)
        numbers.append(graph.constant(item.array) if isinstance(item, const) else item)
    source = graph.save(tmp_path / "a.tflite", graph.op(kind, *numbers, **settings))
    (wanted,) = run_in_litert(source, [fed])
    for name in ("b.onnx", "c.xml", "d.param"):
        if name == "d.param" and kind in NOT_IN_NCNN:
            with pytest.raises(mconv.ModelError):
                mconv.convert(source, tmp_path / name, check=False)
            continue
        conversion = mconv.convert(source, tmp_path / name, check=False)
        for got, want in zip(run_converted(conversion, fed), wanted, strict=True):
            assert_close(got, want)


def test_every_op_has_a_case():
    assert {each.values[0] for each in CASES} | {*IN_MODELS.split()} == READERS.keys()


@pytest.mark.parametrize(
    ("padding", "kernel", "shape"), [(1, (2, 3), (14, 30)), (1, (4, 4), (14, 30)), (2, (3, 4), (15, 31))]
)
def test_the_transposed_convolution_of_mediapipe(padding, kernel, shape, tmp_path):
    graph, x = Graph(), signed(IMAGE)
    inputs = graph.input(x), signed((3, *kernel, 4), 1), signed(3, 2)
    custom, result = struct.pack("<3i", padding, 3, 2), graph.tensor(shape=(1, *shape, 3))
    source = graph.save(
        tmp_path / "a.tflite", graph.op("Convolution2DTransposeBias", *inputs, custom=custom, results=[result])
    )
    conversion = mconv.convert(source, tmp_path / "b.param")
    assert conversion.status == "ok"
    assert_close(run_converted(conversion, [x])[0], run_in_litert(source, [[x]], with_delegate=True)[0][0])
