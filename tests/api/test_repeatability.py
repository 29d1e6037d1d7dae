"""What a conversion writes depends on its model and options alone."""

import mconv
from helpers.checking import model

# The sizes that depend on the data meet in one formula, whose terms are ordered by their names.
TEXT = """(float[9] p, float[9] q, float[9] r) => (y) { a = NonZero(p) b = NonZero(q) c = NonZero(r)
    sa = Shape(a) sb = Shape(b) sc = Shape(c) m = Min(sa, sb) n = Max(m, sc) k = Mul(n, sa) y = Expand(one, k) }"""


def test_earlier_conversions_change_nothing(as_users_run_it):
    source = model("a", TEXT, one=1.0)
    written = {mconv.convert(source, "b.onnx", check=False).files[0].read_bytes() for _ in range(12)}
    assert len(written) == 1
