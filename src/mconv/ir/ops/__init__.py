"""The ops of the shared IR and their families. Each is declared once, in the file of its family."""

from mconv.ir.node import Node
from mconv.ir.ops.activations import (
    Celu,
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Mish,
    PRelu,
    Relu,
    Selu,
    Sigmoid,
    Softplus,
    Swish,
)
from mconv.ir.ops.arithmetic import Add, Atan2, Div, Division, FloorDiv, FMod, Max, Min, Mod, Mul, Pow, Sub
from mconv.ir.ops.attention import Attention, RotaryEmbedding
from mconv.ir.ops.control import ControlFlow, If, Loop
from mconv.ir.ops.convolution import Conv, Convolution, ConvTranspose, DeformConv
from mconv.ir.ops.detection import DetectionOutput, Detections, NonMaxSuppression, PadDetections
from mconv.ir.ops.elementwise import Binary, Cast, Clip, Elementwise, Unary, Where
from mconv.ir.ops.indexing import (
    Gather,
    GatherElements,
    Gathering,
    GatherND,
    NonZero,
    ScatterElements,
    Scattering,
    ScatterND,
)
from mconv.ir.ops.linear import CompressedLinear, Einsum, Linear, MatMul, WeightedLayer
from mconv.ir.ops.logic import (
    And,
    Bitwise,
    BitwiseAnd,
    BitwiseNot,
    BitwiseOr,
    BitwiseXor,
    Comparison,
    Equal,
    FloatTest,
    Greater,
    GreaterOrEqual,
    IsInf,
    IsNaN,
    Less,
    LessOrEqual,
    Not,
    Or,
    Xor,
)
from mconv.ir.ops.movement import (
    BlockMove,
    Concat,
    DepthToSpace,
    Expand,
    Movement,
    Pad,
    Reshape,
    Slice,
    SpaceToDepth,
    Split,
    Tile,
    Transpose,
)
from mconv.ir.ops.native import Native
from mconv.ir.ops.noise import Random, RandomNormal, RandomUniform
from mconv.ir.ops.normalization import (
    LRN,
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    Normalization,
    RMSNormalization,
    TrailingNormalization,
)
from mconv.ir.ops.pooling import AveragePool, MaxPool, MaxRoiPool, Pool, RegionPool, RoiAlign
from mconv.ir.ops.quantization import DequantizeLinear, FakeQuantize, LinearQuantization, QuantizeLinear
from mconv.ir.ops.recurrent import GRU, LSTM, RNN, Recurrent
from mconv.ir.ops.reduction import (
    AlongAxis,
    ArgMax,
    CumSum,
    LogSoftmax,
    Ranking,
    ReduceL1,
    ReduceL2,
    ReduceLogSum,
    ReduceLogSumExp,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceProd,
    ReduceSum,
    ReduceSumSquare,
    Reduction,
    Softmax,
    TopK,
)
from mconv.ir.ops.sampling import Resize, ScaledResize
from mconv.ir.ops.sizes import Iota, Measure, Sizes
from mconv.ir.ops.spectra import DFT, STFT
from mconv.ir.ops.state import StateOrInitial
from mconv.ir.ops.unary import (
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atanh,
    Ceil,
    Cos,
    Cosh,
    Erf,
    Exp,
    Expm1,
    Floor,
    Log,
    Log1p,
    Neg,
    Reciprocal,
    Round,
    Rounding,
    Sign,
    Sin,
    Sinh,
    Sqrt,
    Tan,
    Tanh,
    Trunc,
)
from mconv.ir.ops.warping import GridSample
from mconv.ir.ops.windows import Windowed

# Every op that is imported above, by its name.
OPS: dict[str, type[Node]] = {
    name: op
    for name, op in sorted(globals().items())
    if isinstance(op, type) and issubclass(op, Node) and not op.is_abstract
}
