"""Loops, branches and state."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from mconv.converters.openvino import elements, quirks
from mconv.converters.openvino.importer import Importer, reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.serializing import PendingLayer
from mconv.converters.openvino.xml import Body, Element, Layer
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.ir.ops.control import branch

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_MAX_STEPS = 2**31 - 1
_UNROLLED = "ncnn: a fixed number of iterations, which are unrolled"


def _internal_id(mapping: Element) -> str:
    return mapping.get("internal_layer_id", "")


def _external_input(layer: Layer, mapping: Element, inputs: Sequence[Value]) -> Value:
    return inputs[layer.input_ids.index(mapping.get("external_port_id", ""))]


def _output_mappings(layer: Layer, mappings: Sequence[Element]) -> list[Element | None]:
    """The mapping of each output. Old files number the outputs from 0, new ones by their port."""
    by_id = {mapping.get("external_port_id"): mapping for mapping in mappings}
    uses_ports = by_id.keys() <= {port.id for port in layer.outputs}
    return [by_id.get(port.id if uses_ports else str(index)) for index, port in enumerate(layer.outputs)]


def _sliced_input(b: Importer, mapping: Element, x: Value) -> Value:
    """The parts that the iterations get, stacked along a new first axis."""
    axis, stride = b.axis(x, int(mapping.get("axis", ""))), int(mapping.get("stride", "1"))
    bounds = int(mapping.get("start", "0")), int(mapping.get("end", "-1"))
    start, end = (bound + x.shape[axis] + 1 if bound < 0 else bound for bound in bounds)
    if int(mapping.get("part_size", abs(stride))) != abs(stride):
        raise Unsupported("the parts that it takes from an input overlap or leave gaps")
    if stride <= 0:
        start, end = end, start
    x = b.slice(x, axis, start, end)
    stack = b.move_axis(b.reshape(x, with_axis(x.shape, axis, -1, abs(stride))), axis, 0)
    return stack if stride > 0 else b.flip(stack, 0)


def _collected_output(b: Importer, mapping: Element, stack: Value) -> Value:
    if mapping.get("axis") is None:
        return b.take(stack, 0, stack.shape[0] - 1)
    axis = int(mapping.get("axis", "")) % (stack.rank - 1)
    stack = b.move_axis(stack if int(mapping.get("stride", "1")) > 0 else b.flip(stack, 0), 0, axis)
    return b.reshape(stack, (*stack.shape[:axis], stack.shape[axis] * stack.shape[axis + 1], *stack.shape[axis + 2 :]))


@reads("TensorIterator", "Loop", limits=_UNROLLED)
def read_loop(b: Importer, layer: Layer, *inputs: Value) -> list[Value]:
    from mconv.passes.loops.building import loop, trip_count  # slow to import, and few models need it

    body, mappings = layer.body("body"), layer.element.findall("port_map/*")
    by_purpose = {mapping.get("purpose"): _internal_id(mapping) for mapping in mappings if mapping.get("purpose")}
    input_mappings = [mapping for mapping in mappings if mapping.tag == "input" and not mapping.get("purpose")]
    back_edges = {
        edge.get("to-layer", ""): edge.get("from-layer", "") for edge in layer.element.iterfind("back_edges/edge")
    }
    sliced = {
        _internal_id(mapping): _sliced_input(b, mapping, _external_input(layer, mapping, inputs))
        for mapping in input_mappings
        if mapping.get("axis") is not None
    }
    unsliced = {
        _internal_id(mapping): _external_input(layer, mapping, inputs)
        for mapping in input_mappings
        if mapping.get("axis") is None
    }
    carried = {key: value for key, value in unsliced.items() if key in back_edges}
    shared = {key: value for key, value in unsliced.items() if key not in back_edges} | sliced
    output_mappings = _output_mappings(
        layer, [mapping for mapping in mappings if mapping.tag == "output" and not mapping.get("purpose")]
    )
    carried_index = {back_edges[key]: index for index, key in enumerate(carried)}
    collected = [
        mapping
        for mapping in output_mappings
        if mapping is not None and (mapping.get("axis") is not None or _internal_id(mapping) not in carried_index)
    ]

    def build(values: list[Value]) -> list[Value]:
        iteration, *rest = values
        arguments = dict(zip([*carried, *shared], rest))
        arguments |= {key: b.gather(arguments[key], iteration, 0) for key in sliced}
        if key := by_purpose.get("current_iteration"):
            counter = body.by_id[key]
            arguments[key] = b.reshape(
                b.cast(iteration, elements.element_type(counter, "element_type")), counter.ints("shape")
            )
        results = b.import_body(body, arguments)
        if "execution_condition" in by_purpose:
            keep_going = b.reshape(results[by_purpose["execution_condition"]], ())
        else:
            keep_going = b.const(True)
        return [
            keep_going,
            *(results[back_edges[key]] for key in carried),
            *(results[_internal_id(mapping)] for mapping in collected),
        ]

    trips, condition = None, None
    if layer.kind == "loop":
        trips, condition = trip_count(b, inputs[0]), b.reshape(inputs[1], ())
    for stack in sliced.values():
        trips = stack.shape[0] if trips is None else dims.minimum(trips, stack.shape[0])
    results = loop(b, trips, condition, list(carried.values()), list(shared.values()), build)
    stacks = dict(zip(collected, results[len(carried) :]))
    return [
        _collected_output(b, mapping, stacks[mapping])
        if mapping in stacks
        else results[carried_index[_internal_id(mapping)]]
        for mapping in _all_given(output_mappings)
    ]


def _all_given(mappings: Sequence[Element | None]) -> list[Element]:
    if any(mapping is None for mapping in mappings):
        raise Unsupported("its port map does not cover all its outputs")
    return [mapping for mapping in mappings if mapping is not None]


@reads("If", limits="ncnn: branches with results of one shape, which are both computed")
def read_if(b: Importer, layer: Layer, condition: Value, *others: Value) -> list[Value]:
    inputs = [condition, *others]

    def build(side: str, values: Sequence[Value]) -> list[Value]:
        body: Body = layer.body(f"{side}_body")
        results = b.import_body(
            body,
            {
                _internal_id(mapping): _external_input(layer, mapping, values)
                for mapping in layer.element.iterfind(f"{side}_port_map/input")
            },
        )
        return [
            results[_internal_id(mapping)]
            for mapping in _all_given(_output_mappings(layer, layer.element.findall(f"{side}_port_map/output")))
        ]

    if condition.const is not None:
        return build("then" if condition.splat_value() else "else", inputs)
    return branch(b, condition, inputs, [partial(build, side) for side in ("then", "else")])


# Writing


def _map_port(layer: PendingLayer, section: str, side: str, port: int, inner: PendingLayer, **attrs: Any) -> None:
    layer.mappings.append((section, side, {"external_port_id": port, "internal_layer_id": inner, **attrs}))


@writes(ops.Loop)
def write_loop(w: OpenVinoWriter, node: ops.Loop) -> list[Value]:
    arguments = [*map(w.get, node.arguments)]
    inputs = [w.scalar(-1 if node.trips is None else node.trips), w.get(node.condition or w.b.const(True)), *arguments]
    with w.nested() as body:
        counter, *parameters = map(w.parameter, node.body.inputs)
        keep_going, *results = w.write_body(node.body)
        # What is collected gains the axis along which the iterations are joined.
        results[node.carried :] = [
            w.layer("Unsqueeze", [item, w.numbers([0])], [((1, *item.shape), item.dtype)]).outputs[0]
            for item in results[node.carried :]
        ]
        condition, *outputs = map(w.result, [keep_going, *results])
    layer = w.layer("Loop", inputs, [(value.shape, value.dtype) for value in node.outputs])
    layer.bodies["body"] = body
    for port, parameter in enumerate(parameters, 2):
        _map_port(layer, "port_map", "input", port, parameter)
    _map_port(layer, "port_map", "input", -1, counter, purpose="current_iteration")
    for index, result in enumerate(outputs):
        joining = {"axis": 0, "start": 0, "end": -1, "stride": 1, "part_size": 1} if index >= node.carried else {}
        _map_port(layer, "port_map", "output", len(inputs) + index, result, **joining)
    _map_port(layer, "port_map", "output", -1, condition, purpose="execution_condition")
    layer.mappings += [
        ("back_edges", "edge", {"from-layer": result, "to-layer": parameter})
        for result, parameter in zip(outputs[: node.carried], parameters)
    ]
    values = w.values_of(layer)
    may_be_idle = node.condition is not None or (node.trips is not None and not dims.at_most(1, node.trips))
    if may_be_idle and w.profile.has(quirks.IDLE_LOOP_IS_STALE):
        values[node.carried :] = [_empty_if_idle(w, node, stack) for stack in values[node.carried :]]
    return values


def _empty_if_idle(w: OpenVinoWriter, node: ops.Loop, stack: Value) -> Value:
    b = w.b
    limit = b.sizes([_MAX_STEPS if node.trips is None else node.trips])
    limit = b.mul(limit, b.cast(node.condition, "int64")) if node.condition else limit
    return w.emit(
        "Slice", [stack, w.numbers([0]), limit, w.numbers([1]), w.numbers([0])], [(stack.shape, stack.dtype)]
    )[0]


@writes(ops.If)
def write_if(w: OpenVinoWriter, node: ops.If) -> list[Value]:
    layer = w.layer("If", node.inputs, [(value.shape, value.dtype) for value in node.outputs])
    for side, graph in (("then", node.then_body), ("else", node.else_body)):
        with w.nested() as layer.bodies[f"{side}_body"]:
            for port, value in enumerate(graph.inputs, 1):
                _map_port(layer, f"{side}_port_map", "input", port, w.parameter(value))
            for port, tensor in enumerate(w.write_body(graph), len(node.inputs)):
                _map_port(layer, f"{side}_port_map", "output", port, w.result(tensor))
    results = w.values_of(layer)
    for at, value in enumerate(node.outputs):
        is_read = value.use_count > sum(output.value is value for output in w.graph.outputs)
        if is_read and not dims.is_static(value.shape) and w.profile.has(quirks.BRANCH_RESULT_GETS_LOST):
            # The plugin keeps what a layer takes whose shape it must wait for, as it does for this copy.
            tensor = w.get(results[at])
            inputs = [tensor, w.size_op("Shape", tensor)]
            (results[at],) = w.emit("Broadcast", inputs, [(value.shape, value.dtype)], mode="numpy")
    return results
