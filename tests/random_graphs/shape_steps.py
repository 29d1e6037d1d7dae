"""Steps that move and pick elements, by fixed amounts and by arithmetic on sizes and indices."""

import numpy as np
from onnx import TensorProto

from random_graphs.steps import (
    BOOL,
    END,
    FLOAT,
    INT32,
    INT64,
    along,
    any_axis,
    chance,
    number,
    operand,
    pick,
    require,
    size_of,
    step,
)


def _computed(d, x, y):
    """Up to three integer ops on `y`, with small numbers and the sizes of `x`."""
    for _ in range(pick(d, 0, 1, 1, 2, 2, 3)):
        other = size_of(d, x, any_axis(d, x)) if chance(d, 0.25) else pick(d, 1, 2, 2, 3, 4, 5, -1, -2, -3)
        kind = pick(
            d, "Add", "Sub", "Sub", "Mul", "Div", "Div", "Mod", "Min", "Max", "Neg", "Abs", "Cast", "float", "if"
        )
        if kind in ("Neg", "Abs"):
            y = d.op(kind, y)
        elif kind == "Cast":
            y = d.op("Cast", d.op("Cast", y, to=pick(d, BOOL, INT32, FLOAT, TensorProto.UINT8)), to=INT64)
        elif kind == "float":
            y = d.op(pick(d, "Mul", "Div", "Add"), d.op("Cast", y, to=FLOAT), pick(d, 2.0, 0.5, 3.0, 1.5, -2.0, -0.5))
            y = d.op("Cast", d.op(pick(d, "Floor", "Ceil", "Round", "Identity"), y), to=INT64)
        elif kind == "if":
            y = d.op(
                "Where", d.op(pick(d, "Less", "Equal", "GreaterOrEqual"), y, other), *[y, other][:: pick(d, 1, -1)]
            )
        else:
            y = d.op(kind, *[y, other][:: pick(d, 1, 1, 1, -1)], **{"fmod": pick(d, 0, 0, 1)} if kind == "Mod" else {})
    return y


def _size(d, x, axis):
    return _computed(d, x, size_of(d, x, axis if chance(d, 0.8) else any_axis(d, x)))


def _positions(d, x, axis):
    """A vector with an integer for each entry of the axis."""
    count = d.op("Gather", d.op("Shape", x), axis)
    bounds = pick(d, (0, count, 1), (0, count, 1), (count, 0, -1), None)
    if bounds is None:
        offset = pick(d, 1, -2)
        bounds = offset, d.op("Add", count, offset), 1
    return _computed(d, x, d.op("Range", *bounds))


@step(5, range(2, 7))
def transpose(d, x):
    return d.op("Transpose", x, perm=d.rng.sample(range(x.rank), x.rank))


@step(6)
def reshape(d, x):
    axis = d.rng.randrange(x.rank)
    kind = pick(d, "merge", "merge", "split", "split", "Flatten", "Unsqueeze", "Squeeze", "swap")
    if kind == "Flatten":
        return d.op(kind, x, axis=any_axis(d, x))
    if kind in ("Unsqueeze", "Squeeze"):
        return d.op(kind, x, [any_axis(d, x)])
    sizes = [[size] if size and chance(d, 0.8) else size_of(d, x, at) for at, size in enumerate(x.shape)]
    if kind == "swap":
        return d.op("Reshape", x, d.op("Concat", *d.rng.sample(sizes, x.rank), axis=0))
    middle = [[-1]] if kind == "merge" else [[-1], [pick(d, 1, 2, 2, 3, 4)]][:: pick(d, 1, -1)]
    before = [[0]] * axis if chance(d) else sizes[:axis]
    return d.op("Reshape", x, d.op("Concat", *before, *middle, *sizes[axis + 1 + (kind == "merge") :], axis=0))


@step(8)
def slicing(d, x):
    axis, stride = any_axis(d, x), pick(d, 1, 1, 1, 1, 2, 3, -1, -2)
    start, stop = pick(d, 0, 0, 1, 2, -1, -2, -3, -9, 5), pick(d, END, END, -1, -2, 1, 2, 3, 6, 99)
    if stride < 0:
        start, stop = pick(d, -1, -1, -2, 3, 99), pick(d, -END, -END, 0, 1, -4, -99)
    bounds = [_size(d, x, axis) if chance(d, 0.35) else [bound] for bound in (start, stop)]
    return d.op("Slice", x, *bounds, [axis], [stride])


@step(3)
def concat(d, x):
    others = [each for each in d.results if (each.rank, each.dtype) == (x.rank, x.dtype)]
    return d.op("Concat", *d.rng.sample([x, *d.rng.choices(others, k=2)], pick(d, 2, 2, 3)), axis=any_axis(d, x))


@step(2)
def split(d, x):
    axis = any_axis(d, x)
    if chance(d):
        parts = d.op("Split", x, axis=axis, outputs=2, **{"num_outputs": 2} if d.opset >= 18 else {})
    else:
        first = pick(d, [1], [2], d.op("Div", size_of(d, x, axis), 2))
        sizes = d.op("Concat", first, d.op("Sub", size_of(d, x, axis), first), axis=0)
        parts = d.op("Split", x, sizes, axis=axis, outputs=2)
    return pick(d, *parts) if chance(d) else d.op("Concat", *parts[::-1], axis=axis)


@step(4)
def pad(d, x):
    mode, axis = pick(d, "constant", "constant", "edge", "reflect", "wrap"), d.rng.randrange(x.rank)
    amounts = [pick(d, 0, 1, 1, 2, -1) if at % x.rank >= axis else 0 for at in range(2 * x.rank)]
    if chance(d, 0.3):
        rest = d.op("Mod", d.op("Neg", size_of(d, x, axis)), pick(d, 2, 4)) if chance(d) else _size(d, x, axis)
        amounts = d.op("Mul", rest, np.eye(2 * x.rank, dtype="int64")[axis + pick(d, 0, x.rank)])
    return d.op("Pad", x, amounts, number(d) if mode == "constant" and chance(d) else None, mode=mode)


@step(2)
def repeat(d, x):
    if chance(d):
        return d.op("Tile", x, [pick(d, 1, 1, 2, 3) for _ in x.shape])
    sizes = [pick(d, [1], [3], _size(d, x, -1)) if size == 1 else [1] for size in (1, *x.shape)]
    return d.op("Expand", x, d.op("Concat", *sizes[pick(d, 0, 1) :], axis=0))


@step(2, [4])
def blocks(d, x):
    if chance(d):
        return d.op("SpaceToDepth", x, blocksize=pick(d, 2, 2, 3))
    return d.op("DepthToSpace", x, blocksize=2, mode=pick(d, "DCR", "CRD"))


@step(1, range(2, 7))
def triangle(d, x):
    return d.op("Trilu", x, pick(d, 0, 1, -1, 3), upper=pick(d, 0, 1))


def _indices(d, x, axis, shape):
    size = min(array.shape[axis] for array in x.arrays.values())
    require(size)
    return d.numbers.integers(pick(d, 0, -size), size, shape)


@step(5)
def gather(d, x):
    axis = any_axis(d, x)
    indices = pick(
        d,
        lambda: _indices(d, x, axis, pick(d, (), (1,), (3,), (2, 2))),
        lambda: np.arange(pick(d, 0, 1, -2), pick(d, 2, 3, 4)),
        lambda: _positions(d, x, axis),
        lambda: d.op("Mod", _positions(d, x, axis), size_of(d, x, axis)),
        lambda: _size(d, x, axis),
    )()
    return d.op("Gather", x, indices, axis=axis)


@step(1)
def gather_elements(d, x):
    axis = d.rng.randrange(x.rank)
    if chance(d):
        return d.op("GatherND", x, np.stack([_indices(d, x, at, (3,)) for at in range(axis + 1)], -1))
    shape = [pick(d, 1, 3) if at == axis else size or 1 for at, size in enumerate(x.shape)]
    return d.op("GatherElements", x, _indices(d, x, axis, shape), axis=axis)


@step(2)
def scatter(d, x):
    settings = {"reduction": pick(d, "add", "mul", "max", "min")} if chance(d, 0.3) else {}
    axis = d.rng.randrange(x.rank)
    if chance(d):
        rows = pick(d, [0], [-1], [1, 2], [2, 0], [0, 2])
        updates = d.op("Neg", d.op("Gather", x, rows[::-1]))
        return d.op("ScatterND", x, np.array(rows)[:, None], updates, **settings)
    updates = d.op("Neg", d.op("Slice", x, [0], [2], [axis]))
    places = along(d, pick(d, [1, 0], [1, 2], [-1, 0]), axis, x.rank)
    return d.op("ScatterElements", x, d.op("Expand", places, d.op("Shape", updates)), updates, axis=axis, **settings)


@step(5)
def by_position(d, x):
    """Position embeddings, ramps and masks."""
    axis = any_axis(d, x)
    positions, kind = _positions(d, x, axis), pick(d, "table", "table", "ramp", "mask")
    if kind == "mask":
        limit = along(d, _positions(d, x, -1), -1, x.rank) if chance(d) else _size(d, x, axis)
        mask = d.op(pick(d, "Less", "GreaterOrEqual", "Equal"), along(d, positions, axis, x.rank), limit)
        return d.op("Where", mask, x, operand(d, x))
    values = d.op("Gather", d.weights(64), positions) if kind == "table" else d.op("Cast", positions, to=FLOAT)
    return d.op("Add", x, along(d, values, axis, x.rank))


@step(2)
def by_size(d, x):
    return d.op(pick(d, "Add", "Mul"), x, d.op("Cast", _size(d, x, any_axis(d, x)), to=FLOAT))


@step(2, range(1, 4))
def look_up(d, x):
    """Indices from the data, or from an input."""
    ids = [each for each in d.results if each.dtype in ("int32", "int64")]
    indices = pick(d, *ids) if ids else d.op("Cast", d.op("Clip", x, pick(d, 0.0, -3.0), 5.0), to=INT64)
    if chance(d, 0.3):
        return d.op("OneHot", indices, 6, [pick(d, 0.0, -1.0), 2.0], axis=pick(d, -1, 0))
    return d.op("Gather", d.weights(*pick(d, [8], [8, 4], [8, 3])), indices)
