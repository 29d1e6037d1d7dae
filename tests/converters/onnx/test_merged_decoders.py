"""optimum's merged decoders, with a branch for the first call and one for the later calls, are one graph in ncnn."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mconv
from helpers.decoders import HEAD_SIZE, HEADS, Decoder, calls, runner, target_logits
from helpers.runtimes import assert_close


def constant(name, shape):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.zeros(shape, "float32")))


def branch(name, nodes, outputs, renamed):
    """The nodes that the outputs need, with other inputs."""
    needed, kept = {port.name for port in outputs}, []
    for node in reversed(nodes):
        if node.output[0] in needed:
            kept.insert(0, copy := onnx.NodeProto.FromString(node.SerializeToString()))
            copy.input[:] = [renamed.get(each, each) for each in node.input]
            needed.update(copy.input)
    return helper.make_graph(kept, name, [], outputs)


def write_merged(decoder, path, changed_rank=None):
    """The branch for the first call has another value for the last constant of `changed_rank`."""
    model = onnx.load(decoder.onnx(path))
    graph = model.graph
    empty = {port.name: f"no_{port.name[16:]}" for port in graph.input if "past" in port.name}
    first = [*(constant(name, (1, decoder.shared_heads, 0, HEAD_SIZE)) for name in empty.values()), *graph.node]
    later, skipped = [*graph.node], {}
    for name in (node.name for node in graph.node if node.name.startswith("heard")):
        skipped[name], shape = f"past_key_values.{name}", ["batch", HEADS, "frames", HEAD_SIZE]
        graph.input.append(helper.make_tensor_value_info(skipped[name], onnx.TensorProto.FLOAT, shape))
        graph.output.append(helper.make_tensor_value_info(f"present.{name}", onnx.TensorProto.FLOAT, shape))
        first.append(helper.make_node("Identity", [name], [f"present.{name}"]))
        later.append(constant(f"present.{name}", (0, HEADS, 1, HEAD_SIZE)))
    if decoder.is_legacy:  # it was traced on one token, which needs no mask
        skipped |= {node.name: node.input[0] for node in later if node.name.startswith("masked")}
    if changed_rank is not None:
        tensor = [tensor for tensor in graph.initializer if len(tensor.dims) == changed_rank][-1]
        graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.02), "changed"))
        empty[tensor.name] = "changed"
    branches = {
        "then_branch": branch("later", later, graph.output, skipped),
        "else_branch": branch("first", first, graph.output, empty),
    }
    for port in (port for port in graph.input if port.name == "attention_mask"):  # as in the model for the first call
        port.type.tensor_type.shape.dim[1].dim_param = "new"
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], [port.name for port in graph.output], **branches))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)
    return path


def flagged_calls():
    return [feed | {"use_cache_branch": np.array([at > 0])} for at, feed in enumerate(calls())]


def merged_logits(decoder, path):
    """As optimum runs it, which keeps a cache for which it gets a placeholder."""
    names = [port.name for port in onnx.load(path).graph.input if "past" in port.name]
    state, call, rows = dict.fromkeys(names, np.zeros((1, decoder.shared_heads, 0, HEAD_SIZE), "f")), runner(path), []
    for feed in flagged_calls():
        logits, *after = call(feed | state, ["logits", *(name.replace("past_key_values", "present") for name in names)])
        state = {name: new if new.size else state[name] for name, new in zip(names, after)}
        rows.append(logits[0, -1])
    return np.array(rows)


@pytest.mark.parametrize("decoder", [Decoder("llama"), Decoder("speech"), Decoder("speech", is_legacy=True)])
def test_one_graph_serves_the_first_call_and_the_later_ones(decoder, tmp_path):
    path = write_merged(decoder, tmp_path / "a.onnx")
    conversion = mconv.convert(path, tmp_path / "b.param", check=False)
    assert_close(target_logits(conversion, flagged_calls()), merged_logits(decoder, path))
    assert all(port.shape == ("new+old",) for port in conversion.inputs if port.name == "attention_mask")
    assert ("MultiHeadAttention" in conversion.files[0].read_text()) == (decoder.family == "speech")


def test_the_check_runs_both_branches_of_the_source(tmp_path):
    speech = Decoder("speech")
    conversion = mconv.convert(write_merged(speech, tmp_path / "a.onnx"), tmp_path / "a.param")
    assert conversion.status == "ok" and "a prompt and 3 steps" in conversion.check.exercised
    other = write_merged(speech, tmp_path / "b.onnx", changed_rank=0)
    assert mconv.check(other, conversion.files[0]).verdict == "different"


def test_branches_with_other_weights_are_refused(tmp_path):
    path = write_merged(Decoder("gpt2"), tmp_path / "a.onnx", changed_rank=2)
    with pytest.raises(mconv.ModelError, match="different shapes"):
        mconv.convert(path, tmp_path / "b.param", check=False)
