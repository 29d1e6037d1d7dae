"""Runs two model files in their own runtimes and compares what comes out.

It gets paths and plain data, and imports nothing of the converters, so it cannot share their mistakes.
"""

from mconv.checker.rounds import Outcome, run_check
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.specs import Branch, Choice, Device, InputSpec, ModelFile, OutputSpec, Plan, Stage, Tolerance

__all__ = [
    "Branch", "Choice", "Device", "InputSpec", "ModelFile", "Outcome", "OutputSpec", "Plan", "RunFailed", "Stage",
    "Tolerance", "Workers", "run_check",
]  # fmt: skip
