"""A script that runs ncnn models in fp32 with whichever ncnn is first on the path, each in a process of its own.

It takes a pickle of jobs, which it replaces with their results. That of a model which fails is None.
"""

import os
import pickle
import sys
from pathlib import Path

import ncnn
import numpy as np


def run(path, inputs, outputs):
    net = ncnn.Net()
    net.opt.num_threads = 1
    for option in ("use_vulkan_compute", "use_fp16_packed", "use_fp16_storage", "use_winograd_convolution"):
        setattr(net.opt, option, False)
    assert net.load_param(path) == 0 and net.load_model(path.removesuffix("param") + "bin") == 0
    extractor, results = net.create_extractor(), []
    for name, array in inputs.items():
        extractor.input(name, ncnn.Mat(array).clone())
    for name in outputs:
        status, result = extractor.extract(name)
        assert status == 0 and not result.empty()
        results.append(np.array(result))
    return results


def run_apart(job, file):
    file.unlink(missing_ok=True)
    if not os.fork():
        try:
            file.write_bytes(pickle.dumps(run(*job)))
        finally:
            os._exit(0)
    os.wait()
    return pickle.loads(file.read_bytes()) if file.exists() else None


if __name__ == "__main__":
    jobs = Path(sys.argv[1])
    results = [run_apart(job, jobs.with_suffix(".result")) for job in pickle.loads(jobs.read_bytes())]
    jobs.write_bytes(pickle.dumps((ncnn.__version__, results)))
