"""Symbolic sizes must agree with plain integers for all values of their symbols."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from mconv.ir import dims

H, W = dims.symbol("H"), dims.symbol("W")
STEPS = {
    "+": (operator.add,) * 2, "-": (operator.sub,) * 2, "*": (operator.mul,) * 2, "min": (dims.minimum, min),
    "max": (dims.maximum, max), "<": (dims.is_less, operator.lt), "==": (dims.is_equal, operator.eq),
    "//": (operator.floordiv,) * 2, "%": (operator.mod,) * 2,
}  # fmt: skip
FORMULAS = st.recursive(
    st.sampled_from("HW") | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(list(STEPS)[:-2]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([2, 3, 4, -2, "H"]))
    ),
    max_leaves=8,
)


def work_out(formula, sizes, side):
    if isinstance(formula, tuple):
        return STEPS[formula[0]][side](*(work_out(part, sizes, side) for part in formula[1:]))
    return sizes.get(formula, formula)


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(FORMULAS, FORMULAS, st.integers(1, 70), st.integers(1, 70))
def test_formulas(first, second, height, width):
    sizes = {"H": height, "W": width}
    symbolic = [work_out(formula, {"H": H, "W": W}, 0) for formula in (first, second)]
    plain = [work_out(formula, sizes, 1) for formula in (first, second)]
    assert [dims.substitute(size, sizes) for size in symbolic] == plain
    assert dims.bounds(symbolic[0])[0] <= plain[0] <= dims.bounds(symbolic[0])[1]
    assert not dims.at_most(*symbolic) or plain[0] <= plain[1]


def test_strides_collapse():
    size = H
    for _ in range(5):
        size = (size + 2 - 3) // 2 + 1
    assert str(size) == "(H+31)//32"
    assert (6 * H * W + 3 * W) // (3 * W) == 2 * H + 1
