"""What must hold before onnxruntime gets a file that mconv has not read."""

from __future__ import annotations

from pathlib import Path

from mconv.converters.onnx.loading import data_files, load_model


def require_local_data(path: Path) -> None:
    """The runtime might follow the file to data outside its folder."""
    data_files(load_model(path), path)
