"""The handlers of Paddle's ops. Importing a module enters them into the table."""

from mconv.converters.paddle.ops import elementwise, layers, movement

__all__ = ["elementwise", "layers", "movement"]
