"""Steps of arithmetic, logic, reduction and control flow."""

import math

from onnx import helper

from random_graphs.draft import port
from random_graphs.steps import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    any_axis,
    chance,
    number,
    operand,
    pick,
    reduced,
    size_of,
    step,
)

_ANY_RANK = range(7)
_UNARY = """Abs Neg Relu Relu Sigmoid Tanh Erf Softplus Softsign HardSwish Mish Sin Cos Atan Asinh Sinh Cosh Exp
Floor Ceil Round Sign Identity""".split()  # noqa: SIM905
_REDUCTIONS = ("Sum", "Mean", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")


@step(6, _ANY_RANK)
def unary(d, x):
    return d.op(pick(d, *_UNARY), x)


@step(5, _ANY_RANK)
def activation(d, x):
    alpha, beta = pick(d, 0.2, -0.3, 1.0, 1.5, 0.0, 1 / 6, -2.0), pick(d, 0.5, 0.0, -0.4, 1.0, 1.6)
    kind = pick(
        d, "LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "HardSigmoid", "gate", "Selu", "Shrink", "Clip", "Gelu"
    )
    if kind in ("HardSigmoid", "gate"):
        gate = d.op("HardSigmoid", x, alpha=alpha, beta=beta)
        return d.op("Mul", x, gate) if kind == "gate" else gate
    if kind == "Clip":
        return d.op(kind, x, *(number(d) if chance(d, 0.7) else None for _ in range(2)))
    special = {
        "Selu": {"alpha": alpha, "gamma": beta},
        "Shrink": {"bias": alpha, "lambd": beta},
        "Gelu": {"approximate": pick(d, "none", "tanh")},
    }
    return d.op(kind, x, **special.get(kind, {"alpha": alpha}))


@step(10, _ANY_RANK)
def binary(d, x):
    kind = pick(d, "Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "PRelu", "Sum", "Mean", "Mod")
    operands = [x, operand(d, x)][:: pick(d, 1, 1, -1)]
    return d.op(kind, *operands, **{"fmod": 1} if kind == "Mod" else {})


@step(3, _ANY_RANK)
def function_with_a_pole(d, x):
    """Its result may be infinite. What follows makes that finite again."""
    base = d.op(pick(d, "Relu", "Relu", "Abs", "Sigmoid", "Softplus", "Exp"), x)
    y = pick(
        d,
        lambda: d.op(pick(d, "Log", "Log", "Reciprocal", "Sqrt", "Exp"), base),
        lambda: d.op("Div", operand(d, x), pick(d, base, x)),
        lambda: d.op("Reciprocal", d.op("Sqrt", base)),
        lambda: d.op("Reciprocal", d.op("Add", d.op("Exp", x), 1.0)),
        lambda: d.op("Pow", pick(d, base, x), pick(d, -2.0, -1.0, -0.5, 0.0, 0.3, 2.0, 3.0, 5.0, operand(d, x))),
        lambda: d.op(pick(d, "Asin", "Acos", "Atanh"), d.op("Clip", x, -1.0, 1.0)),
    )()
    return pick(
        d,
        lambda: d.op("Clip", y, -8.0, 5.0),
        lambda: d.op("Min", d.op("Max", y, -8.0), 9.0),
        lambda: d.op(pick(d, "Sigmoid", "Tanh", "Atan"), y),
        lambda: d.op("Exp", d.op("Neg", d.op("Abs", y))),
        lambda: d.op("Where", d.op("Greater", base, 0.0), y, operand(d, x)),
    )()


@step(1, _ANY_RANK)
def quantization(d, x):
    scale, (dtype, zero_point) = (
        pick(d, 0.05, 0.125, 0.3),
        pick(d, ("uint8", 128), ("uint8", 7), ("int8", 0), ("int8", -9)),
    )
    settings = scale, d.const(zero_point, dtype)
    return d.op("DequantizeLinear", d.op("QuantizeLinear", x, *settings), *settings)


@step(1, _ANY_RANK)
def rounded_quotient(d, x):
    """As an index is taken apart into a row and a column."""
    index = d.op("Round", d.op("Clip", d.op("Mul", x, 30.0), -900.0, 900.0))
    divisor = pick(d, 3.0, 7.0, -14.0, 41.0, d.op("Cast", size_of(d, x, -1), to=FLOAT) if x.rank else 10.0)
    quotient = d.op("Div", index, divisor)
    return d.op("Cast", quotient, to=INT32) if chance(d, 0.25) else d.op(pick(d, "Floor", "Ceil", "Round"), quotient)


def condition(d, x):
    truth = d.op("Cast", x, to=BOOL) if chance(d, 0.1) else d.op(pick(d, *_COMPARISONS), x, operand(d, x))
    if chance(d, 0.3):
        truth = d.op(pick(d, "And", "Or", "Xor"), truth, d.op(pick(d, *_COMPARISONS), operand(d, x), x))
    return d.op("Not", truth) if chance(d, 0.2) else truth


@step(4, _ANY_RANK)
def choice(d, x):
    if chance(d, 0.3):
        return d.op("Cast", condition(d, x), to=FLOAT)
    return d.op("Where", condition(d, x), *[x, operand(d, x)][:: pick(d, 1, -1)])


@step(1)
def masked_softmax(d, x):
    fill = pick(d, -math.inf, -1e4, -3.4e38)
    return d.op("Softmax", d.op("Where", condition(d, x), x, fill), axis=any_axis(d, x))


@step(3, _ANY_RANK)
def integer_arithmetic(d, x):
    to, dtype = pick(d, (INT32, "int32"), (INT64, "int64"))
    y = first = d.op("Cast", d.op("Clip", d.op("Mul", x, pick(d, 1.0, 4.0, 30.0)), -300.0, 300.0), to=to)
    for _ in range(pick(d, 0, 1, 1, 2, 3)):
        kind = pick(d, "Add", "Sub", "Mul", "Div", "Div", "Mod", "Mod", "Max", "Min", "Abs", "Neg", "Sign", "Cast")
        if kind == "Cast":
            narrow = pick(d, BOOL, helper.TensorProto.INT8, helper.TensorProto.UINT8, FLOAT)
            y = d.op("Cast", d.op("Cast", y, to=narrow), to=to)
        elif kind in ("Abs", "Neg", "Sign"):
            y = d.op(kind, y)
        else:
            other = first if chance(d, 0.2) else d.const(pick(d, 1, 2, 3, 7, -1, -2, -3), dtype)
            y = d.op(kind, y, other, **{"fmod": pick(d, 0, 1)} if kind == "Mod" else {})
    if x.rank and chance(d, 0.2):
        y = reduced(d, f"Reduce{pick(d, 'Sum', 'Max', 'Min', 'Mean')}", y, [any_axis(d, x)], pick(d, 0, 1))
    return y if chance(d, 0.2) else d.op("Cast", y, to=FLOAT)


@step(5)
def reduction(d, x):
    axes = d.rng.sample(range(-x.rank, 0) if chance(d) else range(x.rank), min(pick(d, 1, 1, 2, 3, 6), x.rank))
    y = reduced(d, f"Reduce{pick(d, *_REDUCTIONS)}", x, axes, pick(d, 0, 1, 1))
    return d.op(pick(d, "Sub", "Mul", "Div"), x, y) if chance(d, 0.3) else y


@step(4)
def along_an_axis(d, x):
    kind, axis = pick(d, "Softmax", "Softmax", "LogSoftmax", "Hardmax", "CumSum", "LpNormalization"), any_axis(d, x)
    if kind == "CumSum":
        return d.op(kind, x, axis, exclusive=pick(d, 0, 1), reverse=pick(d, 0, 1))
    return d.op(kind, x, axis=axis, **{"p": pick(d, 1, 2)} if kind == "LpNormalization" else {})


@step(2)
def best_entries(d, x):
    axis = any_axis(d, x)
    if chance(d, 0.3):
        return d.op("TopK", x, [pick(d, 1, 2, 3)], axis=axis, largest=pick(d, 0, 1), outputs=2)[0]
    keepdims = pick(d, 0, 1)
    best = d.op(pick(d, "ArgMax", "ArgMin"), x, axis=axis, keepdims=keepdims, select_last_index=pick(d, 0, 0, 1))
    if keepdims and chance(d):
        return d.op("GatherElements", x, best, axis=axis)
    return best if chance(d) else d.op("Cast", best, to=FLOAT)


def _body(d, x):
    """Nodes that lead from the name `x` to a tensor of its shape, and the name of that."""
    first, second = d.new_name(), d.new_name()
    nodes = [
        d.node(pick(d, "Tanh", "Relu", "Neg", "Sin", "Identity"), [x], [first]),
        d.node(pick(d, "Add", "Mul", "Sub", "Max"), [first, pick(d, x, number(d))], [second]),
    ]
    return nodes, second


@step(1)
def branch(d, x):
    def graph():
        nodes, result = _body(d, x.name)
        return helper.make_graph(nodes, "branch", [], [port(result, "float32")])

    if chance(d):
        test = d.op(pick(d, *_COMPARISONS), d.op("Gather", d.op("Shape", x), any_axis(d, x)), pick(d, 1, 4, 8))
    else:
        test = d.op("Greater", reduced(d, "ReduceSum", x, list(range(x.rank)), 0), number(d))
    return d.op("If", test, then_branch=graph(), else_branch=graph())


@step(1)
def loop(d, x):
    counter, going, carried, goes_on, position, total, scanned = (d.new_name() for _ in range(7))
    nodes, result = _body(d, carried)
    nodes += [
        d.node("Cast", [counter], [position], to=FLOAT),
        d.node(pick(d, "Add", "Mul"), [result, pick(d, position, x, 0.5)], [total]),
        d.node("Identity", [pick(d, total, carried, result)], [scanned]),
        d.node("Less", [counter, pick(d, 0, 2)], [goes_on])
        if chance(d, 0.3)
        else d.node("Identity", [going], [goes_on]),
    ]
    inputs = [port(counter, "int64", []), port(going, "bool", []), port(carried, "float32")]
    outputs = [port(goes_on, "bool", []), port(total, "float32"), port(scanned, "float32")]
    trips = pick(d, 1, 2, 3, 5) if chance(d, 0.7) else d.op("Gather", d.op("Shape", x), any_axis(d, x))
    return pick(d, *d.op("Loop", trips, True, x, body=helper.make_graph(nodes, "body", inputs, outputs), outputs=2))
