"""Constant folding: the content of a new node's results, where its inputs are constants or symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from mconv.ir.dims import Sym, from_atom, is_static, is_whole, substitute, symbol
from mconv.ir.dtypes import Array, bits, numpy_type
from mconv.ir.graph import Value, static_shape
from mconv.ir.least_sizes import least_sizes
from mconv.ir.node import Node
from mconv.ir.tensors import SMALL, Computed, MemoryTensor, Tensor
from mconv.support.limits import LARGEST_FOLDED

_MAX_SIZES = 64  # longer integer tensors are data, not shapes
_MAX_DEPTH = 48  # lazy tensors call each other


def fold(node: Node, earlier: Sequence[Node]) -> bool:
    """Sets `const` or `sizes` on the node's results. True if the node is not needed any more."""
    operands = list(node.operands())
    if any(value.const is None and value.sizes is None for value in operands):
        return False
    if not all(is_static(value.shape) for value in node.outputs):
        return False
    if all(value.const is not None for value in operands) and not node.symbols():
        return _fold_constants(node)
    return _fold_sizes(node, earlier)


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
    operands = list(node.operands())
    shapes = [static_shape(value.shape, "a constant") for value in node.outputs]
    largest_input = max((value.const.size for value in operands if value.const), default=0)
    largest_output = max((math.prod(shape) for shape in shapes), default=0)
    if node.evaluate is None or largest_output > max(LARGEST_FOLDED, largest_input):
        return False
    if any(value.const and value.const.depth > _MAX_DEPTH for value in operands):
        return False
    tensors = [value and value.const for value in node.inputs]
    for index, (value, shape) in enumerate(zip(node.outputs, shapes)):
        value.const = node.lazy_result(tensors, index, shape) or _computed_result(node, tensors, index, shape)
    if largest_output <= SMALL:
        if largest_input <= SMALL and not node.folds_to_view:
            for value in node.outputs:
                value.const = _in_memory(value.const)  # keeps chains of lazy results short
        return True
    # A writer that can compute this from fewer bytes may prefer the node to its result.
    unpacks = any(bits(value.dtype) <= 8 for value in operands) and bits(node.y.dtype) > 8
    return not (unpacks or largest_output > 4 * largest_input or any(value.producer for value in operands))


def _in_memory(tensor: Any) -> Tensor:
    return MemoryTensor(tensor.storage_form.array(), tensor.storage_form.dtype).astype(tensor.dtype)


def _computed_result(node: Node, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
    dtype = stored_dtype = node.outputs[index].dtype
    storage = {tensor.storage_form.dtype for tensor in tensors if tensor and tensor.dtype == dtype}
    if node.moves_elements and len(storage) == 1:  # 16-bit weights stay that small
        tensors, stored_dtype = [tensor and tensor.storage_form for tensor in tensors], storage.pop()
    compute = partial(_evaluate, node, tensors, index)
    return Computed(shape, stored_dtype, compute, *filter(None, tensors)).astype(dtype)


def _evaluate(node: Node, tensors: list[Any], index: int) -> Any:
    result = node.evaluate(*(tensor and tensor.array() for tensor in tensors))
    return result[index] if isinstance(result, list) else result


def _fold_sizes(node: Node, earlier: Sequence[Node]) -> bool:
    arrays: list[Any] = [sizes_of(value) for value in node.operands()]
    shapes = [static_shape(value.shape, "a size") for value in node.outputs]
    if any(array is None for array in arrays) or any(math.prod(shape) > _MAX_SIZES for shape in shapes):
        return False
    # H-2 is never negative if an earlier tensor has that size. The symbols get such bounds for this one step.
    raised = least_sizes([array.ravel().tolist() for array in arrays], earlier) if node.needs_signs else {}
    there = {atom.name: symbol(atom.name, low, atom.high) for atom, low in raised.items()}
    back = {atom.name: from_atom(atom) for atom in raised}
    if raised:
        arrays = [_objects((substitute(item, there) for item in array.flat), array.shape) for array in arrays]
    results = node.evaluate_sizes(arrays)
    if results is None:
        return False
    for value, shape, result in zip(node.outputs, shapes, results if isinstance(results, list) else [results]):
        items = np.asarray(result, object).ravel().tolist()
        if any(item is None for item in items):
            return False
        items = [substitute(item, back) for item in items] if raised else items
        if any(isinstance(item, Sym) for item in items):
            value.sizes = _objects(items, shape)
        else:
            value.const = MemoryTensor(_objects(items, shape).astype(numpy_type(value.dtype)))
    return all(value.const is not None for value in node.outputs)
