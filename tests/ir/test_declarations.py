"""Ops are declared once, and a node that does not fit its declaration cannot be built."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from mconv.converters.ncnn.custom import CustomLayer
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node

ROOT = Path(__file__).parents[2]
WINDOW = {"strides": (1,), "dilations": (1,), "pads": ((0, 0),)}
X, WEIGHT, BIAS = Value((1, 2, 5), "float32"), Value((3, 2, 1), "float32"), Value((3,), "float32")


def test_every_declared_op_and_family_is_exported():
    for module in pkgutil.iter_modules(ops.__path__, "mconv.ir.ops."):
        for name, op in inspect.getmembers(importlib.import_module(module.name), inspect.isclass):
            if issubclass(op, Node):
                assert getattr(ops, name) is op
                assert (name in ops.OPS) != op.is_abstract
                assert op.__doc__


def test_no_op_derives_from_another_and_every_attribute_has_a_type():
    """Handlers are looked up by exact class, so they would miss an op that passes for another."""
    for op in ops.OPS.values():
        assert all(base.is_abstract for base in op.__mro__[1:] if issubclass(base, Node))
        assert not any(isinstance(declared.annotation, str) for declared in op.signature.attributes.values())


def test_named_inputs_are_views_of_the_list():
    node = ops.Conv(X, WEIGHT, **WINDOW)
    assert (node.inputs, node.bias, node.group) == ([X, WEIGHT, None], None, 1)
    node.inputs[2] = BIAS
    assert node.bias is BIAS
    assert ops.Conv(X, weight=WEIGHT, bias=BIAS, **WINDOW).inputs == node.inputs
    joined = ops.Concat([X, WEIGHT, BIAS], axis=0)
    assert joined.inputs == joined.parts == [X, WEIGHT, BIAS]


def test_a_rebuilt_node_keeps_the_attributes_that_do_not_change():
    b = Builder(Graph())
    first = b.op(ops.Conv, X, WEIGHT, **WINDOW | {"strides": (2,)}).produced_by(ops.WeightedLayer)
    second = b.rebuild(first, X, WEIGHT, BIAS, pads=((1, 1),))
    assert (first.y.shape, second.shape, second.producer.bias) == ((1, 3, 3), (1, 3, 4), BIAS)
    assert second.produced_by(ops.Linear, ops.Pool) is None


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.Conv(X, WEIGHT, **WINDOW, groups=2), 'Conv has no attribute "groups"'),
        (lambda: ops.Softmax(X), 'Softmax lacks its attribute "axis"'),
        (lambda: ops.Add(X), 'Add lacks its input "right"'),
        (lambda: ops.Add(X, None), 'Add lacks its input "right"'),
        (lambda: ops.Relu(X, X), r"Relu takes the inputs \(x\), but gets 2"),
        (lambda: ops.Concat([X, None], axis=0), 'Concat lacks its input "parts"'),
        (lambda: ops.Unary(X), "Unary is a family"),
        (lambda: ops.Relu(X).with_inputs([X], alpha=1), 'Relu has no attribute "alpha"'),
        (lambda: ops.Linear(X, WEIGHT).with_inputs([X, WEIGHT]), "but gets 2"),
    ],
)
def test_a_node_that_does_not_fit_fails_at_once(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_an_attribute_among_the_inputs_fails_where_it_is_declared():
    with pytest.raises(TypeError, match=r"Shrink\.bias is no input"):

        class Shrink(ops.Unary):
            bias: float


def custom_layer():
    layer = object.__new__(CustomLayer)
    layer._b = Builder(Graph())
    return layer


def test_plugins_may_apply_the_released_ops():
    released = """Abs Acos Acosh Add And Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Cos
    Cosh Div Equal Erf Exp Expm1 FMod Floor FloorDiv Greater GreaterOrEqual Less LessOrEqual Log Log1p Max Min Mish Mod
    Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Sub Swish Tan Tanh Trunc Xor"""
    with pytest.raises(Unsupported) as refusal:
        custom_layer().apply("Elu", X)
    assert str(refusal.value).endswith(f"one of Where, {', '.join(released.split())}")
    assert custom_layer().apply("Mul", X, 2).produced_by(ops.Mul)


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min", "Prod"])
def test_plugins_name_reductions_by_their_kind(kind):
    layer, numbers = custom_layer(), np.float32([[1, -2, 3], [-4, 5, 7]])
    result = layer.reduce(kind, layer.constant(numbers), [1]).array()
    np.testing.assert_allclose(result[0], getattr(np, kind.lower())(numbers, 1, keepdims=True))


def test_the_manual_shows_the_present_ops_code_and_text_form(capsys):
    page = (ROOT / "docs" / "internals" / "ir.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "tools" / "generate_tables.py"))["with_ir_table"](page), "run `make docs`"
    blocks = dict(reversed(re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)))
    assert blocks["py"] == inspect.getsource(ops.LeakyRelu)
    exec(blocks["python"], {})
    assert capsys.readouterr().out == blocks["text"]
