"""Variables whose size changes from call to call."""

import numpy as np
import openvino as ov
import openvino.opset14 as ops
import pytest

import mconv
from helpers.decoders import runner
from helpers.runtimes import assert_close, signed


def appended(state, x):
    return ops.concat([state, x], 1)


def last_five(state, x):
    return ops.slice(appended(state, x), [-5], [2**30], [1], [1])


# The first value, and the next one.
VARIABLES = {
    "grows from two rows of zeros": (lambda x: ops.constant(np.zeros((1, 2, 4), "float32")), appended),
    "grows from a constant": (lambda x: ops.constant(signed((1, 1, 4))), appended),
    "grows from the input": (lambda x: x, lambda state, x: appended(ops.tanh(state), x)),
    "grows to a window": (lambda x: ops.constant(np.zeros((1, 1, 4), "float32")), last_five),
    "is the last input": (ops.negative, lambda state, x: ops.tanh(x)),
    "is the first input": (ops.negative, lambda state, x: state),
}


def write(path, first, update, shape=(1, -1, 4)):
    x, info = ops.parameter(shape, np.float32, name="x"), ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape(shape), ov.Type.f32, "memory"
    variable = ov.op.util.Variable(info)
    state = ops.read_value(first(x), variable)
    y = ops.add(x, ops.reduce_mean(ops.sigmoid(state), [1], True))
    x.output(0).set_names({"x"})
    y.output(0).set_names({"y"})
    ov.save_model(ov.Model([ops.result(y)], [ops.assign(update(state, x), variable)], [x]), path, False)
    return path


@pytest.mark.parametrize("name", VARIABLES)
def test_calls_of_unequal_length(name, tmp_path):
    source = write(tmp_path / "a.xml", *VARIABLES[name])
    call, feeds = runner(source), [{"x": signed((1, length, 4), length)} for length in (3, 1, 4, 2)]
    wanted = [call(feed, ["y"])[0] for feed in feeds]
    for target in ("b.onnx", "n.param"):
        conversion = mconv.convert(source, tmp_path / target, check=False)
        call, (port,) = runner(conversion.files[0], conversion.inputs), conversion.state
        state = np.zeros(port.initial_shape, port.dtype)
        for feed, want in zip(feeds, wanted):
            got, state = call(feed | {port.input: state}, ["y", port.output])
            assert_close(np.array(got), want)


@pytest.mark.parametrize(("name", "length"), [("grows from two rows of zeros", 2), ("is the last input", 1)])
def test_the_check_carries_a_state_that_does_not_start_empty(name, length, tmp_path):
    source = write(tmp_path / "a.xml", *VARIABLES[name])
    conversion = mconv.convert(source, tmp_path / "b.onnx")
    assert (conversion.status, conversion.state[0].initial_shape) == ("ok", (1, length, 4))


def test_a_state_that_grows_along_two_axes_is_refused(tmp_path):
    def padded(state, x):
        return ops.pad(state, [0, 1, 1], [0, 0, 0], "edge")

    source = write(tmp_path / "a.xml", lambda x: ops.constant(signed((1, 1, 1))), padded, (1, -1, -1))
    with pytest.raises(mconv.ModelError, match="along several axes"):
        mconv.convert(source, tmp_path / "b.onnx")
