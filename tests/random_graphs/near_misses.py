"""The graphs of the rules' own test cases, with other sizes and with small changes that a rule must not overlook."""

import importlib
import pkgutil

import numpy as np
import onnx
from onnx import helper, numpy_helper

import cases
from cases.rules import CASES
from helpers.graphs import build_graph
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.profile import Findings, Profile
from mconv.errors import Unsupported
from mconv.ir import dims
from random_graphs.draft import Draft, Invalid
from random_graphs.inputs import Input, random_cases
from random_graphs.steps import BOOL, FLOAT, INT32, chance, pick

for _module in pkgutil.iter_modules(cases.__path__):
    if _module.name.endswith("_rules"):
        importlib.import_module(f"cases.{_module.name}")
RULES = sorted({case.rule.name for case in CASES})
_OPSET = 18
_SIBLINGS = [
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Relu", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "Softplus", "Exp", "Sqrt", "Floor", "Sin", "Cos"),
    ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceLogSumExp"),
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    ("Softmax", "LogSoftmax"),
    ("And", "Or", "Xor"),
]


def near_miss(rng, folder, name):
    """A draft from a case of the rule `name`, and the names of its outputs."""
    options = [case for case in CASES if case.rule.name == name]
    firing = [case for case in options if case.result]
    case = rng.choice(firing if rng.random() < 0.75 else options)
    for attempt in range(12):
        if attempt == 8:  # a case in which the rule declines may not be a model at all
            case = rng.choice(firing)
        try:
            inputs, first_sizes = _inputs(rng, case, may_change=attempt < 8)
            model = _as_onnx(case, inputs, folder)
            d = Draft(rng, inputs, random_cases(rng, inputs, first_sizes), _OPSET)
            return d, _add_changed(d, model.graph, changes=pick(d, 0, 1, 1, 1, 2, 3) if attempt < 11 else 0)
        except Invalid:
            continue
    raise AssertionError(f'the case "{case.name}" of {name} does not run as it stands')


def _inputs(rng, case, may_change):
    """Equal sizes change alike, as they often have to agree."""
    shapes = [getattr(given, "shape", given) for given in case.inputs]
    changed = {}
    for size in dict.fromkeys(size for shape in shapes for size in shape):
        if not isinstance(size, int):
            changed[size] = str(size)
        elif may_change and rng.random() < 0.35:
            changed[size] = rng.choice([f"S{size}", f"S{size}", 1, size + 1, 2 * size, rng.choice([2, 3, 4, 8])])
    inputs = []
    for at, (given, shape) in enumerate(zip(case.inputs, shapes)):
        inputs.append(Input(f"in{at}", tuple(changed.get(size, size) for size in shape)))
        if isinstance(given, np.ndarray) and given.dtype != "float32":
            low, high = int(given.min()), int(given.max())
            inputs[-1] = Input(
                f"in{at}", inputs[-1].shape, given.dtype.name, low - (low == 1) * rng.choice([0, 1]), high
            )
    return inputs, {name: size for size, name in changed.items() if isinstance(name, str) and isinstance(size, int)}


def _as_onnx(case, inputs, folder):
    shapes = [tuple(dims.symbol(size) if isinstance(size, str) else size for size in each.shape) for each in inputs]
    try:
        graph = build_graph(case.build, *shapes, dtypes=[each.dtype for each in inputs])
    except (Unsupported, ArithmeticError, LookupError, TypeError, ValueError):  # the case needs its own sizes
        raise Invalid from None
    # Without the passes, which would apply rules.
    writer = OnnxWriter(graph, Profile("onnx", opset=_OPSET), Findings(), _OPSET)
    if writer.obstacles:
        raise Invalid
    return onnx.load(writer.save(folder / "case.onnx")[0])


def _add_changed(d, graph, changes):
    for tensor in graph.initializer:
        d.const(numpy_helper.to_array(tensor), name=tensor.name)
    outputs = [each.name for each in graph.output]
    chosen = d.rng.choices(range(len(graph.node)), k=changes) if graph.node else []
    for at, node in enumerate(graph.node):
        for _ in range(chosen.count(at)):
            pick(d, _change_constant, _change_constant, _change_attribute, _change_op, _change_operand)(d, node)
        results = d.add(node)
        if changes and chance(d, 0.06):
            outputs.append(results[0].name)
    d.results += map(d.tensor, outputs[::-1])
    return list(dict.fromkeys(outputs))


def _change_constant(d, node):
    slots = [slot for slot, name in enumerate(node.input) if name in d.constants and d.constants[name].size]
    if not slots:
        return _change_operand(d, node)
    slot = pick(d, *slots)
    array = d.constants[node.input[slot]]
    one_changed = array.copy()
    one_changed.flat[d.rng.randrange(array.size)] = pick(d, 0, 1, 2)
    options = [one_changed, np.flip(array), array[None], array[..., None], array.ravel(), array.ravel()[0]]
    if array.dtype.kind == "f":
        options += [-array, np.zeros_like(array), array * 1.02, array + 1, array * 50, array / 50]
        options += [np.full((1,) * pick(d, 3, 5), array.flat[0]), np.stack([array, array * 1.5])]
    elif array.dtype.kind == "i":
        options += [-array, array + 1, array - 1, np.roll(array, 1)]
    node.input[slot] = d.const(pick(d, *options), array.dtype).name
    return None


def _change_attribute(d, node):
    if not node.attribute:
        return _change_op(d, node)
    attribute = pick(d, *node.attribute)
    if attribute.ints and attribute.name == "perm":
        attribute.ints[:] = d.rng.sample(list(attribute.ints), len(attribute.ints))
    elif attribute.ints:
        attribute.ints[d.rng.randrange(len(attribute.ints))] = pick(d, 0, 1, 2, 3)
    elif attribute.name == "to":
        attribute.i = pick(d, BOOL, INT32, FLOAT)
    elif attribute.name == "keepdims":
        attribute.i = 1 - attribute.i
    elif attribute.type == attribute.INT:
        attribute.i = pick(d, 0, 1, -1, attribute.i + 1, attribute.i - 1)
    elif attribute.type == attribute.FLOAT:
        attribute.f *= pick(d, 2, 0.5) if attribute.name == "epsilon" else pick(d, -1, 0, 2, 7)
    elif attribute.s in (b"CRD", b"DCR", b"constant", b"reflect"):
        attribute.s = {b"CRD": b"DCR", b"DCR": b"CRD"}.get(attribute.s, b"edge")
    return None


def _change_op(d, node):
    for family in _SIBLINGS:
        if node.op_type in family:
            node.op_type = pick(d, *family)


def _change_operand(d, node):
    """Swaps two, takes an earlier tensor for one, or puts an op before it."""
    if not node.input or not node.input[0]:
        return
    slot = d.rng.randrange(min(len(node.input), 2))
    if not node.input[slot]:
        return
    x, kind = d.tensor(node.input[slot]), pick(d, "swap", "earlier", "op")
    if kind == "swap" and node.op_type in (*_SIBLINGS[0], *_SIBLINGS[3], "MatMul", "Concat", "Pow"):
        node.input[:] = node.input[::-1]
    elif kind == "earlier":
        alike = [name for name, array in d.cases[0].items() if (array.shape, array.dtype) == (x.sizes, x.dtype)]
        node.input[slot] = pick(d, *alike)
    elif chance(d):
        node.input[slot] = d.op(pick(d, "Neg", "Abs", "Relu"), x).name
    else:
        narrowed = d.op("Cast", x, to=pick(d, BOOL, INT32))
        node.input[slot] = d.op("Cast", narrowed, to=helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))).name
