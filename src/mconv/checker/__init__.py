"""Runs two model files in their own runtimes and compares what comes out.

It gets paths and plain data, and imports nothing of the converters, so it cannot share their mistakes.
"""

from mconv.checker.plan import InputSpec, ModelFile, Plan
from mconv.checker.process import RunFailed, describe
from mconv.checker.verdict import run_check

__all__ = ["InputSpec", "ModelFile", "Plan", "RunFailed", "describe", "run_check"]
