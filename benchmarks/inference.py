"""Runs models in their runtimes, with the settings that an application gets.

Usage: python inference.py SHAPES.json SECONDS MODEL...

Prints each model's best time for one run, as JSON. With 0 seconds, each is loaded and run once.
"""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(path: str, arrays: list[np.ndarray], threads: int = 0) -> Callable[[], object]:
    """For ncnn, the arrays are blobs. With 0 threads, the runtime chooses their number."""
    if path.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or an idle session would slow its rival
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, {port.name: array for port, array in zip(session.get_inputs(), arrays)})
    if path.endswith(".xml"):
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}  # some CPUs default to bf16
        compiled = openvino.Core().compile_model(path, "CPU", settings)
        return lambda: compiled(arrays)
    if path.endswith(".pt"):
        import torch

        torch.set_num_threads(threads or torch.get_num_threads())
        torch.set_grad_enabled(False)
        module = torch.jit.load(path)
        return lambda: module(*map(torch.from_numpy, arrays))
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads or net.opt.num_threads
    if net.load_param(path) or net.load_model(path.removesuffix(".param") + ".bin"):
        sys.exit(f"{path} does not load")

    def run() -> None:
        extractor = net.create_extractor()
        for name, blob in zip(net.input_names(), arrays):
            extractor.input(name, ncnn.Mat(blob).clone())
        if any(extractor.extract(name)[0] for name in net.output_names()):
            sys.exit(f"{path} does not run")

    return run


def best_times(runs: list[Callable[[], object]], seconds: float) -> list[float]:
    """The models take turns."""
    times, end = [[] for _ in runs], time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < end or (seconds and len(times[0]) < 5):
        for run, own in zip(runs, times):
            began = time.perf_counter()
            run()
            own.append(time.perf_counter() - began)
    return [*map(min, times)]


if __name__ == "__main__":
    PORTS = json.loads(sys.argv[1])
    INDEXES = ["int" in port["dtype"] and "mask" not in port["name"] for port in PORTS]
    inputs = [np.random.default_rng(0).uniform(1, 2, port["shape"]).astype(port["dtype"]) for port in PORTS]
    blobs = [array[0].astype("int32" if is_index else "float32") for array, is_index in zip(inputs, INDEXES)]
    loaded = [load(path, blobs if path.endswith(".param") else inputs) for path in sys.argv[3:]]
    print(json.dumps(best_times(loaded, float(sys.argv[2]))))
