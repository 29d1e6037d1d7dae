import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tests run side by side, so a thread that spins while it waits takes the core of another.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A fault in a handler must fail its test, not pass for a refusal.
os.environ["MCONV_DEBUG"] = "1"
# This stays set where a test takes the former away, to see errors as users do.
os.environ["MCONV_VERIFY"] = "1"

import onnx
import pytest

from mconv.checker.runtimes.process import warm_workers
from mconv.converters.onnx import payloads

pytest.register_assert_rewrite("cases", "helpers")


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("it needs a POSIX system")


@pytest.fixture(autouse=True, scope="session")
def runtimes_start_once():
    with warm_workers():
        yield


@pytest.fixture(autouse=True)
def every_onnx_file_is_valid(monkeypatch):
    save = payloads.save

    def save_and_validate(model, weights, path):
        files = save(model, weights, path)
        onnx.checker.check_model(path, full_check=True)
        return files

    monkeypatch.setattr(payloads, "save", save_and_validate)


@pytest.fixture
def as_users_run_it(monkeypatch, tmp_path):
    monkeypatch.delenv("MCONV_DEBUG")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
