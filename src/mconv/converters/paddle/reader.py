"""The reader of Paddle models: a program in either form, and its weights."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from pathlib import Path

from mconv.converters.listed_layers import ListReader
from mconv.converters.obstacles import Obstacles
from mconv.converters.paddle.ops import READERS
from mconv.converters.paddle.program import DTYPES, Layer, Program
from mconv.converters.reader import require_inputs
from mconv.converters.registry import Form
from mconv.errors import ModelError, Unsupported, WeightsError
from mconv.files.paddle_programs import TRANSLATED, is_old_program, load_program
from mconv.files.recognition import mistaken
from mconv.ir.builder import Builder
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Graph, Value
from mconv.ir.tensors import FileTensor
from mconv.results.conversions import Obstacle
from mconv.support import limits
from mconv.support.child_calls import call_in_child
from mconv.support.selection import Selection
from mconv.support.sources import translated

# Before each tensor of the weights: two versions around its number of levels, all 0, and the size of its description.
_HEADER = struct.Struct("<IQIi")
_GET_AGAIN = "get the file again, in binary mode"


class PaddleReader(ListReader[Layer, Builder]):
    format = "paddle"

    def __init__(self, path: Path, weights: Path, selection: Selection, weightless: bool = False) -> None:
        super().__init__(path, weights, selection)
        self.program = program = _load(path)
        self.take(program.layers, program.tensors, program.inputs, program.outputs)
        self.stored = None if weightless and program.weights else self._find_weights()

    def _find_weights(self) -> dict[int, FileTensor]:
        """They lie in the order of their names."""
        found: dict[int, FileTensor] = {}
        if not self.program.weights:
            return found
        if not self.weights.is_file():
            hint = "put the .pdiparams file beside the model, or name it with --weights"
            raise WeightsError(f"the weights {self.weights} are missing", hint)
        hint = "the file is cut off or belongs to another model; name the right one with --weights"
        end, size = 0, self.weights.stat().st_size
        with self.weights.open("rb") as file:
            for number in sorted(self.program.weights, key=lambda number: self.tensors[number].name):
                tensor = self.tensors[number]
                file.seek(end)
                *zeros, length = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\xff"))
                shape = tuple(size for size in tensor.shape or () if isinstance(size, int))
                if shape == tensor.shape and tensor.dtype in DTYPES.values() and not any(zeros) and length > 0:
                    found[number] = FileTensor(self.weights, end + _HEADER.size + length, shape, tensor.dtype)
                    end += _HEADER.size + length + found[number].nbytes
                if number not in found or end > size:
                    raise mistaken(self.weights) or WeightsError(f'{self.weights} does not hold "{tensor.name}"', hint)
        if end < size:
            raise WeightsError(f"{size - end:,} bytes of {self.weights} are left over", hint)
        return found

    def screen(self, form: Form) -> list[Obstacle] | None:
        if self.stored is not None:
            return None
        obstacles = Obstacles()
        for layer in self.needed:
            with obstacles.at(layer.origin):
                self.require_supported(layer)
        return obstacles.found

    def weight_count(self) -> int:
        shapes = (self.tensors[number].shape or () for number in self.program.weights)
        return sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes)

    def importer(self, graph: Graph) -> Builder:
        return Builder(graph)

    def require_supported(self, layer: Layer) -> None:
        if layer.kind not in READERS:
            raise Unsupported("mconv cannot convert this op")

    def stored_value(self, b: Builder, number: int) -> Value | None:
        stored = (self.stored or {}).get(number)
        return b.const(stored.astype(computed_as(stored.dtype))) if stored else None

    def read_layer(self, b: Builder, layer: Layer, inputs: list[Value | None]) -> Sequence[Value | None]:
        arguments = layer.arguments(inputs)
        while arguments and arguments[-1] is None:
            arguments.pop()
        require_inputs(READERS[layer.kind], len(arguments))
        results = READERS[layer.kind](b, layer, *arguments)
        layer.require_all_read()
        pairs = zip(layer.outputs, [results] if isinstance(results, Value) else results)
        return [result and self.from_port(b, number, result) for number, result in pairs]

    def from_port(self, b: Builder, number: int, value: Value) -> Value:
        if (dtype := self.tensors[number].dtype) not in DTYPES.values() or dtype == "bfloat16":
            raise Unsupported(f"mconv does not compute in the type {dtype}")
        if dtype == "float16":
            b.round_to("fp16")
        return b.cast(value, computed_as(dtype))

    def to_port(self, b: Builder, number: int, value: Value) -> Value:
        return b.cast(value, self.tensors[number].dtype)


def _load(path: Path) -> Program:
    def translate(folder: Path) -> None:
        call_in_child("mconv.files.paddle_programs:translate", path, folder, hint=f"it may be cut off; {_GET_AGAIN}")

    try:
        _, ops = load_program(translated(path, translate) / TRANSLATED if is_old_program(path) else path)
        limits.require(len(ops), limits.MAX_LAYERS, f"{path} has", "layers")
        return Program(ops)
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise ModelError(f"{path} is cut off or damaged: it is no whole Paddle program", _GET_AGAIN) from None
