"""Steps that are the layers of a network: convolutions, pools, resizes, norms, products and recurrences."""

from random_graphs.steps import any_axis, chance, pick, require, step

_SPATIAL = (3, 4, 4, 5)


def _each(d, count, *options):
    return [pick(d, *options)] * count if chance(d, 0.4) else [pick(d, *options) for _ in range(count)]


def _window(d, x, dilates=True):
    count = x.rank - 2
    window = {"kernel_shape": _each(d, count, 1, 1, 2, 3, 3, 4, 5), "strides": _each(d, count, 1, 1, 1, 2, 2, 3)}
    if chance(d, 0.3):
        return window | {"auto_pad": pick(d, "SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilates and chance(d, 0.3):
        window["dilations"] = _each(d, count, 1, 2, 3)
    return window | {"pads": _each(d, 2 * count, 0, 0, 1, 1, 2)}


@step(12, _SPATIAL)
def convolution(d, x):
    channels, window = x.shape[1], _window(d, x)
    require(channels)
    group = pick(d, 1, 1, 1, channels, 2 - channels % 2)
    outputs = group * pick(d, 1, 1, 2, 3, 4, 8, 16 if group == 1 else 1)
    bias, kernel = d.weights(outputs) if chance(d) else None, window["kernel_shape"]
    if chance(d, 0.7):
        return d.op("Conv", x, d.weights(outputs, channels // group, *kernel), bias, group=group, **window)
    if chance(d, 0.4):
        window["output_padding"] = [d.rng.randrange(stride) for stride in window["strides"]]
    return d.op("ConvTranspose", x, d.weights(channels, outputs // group, *kernel), bias, group=group, **window)


@step(7, _SPATIAL)
def pooling(d, x):
    kind = pick(d, "MaxPool", "MaxPool", "AveragePool", "AveragePool", "AveragePool", "LpPool")
    if chance(d, 0.15):
        return d.op(f"Global{kind}", x)
    window = _window(d, x, dilates=kind == "MaxPool" or d.opset >= 19)
    if "pads" in window and chance(d, 0.4):
        window["ceil_mode"] = 1
    if kind == "AveragePool":
        window["count_include_pad"] = pick(d, 0, 1)
    return d.op(kind, x, **window)


@step(6, _SPATIAL)
def resize(d, x):
    settings = {
        "mode": pick(d, "nearest", "nearest", "linear", "linear", "cubic"),
        "coordinate_transformation_mode": pick(d, "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
        "nearest_mode": pick(d, "floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "cubic_coeff_a": pick(d, -0.75, -0.75, -0.5),
    }
    count = x.rank - 2
    if chance(d):
        return d.op(
            "Resize", x, None, [1.0, 1.0, *_each(d, count, 2.0, 2.0, 0.5, 1.0, 1.5, 3.0, 0.75, 0.4)], **settings
        )
    shape, sizes = d.op("Shape", x), _each(d, count, 1, 2, 3, 4, 7, 10, 16)
    if chance(d, 0.4):
        sizes = d.op(pick(d, "Mul", "Add", "Div"), d.op("Slice", shape, [2], [9]), _each(d, count, 1, 2, 3))
    return d.op("Resize", x, None, None, d.op("Concat", d.op("Slice", shape, [0], [2]), sizes, axis=0), **settings)


@step(1, [4])
def grid_sample(d, x):
    names = ("linear", "nearest", "cubic") if d.opset >= 20 else ("bilinear", "nearest", "bicubic")
    grid = d.weights(x.shape[0], 3, 4, 2, low=-1.4, high=1.4)
    padding = pick(d, "zeros", "border", "reflection")
    return d.op("GridSample", x, grid, mode=pick(d, *names), padding_mode=padding, align_corners=pick(d, 0, 1))


@step(5, range(2, 6))
def normalization(d, x):
    kind = pick(d, "Batch", "Batch", "Instance", "Layer", "Layer", "Group", "LRN")
    channels, epsilon = x.shape[1], pick(d, 1e-5, 1e-3, 0.1)
    if kind == "LRN":
        return d.op(kind, x, size=pick(d, 1, 3, 5), alpha=0.3, beta=pick(d, 0.75, 0.5, 1.0), bias=pick(d, 1.0, 2.0))
    if kind == "Layer":
        axis = pick(d, -1, any_axis(d, x))
        weights = [d.weights(*x.shape[axis:]) for _ in range(pick(d, 1, 2))]
        return d.op("LayerNormalization", x, *weights, axis=axis, epsilon=epsilon)
    weights = [d.weights(channels), d.weights(channels)]
    if kind == "Batch":
        weights += [d.weights(channels), d.weights(channels, low=0.1)]
    groups = {"num_groups": pick(d, 1, 2, channels)} if kind == "Group" else {}
    return d.op(f"{kind}Normalization", x, *weights, epsilon=epsilon, **groups)


@step(5)
def product(d, x):
    width = pick(d, 1, 3, 4, 8)
    if x.rank > 1 and chance(d, 0.3):
        turned = d.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return d.op("MatMul", *[x, turned][:: pick(d, 1, -1)])
    if chance(d, 0.2):
        return d.op("MatMul", d.weights(*pick(d, [width], []), x.shape[max(x.rank - 2, 0)]), x)
    return d.op("MatMul", x, d.weights(*pick(d, [], [], [], [1], [2]), x.shape[-1], *pick(d, [width], [width], [])))


@step(4, [2])
def gemm(d, x):
    first, second, width = pick(d, 0, 0, 1), pick(d, 0, 1), pick(d, 1, 3, 4, 8)
    weights = d.weights(*[x.shape[1 - first], width][:: -1 if second else 1])
    bias = d.weights(*pick(d, [width], [1], [1, width], [x.shape[first] or 1, 1])) if chance(d, 0.7) else None
    return d.op("Gemm", x, weights, bias, transA=first, transB=second, alpha=pick(d, 1.0, -0.5), beta=pick(d, 1.0, 2.0))


@step(1, range(1, 5))
def einsum(d, x):
    letters = "abcd"[: x.rank]
    second = pick(d, letters, f"{letters[:-1]}e", f"e{letters[1:]}")
    known = sorted({*letters, *second})
    result = "".join(d.rng.sample(known, d.rng.randint(1, len(known))))
    return d.op("Einsum", x, x, equation=f"{letters},{second}->{result}")


@step(1, [3])
def recurrence(d, x):
    (kind, gates), hidden = pick(d, ("RNN", 1), ("GRU", 3), ("LSTM", 4)), pick(d, 2, 4)
    direction, count = pick(d, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    rows = count, gates * hidden
    weights = d.weights(*rows, x.shape[2]), d.weights(*rows, hidden), d.weights(count, 2 * rows[1])
    settings = {"linear_before_reset": pick(d, 0, 1)} if kind == "GRU" else {}
    return pick(
        d, *d.op(kind, x, *weights[: pick(d, 2, 3)], hidden_size=hidden, direction=direction, outputs=2, **settings)
    )
