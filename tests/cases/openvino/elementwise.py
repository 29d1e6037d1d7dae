"""Element-wise."""

import numpy as np
from openvino import opset16 as ops

from cases.openvino.table import BATCH, DIVISORS, IMAGE, INTEGERS, NO_NCNN, POSITIVE, TRUTHS, case, op
from helpers.ir_models import const, make, weights
from helpers.runtimes import signed, whole

for kind in (
    "Abs", "Atan", "Ceiling", "Cos", "Cosh", "Erf", "Exp", "Floor", "Negative", "Relu", "Sigmoid", "Sign", "Sin",
    "Sinh", "Tanh", "Asinh", "HSigmoid", "HSwish", "Mish", "SoftPlus", "SoftSign", "Swish", "Gelu", "Identity",
):  # fmt: skip
    op(16, kind, signed(IMAGE, 0, -4, 4))
for kind in ("Abs", "Erf", "Gelu", "HSigmoid", "HSwish", "Mish", "Relu", "Sigmoid", "SoftPlus", "Swish", "Tanh"):
    op(16, kind, BATCH)
for kind in ("Acos", "Asin", "Atanh", "Tan"):
    op(16, kind, signed(IMAGE, 0, -0.9, 0.9))
for kind in ("Log", "Sqrt", "Acosh"):
    op(16, kind, POSITIVE + 1)
for kind in ("Abs", "Negative", "Sign", "Relu", "Floor"):
    op(1, kind, INTEGERS)
op(2, "Gelu", IMAGE)
op(7, "Gelu", IMAGE, approximation_mode="TANH", options={"tolerance": 2e-5})
op(7, "Gelu", IMAGE, approximation_mode="ERF", options={"tolerance": 2e-5})
op(1, "Elu", IMAGE, alpha=0.7)
op(1, "Selu", IMAGE, given=[[1.2], [0.8]])
op(1, "HardSigmoid", IMAGE, given=[0.3, 0.4])
op(4, "Swish", IMAGE, given=[1.7])
op(1, "Clamp", IMAGE, min=-0.5, max=1.0)
op(1, "Clamp", INTEGERS, min=-3.5, max=7.5)
for mode in ("half_to_even", "half_away_from_zero"):
    op(5, "Round", np.arange(-12, 12, dtype="float32") / 4, mode=mode)
for shape, slope in [
    (IMAGE, (4,)),
    (IMAGE, (7,)),
    ((1, 4, 5, 4), (4,)),
    (BATCH, (4,)),
    ((8, 8), (8,)),
    ((1, 4, 3, 5, 2), (4,)),
    (IMAGE, (1,)),
    (IMAGE, (4, 1, 1)),
    (IMAGE, (5, 7)),
]:
    case(f"PReLU {shape} {slope}", lambda x, slope=slope: ops.prelu(x, weights(*slope)), shape)
for kind in (
    "Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference", "Mod", "FloorMod", "Equal",
    "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual",
):  # fmt: skip
    op(1, kind, IMAGE, signed((4, 1, 7), 1, 0.3, 2) * np.float32([1, -1, 1, 1, -1, 1, -1]))
    op(1, kind, INTEGERS, DIVISORS)
    op(1, kind, IMAGE, given=[0.7])
    case(f"{kind} of a number", lambda x, kind=kind: make(1, kind, 1.3, x), POSITIVE)
for shapes in [
    ((5, 2), (2,)),
    ((4, 4), (4,)),
    ((1, 4, 4, 4), (4,)),
    ((8, 4, 5, 4), (8, 1, 5, 4)),
    ((), (3,)),
    ((2, 3, 4, 5, 6), (5, 6)),
    ((2, 1, 4, 1, 6, 1), (3, 1, 5, 1, 2)),
]:
    op(1, "Subtract", *shapes)
op(1, "Divide", INTEGERS, DIVISORS, m_pythondiv=False)
op(
    1, "Divide", np.arange(1, 200, dtype="int32") * 7, np.arange(1, 200, dtype="int32")
)  # ncnn's division is approximate
op(1, "Multiply", whole((40,), -20, 20, "int8"), whole((40,), -20, 20, "int8", 1))  # saturates
op(1, "Add", whole((40,), 0, 255, "uint8"), whole((40,), 0, 255, "uint8", 1))
for exponent in (2.0, 3.0, -1.0, 1.0):
    op(1, "Power", signed((1, 32), 4), given=[exponent])
for exponent in (0.5, -0.5, 1.7):
    op(1, "Power", POSITIVE, given=[exponent])
op(1, "Power", POSITIVE, IMAGE)
op(1, "Power", np.float32([-2, 0, 3, -1.5] * 8), np.float32([2, 2, 0.5, 3] * 8))
for kind in ("And", "Or", "Xor"):
    op(1, f"Logical{kind}", *TRUTHS)
    op(13, f"Bitwise{kind}", *TRUTHS)
    op(13, f"Bitwise{kind}", INTEGERS, DIVISORS, options=NO_NCNN)
op(1, "Xor", *TRUTHS)
op(1, "LogicalNot", TRUTHS[0])
op(13, "BitwiseNot", INTEGERS, options=NO_NCNN)
op(15, "BitwiseLeftShift", INTEGERS, whole((7,), 0, 5))
op(15, "BitwiseRightShift", INTEGERS, whole((7,), 0, 5))
op(1, "Select", TRUTHS[1], IMAGE, (7,))
op(1, "Select", TRUTHS[1], TRUTHS[0], ~TRUTHS[0])
case(
    "Select of infinity",
    lambda mask, x: ops.softmax(ops.select(mask, x, const(-np.inf)), -1),
    TRUTHS[1] | np.eye(5, 7, dtype=bool),
    IMAGE,
)
for kind in ("IsNaN", "IsInf", "IsFinite"):
    op(10, kind, np.float32([1, np.nan, np.inf, -np.inf, 0]))
for target in ("i32", "i64", "u8", "i8", "boolean"):
    op(1, "Convert", np.float32([-300.5, -3.7, -0.2, 0, 0.6, 2.5, 200.9, 400]), destination_type=target)
op(1, "Convert", whole(IMAGE, 0, 255, "uint8"), destination_type="f32")
op(1, "ConvertLike", INTEGERS, given=[0.0])
op(14, "ConvertPromoteTypes", INTEGERS.astype("int8"), IMAGE)
TIES = np.arange(-40, 40, dtype="float32") / 2
for levels, limits in [
    (255, (-127, 127) * 2),
    (256, (-128, 127) * 2),
    (256, (-5, 250, 0, 51)),
    (16, (-7.5, 7.5, -1, 2)),
    (2, (1, 1, -1, 1)),
]:
    op(1, "FakeQuantize", TIES, given=[float(limit) for limit in limits], levels=levels, auto_broadcast="numpy")
op(1, "FakeQuantize", IMAGE, given=[-0.7, 2.3, -0.7, 2.3], levels=256, auto_broadcast="numpy")
op(
    1,
    "FakeQuantize",
    IMAGE,
    given=[0.0, weights(1, 4, 1, 1, low=1, high=2), 0.0, 3.0],
    levels=256,
    auto_broadcast="numpy",
)
