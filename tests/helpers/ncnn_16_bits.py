"""A script that runs ncnn models in 16 bits. A wrong feature mask crashes ncnn, so it needs a process of its own.

It takes "bf16", "vulkan" or "default", and a pickle of jobs, which it replaces with their results.
"""

import os
import pickle
import sys
from pathlib import Path

import ncnn
import numpy as np

NO_DEVICE = 77


def run(mode, path, inputs, output):
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute, net.opt.use_bf16_storage = 1, mode == "vulkan", mode == "bf16"
    assert net.load_param(path) == 0 and net.load_model(path.removesuffix("param") + "bin") == 0
    if mode == "vulkan" and not (net.opt.use_vulkan_compute and net.opt.use_fp16_arithmetic):
        os._exit(NO_DEVICE)
    with net.create_extractor() as extractor:
        for name, (values, dtype) in inputs.items():
            array = np.array(values, dtype)
            extractor.input(name, ncnn.Mat(array).clone())
        status, result = extractor.extract(output)
        assert status == 0
        return np.array(result).tolist()


if __name__ == "__main__":
    file = Path(sys.argv[2])
    file.write_bytes(pickle.dumps([run(sys.argv[1], *job) for job in pickle.loads(file.read_bytes())]))
    os._exit(0)  # Vulkan's tear-down may crash
