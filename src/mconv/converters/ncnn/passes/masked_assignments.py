"""Turns `y[mask] = f(x[mask])` into f on all rows and a choice, as ncnn has no sizes that depend on the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mconv.analysis.batch_axis import mixing_node
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Sym
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.node import Node
from mconv.passes.op_patterns import ScatterND
from mconv.passes.patterns import rule

_ROWS = "#rows"


@rule(ScatterND(reduction="none"))
def assign_to_all_rows(b: Builder, node: ops.ScatterND) -> Value | None:
    search = _search_behind(node.indices)
    if search is None or not is_float(node.x.dtype) or search.x.shape != node.x.shape[: search.x.rank]:
        return None
    (count,), mask = search.defines, search.x
    rest = node.x.shape[mask.rank :]
    if node.updates.shape != (node.indices.shape[0], *rest) or (found := _row_ops(node.updates, search)) is None:
        return None
    picks, nodes = found
    if not _treats_rows_alike(picks, nodes, node.updates, count):
        return None
    rows = dims.product(mask.shape)
    whole = {pick.y: b.reshape(pick.x, (rows, *pick.y.shape[1:])) for pick in picks}
    updates = _copy(b, nodes, whole, {count: rows})[node.updates]
    # A gather and not a Where, since the rows outside the mask may have become NaN.
    places = b.add(b.iota(rows, "int64"), b.mul(b.cast(b.reshape(mask, (rows,)), "int64"), rows))
    return b.reshape(b.gather(b.concat([b.reshape(node.x, (rows, *rest)), updates], 0), places, 0), node.y.shape)


def _search_behind(indices: Value) -> ops.NonZero | None:
    """The NonZero whose coordinates are the rows of `indices`."""
    turn = indices.produced_by(ops.Transpose, ops.Reshape)
    search = turn.x.produced_by(ops.NonZero) if turn else None
    if search is None or indices.shape != search.y.shape[::-1]:
        return None
    return search if isinstance(turn, ops.Transpose) or search.x.rank == 1 else None


def _row_ops(updates: Value, search: ops.NonZero) -> tuple[list[ops.GatherND], list[Node]] | None:
    """The gathers by the mask, and in their order the nodes from there to `updates`. None if anything else counts."""
    picks: dict[ops.GatherND, None] = {}
    order: dict[Node, None] = {}
    waiting = [(updates.producer, False)]
    is_inside: dict[Node | None, bool] = {None: False}
    while waiting:
        node, is_expanded = waiting.pop()
        if node is None or (node in is_inside and not is_expanded):
            continue
        if is_expanded:
            uses_rows = any(is_inside[value.producer] for value in node.operands())
            is_inside[node] = uses_rows or not node.symbols().isdisjoint(search.defines)
            if is_inside[node]:
                order[node] = None
        elif node is search:
            return None
        elif isinstance(node, ops.GatherND) and _is_pick(node, search):
            picks[node], is_inside[node] = None, True
        else:
            waiting += [(node, True), *((value.producer, False) for value in node.operands())]
    if not is_inside[updates.producer] or any(node.defines or node.bodies() for node in order):
        return None
    return list(picks), list(order)


def _is_pick(node: ops.GatherND, search: ops.NonZero) -> bool:
    has_shape = node.x.shape[: search.x.rank] == search.x.shape
    return has_shape and not node.batch_dims and _search_behind(node.indices) is search


def _treats_rows_alike(picks: Sequence[ops.GatherND], nodes: Sequence[Node], updates: Value, count: str) -> bool:
    """Whether the rows are a batch. That is asked of a copy in which there is at least one."""
    sizes = {count: dims.symbol(_ROWS)}
    inner = {value for node in nodes for value in node.outputs}
    given = [*(pick.y for pick in picks), *(x for node in nodes for x in node.operands() if x.const is None)]
    inputs = {x: Value(_substituted(x.shape, sizes), x.dtype, sizes=x.sizes) for x in given if x not in inner}
    b = Builder(Graph(list(inputs.values())))
    try:
        b.graph.outputs = [Output("", _copy(b, nodes, inputs, sizes)[updates])]
    except Unsupported:
        return False
    is_tied = any(_ROWS in dims.symbols_in(pair) for pair in b.graph.equalities + b.graph.broadcasts)
    return not is_tied and mixing_node(b.graph, _ROWS) is None


def _copy(
    b: Builder, nodes: Sequence[Node], inputs: Mapping[Value, Value], sizes: Mapping[str, Dim]
) -> dict[Value, Value]:
    values, own = dict(inputs), b.origins
    for node in nodes:
        b.origins = node.origins
        attributes = {name: _substituted(item, sizes) for name, item in node.attributes().items()}
        copy = node.with_inputs([values.get(value, value) for value in node.inputs], **attributes)
        values.update(zip(node.outputs, b.insert(copy)))
    b.origins = own
    return values


def _substituted(item: Any, sizes: Mapping[str, Dim]) -> Any:
    if isinstance(item, tuple):
        return tuple(_substituted(part, sizes) for part in item)
    return dims.substitute(item, sizes) if isinstance(item, Sym) else item


RULES = (assign_to_all_rows,)
