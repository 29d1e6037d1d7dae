"""An ONNX graph that grows node by node. onnxruntime runs each node as it is added, so no op needs a shape rule."""

import re
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from random_graphs.runtimes import onnxruntime_model

_MAX_ELEMENTS, _MAX_RANK = 50_000, 6


class Invalid(Exception):
    """A step that does not fit the graph."""


@dataclass(eq=False)
class Tensor:
    """`arrays` has its content by the number of the case. In `shape`, None is a size that differs among the cases."""

    name: str
    arrays: dict

    def __post_init__(self):
        first = self.arrays[0]
        self.sizes, self.rank, self.dtype = first.shape, first.ndim, first.dtype.name
        if any(array.ndim != first.ndim for array in self.arrays.values()):
            raise Invalid
        columns = zip(*(array.shape for array in self.arrays.values()))
        self.shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in columns)


def make_model(nodes, inputs, outputs, opset, constants=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def port(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def as_text(path):
    """An ONNX file in short, with its small constants in place."""
    model = onnx.load(path)
    shown = {
        each.name: str(array.tolist() if array.size <= 8 else array.shape) + "f" * (array.dtype.kind == "f")
        for each in model.graph.initializer
        for array in [numpy_helper.to_array(each)]
    }
    lines = [f"opset {model.opset_import[0].version}", *map(helper.printable_value_info, model.graph.input)]
    for node in model.graph.node:
        node.input[:] = [shown.get(name, name) for name in node.input]
        lines.append(" ".join(re.sub(r'"|: \w+ (?==)', "", onnx.printer.to_text(node)).split()))
    return "\n".join([*lines, f"outputs: {' '.join(each.name for each in model.graph.output)}"])


def names_read(node):
    """Its inputs, and those of the nodes in its bodies."""
    inner = [name for each in node.attribute for child in each.g.node for name in names_read(child)]
    return [name for name in dict.fromkeys([*node.input, *inner]) if name]


def node_runner(node, arrays, opset):
    """A function that runs one node on arrays by name, which have the types of these."""
    names = [name for name in names_read(node) if name in arrays]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    model = make_model([node], [port(name, arrays[name].dtype) for name in names], outputs, opset)
    run = onnxruntime_model(model.SerializeToString())
    return lambda given: dict(zip(filter(None, node.output), run([given[name] for name in names])))


class Draft:
    def __init__(self, rng, inputs, cases, opset):
        self.rng, self.numbers = rng, np.random.default_rng(rng.getrandbits(32))
        self.inputs, self.opset = inputs, opset
        self.nodes, self.constants = [], {}
        # All arrays by name, for each case in which every node so far runs.
        self.cases = {at: {each.name: array for each, array in zip(inputs, case)} for at, case in enumerate(cases)}
        # What later steps may take as data.
        self.results = [self.tensor(each.name) for each in inputs]
        self._count = 0

    def tensor(self, name):
        return Tensor(name, {at: arrays[name] for at, arrays in self.cases.items()})

    def new_name(self):
        self._count += 1
        return f"t{self._count}"

    def const(self, content, dtype=None, name=None):
        array, name = np.asarray(content, dtype), name or self.new_name()
        self.constants[name] = array.astype("float32") if array.dtype == "float64" else array
        for arrays in self.cases.values():
            arrays[name] = self.constants[name]
        return self.tensor(name)

    def weights(self, *shape, low=-1.0, high=1.0):
        if None in shape:
            raise Invalid
        return self.const(self.numbers.uniform(low, high, shape))

    def node(self, kind, inputs, outputs, **attributes):
        """A node that is not added. Plain numbers and lists become constants, and None is an absent input."""
        given = [each if each is None or isinstance(each, Tensor | str) else self.const(each) for each in inputs]
        while given and given[-1] is None:
            given.pop()
        return helper.make_node(kind, [getattr(each, "name", each or "") for each in given], outputs, **attributes)

    def op(self, kind, *inputs, outputs=1, **attributes):
        results = self.add(self.node(kind, inputs, [self.new_name() for _ in range(outputs)], **attributes))
        return results[0] if outputs == 1 else results

    def add(self, node):
        """The cases in which the node fails are dropped. It must run in the first."""
        try:
            run = node_runner(node, self.cases[0], self.opset)
        except Exception:
            raise Invalid from None
        for at, arrays in list(self.cases.items()):
            try:
                if node.op_type in ("Div", "Mod") and not _may_divide(arrays[node.input[1]]):
                    raise Invalid
                results = run(arrays)
                if any(each.size > _MAX_ELEMENTS or each.ndim > _MAX_RANK for each in results.values()):
                    raise Invalid
                if node.op_type == "Concat" and not _can_join(node, arrays):
                    raise Invalid
                if not _has_whole_windows(node, arrays, results) or _assigns_twice(node, arrays):
                    raise Invalid
                arrays.update(results)
            except Exception:
                if at == 0:
                    raise Invalid from None
                del self.cases[at]
        self.nodes.append(node)
        return [self.tensor(name) for name in node.output if name]

    @contextmanager
    def attempt(self):
        """Takes a step back if it is invalid, or leaves a single case of several."""
        count, cases = len(self.nodes), dict(self.cases)
        try:
            yield
            if len(self.cases) == 1 < len(cases):
                raise Invalid
        except Invalid:
            self.cases = cases
            del self.nodes[count:]

    def model(self, outputs):
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed.update(names_read(node))
        inputs = [port(each.name, each.dtype, each.shape) for each in self.inputs if each.name in needed]
        results = [port(each.name, each.dtype, [None] * each.rank) for each in map(self.tensor, outputs)]
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in needed]
        return make_model(nodes, inputs, results, self.opset, constants)


def _has_whole_windows(node, arrays, results):
    """For an input smaller than the kernel, onnxruntime makes up a size where the specification has none."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if "kernel_shape" in given and not arrays[node.input[0]].size:
        return False
    if "kernel_shape" not in given or node.op_type == "ConvTranspose" or given.get("auto_pad", b"").startswith(b"SAME"):
        return True
    spans = (np.array(given["kernel_shape"]) - 1) * given.get("dilations", 1) + 1
    pads = np.reshape(given.get("pads", [0] * 2 * len(spans)), (2, -1)).sum(0)
    slack = (np.array(given.get("strides", 1)) - 1) * given.get("ceil_mode", 0)
    return (arrays[node.input[0]].shape[2:] + pads + slack >= spans).all() and results[node.output[0]].size


def _can_join(node, arrays):
    """onnxruntime does not look at the other sizes of an empty part."""
    return len({tuple(np.delete(arrays[name].shape, node.attribute[0].i)) for name in node.input}) == 1


def _assigns_twice(node, arrays):
    """Which of two values a scatter then keeps is not defined."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if not node.op_type.startswith("Scatter") or given.get("reduction", b"none") != b"none":
        return False
    x, indices = (arrays[name] for name in node.input[:2])
    if node.op_type == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1]) % x.shape[: indices.shape[-1]]
        return len(np.unique(places, axis=0)) < len(places)
    axis = given.get("axis", 0)
    return not np.diff(np.sort(indices % x.shape[axis], axis), axis=axis).all()


def _may_divide(divisor):
    """An integer division by 0 may end the process."""
    return divisor.dtype.kind == "f" or divisor.all()
