"""Turns layers that are linked by blob objects into a graph that ncnn loads: named, and with its Splits."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mconv.converters.ncnn.param import KNOWN_TYPES, Layer, with_defaults
from mconv.converters.target import Names
from mconv.ir.dims import Shape
from mconv.ir.tensors import Tensor

_LONGEST_NAME, _ROOM_FOR_SUFFIX = 255, 24  # bytes


@dataclass(eq=False)
class Blob:
    """It holds floats, unless `table_rows` is set: then it holds int32 row numbers below that."""

    shape: Shape
    wish: str = ""
    table_rows: int = 0


@dataclass(eq=False)
class Draft:
    kind: str
    wish: str
    inputs: list[Blob]
    outputs: list[Blob]
    params: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


def legal_name(wish: str, longest: int = _LONGEST_NAME - _ROOM_FOR_SUFFIX) -> str:
    name = re.sub(r"[\s\0]", "_", wish) or "blob"
    data = name.encode(errors="surrogateescape")
    return name if len(data) <= longest else data[: _LONGEST_NAME - _ROOM_FOR_SUFFIX].decode(errors="ignore")


def assemble(drafts: Sequence[Draft], outputs: Sequence[tuple[str, Blob]]) -> tuple[list[Layer], list[str]]:
    """The layers, and the names that the inputs and then the outputs got."""
    drafts = _needed(drafts, [blob for _, blob in outputs])
    blob_names, layer_names = Names(), Names()
    names = {
        draft.outputs[0]: blob_names.claim(legal_name(draft.outputs[0].wish, _LONGEST_NAME))
        for draft in drafts
        if draft.kind == "Input"
    }
    port_names = list(names.values())
    readers = Counter(blob for draft in drafts for blob in draft.inputs)
    exits: dict[Blob, list[str]] = {}
    for wish, blob in outputs:
        is_input_itself = (
            names.get(blob) == wish and not readers[blob] and [other for _, other in outputs].count(blob) == 1
        )
        port_names.append(wish if is_input_itself else blob_names.claim(legal_name(wish, _LONGEST_NAME)))
        exits.setdefault(blob, []).append(port_names[-1])

    layers: list[Layer] = []
    branches: dict[Blob, list[str]] = {}

    def add(kind: str, wish: str, inputs: list[str], made: list[str], params: dict[str, Any]) -> Layer:
        layers.append(
            Layer(
                kind, layer_names.claim(legal_name(wish)), inputs, made, params=with_defaults(KNOWN_TYPES[kind], params)
            )
        )
        return layers[-1]

    for draft in drafts:
        layer = add(draft.kind, draft.wish, [branches[blob].pop(0) for blob in draft.inputs], [], draft.params)
        layer.weights = draft.weights
        for blob in draft.outputs:
            leaving = exits.get(blob, [])
            is_only_output = len(leaving) == 1 and not readers[blob]
            name = names.get(blob) or (
                leaving[0] if is_only_output else blob_names.claim(legal_name(blob.wish or draft.wish))
            )
            layer.outputs.append(name)
            branches[blob] = [name]
            # A blob may feed one layer only, and is gone afterwards.
            if readers[blob] > 1 or (leaving and leaving != [name]):
                branches[blob] = [blob_names.claim(f"{legal_name(name)}_{index}") for index in range(readers[blob])]
                add("Split", f"split_{name}", [name], branches[blob] + leaving, {})
    return layers, port_names


def _needed(drafts: Sequence[Draft], results: Sequence[Blob]) -> list[Draft]:
    wanted, kept = set(results), []
    for draft in reversed(drafts):
        if draft.kind == "Input" or not wanted.isdisjoint(draft.outputs):
            kept.append(draft)
            wanted.update(draft.inputs)
    return kept[::-1]
