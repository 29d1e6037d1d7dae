"""Builds quantised IR models as NNCF writes them, and looks at what they become."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import ncnn
import numpy as np
import onnx
import onnxruntime
from openvino import Core
from openvino import opset13 as ops

from helpers.ir_models import const
from helpers.runtimes import signed, whole
from mconv.converters.ncnn.param import read_net

_CORE = Core()


def rounded(x, step, zero_point=0, name=None):
    """A FakeQuantize of 256 levels. A list of steps has one for each channel."""
    step = np.reshape(step, (1, -1, 1, 1)) if np.ndim(step) else step
    ends = [const(np.float32((level - zero_point) * step)) for level in (0, 255)]
    return ops.fake_quantize(x, *ends, *ends, 256, name=name)


def dequantized(levels, axis=0, zero_points=0):
    """Weights with a step for each row, which keep the results about as large as the inputs."""
    shape = [size if at == axis else 1 for at, size in enumerate(levels.shape)]
    steps = signed(shape, 3, 0.5, 1.5) / np.float32(74 * np.sqrt(levels.size / levels.shape[axis]))
    floats = ops.convert(ops.constant(levels), "f32")
    if np.any(zero_points):
        floats = ops.subtract(floats, const(np.reshape(zero_points, shape), "float32"))
    return ops.multiply(floats, const(steps))


def levels(*shape):
    return whole(shape, -128, 128, "int8", seed=sum(shape))


def convolved(x, outputs, kernel=(3, 3), strides=(1, 1), pads=((1, 1), (1, 1)), weights=None, name=None):
    """A convolution with a bias. `pads` are those before and those after."""
    inputs = x.get_output_partial_shape(0)[1].get_length()
    weights = weights or dequantized(levels(outputs, inputs, *kernel))
    y = ops.convolution(x, weights, strides, *pads, [1] * len(kernel), name=name)
    return ops.add(y, const(signed((1, outputs, *[1] * len(kernel)), outputs, -0.3, 0.3)))


def depthwise(x):
    weights = dequantized(levels(x.get_output_partial_shape(0)[1].get_length(), 1, 1, 3, 3))
    return ops.group_convolution(x, weights, [1, 1], [1, 1], [1, 1], [1, 1])


def error_of(got, want):
    """The root mean square, as a share of the result's."""
    return np.linalg.norm(got.ravel() - want.ravel()) / np.linalg.norm(want)


def ncnn_layers(conversion, kind="Convolution"):
    return [layer for layer in read_net(conversion.files[0]).layers if layer.kind == kind]


def as_users_run_ncnn(path, x):
    """With ncnn's default options. The check turns Winograd's method off."""
    net = ncnn.Net()
    assert net.load_param(str(path)) == net.load_model(str(path.with_suffix(".bin"))) == 0
    with net.create_extractor() as extractor:
        extractor.input(net.input_names()[0], ncnn.Mat(x).clone())
        return np.array(extractor.extract(net.output_names()[0])[1])


def as_users_run_onnx(path, x):
    """The result with onnxruntime's optimisations, and how often each op occurs after them."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized.onnx", 3
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    counts = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    return session.run(None, {session.get_inputs()[0].name: x})[0], counts


_WITHOUT_VNNI = """
import pickle, sys
from helpers.quantized_models import as_users_run_ir
with open(sys.argv[1], "rb") as jobs, open(sys.argv[2], "wb") as results:
    pickle.dump([as_users_run_ir(*job) for job in pickle.load(jobs)], results)
"""


def as_users_run_ir(path, x):
    """The result with OpenVINO's int8 transformations, and how many products have int8 kernels then."""
    compiled = _CORE.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    layers = [layer.get_rt_info() for layer in compiled.get_runtime_model().get_ops()]
    kinds = [layer["layerType"].astype(str) for layer in layers if layer["runtimePrecision"].astype(str)[1:] == "8"]
    return compiled(x)[0], sum(kind in ("Convolution", "Deconvolution", "FullyConnected", "MatMul") for kind in kinds)


def without_vnni(jobs):
    """`as_users_run_ir` for each path and input, on the kernels for AVX2. A process chooses its kernels only once."""
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "jobs"), Path(folder, "results")
        given.write_bytes(pickle.dumps(jobs))
        environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", _WITHOUT_VNNI, given, results], env=environment, check=True)
        return pickle.loads(results.read_bytes())
