"""The handlers of TFLite's ops. Importing a module enters them into the table."""

from mconv.converters.tflite.ops import control, detection, elementwise, layers, movement, recurrent

__all__ = ["control", "detection", "elementwise", "layers", "movement", "recurrent"]
