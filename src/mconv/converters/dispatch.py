"""Makes the reader or the writer of a format. Its code is imported only then."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from mconv.converters.file_names import weights_of
from mconv.converters.port_limits import limit_ports, unlimited_inputs
from mconv.converters.profile import Findings, Profile
from mconv.converters.reader import Reader
from mconv.converters.registry import TARGETS, Form, Format
from mconv.converters.writer import Writer
from mconv.errors import ModelError, UsageError
from mconv.ir.graph import Graph
from mconv.passes.driver import after_reading, run_passes
from mconv.support.notes import collected_notes
from mconv.support.selection import Selection

if TYPE_CHECKING:
    from mconv.converters.cutter import Cutter


def missing_extra(source_format: Format) -> ModelError | None:
    if all(map(find_spec, source_format.packages)):
        return None
    command = f"pip install {' '.join(source_format.packages.values())}"
    return ModelError(f"reading {source_format.name} needs mconv's extra `{source_format.key}`", f"run `{command}`")


def open_reader(path: Path, source_format: Format, selection: Selection, weightless: bool = False) -> Reader:
    if error := missing_extra(source_format):
        raise error
    make_reader = resolve_name(source_format.reader)
    if source_format.weights_suffix:
        return make_reader(path, weights_of(path, selection), selection, weightless)
    if selection.weights:
        raise UsageError(
            f"{path.name} holds or names its weights itself",
            "leave out --weights, and put any data file beside the model",
        )
    return make_reader(path, selection)


def open_cutter(path: Path, model_format: Format, weights: Path) -> Cutter:
    if model_format.cutter is None:
        raise ModelError(f"mconv cannot cut layers out of {model_format.name} files", "report the whole model")
    return resolve_name(model_format.cutter)(path, weights)


def form_for(model: Reader, profile: Profile) -> Form:
    """What to ask the reader for, on behalf of a target."""
    form, is_same = TARGETS[profile.format].form, model.format == profile.format
    return form._replace(keeps_layers=is_same, release=profile.layers_of, keeps_kernels=profile.precision != "int8")


def read_graph(model: Reader, profile: Profile) -> Graph:
    """The graph on which the passes for this target start."""
    graph = model.read(form_for(model, profile))
    after_reading(graph, f"{model.path.name} for {TARGETS[profile.format].name}")
    return graph


def prepare_writer(graph: Graph, profile: Profile) -> Writer:
    """Runs the target's own passes, which may change the graph, and hands it to the target's writer."""
    target_format, findings = TARGETS[profile.format], Findings()
    unlimited = unlimited_inputs(graph, profile)
    with collected_notes() as notes:
        run_passes(graph, resolve_name(target_format.passes)(profile, findings))
        writer = resolve_name(target_format.writer)(graph, profile, findings)
        if not writer.obstacles:
            limit_ports(writer, unlimited)
    writer.notes[:0] = notes
    return writer


def check_files(path: Path, model_format: Format, weights: Path) -> None:
    """Refuses files that their runtime must not get. It would take the weights of another model in silence."""
    if error := missing_extra(model_format):
        raise error
    if model_format.file_check:
        resolve_name(model_format.file_check)(path)
    else:
        open_reader(path, model_format, Selection(weights=weights if model_format.weights_suffix else None))
