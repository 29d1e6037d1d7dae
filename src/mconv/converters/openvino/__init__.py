"""OpenVINO IR."""

from mconv.converters.openvino import ops
from mconv.converters.openvino.reader import IrSource
from mconv.converters.openvino.writer import Writer as IrWriter

__all__ = ["IrSource", "IrWriter", "ops"]
