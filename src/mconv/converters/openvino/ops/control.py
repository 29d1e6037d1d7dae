"""Loops, branches and state."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mconv.converters.openvino import elements
from mconv.converters.openvino.importer import Importer, reads
from mconv.converters.openvino.serializing import PendingLayer
from mconv.converters.openvino.writer import OpenVinoWriter, writes
from mconv.converters.openvino.xml import Body, Element, Layer
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import with_axis
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value
from mconv.ir.ops.control import branch, loop, trip_count

_UNROLLED = "ncnn: a fixed number of steps, which are written out"


def _inner(rule: Element) -> str:
    return rule.get("internal_layer_id", "")


def _outer(layer: Layer, rule: Element, inputs: Sequence[Value]) -> Value:
    return inputs[layer.input_ids.index(rule.get("external_port_id", ""))]


def _by_output(layer: Layer, rules: Sequence[Element]) -> list[Element | None]:
    """The rule for each output. Old files number the outputs from 0, new ones by their port."""
    by_id = {rule.get("external_port_id"): rule for rule in rules}
    uses_ports = by_id.keys() <= {port.id for port in layer.outputs}
    return [by_id.get(port.id if uses_ports else str(index)) for index, port in enumerate(layer.outputs)]


def _pieces(b: Importer, rule: Element, x: Value) -> Value:
    """The parts that the steps get, stacked along a new first axis."""
    axis, stride = b.axis(x, int(rule.get("axis", ""))), int(rule.get("stride", "1"))
    start, end = (
        bound + (x.shape[axis] + 1) * (bound < 0) for bound in (int(rule.get("start", "0")), int(rule.get("end", "-1")))
    )
    if int(rule.get("part_size", abs(stride))) != abs(stride):
        raise Unsupported("the parts that it takes from an input overlap or leave gaps")
    x = b.slice(x, axis, *((start, end) if stride > 0 else (end, start)))
    stack = b.move_axis(b.reshape(x, with_axis(x.shape, axis, -1, abs(stride))), axis, 0)
    return stack if stride > 0 else b.flip(stack, 0)


def _joined(b: Importer, rule: Element, stack: Value) -> Value:
    if rule.get("axis") is None:
        return b.take(stack, 0, stack.shape[0] - 1)
    axis = int(rule.get("axis", "")) % (stack.rank - 1)
    stack = b.move_axis(stack if int(rule.get("stride", "1")) > 0 else b.flip(stack, 0), 0, axis)
    return b.reshape(stack, (*stack.shape[:axis], stack.shape[axis] * stack.shape[axis + 1], *stack.shape[axis + 2 :]))


@reads("TensorIterator", "Loop", limits=_UNROLLED)
def read_loop(b: Importer, layer: Layer, *inputs: Value) -> list[Value]:
    body, rules = layer.body("body"), layer.element.findall("port_map/*")
    special = {rule.get("purpose"): _inner(rule) for rule in rules if rule.get("purpose")}
    feeding = [rule for rule in rules if rule.tag == "input" and not rule.get("purpose")]
    back = {edge.get("to-layer", ""): edge.get("from-layer", "") for edge in layer.element.iterfind("back_edges/edge")}
    sliced = {
        _inner(rule): _pieces(b, rule, _outer(layer, rule, inputs)) for rule in feeding if rule.get("axis") is not None
    }
    whole = {_inner(rule): _outer(layer, rule, inputs) for rule in feeding if rule.get("axis") is None}
    carried = {key: value for key, value in whole.items() if key in back}
    shared = {key: value for key, value in whole.items() if key not in back} | sliced
    leaving = _by_output(layer, [rule for rule in rules if rule.tag == "output" and not rule.get("purpose")])
    last_of = {back[key]: index for index, key in enumerate(carried)}
    collected = [
        rule for rule in leaving if rule is not None and (rule.get("axis") is not None or _inner(rule) not in last_of)
    ]

    def build(values: list[Value]) -> list[Value]:
        step, *rest = values
        arguments = dict(zip([*carried, *shared], rest))
        arguments |= {key: b.gather(arguments[key], step, 0) for key in sliced}
        if key := special.get("current_iteration"):
            counter = body.by_id[key]
            arguments[key] = b.reshape(
                b.cast(step, elements.element_type(counter, "element_type")), counter.ints("shape")
            )
        results = b.lower_body(body, arguments)
        goes_on = (
            b.reshape(results[special["execution_condition"]], ())
            if "execution_condition" in special
            else b.const(True)
        )
        return [goes_on, *(results[back[key]] for key in carried), *(results[_inner(rule)] for rule in collected)]

    trips, condition = (trip_count(b, inputs[0]), b.reshape(inputs[1], ())) if layer.kind == "loop" else (None, None)
    for stack in sliced.values():
        trips = stack.shape[0] if trips is None else dims.minimum(trips, stack.shape[0])
    results = loop(b, trips, condition, list(carried.values()), list(shared.values()), build)
    stacks = dict(zip(collected, results[len(carried) :]))
    return [
        _joined(b, rule, stacks[rule]) if rule in stacks else results[last_of[_inner(rule)]]
        for rule in _all_given(leaving)
    ]


def _all_given(rules: Sequence[Element | None]) -> list[Element]:
    if any(rule is None for rule in rules):
        raise Unsupported("its port map does not cover all its outputs")
    return [rule for rule in rules if rule is not None]


@reads("If", limits="ncnn: branches with results of one shape, which are both computed")
def read_if(b: Importer, layer: Layer, condition: Value, *others: Value) -> list[Value]:
    inputs = [condition, *others]

    def build(side: str, values: Sequence[Value]) -> list[Value]:
        body: Body = layer.body(f"{side}_body")
        results = b.lower_body(
            body,
            {_inner(rule): _outer(layer, rule, values) for rule in layer.element.iterfind(f"{side}_port_map/input")},
        )
        return [
            results[_inner(rule)]
            for rule in _all_given(_by_output(layer, layer.element.findall(f"{side}_port_map/output")))
        ]

    if condition.const is not None:
        return build("then" if condition.splat_value() else "else", inputs)
    return branch(b, condition, inputs, [partial(build, side) for side in ("then", "else")])


def _is_zero(value: Value) -> bool:
    while value.const is None and (step := value.produced_by(ops.Expand, ops.Reshape, ops.Cast, ops.Tile)):
        value = step.x
    return value.const is not None and not np.any(value.array())


@reads("ReadValue", limits="ncnn: a state of fixed size")
def read_value(b: Importer, layer: Layer, initial: Value | None = None) -> Value:
    """The state becomes an input, which starts as zeros."""
    variable = layer.string("variable_id")
    if b.graph is not b.main:
        raise Unsupported("it keeps state inside a loop or a branch")
    stated = [size.strip() for size in layer.string("variable_shape", "").strip("[]").split(",") if size.strip(". ")]
    if initial is None:
        if not all(map(str.isdigit, stated)):
            raise Unsupported("it has neither a fixed shape nor an initial value")
        initial = b.full([*map(int, stated)], 0, computed_as(elements.element_type(layer, "variable_type", "f32")))
    # An axis that starts empty grows from call to call.
    growing = dims.substitute(dims.symbol(f"past{len(b.states)}", low=0), b.known_sizes)
    state = b.states.setdefault(
        variable, Value(tuple(growing if size == 0 else size for size in initial.shape), initial.dtype, variable)
    )
    if _is_zero(initial) or 0 in initial.shape:
        return state
    started = b.states.setdefault("", Value((1,), "float32", "started"))
    b.next_states[""] = b.const([1], "float32")
    return b.where(b.cast(b.reshape(started, ()), "bool"), state, initial)


@reads("Assign")
def read_assign(b: Importer, layer: Layer, value: Value) -> Value:
    b.next_states[layer.string("variable_id")] = value
    return value


# Writing


def _input_rule(section: str, port: int, parameter: PendingLayer) -> tuple[str, str, dict[str, Any]]:
    return section, "input", {"external_port_id": port, "internal_layer_id": parameter}


@writes(ops.Loop)
def write_loop(w: OpenVinoWriter, node: ops.Loop) -> list[Value]:
    arguments = [*map(w.get, node.inputs[1:])]
    inputs = [w.scalar(-1 if node.trips is None else node.trips), w.get(node.inputs[0] or w.b.const(True)), *arguments]
    with w.nested() as body:
        counter, *parameters = map(w.parameter, node.body.inputs)
        goes_on, *results = w.write_body(node.body)
        # What is collected gains the axis along which the steps are joined.
        results[node.carried :] = [
            w.layer("Unsqueeze", [item, w.numbers([0])], [((1, *item.shape), item.dtype)]).outputs[0]
            for item in results[node.carried :]
        ]
        condition, *exits = map(w.result, [goes_on, *results])
    layer = w.layer("Loop", inputs, [(value.shape, value.dtype) for value in node.outputs])
    layer.bodies["body"] = body
    layer.rules = [_input_rule("port_map", port, parameter) for port, parameter in enumerate(parameters, 2)]
    layer.rules.append(
        ("port_map", "input", {"external_port_id": -1, "internal_layer_id": counter, "purpose": "current_iteration"})
    )
    for index, result in enumerate(exits):
        joining = {"axis": 0, "start": 0, "end": -1, "stride": 1, "part_size": 1} if index >= node.carried else {}
        layer.rules.append(
            ("port_map", "output", {"external_port_id": len(inputs) + index, "internal_layer_id": result, **joining})
        )
    layer.rules.append(
        (
            "port_map",
            "output",
            {"external_port_id": -1, "internal_layer_id": condition, "purpose": "execution_condition"},
        )
    )
    layer.rules += [
        ("back_edges", "edge", {"from-layer": result, "to-layer": parameter})
        for result, parameter in zip(exits[: node.carried], parameters)
    ]
    return w.values_of(layer)


@writes(ops.If)
def write_if(w: OpenVinoWriter, node: ops.If) -> list[Value]:
    layer = w.layer("If", node.inputs, [(value.shape, value.dtype) for value in node.outputs])
    for side, graph in (("then", node.then_body), ("else", node.else_body)):
        with w.nested() as layer.bodies[f"{side}_body"]:
            layer.rules += [
                _input_rule(f"{side}_port_map", port, w.parameter(value)) for port, value in enumerate(graph.inputs, 1)
            ]
            for port, held in enumerate(w.write_body(graph), len(node.inputs)):
                layer.rules.append(
                    (f"{side}_port_map", "output", {"external_port_id": port, "internal_layer_id": w.result(held)})
                )
    return w.values_of(layer)
