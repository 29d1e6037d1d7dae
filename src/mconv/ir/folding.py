"""Works out the content of a new node's results, where its inputs are constants or sizes."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from mconv.ir.dims import Sym, is_static, is_whole
from mconv.ir.dtypes import Array, bits, is_float, numpy_type
from mconv.ir.graph import Node, Value, static_shape
from mconv.ir.ops.registry import OPS
from mconv.ir.tensors import SMALL, Computed, Mapped, MemoryTensor, Sliced, Tensor, transposed
from mconv.support.limits import LARGEST_FOLDED

_MAX_SIZES = 64  # longer integer tensors are data, not shapes
_DEEPEST_FOLDED = 48  # lazy tensors call each other


def fold(node: Node) -> bool:
    """Sets `const` or `sizes` on the node's results. True if the node is not needed any more."""
    operands = list(node.operands())
    if any(value.const is None and value.sizes is None for value in operands):
        return False
    if not all(is_static(value.shape) for value in node.outputs):
        return False
    if all(value.const is not None for value in operands) and not node.symbols():
        return _fold_constants(node)
    return _track_sizes(node)


def sizes_of(value: Value) -> Array | None:
    """The content of a short tensor as exact numbers and symbolic sizes."""
    if value.const is None or value.const.size > _MAX_SIZES:
        return value.sizes
    values = value.const.array()
    if not np.isfinite(values).all():
        return None
    exact = [Fraction(number) for number in values.ravel().tolist()]
    return _objects([int(number) if is_whole(number) else number for number in exact], values.shape)


def _objects(items: Any, shape: tuple[int, ...]) -> Array:
    return np.array(list(items), object).reshape(shape)


def _fold_constants(node: Node) -> bool:
    op = OPS[node.op]
    operands = list(node.operands())
    shapes = [static_shape(value.shape, "a constant") for value in node.outputs]
    largest_input = max((value.const.size for value in operands if value.const), default=0)
    largest_output = max((math.prod(shape) for shape in shapes), default=0)
    if op.evaluate is None or largest_output > max(LARGEST_FOLDED, largest_input):
        return False
    if any(value.const and value.const.depth > _DEEPEST_FOLDED for value in operands):
        return False
    for index, (value, shape) in enumerate(zip(node.outputs, shapes)):
        value.const = _lazy_result(node, index, shape)
    if largest_output <= SMALL:
        if largest_input <= SMALL and node.op != "Cast":
            for value in node.outputs:
                value.const = _in_memory(value.const)  # keeps chains of lazy results short
        return True
    # A writer that can compute this from fewer bytes may prefer the node to its result.
    unpacks = any(bits(value.dtype) <= 8 for value in operands) and bits(node.y.dtype) > 8
    return not (unpacks or largest_output > 4 * largest_input or any(value.producer for value in operands))


def _in_memory(tensor: Any) -> Tensor:
    return MemoryTensor(tensor.storage_form.array(), tensor.storage_form.dtype).astype(tensor.dtype)


def _lazy_result(node: Node, index: int, shape: tuple[int, ...]) -> Tensor:
    tensors = [value and value.const for value in node.inputs]
    dtype = node.outputs[index].dtype
    if node.op == "Reshape":
        return tensors[0].reshaped(shape)
    if node.op == "Cast":
        return tensors[0].astype(dtype)
    if node.op == "Transpose":
        return transposed(tensors[0], node.perm)
    if node.op == "Split" or (node.op == "Slice" and node.step == 1 and node.start <= node.stop):
        start = node.start if node.op == "Slice" else sum(node.sizes[:index])
        return Sliced(tensors[0].storage_form, shape, node.axis, start).astype(dtype)
    op: Any = OPS[node.op]
    if op.is_pointwise:
        return Mapped(shape, dtype, tensors, partial(op.evaluate, node))
    if node.op == "DequantizeLinear":
        grid = [
            tensor.reshaped(tensor.shape + (1,) * (len(shape) - node.axis - 1)) if tensor.shape else tensor
            for tensor in tensors[1:]
        ]
        return Mapped(shape, dtype, [tensors[0], *grid], partial(op.evaluate, node))
    storage = {tensor.storage_form.dtype for tensor in tensors if tensor and tensor.dtype == dtype}
    if is_compact := op.moves and len(storage) == 1:
        tensors = [tensor and tensor.storage_form for tensor in tensors]
    compute = partial(_evaluate, node, tensors, index)
    return Computed(shape, storage.pop() if is_compact else dtype, compute, *filter(None, tensors)).astype(dtype)


def _evaluate(node: Node, tensors: list[Any], index: int) -> Any:
    evaluate: Any = OPS[node.op].evaluate
    result = evaluate(node, *(tensor and tensor.array() for tensor in tensors))
    return result[index] if isinstance(result, list) else result


def _track_sizes(node: Node) -> bool:
    arrays = [sizes_of(value) for value in node.operands()]
    shapes = [static_shape(value.shape, "a size") for value in node.outputs]
    if any(array is None for array in arrays) or any(math.prod(shape) > _MAX_SIZES for shape in shapes):
        return False
    results = _symbolic_results(node, arrays)
    if results is None:
        return False
    for value, shape, result in zip(node.outputs, shapes, results):
        items = np.asarray(result, object).ravel().tolist()
        if any(item is None for item in items):
            return False
        if any(isinstance(item, Sym) for item in items):
            value.sizes = _objects(items, shape)
        else:
            value.const = MemoryTensor(_objects(items, shape).astype(numpy_type(value.dtype)))
    return all(value.const is not None for value in node.outputs)


def _symbolic_results(node: Node, arrays: list[Any]) -> list[Any] | None:
    op = OPS[node.op]
    if node.op == "Sizes":
        return [_objects(node.sizes, (-1,))]
    if node.symbols():
        return None
    if op.moves and op.evaluate:
        if node.op.startswith(("Gather", "Scatter")):
            if node.inputs[1].const is None:
                return None
            arrays[1] = node.inputs[1].array()
        result = op.evaluate(node, *arrays)
        return result if isinstance(result, list) else [result]
    if op.on_sizes is None:
        return None
    if is_float(node.x.dtype) and not _exact_in_float(node, arrays):
        return None
    if node.op.startswith("Reduce"):
        return [np.frompyfunc(partial(op.on_sizes, node), 2, 1).reduce(arrays[0])] if node.x.rank == 1 else None
    return [np.frompyfunc(partial(op.on_sizes, node), len(arrays), 1)(*arrays)]


def _exact_in_float(node: Node, arrays: list[Array]) -> bool:
    """Whether float rounding cannot change the floor of the result, so that exact algebra may stand in."""
    items = [item for array in arrays for item in array.ravel().tolist()]
    if node.op in ("Add", "Sub", "Mul"):
        # Exporters add a tiny number before a floor, which is harmless.
        tiny = [item for item in items if node.op == "Add" and isinstance(item, Fraction) and 0 < item < 1e-3]
        return all(is_whole(item * 256) for item in items if item not in tiny)
    return node.op in ("Cast", "Floor", "Ceil", "Div", "Neg") or all(map(is_whole, items))
