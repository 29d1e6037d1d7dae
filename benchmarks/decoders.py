"""Time and size of converted decoders, as ratios to their source.

Usage: python benchmarks/decoders.py MODEL...

Each file generates with the loop that `mconv inspect --snippet python` prints, so with its runtime's defaults, on
one core. The time is the least CPU time of that loop in five runs: a prompt of 3 tokens, and 7 steps.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import onnxruntime

import mconv

RUNS = 5
TARGETS = (
    ("ncnn", ".param", "fast"),
    ("ncnn", ".param", "exact"),
    ("ONNX", ".onnx", "fast"),
    ("ONNX", ".onnx", "exact"),
)


def use_one_core():
    """ncnn and onnxruntime count the machine's cores, and their idle threads would spin."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["OMP_THREAD_LIMIT"] = "1"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession = partial(onnxruntime.InferenceSession, sess_options=options)


def loop_seconds(path):
    use_one_core()
    code = mconv.inspect(path, snippet="python").snippet
    start = min(at for word in ("\nstate = ", "\ntokens = ") if (at := code.find(word)) >= 0)
    names, times = {"print": lambda *_: None}, []
    exec(code[:start], names)
    for _ in range(RUNS):
        if "request" in names:
            names["request"].reset_state()
        began = time.process_time()
        exec(code[start:], names)
        times.append(time.process_time() - began)
    return min(times)


def measured(files):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(loop_seconds, files[0]).result(), sum(path.stat().st_size for path in files)


def main(models):
    print("| Source |", " | ".join(f"{name}, {choice}" for name, _, choice in TARGETS), "|")
    print("|---" * (1 + len(TARGETS)) + "|")
    for model in models:
        seconds, size = measured([model, *([model.with_suffix(".bin")] if model.suffix == ".xml" else [])])
        cells, is_compressed = [], False
        for _, suffix, choice in TARGETS:
            if choice == "exact" and not is_compressed:
                cells.append("the same")
                continue
            with tempfile.TemporaryDirectory() as folder:
                result = mconv.convert(model, Path(folder, f"out{suffix}"), compressed_weights=choice, check=False)
                is_compressed = any("--compressed-weights" in note for note in result.notes)
                own_seconds, own_size = measured(result.files)
            cells.append(f"{own_seconds / seconds:.2f} and {own_size / size:.2f}")
        print(f"| {model.parent.name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
