"""The check starts on nothing that takes far more than a real model, and lack of memory is never a difference."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import mconv
from helpers.commands import json_of, names_in, refusal
from helpers.ncnn_models import with_weights
from mconv.checker.plan import limits
from mconv.checker.plan.planning import make_plan, source_file
from mconv.checker.rounds import run_check
from mconv.checker.runtimes.process import OutOfMemory, Worker, Workers
from mconv.checker.specs import Budget, ModelFile
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.ncnn.param import int32_fault
from mconv.results.conversions import Port
from mconv.support.selection import Selection

pytestmark = pytest.mark.usefixtures("as_users_run_it")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="limits the memory of a process")
LOOP = (
    "Loop(n, go, {x}) <body = b (int64 i{k}, bool k{k}, float[1,4] h{k}) => (bool c{k}, float[1,4] o{k}) {{ {body} }}>"
)
COUNTED = LOOP.format(x="x", k=0, body="c0 = Identity(k0) o0 = Sin(h0)")
NESTED = LOOP.format(x="x", k=1, body=f"c1 = Identity(k1) o1 = {COUNTED.replace('go, x', 'go, h1')}")
ENDLESS = LOOP.format(x="x", k=0, body="o0 = Sin(h0) m = ReduceMax<keepdims=0>(o0) c0 = Less(m, two)")


def model(shape, body, name="a.onnx", **constants):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g (float{shape} x) => (y) {{ {body} }}')
    for key, value in constants.items():
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype == "float64" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    onnx.save(proto, name)
    return Path(name)


def plan_of(path, **options):
    reader = open_reader(path, detect_format(path), Selection())
    graph = reader.read()
    return make_plan(graph, source_file(reader, graph), "fp32", options)


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(limits, "_memory_of_machine", lambda: 2**40)


@pytest.mark.parametrize(
    ("shape", "body", "constants", "words"),
    [
        ("[1,4]", f"y = {COUNTED}", {"n": 10**9, "go": True}, "2,000,000,001 steps"),
        ("[1,4]", f"y = {NESTED}", {"n": 30_000, "go": True}, "1,800,060,001 steps"),
        ("[1,1]", "y = Expand(x, s)", {"s": [20_000, 30_000]}, "600,000,000 elements of outputs"),
        ("[1,1]", "e = Expand(x, s) t = Sin(e) y = ReduceMax(t)", {"s": [20_000, 30_000]}, "in memory at once"),
        ("[20000,30000]", "y = Relu(x)", {}, "600,000,000 elements of inputs"),
        ("[1,3,H,W]", "y = Resize(x, , s)", {"s": [1.0, 1, 200, 300]}, "elements of outputs"),
        ("[1,1]", "e = Expand(x, s) t = Sin(e) y = MatMul(t, e)", {"s": [7000, 7000]}, "operations"),
    ],
)
def test_too_much_work_is_undecided_before_anything_runs(shape, body, constants, words, monkeypatch):
    monkeypatch.setattr(Worker, "start", None)
    model(shape, body, **constants)
    report = json_of("convert a.onnx b.xml", 4)
    assert words in report["check"]["reason"] and Path("b.xml").exists()
    seconds = int(report["check"]["reason"].rpartition("--timeout ")[2])
    assert not plan_of(Path("a.onnx"), timeout=seconds).over_limit


def test_either_file_of_a_check_may_be_too_much():
    model("[1,4]", f"y = {COUNTED}", "slow.onnx", n=10**9, go=True)
    model("[1,4]", "y = Sin(x)")
    for pair in (("slow.onnx", "a.onnx"), ("a.onnx", "slow.onnx")):
        check = mconv.check(*pair)
        assert check.verdict == "undecided" and "one run of slow.onnx needs" in check.reason


def test_given_samples_count_with_their_own_sizes():
    source = model("[N,1]", "t = Transpose(x) y = Mul(x, t)")
    assert not plan_of(source).over_limit
    assert "900,000,000 elements" in plan_of(source, inputs={"x": np.ones((30_000, 1), "float32")}).over_limit


def test_what_users_bring_is_within_the_limits(monkeypatch):
    audio = model(
        "[1,1,2880000]", "c = Conv(x, w) r = Relu(c) y = Conv(r, v)", w=np.ones((64, 1, 7)), v=np.ones((1, 64, 7))
    )
    assert not plan_of(audio).over_limit
    weights = {"w": np.ones((64, 3, 3, 3)), "u": np.ones((64, 64, 3, 3)), "v": np.ones((48, 64, 3, 3))}
    body = "c = Conv(x, w) r = Relu(c) d = Conv<pads=[1,1,1,1]>(r, u) s = Add(d, r)"
    body += " e = Conv(s, v) y = DepthToSpace<blocksize=4>(e)"
    upscaler = model("[1,3,2160,3840]", body, **weights)
    assert not plan_of(upscaler).over_limit
    monkeypatch.setattr(limits, "_memory_of_machine", lambda: 2**32)
    assert "more than this machine has" in plan_of(upscaler).over_limit


def test_a_loop_that_the_data_never_ends_is_stopped():
    plan = plan_of(model("[1,4]", f"y = {ENDLESS}", n=10**15, go=True, two=2.0))
    assert not plan.over_limit and plan.source.budget.seconds < 20
    plan = replace(plan, source=replace(plan.source, budget=replace(plan.source.budget, seconds=1)))
    with Workers(plan.time_limit) as workers:
        check = run_check(plan, workers, lambda step: None).check
    assert check.verdict == "undecided" and "took more than 1 s" in check.reason


@linux_only
@pytest.mark.parametrize("suffix", [".onnx", ".xml", ".param"])
def test_a_runtime_without_memory_is_not_at_fault(suffix):
    side = 2**15 + 2**13  # 6 GiB
    source = model("[1,1,1,1]", "y = Resize(x, , s)", s=[1.0, 1, side, side])
    result = mconv.convert(source, f"b{suffix}", check=False)
    files, ports = result.files, [Port("x", result.inputs[0].shape, "float32")]
    allowance = Budget(900, -(2**26) * os.cpu_count())  # without the share of the threads
    target = ModelFile(detect_format(files[0]).key, files[0], files[-1], ports, ["y"], budget=allowance)
    with Worker(900) as worker, pytest.raises(OutOfMemory) as caught:
        worker.call(target, "run", [[[np.ones((1, 1, 1, 1))]]])
    assert not caught.value.is_models_fault


def test_an_empty_result_in_ncnn_is_still_its_fault(tmp_path):
    path = with_weights(tmp_path, ["Input x 0 1 x 0=4 1=4 2=2", "ReLU y 1 1 x y"])
    path.write_text(path.read_text().replace("ReLU y 1 1 x y", "Interp y 1 1 x y 0=1 1=0.01 2=0.01"))
    target = ModelFile("ncnn", path, path.with_suffix(".bin"), [Port("x", (2, 4, 4), "float32")], ["y"])
    with Worker(900) as worker, pytest.raises(Exception, match="fails with -100") as caught:
        worker.call(target, "run", [[[np.ones((2, 4, 4))]]])
    assert caught.value.is_models_fault


@pytest.mark.skipif(os.name != "posix", reason="signals")
def test_a_target_that_the_system_kills_is_undecided(monkeypatch):
    result = Worker.result

    def killed(worker):
        if worker._running.format == "ncnn":
            worker.start(worker._running, "run", [])  # in a new process, which has yet to answer
            worker._child.process.kill()
        return result(worker)

    monkeypatch.setattr(Worker, "result", killed)
    model("[1,4]", "y = Sin(x)")
    assert "out of memory" in json_of("convert a.onnx b.param", 4)["check"]["reason"]


def test_a_difference_is_undecided_if_memory_runs_out_while_it_is_weighed(monkeypatch):
    def judge(pair, current, results):
        pair.workers.source.shortage = OutOfMemory("it ran out of memory", True)
        return pair._judge(current, results, pair.perturbations(current))

    monkeypatch.setattr("mconv.checker.pair.ModelPair._judge_in_any_configuration", judge)
    check = mconv.check(model("[1,4]", "y = Sin(x)"), model("[1,4]", "y = Cos(x)", "b.onnx"))
    assert (check.verdict, check.reason) == ("undecided", "it ran out of memory")


def test_gigabytes_of_constants_are_not_folded():
    steps = " ".join(f"r{at + 1} = Sin(r{at})" for at in range(8))
    model("[1]", f"r0 = Range(a, b, d) {steps} y = Mul(r8, x)", a=0.0, b=2.0**26, d=1.0)
    assert "to fold its constants, a.onnx needs" in refusal("convert a.onnx b.param --no-check")


@pytest.mark.parametrize(
    ("body", "constants", "words"),
    [
        ("r = Range(a, b, d) m = Mul(r, x) y = ReduceSum(m)", {"a": 0.0, "b": 1e10, "d": 1.0}, "10,000,000,000"),
        ("y = Expand(x, s)", {"s": [40_000, 60_000]}, "2,400,000,000 elements"),
    ],
)
def test_sizes_beyond_int32_are_refused_for_ncnn(body, constants, words, tmp_path):
    model("[1]", body, **constants)
    assert words in refusal("convert a.onnx b.param --no-check") and names_in(tmp_path) == ["a.onnx"]


def test_int32_is_the_limit_in_every_kind_of_param():
    assert not int32_fault("Crop", {"starts": (-(2**31),), "ends": (2**31 - 1,)}, [(2**31 - 1,)])
    assert "2,147,483,648 as ends" in int32_fault("Crop", {"ends": (1, 2**31)}, [])
    assert "-2,147,483,649 as w" in int32_fault("Reshape", {"w": -(2**31) - 1}, [])
    assert "5,000,000,000" in int32_fault("Reshape", {"shape_expr": "min(0w,5000000000),1"}, [])
