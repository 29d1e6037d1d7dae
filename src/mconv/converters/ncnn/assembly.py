"""Turns layers that are linked by blob objects into a graph that ncnn loads: named, and with its Splits."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mconv.converters.ncnn.param import KNOWN_TYPES, Layer, with_defaults
from mconv.converters.writer import Names
from mconv.ir.dims import Shape
from mconv.ir.tensors import Tensor

_LONGEST_NAME, _ROOM_FOR_SUFFIX = 255, 24  # bytes
# Readers do not take what these layers leave unused for an output.
_NO_RESULTS = ("Input", "MemoryData", "Split")
# No layer may follow detections, which can be empty, or caches, which have a layout of their own.
_DETECTORS = ("DetectionOutput", "YoloDetectionOutput", "Yolov3DetectionOutput", "Proposal")


@dataclass(eq=False)
class Blob:
    """It holds floats, unless `table_rows` is set: then it holds int32 row numbers below that."""

    shape: Shape
    name_hint: str = ""
    table_rows: int = 0


@dataclass(eq=False)
class PendingLayer:
    kind: str
    name_hint: str
    inputs: list[Blob]
    outputs: list[Blob]
    params: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


def legal_name(name_hint: str, longest: int = _LONGEST_NAME - _ROOM_FOR_SUFFIX) -> str:
    name = re.sub(r"[\s\0]", "_", name_hint) or "blob"
    data = name.encode(errors="surrogateescape")
    return name if len(data) <= longest else data[: _LONGEST_NAME - _ROOM_FOR_SUFFIX].decode(errors="ignore")


def assemble(drafts: Sequence[PendingLayer], outputs: Sequence[tuple[str, Blob]]) -> tuple[list[Layer], list[str]]:
    """The layers, and the names that the inputs and then the outputs got.

    A param does not list its outputs: they are the unused blobs in the order of the file, but for the branches
    of a Split. So an output that is such a branch, or that would come too early, passes through a Noop.
    """
    drafts = _needed(drafts, [blob for _, blob in outputs])
    blob_names, layer_names = Names(), Names()
    names = {
        draft.outputs[0]: blob_names.claim(legal_name(draft.outputs[0].name_hint, _LONGEST_NAME))
        for draft in drafts
        if draft.kind == "Input"
    }
    port_names = list(names.values())
    readers = Counter(blob for draft in drafts for blob in draft.inputs)
    exits: dict[Blob, list[str]] = {}
    for name_hint, blob in outputs:
        is_input_itself = (
            names.get(blob) == name_hint and not readers[blob] and [other for _, other in outputs].count(blob) == 1
        )
        port_names.append(name_hint if is_input_itself else blob_names.claim(legal_name(name_hint, _LONGEST_NAME)))
        exits.setdefault(blob, []).append(port_names[-1])

    output_names = port_names[len(names) :]
    direct = {
        blob
        for draft in drafts
        for blob in draft.outputs
        if len(exits.get(blob, ())) == 1
        and not readers[blob]
        and (draft.kind not in _NO_RESULTS or names.get(blob) == exits[blob][0])
    }
    late = _out_of_order(drafts, [(name, blob) for name, (_, blob) in zip(output_names, outputs)], direct)
    direct = {blob for blob in direct if exits[blob][0] not in late}

    layers: list[Layer] = []
    feeds: dict[str, str] = {}
    branches: dict[Blob, list[str]] = {}

    def add(kind: str, name_hint: str, inputs: list[str], made: list[str], params: dict[str, Any]) -> Layer:
        layers.append(
            Layer(
                kind,
                layer_names.claim(legal_name(name_hint)),
                inputs,
                made,
                params=with_defaults(KNOWN_TYPES[kind], params),
            )
        )
        return layers[-1]

    for draft in drafts:
        layer = add(draft.kind, draft.name_hint, [branches[blob].pop(0) for blob in draft.inputs], [], draft.params)
        layer.weights = draft.weights
        for blob in draft.outputs:
            name = names.get(blob) or (
                exits[blob][0] if blob in direct else blob_names.claim(legal_name(blob.name_hint or draft.name_hint))
            )
            layer.outputs.append(name)
            if blob in direct:
                continue
            leaving = exits.get(blob, [])
            uses, branches[blob] = readers[blob] + len(leaving), [name]
            # A blob may feed one layer only, and is gone afterwards. One that feeds none would pass for an output.
            if uses > 1 or (uses == 0 and draft.kind != "Input" and not _must_be_last(draft, blob)):
                branches[blob] = [blob_names.claim(f"{legal_name(name)}_{index}") for index in range(max(uses, 1))]
                add("Split", f"split_{name}", [name], list(branches[blob]), {})
            for output in leaving:
                feeds[output] = branches[blob].pop()
                if output not in late:
                    add("Noop", f"output_{output}", [feeds[output]], [output], {})
    for output in late:
        add("Noop", f"output_{output}", [feeds[output]], [output], {})
    return layers, port_names


def _must_be_last(draft: PendingLayer, blob: Blob) -> bool:
    return draft.kind in _DETECTORS or (bool(draft.params.get("kv_cache")) and blob is not draft.outputs[0])


def _out_of_order(drafts: Sequence[PendingLayer], outputs: Sequence[tuple[str, Blob]], direct: set[Blob]) -> list[str]:
    """The outputs that have to move to the end of the file. `direct` blobs need no Noop otherwise."""
    places = {
        blob: (number, blob not in direct, slot)
        for number, draft in enumerate(drafts)
        for slot, blob in enumerate(draft.outputs)
    }
    late: list[str] = []
    reached = (0, False, 0)
    for name, blob in outputs:
        draft = drafts[places[blob][0]]
        is_fixed = blob in direct and (draft.kind == "Input" or _must_be_last(draft, blob))
        if not is_fixed and (late or places[blob] < reached):
            late.append(name)
        reached = max(reached, places[blob])
    return late


def _needed(drafts: Sequence[PendingLayer], results: Sequence[Blob]) -> list[PendingLayer]:
    wanted, kept = set(results), []
    for draft in reversed(drafts):
        if draft.kind == "Input" or not wanted.isdisjoint(draft.outputs):
            kept.append(draft)
            wanted.update(draft.inputs)
    return kept[::-1]
