"""Loops, sequences and branches, in the forms that exporters write."""

import numpy as np
import onnx
import openvino
import pytest

import mconv
from helpers.onnx_cases import TARGETS, source_results
from helpers.onnx_models import assert_right_at, write_model
from helpers.runtimes import assert_close, run_converted, signed

ALL = ("onnx", "ir", "ncnn")
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "yes": True, "first": [0], "second": [1], "third": [2]}
LENGTH = "shape = Shape(x) n = Gather(shape, one)"


def right_at(folder, body, shapes, targets=ALL, stated=None, outputs="y", **weights):
    cases = [{"x": signed(shape, seed)} for seed, shape in enumerate(shapes)]
    return assert_right_at(folder, body, stated and {"x": stated}, cases, targets, outputs, **NUMBERS, **weights)


def counting(condition, stride):
    return f"""{LENGTH} go = {condition.replace("later", "start")}
        last, y, seen = Loop("", go, start, x) <body = b (int64 i, bool c, int64 t, h) => (again, later, g, o) {{
            later = Add(t, {stride}) again = {condition} f = Cast<to=1>(t) g = Add(h, f) o = Sin(h) }}>"""


@pytest.mark.parametrize(
    ("condition", "start", "stride", "steps"),
    [
        ("Less(later, n)", -2, 3, 3),
        ("LessOrEqual(later, n)", 1, 2, 3),
        ("Greater(later, n)", 9, -3, 2),
        ("GreaterOrEqual(n, later)", 5, 1, 1),
    ],
)
def test_a_counter_gives_the_number_of_steps(tmp_path, condition, start, stride, steps):
    body = counting(condition, "stride")
    conversions = right_at(tmp_path, body, [(2, 5)], outputs="y seen last", start=start, stride=stride)
    assert [each.outputs[1].shape for each in conversions[:2]] == [(steps, 2, 5)] * 2


def test_a_counter_runs_up_to_a_dynamic_size(tmp_path):
    body = counting("Less(later, n)", "two")
    right_at(tmp_path, body, [(2, 1), (2, 4), (2, 7)], ALL[:2], (2, "T"), "y last", start=1)


def test_the_condition_of_a_body_counts_without_a_first_one(tmp_path):
    body = """y = Loop(three, "", x) <body = b (int64 i, bool c, h) => (again, g) {
        next = Add(i, one) same = Equal(next, two) again = Not(same) g = Add(h, x) }>"""
    right_at(tmp_path, body, [(2, 3)])


def test_a_loop_that_does_not_run_collects_nothing(tmp_path):
    body = """y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[2,3] h) => (again, g, float[2,3] o) {
        again = Identity(c) g = Add(h, x) o = Sin(h) }>"""
    inputs = {"x": signed((2, 3)), "n": np.array(3), "go": np.array(True)}
    conversion = mconv.convert(write_model(tmp_path / "a.onnx", inputs, body, outputs="y all"), tmp_path / "b.xml")
    compiled = openvino.Core().compile_model(conversion.files[0], "CPU")
    calls = [(0, True), (3, True), (3, False), (2, True), (0, True)]
    assert [len(compiled([inputs["x"], np.array(n), np.array(go)])[1]) for n, go in calls] == [0, 3, 0, 2, 0]


def test_the_data_ends_a_loop_early(tmp_path):
    """A step too many would take the root of a negative number."""
    body = """y, count = Loop(nine, yes, x, zero) <body = b (int64 i, bool c, h, int64 t) => (again, g, u) {
        r = Sqrt(h) g = Sub(r, drop) low = ReduceMin<keepdims=0>(g) again = Greater(low, level) u = Add(t, two) }>"""
    cases = [{"x": signed((1, 4), 0, low, 2 * low)} for low in (0.1, 3, 1e6)]
    weights = {"nine": 9, "drop": np.float32(0.6), "level": np.float32(0)}
    assert_right_at(tmp_path, body, None, cases, ALL, "y count", **NUMBERS, **weights)


def test_sizes_that_follow_the_step_are_fixed_by_unrolling(tmp_path):
    body = """y = Loop(three, yes, x) <body = b (int64 i, bool c, h) => (again, g) { again = Identity(c)
        at = Unsqueeze(i, first) end = Add(at, third) part = Slice(h, first, end, second) s = Sin(part)
        g = Concat<axis=1>(h, s) }>"""
    right_at(tmp_path, body, [(2, 3)])


def test_ncnn_computes_independent_steps_at_once(tmp_path):
    body = """y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_directions=[1], body = b (v) => (o) {
        d = Sub(v, rows) s = ReduceSumSquare<axes=[1], keepdims=0>(d) p = Softmax(s) o = MatMul(p, rows) }>(x)"""
    right_at(tmp_path, body, [(1, 600, 3), (1, 1, 3)], ["ncnn"], (1, "T", 3), rows=(5, 3))


def test_quantised_arithmetic_in_a_body(tmp_path):
    body = """y = Scan<num_scan_inputs=1, body = b (v) => (o) {
        m = Mul(factors, v) q = QuantizeLinear(m, scale, offset) o = DequantizeLinear(q, scale, offset) }>(x)"""
    weights = {"factors": np.array([-1, 20, -30], "float32"), "scale": np.float32(1), "offset": np.int8(0)}
    right_at(tmp_path, body, [(4, 1, 3)], **weights)


def test_scan_of_opset_8(tmp_path):
    body = """y, all = Scan<num_scan_inputs=1, directions=[1], body = b (float[3] h, float[3] v) => (g, o) {
        g = Sub(v, h) o = Sin(g) }>("", start, x)"""
    right_at(tmp_path, body, [(2, 4, 3)], outputs="y all", opset=8, start=(2, 3))


APPENDING = """rows = SplitToSequence<axis=1, keepdims=0>(x, one) n = SequenceLength(rows) head = SequenceAt(rows, last)
    begun = SequenceConstruct(head)
    list = Loop(n, yes, begun) <body = b (int64 i, bool c, seq(float[]) s) => (again, longer) { again = Identity(c)
        v = SequenceAt(rows, i) a = Sin(v) t = SequenceInsert(s, a) longer = SequenceInsert(t, v) }>"""


@pytest.mark.parametrize("end", ["axis=-1", "axis=1, new_axis=1"])
def test_a_loop_of_dynamic_length_appends_to_a_sequence(tmp_path, end):
    body = f"{APPENDING} y = ConcatFromSequence<{end}>(list)"
    right_at(tmp_path, body, [(2, 4, 3), (2, 1, 3)], stated=(2, "T", 3), last=-1)


def test_a_loop_that_reads_its_sequence_is_unrolled(tmp_path):
    body = """begun = SequenceConstruct(x, x)
        list = Loop(three, yes, begun) <body = b (int64 i, bool c, seq(float[]) s) => (again, longer) {
            again = Identity(c) v = SequenceAt(s, i) a = Concat<axis=1>(v, x) r = Sin(a)
            longer = SequenceInsert(s, r, last) }>
        shorter = SequenceErase(list, one) y = ConcatFromSequence<axis=1>(shorter)"""
    right_at(tmp_path, body, [(2, 3)], last=-1)


@pytest.mark.parametrize(("cut", "stated"), [("one", (2, "T")), ("two", None)])
def test_sequence_map(tmp_path, cut, stated):
    body = f"""parts = SplitToSequence<axis=1>(x, {cut}) y = ConcatFromSequence<axis=1>(mapped)"""
    mapping = (
        "mapped = SequenceMap<body = b (float[2,?] v, float[2,1] k) => (float[2,?] o) { o = Mul(v, k) }>(parts, w)"
    )
    right_at(tmp_path, body.replace(" y =", f" {mapping} y ="), [(2, 5)], stated=stated, w=(2, 1))


def test_a_position_outside_a_sequence_is_refused(tmp_path):
    body = "s = SequenceConstruct(x, x) y = SequenceAt(s, two)"
    with pytest.raises(mconv.ModelError, match="position 2 lies outside a sequence of 2"):
        mconv.convert(write_model(tmp_path / "a.onnx", {"x": signed((2, 3))}, body, **NUMBERS), tmp_path / "b.onnx")


SQUEEZE_IF_ONE = f"""{LENGTH} single = Equal(n, one) ones = Div(shape, shape) open = Tile(x, ones)
    f = If(single) <then_branch = a () => (p) {{ p = Squeeze(open, second) }},
                    else_branch = b () => (q) {{ q = Identity(open) }}>"""


@pytest.mark.parametrize("squeeze", [SQUEEZE_IF_ONE, "f = Squeeze(x)"], ids=["If", "Squeeze"])
class TestRankThatDependsOnASize:
    def test_the_later_layers_take_only_the_squeezed_form(self, tmp_path, squeeze):
        conversions = right_at(tmp_path, f"{squeeze} y = Gemm(f, w)", [(2, 1, 3)], stated=(2, "T", 3), w=(3, 4))
        assert all(each.inputs[0].shape == (2, 1, 3) for each in conversions)

    def test_they_take_only_the_other_form(self, tmp_path, squeeze):
        body = f"{squeeze} y = Transpose<perm=[2, 0, 1]>(f)"
        conversions = right_at(tmp_path, body, [(2, 2, 3), (2, 5, 3)], stated=(2, "T", 3))
        assert all("the source does not run either" in each.notes[0] for each in conversions)

    def test_the_axis_stays_in_an_output(self, tmp_path, squeeze):
        body = f"{squeeze} s = Sigmoid(f) y = Mul(s, gain)"
        conversions = right_at(tmp_path, body, [(2, 1, 3), (2, 4, 3)], stated=(2, "T", 3), gain=np.float32(4))
        assert all("always keep it" in each.notes[0] for each in conversions)

    @pytest.mark.parametrize("rest", ["y = Softmax<axis=1>(f)", "y = Add(f, w)"])
    def test_two_meanings_are_refused(self, tmp_path, squeeze, rest):
        with pytest.raises(mconv.ModelError, match=r"(?s)depends on the input size.*--input-shape"):
            right_at(tmp_path, f"{squeeze} {rest}", [(2, 1, 3)], ["ir"], (2, "T", 3), w=(2, 1, 1))


def by_rate(hop):
    """One frame is squeezed, and more than one are invalid. Each sampling rate has a frame of its own length."""
    return f"""c{hop} = AveragePool<kernel_shape=[{hop}], strides=[{hop}]>(x) n{hop} = Shape<start=2>(c{hop})
        one{hop} = Equal(n{hop}, second) f{hop} = If(one{hop}) <
            then_branch = a () => (p{hop}) {{ p{hop} = Squeeze(c{hop}, third) }},
            else_branch = b () => (q{hop}) {{ q{hop} = Identity(c{hop}) }}>
        u{hop} = Unsqueeze(f{hop}, first) y{hop} = RNN<hidden_size=4>(u{hop}, w, r)"""


@pytest.mark.parametrize(("stated", "lengths"), [((1, 3, "T"), {16: 8, 8: 4}), ((1, 3, 8), {16: 8})])
def test_ranks_inside_branches(tmp_path, stated, lengths):
    body = f"""high = Equal(rate, sixteen) y = If(high) <
        then_branch = t () => (y8) {{ {by_rate(8)} }}, else_branch = e () => (y4) {{ {by_rate(4)} }}>"""
    inputs, weights = {"x": signed((1, 3, 8)), "rate": np.array(16)}, {"w": (1, 4, 3), "r": (1, 4, 4), "sixteen": 16}
    model = onnx.load(source := write_model(tmp_path / "a.onnx", inputs, body, **NUMBERS, **weights))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "T"
    onnx.save(model, source)
    for target in TARGETS:
        is_checked = target == "n.param"
        conversion = mconv.convert(source, tmp_path / target, input_shapes={"x": stated}, check=is_checked)
        assert conversion.status == "ok"
        for rate, length in lengths.items():
            case = {"x": signed((1, 3, length)), "rate": np.array(rate)}
            assert_close(run_converted(conversion, [*case.values()])[0], source_results(source, case)[0])
