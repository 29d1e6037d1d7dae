"""Copies layers of an ncnn model, with their params as they are written and their weights byte for byte."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mconv.converters.cutter import CannotCut, Cutter, FileLayer, read_range
from mconv.converters.file_names import companion
from mconv.converters.ncnn.param import Layer, format_net, read_net
from mconv.converters.ncnn.weights import byte_ranges
from mconv.files import recognition, repair
from mconv.results.conversions import Port
from mconv.support import text

# By the rank of a blob, the params of an Input layer that hold its sizes.
_SIZE_PARAMS = {1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}


class NcnnCutter(Cutter):
    def __init__(self, path: Path, weights: Path) -> None:
        net, data = read_net(path), text.read_whole(path)
        if recognition.is_binary_param(data):
            data = format_net(net.layers, as_written=True)
        self._rows = repair.repair_param(path, data).rows[1:]
        self._weights, self._ranges = weights, byte_ranges(net, weights)
        self._originals = {_described(layer): layer for layer in net.layers if layer.kind != "Input"}
        inputs = {blob for layer in net.layers if layer.kind == "Input" for blob in layer.outputs}
        super().__init__(list(self._originals), inputs)

    def _write(
        self, path: Path, layers: Sequence[FileLayer], inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> list[Path]:
        results = {port.name for port in outputs}
        used = results | {blob for layer in layers for blob in layer.inputs}
        rows, bypassed = [*map(_input_row, inputs)], dict[str, str]()
        for layer in layers:
            bottoms = [bypassed.get(blob, blob) for blob in layer.inputs]
            tops = [blob for blob in layer.outputs if blob in used or not layer.is_fork]
            if layer.is_fork and len(tops) == 1 and tops[0] not in results:
                bypassed[tops[0]] = bottoms[0]
                continue
            kind, name, _, _, *rest = self._rows[self._originals[layer].number].tokens
            params = rest[len(layer.inputs) + len(layer.outputs) :]
            rows.append([kind, name, str(len(bottoms)), str(len(tops)), *bottoms, *tops, *params])
        header = [str(repair.NCNN_MAGIC), f"{len(rows)} {sum(int(row[3]) for row in rows)}"]
        path.write_bytes(text.encode("\n".join([*header, *map(" ".join, rows), ""])))
        with companion(path).open("wb") as file:
            for layer in layers:
                if (place := self._ranges.get(self._originals[layer])) is None:
                    raise CannotCut(f'there is no telling where the weights of "{layer.name}" lie')
                if place:
                    file.write(read_range(self._weights, place.start, len(place)))
        return [path, companion(path)]


def _described(layer: Layer) -> FileLayer:
    return FileLayer(layer.name, layer.inputs, layer.outputs, is_fork=layer.kind == "Split" and len(layer.inputs) == 1)


def _input_row(port: Port) -> list[str]:
    shape = port.shape or (1,)
    if len(shape) not in _SIZE_PARAMS:
        raise CannotCut(f'"{port.name}" has more axes than a blob')
    sizes = sorted(zip(_SIZE_PARAMS[len(shape)], shape))
    return ["Input", port.name, "0", "1", port.name, *(f"{number}={size}" for number, size in sizes)]
