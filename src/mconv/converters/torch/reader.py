"""The reader of PyTorch files, which reads the ONNX that PyTorch exports them as."""

from __future__ import annotations

from pathlib import Path

from mconv.converters.onnx.reader import OnnxReader
from mconv.support.child_calls import call_in_child
from mconv.support.selection import Selection
from mconv.support.sources import require_trust, translated

EXPORTED = "model.onnx"


class TorchReader(OnnxReader):
    format = "torch"

    def __init__(self, path: Path, selection: Selection) -> None:
        require_trust(path)
        shapes = {name: shape for name, shape in selection.shapes.items() if name not in selection.inputs}
        samples = {**selection.samples, **selection.fixed}

        def export(folder: Path) -> None:
            hint = "the file may be damaged, or need another version of PyTorch or a library with its own ops"
            call_in_child(f"{__package__}.exporting:export", path, folder, shapes, samples, hint=hint)

        super().__init__(path, selection, translated((path, *shapes.items()), export) / EXPORTED)

    def files(self) -> list[Path]:
        return [self.path]
