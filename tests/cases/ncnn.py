"""One or more cases for every ncnn layer, at each rank that it takes."""

from dataclasses import dataclass

import numpy as np

from helpers.runtimes import signed, whole

VECTOR, MATRIX, IMAGE, VOLUME = RANKS = (8,), (8, 5), (8, 5, 7), (8, 3, 5, 7)


@dataclass
class Case:
    text: str
    inputs: tuple
    outputs: int = 1
    tolerance: float = 1e-4
    detects: bool = False
    refused: tuple = ()

    def __str__(self):
        shapes = ("x".join(map(str, item if isinstance(item, tuple) else item.shape)) for item in self.inputs)
        return f"{self.text[:70]} on {' '.join(shapes)}"


CASES = []


def case(text, *inputs, **options):
    CASES.append(Case(text, inputs, **options))


def each_rank(text, ranks=RANKS, inputs=1, low=-2.0, high=2.0, **options):
    for shape in ranks:
        case(text, *(signed(shape, seed, low, high) for seed in range(inputs)), **options)


def each_axis(text, **options):
    for shape in RANKS:
        for axis in (*range(len(shape)), -1):
            case(text.format(axis=axis), *[shape] * options.get("inputs", 1), outputs=options.get("outputs", 1))


# Activations and arithmetic
for (
    text
) in """AbsVal|BNLL|Sigmoid|TanH|Erf|Mish|Swish|Softplus|ELU|ELU 0=0.7|CELU 0=0.6|SELU|SELU 0=1.2 1=0.9|HardSigmoid
HardSigmoid 0=0.3 1=0.4|HardSwish|HardSwish 0=0.16666667 1=0.5|ReLU|ReLU 0=0.2|Clip 0=-0.5 1=1.0
Clip 0=0.0|GELU|GELU 0=1
Threshold 0=0.3|Shrink 0=0.2 1=0.7|Dropout|Dropout 0=0.6|Exp|Exp 0=2.0 1=0.5 2=0.3|Power 0=2.0 1=1.5 2=0.2|Power 0=3.0
PReLU 0=1|PReLU 0=8|Scale 0=8|Scale 0=8 1=1|Bias 0=8|BatchNorm 0=8 1=0.01|Noop|DeepCopy|Packing 0=4|Flatten|Cast 0=1 1=1
GroupNorm 0=2 1=8|GroupNorm 0=4 1=8 2=0.1 3=0|StatisticsPooling|StatisticsPooling 0=1|InstanceNorm 2=0|MVN
MVN 0=1 2=0.1|MVN 0=1 1=1|Tile 0=0 1=3|Tile -23302=1,2|Tile -23302=3,2,1,3|Tile -23302=4,1,2,2,3
Reshape 0=-1|Reshape 0=-1 1=2|Reshape 0=2 1=-1 2=2|Reshape 0=2 1=1 11=-1 2=4|Reshape 0=0 1=-1
Normalize 3=1 1=1 0=1|Normalize 3=1 1=1 0=1 4=0 9=1|Flip -23300=1,0|Flip -23300=1,-1""".replace("\n", "|").split("|"):
    each_rank(text)
each_rank("Log", low=0.1)
each_rank("Log 0=10.0 1=2.0 2=0.5", low=0.1)
each_rank("Power 0=0.7", low=0.1)
each_rank("Split", outputs=2)
for operation in range(28):
    low, high = {5: (0.1, 3), 6: (0.1, 3), 8: (0.1, 3), 17: (0.1, 3), 15: (0.2, 3), 25: (1.1, 3)}.get(
        operation, (-2.6, 2.6)
    )
    if operation in (11, 12, 13, 26, 27):
        low, high = -0.9, 0.9
    each_rank(f"UnaryOp 0={operation}", low=low, high=high)
for operation in range(19):
    low = 0.2 if operation in (6, 9) else -2.0
    each_rank(f"BinaryOp 0={operation}", inputs=2, low=low)
    each_rank(f"BinaryOp 0={operation} 1=1 2=0.7", [IMAGE], low=low)
for shapes in [
    (MATRIX, (8,)), (MATRIX, (5,)), ((4, 4), (4,)), (IMAGE, (8,)), (IMAGE, (7,)), (IMAGE, (1,)), (IMAGE, MATRIX),
    (IMAGE, (8, 1)), (IMAGE, (1, 5, 7)), ((8, 1, 7), (1, 5, 1)), (VOLUME, (8,)), (VOLUME, (7,)), (VOLUME, (8, 3)),
    (VOLUME, (8, 3, 5)), (VOLUME, (1, 3, 1, 7)),
]:  # fmt: skip
    case("BinaryOp 0=1", *shapes)
    case("BinaryOp 0=1", *shapes[::-1])
for text in ("Eltwise", "Eltwise 0=1", "Eltwise 0=1 -23301=3,0.5,-1.0,2.0", "Eltwise 0=2"):
    each_rank(text, inputs=3)
for shape in RANKS:
    case("Scale 0=-233", shape, (8,))
    case("BinaryOp 0=2", shape, (1,))

# Normalisation
each_rank("InstanceNorm 0=8 1=0.01", [IMAGE, VOLUME])
each_rank("InstanceNorm 0=1", [VECTOR, MATRIX])
for kind in ("LayerNorm", "RMSNorm"):
    for shape, size in [(VECTOR, 8), (MATRIX, 5), (IMAGE, 7), (IMAGE, 35), (VOLUME, 7), (VOLUME, 35), (VOLUME, 105)]:
        case(f"{kind} 0={size} 1=0.01", shape)
        case(f"{kind} 0={size} 2=0", shape)
for settings in ("0=0", "0=1 4=0", "0=1", "0=0 9=1 2=1.5", "0=0 9=2 2=9.0", "4=0"):
    each_rank(f"Normalize 3=8 {settings}", [IMAGE, VOLUME])
for settings in ("", "1=3 2=0.5 3=0.6 4=2.0", "1=4", "0=1 1=3", "0=1 1=2"):
    case(f"LRN {settings}", IMAGE)

# Reductions
for operation in range(11):
    each_rank(f"Reduction 0={operation} 2=0.5", low=0.8 if operation in (6, 9) else -2, high=1.2)
    each_rank(f"Reduction 0={operation} 1=0 -23303=1,-1 4=1 5=1", low=0.1 if operation == 9 else -2)
each_axis("Reduction 0=3 1=0 -23303=1,{axis} 5=1")
each_rank("Reduction 0=4 1=0 -23303=2,0,2 5=1", [IMAGE, VOLUME])
each_rank("Reduction 4=1")
each_axis("Softmax 0={axis} 1=1")
each_axis("CumulativeSum 0={axis}")

# Shapes and movement
each_axis("Concat 0={axis}", inputs=3)
each_axis("Slice -23300=2,1,-233 1={axis}", outputs=2)
each_axis("Slice -23300=3,-233,-233,-233 1={axis}", outputs=3)
each_axis("Slice -23302=2,1,-1 1={axis}", outputs=3)
each_axis("Crop -23309=1,1 -23310=1,-1 -23311=1,{axis}")
each_axis("Crop -23309=1,-2 -23310=1,2147483647 -23311=1,{axis}")
each_axis("Tile 0={axis} 1=2")
CASES[:] = [item for item in CASES if item.text != "Tile 0=-1 1=2"]  # ncnn refuses a negative axis here
for shape in (6,), (4, 6), (4, 6, 2), (4, 2, 6, 8):
    for axis in range(len(shape)):
        case(f"GLU 0={axis}", shape)
for shape, orders in ((VECTOR, 1), (MATRIX, 2), (IMAGE, 6), (VOLUME, 24)):
    for order in range(orders):
        case(f"Permute 0={order}", shape)
case("Reshape 0=0 1=0 2=-1", VOLUME)
case('Reshape 6="*(0w,0h),0c"', IMAGE)
case('Reshape 6="-1,//(1h,2),max(1w,2),floor(/(0c,8))"', IMAGE, (8, 2))
case("Squeeze 0=1", (5, 3, 1))
case("Squeeze 0=1 1=1 11=1 2=1", (1, 3, 1, 4))
case("Squeeze -23303=1,0", (1,))
case("Squeeze -23303=2,0,-1", (1, 4))
case("Squeeze -23303=2,1,2", (4, 1, 1, 3))
each_rank("ExpandDims -23303=1,1", RANKS[:3])
each_rank("ExpandDims -23303=2,0,-1", RANKS[:2])
each_rank("Crop 0=1 1=2 13=1 2=3 3=3 4=2 14=-233 5=4")
each_rank("Crop 0=1 3=-233 4=-233 14=-233 5=-233 6=2 7=1 15=1 8=3")
case("Crop -23309=3,1,0,2 -23310=3,5,0,-233", IMAGE)
case("Crop -23309=2,2,1 -23310=2,3,4 -23311=2,2,2", IMAGE)
case('Crop 19="1,0" 20="1h,-(0w,1)" 21="1,2"', IMAGE, (2, 4, 3))
for shape, reference in zip(RANKS, [(3,), (4, 2), (3, 2, 4), (2, 1, 2, 4)]):
    case("Crop 0=1 1=2 2=4 13=1", shape, reference)
    case("CopyTo 0=1 1=2 2=4 13=1", shape, reference)
    case("CopyTo -23309=1,-4 -23311=1,-1", shape, reference)
case("Crop 0=1 1=2", IMAGE, (2, 4))
for mode in range(3):
    each_rank(f"Padding 0=1 1=2 2=3 3=0 4={mode} 5=0.5 7=2 8=1")
each_rank("Padding 0=1 3=2 6=8", [IMAGE, VOLUME])
for mode in range(2):
    case(f"PixelShuffle 0=2 1={mode}", IMAGE)
    case(f"Reorg 0=2 1={mode}", (3, 4, 6))
    each_rank(f"ShuffleChannel 0=2 1={mode}", [IMAGE, VOLUME])
case("Reorg 0=2", IMAGE)
case("YoloV5Focus", (3, 6, 8))
for offset in (0, 2, -1):
    each_rank(f"Diag 0={offset}", [VECTOR, MATRIX, (3, 6)])
for sizes in ("0=5", "0=5 1=3", "0=5 1=3 2=2", "0=5 1=3 11=4 2=2", "0=5 1=3 21=0"):
    case(f"MemoryData {sizes}")

# Convolution and pooling
ACTIVATIONS = ["9=1", "9=2 -23310=1,0.1", "9=3 -23310=2,-0.2,0.5", "9=4", "9=5", "9=6 -23310=2,0.2,0.4"]
for settings in [
    *ACTIVATIONS,
    "4=1 15=2 14=0 16=3",
    "4=1 18=0.5",
    "4=-233 3=2",
    "4=-234 3=2 13=3",
    "2=2 12=1 3=2 13=1 4=1",
    "4=-233 2=2",
]:
    case(f"Convolution 0=6 1=3 11=2 5=1 6=288 {settings}", IMAGE)
case("Convolution 0=6 1=1 5=1 6=48", VECTOR)
case("Convolution 0=6 1=3 6=54", (5, 7))
case("Convolution 0=6 1=3 11=2 5=1 19=1", IMAGE, (6, 8, 2, 3), (6,))
case("ConvolutionDepthWise 0=8 1=3 11=2 4=1 5=1 6=48 7=8 9=1", IMAGE)
case("ConvolutionDepthWise 0=6 1=3 11=2 3=2 6=144 7=2", IMAGE)
case("ConvolutionDepthWise 0=8 1=3 7=8 19=1", IMAGE, (8, 1, 3, 3))
case("Convolution1D 0=6 1=3 2=2 4=2 15=1 5=1 6=144 9=1", MATRIX)
case("Convolution1D 0=6 1=2 3=2 4=-233 6=96", MATRIX)
case("Convolution1D 0=6 1=2 19=1", MATRIX, (6, 8, 2))
case("ConvolutionDepthWise1D 0=4 1=3 4=1 5=1 6=48 7=2", MATRIX)
case("Convolution3D 0=4 1=3 11=2 21=1 3=2 13=1 4=1 15=0 14=2 16=1 24=0 17=1 5=1 6=192", VOLUME)
case("Convolution3D 0=2 1=2 4=-234 6=128", VOLUME)
case("ConvolutionDepthWise3D 0=8 1=3 11=2 21=2 4=1 6=96 7=8", VOLUME)
for settings in [
    "",
    "9=1",
    "3=2 13=3 4=1 15=0 14=0 16=1",
    "3=2 18=1 19=0",
    "2=2 12=1",
    "3=2 4=-233 20=14 21=9",
    "3=2 4=-234 20=14 21=9",
    "4=-233",
    "18=2",
]:
    case(f"Deconvolution 0=6 1=3 11=2 5=1 6=288 {settings}", IMAGE)
case("Deconvolution 0=6 1=3 11=2 3=2 5=1 28=1", IMAGE, (8, 6, 2, 3), (6,))
case("DeconvolutionDepthWise 0=6 1=3 11=2 3=2 4=1 5=1 6=144 7=2", IMAGE)
case("DeconvolutionDepthWise 0=8 1=4 3=2 4=1 6=128 7=8", IMAGE)
case("Deconvolution1D 0=6 1=4 3=2 4=1 15=2 18=1 5=1 6=192", MATRIX)
case("DeconvolutionDepthWise1D 0=6 1=3 3=2 6=72 7=2", MATRIX)
case("Deconvolution3D 0=4 1=3 11=2 21=1 3=2 13=1 23=2 4=1 14=0 24=0 18=1 19=0 20=1 5=1 6=192", VOLUME)
case("DeconvolutionDepthWise3D 0=6 1=2 11=3 21=2 3=2 6=288 7=2", VOLUME)
case("DeformableConv2D 0=6 1=3 11=2 4=1 5=1 6=288 9=1", IMAGE, (12, 6, 7))
case("DeformableConv2D 0=6 1=3 11=2 3=2 13=1 6=288", IMAGE, (12, 4, 3), (6, 4, 3))
case("Unfold 1=3 11=2 3=2 13=1 2=1 12=2 4=1 15=2 18=0.5", IMAGE)
case("Fold 1=3 11=2 3=2 13=1 4=1 20=8 21=5", (12, 24))
for average in range(2):
    for settings in [
        "1=2 2=2",
        "1=3 11=2 2=2 12=1 3=1 13=0 5=1",
        "1=3 2=2 3=1",
        "1=3 2=2 3=1 6=1",
        "1=2 2=2 6=1",
        "1=3 2=2 5=2",
        "1=2 2=3 5=3",
        "1=2 5=3",
        "4=1",
        "7=1 8=3 18=2",
        "7=1 8=1",
        "7=1 8=-233 18=3",
    ]:
        case(f"Pooling 0={average} {settings}", IMAGE)
    for settings in ["1=2 2=2", "1=3 3=1 14=0 5=1", "1=2 2=2 5=2", "4=1", "7=1 8=3"]:
        case(f"Pooling1D 0={average} {settings}", MATRIX)
    for settings in [
        "1=2 2=2",
        "1=3 11=2 21=2 2=2 22=1 3=1 13=0 23=1 16=0 5=1",
        "1=2 2=2 5=2",
        "4=1",
        "7=1 8=3 18=2 28=2",
    ]:
        case(f"Pooling3D 0={average} {settings}", VOLUME)
case("Pooling 1=2 2=2 3=1", (2, 5, 5))  # the last window lies wholly in the padding

# Sampling
for mode in (1, 2, 3):
    for settings in ["1=2.0 2=3.0", "3=9 4=4", "1=1.5 2=0.75", "3=11 4=13 6=1", '9="*(0w,2),+(0h,3)"']:
        each_rank(f"Interp 0={mode} {settings}", RANKS[1:3] if settings[:3] in ('9="', "1=1") else RANKS[:3])
    case(f"Interp 0={mode} 5=1", IMAGE, (2, 9, 11))
    case(f"Interp 0={mode} 3=5 4=7", (3, 1, 1))
    for padding in (1, 2, 3):
        for aligned in (0, 1):
            case(f"GridSample 0={mode} 1={padding} 2={aligned}", IMAGE, signed((4, 6, 2), 1, -1.3, 1.3))
case("Interp 0=1 3=2 4=82", (1, 2, 2))  # float rounding makes ncnn pick another pixel than ONNX
case("Interp 0=1 3=46 4=74", (1, 14, 26))
case("GridSample 3=1", IMAGE, (2, 4, 6))
case("GridSample", VOLUME, signed((2, 4, 6, 3), 1, -1, 1))
case("rife.Warp", IMAGE, signed((2, 5, 7), 1, -3, 3))

# Dense layers and attention
for shape, inputs in ((VECTOR, 8), (MATRIX, 5), ((1, 5), 5), (MATRIX, 40), (IMAGE, 280), (VOLUME, 840)):
    case(f"InnerProduct 0=6 1=1 2={6 * inputs} 9=2 -23310=1,0.1", shape)
for settings, shapes in {
    "": [(3, 5), (5, 4)], "0=0.5 1=2.0": [(3, 5), (5, 4), (3, 4)], "2=1 3=1": [(5, 3), (4, 5), (4,)],
    "14=1": [(3, 5), (5, 4), (3,)],
    "11=1": [(3, 1, 5), (5, 1, 4), (3, 1)], "11=1 14=1": [(3, 5), (5, 4), (1,)], "4=1 7=3 9=5": [(5, 4)],
    "4=1 2=1 7=3 9=5": [(5, 4), (1, 4)],
    "5=1 8=4 9=5": [(3, 5)], "4=1 5=1 7=3 8=4 9=5": [(3, 4)],
    **{f"0=0.5 1=3.0 3=1 5=1 6=1 7=3 8=4 9=5 10={form}": [(3, 5)] for form in range(-1, 5)},
}.items():  # fmt: skip
    case(f"Gemm {settings}", *shapes)
for left in (5,), (3, 5), (2, 3, 5), (4, 2, 3, 5):
    for right in (5,), (5, 6), (2, 5, 6), (4, 1, 5, 6):
        case("MatMul", left, right)
        case("MatMul 0=1", left, (*right[:-2], *right[-2:][::-1]))
for equation, shapes in {
    "ik,kj->ij": [(3, 5), (5, 4)],
    "ikl,ijl->ijk": [(2, 3, 5), (2, 4, 5)],
    "ii": [(4, 4)],
    "ijkl,l->ijk": [VOLUME, (7,)],
    "i,j,k->ijk": [(2,), (3,), (4,)],
}.items():
    case(f"Einsum -23300={len(equation)},{','.join(str(ord(letter)) for letter in equation)}", *shapes)
case("Embed 0=6 1=10 2=1 3=60", whole((12,), -2, 13))
case("Embed 0=6 1=10 3=60", whole((1, 7), 0, 10))
case("MultiHeadAttention 0=8 1=2 2=48", (5, 6), (5, 8), (5, 8))
case("MultiHeadAttention 0=8 1=2 2=64 6=0.7", (5, 8))
case("MultiHeadAttention 0=8 1=4 2=64 3=3 4=3 5=1", (5, 8), (7, 3), (5, 7))
case("MultiHeadAttention 0=8 1=2 2=64 3=3 4=6 5=1", (5, 8), (7, 3), (7, 6), (2, 5, 7))
case("SDPA", (4, 3, 6), (4, 5, 6), (4, 5, 7))
case("SDPA 5=1 6=0.3", (4, 3, 6), (2, 5, 6), (2, 5, 7), (3, 5))
case("SDPA 5=1", (4, 3, 6), (1, 5, 6), (1, 5, 7), (4, 3, 5))
for interleaved in (0, 1):
    for width in (3, 6):
        case(f"RotaryEmbed 0={interleaved}", (4, 5, 6), (5, width), (5, width))
for direction, count in enumerate((1, 1, 2)):
    for kind, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        text, states = f"{kind} 0=6 1={count * gates * 30} 2={direction}", [(count, 6)] * (2 if kind == "LSTM" else 1)
        case(text, MATRIX)
        case(text, MATRIX, *states, outputs=1 + len(states))
    case(f"LSTM 0=3 1={count * 120} 2={direction} 3=6", MATRIX)
    case(f"LSTM 0=3 1={count * 120} 2={direction} 3=6", MATRIX, (count, 3), (count, 6), outputs=3)

# Signals
for settings in ["", "1=1 2=3 3=10 4=1 5=0 7=1", "1=2 4=2 6=0 7=2 8=0", "6=1 8=0 3=11"]:
    case(f"Spectrogram 0=16 {settings}", (70,))
for settings, frequencies in [("", 9), ("1=1 2=3 4=2 5=0 7=1", 9), ("1=2 3=12 4=1 7=2", 16), ("1=0 4=2", 16)]:
    case(f"InverseSpectrogram 0=16 {settings}", (frequencies, 7, 2))

# int8. Where ncnn also rounds activations as it runs, which the result does not, they agree to about 1%.
case("Convolution 0=6 1=3 11=2 4=1 5=1 6=288 8=2 9=1", IMAGE)
case("Convolution 0=6 1=3 11=2 5=1 6=288 8=102", IMAGE)
for term in (1, 2, 101):  # with a multiple of 8 channels, ncnn's x86 kernel is itself off by a factor of 1.0002
    case(f"ConvolutionDepthWise 0=6 1=3 4=1 5=1 6=54 7=6 8={term}", (6, 5, 7))
case("ConvolutionDepthWise 0=6 1=3 6=216 7=2 8=1", IMAGE)
case("InnerProduct 0=6 1=1 2=1680 8=2", IMAGE)
case("InnerProduct 0=6 2=30 8=2", MATRIX)
case("Embed 0=6 1=10 2=1 3=60 18=2", whole((12,), 0, 10))
case("Gemm 3=1 5=1 8=4 9=5 18=2", (3, 5), tolerance=2e-2)
case("Gemm 4=1 7=3 9=5 18=2", (5, 4), tolerance=2e-2)
case("MultiHeadAttention 0=8 1=2 2=64 18=2", (5, 8), tolerance=4e-2)
for kind, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    case(f"{kind} 0=6 1={gates * 60} 2=2 8=2", MATRIX, tolerance=2e-2)
for count in (1, 8):
    each_rank(f"Quantize 0={count}")
    for shape in RANKS:
        case(f"Dequantize 0={count} 1={count}", whole(shape, -99, 99), refused=("again.param",))
        case(f"Requantize 0={count} 1={count} 2={count} 3=1", whole(shape, -150, 150), refused=("again.param",))

# Detection
case("PriorBox -23300=2,20.0,30.0 -23301=2,35.0,50.0 -23302=2,2.0,3.0 9=-233 10=-233 13=0.5", IMAGE, (3, 50, 70))
case("PriorBox -23300=1,20.0 -23302=1,2.0 3=0.3 6=0.4 7=0 8=1 9=60 10=40 11=8.0 12=9.0 13=0.3", IMAGE)
case("PriorBox -23300=1,20.0 9=-233 10=-233 13=0.5 14=1 15=1", IMAGE, (3, 52, 73))
case("PriorBox -23300=2,0.2,0.3 -23302=3,1.0,2.0,0.5 8=1 9=-233 10=-233 13=0.5", IMAGE)
CORNERS = signed((30, 2), 3, 0, 0.6)
BOXES = np.concatenate([CORNERS, CORNERS + signed((30, 2), 4, 0.1, 0.4)], 1)
SCORES = np.exp(signed((30, 4), 5)) / np.exp(signed((30, 4), 5)).sum(1, keepdims=True)
PRIORS = np.stack([BOXES.ravel(), np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), 30)])
case("DetectionOutput 0=4 1=0.3 2=8 3=15 4=0.2", (120,), SCORES.ravel(), PRIORS, detects=True)
case("DetectionOutput 0=-233 1=0.3 4=0.2 5=0.2 8=0.1", (120,), SCORES.T.copy(), BOXES, detects=True)
case("YoloDetectionOutput 0=3 1=2 2=0.4 3=0.3 -23304=4,1.0,2.0,2.5,1.5", (16, 5, 7), detects=True)
YOLO = "Yolov3DetectionOutput 0=3 1=2 2=0.6 3=0.3 -23304=8,10.0,14.0,23.0,27.0,37.0,58.0,81.0,82.0 -23306=2,32.0,16.0"
case(f"{YOLO} -23305=4,2.0,3.0,0.0,1.0", (16, 3, 4), (16, 6, 8), detects=True)
case(f"{YOLO} -23305=4,1073741824,1077936128,0,1065353216", (16, 3, 4), (16, 6, 8), detects=True)
case("Proposal 2=100 3=12", (18, 5, 7), signed((36, 5, 7), 1, -0.3, 0.3), np.float32([80, 112, 1]), outputs=2)
REGION = np.float32([2.4, 1.2, 12.2, 8.6])
case("ROIPooling 0=3 1=2 2=0.5", (8, 6, 9), np.float32([4.4, 1.2, 16.2, 10.6]))
case("ROIAlign 0=3 1=2 2=0.5 3=2 5=1", IMAGE, REGION)
case("ROIAlign 0=3 1=2 2=0.5 4=1 5=1", IMAGE, REGION)
case("PSROIPooling 0=3 1=2 2=0.5 3=2", (12, 5, 7), REGION)
