"""Exports a PyTorch file as ONNX whose nodes have the names of the module's layers. It runs in a child process."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mconv.converters.torch.examples import examples_for
from mconv.converters.torch.reader import EXPORTED
from mconv.errors import ModelError
from mconv.files.torch_files import TorchModel
from mconv.ir.description import PORTS_KEY
from mconv.results.conversions import Obstacle
from mconv.support.child_calls import reason_of
from mconv.support.selection import StatedShape

_OPSET = 20  # the latest that both exporters write
_LEAST_DYNAMIC_SIZE = 2  # torch.export takes that of any size, although the program also runs on 1


def export(path: Path, folder: Path, shapes: Mapping[str, StatedShape], samples: Mapping[str, Any]) -> None:
    model = TorchModel(path)
    examples, dynamic_axes = ([], {}) if model.program else examples_for(model, path, shapes, samples)
    try:
        if model.program:
            _export_program(model, folder / EXPORTED)
        else:
            ports = {"input_names": model.input_names, "output_names": [*model(examples)], "dynamic_axes": dynamic_axes}
            _return_tuple(model.module.graph)
            torch.onnx.export(
                model.module, tuple(examples), str(folder / EXPORTED), dynamo=False, opset_version=_OPSET, **ports
            )
    except Exception as error:
        raise _refusal(model, path, error) from None


def _return_tuple(graph: Any) -> None:
    """The exporter of TorchScript takes no dict, which the models of the transformers library return."""
    if (last := next(graph.outputs()).node()).kind() == "prim::DictConstruct":
        values = [*last.inputs()][1::2]
        joined = graph.create("prim::TupleConstruct", values).insertAfter(last).output()
        last.output().replaceAllUsesWith(joined.setType(torch.TupleType([value.type() for value in values])))
        last.destroy()


def _export_program(model: TorchModel, path: Path) -> None:
    ports = {"input_names": model.input_names, "output_names": [*model.stated_outputs()]}
    exported = torch.onnx.export(model.program, opset_version=_OPSET, optimize=False, verbose=False, **ports)
    graph = exported.model.graph
    for node in graph:
        if scopes := ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")):
            node.name = "/".join(filter(None, scopes[-2:]))
    graph.metadata_props.clear()
    uses = Counter(str(size) for example in model.examples() for size in example.shape)
    bounds = {}
    for value, example in zip(graph.inputs, model.examples()):
        bounds[value.name] = {"bounds": [_bounds(model.program, size) for size in example.shape]}
        value.shape = type(value.shape)(
            [size if isinstance(size, int) else None if uses[str(size)] == 1 else str(size) for size in example.shape]
        )
    exported.model.metadata_props[PORTS_KEY] = json.dumps(bounds)
    exported.save(path, external_data=True)


def _bounds(program: Any, size: Any) -> str:
    if isinstance(size, int) or not (limits := program.range_constraints.get(size.node.expr)):
        return ""
    low = limits.lower if limits.lower > _LEAST_DYNAMIC_SIZE else 1
    return f"{low}..{limits.upper if limits.upper < 2**31 else ''}"


def _refusal(model: TorchModel, path: Path, error: BaseException) -> ModelError:
    reason, said = reason_of(error), str(error)
    while error.__cause__:
        error = error.__cause__
        said = str(error) + said
    named = re.search(r"target=torch\.ops\.\w+\.(\w+)|operator '?(\w+::\w+)", said)
    layers = _layers_with(model, named[1] or named[2]) if named else []
    obstacles = [Obstacle(f'layer "{name}" ({kind})', "PyTorch cannot export this op") for name, kind in layers]
    message = f"PyTorch cannot export {path.name}" + ("" if obstacles else f": {reason}")
    return ModelError(message, "replace that op in the module, or export only the part before it", obstacles)


def _layers_with(model: TorchModel, op: str) -> Sequence[tuple[str, str]]:
    """The layers of the module that use an op, each with the op's name."""
    if not model.program:
        graph = model.module.inlined_graph  # its nodes last only as long as it does
        nodes = graph.findAllNodes(op)
        return [(re.sub(r"\(\w*\)", "", node.getModuleHierarchy()) or "forward", op) for node in nodes]
    nodes = [
        node for node in model.program.graph.nodes if f".{op}." in str(node.target)
    ]  # the exporter may have renamed the rest
    scopes = [[name for name, _ in node.meta.get("nn_module_stack", {}).values()] for node in nodes]
    return [("/".join(filter(None, [*own[-1:], node.name])), op) for own, node in zip(scopes, nodes)]
