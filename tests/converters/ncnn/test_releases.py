"""`--ncnn-release`, and the oldest release in the report. The tests marked `old_release` run old wheels."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import ncnn
import numpy as np
import pytest

import mconv
from cases import ncnn as ncnn_cases
from cases import openvino as openvino_cases
from helpers import old_ncnn
from helpers.checking import model
from helpers.commands import json_of, mconv_command, refusal
from helpers.ir_models import save
from helpers.ncnn_models import one_layer, with_weights
from helpers.runtimes import as_arrays, assert_close, run, run_converted, signed
from mconv.checker.compare.measures import compare_tensors
from mconv.converters.ncnn.param import read_net
from mconv.schemas.ncnn_layers import LAYER_TYPES

pytestmark = pytest.mark.usefixtures("as_users_run_it")

RMS_NORM = "s = Mul(x, x)  m = ReduceMean<axes=[-1]>(s)  e = Add(m, small)  r = Sqrt(e)  y = Div(x, r)"
ATTENTION = "k = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)"
CONSTANTS = {"small": 1e-3, "last": [-1], "end": [-99], "two": [2]}


@pytest.mark.parametrize(
    ("body", "shape", "layer", "release"),
    [
        (RMS_NORM, (1, 5, 7), "RMSNorm", 20240820),
        (ATTENTION, (1, 2, 5, 7), "SDPA", 20260113),
        ("y = Slice(x, last, end, two, last)", (1, 3, 20), "Flip", 20250916),
        ("y = Softmax<axis=2>(x)", (1, 2, 3, 4, 5), "", 20250428),
    ],
)
def test_an_older_release_gets_another_form(body, shape, layer, release):
    source = model("a", f"(float{list(shape)} x) => (y) {{ {body} }}", **CONSTANTS)
    x = signed(shape)
    newest = mconv.convert(source, "new.param", check=False)
    assert newest.oldest_release == release
    assert mconv.convert(source, "same.param", ncnn_release=release, check=False).oldest_release == release
    older = mconv.convert(source, "old.param", ncnn_release=20240410, check=False)
    assert older.oldest_release == 20231027 and layer not in {each.kind for each in read_net(older.files[0]).layers}
    assert_close(run_converted(older, [x])[0], run(source, [x], [mconv.Port("x", shape, "float32")])[0])


@pytest.mark.parametrize("line", ["InstanceNorm 2=0", "Shrink 0=0.2 1=0.7", "Erf", "Tile 0=1 1=2"])
def test_a_layer_that_an_old_release_computes_otherwise_is_written_anew(line):
    source, x = with_weights(Path(), one_layer(line, 1)), signed((8, 3, 5, 7))
    options = {"input_shapes": {"in0": (1, *x.shape)}, "check": False}
    kept = mconv.convert(source, "kept.param", **options)
    older = mconv.convert(source, "old.param", ncnn_release=20250503, **options)
    assert older.oldest_release <= 20250503 < kept.oldest_release
    assert_close(run_converted(older, [x])[0], run_converted(kept, [x])[0])


def test_a_refusal_names_each_layer_and_the_first_release_that_would_do():
    body = "s = Shape(x)  [bend] a = Sinh(x)  t = Transpose<perm=[0,1,3,2]>(a)  y = Reshape(t, s)"
    model("a", f"(float[1,2,h,w] x) => (y) {{ {body} }}")
    message = refusal("convert a.onnx b.param --ncnn-release 20241226")
    assert '"bend"' in message and "UnaryOp 0=22, which came with ncnn 20260526" in message
    assert "shape_expr, which came with ncnn 20250428" in message and "--ncnn-release 20260526" in message
    done = mconv_command("convert a.onnx b.param --ncnn-release 20260526 --no-check")
    assert "runs in ncnn 20260526 and later" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("b.xml --ncnn-release 20240820", "leave out --ncnn-release"),
        ("b.param --ncnn-release 2024", "is no release"),
        ("b.param --ncnn-release 20210525", "the oldest release that it knows is 20231027"),
    ],
)
def test_bad_options(options, words):
    model("a", "(float[1,4] x) => (y) { y = Relu(x) }")
    assert words in refusal(f"convert a.onnx {options}", 2)


def test_a_batch_passes_the_release_on():
    model("a", "(float[1,4] x) => (y) { y = Sinh(x) }")
    report = json_of("batch a.onnx --to ncnn --out out --no-check --ncnn-release 20250503", 3)
    assert "20260526" in report["models"][0]["message"]


def test_the_layers_that_stay_on_the_cpu_are_those_that_ncnn_has_no_shader_for():
    graph = """(float[1,2,3,4] x, float[1,2,4,3] z) => (y) {
        [product] m = MatMul(x, z)  is_high = Greater(m, half)  f = Cast<to=1>(is_high)  [sums] y = CumSum(f, axis) }"""
    conversion = mconv.convert(model("a", graph, half=0.5, axis=3), "b.param", check=False)
    assert conversion.cpu_layers == ["product", "sums"]
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    assert net.load_param("b.param") == 0
    if net.opt.use_vulkan_compute:
        without = [layer.name for layer in net.layers() if not layer.support_vulkan and layer.type != "Input"]
        assert without == conversion.cpu_layers


@pytest.fixture(scope="module")
def op_cases(tmp_path_factory):
    """Each case of the op tables: its file, its options and inputs, its plain conversion and that one's results."""
    sources = []
    for case in openvino_cases.CASES:
        if case.ncnn and not case.detects:
            arrays = [np.asarray(array) for array in as_arrays(case.inputs)]
            types = [array.shape for array in arrays], [array.dtype for array in arrays]
            sources.append(
                (
                    case.name,
                    save(tmp_path_factory.mktemp("ir") / "a.xml", case.build, *types),
                    case.options(arrays),
                    arrays,
                )
            )
    for case in ncnn_cases.CASES:
        is_stock = case.text.split()[0] in LAYER_TYPES
        if is_stock and "again.param" not in case.refused and not case.detects:
            arrays = as_arrays(case.inputs)
            source = with_weights(tmp_path_factory.mktemp("ncnn"), one_layer(case.text, len(arrays), case.outputs))
            shapes = {f"in{at}": (1, *x.shape) for at, x in enumerate(arrays)}
            sources.append((case.text, source, {"input_shapes": shapes}, arrays))
    cases = []
    for name, source, options, arrays in sources:
        plain = mconv.convert(source, source.with_name("plain.param"), check=False, **options)
        cases.append((name, source, options, arrays, plain, run_converted(plain, arrays)))
    return cases


@pytest.mark.old_release
@pytest.mark.parametrize("wheel", [Path(folder).absolute() for folder in os.environ.get("MCONV_OLD_NCNN", "?").split()])
def test_an_old_wheel_computes_whatever_is_written_for_it(wheel, op_cases):
    if not wheel.is_dir():
        pytest.fail("there is no old wheel; `make test-releases` installs some", pytrace=False)
    release, jobs, expected, refused = int(wheel.name), [], [], []
    for name, source, options, arrays, conversion, wanted in op_cases:
        if conversion.oldest_release > release:
            try:
                target = source.with_name(f"{release}.param")
                conversion = mconv.convert(source, target, ncnn_release=release, check=False, **options)
            except mconv.ModelError as error:
                assert "the first release that would do" in error.hint, name
                refused.append(name)
                continue
            if re.search(r"\b1?8=2", name):  # what rounded its activations to int8 now computes in floats
                wanted = run_converted(conversion, arrays)
        ports = zip(conversion.inputs, arrays)
        inputs = {port.name: np.array(x, port.dtype, order="C").reshape(port.shape) for port, x in ports}
        jobs.append((str(conversion.files[0]), inputs, [port.name for port in conversion.outputs]))
        expected.append((name, wanted))
    Path("jobs").write_bytes(pickle.dumps(jobs))
    subprocess.run([sys.executable, "-P", old_ncnn.__file__, "jobs"], env=os.environ | {"PYTHONPATH": str(wheel)})
    version, results = pickle.loads(Path("jobs").read_bytes())
    assert version.endswith(wheel.name) and len(refused) < len(jobs) / 10
    wrong = [name for (name, wanted), got in zip(expected, results, strict=True) if not agree(got, wanted)]
    assert not wrong, "\n".join(wrong)


def agree(results, wanted):
    """To the limit of the check, as old releases estimate roots and reciprocals more coarsely."""
    return results is not None and not any(
        compare_tensors(want, got).is_too_large for got, want in zip(results, wanted, strict=True)
    )
