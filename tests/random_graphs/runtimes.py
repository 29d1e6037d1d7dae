"""Loads a model file in its runtime, in fp32. A loader returns a function that runs it."""

from functools import cache

import ncnn
import numpy as np
import onnxruntime
import openvino

onnxruntime.set_default_logger_severity(4)
_core = cache(openvino.Core)


def onnxruntime_model(model, optimize=False):
    """`model` is a path or bytes. Without `optimize`, each node runs as it stands."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def openvino_model(model, **settings):
    """`model` is a path, or a model of OpenVINO's."""
    # With INFERENCE_NUM_THREADS=1, a process that loads many models crashes in one of a few hundred.
    settings |= {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = _core().compile_model(model, "CPU", settings).create_infer_request()

    def run(arrays):
        request.infer([np.array(array, order="C") for array in arrays])
        return [np.array(tensor.data) for tensor in request.output_tensors]

    return run


def openvino_reference(path):
    """With its inputs as constants, OpenVINO folds what it can of a model, by plain implementations of the ops."""

    def run(arrays):
        model = _core().read_model(path)
        for port, array in zip(model.inputs, arrays, strict=True):
            for user in port.get_target_inputs():
                user.replace_source_output(openvino.op.Constant(array).output(0))
        return openvino_model(openvino.Model(model.get_results(), []))([])

    return run


def save_as_ir(source, path):
    """By OpenVINO's own front end."""
    openvino.save_model(_core().read_model(source), path, compress_to_fp16=False)


def ncnn_model(path, inputs, outputs, packing=True):
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_packing_layout = 1, packing
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError("ncnn does not load it")

    def run(arrays):
        results = []
        with net.create_extractor() as extractor:
            for name, array in zip(inputs, arrays, strict=True):
                held = np.ascontiguousarray(array)  # a Mat only borrows it
                extractor.input(name, ncnn.Mat(held).clone())
            for name in outputs:
                code, mat = extractor.extract(name)
                if code or mat.empty():
                    raise RuntimeError(f"ncnn computes no {name}: {code}")
                results.append(np.array(mat))
        return results

    return run
