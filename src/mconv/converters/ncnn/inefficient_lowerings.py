"""Finds the source layers whose form in ncnn is out of all proportion, so that the user knows where the cost lies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from mconv.converters.ncnn.assembly import PendingLayer
from mconv.ir import dims
from mconv.ir.dims import Shape
from mconv.ir.node import Node
from mconv.support.wording import shortened

_MAX_LAYERS = 100
_MAX_BYTES_RATIO, _MIN_BYTES = 10, 2**18
_MAX_ELEMENTS_RATIO, _MIN_ELEMENTS = 100, 2**20
_MAX_NAMED = 3


def notes(nodes: Sequence[Node], layers: Sequence[PendingLayer]) -> Iterator[str]:
    """One for each kind of blow-up, with the worst layers and their factors."""
    layers_at: defaultdict[str, list[PendingLayer]] = defaultdict(list)
    for layer in layers:
        layers_at[layer.place].append(layer)
    nodes_at: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.origins:
            nodes_at[str(node.origins[-1])].append(node)
    counts, weights, blobs = Counter[str](), Counter[str](), Counter[str]()
    for place, own in layers_at.items():
        if len(own) > _MAX_LAYERS:
            counts[place] = len(own)
        values = [value for node in nodes_at[place] for value in (*node.operands(), *node.outputs)]
        stored = sum(tensor.storage_form.nbytes for layer in own for tensor in layer.weights.values())
        if stored > _MIN_BYTES and (given := sum(value.const.nbytes for value in values if value.const)):
            weights[place] = stored // given if stored > _MAX_BYTES_RATIO * given else 0
        largest = max(_elements(blob.shape) for layer in own for blob in layer.outputs)
        if largest > _MIN_ELEMENTS and (given := max((_elements(value.shape) for value in values), default=0)):
            blobs[place] = largest // given if largest > _MAX_ELEMENTS_RATIO * given else 0
    for factors, what in (
        (counts, "many layers"),
        (weights, "more weights"),
        (blobs, "larger tensors"),
        (_copies(layers), "copies of shared weights"),
    ):
        if worst := [f"{place}: {factor} times" for place, factor in (+factors).most_common()]:
            yield f"ncnn has no efficient form of some layers, which take {what}: {shortened(worst, _MAX_NAMED)}"


def _elements(shape: Shape) -> int:
    """Dynamic sizes count as 1."""
    return dims.product(size for size in shape if isinstance(size, int))  # type: ignore[return-value]


def _copies(layers: Sequence[PendingLayer]) -> Counter[str]:
    """For large weights that are stored several times: the first layer that has them, and how often."""
    holders: defaultdict[Hashable, list[PendingLayer]] = defaultdict(list)
    sizes: dict[Hashable, int] = {}
    for layer in layers:
        for tensor in layer.weights.values():
            if tensor.nbytes * _MAX_LAYERS > _MIN_BYTES:
                holders[key := tensor.key].append(layer)
                sizes[key] = tensor.storage_form.nbytes
    return Counter({own[0].place: len(own) for key, own in holders.items() if (len(own) - 1) * sizes[key] > _MIN_BYTES})
