"""The parsers as functions of bytes, each with valid files to start from. Any error but mconv's own is a finding."""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from openvino import opset13 as ops

import mconv
from helpers import ir_models, ncnn_models, onnx_models, tflite_models
from helpers.runtimes import signed
from mconv.converters.dispatch import open_reader, prepare_writer, read_graph
from mconv.converters.ncnn.expressions import evaluate
from mconv.converters.ncnn.param import read_net
from mconv.converters.pipeline import json_form, read_pipeline, write_pipeline
from mconv.converters.profile import Profile
from mconv.converters.registry import FORMATS
from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes
from mconv.schemas.ncnn_layers import NAMES_BY_NUMBER
from mconv.support.selection import Selection

_NCNN_LAYERS = [
    "Pooling 0=1 1=3 2=2 3=1", "Deconvolution 0=2 1=2 3=2 6=32", "InnerProduct 0=3 1=1 2=360", "Softmax 0=1 1=1",
    'Reshape 6="*(0w,0h),0c"', "Crop -23309=1,1 -23310=1,3 -23311=1,0", "Interp 0=2 1=2.0 2=1.5", "Padding 0=1 2=2 4=2",
    "Permute 0=3", "Reduction 0=3 1=0 -23303=1,1 4=1 5=1", "GroupNorm 0=2 1=4", "PixelShuffle 0=2", "Tile 0=1 1=2",
    "PReLU 0=4", "ShuffleChannel 0=2", "BatchNorm 0=4", "Convolution 0=2 1=1 6=8 8=1", "LRN 1=3",
]  # fmt: skip
_IR_MODELS = [
    ir_models.small_net,
    lambda x: ops.reshape(ops.transpose(x, [0, 2, 1, 3]), [0, -1], True),
    lambda x: ops.concat(
        ops.split(ops.max_pool(x, [2, 2], [1, 1], [0, 0], [1, 1], [3, 3]).output(0), 1, 3).outputs(), 2
    ),
    lambda x: ops.softmax(ops.matmul(x, ir_models.weights(6, 2), False, False), -1),
    lambda x: ops.interpolate(ops.pad(x, [0, 0, 1, 0], [0, 0, 0, 2], "edge"), [4, 9], "linear", "sizes", axes=[2, 3]),
    lambda x: ops.broadcast(ops.reduce_mean(x, [1], True), ops.shape_of(x)),
]
_ONNX_BODIES = [
    "y = MatMul(x, w)",
    "c = Constant<value = int64[2] {0, -1}>() t = Transpose<perm=[1,0]>(x) y = Reshape(t, c)",
    "s = ReduceSum<keepdims=0>(x) b = Cast<to=9>(s) "
    "y = If<then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (n) { n = Neg(x) }>(b)",
]
_DESCRIPTOR = "1 0.5 a.bin\nseg.vdnn s.bin data out\n512 640 2\nnight_enc.xml in0 out0\nnight_dec.param in0 in1 out0\n"
_FORMULAS = ["*(0w,0h),1c", "-1,//(0h,2),max(1w,3)", "floor(/(+(0w,1),2.5)),pow(1w,2)", "lshift(1c,2),ceil(sqrt(1h))"]


@dataclass(frozen=True)
class Parser:
    seeds: Callable[[Path], list[bytes]]
    read: Callable[[Path, bytes], object]

    def feed(self, folder, data):
        """`folder` is the one that `seeds` has filled."""
        with suppress(mconv.MconvError):
            self.read(folder, data)


def _written(path, data):
    path.write_bytes(data)
    return path


def _lower(path, source_format, target, weightless=False):
    profile = Profile(target, source_format=source_format)
    graph = read_graph(open_reader(path, FORMATS[source_format], Selection(), weightless), profile)
    run_passes(graph, pass_lists.OPTIMIZE)
    return prepare_writer(graph, profile)


def _params(folder):
    nets = [["Input in0 0 1 in0 0=5 1=6 2=4", ncnn_models.one_layer(layer, 1)[1]] for layer in _NCNN_LAYERS]
    return [ncnn_models.write_graph(folder / "m.param", net).read_bytes() for net in (ncnn_models.SMALL_NET, *nets)]


def _as_binary(path):
    layers, words = read_net(path).layers, []
    blobs = [blob for layer in layers for blob in layer.outputs]
    for layer in layers:
        words += [NAMES_BY_NUMBER.index(layer.kind), len(layer.inputs), len(layer.outputs)]
        words += map(blobs.index, layer.inputs + layer.outputs)
        for key, value in layer.written.items():
            if isinstance(value, str):
                words += [
                    -23400 - key,
                    len(value),
                    *np.frombuffer(value.encode().ljust(math.ceil(len(value) / 4) * 4), "<i4"),
                ]
            else:
                words += [-23300 - key, len(value), *value] if isinstance(value, list) else [key, value]
        words.append(-233)
    words = [7767517, len(layers), len(blobs), *words]
    return b"".join(struct.pack("<f" if isinstance(word, float) else "<i", word) for word in words)


def _read_param(folder, data):
    _lower(_written(folder / "m.param", data), "ncnn", "onnx", weightless=True)


def _weights(folder):
    path = ncnn_models.with_weights(folder, ncnn_models.SMALL_NET, "w")
    halved = mconv.convert(path, folder / "half.param", precision="fp16", check=False)
    as_table = b"\1\0\0\0" + signed(256).tobytes() + bytes(range(216))
    plain = path.with_suffix(".bin").read_bytes()
    return [plain, halved.files[1].read_bytes(), as_table + plain[4 + 216 * 4 :]]


def _read_weights(folder, data):
    _lower(_written(folder / "w.bin", data).with_suffix(".param"), "ncnn", "ir").save(folder / "out.xml")


def _irs(folder):
    """Each is its number, which picks the weights, and then its XML."""
    paths = [ir_models.save(folder / f"{at}.xml", build, [(1, 3, -1, 6)]) for at, build in enumerate(_IR_MODELS)]
    return [bytes([at]) + b" ".join(path.read_bytes().split()) for at, path in enumerate(paths)]


def _read_ir(folder, data):
    _lower(_written(folder / f"{sum(data[:1]) % len(_IR_MODELS)}.xml", data[1:]), "ir", "ncnn")


def _onnx_files(folder):
    path, inputs = folder / "m.onnx", {"x": signed((2, 36))}
    weights = [{"w": (36, 30)} if "w)" in body else {} for body in _ONNX_BODIES]  # large enough to be left on disk
    models = [
        onnx_models.write_model(path, inputs, body, **own).read_bytes() for body, own in zip(_ONNX_BODIES, weights)
    ]
    return [*models, onnx_models.classifier(path).read_bytes()]


def _read_onnx(folder, data):
    if data:  # an empty file never gets as far
        _lower(_written(folder / "m.onnx", data), "onnx", "ncnn")


def _tflite_files(folder):
    path = folder / "m.tflite"
    nets = [tflite_models.small_net(path, (1,)).read_bytes(), tflite_models.lstm(path, 3)[0].read_bytes()]
    return [
        *nets,
        tflite_models.quantized_net(path, "int8")[0].read_bytes(),
        tflite_models.detector(path, nms_score_threshold=0.5)[0].read_bytes(),
    ]


def _read_tflite(folder, data):
    if data:
        _lower(_written(folder / "m.tflite", data), "tflite", "ncnn")


def _descriptors(folder):
    tokens = _written(folder / "p.txt", _DESCRIPTOR.encode())
    return [_DESCRIPTOR.encode(), json_form.format_pipeline(read_pipeline(tokens)).encode()]


def _read_descriptor(folder, data):
    pipeline = read_pipeline(_written(folder / "p.txt", data))
    for as_json in (True, False):
        write_pipeline(pipeline, folder / "again.txt", as_json)


def _read_formula(folder, data):
    with suppress(Unsupported):
        evaluate(Builder(Graph()), data.decode(errors="replace"), [(3, dims.symbol("H"), dims.symbol("W")), (4, 5, 6)])


PARSERS = {
    "param": Parser(_params, _read_param),
    "binary-param": Parser(
        lambda at: [_as_binary(_written(at / "m.param", text)) for text in _params(at)], _read_param
    ),
    "weights": Parser(_weights, _read_weights),
    "ir": Parser(_irs, _read_ir),
    "onnx": Parser(_onnx_files, _read_onnx),
    "tflite": Parser(_tflite_files, _read_tflite),
    "descriptor": Parser(_descriptors, _read_descriptor),
    "formula": Parser(lambda folder: [*map(str.encode, _FORMULAS)], _read_formula),
}
