"""Seeded random chains of ops that change shapes and layouts: each must convert to the same, or be refused."""

import math
import random

import numpy as np
import pytest

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import run, run_converted, signed, takes


def step(rng, shape):
    """A random op on {x}: its text, its constants, and a numpy function that gives its shape."""
    axis, rank = rng.randrange(len(shape)), len(shape)
    perm = rng.sample(range(rank), rank)
    other = tuple(size if rng.random() < 0.5 else 1 for size in shape)[rng.randrange(rank) :]
    axes = sorted(rng.sample(range(rank), rng.randint(1, max(rank - 1, 1))))
    start, stride = rng.randrange(shape[axis]), rng.choice([1, 1, 2, 3, -1, -2])
    factor = rng.choice([size for size in range(1, shape[axis] + 1) if shape[axis] % size == 0])
    merged = [*[0] * axis, -1, *shape[axis + 2 :]]
    pads = [rng.randrange(min(size, 3)) for size in shape * 2]
    indices = [rng.randrange(-shape[axis], shape[axis]) for _ in range(3)]
    options = [
        (f"Transpose<perm={perm}>({{x}})", [], lambda x: x.transpose(perm)),
        (f"{rng.choice(['Add', 'Mul', 'Max', 'Sub'])}({{0}}, {{x}})", [other], lambda x: x),
        ("PRelu({x}, {0})", [other], lambda x: x),
        (f"{rng.choice(['Softmax', 'LogSoftmax'])}<axis={axis}>({{x}})", [], lambda x: x),
        (f"Concat<axis={axis}>({{x}}, {{x}})", [], lambda x: np.concatenate([x, x], axis)),
        (
            f"Reduce{rng.choice(['Mean', 'Max', 'L2'])}<axes={axes}, keepdims={int(rank == 1)}>({{x}})",
            [],
            lambda x: x.sum(tuple(axes), keepdims=rank == 1),
        ),
        (
            "Slice({x}, {0}, {1}, {2}, {3})",
            [[start], [99 if stride > 0 else -99], [axis], [stride]],
            lambda x: x.take(range(shape[axis])[start::stride], axis),
        ),
        (
            "Reshape({x}, {0})",
            [[*[0] * axis, factor, -1, *shape[axis + 1 :]]],
            lambda x: x.reshape(*shape[:axis], factor, -1, *shape[axis + 1 :]),
        ),
        ("Reshape({x}, {0})", [merged], lambda x: x.reshape(*shape[:axis], -1, *shape[axis + 2 :])),
        ("Unsqueeze({x}, {0})", [[axis]], lambda x: np.expand_dims(x, axis)),
        (
            f'Pad<mode="{rng.choice(["constant", "edge", "reflect"])}">({{x}}, {{0}})',
            [pads],
            lambda x: np.pad(x, list(zip(pads[:rank], pads[rank:]))),
        ),
        (f"Gather<axis={axis}>({{x}}, {{0}})", [indices], lambda x: x.take(indices, axis)),
        ("MatMul({x}, {0})", [(shape[-1], 4)], lambda x: x @ np.ones((shape[-1], 4))),
        ("CumSum({x}, {0})", [axis], lambda x: x),
        ("Expand({x}, {0})", [[2, *[1] * rank]], lambda x: np.stack([x, x])),
        (f"LayerNormalization<axis={axis}, epsilon=0.1>({{x}}, {{0}})", [shape[axis:]], lambda x: x),
    ]
    if rank == 4:
        options += [
            (
                "Conv<pads=[1,0,1,2], strides=[2,1]>({x}, {0})",
                [(4, shape[1], 3, 3)],
                lambda x: np.ones((shape[0], 4, (shape[2] + 1) // 2, shape[3])),
            )
        ] * 3
    return rng.choice(options)


@pytest.mark.parametrize("seed", [*range(150), 182, 193, 343, 601, 1050])
def test_random_chain(seed, tmp_path):
    rng = random.Random(seed)
    x = signed([rng.choice([1, 1, 2]), *(rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.randint(1, 4)))], seed)
    shape, lines, weights = x.shape, [], {}
    while len(lines) < 6:
        text, constants, on_array = step(rng, shape)
        after = on_array(np.ones(shape)).shape
        if len(after) <= 6 and math.prod(after) < 20000:
            names = [f"w{len(lines)}_{index}" for index in range(len(constants))]
            lines.append(f"t{len(lines)} = " + text.format(*names, x=f"t{len(lines) - 1}" if lines else "x"))
            shape, weights = after, weights | dict(zip(names, constants))
    source = write_model(tmp_path / "source.onnx", {"x": x}, " ".join(lines), outputs="t2 t5", **weights)
    wanted = run(source, [x], [mconv.Port("x", x.shape, "float32")], ["t2", "t5"])
    for target in ("out.param", "out-ir.xml", "out.onnx"):
        for shapes in (None, {"x": (x.shape[0], *"?" * (x.ndim - 1))}):
            try:
                conversion = mconv.convert(source, tmp_path / target, input_shapes=shapes, check=False)
            except mconv.ModelError:
                assert shapes, "with fixed sizes, all of these ops fit every target"
                continue
            for got, want in zip(run_converted(conversion, [x]) if takes(conversion, [x]) else (), wanted):
                assert np.squeeze(got).shape == np.squeeze(want).shape or want.ndim > 4
                np.testing.assert_allclose(got.ravel(), want.ravel(), rtol=0, atol=1e-3 * max(np.abs(want).max(), 0.1))
