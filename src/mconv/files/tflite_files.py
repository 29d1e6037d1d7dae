"""Unpacks a TFLite file with LiteRT's own schema. Its weights stay views of the file."""

from __future__ import annotations

import mmap
import struct
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from mconv.errors import ModelError
from mconv.support import limits


def load_model(path: Path) -> tuple[Any, mmap.mmap]:
    """The model as the schema's objects, and the bytes of the file."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        packed = schema.Model.GetRootAs(data, 0)
        _require_bounded(path, packed)
        model = schema.ModelT.InitFromObj(packed)
        _require_valid(model, len(data))
    except (struct.error, AssertionError, LookupError, OverflowError, TypeError, ValueError):
        raise ModelError(
            f"{path} is cut off or damaged: it is no whole TFLite file", "get the file again, in binary mode"
        ) from None
    return model, data


def _require_bounded(path: Path, packed: Any) -> None:
    """Tables may share their parts, so a tiny file can stand for any number of them."""
    count = packed.SubgraphsLength() + packed.BuffersLength() + packed.OperatorCodesLength()
    for at in range(min(packed.SubgraphsLength(), limits.MAX_LAYERS)):
        count += (graph := packed.Subgraphs(at)).OperatorsLength() + graph.TensorsLength()
    limits.require(count, limits.MAX_STEPS, f"{path} has", "layers, tensors and buffers")


def _require_valid(model: Any, size: int) -> None:
    """Every number must point at something. Lists become Python's, and a missing one is empty."""

    def numbers(given: Any, count: int, least: int = 0) -> list[int]:
        found = [] if given is None else given.tolist()
        if not all(least <= number < count for number in found):
            raise ValueError
        return found

    if not model.subgraphs or any(each.offset > 1 and each.offset + each.size > size for each in model.buffers or ()):
        raise ValueError
    for graph in model.subgraphs:
        graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
        graph.inputs, graph.outputs = (numbers(each, len(graph.tensors)) for each in (graph.inputs, graph.outputs))
        for op in graph.operators:
            op.inputs, op.outputs = numbers(op.inputs, len(graph.tensors), -1), numbers(op.outputs, len(graph.tensors))
            if op.opcodeIndex >= len(model.operatorCodes):
                raise ValueError
        for tensor in graph.tensors:
            tensor.shape = numbers(tensor.shape, 2**31, -1)
            if tensor.buffer >= max(len(model.buffers or ()), 1):
                raise ValueError


def tensor_names(graph: Any) -> list[str]:
    """Where the file gives a tensor no name, or that of another, its number tells it apart."""
    names, taken = [(tensor.name or b"").decode(errors="replace") for tensor in graph.tensors], set[str]()
    for number in dict.fromkeys([*graph.inputs, *graph.outputs, *range(len(names))]):
        while not names[number] or names[number] in taken:
            names[number] = f"{names[number] or 'tensor'}_{number}"
        taken.add(names[number])
    return names
