"""Regions take the order of axes that leaves the fewest transposes, and keep their results."""

import numpy as np
import pytest

from helpers.graphs import build_graph, op_types, run_graph
from helpers.runtimes import assert_close, signed
from mconv.ir import dims, ops
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def optimized(build, shape, folder, declared=None):
    """The graph after the shared passes, once ncnn and onnxruntime have shown that it gives the same."""
    arrays = [signed(shape)]
    wanted = run_graph(build_graph(build, *arrays), arrays, folder / "original.onnx")
    for name in ("new.param", "new.onnx"):
        graph = build_graph(build, declared or shape)
        run_passes(graph, pass_lists.OPTIMIZE)
        for got, want in zip(run_graph(graph, arrays, folder / name), wanted, strict=True):
            assert np.squeeze(got).shape == np.squeeze(want).shape or want.ndim > 4  # ncnn merges axes
            assert_close(got.reshape(want.shape), want)
    return graph


def channels_last_conv(b, x, outputs=4):
    window = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (0, 0))}
    return b.transpose(
        b.op(ops.Conv, b.transpose(x, TO_FIRST), b.weights(outputs, x.shape[3], 3, 1), **window), TO_LAST
    )


def channels_last_net(b, x):
    first = b.op(ops.Relu, b.add(channels_last_conv(b, x), b.weights(4)))
    skip = b.add(first, b.op(ops.PRelu, channels_last_conv(b, first), b.weights(4)))
    gate = b.op(ops.Sigmoid, b.reduce(ops.ReduceMean, skip, [1, 2]))
    joined = b.pad(b.concat([b.mul(skip, gate), b.slice(first, 3, 1, 3)], 3), [(1, 0), (0, 2), (0, 0)])
    sizes = (1, 2 * joined.shape[1], 2 * joined.shape[2], 6)
    large = b.op(ops.Resize, joined, sizes=sizes, scales=(1, 2, 2, 1), mode="nearest", coordinates="asymmetric")
    return b.reduce(ops.ReduceMean, b.op(ops.Tanh, channels_last_conv(b, large)), [1, 2], keepdims=False)


@pytest.mark.parametrize("height", [5, dims.symbol("H")], ids=str)
def test_a_channels_last_model_transposes_only_its_input(height, tmp_path):
    kinds = op_types(optimized(channels_last_net, (1, 5, 7, 3), tmp_path, (1, height, 7, 3))).split()
    assert kinds.count("Transpose") == 1
    assert kinds[:3] == ["Transpose", "Conv", "Relu"], "the bias has been folded"


def test_a_region_stays_as_it_is_where_another_order_would_move_more(tmp_path):
    def build(b, x):
        y = b.op(ops.Relu, b.transpose(x, TO_LAST))
        return [b.op(ops.Tanh, y), b.op(ops.Neg, y), b.transpose(b.op(ops.Exp, y), (0, 3, 2, 1))]

    assert op_types(optimized(build, (1, 3, 4, 5), tmp_path)).startswith("Transpose Relu")


def random_net(rng):
    def step(b, values):
        x = values[-1 - int(rng.integers(min(len(values), 3)))]
        axis, kind = int(rng.integers(x.rank)), rng.integers(11)
        peers = [value for value in values if value.shape == x.shape]
        other = peers[rng.integers(len(peers))]
        if kind < 3:
            return b.transpose(x, rng.permutation(x.rank).tolist())
        if kind == 3:
            return b.sub(x, b.weights(*(size if rng.random() < 0.5 else 1 for size in x.shape[axis:])))
        if kind == 4:
            return b.mul(b.op(ops.Tanh, x), other)
        if kind == 5:
            return b.concat([x, b.op(ops.Neg, other)], axis)
        if kind == 6 and x.shape[axis] > 1:
            return b.split(x, [1, x.shape[axis] - 1], axis)[rng.integers(2)]
        if kind == 7:
            return b.add(x, b.reduce(ops.ReduceMax, other, [each for each in range(x.rank) if each != axis]))
        if kind == 8:
            return b.reshape(x, rng.permutation(x.shape).tolist())
        return b.op(ops.Softmax, x, axis=axis) if kind == 9 else b.pad(x, [(1, 0)] + [(0, 0)] * axis, value=-1)

    def build(b, x):
        values = [x]
        for _ in range(14):
            values.append(step(b, values))
        return [b.op(ops.Abs, value) for value in values[-3:]]

    return build


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_their_results(seed, tmp_path):
    shape = [(2, 3, 4, 8), (1, 8, 3, 5), (4, 2, 3), (2, 1, 4, 3, 2)][seed % 4]

    def build(b, x):
        return random_net(np.random.default_rng(seed))(b, x)

    before = op_types(build_graph(build, shape)).count("Transpose")
    assert op_types(optimized(build, shape, tmp_path)).count("Transpose") <= before + 1
