"""TFLite, which is a source only."""

from mconv.converters.tflite import ops
from mconv.converters.tflite.reader import TfliteReader

__all__ = ["TfliteReader", "ops"]
