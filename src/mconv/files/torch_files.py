"""Loads a PyTorch file, which may run code in it. Only child processes import this module."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as trees


class TorchModel:
    """An exported `program`, or else a TorchScript module. `input_names` are those of the tensors that it takes."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            is_script = any(name.endswith("/constants.pkl") and name.count("/") == 1 for name in archive.namelist())
        self.program: Any = None
        with path.open("rb") as file:  # given a name, PyTorch would go by its suffix
            if is_script:
                self.module = torch.jit.load(file, map_location="cpu").eval()
            else:
                self.program = move_to_device_pass(torch.export.load(file), "cpu")
                self.module = self.program.module()
        if self.program:
            specs = self.program.graph_signature.input_specs
            self._arguments = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
            self.input_names = [each.name for each in self._arguments if not hasattr(each, "value")]
        else:
            self._arguments = self.module.forward.schema.arguments[1:]
            self.input_names = [each.name for each in self._arguments if not each.has_default_value()]

    def examples(self) -> list[Any]:
        """Of an exported program: tensors without values, in the shapes and types of its inputs."""
        nodes = {node.name: node for node in self.program.graph.nodes}
        return [nodes[name].meta["val"] for name in self.input_names]

    def __call__(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Its outputs, by their names."""
        arguments, keywords = tensors, {}
        if self.program:  # which has fixed its arguments that are no tensors
            given = iter(tensors)
            leaves = [each.value if hasattr(each, "value") else next(given) for each in self._arguments]
            arguments, keywords = trees.tree_unflatten(leaves, self.program.call_spec.in_spec)
        with torch.no_grad():
            return self._named(self.module(*arguments, **keywords))

    def stated_outputs(self) -> dict[str, Any]:
        """Of an exported program: tensors without values."""
        specs, results = self.program.graph_signature.output_specs, self.program.graph.output_node().args[0]
        own = [result for spec, result in zip(specs, results) if spec.kind.name == "USER_OUTPUT"]
        leaves = [each.meta["val"] if hasattr(each, "meta") else each for each in own]
        return self._named(trees.tree_unflatten(leaves, self.program.call_spec.out_spec))

    def _named(self, result: Any) -> dict[str, Any]:
        """A tensor has the name of its key or its field, and else a number."""
        found: dict[str, Any] = {}
        for path, leaf in trees.tree_flatten_with_path(result)[0]:
            if isinstance(leaf, torch.Tensor):
                parts = [
                    str(getattr(key, "key", None) or getattr(key, "name", None) or getattr(key, "idx", 0))
                    for key in path
                ]
                name = "_".join(parts if parts and not parts[0].isdigit() else ["output", *parts])
                while name in found or name in self.input_names:
                    name += "_out"
                found[name] = leaf
        return found
