"""OpenVINO IR."""

from mconv.converters.openvino import ops
from mconv.converters.openvino.reader import IrSource

__all__ = ["IrSource", "ops"]
