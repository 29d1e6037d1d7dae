"""ncnn."""

from mconv.converters.ncnn import custom, ops
from mconv.converters.ncnn.reader import NcnnSource
from mconv.converters.ncnn.writer import Writer

__all__ = ["NcnnSource", "Writer", "custom", "ops"]
