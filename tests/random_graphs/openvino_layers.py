"""Random OpenVINO ops in the forms that its ONNX front end never makes. Each function takes a port and its shape."""

import numpy as np
from openvino import opset15 as ops

from helpers.ir_models import const, make


def random_op(rng, x, shape):
    kinds = [_elementwise, _integers, _strided_slice, _strided_slice, _movement, _movement, _reduction, _normalization]
    if len(shape) > 2:
        kinds += [_convolution, _convolution, _pooling, _pooling, _interpolation, _interpolation]
    return rng.choice(kinds)(rng, x, shape).output(0)


def _each(rng, count, *options):
    return [rng.choice(options) for _ in range(count)]


def _weights(rng, *shape):
    return const(np.random.default_rng(rng.getrandbits(32)).uniform(-1, 1, shape))


def _elementwise(rng, x, shape):
    other = rng.choice([const(rng.choice([0.5, 2.0, -1.5])), _weights(rng, rng.choice(shape)), ops.tanh(x)])
    return rng.choice([
        lambda: make(1, rng.choice(["Add", "Multiply", "Subtract", "SquaredDifference", "Maximum", "PRelu"]), x, other),
        lambda: ops.floor_mod(x, const(rng.choice([0.5, 2.0, -1.5]))),
        lambda: ops.round(x, rng.choice(["half_to_even", "half_away_from_zero"])),
        lambda: ops.swish(x, const(rng.choice([1.0, 0.5, -2.0]))),
        lambda: rng.choice([ops.hsigmoid, ops.hswish, ops.softsign, ops.mish, ops.sign, ops.ceiling])(x),
        lambda: ops.select(ops.not_equal(ops.floor(x), const(0.0)), x, other),
    ])()  # fmt: skip


def _integers(rng, x, shape):
    y = ops.convert(ops.clamp(ops.multiply(x, const(4.0)), -100, 100), "i32")
    for _ in range(rng.randint(1, 2)):
        kind, other = rng.choice(["Add", "Multiply", "Mod", "FloorMod", "Minimum"]), rng.choice([2, 3, -2, -3])
        y = make(1, kind, y, const(other, "int32"))
    return ops.convert(y, "f32")


def _strided_slice(rng, x, shape):
    count = rng.randint(1, len(shape))
    starts, stops = _each(rng, count, 0, 0, 1, 2, -1, -3, -20), _each(rng, count, 99, 99, -1, 0, 2, 3, -20)
    masks = [[int(rng.random() < share) for _ in range(count)] for share in (0.4, 0.4, 0.1, 0.15, 0.1)]
    if any(masks[2]):  # OpenVINO leaves part of the result unset if a slice both adds and drops an axis
        masks[3] = [0] * count
    starts = [rng.choice([0, -1]) if is_index else start for start, is_index in zip(starts, masks[3])]
    return ops.strided_slice(x, starts, stops, _each(rng, count, 1, 1, 1, 2, -1, -2), *masks)


def _movement(rng, x, shape):
    rank, axis = len(shape), rng.randrange(-len(shape), len(shape))
    pads, mode = [_each(rng, rank, 0, 0, 0, 1, 2, -1) for _ in range(2)], rng.choice(["blocks_first", "depth_first"])
    blocks, ends = [1, *_each(rng, rank - 1, 1, 2)], [[0, *_each(rng, rank - 1, 0, 0, 1)] for _ in range(2)]
    return rng.choice([
        lambda: ops.pad(x, *pads, rng.choice(["constant", "edge", "reflect", "symmetric"]), const(0.5)),
        lambda: ops.roll(x, const([rng.choice([1, -2, 7])]), const([axis])),
        lambda: make(1, "Reverse", x, [axis % rank], mode="index"),
        lambda: ops.gather(x, const(_each(rng, 3, 0, 1, -1, -2, 3, 40)), const(axis)),
        lambda: ops.shuffle_channels(x, axis, 2),
        lambda: rng.choice([ops.depth_to_space, ops.space_to_depth])(x, mode, 2),
        lambda: rng.choice([ops.space_to_batch, ops.batch_to_space])(x, blocks, *ends),
        lambda: ops.tile(x, _each(rng, rng.randint(1, rank + 1), 1, 1, 2)),
        lambda: ops.transpose(x, rng.sample(range(rank), rank)),
        lambda: ops.variadic_split(x, axis, rng.choice([[-1, 1], [1, -1]])),
    ])()  # fmt: skip


def _axes(rng, shape):
    return sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape))))


def _reduction(rng, x, shape):
    axis, flags = rng.randrange(len(shape)), _each(rng, 2, False, True)
    kind = rng.choice([ops.reduce_sum, ops.reduce_mean, ops.reduce_max, ops.reduce_min, ops.reduce_l1, ops.reduce_l2])
    return rng.choice([
        lambda: kind(x, _axes(rng, shape), flags[0] or len(shape) == 1),
        lambda: ops.cumsum(x, axis, *flags),
        lambda: ops.topk(x, rng.randint(1, 3), axis, rng.choice(["max", "min"]), "value"),
    ])()  # fmt: skip


def _normalization(rng, x, shape):
    axes = const(_axes(rng, shape))
    if rng.random() < 0.5:
        return ops.normalize_l2(x, axes, 0.01, rng.choice(["add", "max"]))
    return ops.mvn(x, axes, rng.random() < 0.8, 0.01, rng.choice(["inside_sqrt", "outside_sqrt"]))


def _window(rng, count):
    return {
        "strides": _each(rng, count, 1, 1, 2, 3),
        "pads_begin": _each(rng, count, 0, 0, 1),
        "pads_end": _each(rng, count, 0, 0, 1),
        "auto_pad": rng.choice(["explicit", "explicit", "same_upper", "same_lower", "valid"]),
    }


def _convolution(rng, x, shape):
    count, outputs = len(shape) - 2, rng.choice([1, 2, 4])
    window, kernel = _window(rng, count) | {"dilations": _each(rng, count, 1, 1, 2)}, _each(rng, count, 1, 2, 3)
    if rng.random() < 0.4:
        return make(1, "ConvolutionBackpropData", x, _weights(rng, shape[1], outputs, *kernel), **window)
    if rng.random() < 0.4:
        return make(1, "GroupConvolution", x, _weights(rng, shape[1], outputs, 1, *kernel), **window)
    return make(1, "Convolution", x, _weights(rng, outputs, shape[1], *kernel), **window)


def _pooling(rng, x, shape):
    count = len(shape) - 2
    if rng.random() < 0.2:
        return rng.choice([ops.adaptive_avg_pool, ops.adaptive_max_pool])(x, const(_each(rng, count, 1, 2, 3)))
    window = _window(rng, count) | {"kernel": _each(rng, count, 2, 3)}
    window["rounding_type"] = rng.choice(["floor", "ceil", "ceil_torch"])
    if rng.random() < 0.5:
        return make(14, "MaxPool", x, dilations=_each(rng, count, 1, 1, 2), **window)
    return make(14, "AvgPool", x, **window, **{"exclude-pad": rng.random() < 0.5})


def _interpolation(rng, x, shape):
    count, by_scales = len(shape) - 2, rng.random() < 0.5
    return ops.interpolate(
        x,
        const(_each(rng, count, 0.5, 1.0, 1.5, 2.0, 3.0) if by_scales else _each(rng, count, 1, 3, 4, 7, 14)),
        rng.choice(["nearest", "nearest", "linear", "linear_onnx", "cubic"]),
        "scales" if by_scales else "sizes",
        coordinate_transformation_mode=rng.choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
        nearest_mode=rng.choice(["floor", "ceil", "simple", "round_prefer_floor", "round_prefer_ceil"]),
        axes=const(list(range(2, len(shape)))),
    )
