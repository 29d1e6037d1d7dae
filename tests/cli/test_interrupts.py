"""Ctrl-C exits 130 at any moment. Exit 1 would tell a script that the models differ."""

import os
import subprocess
import sys

import pytest

from helpers.commands import names_in
from helpers.onnx_models import classifier

pytestmark = [pytest.mark.usefixtures("as_users_run_it"), pytest.mark.skipif(os.name != "posix", reason="signals")]

SCRIPT = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

def plainly():
    signal.raise_signal(signal.SIGINT)

def as_import_error():
    try:
        plainly()
    except KeyboardInterrupt:
        raise ImportError from None

def in_a_finalizer():
    class Garbage:
        def __del__(self):
            plainly()
    Garbage()
    __import__("time").sleep(60)

module, interrupt = sys.argv.pop(1), globals()[sys.argv.pop(1)]

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            sys.meta_path.remove(self)
            interrupt()

sys.meta_path.insert(0, Finder())
runpy.run_module("mconv", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("module", "manner"),
    [
        ("mconv.cli", "plainly"),
        ("mconv.cli.interrupts", "plainly"),
        ("click", "plainly"),
        ("mconv.cli.actions", "plainly"),
        ("numpy", "as_import_error"),
        ("numpy", "in_a_finalizer"),
        ("mconv.workflows.checking.running", "plainly"),
    ],
)
def test_an_interrupt_during_any_import_exits_130(module, manner, tmp_path):
    classifier(tmp_path / "m.onnx")
    command = [sys.executable, "-c", SCRIPT, module, manner, "convert", "m.onnx", "out.param"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr, names_in(tmp_path)) == (130, "", ["m.onnx"])


IN_AN_EXTENSION = """
import runpy, signal, sys
from importlib.machinery import ExtensionFileLoader
signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupt_in_callback(frame, event, _):
    loader = frame.f_back and frame.f_back.f_back and frame.f_back.f_back.f_locals.get("self")
    if event == "call" and isinstance(loader, ExtensionFileLoader) and "onnx_cpp2py" in loader.name:
        if frame.f_code.co_filename.endswith("enum.py"):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if "onnx_cpp2py" in name:
            sys.setprofile(interrupt_in_callback)

sys.meta_path.insert(0, Finder())
runpy.run_module("mconv", run_name="__main__")
"""


def test_an_interrupt_waits_until_an_extension_module_has_started(tmp_path):
    """onnx's makes its enums in Python, and crashes if that raises."""
    classifier(tmp_path / "m.onnx")
    command = [sys.executable, "-c", IN_AN_EXTENSION, "convert", "m.onnx", "out.param"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr, names_in(tmp_path)) == (130, "", ["m.onnx"])
