"""Whole TFLite models: layouts, stored forms of weights, quantisation, state and control flow."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import mconv
from helpers.commands import json_of, refusal
from helpers.runtimes import assert_close, run_converted, signed, whole
from helpers.tflite_models import Graph, convolve, filled, lstm, quantized_net, run_in_litert, small_net

TARGETS = pytest.mark.parametrize("name", ["b.onnx", "b.xml", "b.param"])
pytestmark = pytest.mark.usefixtures("in_own_folder")


def assert_like_litert(source, name, arrays, tolerance=1e-4, **options):
    conversion = mconv.convert(source, name, **options)
    assert conversion.status == "ok"
    for got, want in zip(run_converted(conversion, arrays), run_in_litert(source, [arrays])[0], strict=True):
        assert_close(got, want, tolerance)
    return conversion


def kinds_in(conversion):
    return [layer.type for layer in mconv.inspect(conversion.files[0]).layers]


@TARGETS
def test_ports_stay_channels_last_and_dynamic_with_no_transpose_inside(name, tmp_path):
    conversion = assert_like_litert(small_net(tmp_path / "a.tflite", dynamic=(1, 2)), name, [signed((1, 14, 11, 3))])
    assert conversion.inputs[0].shape[-3:] == ("H", "W", 3) and conversion.outputs[0].shape[-1] == 8
    assert sum(kind.startswith(("Transpose", "Permute")) for kind in kinds_in(conversion)) == 2


def test_a_cut_is_checked_in_litert_too(tmp_path):
    source = small_net(tmp_path / "a.tflite")
    first, second = (layer.name for layer in mconv.inspect(source).layers[:2])
    conversion = mconv.convert(
        source, "b.onnx", input_tensors=[first], output_tensors=[second], input_shapes="1,5,12,8"
    )
    assert (conversion.status, conversion.inputs[0].name, conversion.outputs[0].shape) == ("ok", first, (1, 5, 12, 8))


def test_a_custom_op_is_refused_with_a_cut_that_works(tmp_path):
    graph = Graph()
    inner = graph.op("TANH", graph.op("MUL", graph.input(signed((1, 6))), signed(6, 1)))
    graph.save(tmp_path / "a.tflite", graph.op("TransformLandmarks", inner, custom=b"1"))
    message = refusal("tflite2ncnn a.tflite")
    assert "(TransformLandmarks): it is a custom op" in message and f"--output-tensor t{inner}" in message
    assert json_of(f"tflite2ncnn a.tflite --output-tensor t{inner}")["status"] == "ok"


def test_the_check_finds_the_first_difference_to_anyones_conversion(tmp_path):
    source = small_net(tmp_path / "a.tflite")
    target = mconv.convert(source, "b.param", check=False).files[0]
    assert mconv.check(source, target).verdict == "equivalent"
    target.write_text(target.read_text().replace("6.00000000e+00", "1.00000000e+00"))
    check = mconv.check(source, target)
    assert check.verdict == "different" and check.first_difference


@TARGETS
def test_sizes_may_be_computed(name, tmp_path):
    graph, x = Graph(), signed((1, 7))
    given = graph.input(x, dynamic=(1,))
    shape = graph.op("SHAPE", given, options="Shape", outType=2, results=["int32"])
    length = graph.op("GATHER", shape, np.int32(1), options="Gather", results=["int32"])
    steps = graph.op("RANGE", np.int32(0), length, graph.op("RANK", given, results=["int32"]), results=["int32"])
    wide = graph.op("BROADCAST_TO", given, graph.op("BROADCAST_ARGS", shape, [1, 3, 1], results=["int32"]))
    outputs = [
        graph.op("GATHER", given, steps, options="Gather", axis=1),
        graph.op("SUB", graph.op("ZEROS_LIKE", given), wide),
    ]
    assert_like_litert(graph.save(tmp_path / "a.tflite", outputs), name, [signed((1, 10))])


def test_fp16_weights_stay_fp16(tmp_path):
    graph, x = Graph(), signed((1, 64))
    weights = graph.op("DEQUANTIZE", signed((96, 64), 1).astype("float16"))
    source = graph.save(
        tmp_path / "a.tflite", graph.op("FULLY_CONNECTED", graph.input(x), weights, None, options="FullyConnected")
    )
    assert assert_like_litert(source, "b.param", [x]).files[1].stat().st_size < 2.1 * 96 * 64


def test_sparse_weights_in_blocks(tmp_path):
    graph, x, kept = Graph(), signed((1, 8)), [[1], [], [0, 1]]

    def vector(values):
        return filled("Int32Vector", values=values)

    rows = filled(
        "DimensionMetadata", format=1, arraySegmentsType=1, arraySegments=vector([0, 1, 1, 3]),
        arrayIndicesType=1, arrayIndices=vector([at for row in kept for at in row]),
    )  # fmt: skip
    levels = [filled("DimensionMetadata", denseSize=3), rows, filled("DimensionMetadata", denseSize=4)]
    sparsity = filled("SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    weights = graph.op("DENSIFY", graph.constant(signed(12, 1), shape=(3, 8), sparsity=sparsity))
    y = graph.op("FULLY_CONNECTED", graph.input(x), weights, None, options="FullyConnected")
    assert_like_litert(graph.save(tmp_path / "a.tflite", y), "b.onnx", [x])


@TARGETS
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_model_stays_quantised_and_its_ports_keep_their_integers(dtype, name, tmp_path):
    source, x = quantized_net(tmp_path / "a.tflite", dtype)
    conversion, zero = mconv.convert(source, name), 128 * (dtype == "uint8")
    ports = [(round(port.scale, 6), port.zero_point) for port in (*conversion.inputs, *conversion.outputs)]
    assert (conversion.status, ports) == ("ok", [(0.02, zero - 20), (0.05, zero - 30)])
    assert name == "b.param" or conversion.inputs[0].dtype == conversion.outputs[0].dtype == dtype
    got, want = run_converted(conversion, [x])[0].astype(int), run_in_litert(source, [[x]])[0][0]
    assert np.ptp(want.astype(int)) > 100 and np.abs(got - want).max() <= 2 and (got != want).mean() < 0.05
    assert name == "b.onnx" or conversion.files[1].stat().st_size < 2 * 24 * 9 * 17


def test_a_wrong_zero_point_of_an_output_is_found(tmp_path):
    source, _ = quantized_net(tmp_path / "a.tflite", "int8")
    mconv.check(source, save_reference="a.npz")
    target = mconv.convert(source, "b.onnx", check=False).files[0]
    assert mconv.check("a.npz", target).verdict == "equivalent"
    other = source.read_bytes().replace(np.int64(-30).tobytes(), np.int64(-10).tobytes(), 1)
    (tmp_path / "c.tflite").write_bytes(other)
    assert mconv.check(tmp_path / "c.tflite", target).verdict == "different"


@TARGETS
def test_a_float_layer_beside_an_average_loads(name, tmp_path):
    graph, x = Graph(), whole((1, 6, 6, 4), -128, 128, "int8")
    given, settings = graph.input(x, scale=0.02), {"scale": 0.02, "dtype": "int8"}
    weights, bias = (
        graph.constant(whole((4, 1, 1, 4), -127, 128, "int8"), scale=0.005),
        graph.constant([0] * 4, scale=1e-4),
    )
    window = {"options": "Pool2D", "filterHeight": 3, "filterWidth": 3, "strideH": 3, "strideW": 3}
    outputs = [
        convolve(graph, given, weights, bias, results=[graph.tensor(**settings)]),
        graph.op("AVERAGE_POOL_2D", given, results=[graph.tensor(**settings)], **window),
    ]
    assert_like_litert(graph.save(tmp_path / "a.tflite", outputs), name, [x], 0.02)


@TARGETS
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quantisers_and_hybrid_layers(dtype, name, tmp_path):
    graph, x = Graph(), signed((1, 64))
    rounded = graph.op("QUANTIZE", graph.input(x), results=[graph.tensor(dtype, scale=0.02)])
    weights = graph.constant(whole((32, 64), -127, 128, "int8"), scale=0.01)
    y = graph.op("FULLY_CONNECTED", graph.op("DEQUANTIZE", rounded), weights, signed(32, 1), options="FullyConnected")
    assert_like_litert(graph.save(tmp_path / "a.tflite", y), name, [x], 0.01)


@TARGETS
@pytest.mark.parametrize(
    "settings", [{}, {"cellClip": 1.5}, {"is_coupled": True, "has_peepholes": True}, {"projected": 4}], ids=str
)
def test_a_fused_lstm(settings, name, tmp_path):
    source, arrays = lstm(tmp_path / "a.tflite", **settings)
    assert_like_litert(source, name, arrays)


def test_a_cell_that_cannot_reach_its_limit_leaves_one_layer(tmp_path):
    source, arrays = lstm(tmp_path / "a.tflite", steps=10, cellClip=10)
    assert kinds_in(assert_like_litert(source, "b.param", arrays)).count("LSTM") == 1


@TARGETS
def test_a_fused_rnn(name, tmp_path):
    graph, x = Graph(), signed((1, 6, 3))
    inputs = (
        graph.input(x),
        signed((4, 3), 1),
        signed((4, 4), 2) / 3,
        signed(4, 3),
        graph.tensor(shape=(1, 4), isVariable=True),
    )
    y = graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", *inputs, options="SequenceRNN", fusedActivationFunction=4)
    assert_like_litert(graph.save(tmp_path / "a.tflite", y), name, [x])


@TARGETS
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_variable_becomes_state_that_follows_litert(dtype, start, name, tmp_path):
    graph = Graph()
    first, kind = Graph(graph.model), {"scale": 0.5, "zero_point": -7} if dtype == "int8" else {}
    steps = [[whole((1, 4), -50, 50, dtype, seed)] for seed in range(100)]

    def handle(graph):
        return graph.op("VAR_HANDLE", options="VarHandle", container="", sharedName="window", results=["resource"])

    initial = first.constant(np.full((1, 8), start + kind.get("zero_point", 0), dtype), **kind)
    first.op("ASSIGN_VARIABLE", handle(first), initial, results=[])
    graph.op("CALL_ONCE", options="CallOnce", initSubgraphIndex=first.end([]), results=[])
    variable, (stored, joined, kept) = handle(graph), (graph.tensor(dtype, (1, size), **kind) for size in (8, 12, 8))
    graph.op("READ_VARIABLE", variable, results=[stored])
    graph.op(
        "CONCATENATION", stored, graph.input(steps[0][0], **kind), options="Concatenation", axis=1, results=[joined]
    )
    graph.op("ASSIGN_VARIABLE", variable, graph.op("SLICE", joined, [0, 4], [1, 8], results=[kept]), results=[])
    source = graph.save(tmp_path / "a.tflite", joined)
    conversion = mconv.convert(source, name)
    assert (conversion.status, conversion.state[0].input) == ("ok", "window")
    state = [np.zeros(each.initial_shape, each.dtype) for each in conversion.state]
    for arrays, wanted in zip(steps, run_in_litert(source, steps)):
        got, *state = run_converted(conversion, [*arrays, *state])
        assert_close(got, wanted[0])


@TARGETS
def test_loops_and_branches(name, tmp_path):
    graph, x = Graph(), signed((1, 5))
    test, body, then, other = (Graph(graph.model) for _ in range(4))
    count, _ = test.input(np.int32(0)), test.input(x)
    test.end(test.op("LESS", count, np.int32(3), results=["bool"]))
    count, value = body.input(np.int32(0)), body.input(x)
    body.end(
        [body.op("ADD", count, np.int32(1), results=["int32"]), body.op("SIN", body.op("MUL", value, signed(5, 1)))]
    )
    branches = {
        "thenSubgraphIndex": then.end(then.op("NEG", then.input(x))),
        "elseSubgraphIndex": other.end(other.op("EXP", other.input(x))),
    }
    loop = {"condSubgraphIndex": test.index, "bodySubgraphIndex": body.index, "results": ["int32", "float32"]}
    _, y = graph.op("WHILE", np.int32(0), graph.input(x), options="While", **loop)
    is_positive = graph.op("GREATER", graph.op("SUM", y, [0, 1], options="Reducer"), np.float32(0), results=["bool"])
    source = graph.save(tmp_path / "a.tflite", graph.op("IF", is_positive, y, options="If", **branches))
    assert_like_litert(source, name, [x])


def test_a_composite_op_is_its_graph(tmp_path):
    graph, x = Graph(), signed((1, 5))
    inner = Graph(graph.model)
    index = inner.end(inner.op("TANH", inner.input(x)))
    y = graph.op("STABLEHLO_COMPOSITE", graph.input(x))
    op = graph.graph.operators[-1]
    op.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    op.builtinOptions2 = filled(
        "StableHLOCompositeOptions", name="own", decompositionSubgraphIndex=index, compositeAttributes=[0]
    )
    assert_like_litert(graph.save(tmp_path / "a.tflite", y), "b.param", [x])
