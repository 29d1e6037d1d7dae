"""Paddle, which is a source only."""

from mconv.converters.paddle import ops
from mconv.converters.paddle.reader import PaddleReader

__all__ = ["PaddleReader", "ops"]
