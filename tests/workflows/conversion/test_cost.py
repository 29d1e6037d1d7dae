"""Each conversion says what it costs the model, and warns where that is much."""

from pathlib import Path

import numpy as np
import pytest

import mconv
from helpers.commands import json_of, mconv_command
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import signed, whole
from mconv.workflows.conversion.cost import cost_warnings

pytestmark = pytest.mark.usefixtures("as_users_run_it")


@pytest.mark.parametrize("target", ["b.onnx", "b.param", "b.xml"])
def test_sizes_are_those_of_the_files(target):
    cost = json_of(f"convert {classifier(Path('a.onnx'))} {target} --no-check")["cost"]
    assert cost == {
        "source_bytes": Path("a.onnx").stat().st_size,
        "target_bytes": sum(path.stat().st_size for path in Path().glob("b.*")),
        "source_layers": 9,
        "target_layers": len(mconv.inspect(target).layers),
        "source_seconds": None,
        "target_seconds": None,
    }


def test_the_check_adds_the_times_and_the_reports_show_them():
    output = mconv_command(f"convert {classifier(Path('a.onnx'))} b.param --report r.html").stdout
    (line,) = (line for line in output.splitlines() if line.startswith("cost: "))
    assert line.endswith("ms a run") and line.removeprefix("cost: ") in Path("r.html").read_text()


@pytest.mark.parametrize("target", ["b.param", "b.xml"])
def test_a_larger_model_is_timed_with_the_options_of_its_users(target, monkeypatch):
    monkeypatch.setattr("mconv.workflows.checking.cost._MIN_TIMED_S", 0)
    conversion = mconv.convert(classifier(Path("a.onnx")), target)
    assert conversion.cost.source_seconds > 0 and conversion.cost.target_seconds > 0 and not conversion.check.warnings


def test_a_target_that_is_much_larger_gets_a_warning():
    body, weights = "w = DequantizeLinear(q, s) y = MatMul(x, w)", whole((320, 320), -99, 99, "int8")
    source = write_model(Path("a.onnx"), {"x": signed((1, 320))}, body, q=weights, s=np.float32(0.01))
    assert any("4.0 times as large" in note for note in mconv.convert(source, "b.param", check=False).notes)
    assert not mconv.convert(source, "b.onnx", check=False).notes


@pytest.mark.parametrize(
    ("source", "target", "warns"), [(0.01, 0.031, True), (0.01, 0.029, False), (1e-5, 1e-4, False)]
)
def test_a_target_that_is_much_slower_gets_a_warning(source, target, warns):
    assert len(list(cost_warnings(mconv.Cost(10, 100, 1, 1, source, target)))) == warns
