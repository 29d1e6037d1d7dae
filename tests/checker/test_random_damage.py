"""Small random networks get one random fault each. Wherever onnxruntime shows harm, the check must fail them."""

import numpy as np
import pytest

import mconv
from helpers.checking import model
from helpers.runtimes import run, signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")
SHAPE = (1, 6, 11, 14)
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "LeakyRelu<alpha=0.2>", "HardSwish", "Identity"]
HARM = 0.05  # of the spread of a channel


def network(rng):
    """Steps that each lead from @ to the next tensor. The channels of the result differ in scale by up to 10,000."""
    steps, weights = [], {"scales": 10 ** rng.uniform(-1, 3, (6, 1, 1)), "low": -1e4}
    for at in range(rng.integers(2, 5)):
        weights |= {f"w{at}": rng.normal(0, 0.2, (6, 6, 3, 3)), f"b{at}": rng.normal(0, 0.5, 6)}
        steps += [f"Conv<pads=[1,1,1,1]>(@, w{at}, b{at})", f"{rng.choice(ACTIVATIONS)}(@)"]
    if rng.random() < 0.5:
        steps.insert(rng.integers(1, len(steps)), "Where(keep, @, zero)")
    return [*steps, "Mul(@, scales)"], weights | {"zero": 0.0}


def damaged(steps, rng):
    at, kind, size = rng.integers(len(steps)), rng.integers(7), rng.choice([0, 0.8, -1])
    axis = rng.integers(1, 4)
    order, along = np.arange(SHAPE[axis]), [-1 if other == axis else 1 for other in range(4)]
    chosen = rng.choice(order, 2, replace=False)
    if kind == 0:  # a channel, a row or a column is dead, weak or inverted
        step, operand = "Mul(@, fault)", np.where(order == chosen[0], size, 1.0).reshape(along)
    elif kind == 1:
        order[chosen] = chosen[::-1]
        step, operand = f"Gather<axis={axis}>(@, fault)", order
    elif kind == 2:
        step, operand = "Add(@, fault)", (0.3 * (order == chosen[0])).reshape(along)
    elif kind == 3:
        step, operand = f"{rng.choice(['Min', 'Max'])}(@, fault)", rng.choice([-6.0, 0.0, 6.0])
    elif kind == 4:  # one element
        step, operand = (
            "Mul(@, fault)",
            (np.arange(np.prod(SHAPE)) != rng.integers(np.prod(SHAPE))).reshape(SHAPE) * 1.0,
        )
    elif kind == 5:
        return [step.replace("[1,1,1,1]", "[2,1,0,1]") if n >= at else step for n, step in enumerate(steps)], 0.0
    else:
        return steps[:at] + steps[at + 1 :], 0.0
    return [*steps[: at + 1], step, *steps[at + 1 :]], operand


def saved(name, steps, weights):
    body = " ".join(f"t{at + 1} = {step.replace('@', f't{at}')}" for at, step in enumerate(steps))
    signature = "(float[1,6,11,14] t0, float[1,1,11,14] m) => (y)"
    if "order" in body:
        body = f"scores = Sigmoid(t0) best, order = TopK(scores, k) {body}"
    return model(name, f"{signature} {{ keep = Cast<to=9>(m) {body} y = Identity(t{len(steps)}) }}", **weights)


def shows_harm(good, bad):
    """On inputs of its own, signed and as pixels."""
    ports = [mconv.Port("t0", SHAPE, "float32"), mconv.Port("m", (1, 1, 11, 14), "float32")]
    for low, high in ((-2, 2), (0, 255)):
        arrays = [signed(SHAPE, 1, low, high), np.round(signed((1, 1, 11, 14), 2, 0.2, 1))]
        want, got = (run(path, arrays, ports, ["y"])[0][0].reshape(6, -1) for path in (good, bad))
        if (
            np.abs(want - got).max(1) > HARM * np.maximum(np.ptp(want, axis=1), 0.1 * np.abs(want).max(1)) + 0.01
        ).any():
            return True
    return False


@pytest.mark.parametrize("seed", range(12))
def test_harm_is_noticed_and_a_right_conversion_passes(seed):
    rng = np.random.default_rng(seed)
    steps, weights = network(rng)
    source, harmful = saved("a", steps, weights), 0
    assert mconv.convert(source, f"right{['.param', '.xml'][seed % 2]}").status == "ok"
    for _ in range(8):
        other, operand = damaged(steps, rng)
        target = saved("b", other, weights | {"fault": operand})
        if shows_harm(source, target):
            harmful += 1
            check = mconv.check(source, target)
            # A channel behind a Relu may never switch on. The two sides then agree, and the report names it.
            is_out_of_reach = check.outputs[0].error < 1e-5 and "stay constant" in "".join(check.not_exercised)
            assert check.verdict == "different" or is_out_of_reach, other
    assert harmful


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cover", ["topk", "quantiser", "reference"])
def test_harm_is_noticed_behind(cover, seed):
    rng = np.random.default_rng(100 + seed)
    steps, weights = network(rng)
    weights |= {"k": [SHAPE[3]], "step": 0.02, "middle": np.uint8(128)}
    # The columns are sorted by scores that saturate, and so tie.
    picks = "GatherElements<axis=3>(@, order)"
    ending = {"topk": [picks], "quantiser": ["QuantizeLinear(@, step, middle)", "DequantizeLinear(@, step, middle)"]}
    last = [*ending.get(cover, []), steps.pop()]
    source = compared = saved("a", steps + last, weights)
    if cover == "reference":
        mconv.check(source, save_reference=(compared := "a.npz"))
    assert mconv.check(compared, source).verdict == "equivalent"
    targets = (
        saved("b", other + last, weights | {"fault": fault}) for other, fault in map(damaged, [steps] * 20, [rng] * 20)
    )
    harmful = (target for target in targets if shows_harm(source, target))
    for _ in range(2):
        assert mconv.check(compared, next(harmful)).verdict == "different"
