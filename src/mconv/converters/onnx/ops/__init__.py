"""How each op of the shared IR is written in ONNX, one file per family. Importing this fills the table.

The forms are those that onnxruntime runs, which are fewer than ONNX allows.
"""

from mconv.converters.onnx.ops import control, elementwise, layers, movement, quantization, windows

__all__ = ["control", "elementwise", "layers", "movement", "quantization", "windows"]
