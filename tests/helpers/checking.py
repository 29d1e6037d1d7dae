"""Pairs of small models that differ in one place, and the check's verdicts on them."""

from pathlib import Path

import numpy as np
import onnx

import mconv
from helpers.runtimes import signed


def model(name, text, **weights):
    """From ONNX's text syntax, with its signature. A weight is an array, or the shape of random floats."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]>\nmodel {text}')
    for seed, (key, content) in enumerate(weights.items(), 70):
        array = signed(content, seed, -1, 1) if isinstance(content, tuple) else np.asarray(content)
        array = array.astype("float32") if array.dtype == "float64" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    onnx.save(proto, path := Path(f"{name}.onnx"))
    return path


def assert_told_apart(text, right, wrong, options=None, **weights):
    """`text` has a ? for the part that differs. The right model must pass, or the test would prove nothing."""
    source, same, other = (
        model(name, text.replace("?", part), **weights) for name, part in zip("abc", (right, right, wrong))
    )
    passed, failed = (mconv.check(source, target, **options or {}) for target in (same, other))
    assert (passed.verdict, failed.verdict) == ("equivalent", "different"), (passed, failed)
    return passed, failed
