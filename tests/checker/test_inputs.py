"""Made-up inputs reach all of a model, and keep to what the model asks of them."""

import numpy as np
import openvino
import pytest
from openvino import opset13 as ops

import mconv
from helpers.checking import assert_told_apart, model
from helpers.commands import mconv_command
from helpers.ncnn_models import write_graph
from helpers.runtimes import signed

pytestmark = pytest.mark.usefixtures("as_users_run_it")


def branching(inputs, condition, first="Tanh(x)", second="Relu(x)", shape="1,9"):
    return f"""(float[{shape}] x{inputs}) => (y) {{ {condition} y = If(c) <
        then_branch = t () => (float[A,B] a) {{ a = {first} }},
        else_branch = e () => (float[A,B] b) {{ b = {second} }}> }}"""


def test_every_range_is_tried_though_the_first_responds():
    passed, _ = assert_told_apart("(float[2,9] x) => (y) { y = ? }", "Relu(x)", "Clip(x, zero, six)", zero=0.0, six=6.0)
    assert "values from 0 to 255" in passed.exercised and not passed.not_exercised


@pytest.mark.parametrize("dtype", ["float", "int64", "int32", "uint8"])
@pytest.mark.parametrize(
    "masking",
    [
        "c = Cast<to=9>(k) m = Where(c, x, low)",
        "f = Cast<to=1>(k) c = Equal(f, zero) m = Where(c, low, x)",
        "f = Cast<to=1>(k) i = Sub(one, f) l = Mul(i, low) m = Add(x, l)",
    ],
)
def test_masks_are_known_by_their_use(dtype, masking):
    text = f"(float[2,5] x, {dtype}[2,5] k) => (y) {{ {masking} y = Softmax(?) }}"
    passed, _ = assert_told_apart(text, "m", "x", low=-1e4, zero=0.0, one=1.0)
    assert 'both sides of the mask "k"' in passed.exercised


@pytest.mark.parametrize("side", ["first", "second"])
@pytest.mark.parametrize(
    ("inputs", "condition", "weights"),
    [
        (", bool c", "", {}),
        (", int64 r", "c = Equal(r, k)", {"k": 22050}),
        (", int64[1] r", "h = Sub(r, k) c = Greater(h, k)", {"k": 700}),
        (", float r", "c = Less(r, k)", {"k": -900.0}),
        (", bool p, bool q, bool r", "n = Not(q) h = And(p, n) c = And(h, r)", {}),
        ("", "m = ReduceMax<keepdims=0>(x) c = Greater(m, k)", {"k": 1000.0}),
    ],
    ids=["flag", "rate", "shifted", "float", "three flags", "large data"],
)
def test_both_branches_are_taken(inputs, condition, weights, side):
    passed, _ = assert_told_apart(branching(inputs, condition, **{side: "?(x)"}), "Abs", "Neg", **weights)
    assert any("both branches" in line for line in passed.exercised)


@pytest.mark.parametrize(("test", "length"), [("Equal", 1), ("Greater", 700), ("Equal", 0)])
def test_branches_on_a_size_are_taken(test, length):
    condition = f"s = Shape(x) n = Gather(s, one) c = {test}(n, k)"
    text = branching("", condition, "Concat<axis=1>(x, ?)", shape="2,T")
    assert_told_apart(text, "w", "v", one=1, k=length, w=(2, 3), v=(2, 3))


def test_a_branch_that_is_never_taken_is_reported():
    source = model("a", branching("", "m = ReduceSum<keepdims=0>(x) c = Equal(m, k)"), k=123.456)
    result = mconv_command(f"check {source} {source} --report page.html")
    assert result.exit_code == 0 and "not exercised: the then branch of" in result.stdout
    assert "the then branch of" in source.with_name("page.html").read_text()


def test_a_dynamic_size_is_tried_at_one():
    text = "(float[2,T] x) => (y) { s = Shape(x) n = Gather(s, one) m = Max(n, ?) f = Cast<to=1>(m) y = Div(x, f) }"
    _, failed = assert_told_apart(text, "one", "two", one=1, two=2)
    assert "on the sizes [2, 1]" in failed.outputs[0].detail


def test_a_size_of_0_is_not_asked_of_ncnn():
    source = model("a", "(float[1,T,4] x) => (y) { y = Concat<axis=1>(x, w) }", w=(1, 2, 4))
    assert (1, 0, 4) in [shapes["x"] for shapes in mconv.convert(source, "b.xml").check.input_shapes]
    check = mconv.convert(source, "c.param").check
    assert check.verdict == "equivalent" and "sizes of 0, which ncnn cannot hold" in check.not_exercised


def test_sizes_leave_room_for_a_reflection_inside_a_branch():
    pads = ['Pad<mode="reflect">(x, long)', 'Pad<mode="reflect">(x, short)']
    source = model("a", branching(", bool c", "", *pads, shape="1,T"), long=[0, 100, 0, 0], short=[0, 3, 0, 9])
    check = mconv.convert(source, "b.xml").check
    assert check.verdict == "equivalent" and min(shapes["x"][1] for shapes in check.input_shapes) == 101


def test_lengths_lie_within_the_sequence():
    text = '(float[T,3,5] x, int32[3] n) => (y) { y = GRU<hidden_size=2>(x, w, r, ""?) }'
    assert_told_apart(text, ", n", "", w=(1, 6, 5), r=(1, 6, 2))


def test_a_length_that_becomes_a_mask_reaches_the_end():
    text = "(float[4,40] x, int64[4,1] n) => (y) { c = Less(?, n) y = Where(c, x, zero) }"
    assert_told_apart(text, "steps", "capped", steps=np.arange(40), capped=np.minimum(np.arange(40), 30), zero=0.0)


@pytest.mark.parametrize("picking", ["Gather<axis=1>(x, j)", "GatherElements<axis=1>(x, j)"])
def test_indices_lie_within_their_axis_and_reach_its_end(picking):
    text = f"(float[1,4] x, int64[1,12] i) => (y) {{ s = Add(i, one) j = Min(s, ?) y = {picking} }}"
    passed, _ = assert_told_apart(text, "three", "two", one=1, two=2, three=3)
    assert '"i" from 0 to 2' in passed.exercised


def test_plain_integers_take_negative_and_large_values():
    text = "(int32[3,8] x) => (y) { y = ? }"
    for wrong in ("Abs(x)", "Min(x, k)"):
        assert_told_apart(text, "Identity(x)", wrong, k=np.int32(100))


def test_a_padding_id_is_among_the_ids():
    text = "(int64[1,9] i) => (y) { e = Gather(w, i) c = Equal(i, pad) m = Where(c, zero, e) y = Neg(?) }"
    assert_told_apart(text, "m", "e", w=(5000,), pad=1234, zero=0.0)


def test_state_is_stepped_from_one_sample():
    x, info = ops.parameter([1, 5], np.float32, name="x"), openvino.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = openvino.PartialShape([1, 5]), openvino.Type.f32, "total"
    variable = openvino.op.util.Variable(info)
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 5), "float32")), variable), x)
    openvino.save_model(
        openvino.Model([ops.result(ops.abs(total))], [ops.assign(total, variable)], [x]), "a.xml", False
    )
    forgetful, sample = model("b", "(float[1,5] x) => (y) { y = Abs(x) }"), {"x": signed((1, 5))}
    assert mconv.check("a.xml", forgetful, inputs=sample).verdict == "different"
    assert mconv.check("a.xml", "a.xml", inputs=sample).verdict == "equivalent"
    assert mconv.convert("a.xml", "c.onnx", inputs=sample).check.samples == 3


@pytest.mark.parametrize(
    ("text", "sample"),
    [
        ("(float[1,7] x) => (y) { y = MatMul(x, w) }", signed((1, 7))),
        ("(int64[1] x) => (y) { y = Gather(w, x) }", np.array([4])),
    ],
)
def test_one_sample_that_gives_one_number_is_enough(text, sample):
    assert mconv.convert(model("a", text, w=(7, 1)), "b.xml", inputs={"x": sample}).status == "ok"


def test_given_samples_are_joined_by_others_for_a_branch_that_they_miss():
    samples = {"x": signed((2, 1, 9)), "c": np.array(True)}
    assert_told_apart(branching(", bool c", "", second="?(x)"), "Abs", "Neg", {"inputs": samples})


def test_a_sequence_that_ends_at_the_first_zero_of_its_mask_is_long():
    text = """(float[1,60] x, bool[1,60] k) => (y) { n = Not(k) f = Cast<to=1>(n) s = CumSum(f, one)
        c = Less(s, half) t = ? y = Where(c, t, half) }"""
    assert_told_apart(text, "Identity(x)", "Mul(x, late)", one=1, half=0.5, late=1.0 * (np.arange(60) != 40))


def test_a_lone_label_gets_more_samples():
    text = "(float[1,8] x) => (y) { s = MatMul(x, w) t = ? y = ArgMax<axis=1>(t) }"
    passed, _ = assert_told_apart(text, "Identity(s)", "Mul(s, gains)", w=(8, 12), gains=np.linspace(1, 1.3, 12))
    assert passed.samples == 2 + 4 * 16 + 3


def test_elements_in_which_the_source_overflows_are_not_compared():
    naive = model("a", "(float[2,9] x) => (y) { e = Exp(x) s = Add(e, one) y = Log(s) }", one=1.0)
    stable = model("b", "(float[2,9] x) => (y) { y = Softplus(x) }")
    check = mconv.check(naive, stable)
    assert check.verdict == "equivalent" and "where the source is NaN or infinite" in check.not_exercised[0]
    assert mconv.check(stable, naive).verdict == "different"


def test_infinities_that_belong_to_an_output_excuse_nothing():
    text = "(float[2,3] x) => (y) { a = ? y = Add(a, mask) }"
    assert_told_apart(text, "Identity(x)", "Min(x, six)", six=6.0, mask=[0, -np.inf, 0])


def test_no_size_is_tried_at_which_ncnn_pools_nothing_but_padding(tmp_path):
    source = write_graph(tmp_path / "a.param", ["Input x 0 1 x 0=9 1=9 2=3", "Pooling p 1 1 x y 1=3 2=2"])
    conversion = mconv.convert(source, to="onnx")
    assert list(conversion.inputs[0].bounds.values()) == [(3, None), (3, None)]
    assert min(shapes["x"][2:] for shapes in conversion.check.input_shapes) == (3, 3)
