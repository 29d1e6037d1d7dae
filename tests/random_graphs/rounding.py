"""How far rounding can move the results of an ONNX model, found by running it node by node with small errors."""

from typing import NamedTuple

import numpy as np
from onnx import numpy_helper

from random_graphs.draft import names_read, node_runner

_ERROR = 4e-6
_UNDEFINED = (0.3, 1000, -1000, np.nan)  # what a runtime may make of a NaN
_EXACT = """Abs Neg Relu Sign Floor Ceil Round Clip Max Min Where Cast Identity Less LessOrEqual Greater GreaterOrEqual
Equal Reshape Flatten Squeeze Unsqueeze Transpose Slice Concat Split Pad Tile Expand DepthToSpace SpaceToDepth
Trilu Gather GatherND GatherElements OneHot ReduceMax ReduceMin MaxPool GlobalMaxPool ArgMax ArgMin TopK Hardmax Range
Mod Constant ThresholdedRelu""".split()  # noqa: SIM905
# These are exact where the result has few digits, and otherwise off by a share of each element.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum", "Mean", "ScatterND", "ScatterElements", "Shrink")
_RELATIVE = (*_ARITHMETIC, "Exp", "Sqrt", "Reciprocal", "Pow", "Softmax", "LeakyRelu", "PRelu", "Sinh", "Cosh")


class _Trial(NamedTuple):
    """The errors of one run are `sign` times random numbers from `seed`, or without a seed all alike."""

    sign: int
    seed: int = 0
    undefined: float = np.nan  # takes the place of each NaN
    flushes: bool = False  # whether results next to 0 become 0
    saturates: bool = False  # whether an overflow stops at a finite number, which hides no undefined one


# Each noise comes with both signs, so that every tie goes both ways. It takes many for each of 16 tied scores to win.
_TRIALS = [_Trial(sign, seed) for seed in range(48) for sign in (1, -1)]
_TRIALS += [_Trial(sign, undefined=number) for sign in (0, 1, -1) for number in (1000, -1000)]
_TRIALS += [_Trial(sign, undefined=number, flushes=True) for sign in (0, 1) for number in (0, np.nan)]


def _has_few_digits(array):
    return array == array.astype("float16")


class Rounding:
    """With `is_ieee`, the source's runtime divides exactly."""

    def __init__(self, model, case, is_ieee):
        self.model, self.runners = model, {}
        # Runtimes divide approximately. Only a quotient that is then rounded to a whole number must be exact.
        roundings = [node for node in model.graph.node if node.op_type in ("Floor", "Ceil", "Round", "Cast")]
        self.exact_quotients = {node.input[0] for node in roundings if is_ieee}
        self.given = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self.given |= {each.name: array for each, array in zip(model.graph.input, case)}
        self.exact = self._run(None)

    def errors(self):
        """For each element of each output. It is infinite where the element rests on NaN, or its place is not sure."""
        outputs = [self.exact[each.name].astype(float) for each in self.model.graph.output]
        errors = [np.zeros(each.shape) for each in outputs]
        try:
            for trial in _TRIALS:
                errors = [np.maximum(*pair) for pair in zip(errors, _changes(self._outputs(trial), outputs))]
            first, *others = (self._outputs(_Trial(0, undefined=each, saturates=True)) for each in _UNDEFINED)
            for other in others:
                errors = [np.where(change, np.inf, error) for change, error in zip(_changes(other, first), errors)]
        except Exception:  # a size or an index has moved
            return [error + np.inf for error in errors]
        return errors

    def _outputs(self, trial):
        arrays = self._run(trial)
        return [arrays[each.name].reshape(self.exact[each.name].shape) for each in self.model.graph.output]

    def _run(self, trial):
        arrays, numbers = dict(self.given), np.random.default_rng(trial and trial.seed)

        def noise(array):
            return trial.sign * _ERROR * (numbers.uniform(-1, 1, array.shape) if trial.seed else 1)

        for at, node in enumerate(self.model.graph.node):
            if at not in self.runners:
                self.runners[at] = node_runner(node, arrays, self.model.opset_import[0].version)
            rough = _rough_operands(node, arrays) if trial else []
            operands = arrays | {name: _like(arrays[name] * (1 + noise(arrays[name])), arrays[name]) for name in rough}
            for name, array in self.runners[at](operands).items():
                arrays[name] = _like(self._rounded(node, array, operands, trial, noise), array) if trial else array
        return arrays

    def _rounded(self, node, array, operands, trial, noise):
        x = operands.get(node.input[0]) if node.input else None
        if node.op_type == "Cast" and array.dtype.kind in "iu" and x.dtype.kind == "f":
            limits = np.iinfo(array.dtype)
            return np.where((limits.min <= x) & (x <= limits.max), array, int(np.nan_to_num(trial.undefined, nan=7)))
        if array.dtype.kind != "f":
            return array
        # An interpolation may or may not multiply an infinite neighbour by its weight of 0.
        is_undefined = node.op_type in ("Resize", "GridSample") and np.isinf(x).any() and not _is_nearest(node)
        if node.op_type in ("Softmax", "LogSoftmax"):  # nor do runtimes agree on the rest of a row with an infinity
            is_undefined = np.isposinf(x).any()
        if node.op_type == "ReduceProd":  # whether an overflow meets a 0 depends on the order of the factors
            is_undefined = (x == 0).any() and np.log(np.abs(x).clip(1)).sum() > np.log(1e38)
        array = np.where(np.isnan(array) | is_undefined, trial.undefined, array)
        array = array.clip(-1e38, 1e38) if trial.saturates and node.op_type == "Exp" else array
        if node.op_type in _EXACT:
            size = np.abs(x) if node.op_type == "Mod" else 0
        elif node.op_type in _RELATIVE:
            is_exact = node.op_type in _ARITHMETIC and (node.op_type != "Div" or node.output[0] in self.exact_quotients)
            size = 0
            if node.op_type in ("Div", "Reciprocal"):  # an overflow may stop at the greatest number
                array = np.where(np.isinf(operands[node.input[-1]]), array + trial.sign * 2.0**-128, array)
            array = np.where(is_exact & _has_few_digits(array), array, array * (1 + noise(array)))
        else:
            size = np.abs(array[np.isfinite(array)]).max(initial=0.1)
            if node.op_type.endswith("Normalization"):  # a kernel may scale first, and subtract the mean afterwards
                epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1) or 1e-5
                size += 0.1 * np.abs(x).max(initial=0) / epsilon**0.5
            if node.op_type == "Resize":  # positions along a long axis have few digits left for their fraction
                size *= 1 + max(x.shape) / 50
            array = array + size * noise(array)
        return np.where(np.abs(array) < 3 * _ERROR * size + 2**-124, 0, array) if trial.flushes else array


def _changes(new, old):
    return [np.where(a == b, 0, np.nan_to_num(np.abs(a.astype(float) - b), nan=np.inf)) for a, b in zip(new, old)]


def _is_nearest(node):
    default = b"nearest" if node.op_type == "Resize" else b"linear"
    return next((each.s for each in node.attribute if each.name == "mode"), default) == b"nearest"


def _like(values, array):
    return np.asarray(values).astype(array.dtype)


def _rough_operands(node, arrays):
    """The inputs of a node to which a runtime's errors may be put down."""
    if node.op_type == "Mod":  # runtimes take a remainder from a rounded quotient
        names = [] if all(_has_few_digits(arrays[name]).all() for name in node.input) else node.input[:1]
    elif node.op_type in (*_EXACT, *_ARITHMETIC):
        names = []
    elif node.op_type in ("If", "Loop"):
        names = names_read(node)
    else:
        names = node.input[: 1 if node.op_type in ("Resize", "Pow") else 2]  # scales and exponents stay
    return [name for name in names if name in arrays and arrays[name].dtype.kind == "f"]
