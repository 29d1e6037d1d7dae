"""Finds the models and assets that a descriptor names, and compares its tensors with the real ones."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from mconv.converters import file_names
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.pipeline import read_pipeline
from mconv.converters.pipeline.tokens import model_stem
from mconv.converters.registry import BY_SUFFIX, GRAPH_SUFFIXES
from mconv.errors import ModelError, UsageError
from mconv.ir.pipeline import Stage
from mconv.results.conversions import Obstacle
from mconv.support import files
from mconv.support.files import PathLike
from mconv.support.selection import Selection, require_name
from mconv.support.wording import alternatives, counted

# Files by the name of a model, or strings such as "encoder=models/vae.onnx".
Bindings: TypeAlias = Mapping[str, PathLike] | Sequence[str]
ASSET_FOLDER = "assets"


@dataclass(frozen=True)
class Interface:
    inputs: list[str]
    outputs: list[str]
    tensors: Collection[str]


class ResolvedPipeline:
    """A pipeline whose stages know their files."""

    def __init__(self, source: PathLike, models: PathLike | None, bind: Bindings) -> None:
        self.path = Path(source)
        self.folder = self.path.parent if models is None else Path(models)
        if models is not None and not self.folder.is_dir():
            raise ModelError(f"{self.folder} is no folder", "name the folder that holds the models")
        self.bound = _bindings(bind)
        self.problems: dict[Path, str] = {}
        self._interfaces: dict[Path, Interface | None] = {}
        self._notes: dict[str, None] = {}
        self.pipeline = read_pipeline(
            self.path, lambda model: found.tensors if (found := self.interface(self._find(model))) else ()
        )
        for name in self.bound:
            require_name(
                name, {key for stage in self.pipeline.stages for key in _keys(stage.model)}, "model", "pipeline"
            )
        for stage in self.pipeline.stages:
            stage.path = self._find(stage.model)
            if interface := self.interface(stage.path):
                _split(stage, interface)
        self.pipeline.notes += self._notes

    def _find(self, model: str) -> Path | None:
        if bound := next((self.bound[key] for key in _keys(model) if key in self.bound), None):
            return bound
        names = [model] if model.lower().endswith(GRAPH_SUFFIXES) else []
        for suffix in BY_SUFFIX:
            names += [model_stem(model) + suffix, model_stem(model) + suffix.upper()]
        found = [path for name in names if (path := _inside(self.folder, name))]
        if found and names[0] != model and not all(files.is_same(found[0], other) for other in found):
            note = f"{model} is there in several formats; {found[0].name} is used, and --bind picks another"
            self._notes[note] = None
        return found[0] if found else None

    def interface(self, path: Path | None) -> Interface | None:
        if path and path not in self._interfaces:
            try:
                model = open_reader(path, detect_format(path), Selection(), weightless=True)
                inputs, outputs = ([port.name for port in side] for side in model.stated_ports())
                tensors = {*inputs, *outputs, *(port.name for ports in model.layer_outputs() for port in ports)}
                self._interfaces[path] = Interface(inputs, outputs, tensors)
            except ModelError as error:
                self._interfaces[path], self.problems[path] = None, error.message
        return self._interfaces[path] if path else None

    def lacking(self, stage: Stage) -> list[str]:
        interface = self.interface(stage.path)
        return [name for name in (*stage.inputs, *stage.outputs) if interface and name not in interface.tensors]

    def find_asset(self, name: str) -> Path | None:
        """The weights of a model are not the asset of the same name."""
        weights = [
            file_names.weights_beside(path) for path in self._interfaces if not file_names.is_self_contained(path)
        ]
        places = (
            _inside(folder, entry)
            for folder in (self.path.parent, self.folder)
            for entry in (f"{ASSET_FOLDER}/{name}", name)
        )
        return next(
            (path for path in places if path and not any(files.is_same(path, other) for other in weights)), None
        )

    def require_models(self, stages: Sequence[Stage], way_out: str = "") -> None:
        if missing := list(dict.fromkeys(stage.model for stage in stages if not stage.path)):
            obstacles = [
                Obstacle(model, f"there is no {model_stem(model)}{alternatives(BY_SUFFIX)}") for model in missing
            ]
            message = f"{counted(len(missing), 'model')} of {self.path.name} cannot be found in {self.folder}"
            hint = (
                "name their folder with --models DIR, or each with --bind NAME=FILE; "
                "closed formats such as .vdnn are not read"
            )
            raise ModelError(message, hint + way_out, obstacles)


def _keys(model: str) -> tuple[str, ...]:
    return model, model_stem(model), PurePosixPath(model_stem(model)).name


def _bindings(bind: Bindings) -> dict[str, Path]:
    items = [bind] if isinstance(bind, str) else bind
    pairs = (
        items.items()
        if isinstance(items, Mapping)
        else [(name, path) for name, _, path in (item.partition("=") for item in items)]
    )
    for name, path in pairs:
        if not os.fspath(path):
            raise UsageError(f'--bind "{name}" names no file', "write NAME=FILE")
        if not Path(path).is_file():
            raise ModelError(f"cannot read {path}: there is no such file", "check the path")
    return {name: Path(path) for name, path in pairs}


def _inside(folder: Path, entry: str) -> Path | None:
    path = folder / entry
    if not files.stays_inside(entry) or not os.path.isfile(path):  # noqa: PTH113 (it also takes names that are too long)
        return None
    if not files.lies_in(path, folder):
        raise ModelError(
            f"{path} is a link to a file outside {folder}", "copy the file there, or name a model with --bind"
        )
    return path


def _split(stage: Stage, interface: Interface) -> None:
    """Splits a stage's tensors into inputs and outputs: by the model's names, or else by its number of inputs."""
    tensors = stage.inputs + stage.outputs
    if not stage.split_is_guess:
        return
    if any(name in interface.tensors for name in tensors):
        votes = [_input_vote(name, interface) for name in tensors]
        at = max(range(len(tensors) + 1), key=lambda at: (sum(votes[:at]), -abs(at - len(interface.inputs))))
    elif len(tensors) == len(interface.inputs) + len(interface.outputs):
        at = len(interface.inputs)
    else:
        return
    stage.inputs, stage.outputs, stage.split_is_guess = tensors[:at], tensors[at:], False


def _input_vote(name: str, interface: Interface) -> int:
    """1 for an input of the model, -1 for any other of its tensors, and 0 for a name that it lacks."""
    if name in interface.inputs:
        return 1
    return -1 if name in interface.tensors else 0
