"""ONNX."""

from mconv.converters.onnx import ops
from mconv.converters.onnx.reader import OnnxSource
from mconv.converters.onnx.writer import prepare

__all__ = ["OnnxSource", "ops", "prepare"]
