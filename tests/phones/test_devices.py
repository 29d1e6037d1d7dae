"""`--device` runs an ncnn target as a phone does. The tests marked `device` need `make devices`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from lxml import etree

import mconv
from helpers.checking import model
from helpers.commands import json_of, mconv_command, refusal
from helpers.devices import arm_python
from helpers.ncnn_models import write_graph
from helpers.runtimes import signed
from mconv.converters.ncnn.param import read_net

pytestmark = pytest.mark.usefixtures("as_users_run_it")


@pytest.fixture
def pair(as_users_run_it):
    mconv.convert(
        model("a", "(float[1,12] x) => (y) { a = MatMul(x, w) y = Tanh(a) }", w=(12, 7)), "b.param", check=False
    )


def interpreter(setup=""):
    """Stands in for an ARM interpreter: this one, which claims fp16 and can import nothing but numpy and ncnn."""
    script = Path("arm python")
    script.write_text(f"""#!{sys.executable}
import os, runpy, signal, sys, time
import ncnn

class OnlyNumpyAndNcnn:
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in {{*sys.stdlib_module_names, "numpy", "ncnn", "mconv"}}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, OnlyNumpyAndNcnn())
ncnn.cpu_support_arm_asimdhp = lambda: True
{setup}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
""")
    script.chmod(0o755)
    return script.absolute()


@pytest.mark.usefixtures("pair")
@pytest.mark.posix
def test_another_interpreter_needs_only_numpy_and_ncnn():
    check = mconv.check(
        "a.onnx", "b.param", devices=["arm"], device_python=interpreter(), junit="a.xml", report="a.html"
    )
    assert [(each.device, each.verdict, each.samples) for each in check.devices] == [("arm", "equivalent", 4)]
    assert etree.parse("a.xml").xpath("//testcase/@name") == ["y", "on arm"] and "On arm" in Path("a.html").read_text()
    assert not any("phone" in item for item in check.not_exercised)


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    ("setup", "verdict", "words"),
    [
        ("ncnn.Net.create_extractor = lambda net: os.kill(os.getpid(), signal.SIGSEGV)", "different", "SIGSEGV"),
        ("ncnn.Net.create_extractor = lambda net: time.sleep(99)", "different", "took more than"),
        ("sys.exit('No module named ncnn')", "undecided", "cannot run numpy and ncnn: No module named ncnn"),
        ("ncnn.cpu_support_arm_asimdhp = lambda: False", "undecided", "docs/phones.md"),
    ],
    ids=["crash", "hang", "no ncnn", "no fp16"],
)
@pytest.mark.posix
def test_a_device_that_fails(setup, verdict, words):
    limit = 5 if "sleep" in setup else None
    check = mconv.check("a.onnx", "b.param", devices="arm", device_python=interpreter(setup), timeout=limit)
    assert check.verdict == verdict and check.reason.startswith("on arm, ") and words in check.reason


@pytest.mark.usefixtures("pair")
@pytest.mark.posix
def test_vulkan_that_turns_itself_off_decides_nothing():
    without_driver = interpreter("os.environ['VK_ICD_FILENAMES'] = os.environ['VK_DRIVER_FILES'] = '/nowhere'")
    check = mconv.check("a.onnx", "b.param", devices="vulkan", device_python=without_driver)
    assert check.verdict == "undecided" and "no Vulkan device" in check.reason


@pytest.mark.usefixtures("pair")
def test_without_a_device_a_phone_is_simulated():
    assert "on a simulated phone: equivalent" in mconv_command("check a.onnx b.param").stdout
    assert "phone" not in mconv_command("check a.onnx a.onnx").stdout


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert a.onnx c.xml --device arm", "only a target in ncnn"),
        ("check b.param a.onnx --device arm", "only a target in ncnn"),
        ("convert a.onnx c.param --device arm --no-check", "leave out --no-check"),
        ("convert a.onnx c.param --device gpu", "is no device"),
        ("convert a.onnx c.param --device arm --device-python nowhere", "is no program"),
        ("convert a.onnx c.param --device-python python3", "add --device"),
    ],
)
def test_bad_options(line, words):
    assert words in refusal(line, 2)


@pytest.mark.usefixtures("pair")
@pytest.mark.posix
def test_a_batch_passes_the_device_on():
    python = interpreter("ncnn.cpu_support_arm_asimdhp = lambda: False")
    batch = mconv.batch(["a.onnx"], to="ncnn", out="out", devices=["arm"], device_python=python)
    assert [item.status for item in batch.models] == ["undecided"]


# bf16 stands in for a phone's fp16, as x86 has it too.
IN_BF16 = """
load_param = ncnn.Net.load_param
def in_bf16(net, path):
    net.opt.use_bf16_storage = True
    return load_param(net, path)
ncnn.Net.load_param = in_bf16
"""


def cancelling_model(far=900):
    """Harmless layers on both sides of two that lose the digits of a small number beside a large one."""
    graph = """(float[1,24] x) => (y) {
        a = MatMul(x, w)  b = Tanh(a)  high = Add(b, far)  low = Abs(high)  c = Sub(low, far)  d = Sigmoid(c)
        y = MatMul(d, v) }"""
    return model("deep", graph, w=signed((24, 16), 1, -0.01, 0.01), v=(16, 8), far=signed(16, 2, far, 1.1 * far))


def protected_blobs(conversion):
    layers = read_net(conversion.files[0]).layers
    return {layer.outputs[0] for layer in layers if layer.params["_featmask"] & 1 and layer.kind != "MemoryData"}


@pytest.mark.posix
def test_convert_protects_the_layers_that_it_measures_to_be_at_fault():
    options = {"devices": "arm", "device_python": interpreter(IN_BF16)}
    unprotected = mconv.convert(cancelling_model(far=100), "plain.param")  # fp16 has digits enough for this
    assert not protected_blobs(unprotected)
    assert mconv.check("deep.onnx", unprotected.files[0], **options).verdict == "different"
    conversion = mconv.convert("deep.onnx", "deep.param", **options)
    assert conversion.check.devices[0].verdict == "equivalent"
    assert {"high", "low", "c"} <= protected_blobs(conversion) and not {"a", "b"} & protected_blobs(conversion)
    assert any("the check on arm measured" in note for note in conversion.notes)
    assert set(conversion.cpu_layers) > set(unprotected.cpu_layers)


@pytest.mark.posix
def test_a_device_that_no_protection_helps_ends_with_the_layer():
    always_off = """
extract = ncnn.Extractor.extract
def negated(extractor, *arguments, **options):
    code, mat = extract(extractor, *arguments, **options)
    array = -__import__("numpy").array(mat)
    return code, ncnn.Mat(array).clone()
ncnn.Extractor.extract = negated
"""
    model("a", "(float[1,12] x) => (y) { y = Tanh(x) }")
    with pytest.raises(mconv.NotEquivalentError) as raised:
        mconv.convert("a.onnx", "b.param", devices="arm", device_python=interpreter(always_off))
    assert raised.value.conversion.check.first_difference.target_layers and not Path("b.param").exists()


@pytest.fixture(params=["arm", "vulkan"])
def device(request, pair):
    """The options for a device that is really there."""
    options = f"--device {request.param}"
    if request.param == "arm":
        options += f" --device-python {arm_python()}"
    result = mconv_command(f"check a.onnx b.param {options}")
    if result.exit_code:
        pytest.fail(f"the device is missing, and `make devices` sets it up:\n{result.stdout}", pytrace=False)
    return options


@pytest.mark.device
def test_overflow_on_the_device_is_found_and_located(device):
    lines = [
        "Input x 0 1 x 0=24",
        "BinaryOp grow 1 1 x a 0=2 1=1 2=1000.0",
        "UnaryOp square 1 1 a b 0=4",
        "UnaryOp root 1 1 b y 0=5",
    ]
    write_graph(Path("c.param"), lines)
    report = json_of(f"check c.param c.param {device}", 1)
    assert report["outputs"][0]["verdict"] == "equivalent" and report["devices"][0]["verdict"] == "different"
    assert "square" in report["first_difference"]["target_layers"]


@pytest.mark.device
def test_a_model_that_overflows_only_on_pixels_passes_with_a_remark(device):
    lines = ["Input x 0 1 x 0=24", "BinaryOp grow 1 1 x a 0=2 1=1 2=10.0", "UnaryOp square 1 1 a y 0=4"]
    write_graph(Path("c.param"), lines)
    assert "from 0 to 255" in json_of(f"check c.param c.param {device}")["simulation"]["not_exercised"][0]
    np.save("pixels.npy", signed((1, 24), 0, 0, 255))
    assert json_of(f"check c.param c.param --input pixels.npy {device}", 1)["verdict"] == "different"


@pytest.mark.device
def test_drift_on_the_device_is_repaired(device):
    report = json_of(f"convert {cancelling_model()} deep.param {device}")
    assert report["check"]["devices"][0]["verdict"] == "equivalent" and "31=23" in Path("deep.param").read_text()
