"""OpenVINO IR."""

from mconv.converters.openvino import ops
from mconv.converters.openvino.reader import OpenVinoReader
from mconv.converters.openvino.writer import OpenVinoWriter

__all__ = ["OpenVinoReader", "OpenVinoWriter", "ops"]
