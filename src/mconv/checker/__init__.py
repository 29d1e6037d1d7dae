"""Runs two model files in their own runtimes and compares what comes out.

It gets paths and plain data, and imports nothing of the converters, so it cannot share their mistakes.
"""

from mconv.checker.plan import InputSpec, ModelFile, Plan, Stage, Tolerance
from mconv.checker.process import RunFailed
from mconv.checker.verdict import Outcome, run_check

__all__ = ["InputSpec", "ModelFile", "Outcome", "Plan", "RunFailed", "Stage", "Tolerance", "run_check"]
