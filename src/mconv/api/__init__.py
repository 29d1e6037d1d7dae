"""The functions behind the commands."""

from mconv.api.checking import check
from mconv.api.conversion import convert
from mconv.api.inspection import inspect
from mconv.api.synthesis import synth

__all__ = ["check", "convert", "inspect", "synth"]
