"""How far rounding can move the results of an ONNX model, found by running it node by node with small errors."""

import numpy as np
from onnx import numpy_helper

from random_graphs.draft import names_read, node_runner

_TRIALS, _ERROR = 14, 1e-6
_EXACT = """Abs Neg Relu Sign Floor Ceil Round Clip Max Min Where Cast Identity Less LessOrEqual Greater GreaterOrEqual
Equal Reshape Flatten Squeeze Unsqueeze Transpose Slice Concat Split Pad Tile Expand DepthToSpace SpaceToDepth
Trilu Gather GatherND GatherElements OneHot ReduceMax ReduceMin MaxPool GlobalMaxPool ArgMax ArgMin TopK Hardmax Range
Mod Constant ThresholdedRelu""".split()  # noqa: SIM905
# These are exact where the result has few digits, and otherwise off by a share of each element.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum", "Mean", "ScatterND", "ScatterElements", "Shrink")
_RELATIVE = (*_ARITHMETIC, "Exp", "Sqrt", "Reciprocal", "Pow", "Softmax", "LeakyRelu", "PRelu", "Sinh", "Cosh")


def _has_few_digits(array):
    return array == array.astype("float16")


class Rounding:
    """With `is_ieee`, the source's runtime divides exactly."""

    def __init__(self, model, case, is_ieee):
        self.model, self.runners = model, {}
        # Runtimes divide approximately. Only a quotient that is then rounded to a whole number must be exact.
        roundings = [node for node in model.graph.node if node.op_type in ("Floor", "Ceil", "Round", "Cast")]
        self.exact_quotients = {node.input[0] for node in roundings if is_ieee}
        self.numbers = np.random.default_rng(0)
        self.given = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self.given |= {each.name: array for each, array in zip(model.graph.input, case)}
        self.exact = self._run(0)

    def has_empty_tensor(self):
        return any(not self.exact[name].size for node in self.model.graph.node for name in node.output if name)

    def errors(self):
        """For each element of each output. It is infinite where the element rests on NaN, or its place is not sure."""
        outputs = [self.exact[each.name].astype(float) for each in self.model.graph.output]
        errors = [np.zeros(each.shape) for each in outputs]
        for trial in range(1, _TRIALS + 1):
            try:
                arrays = self._run(trial)
                moved = [
                    arrays[each.name].reshape(exact.shape) for each, exact in zip(self.model.graph.output, outputs)
                ]
            except Exception:  # a size or an index has moved
                return [error + np.inf for error in errors]
            changes = [np.nan_to_num(np.abs(new - exact), nan=np.inf) for new, exact in zip(moved, outputs)]
            errors = [np.maximum(*pair) for pair in zip(errors, changes)]
        return errors

    def _run(self, trial):
        arrays = dict(self.given)
        for at, node in enumerate(self.model.graph.node):
            if at not in self.runners:
                self.runners[at] = node_runner(node, arrays, self.model.opset_import[0].version)
            operands = dict(arrays)
            # A remainder is exact only for numbers with few digits, as runtimes take it from a rounded quotient.
            is_rough = node.op_type == "Mod" and not all(_has_few_digits(arrays[name]).all() for name in node.input)
            if trial and (is_rough or node.op_type not in (*_EXACT, *_ARITHMETIC)):
                count = 1 if node.op_type in ("Resize", "Pow", "Mod") else 2  # scales and exponents stay
                names = names_read(node) if node.op_type in ("If", "Loop") else node.input[:count]
                operands |= {name: self._moved(arrays[name], trial) for name in names if name in arrays}
            for name, array in self.runners[at](operands).items():
                arrays[name] = np.asarray(self._rounded(node, array, operands, trial) if trial else array, array.dtype)
        return arrays

    def _noise(self, array, trial):
        fixed = {1: _ERROR, 2: -_ERROR, 5: 0, 6: 0}  # without noise, each NaN arises as it does in the source
        return fixed[trial] if trial in fixed else self.numbers.uniform(-_ERROR, _ERROR, array.shape)

    def _moved(self, array, trial):
        return np.asarray(array * (1 + self._noise(array, trial)), array.dtype) if array.dtype.kind == "f" else array

    def _rounded(self, node, array, operands, trial):
        anything = self.numbers.choice({5: [1000], 6: [-1000], 3: [0]}.get(trial, [-1000, -1, 0, 1, 1000]), array.shape)
        if node.op_type == "Cast" and array.dtype.kind in "iu" and operands[node.input[0]].dtype.kind == "f":
            x, limits = operands[node.input[0]], np.iinfo(array.dtype)
            return np.where((limits.min <= x) & (x <= limits.max), array, anything.astype(array.dtype))
        if array.dtype.kind != "f":
            return array
        if trial % 4:  # in the other trials it spreads
            array = np.where(np.isnan(array), anything, array)
        if node.op_type == "Mod" and trial == 1:  # what the noise has made of a remainder of 0
            return np.where(np.abs(array) < 2 * _ERROR * np.abs(operands[node.input[0]]), 0, array)
        if node.op_type in _EXACT:
            return array
        if node.op_type not in _RELATIVE:
            peak = np.abs(array[np.isfinite(array)]).max(initial=0)
            if node.op_type.endswith("Normalization"):  # a kernel may scale first, and subtract the mean afterwards
                epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1) or 1e-5
                peak += 0.1 * np.abs(operands[node.input[0]]).max(initial=0) / epsilon**0.5
            if trial == 3:  # a tiny result may vanish
                return np.where(np.abs(array) < max(peak, 0.1) * _ERROR, 0, array)
            return array + max(peak, 0.1) * self._noise(array, trial)
        is_exact = node.op_type in _ARITHMETIC and (node.op_type != "Div" or node.output[0] in self.exact_quotients)
        return np.where(is_exact & _has_few_digits(array), array, array * (1 + self._noise(array, trial)))
