"""Writes small TFLite files with LiteRT's schema, and runs them in LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

from helpers.runtimes import signed, whole

ANCHORS = 60
DETECTION_OPTIONS = {
    "max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.4,
    "y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0,
}  # fmt: skip


def filled(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


class Graph:
    """Its methods give the numbers of tensors. LiteRT works out the shapes of results, unless they are stated."""

    def __init__(self, model=None):
        self.model = model or filled("Model", version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.graph = filled("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)

    def tensor(self, dtype="float32", shape=(), scale=None, zero_point=0, axis=0, **fields):
        if scale is not None:
            scales = np.ravel(scale).tolist()
            fields["quantization"] = filled(
                "QuantizationParameters", scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        name, kind = f"t{len(self.graph.tensors)}", getattr(schema.TensorType, dtype.upper())
        self.graph.tensors.append(filled("Tensor", name=name, type=kind, shape=[*shape], **fields))
        return len(self.graph.tensors) - 1

    def input(self, array, dynamic=(), **settings):
        signature = [-1 if axis in dynamic else size for axis, size in enumerate(array.shape)]
        self.graph.inputs.append(self.tensor(array.dtype.name, array.shape, shapeSignature=signature, **settings))
        return self.graph.inputs[-1]

    def constant(self, values, shape=None, **settings):
        """A list holds int32."""
        values = np.asarray(values, "int32" if isinstance(values, list) else None)
        self.model.buffers.append(filled("Buffer", data=np.frombuffer(values.tobytes(), "uint8")))
        return self.tensor(values.dtype.name, shape or values.shape, buffer=len(self.model.buffers) - 1, **settings)

    def op(self, kind, *inputs, options="", results=None, custom=None, **fields):
        """An input is a tensor's number, None, or a constant. `options` names the table that gets the `fields`."""
        code = schema.BuiltinOperator.CUSTOM if custom else getattr(schema.BuiltinOperator, kind)
        stated = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "customCode": kind if custom else None}
        self.model.operatorCodes.append(filled("OperatorCode", version=1 + (kind == "BROADCAST_TO"), **stated))
        numbers = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        results = [self.tensor()] if results is None else results
        results = [self.tensor(each) if isinstance(each, str) else each for each in results]
        op = filled("Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=numbers, outputs=results)
        if options:
            op.builtinOptions = filled(f"{options}Options", **fields)
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        op.customOptions = custom and np.frombuffer(custom, "uint8")
        self.graph.operators.append(op)
        return results[0] if len(results) == 1 else results

    def end(self, outputs):
        self.graph.outputs = outputs if isinstance(outputs, list) else [outputs]
        return self.index

    def save(self, path, outputs):
        self.end(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def run_in_litert(path, steps, with_delegate=False):
    """The outputs for each step's inputs, in one interpreter."""
    resolver = OpResolverType.AUTO if with_delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter, results = Interpreter(str(path), experimental_op_resolver_type=resolver), []
    for port, array in zip(interpreter.get_input_details(), steps[0], strict=True):
        interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    for arrays in steps:
        for port, array in zip(interpreter.get_input_details(), arrays):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return results


def convolve(graph, x, weights, bias, kind="CONV_2D", **fields):
    options = "Conv2D" if kind == "CONV_2D" else "DepthwiseConv2D"
    return graph.op(kind, x, weights, bias, options=options, **{"strideH": 1, "strideW": 1} | fields)


def small_net(path, dynamic=()):
    """Channels last, with a skip connection. Its input is (1, 9, 12, 3)."""
    rng, graph = np.random.default_rng(0), Graph()
    filters, bias, each = (rng.uniform(-1, 1, shape).astype("float32") for shape in ((8, 3, 3, 3), 8, (1, 3, 3, 8)))
    x = convolve(graph, graph.input(np.zeros((1, 9, 12, 3), "float32"), dynamic), filters, bias, strideH=2)
    y = convolve(graph, x, each, bias, "DEPTHWISE_CONV_2D", depthMultiplier=1, fusedActivationFunction=3)
    y = graph.op("PAD", graph.op("ADD", x, y), [[0, 0], [1, 0], [0, 1], [0, 0]])
    pool = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    return graph.save(path, graph.op("MAX_POOL_2D", y, options="Pool2D", **pool))


def quantized_net(path, dtype):
    """Old models are uint8 with a zero point in their weights, and later ones int8 with a scale for each channel."""
    graph, zero = Graph(), 128 * (dtype == "uint8")
    x = graph.input(np.zeros((1, 10, 12, 16), dtype), scale=0.02, zero_point=zero - 20)
    for seed, (kind, shape, axis) in enumerate(
        [("CONV_2D", (24, 3, 3, 16), 0), ("DEPTHWISE_CONV_2D", (1, 3, 3, 24), 3)]
    ):
        scales = signed(24, seed, 0.5e-3, 1e-3) * 4**seed if dtype == "int8" else np.float32(1e-3 * 4**seed)
        weights = whole(shape, zero - 127, zero + 128, dtype, seed)
        weights = graph.constant(weights, scale=scales, zero_point=110 * bool(zero), axis=axis)
        bias = graph.constant(whole(24, -3000, 3000), scale=scales * (0.05 if seed else 0.02))
        result = graph.tensor(dtype, scale=0.05, zero_point=zero - 30)
        x = convolve(graph, x, weights, bias, kind, results=[result], **{"depthMultiplier": 1} if seed else {})
    return graph.save(path, x), whole((1, 10, 12, 16), zero - 128, zero + 128, dtype)


def lstm(path, steps=14, is_coupled=False, has_peepholes=False, projected=0, **fields):
    graph, x, seeds = Graph(), signed((1, steps, 3)), iter(range(1, 99))

    def gates(shape, count=4, shift=0):
        return [None if is_coupled and not at else signed(shape, next(seeds), -1, 1) + shift for at in range(count)]

    states = [graph.tensor(shape=(1, size), isVariable=True) for size in (projected or 5, 5)]
    peepholes = gates(5, 3) if has_peepholes else [None] * 3
    inputs = [*gates((5, 3)), *gates((5, projected or 5)), *peepholes, *gates(5, shift=np.float32(2))]
    inputs += [signed((projected, 5), 7) if projected else None, None, *states, *[None] * 4]
    kind, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    y = graph.op(kind, graph.input(x), *inputs, options=options, fusedActivationFunction=4, **fields)
    return graph.save(path, y), [x]


def detector(path, **options):
    graph, arrays = Graph(), [signed((1, ANCHORS, 4)), signed((1, ANCHORS, 4), 1)]
    anchors = np.hstack([signed((ANCHORS, 2), 2, 0.2, 0.8), signed((ANCHORS, 2), 3, 0.2, 0.5)])
    offsets, scores = graph.input(arrays[0]), graph.op("LOGISTIC", graph.input(arrays[1]))
    custom = bytes(flexbuffers.Dumps(DETECTION_OPTIONS | options))
    outputs = graph.op("TFLite_Detection_PostProcess", offsets, scores, anchors, custom=custom, results=["float32"] * 4)
    return graph.save(path, outputs), arrays
