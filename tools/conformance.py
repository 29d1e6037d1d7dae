"""Runs ONNX's own node tests through every target, and counts how many pass, are refused and are wrong.

Usage: python tools/conformance.py [-k PATTERN] [--target FORMAT] [--float32] [-v]

A case is first converted as it is. If that is refused, it is converted again with all inputs but the
first frozen into weights. "departs" counts results that differ from the expected data just as
onnxruntime's own do for the source. "not finite" counts those that differ for inputs with NaN or
infinity, which the kernels of OpenVINO and ncnn do not keep. "random" counts cases with a random op,
of whose results only the sizes can be compared.
"""

import argparse
import itertools
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import mconv

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.runtimes import run, run_converted

SUFFIXES = {"ONNX": ".onnx", "IR": ".xml", "ncnn": ".param"}
VERDICTS = ("pass", "pass frozen", "departs", "not finite", "random", "refused", "wrong")
RANDOM_OPS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
MAX_FLOAT = np.finfo("float32").max
CACHE = Path(__file__).parents[1] / "build" / f"node-tests-{onnx.__version__}.pickle"


def load_cases():
    """Name, model, inputs and outputs of each case. Generating them takes a while."""
    if not CACHE.exists():
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            cases = [
                (case.name, case.model.SerializeToString(), *case.data_sets[0])
                for case in load_model_tests(kind="node")
            ]
        CACHE.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=CACHE.parent, delete=False) as file:
            pickle.dump(cases, file)
        Path(file.name).replace(CACHE)
    return pickle.loads(CACHE.read_bytes())


def is_all_float32(case):
    graph = onnx.load_from_string(case[1]).graph
    return all(info.type.tensor_type.elem_type == TensorProto.FLOAT for info in (*graph.input, *graph.output))


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)


def frozen(model, inputs):
    copy = onnx.load_from_string(model.SerializeToString())
    copy.graph.initializer.extend(
        numpy_helper.from_array(as_array(item), info.name) for info, item in zip(model.graph.input[1:], inputs[1:])
    )
    del copy.graph.input[1:]
    return copy


def agrees(got, want):
    if np.squeeze(got).shape != np.squeeze(want).shape and not (want.ndim > 4 and got.size == want.size):
        return False
    a, b = want.astype("float64").ravel(), got.astype("float64").ravel()
    if want.dtype.kind in "iub":
        return np.array_equal(a, b)
    b = np.where(np.isinf(a) & (b * np.sign(a) >= MAX_FLOAT), a, b)  # the largest float stands for infinity
    scale = np.abs(a[np.abs(a) < 1e30]).max(initial=0)
    return np.allclose(
        b, a, rtol=0 if scale else 1e-3, atol=(1e-2 if want.dtype == "float16" else 1e-3) * scale + 1e-7, equal_nan=True
    )


def judge(case, target_format):
    """A verdict and its reason."""
    _, data, inputs, outputs = case
    model, reason = onnx.load_from_string(data), ""
    can_freeze = len(inputs) > 1 and all(info.type.HasField("tensor_type") for info in model.graph.input)
    attempts = ["pass", "pass frozen"] if can_freeze else ["pass"]
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name, "source.onnx"), Path(name, f"target{SUFFIXES[target_format]}")
        for verdict in attempts:
            onnx.save(model if verdict == "pass" else frozen(model, inputs), source)
            try:
                conversion = mconv.convert(source, target, check=False)
            except mconv.ModelError as error:
                reason = str(error.obstacles[0] if error.obstacles else error.message)
                continue
            except Exception as error:
                return "wrong", f"mconv crashes: {error!r}"
            arrays = [as_array(item) for item in (inputs if verdict == "pass" else inputs[:1])][
                : len(conversion.inputs)
            ]
            arrays += [np.full(port.shape, 0.5, "float32") for port in conversion.inputs[len(arrays) :]]  # the noise
            try:
                results = run_converted(conversion, arrays)
            except Exception as error:
                return "wrong", f"does not run: {' '.join(str(error).split())[-200:]}"
            if any(node.op_type in RANDOM_OPS for node in model.graph.node):
                has_sizes = all(got.size == as_array(want).size for got, want in zip(results, outputs))
                return ("random", "") if has_sizes else ("wrong", "differs in size")
            if all(map(agrees, results, map(as_array, outputs))):
                return verdict, ""
            if _matches_source_runtime(source, arrays, results):
                return "departs", ""
            if not all(np.isfinite(as_array(item)).all() for item in inputs):
                return "not finite", ""
            return "wrong", "differs"
    return "refused", reason


def _matches_source_runtime(source, arrays, results):
    graph = onnx.load(source).graph
    ports = [mconv.Port(info.name, None, array.dtype.name) for info, array in zip(graph.input, arrays)]
    try:
        return all(map(agrees, results, run(source, arrays, ports, [info.name for info in graph.output])))
    except Exception:
        return False


def judge_many(jobs):
    return [judge(*job) for job in jobs]


def judge_in_child(jobs):
    """A runtime may crash. The jobs are then halved until it is clear on which."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(judge_many, jobs).result()
    except BrokenProcessPool:
        half = len(jobs) // 2
        return judge_in_child(jobs[:half]) + judge_in_child(jobs[half:]) if half else [("wrong", "the runtime crashes")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="regular expression on the names of cases")
    parser.add_argument("--target", choices=SUFFIXES, help="only this target")
    parser.add_argument("--float32", action="store_true", help="only the cases whose tensors are all float32")
    parser.add_argument("-v", action="store_true", help="also list the refusals")
    options = parser.parse_args()
    cases = [case for case in load_cases() if re.search(options.k, case[0])]
    if options.float32:
        cases = list(filter(is_all_float32, cases))
    targets = [options.target] if options.target else list(SUFFIXES)
    counts = {(group, target): Counter() for group in ("all", "float32") for target in targets}
    jobs = [(case, target) for case in cases for target in targets]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        chunks = pool.map(judge_in_child, (jobs[start : start + 300] for start in range(0, len(jobs), 300)))
        for (case, target), (verdict, reason) in zip(jobs, itertools.chain.from_iterable(chunks)):
            is_float32 = is_all_float32(case)
            counts["all", target][verdict] += 1
            if is_float32:
                counts["float32", target][verdict] += 1
            if verdict == "wrong" or (options.v and not verdict.startswith("pass")):
                print(verdict, target, case[0], "float32" if is_float32 else "", reason)
    print(f"{'cases':8}{'target':7}{'total':>6}" + "".join(f"{verdict:>13}" for verdict in VERDICTS))
    for (group, target), count in counts.items():
        print(f"{group:8}{target:7}{count.total():6}" + "".join(f"{count[verdict]:13}" for verdict in VERDICTS))
    return any(count["wrong"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
