"""The list of cases, and the inputs that they share."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset16 as ops

from helpers.ir_models import const, make
from helpers.runtimes import signed, whole

IMAGE, BATCH, TOKENS = (1, 4, 5, 7), (2, 4, 5, 7), (2, 5, 6)


@dataclass
class Case:
    name: str
    build: object
    inputs: tuple
    ncnn: bool = True
    detects: bool = False
    tolerance: float = 1e-4

    def options(self, arrays):
        ranges = {f"in{at}": (array.min(), array.max()) for at, array in enumerate(arrays) if array.size}
        return {"input_ranges": ranges} if self.name.startswith(_MAY_OVERFLOW) else {}


CASES = []
# Products of any ordinary integers pass what some target counts exactly, so these need the ranges of their inputs.
_MAY_OVERFLOW = (
    "Multiply-1 1x4x5x7xint32", "SquaredDifference-1 1x4x5x7xint32", "BitwiseLeftShift-15", "Reshape-1 2x6 3xint32",
    "Range-4 int32",
)  # fmt: skip


def case(name, build, *inputs, **options):
    CASES.append(Case(name, build, inputs, **options))


def op(opset, kind, *inputs, given=(), options=None, **attrs):
    """A case of one op, whose first inputs are fed and whose others are `given` as constants."""
    shapes = " ".join(
        "x".join(map(str, item if isinstance(item, tuple) else (*item.shape, item.dtype))) for item in inputs
    )
    listed = [str(item) for item in given if not isinstance(item, ov.Node)] + [
        f"{key}={value}" for key, value in attrs.items()
    ]

    def build(*parameters):
        return make(
            opset,
            kind,
            *parameters,
            *(const(item.data) if isinstance(item, ov.Node) else item for item in given),
            **attrs,
        )

    case(" ".join(f"{kind}-{opset} {shapes} {' '.join(listed)}".split())[:200], build, *inputs, **options or {})


NO_NCNN = {"ncnn": False}
POSITIVE, INTEGERS, DIVISORS = (
    signed(IMAGE, 1, 0.2, 2),
    whole(IMAGE, -20, 20),
    whole((5, 7), 1, 8) * np.int32([1, -1, 1, -1, 1, 1, -1]),
)
TRUTHS = signed(IMAGE, 2) > 0, signed((5, 7), 3) > 0


def size(x, axis):
    return ops.gather(ops.shape_of(x), const(axis), const(0))
