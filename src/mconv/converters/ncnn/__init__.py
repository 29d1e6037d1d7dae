"""ncnn."""

from mconv.converters.ncnn import custom, ops
from mconv.converters.ncnn.reader import NcnnReader
from mconv.converters.ncnn.writer import NcnnWriter

__all__ = ["NcnnReader", "NcnnWriter", "custom", "ops"]
