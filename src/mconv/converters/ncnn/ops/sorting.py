"""TopK. ncnn cannot sort, so an element's rank is the count of those that beat it.

That compares each element with each other. A long axis is first cut into groups: its k best elements lie in the
k groups with the best peaks, and those groups are found in the same way. Everything stays in the order of the
indices until the last step, so that the lower index wins each tie. Values have the shape (1, rows, length).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mconv.converters.ncnn.ops import writes
from mconv.converters.ncnn.ops.picking import MAX_MATRIX, pick_elements
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.schemas.ncnn_layers import FLOAT_MAX

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_MAX_SORTED = 4096  # a rank and an index must fit into one float32
_MAX_GROUP = 256
_COMPARISONS_PER_ROUND = 100_000  # take as long as the small layers of a round
_USUAL_LENGTH = 32_768  # of a dynamic axis. Another length only takes more time than it needs to
_SMALL = 2.0**-60
_NEXT_SMALLER = 1 - 2.0**-24  # as a factor, it gives the next float toward 0
_RANKS = "ranks are counted there, which fp16 would round"


@writes(ops.TopK)
def write_top_k(w: NcnnWriter, node: ops.TopK) -> Rewritten:
    b, first = w.b, len(w.pending_layers)
    if node.k == 1:
        best = b.reduce(ops.ReduceMax if node.largest else ops.ReduceMin, node.x, [node.axis])
        return [best, b.op(ops.ArgMax, node.x if node.largest else b.op(ops.Neg, node.x), axis=node.axis)]
    if math.isinf(most := dims.bounds(node.k)[1]):
        raise NeedsShape(f"ncnn can only pick a bounded number of the best elements, not {node.k}")
    moved = b.move_axis(b.cast(node.x, "float32"), node.axis, -1)
    x = b.reshape(moved, (1, dims.product(moved.shape[:-1]), moved.shape[-1]))
    indices = b.slice(_best_indices(w, _keys(b, x, node.largest), int(most)), 2, 0, node.k)
    results = [
        b.move_axis(b.reshape(result, (*moved.shape[:-1], node.k)), -1, node.axis)
        for result in (pick_elements(w, x, indices, 2), indices)
    ]
    w.write_pending(results)
    w.keep_fp32(w.pending_layers[first:], _RANKS)
    return results


def _keys(b: Builder, x: Value, largest: bool) -> Value:
    """Finite numbers in the wanted order. Each makes room for the next, so that an infinity has a float of its own."""
    return b.clip(b.mul(x, _NEXT_SMALLER if largest else -_NEXT_SMALLER), -FLOAT_MAX, FLOAT_MAX)


def _plans(rows: int, length: int, k: int, may_be_direct: bool) -> Iterator[tuple[int, int, int, int]]:
    """The cost, the longest list that is ranked, the size of a group and the number of rounds."""

    def cost(ranked: int) -> int:
        return rows * ranked * ranked + _COMPARISONS_PER_ROUND

    if may_be_direct:
        yield cost(length), length, 1, 0
    for group in range(2, _MAX_GROUP + 1):
        rounds = 1
        while (peaks := -(-length // group**rounds)) >= k:
            yield rounds * cost(k * group) + cost(peaks), max(k * group, peaks), group, rounds
            if peaks == 1:
                break
            rounds += 1


def _best_indices(w: NcnnWriter, keys: Value, k: int) -> Value:
    b, (_, rows, length) = w.b, keys.shape
    if k == 0:
        raise Unsupported("it makes an empty tensor, which ncnn cannot hold")
    row_count = rows if isinstance(rows, int) else 1
    usual = length if isinstance(length, int) else int(max(min(dims.bounds(length)[1], _USUAL_LENGTH), 2 * k))
    plans = _plans(row_count, max(usual, k), k, isinstance(length, int) and length >= k)
    fitting = [plan for plan in plans if plan[1] <= _MAX_SORTED and row_count * plan[1] ** 2 <= MAX_MATRIX]
    if not fitting:
        raise Unsupported(f"ncnn sorts by comparing all pairs, which are too many for the best {k} of {length}")
    _, _, group, rounds = min(fitting)
    # The pads come last, so they lose even a tie.
    padded: Dim = dims.maximum(dims.ceil_divide(length, group**rounds), k) * group**rounds
    amount = padded - length if isinstance(length, int) else k * group**rounds
    levels = [b.slice(b.pad(keys, [(0, amount)], value=-FLOAT_MAX), 2, 0, padded)]
    for _ in range(rounds):
        groups = b.reshape(levels[-1], (1, rows, -1, group))
        levels.append(b.reduce(ops.ReduceMax, groups, [3], keepdims=False))
    chosen = (_select if rounds else _sort)(b, levels.pop(), k)
    while levels:
        members = b.reshape(b.add(b.unsqueeze(b.mul(chosen, group), 3), b.iota(group)), (1, rows, k * group))
        candidates = pick_elements(w, levels.pop(), members, 2)
        chosen = pick_elements(w, members, (_select if levels else _sort)(b, candidates, k), 2)
    return chosen


def _count_above(b: Builder, x: Value, may_be_tiny: bool = True) -> Value:
    """For each element, how many of its row are greater."""
    left, right = b.unsqueeze(x, -2), b.unsqueeze(x, -1)
    if may_be_tiny:  # a processor may take a subnormal difference for 0, so magnified copies are compared too
        magnified = b.mul(b.clip(x, -_SMALL, _SMALL), 1 / _SMALL)
        left, right = b.sub(left, right), b.sub(b.unsqueeze(magnified, -1), b.unsqueeze(magnified, -2))
    return b.reduce(ops.ReduceSum, b.cast(b.op(ops.Greater, left, right), "float32"), [3], keepdims=False)


def _select(b: Builder, keys: Value, k: int) -> Value:
    """The indices of the k greatest keys, in rising order."""
    ranks = _count_above(b, keys)
    is_in_reach = b.clip(b.sub(k, ranks), 0, 1)
    last_rank = b.reduce(ops.ReduceMax, b.mul(ranks, is_in_reach), [2])
    is_safe = b.clip(b.sub(last_rank, ranks), 0, 1)
    # Those that share the last rank fill what places are left.
    tied_so_far = b.op(ops.Min, b.op(ops.CumSum, b.sub(is_in_reach, is_safe), axis=2), b.sub(k, last_rank))
    chosen_so_far = b.add(b.op(ops.CumSum, is_safe, axis=2), tied_so_far)
    is_before = b.op(ops.Greater, b.unsqueeze(b.add(b.iota(k), 1), 1), b.unsqueeze(chosen_so_far, 2))
    return b.reduce(ops.ReduceSum, b.cast(is_before, "float32"), [3], keepdims=False)


def _sort(b: Builder, keys: Value, k: int) -> Value:
    """The indices of the k greatest keys, best first."""
    length = keys.shape[2]
    distinct = b.sub(b.mul(_count_above(b, keys), -length), b.iota(length))
    ranks = b.mul(_count_above(b, distinct, may_be_tiny=False), length)
    # This is an element's index where it has the rank, and above any index elsewhere.
    distances = b.op(ops.Abs, b.sub(b.unsqueeze(ranks, 2), b.unsqueeze(b.mul(b.iota(k), length), 1)))
    return b.reduce(ops.ReduceMin, b.add(distances, b.iota(length)), [3], keepdims=False)
