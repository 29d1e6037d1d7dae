"""What the steps of a random ONNX graph share. A step takes the draft and a float tensor, and returns a new one."""

from onnx import TensorProto

from random_graphs.draft import Invalid

STEPS = []
FLOAT, INT32, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
END = 2**63 - 1


def step(weight, ranks=range(1, 7)):
    def register(function):
        STEPS.append((function, weight, ranks))
        return function

    return register


def grow(d, count):
    """Adds steps, mostly each on the result of the one before."""
    wanted = len(d.results) + count
    for _ in range(8 * count):
        floats = [each for each in d.results if each.dtype == "float32"]
        if len(d.results) == wanted or not floats:
            return
        x = floats[-1] if d.rng.random() < 0.8 else d.rng.choice(floats)
        functions, weights = zip(*((function, weight) for function, weight, ranks in STEPS if x.rank in ranks))
        result = None
        with d.attempt():
            result = d.rng.choices(functions, weights)[0](d, x)
            require(result.arrays[0].size)
        if result and d.nodes and result.name in d.nodes[-1].output:
            d.results.append(result)


def require(condition):
    if not condition:
        raise Invalid


def pick(d, *options):
    return d.rng.choice(options)


def chance(d, share=0.5):
    return d.rng.random() < share


def any_axis(d, x):
    return d.rng.randrange(-x.rank, x.rank)


def number(d):
    return pick(d, 0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 6.0, -0.3, 0.1, 1.7, -2.5, 1 / 6, 40.0, 1e-3)


def operand(d, x):
    """A float tensor that may broadcast against `x`: a number, a constant, or an earlier result."""
    if chance(d, 0.3):
        return d.const(number(d))
    if chance(d):
        return d.rng.choice([each for each in d.results if each.dtype == "float32"])
    shape = [size if size and chance(d) else 1 for size in (1, *x.shape)]
    return d.weights(*shape[d.rng.randint(chance(d, 0.9), x.rank or 1) :], low=pick(d, -2, 0.2), high=2)


def reduced(d, kind, x, axes, keepdims=1):
    if d.opset >= 18 or kind == "ReduceSum":
        return d.op(kind, x, axes, keepdims=keepdims)
    return d.op(kind, x, axes=axes, keepdims=keepdims)


def size_of(d, x, axis):
    """As a vector of one element."""
    return d.op("Gather", d.op("Shape", x), [axis])


def along(d, vector, axis, rank):
    return d.op("Reshape", vector, [-1] + [1] * (rank - 1 - axis % rank))
