"""Random chains of ncnn layers. Each option is the text of a layer for a blob of the given shape."""

import math


def random_layer(rng, shape):
    """The text, and how many times it takes the blob."""
    kind = rng.choice([_elementwise, _elementwise, _along_axes, _along_axes, _reshaping, _normalizing, _dense])
    if len(shape) > 1 and rng.random() < 0.45:
        kind = rng.choice([_convolution, _convolution, _pooling, _spatial])
    text = kind(rng, shape)
    return text, 2 if text.startswith(("Concat", "Eltwise", "BinaryOp 1=0", "MatMul")) else 1


def _number(rng):
    return rng.choice([0.0, 0.2, 0.5, 1.0, 2.0, -0.3, -1.0, 1.5])


def _activation(rng):
    pair = f"-23310=2,{_number(rng)},{_number(rng)}"
    return rng.choice(["", "", "9=1", f"9=2 -23310=1,{_number(rng)}", f"9=3 {pair}", "9=4", "9=5", f"9=6 {pair}"])


def _elementwise(rng, shape):
    a, b = _number(rng), _number(rng)
    return rng.choice([
        rng.choice(["AbsVal", "BNLL", "Sigmoid", "TanH", "Erf", "Mish", "Swish", "Softplus", "GELU", "GELU 0=1"]),
        f"{rng.choice(['ELU', 'CELU', 'ReLU', 'Threshold', 'Dropout'])} 0={a}",
        f"{rng.choice(['SELU', 'HardSigmoid', 'HardSwish', 'Clip', 'Shrink'])} 0={a} 1={b}",
        f"Power 0={rng.choice([1.0, 2.0, 3.0, 0.5, -1.0])} 1={a} 2={b}",
        f"UnaryOp 0={rng.choice([0, 1, 2, 3, 4, 7, 9, 10, 14, 16, 18, 19, 20, 21])}",
        f"BinaryOp 0={rng.choice([0, 1, 2, 3, 4, 5, 7, 8, 10, 14])} 1=1 2={a}",
        f"BinaryOp 1=0 0={rng.choice([0, 1, 2, 4, 5, 7, 14])}",
        f"Eltwise 0={rng.randrange(3)} -23301=2,{a},{b}",
        f"{rng.choice(['PReLU', 'Scale', 'Scale 1=1', 'Bias', 'BatchNorm 1=0.01'])} 0={shape[0]}",
    ])  # fmt: skip


def _along_axes(rng, shape):
    axis = rng.randrange(-len(shape), len(shape))
    axes = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    listed = ",".join(map(str, [len(axes), *axes]))
    operation = rng.choice([0, 1, 2, 3, 4, 5, 6, 8, 10])
    start, stop = rng.choice([0, 1, 2, -1, -2]), rng.choice([-1, 0, 2, 3, 99, -233])
    return rng.choice([
        f"Softmax 0={axis} 1=1",
        f"{rng.choice(['CumulativeSum', 'Concat', 'GLU'])} 0={axis}",
        f"Reduction 0={operation} 1=0 2={_number(rng)} -23303={listed} 4={rng.randrange(2)} 5=1",
        f"Crop -23309=1,{start} -23310=1,{stop} -23311=1,{axis}",
        f"Flip -23300={listed}",
        f"Tile 0={axis % len(shape)} 1={rng.randint(1, 3)}",
    ])  # fmt: skip


def _reshaping(rng, shape):
    pads = " ".join(f"{key}={rng.choice([0, 0, 1, 2])}" for key in (0, 1, 2, 3, 7, 8))
    return rng.choice([
        f"Permute 0={rng.randrange(math.factorial(len(shape)))}",
        f"Permute 0={rng.randrange(math.factorial(len(shape)))}",
        f"Reshape {rng.choice(['0=-1', '0=0 1=-1', '0=-1 1=1 2=0', '0=-1 1=0 2=1', '0=0 1=0 11=1 2=-1'])}",
        f"{rng.choice(['ExpandDims', 'Squeeze'])} -23303=1,{rng.randrange(-len(shape), len(shape))}",
        f"Padding {pads} 4={rng.randrange(3)} 5={_number(rng)}",
        "Flatten",
    ])  # fmt: skip


def _normalizing(rng, shape):
    return rng.choice([
        f"{rng.choice(['LayerNorm', 'RMSNorm'])} 0={shape[-1]} 1=0.01 2={rng.randrange(2)}",
        f"GroupNorm 0={rng.choice([1, 2 - shape[0] % 2, shape[0]])} 1={shape[0]} 2=0.01 3={rng.randrange(2)}",
        f"MVN 0={rng.randrange(2)} 1={rng.randrange(2)} 2=0.1",
    ])  # fmt: skip


def _dense(rng, shape):
    outputs, inputs = rng.choice([1, 3, 4, 8]), shape[-1] if len(shape) == 2 else math.prod(shape)
    return rng.choice([f"InnerProduct 0={outputs} 1=1 2={outputs * inputs} {_activation(rng)}", "MatMul 0=1"])


def _per_axis(rng, key, count, options):
    sizes = [rng.choice(options) for _ in range(count)]
    return " ".join(f"{key + 10 * at}={size}" for at, size in enumerate(sizes)), math.prod(sizes)


def _convolution(rng, shape):
    count, group = len(shape) - 1, rng.choice([1, 1, shape[0], 2 - shape[0] % 2])
    outputs, kind = group * rng.choice([1, 2, 3, 4, 8]), rng.choice(["Convolution", "Convolution", "Deconvolution"])
    (kernel, area), (dilation, _), (stride, _) = (
        _per_axis(rng, key, count, options) for key, options in ((1, [1, 2, 3, 3]), (2, [1, 1, 2]), (3, [1, 1, 2, 3]))
    )
    pads = " ".join(f"{key}={rng.choice([0, 1, 2])}" for key in (4, 15, 14, 16, 24, 17)[: 2 * count])
    extra = f"18={rng.choice([0.0, 0.0, -0.5]) if kind == 'Convolution' else rng.choice([0, 0, 1])}"
    name = kind + ("DepthWise" if group > 1 else "") + {1: "1D", 2: "", 3: "3D"}[count]
    sizes = f"0={outputs} 5={rng.randrange(2)} 6={outputs * shape[0] // group * area}" + f" 7={group}" * (group > 1)
    pads = rng.choice([pads, pads, "4=-233", "4=-234"])
    return f"{name} {sizes} {kernel} {dilation} {stride} {pads} {extra} {_activation(rng)}"


def _pooling(rng, shape):
    count, mode = len(shape) - 1, rng.randrange(4)
    window = f"{_per_axis(rng, 1, count, [1, 2, 3, 3])[0]} {_per_axis(rng, 2, count, [1, 2, 2, 3])[0]}"
    pads = " ".join(f"{key}={rng.randrange(2) * (mode < 2)}" for key in (3, 14, 13, 15, 23, 16)[: 2 * count])
    sliding = f"{window} {pads} 5={mode} 6={rng.randrange(2)}"
    form = rng.choice([sliding, sliding, sliding, "4=1", f"7=1 {_per_axis(rng, 8, count, [1, 2, 3])[0]}"])
    return f"Pooling{ {1: '1D', 2: '', 3: '3D'}[count] } 0={rng.randrange(2)} {form}"


def _spatial(rng, shape):
    if len(shape) != 3:
        return _pooling(rng, shape)
    scales = " ".join(f"{key}={rng.choice([0.5, 1.0, 1.5, 2.0, 3.0])}" for key in (1, 2))
    sizes = f"3={rng.randint(1, 12)} 4={rng.randint(1, 12)}"
    resize = f"Interp 0={rng.randint(1, 3)} {rng.choice([scales, sizes])} 6={rng.randrange(2)}"
    return rng.choice([
        resize, resize, resize,
        f"{rng.choice(['PixelShuffle', 'Reorg', 'ShuffleChannel'])} 0=2 1={rng.randrange(2)}",
        f"LRN 0={rng.randrange(2)} 1={rng.randint(1, 5)} 2=0.5",
        f"InstanceNorm 0={shape[0]} 1=0.01",
        f"Normalize 0={rng.randrange(2)} 4=1 3={shape[0]} 2=0.01 9={rng.randrange(3)}",
    ])  # fmt: skip
