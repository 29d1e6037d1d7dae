"""GroupQueryAttention with padded prompts, and with caches that are buffers of a greater length."""

from itertools import pairwise

import numpy as np
import onnx
import pytest

import mconv
from helpers.decoders import runner
from helpers.onnx_cases import TARGETS, assert_converts, node, write_nodes
from helpers.runtimes import assert_close, signed

LENGTHS_FROM_MASK = [
    node("ReduceSum", "mask one", "count", keepdims=0),
    node("Sub", "count one", "index"),
    node("Cast", "index", "last", to=onnx.TensorProto.INT32),
    node("Shape", "mask", "shape"),
    node("Gather", "shape axis", "length"),
    node("Cast", "length", "total", to=onnx.TensorProto.INT32),
]
WEIGHTS = {"cos": signed((64, 8), 1, -1, 1), "sin": signed((64, 8), 2, -1, 1), "one": [1], "axis": 1}


def attention(*more, **attrs):
    inputs = " ".join(["x - - past_key past_value last total cos sin", *more])
    outputs = "y present_key present_value"
    attrs |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    return node("GroupQueryAttention", inputs, outputs, "com.microsoft", **attrs)


def step(batch, tokens, past, seed=0):
    caches = {f"past_{kind}": signed((batch, 2, past, 16), seed + at) for at, kind in enumerate(("key", "value"))}
    return {"x": signed((batch, tokens, 128), seed + 2, -1, 1), **caches}


def write(path, nodes, inputs, batch="batch"):
    dynamic = {"x": (batch, "new", 128), "mask": (batch, "all"), "last": (batch,), "ids": (batch, "new")}
    dynamic["bias"] = (1, 4, "new", "all")
    dynamic |= dict.fromkeys(("past_key", "past_value"), (batch, 2, "past", 16))
    return write_nodes(path, nodes, inputs, "y present_key present_value", dynamic=batch and dynamic, **WEIGHTS)


def lengths(last, total):
    return {"last": np.int32(last), "total": np.array(total, "int32")}


def test_lengths_that_are_inputs(tmp_path):
    padded, buffer = step(1, 1, 4) | lengths([2], 5), step(1, 3, 9) | lengths([4], 5)
    source = write(tmp_path / "a.onnx", [attention()], padded, batch=1)
    for inputs in (padded, buffer):
        assert_converts(source, inputs, TARGETS[:2])


def test_given_positions(tmp_path):
    prompt = step(2, 3, 0) | lengths([2, 1], 3) | {"ids": np.int64([[3, 1, 7], [5, 5, 9]])}
    source = write(tmp_path / "a.onnx", [attention("ids", softcap=-1.0)], prompt)
    for inputs in (prompt, step(2, 1, 3) | lengths([3, 2], 4) | {"ids": np.int64([[8], [2]])}):
        assert_converts(source, inputs, TARGETS[:1])


def test_a_cache_of_a_fixed_size(tmp_path):
    inputs = step(1, 1, 8) | lengths([3], 4)
    model = onnx.load(source := write(tmp_path / "a.onnx", [attention()], inputs, batch=None))
    for past, present in zip(model.graph.input[1:3], model.graph.output[1:]):
        present.type.CopyFrom(past.type)
    onnx.save(model, source)
    for conversion in assert_converts(source, inputs):
        assert [state.initial_shape[-2:] for state in conversion.state] == [(8, 16)] * 2


def test_a_batch_in_a_buffer(tmp_path):
    inputs = step(2, 1, 9) | {"mask": np.int64([[1, 1, 1, 1, 1], [1, 1, 0, 0, 1]]), "bias": signed((1, 4, 1, 5))}
    source = write(tmp_path / "a.onnx", [*LENGTHS_FROM_MASK, attention("- bias", local_window_size=4)], inputs)
    assert_converts(source, inputs, TARGETS[:2])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("attrs", [{}, {"local_window_size": 3, "softcap": 2.0}])
def test_generation_after_a_padded_prompt(target, attrs, tmp_path):
    mask = np.int64([[1, 1, 1, 0, 0] + [1] * 7])
    source = write(tmp_path / "a.onnx", [*LENGTHS_FROM_MASK, attention(**attrs)], step(1, 1, 1) | {"mask": mask})
    conversion = mconv.convert(source, tmp_path / target, check=False)
    calls = [{"x": step(1, end - at, 0, at)["x"], "mask": mask[:, :end]} for at, end in pairwise((0, 5, 6, 9, 10))]

    def generate(call, state, outputs):
        for feed in calls:
            y, *after = call(feed | state, ["y", *outputs])
            state = dict(zip(state, after))
            yield np.array(y)

    empty = {name: cache for name, cache in step(1, 1, 0).items() if name != "x"}
    wanted = generate(runner(source), empty, ["present_key", "present_value"])
    state = {each.input: np.zeros(each.initial_shape, each.dtype) for each in conversion.state}
    call = runner(conversion.files[0], conversion.inputs)
    results = generate(call, state, [each.output for each in conversion.state])
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want)
    if target == "n.param" and not attrs:
        assert "SDPA" in conversion.files[0].read_text()
