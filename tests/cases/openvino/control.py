"""Control flow."""

import numpy as np
import openvino as ov
from openvino import opset16 as ops

from cases.openvino.recurrent import LSTM, cell_settings, gate_weights
from cases.openvino.table import TOKENS, case
from helpers.ir_models import const, make, parameter, weights


def iterator(x, hidden, cell, stride):
    item, last_hidden, last_cell = parameter((1, 1, 6)), parameter((1, 4)), parameter((1, 4))
    step = make(
        4, "LSTMCell", ops.squeeze(item, const(1)), last_hidden, last_cell, *gate_weights(4, 4), **cell_settings(*LSTM)
    )
    results = [ops.result(port).output(0) for port in (*step.outputs(), ops.unsqueeze(step.output(0), const(1)))]
    node, bounds = ops.tensor_iterator(), (0, 1, 1, -1, 1) if stride > 0 else (-1, -1, 1, 0, 1)
    node.set_function(ov.Model([port.get_node() for port in results], [item, last_hidden, last_cell]))
    node.set_sliced_input(item, x.output(0), *bounds)
    node.set_merged_input(last_hidden, hidden.output(0), results[0])
    node.set_merged_input(last_cell, cell.output(0), results[1])
    return [node.get_concatenated_slices(results[2], *bounds), node.get_iter_value(results[1], -1)]


def counted_loop(x, trips, stops_early):
    step, total, addend = parameter((), "int64"), parameter((2, 3)), parameter((2, 3))
    added = ops.add(ops.multiply(total, const(0.5)), ops.multiply(ops.abs(addend), ops.convert(step, "f32")))
    goes_on = ops.less(ops.reduce_max(added, const([0, 1])), const(6.0)) if stops_early else const(True)
    results = [ops.result(node) for node in (goes_on, added, ops.unsqueeze(ops.negative(added), const(0)))]
    node = ops.loop(trips, const(True))
    node.set_function(ov.Model(results, [step, total, addend]))
    node.set_special_body_ports([0, 0])
    node.set_merged_input(total, x.output(0), results[1].output(0))
    node.set_invariant_input(addend, x.output(0))
    return [
        node.get_iter_value(results[1].output(0), -1),
        node.get_concatenated_slices(results[2].output(0), 0, 1, 1, -1, 0),
    ]


def branch(condition, x, other_shape=False):
    first, second = parameter([-1] * 3), parameter([-1] * 3)
    results = (
        ops.result(ops.relu(first)),
        ops.result(ops.concat([second, second], 1) if other_shape else ops.multiply(second, weights(6))),
    )
    node = ops.if_op(condition)
    node.set_then_body(ov.Model([results[0]], [first]))
    node.set_else_body(ov.Model([results[1]], [second]))
    node.set_input(x.output(0), first, second)
    return node.set_output(*results)


for stride in (1, -1):
    case(
        f"TensorIterator {stride}", lambda *inputs, stride=stride: iterator(*inputs, stride), (1, 5, 6), (1, 4), (1, 4)
    )
case("Loop", lambda x: counted_loop(x, const(4), False), (2, 3))
case("Loop with a fed count", lambda x, trips: counted_loop(x, trips, False), (2, 3), np.int64(3), ncnn=False)
case("Loop with a condition", lambda x: counted_loop(x, const(-1), True), (2, 3), ncnn=False)
for truth in (True, False):
    case(f"If {truth}", branch, np.bool_(truth), TOKENS)
    case(
        f"If {truth} with two shapes",
        lambda condition, x: branch(condition, x, True),
        np.bool_(truth),
        TOKENS,
        ncnn=False,
    )
    case(f"If always {truth}", lambda x, truth=truth: branch(const(truth), x), TOKENS)
