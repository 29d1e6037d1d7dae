"""One or more cases for every OpenVINO op. A case that ncnn cannot hold says so, and must then be refused."""

import itertools
from dataclasses import dataclass

import numpy as np

import openvino as ov
from openvino import opset16 as ops
from support.ir_models import const, make, parameter, weights
from support.runtimes import signed, whole

IMAGE, BATCH, TOKENS = (1, 4, 5, 7), (2, 4, 5, 7), (2, 5, 6)


@dataclass
class Case:
    name: str
    build: object
    inputs: tuple
    ncnn: bool = True
    detects: bool = False
    tolerance: float = 1e-4


CASES = []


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

# Element-wise
for kind in [
    "Abs",
    "Atan",
    "Ceiling",
    "Cos",
    "Cosh",
    "Erf",
    "Exp",
    "Floor",
    "Negative",
    "Relu",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Tanh",
    "Asinh",
    "HSigmoid",
    "HSwish",
    "Mish",
    "SoftPlus",
    "SoftSign",
    "Swish",
    "Gelu",
    "Identity",
]:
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
for kind in [
    "Add",
    "Subtract",
    "Multiply",
    "Divide",
    "Maximum",
    "Minimum",
    "SquaredDifference",
    "Mod",
    "FloorMod",
    "Equal",
    "NotEqual",
    "Greater",
    "GreaterEqual",
    "Less",
    "LessEqual",
]:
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
    op(10, kind, np.float32([1, np.nan, np.inf, -np.inf, 0]), options=NO_NCNN)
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

# Shapes
op(1, "Reshape", IMAGE, given=[[0, -1, 5]], special_zero=True)
op(1, "Reshape", IMAGE, given=[[2, 2, 5, 1, 7, 1]], special_zero=False)
op(1, "Reshape", (2, 6), np.int32([3, -1, 2]), special_zero=False, options=NO_NCNN)
op(1, "Reshape", (2, 6), np.int32([0, 2, 3]), special_zero=True, options=NO_NCNN)
op(1, "Squeeze", (1, 4, 1, 7))
op(1, "Squeeze", (3, 4, 1, 7), given=[[-2]])
op(15, "Squeeze", (3, 4, 1, 7), given=[[1, 2]], allow_axis_skip=True)
op(1, "Unsqueeze", TOKENS, given=[[0, -1]])
for order in [*itertools.permutations(range(3)), ()]:
    op(1, "Transpose", TOKENS, given=[np.int64(order)])
for shape, order in [
    (BATCH, (3, 1, 0, 2)),
    (IMAGE, (2, 0, 3, 1)),
    ((1, 5, 3, 2, 4), (2, 0, 3, 1, 4)),
    ((2, 3, 4, 5, 2, 3), (0, 1, 3, 2, 4, 5)),
    ((2, 3, 4, 5, 2, 3), (5, 1, 3, 0, 4, 2)),
]:
    op(1, "Transpose", shape, given=[order])
op(3, "ShapeOf", BATCH, output_type="i32")
op(1, "ShapeOf", BATCH)
op(3, "Broadcast", (4, 1, 7), given=[[2, 4, 3, 7]], mode="numpy")
op(3, "Broadcast", (4, 1, 7), given=[[3, 1]], mode="bidirectional")
op(1, "Broadcast", (4, 7), given=[[4, 3, 7, 2], [0, 2]], mode="explicit")
op(1, "Tile", TOKENS, given=[[2, 3]])
op(1, "Tile", TOKENS, given=[[2, 1, 2, 2, 3]])
op(4, "Range", np.int32(2), np.int32(11), np.int32(3), output_type="i32", options=NO_NCNN)
op(1, "Range", np.float32(2), np.float32(-1), np.float32(-0.7), options=NO_NCNN)
op(9, "Eye", given=[3, 4, 1, [2]], output_type="f32")


def size(x, axis):
    return ops.gather(ops.shape_of(x), const(axis), const(0))


case("positions", lambda x: ops.add(x, ops.range(const(1), ops.add(size(x, 3), const(1)), const(1), "f32")), IMAGE)
case(
    "a size as data",
    lambda x: ops.divide(x, ops.convert(ops.multiply(size(x, 2), ops.divide(size(x, 3), const(2))), "f32")),
    IMAGE,
)
case("swapped sizes", lambda x: ops.reshape(x, size(x, [0, 3, 1, 2]), False), IMAGE)
case("broadcast to another", lambda x, y: ops.concat([x, ops.broadcast(y, ops.shape_of(x))], 1), IMAGE, (4, 1, 1))
case(
    "slice by a size",
    lambda x: ops.slice(x, const([1]), ops.divide(size(x, [3]), const([2])), const([1]), const([3])),
    IMAGE,
)
case(
    "pad to a multiple",
    lambda x: ops.pad(
        x,
        const([0] * 4),
        ops.multiply(ops.floor_mod(ops.negative(ops.shape_of(x)), const(4)), const([0, 0, 1, 1])),
        "constant",
    ),
    IMAGE,
)

# Movement
for axis in range(4):
    op(1, "Concat", BATCH, BATCH, BATCH, axis=axis)
    op(1, "VariadicSplit", BATCH, given=[axis, [1, -1]])
op(1, "Concat", IMAGE, IMAGE, axis=0)
op(1, "Concat", (2, 3, 2, 3, 2), (2, 3, 1, 3, 2), axis=-3)
op(1, "Split", TOKENS, given=[-1], num_splits=3)
END = 2**63 - 1
for start, stop, step in [(1, -1, 1), (-3, END, 1), (0, END, 2), (1, 6, 3), (-1, -END, -1), (5, 0, -2), (-100, 100, 4)]:
    for axis in (2, 3):
        op(8, "Slice", IMAGE, given=[[start], [stop], [step], [axis]])
op(8, "Slice", BATCH, given=[[1, 0], [2, 3], [1, 2]])
op(15, "SliceScatter", TOKENS, (2, 2, 3), given=[[1, 0], [3, 6], [1, 2], [1, 2]])
for masks in [
    {},
    {"begin_mask": [1, 0, 1], "end_mask": [0, 1]},
    {"shrink_axis_mask": [0, 1]},
    {"new_axis_mask": [0, 1]},
    {"ellipsis_mask": [1], "new_axis_mask": [0, 0, 1]},
    {"ellipsis_mask": [0, 1], "shrink_axis_mask": [0, 0, 1]},
]:
    names = "begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask", "ellipsis_mask"
    op(
        1,
        "StridedSlice",
        BATCH,
        given=[[1, -3, 1], [2, 6, 5], [1, 1, 2]],
        **{name: [*masks.get(name, ()), 0, 0, 0][:3] for name in names},
    )
op(1, "Reverse", TOKENS, given=[[0, 2]], mode="index")
op(7, "Roll", BATCH, given=[[2, -3], [2, 3]])
op(1, "ReverseSequence", TOKENS, np.int32([3, 5]), batch_axis=0, seq_axis=1)
for mode in ("constant", "edge", "reflect", "symmetric"):
    op(1, "Pad", IMAGE, given=[[0, 0, 1, 2], [0, 0, 3, 0]], pad_mode=mode)
    op(12, "Pad", BATCH, given=[[1, 2, -1, 2], [0, 1, 2, -2]], pad_mode=mode)
op(1, "Pad", TOKENS, given=[[0, 1, 2], [1, 0, 1], 0.5], pad_mode="constant")
for mode in ("blocks_first", "depth_first"):
    for shape in (1, 8, 2, 4), (2, 8, 2, 4, 6):
        op(1, "DepthToSpace", shape, mode=mode, block_size=2)
        op(1, "SpaceToDepth", shape, mode=mode, block_size=2)
op(2, "SpaceToBatch", BATCH, given=[[1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2]])
op(2, "BatchToSpace", (12, 2, 3, 3), given=[[1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2]])
op(1, "ShuffleChannels", (2, 6, 3, 4), axis=1, group=2)
op(2, "ReorgYolo", (1, 8, 4, 6), stride=[2])

# Indexing
for indices in (2, -1, [0, 2, 4], [3, 1, 1, -1, 0], [[0, 1], [4, 2]], whole((40,), -5, 5).tolist()):
    op(8, "Gather", BATCH, given=[indices, 2], batch_dims=0)
op(8, "Gather", BATCH, given=[[7, 1, -9], 1], batch_dims=0)
op(1, "Gather", BATCH, whole((2, 3), 0, 7), given=[-1])
op(8, "Gather", TOKENS, np.int32([4, -2, 9, -8]), given=[1], batch_dims=0)  # out of range gives 0
op(7, "Gather", BATCH, whole((2, 3), 0, 5), given=[2], batch_dims=1)
case("embedding", lambda ids: ops.gather(weights(10, 6), ids, const(0)), whole((1, 7), 0, 10, "int64"))
case(
    "embedding and arithmetic",
    lambda ids: [ops.gather(weights(10, 6), ids, const(0)), ops.not_equal(ids, const(1))],
    whole((2, 7), 0, 10, "int64"),
)
op(6, "GatherElements", TOKENS, whole((2, 3, 6), 0, 5), axis=1)
for opset, batch_dims in ((5, 0), (5, 2), (8, 1), (8, 2)):
    op(opset, "GatherND", BATCH, whole((2, 4, 3, 2), 0, 2), batch_dims=batch_dims)
case("ScatterUpdate", lambda x, y: ops.scatter_update(x, const([[3], [0]]), y, const(1)), TOKENS, (2, 2, 1, 6))
case("ScatterNDUpdate-4", lambda x, y: make(4, "ScatterNDUpdate", x, [[1, 2], [0, 4]], y), TOKENS, (2, 6))
for reduction in ("none", "sum", "sub", "prod", "min", "max"):
    op(
        15,
        "ScatterNDUpdate",
        TOKENS,
        np.int32([[1, 2], [0, 4], [1, 2 + (reduction == "none")]]),
        (3, 6),
        reduction=reduction,
        options=NO_NCNN,
    )
op(3, "ScatterElementsUpdate", (3, 4), np.int32([[0, 2], [3, 1]]), (2, 2), given=[1], options=NO_NCNN)
for reduction, initial in itertools.product(("sum", "prod", "min", "max", "mean"), (True, False)):
    op(
        12,
        "ScatterElementsUpdate",
        (3, 4),
        np.int32([[0, 0], [3, 1]]),
        (2, 2),
        given=[1],
        reduction=reduction,
        use_init_val=initial,
        options=NO_NCNN,
    )
op(3, "NonZero", whole((3, 4), 0, 2), output_type="i64", options=NO_NCNN)
op(1, "OneHot", np.int32([[0, 3, 5], [-1, 2, 1]]), given=[4, 2.0, -1.0], axis=1)
op(16, "OneHot", np.int32([0, -1, 2]), given=[4, 1.0, 0.0], axis=-1, negative_indices_mode="normalize")
for right in (True, False):
    op(3, "Bucketize", TIES, given=[[-3.0, 0.5, 7.0]], output_type="i32", with_right_bound=right)
    op(15, "SearchSorted", np.float32([[1, 3, 5], [0, 2, 2]]), np.float32([[3, 6], [2, -1]]), right_mode=right)
ROWS = whole((6,), 0, 5)
op(3, "EmbeddingBagPackedSum", (5, 3), ROWS.reshape(2, 3), (2, 3))
op(15, "EmbeddingBagPacked", (5, 3), ROWS.reshape(2, 3), reduction="mean")
op(3, "EmbeddingBagOffsetsSum", (5, 3), ROWS, np.int32([0, 2, 2, 5]), given=[np.int32(1), weights(6)])
op(15, "EmbeddingBagOffsets", (5, 3), ROWS, np.int32([0, 2, 2, 5]), reduction="mean")
op(3, "EmbeddingSegmentsSum", (5, 3), ROWS, np.int32([0, 0, 2, 2, 2, 3]), given=[np.int32(4), np.int32(1)])

# Reductions
for kind in ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2"):
    for shape, axes, keep in [
        (IMAGE, [2, 3], True),
        (BATCH, [0, -1], False),
        (TOKENS, [1], True),
        ((3, 2), [0, 1], False),
        ((2, 3, 2, 3, 2), [0, 2, 4], False),
    ]:
        op(4, f"Reduce{kind}", shape, given=[axes], keep_dims=keep)
op(1, "ReduceSum", TOKENS, given=[np.int64([])], keep_dims=False)
op(1, "ReduceMax", INTEGERS, given=[[1]], keep_dims=False)
op(1, "ReduceLogicalAnd", TRUTHS[0], given=[[1]], keep_dims=False)
op(1, "ReduceLogicalOr", TRUTHS[0], given=[[1]], keep_dims=True)
for axis in range(4):
    op(1, "Softmax", BATCH, axis=axis)
    op(3, "CumSum", BATCH, given=[axis], exclusive=axis % 2 == 1, reverse=axis > 1)
op(8, "Softmax", IMAGE, axis=-3)
op(5, "LogSoftmax", signed(TOKENS, 0, -90, 90), axis=1)
op(1, "TopK", TOKENS, given=[1], axis=1, mode="max", sort="value", index_element_type="i32")
op(3, "TopK", TOKENS, given=[1], axis=-1, mode="min", sort="index", index_element_type="i64")
for sort in ("value", "index"):
    op(
        11,
        "TopK",
        TOKENS,
        given=[3],
        axis=2,
        mode="max",
        sort=sort,
        index_element_type="i32",
        stable=False,
        options=NO_NCNN,
    )
for merge in (True, False):
    op(1, "CTCGreedyDecoder", (12, 2, 3), np.float32([[1, 1]] * 7 + [[1, 0]] * 5), ctc_merge_repeated=merge)
    op(
        6,
        "CTCGreedyDecoderSeqLen",
        (2, 12, 3),
        np.int32([12, 7]),
        given=[np.int32(0)][:merge],
        merge_repeated=merge,
        classes_index_type="i32",
        sequence_length_type="i64",
    )

# Matrices and normalisation
for left, right in [
    ((5,), (5,)),
    ((3, 5), (5,)),
    ((5,), (2, 5, 4)),
    ((2, 3, 5), (5, 4)),
    ((2, 1, 3, 5), (4, 5, 6)),
    ((2, 1, 3, 2, 5), (4, 1, 5, 6)),
]:
    op(1, "MatMul", left, right, transpose_a=False, transpose_b=False)
op(1, "MatMul", (2, 5, 3), (2, 4, 5), transpose_a=True, transpose_b=True)
for shape in (6,), (1, 6), (3, 6), TOKENS:
    case(f"dense {shape}", lambda x: ops.relu(ops.add(ops.matmul(x, weights(4, 6), False, True), weights(4))), shape)
    case(f"scaled dense {shape}", lambda x: ops.multiply(ops.matmul(x, weights(6, 4), False, False), weights(4)), shape)
for equation, shapes in {
    "ab,bc": [(3, 5), (5, 4)],
    "...ij,...jk->...ki": [(2, 3, 5), (4, 1, 5, 2)],
    "aab->ba": [(3, 3, 2)],
    "ab,bc,cd->da": [(2, 3), (3, 4), (4, 5)],
}.items():
    op(7, "Einsum", *shapes, equation=equation)
HEADS = (2, 3, 5, 6), (2, 3, 7, 6), (2, 3, 7, 4)
op(13, "ScaledDotProductAttention", *HEADS, causal=False)
op(13, "ScaledDotProductAttention", *HEADS, causal=True)
op(13, "ScaledDotProductAttention", *HEADS, (2, 1, 1, 7), given=[0.3], causal=False)
op(13, "ScaledDotProductAttention", *HEADS, TRUTHS[1] | np.eye(5, 7, dtype=bool), causal=False)
op(13, "ScaledDotProductAttention", HEADS[0], (2, 1, 7, 6), (2, 1, 7, 4), causal=False)
STATISTICS = [weights(4, seed=1), weights(4, seed=2), weights(4, seed=3), weights(4, low=0.5)]
for shape in IMAGE, BATCH, (3, 4), (1, 4, 3, 5, 2):
    op(5, "BatchNormInference", shape, given=STATISTICS, epsilon=0.01)
case(
    "BatchNormInference-1",
    lambda x: make(
        1,
        "BatchNormInference",
        weights(4, seed=1),
        weights(4, seed=2),
        x,
        weights(4),
        weights(4, low=0.5),
        epsilon=0.01,
    ),
    IMAGE,
)
for shape in IMAGE, BATCH:
    op(12, "GroupNormalization", shape, given=STATISTICS[:2], num_groups=2, epsilon=0.01)
    op(1, "LRN", shape, given=[[1]], alpha=0.5, beta=0.75, bias=2.0, size=3)
for axes, mode in itertools.product(([-1], [2, 3], [1, 2, 3], [1]), ("INSIDE_SQRT", "OUTSIDE_SQRT")):
    op(6, "MVN", BATCH, given=[axes], normalize_variance=True, eps=0.1, eps_mode=mode)
op(6, "MVN", IMAGE, given=[[2, 3]], normalize_variance=False, eps=0.1, eps_mode="INSIDE_SQRT")
for across in (True, False):
    op(2, "MVN", IMAGE, across_channels=across, normalize_variance=True, eps=0.1)
for mode in ("add", "max"):
    op(1, "NormalizeL2", BATCH, given=[[1]], eps=3.0, eps_mode=mode)
op(1, "GRN", IMAGE, bias=0.5)
op(1, "LRN", IMAGE, given=[[2, 3]], alpha=0.5, beta=0.75, bias=2.0, size=3)


# Convolution and pooling
def window(count=2, **changes):
    return {
        "strides": [1] * count,
        "dilations": [1] * count,
        "pads_begin": [0] * count,
        "pads_end": [0] * count,
        "auto_pad": "explicit",
    } | changes


ODD = {"strides": [2, 3], "pads_begin": [1, 2], "pads_end": [2, 0]}
for changes in [
    {},
    ODD,
    {"dilations": [2, 1]},
    *(ODD | {"auto_pad": mode} for mode in ("same_upper", "same_lower", "valid")),
    {"auto_pad": "same_upper", "dilations": [2, 3], "strides": [2, 2]},
]:
    op(1, "Convolution", (1, 4, 6, 7), given=[weights(6, 4, 3, 2)], **window(**changes))
op(1, "Convolution", BATCH, given=[weights(6, 4, 3, 2)], **window(**ODD))
op(1, "Convolution", IMAGE, (6, 4, 3, 2), **window(**ODD))
op(1, "Convolution", (1, 4, 9), given=[weights(6, 4, 3)], **window(1, strides=[2], pads_end=[2]))
op(
    1,
    "Convolution",
    (1, 2, 4, 5, 6),
    given=[weights(3, 2, 2, 3, 1)],
    **window(3, strides=[1, 2, 3], pads_begin=[1, 0, 2], pads_end=[0, 2, 1]),
)
op(1, "GroupConvolution", IMAGE, given=[weights(2, 3, 2, 3, 2)], **window(**ODD))
op(1, "GroupConvolution", IMAGE, given=[weights(4, 1, 1, 3, 3)], **window(auto_pad="same_upper", strides=[2, 2]))
for changes in [
    {},
    ODD,
    ODD | {"output_padding": [1, 2]},
    {"strides": [2, 2], "auto_pad": "same_upper"},
    {"dilations": [2, 1]},
]:
    op(
        1,
        "ConvolutionBackpropData",
        IMAGE,
        given=[weights(4, 6, 3, 3)],
        **window(**{"output_padding": [0, 0]} | changes),
    )
for mode in ("same_upper", "same_lower"):
    op(
        1,
        "ConvolutionBackpropData",
        IMAGE,
        given=[weights(4, 6, 3, 3), [10, 14]],
        **window(strides=[2, 2], auto_pad=mode, output_padding=[0, 0]),
    )
op(
    1,
    "ConvolutionBackpropData",
    (1, 4, 5),
    given=[weights(4, 6, 4)],
    **window(1, strides=[2], pads_begin=[1], output_padding=[0]),
)
op(1, "GroupConvolutionBackpropData", BATCH, given=[weights(2, 2, 3, 3, 3)], **window(**ODD, output_padding=[1, 1]))
case(
    "DeformableConvolution",
    lambda x, offsets, mask: make(
        8,
        "DeformableConvolution",
        x,
        offsets,
        weights(6, 2, 3, 2),
        mask,
        **window(),
        group=2,
        deformable_group=2,
        bilinear_interpolation_pad=True,
    ),
    IMAGE,
    (1, 24, 3, 6),
    (1, 12, 3, 6),
)
EDGE = {"kernel": [2, 2], "strides": [2, 2], "pads_begin": [1, 1], "pads_end": [1, 1]}
POOLS = [
    {"kernel": [2, 2], "strides": [2, 2]}, {"kernel": [2, 2], "strides": [2, 2], "rounding_type": "ceil"},
    {"kernel": [3, 3], **ODD},
    {"kernel": [3, 4], "strides": [2, 3], "pads_begin": [1, 1], "pads_end": [0, 1], "rounding_type": "ceil"},
    {"kernel": [2, 2], "strides": [2, 2], "auto_pad": "valid", "rounding_type": "ceil"},
    {"kernel": [2, 3], "strides": [2, 2], "auto_pad": "same_upper"}, {"kernel": [2, 2], "auto_pad": "same_lower"},
]  # fmt: skip
for changes in POOLS:
    settings = window(**{"rounding_type": "floor"} | changes)
    op(1, "MaxPool", BATCH, **settings)
    for exclude in (True, False):
        op(1, "AvgPool", BATCH, **settings, **{"exclude-pad": exclude})
op(1, "MaxPool", IMAGE, **window(**EDGE, rounding_type="ceil"))  # keeps a window that lies wholly in the padding
op(14, "MaxPool", IMAGE, **window(**EDGE, rounding_type="ceil_torch"), index_element_type="i64", axis=0)
op(
    8,
    "MaxPool",
    BATCH,
    **window(kernel=[2, 3], dilations=[2, 1], strides=[1, 2], rounding_type="floor"),
    index_element_type="i32",
    axis=2,
)
op(1, "MaxPool", (1, 4, 9), **window(1, kernel=[3], strides=[2], rounding_type="floor"))
op(
    1,
    "AvgPool",
    (1, 2, 4, 5, 6),
    **window(3, kernel=[2, 3, 2], strides=[2, 1, 2], rounding_type="floor"),
    **{"exclude-pad": True},
)
for exclude in (True, False):
    op(
        14,
        "AvgPool",
        (1, 2, 4, 6),
        **window(**EDGE | {"kernel": [3, 3]}, rounding_type="ceil_torch"),
        **{"exclude-pad": exclude},
    )
op(16, "AvgPool", IMAGE, **window(kernel=[2, 2], dilations=[2, 3], rounding_type="floor"), **{"exclude-pad": True})
op(8, "AdaptiveAvgPool", BATCH, given=[[2, 3]])
case("AdaptiveMaxPool", lambda x: ops.adaptive_max_pool(x, const([2, 1], "int32"), "i32").output(0), IMAGE)
op(3, "ExtractImagePatches", BATCH, sizes=[2, 3], strides=[2, 1], rates=[1, 2], auto_pad="same_lower")
op(
    15,
    "Col2Im",
    (2, 12, 24),
    given=[[5, 8], [2, 3]],
    strides=[1, 2],
    dilations=[1, 1],
    pads_begin=[1, 1],
    pads_end=[1, 1],
)


# Sampling
def interpolation(mode, by="sizes", coordinates="half_pixel", rounding="round_prefer_floor", **changes):
    settings = {
        "mode": mode,
        "shape_calculation_mode": by,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": rounding,
    }
    return settings | {"antialias": False, "pads_begin": [0] * 4, "pads_end": [0] * 4, "cube_coeff": -0.75} | changes


for mode, coordinates, sizes in itertools.product(
    ("linear_onnx", "linear", "cubic", "nearest"),
    ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn"),
    ([9, 16], [3, 4]),
):
    op(11, "Interpolate", IMAGE, given=[sizes, [2, 3]], **interpolation(mode, coordinates=coordinates))
for rounding, scales in itertools.product(
    ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"), ([2.0, 4.0], [0.5, 1.5])
):
    op(11, "Interpolate", IMAGE, given=[scales, [2, 3]], **interpolation("nearest", "scales", "asymmetric", rounding))
for mode in ("linear_onnx", "cubic"):
    op(11, "Interpolate", BATCH, given=[[1.5, 1.5], [2, 3]], **interpolation(mode, "scales"))
for mode in ("linear_onnx", "linear", "bilinear_pillow", "bicubic_pillow"):
    op(11, "Interpolate", (1, 2, 11, 14), given=[[4, 5], [2, 3]], **interpolation(mode, antialias=True))
op(11, "Interpolate", (1, 2, 11, 14), given=[[15, 5], [2, 3]], **interpolation("bicubic_pillow", cube_coeff=-0.5))
op(11, "Interpolate", (1, 5, 7, 3), given=[[10, 9], [1, 2]], **interpolation("linear"))
op(
    11,
    "Interpolate",
    IMAGE,
    given=[[9, 9], [2, 3]],
    **interpolation("cubic", cube_coeff=-0.5, pads_begin=[0, 0, 1, 0], pads_end=[0, 0, 0, 2]),
)
op(
    11,
    "Interpolate",
    (1, 4, 7),
    given=[[12], [2]],
    **interpolation("linear_onnx", pads_begin=[0] * 3, pads_end=[0] * 3),
)
op(
    11,
    "Interpolate",
    (1, 2, 3, 4, 5),
    given=[[5, 6, 7], [2, 3, 4]],
    **interpolation("linear_onnx", pads_begin=[0] * 5, pads_end=[0] * 5),
)
op(4, "Interpolate", IMAGE, given=[[1, 4, 10, 21], [1.0, 1.0, 2.0, 3.0]], **interpolation("linear_onnx", "scales"))
op(4, "Interpolate", IMAGE, given=[[8, 9], [1.0, 1.0], [2, 3]], **interpolation("nearest"))
case(
    "resize like another",
    lambda x, y: ops.add(y, make(11, "Interpolate", x, size(y, [2, 3]), [2, 3], **interpolation("linear_onnx"))),
    IMAGE,
    (1, 4, 9, 12),
)
for mode, aligned, sizes in itertools.product(("nearest", "linear"), (True, False), ([9, 16], [3, 4])):
    op(
        1,
        "Interpolate",
        IMAGE,
        given=[sizes],
        mode=mode,
        axes=[2, 3],
        align_corners=aligned,
        antialias=False,
        pads_begin=[0],
        pads_end=[0],
    )
for mode, padding in itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")):
    op(
        9,
        "GridSample",
        BATCH,
        signed((2, 3, 6, 2), 1, -1.2, 1.2),
        mode=mode,
        padding_mode=padding,
        align_corners=padding == "border",
    )
for kind in ("NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR"):
    op(8, kind, signed((1, 12, 6, 1), 0, 0, 255))
op(8, "NV12toRGB", signed((1, 4, 6, 1), 0, 0, 255), signed((1, 2, 3, 2), 1, 0, 255))
for kind in ("DFT", "IDFT"):
    op(7, kind, (2, 5, 6, 2), given=[[1, 2]])
    op(7, kind, (2, 5, 6, 2), given=[[2, 0], [4, 3]])
op(9, "RDFT", TOKENS, given=[[1, 2]])
op(9, "IRDFT", (2, 5, 4, 2), given=[[1, 2]])
op(9, "IRDFT", (2, 5, 4, 2), given=[[2], [7]])
for transposed in (True, False):
    op(15, "STFT", (2, 40), given=[weights(6), 8, 3], transpose_frames=transposed)


# Recurrent layers
def cell_settings(*activations, **changes):
    return {
        "hidden_size": 4,
        "activations": list(activations),
        "activations_alpha": [],
        "activations_beta": [],
        "clip": 0.0,
    } | changes


def gate_weights(gates, bias_rows, *directions):
    return [
        weights(*directions, gates * 4, 6, seed=1),
        weights(*directions, gates * 4, 4, seed=2),
        weights(*directions, bias_rows * 4, seed=3),
    ]


LSTM, GRU = ("sigmoid", "tanh", "tanh"), ("sigmoid", "tanh")
op(4, "LSTMCell", (2, 6), (2, 4), (2, 4), given=gate_weights(4, 4), **cell_settings(*LSTM))
op(1, "RNNCell", (1, 6), (1, 4), given=gate_weights(1, 1), **cell_settings("tanh"))
for linear in (True, False):
    op(
        3,
        "GRUCell",
        (1, 6),
        (1, 4),
        given=gate_weights(3, 3 + linear),
        **cell_settings(*GRU, linear_before_reset=linear),
    )
for (direction, count), lengths in itertools.product(
    {"forward": 1, "reverse": 1, "bidirectional": 2}.items(), ([5], [5, 3])
):
    x, state = (len(lengths), 5, 6), (len(lengths), count, 4)
    op(
        5,
        "LSTMSequence",
        x,
        state,
        state,
        given=[lengths, *gate_weights(4, 4, count)],
        **cell_settings(*LSTM, direction=direction),
    )
    op(
        5,
        "RNNSequence",
        x,
        state,
        given=[lengths, *gate_weights(1, 1, count)],
        **cell_settings("tanh", direction=direction),
    )
    for linear in (True, False):
        op(
            5,
            "GRUSequence",
            x,
            state,
            given=[lengths, *gate_weights(3, 3 + linear, count)],
            **cell_settings(*GRU, direction=direction, linear_before_reset=linear),
        )
for settings in (cell_settings("sigmoid", "relu", "relu"), cell_settings(*LSTM, clip=0.7)):
    op(
        5,
        "LSTMSequence",
        (1, 5, 6),
        (1, 1, 4),
        (1, 1, 4),
        given=[[5], *gate_weights(4, 4, 1)],
        **settings,
        direction="forward",
    )


# Control flow
def iterator(x, hidden, cell, stride):
    item, last_hidden, last_cell = parameter((1, 1, 6)), parameter((1, 4)), parameter((1, 4))
    step = make(
        4, "LSTMCell", ops.squeeze(item, const(1)), last_hidden, last_cell, *gate_weights(4, 4), **cell_settings(*LSTM)
    )
    results = [ops.result(port).output(0) for port in (*step.outputs(), ops.unsqueeze(step.output(0), const(1)))]
    node, bounds = ops.tensor_iterator(), (0, 1, 1, -1, 1) if stride > 0 else (-1, -1, 1, 0, 1)
    node.set_function(ov.Model([port.get_node() for port in results], [item, last_hidden, last_cell]))
    node.set_sliced_input(item, x.output(0), *bounds)
    node.set_merged_input(last_hidden, hidden.output(0), results[0])
    node.set_merged_input(last_cell, cell.output(0), results[1])
    return [node.get_concatenated_slices(results[2], *bounds), node.get_iter_value(results[1], -1)]


def counted_loop(x, trips, stops_early):
    step, total, addend = parameter((), "int64"), parameter((2, 3)), parameter((2, 3))
    added = ops.add(ops.multiply(total, const(0.5)), ops.multiply(ops.abs(addend), ops.convert(step, "f32")))
    goes_on = ops.less(ops.reduce_max(added, const([0, 1])), const(6.0)) if stops_early else const(True)
    results = [ops.result(node) for node in (goes_on, added, ops.unsqueeze(ops.negative(added), const(0)))]
    node = ops.loop(trips, const(True))
    node.set_function(ov.Model(results, [step, total, addend]))
    node.set_special_body_ports([0, 0])
    node.set_merged_input(total, x.output(0), results[1].output(0))
    node.set_invariant_input(addend, x.output(0))
    return [
        node.get_iter_value(results[1].output(0), -1),
        node.get_concatenated_slices(results[2].output(0), 0, 1, 1, -1, 0),
    ]


def branch(condition, x, other_shape=False):
    first, second = parameter([-1] * 3), parameter([-1] * 3)
    results = (
        ops.result(ops.relu(first)),
        ops.result(ops.concat([second, second], 1) if other_shape else ops.multiply(second, weights(6))),
    )
    node = ops.if_op(condition)
    node.set_then_body(ov.Model([results[0]], [first]))
    node.set_else_body(ov.Model([results[1]], [second]))
    node.set_input(x.output(0), first, second)
    return node.set_output(*results)


for stride in (1, -1):
    case(
        f"TensorIterator {stride}", lambda *inputs, stride=stride: iterator(*inputs, stride), (1, 5, 6), (1, 4), (1, 4)
    )
case("Loop", lambda x: counted_loop(x, const(4), False), (2, 3))
case("Loop with a fed count", lambda x, trips: counted_loop(x, trips, False), (2, 3), np.int64(3), ncnn=False)
case("Loop with a condition", lambda x: counted_loop(x, const(-1), True), (2, 3), ncnn=False)
for truth in (True, False):
    case(f"If {truth}", branch, np.bool_(truth), TOKENS)
    case(
        f"If {truth} with two shapes",
        lambda condition, x: branch(condition, x, True),
        np.bool_(truth),
        TOKENS,
        ncnn=False,
    )
    case(f"If always {truth}", lambda x, truth=truth: branch(const(truth), x), TOKENS)

# Detection
PRIOR = {
    "min_size": [20.0, 30.0],
    "max_size": [35.0, 50.0],
    "aspect_ratio": [2.0, 1.0, 3.0],
    "flip": True,
    "clip": False,
    "step": 0.0,
    "offset": 0.5,
    "variance": [0.1, 0.1, 0.2, 0.2],
    "scale_all_sizes": True,
    "density": [],
    "fixed_ratio": [],
    "fixed_size": [],
}
for opset, changes in [
    (1, {}), (1, {"step": 9.0, "offset": 0.3, "clip": True, "flip": False, "variance": [0.3]}),
    (8, {"min_max_aspect_ratios_order": False}),
    (1, {"scale_all_sizes": False, "min_size": [0.2, 0.3], "max_size": [], "step": -1.0}),
    (1, {"min_size": [], "max_size": [], "fixed_size": [32.0, 15.0], "density": [2.0, 1.0], "fixed_ratio": [2.0],
        "aspect_ratio": [], "step": 8.0}),
]:  # fmt: skip
    case(
        f"PriorBox-{opset} {changes}",
        lambda x, image, opset=opset, changes=changes: make(
            opset, "PriorBox", size(x, [2, 3]), size(image, [2, 3]), **PRIOR | changes
        ),
        IMAGE,
        (1, 3, 50, 77),
    )
for changes in ({}, {"step_w": 8.0, "step_h": 9.0, "clip": True}):
    clustered = {
        "width": [10.0, 25.0],
        "height": [20.0, 15.0],
        "clip": False,
        "step": 0.0,
        "step_w": 0.0,
        "step_h": 0.0,
        "offset": 0.4,
        "variance": [0.1, 0.1, 0.2, 0.2],
    } | changes
    case(
        f"PriorBoxClustered {changes}",
        lambda x, image, attrs=clustered: make(1, "PriorBoxClustered", size(x, [2, 3]), size(image, [2, 3]), **attrs),
        IMAGE,
        (1, 3, 50, 77),
    )
CORNERS = signed((30, 2), 3, 0, 0.7)
BOXES = np.concatenate([CORNERS, CORNERS + signed((30, 2), 4, 0.1, 0.4)], 1)
PRIORS = np.stack([BOXES.ravel(), np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), 30)])[None]
HEAD = {
    "num_classes": 4, "background_label_id": 0, "top_k": 8, "keep_top_k": [15],
    "code_type": "caffe.PriorBoxParameter.CENTER_SIZE",
    "share_location": True, "nms_threshold": 0.3, "confidence_threshold": 0.2, "variance_encoded_in_target": False,
    "normalized": True,
    "clip_after_nms": False, "clip_before_nms": False, "decrease_label_id": False, "input_height": 1, "input_width": 1,
    "objectness_score": 0.0,
}  # fmt: skip
for opset, changes, fits in [
    (1, {}, True), (8, {"top_k": -1, "keep_top_k": [-1]}, True),
    (8, {"code_type": "caffe.PriorBoxParameter.CORNER"}, True),
    (1, {"clip_before_nms": True}, True), (1, {"variance_encoded_in_target": True}, True),
    (1, {"clip_after_nms": True}, False),
    (1, {"background_label_id": 2}, False), (1, {"background_label_id": -1}, False),
    (1, {"share_location": False}, False),
    (1, {"decrease_label_id": True}, False),
]:  # fmt: skip
    settings, priors = HEAD | changes, PRIORS[:, :1] if "variance_encoded_in_target" in changes else PRIORS
    offsets = signed((1, 120 if settings["share_location"] else 480), 0, -0.5, 0.5)
    case(
        f"DetectionOutput-{opset} {changes}",
        lambda *inputs, opset=opset, settings=settings, priors=priors: make(
            opset, "DetectionOutput", *inputs, priors, **settings
        ),
        offsets,
        signed((1, 120), 1, 0, 1),
        detects=True,
        ncnn=fits,
    )
case(
    "DetectionOutput of a batch",
    lambda *inputs: make(8, "DetectionOutput", *inputs, PRIORS, **HEAD),
    (2, 120),
    signed((2, 120), 1, 0, 1),
    ncnn=False,
)
for opset, encoding, descending in [
    (1, "corner", True),
    (3, "corner", True),
    (4, "center", True),
    (5, "corner", True),
    (9, "center", False),
]:
    op(
        opset,
        "NonMaxSuppression",
        np.stack([BOXES, BOXES[::-1]]),
        signed((2, 3, 30), 1, 0, 1),
        given=[12, 0.2, 0.4],
        box_encoding=encoding,
        sort_result_descending=descending,
        output_type="i64",
        options=NO_NCNN,
    )
for softmax in (True, False):
    op(
        1,
        "RegionYolo",
        (1, 16, 3, 4),
        coords=4,
        classes=3,
        num=2,
        do_softmax=softmax,
        mask=[0, 1],
        axis=1,
        end_axis=3,
        anchors=[1.0] * 4,
    )
REGIONS = np.float32([[2.4, 1.2, 12.2, 8.6], [0.5, 3.1, 6.0, 7.7]])
op(
    3,
    "ROIAlign",
    IMAGE,
    REGIONS,
    given=[[0, 0]],
    pooled_h=2,
    pooled_w=3,
    sampling_ratio=2,
    spatial_scale=0.5,
    mode="avg",
)
for alignment in ("half_pixel", "half_pixel_for_nn"):
    op(
        9,
        "ROIAlign",
        BATCH,
        REGIONS,
        given=[[1, 0]],
        pooled_h=2,
        pooled_w=3,
        sampling_ratio=0,
        spatial_scale=0.5,
        mode="avg",
        aligned_mode=alignment,
        options=NO_NCNN,
    )
op(
    2,
    "ROIPooling",
    (1, 4, 6, 9),
    np.float32([[0, 4.4, 1.2, 16.2, 10.6]]),
    output_size=[2, 3],
    pooled_h=2,
    pooled_w=3,
    spatial_scale=0.5,
    method="max",
)
PYRAMID = np.float32([[10, 20, 60, 50], [0, 0, 150, 170], [30, 10, 250, 240]])
op(
    6,
    "ExperimentalDetectronROIFeatureExtractor",
    PYRAMID,
    (1, 2, 16, 16),
    (1, 2, 8, 8),
    (1, 2, 4, 4),
    output_size=2,
    sampling_ratio=2,
    pyramid_scales=[16, 32, 64],
    aligned=False,
)
for most in (5, 80):
    limits = {
        "score_threshold": 0.3,
        "nms_threshold": 0.3,
        "max_delta_log_wh": 0.2,
        "num_classes": 3,
        "post_nms_count": 20,
        "max_detections_per_image": most,
    }
    op(
        6,
        "ExperimentalDetectronDetectionOutput",
        BOXES * 100,
        (30, 12),
        signed((30, 3), 2, 0, 1),
        np.float32([[200, 200, 1]]),
        **limits,
        class_agnostic_box_regression=False,
        deltas_weights=[10.0, 10.0, 5.0, 5.0],
        options=NO_NCNN,
    )
