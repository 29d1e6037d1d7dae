"""ONNX."""

from mconv.converters.onnx import ops
from mconv.converters.onnx.reader import OnnxReader
from mconv.converters.onnx.writer import prepare

__all__ = ["OnnxReader", "ops", "prepare"]
