"""The verifier accepts what the builder makes, and rejects each kind of broken graph."""

from types import SimpleNamespace

import numpy as np
import pytest

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.ir.ops.control import branch
from mconv.ir.tensors import MemoryTensor
from mconv.ir.verifier import InvalidGraph, verify
from mconv.passes.loops.building import loop

H, W = dims.symbol("H"), dims.symbol("W")


def sound_model():
    """A graph with weights, a size that comes from the data, a branch and a loop. Its nodes go by their op."""
    x, flag = Value((1, 3, H, W), "float32", "x"), Value((), "bool", "flag")
    b = Builder(graph := Graph([x, flag]))
    b.origins = (Origin("7", "stem", "Convolution"),)
    weight = b.const(np.ones((4, 3, 1, 1)), "float32")
    y = b.op(ops.Conv, x, weight, strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))
    b.origins = ()
    y = b.op(ops.Gelu, y)
    (y,) = branch(b, flag, [y], [lambda given: [b.op(ops.Abs, *given)], lambda given: [b.op(ops.Neg, *given)]])
    (y,) = loop(b, 3, None, [y], [], lambda given: [b.const(True), b.op(ops.Exp, given[1])])
    found = b.op(ops.NonZero, b.cast(y, "bool"))
    graph.outputs = [Output("y", y), Output("numbers", b.iota(found.shape[1], "int64"))]
    return SimpleNamespace(graph=graph, **{node.op_type: node for node in graph.walk()})


def move_to_front(graph, node):
    graph.nodes.remove(node)
    graph.nodes.insert(0, node)


def stray():
    return Value((1, 4, H, W), "float32", "stray")


FAULTS = {
    "input with a producer": (lambda m: setattr(m.Conv.x, "producer", m.Gelu), "the input x.* has a producer"),
    "input listed twice": (lambda m: m.graph.inputs.append(m.Conv.x), "the input x.* is defined a second time"),
    "undefined value": (lambda m: setattr(m.Gelu, "x", stray()), r"node 1 \(Gelu\).*stray.*neither a constant"),
    "undefined output": (lambda m: setattr(m.graph.outputs[0], "value", stray()), 'the output "y" is stray'),
    "producer is gone": (lambda m: m.graph.nodes.remove(m.Conv), r"\(Gelu\).*no node of this graph produces"),
    "wrong producer": (lambda m: setattr(m.Gelu.y, "producer", m.Conv), r"\(Gelu\).*does not name it as its producer"),
    "no producer": (lambda m: setattr(m.Gelu.y, "producer", None), r"\(Gelu\).*does not name it as its producer"),
    "node listed twice": (lambda m: m.graph.nodes.append(m.Gelu), r"\(Gelu\).*is defined a second time"),
    "wrong order": (lambda m: move_to_front(m.graph, m.Gelu), r"node 0 \(Gelu\).*before its producer runs"),
    "cycle": (lambda m: setattr(m.Gelu, "x", m.Gelu.y), r"\(Gelu\).*before its producer runs"),
    "size before its node": (lambda m: move_to_front(m.graph, m.Iota), r"\(Iota\): it uses the size #\d+, which"),
    "size defined twice": (lambda m: setattr(m.NonZero, "defines", ("H",)), "defines the size H a second time"),
    "size not defined": (lambda m: setattr(m.NonZero, "defines", ()), r"\(NonZero\): it defines fewer sizes"),
    "size without a use": (lambda m: setattr(m.Gelu, "defines", ("#x",)), r"\(Gelu\): it defines more sizes"),
    "too many inputs": (lambda m: m.Gelu.inputs.append(m.Conv.y), r"Gelu takes the inputs \(x\), but gets 2"),
    "too few inputs": (lambda m: m.Conv.inputs.pop(), r"\(x, weight, bias\), but gets 2"),
    "absent input": (lambda m: setattr(m.Conv, "weight", None), 'lacks its input "weight"'),
    "array as an input": (lambda m: setattr(m.Conv, "bias", 0.5), 'its input "bias" is no value, but a float'),
    "absent attribute": (lambda m: delattr(m.Conv, "strides"), 'lacks its attribute "strides"'),
    "float for an int": (lambda m: setattr(m.Conv, "group", 1.0), "group=1.0 is no int"),
    "list for a tuple": (lambda m: setattr(m.Conv, "strides", [1, 1]), r"strides=\[1, 1\] is no tuple\[int, ...\]"),
    "flat pads": (lambda m: setattr(m.Conv, "pads", (0, 0, 0, 0)), "is no Pads"),
    "unknown mode": (lambda m: setattr(m.Gelu, "approximate", "fast"), "approximate='fast' is no Literal"),
    "wrong element type": (lambda m: setattr(m.Gelu.y, "dtype", "int32"), r"\(Gelu\).*inference gives float32"),
    "wrong rank": (lambda m: setattr(m.Gelu.y, "shape", (1, 4, H)), r"\(Gelu\).*inference gives"),
    "wrong size": (lambda m: setattr(m.Gelu.y, "shape", (1, 5, H, W)), r"\(Gelu\).*inference gives"),
    "swapped sizes": (lambda m: setattr(m.Gelu.y, "shape", (1, 4, W, H)), r"\(Gelu\).*inference gives"),
    "stale shape": (lambda m: setattr(m.Conv, "strides", (2, 2)), r'layer 7 "stem" \(Convolution\): its result is'),
    "inputs do not fit": (lambda m: setattr(m.Conv, "group", 2), "inference fails: the channels .* do not match"),
    "too many results": (lambda m: m.Gelu.outputs.append(stray()), "it has 2 results, but should have 1"),
    "constant of another shape": (
        lambda m: setattr(m.Conv.weight, "const", MemoryTensor(np.ones(12, "float32"))),
        r"holds a constant float32\[12\]",
    ),
    "fault in a body": (
        lambda m: setattr(m.Neg.y, "dtype", "int32"),
        r"node 2 \(If\): in its else_body, node 0 \(Neg\)",
    ),
    "body looks outside": (lambda m: setattr(m.Exp, "x", m.Gelu.y), r"in its body, .*no node of this graph produces"),
    "body takes too little": (lambda m: m.If.inputs.append(m.Conv.y), r"\(If\): its then_body takes"),
    "branches disagree": (lambda m: m.If.else_body.outputs.clear(), r"\(If\): its else_body gives \(\)"),
    "loop without a step": (lambda m: m.Loop.body.inputs.pop(0), r"\(Loop\): its body takes"),
    "loop without a condition": (lambda m: m.Loop.body.outputs.pop(0), r"\(Loop\): its body gives"),
}


def test_a_built_graph_is_sound_and_stays_as_it_is():
    graph = sound_model().graph
    before = repr(graph)
    verify(graph)
    assert repr(graph) == before


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_a_broken_graph_is_rejected(damage, message):
    damage(model := sound_model())
    with pytest.raises(InvalidGraph, match=message):
        verify(model.graph)


def test_a_shape_may_use_either_of_two_sizes_that_must_be_equal():
    x = Value((H, W), "float32", "x")
    b = Builder(graph := Graph([x]))
    b.op(ops.Relu, x).shape = (H, H)
    with pytest.raises(InvalidGraph, match="shape inference gives"):
        verify(graph)
    b.same_size(H, W)
    verify(graph)
