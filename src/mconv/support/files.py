"""Names of model files, and which of them may be written."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from mconv.errors import ModelError, UsageError
from mconv.support import limits, onnx_wire, text
from mconv.support.recognition import detect_format, is_binary_param

SUFFIXES = {"ir": ".xml", "ncnn": ".param", "onnx": ".onnx"}
_CLASH_MARKS = {"ir": ".ov", "ncnn": ".ncnn", "onnx": ".converted"}
_STRIPPED = (".txt", ".bin", ".param", ".proto", ".xml", ".onnx")
_GRAPH_NAME = re.compile(r"\.(param|xml|proto)(\.|$)", re.IGNORECASE)


def stem(path: Path) -> str:
    """The name without the suffixes of a model: "net" for net.param.txt."""
    name = path.name
    for suffix in _STRIPPED:
        if name.lower().endswith(suffix) and len(name) > len(suffix):
            name = name[: -len(suffix)]
    return name


def weights_beside(graph: Path) -> Path:
    """net.bin for net.param.txt too, but net.onnx.bin for net.onnx.param."""
    names = [graph.stem] * (graph.suffix.lower() in (".param", ".xml")) + [stem(graph)]
    paths = [graph.with_name(name + suffix) for name in names for suffix in (".bin", ".BIN", ".Bin")]
    return next((path for path in paths if path != graph and path.exists()), graph.with_name(f"{stem(graph)}.bin"))


def format_of_target(path: Path) -> str:
    for name, suffix in SUFFIXES.items():
        if path.suffix.lower() == suffix:
            return name
    raise UsageError(f"the name {path} does not tell which format to write", "end it in .onnx, .param or .xml")


def companion(graph: Path) -> Path:
    """The file that holds the weights of a graph that we write, if they need one."""
    return graph.with_name(f"{graph.name}.data") if graph.suffix.lower() == ".onnx" else graph.with_suffix(".bin")


def is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def _clash(target: Path, sources: Iterable[Path]) -> Path | None:
    return next((source for source in sources for path in (target, companion(target)) if is_same(path, source)), None)


def default_target(source_files: Sequence[Path], target_format: str) -> Path:
    source = source_files[0]
    plain = source.with_name(stem(source) + SUFFIXES[target_format])
    is_taken = _clash(plain, source_files) or _owner(companion(plain), plain) or _likely_owner(plain, source_files)
    return _marked(plain) if is_taken else plain


def _marked(target: Path) -> Path:
    return target.with_suffix(_CLASH_MARKS[format_of_target(target)] + target.suffix)


def external_data(model: Path) -> list[Path]:
    """The files in which an ONNX model keeps its weights."""
    return [model.parent / name for name in sorted(onnx_wire.data_locations(model)) if stays_inside(name)]


def _files_beside(path: Path) -> list[Path]:
    try:
        return sorted(Path(entry) for entry in os.scandir(path.parent) if os.path.isfile(entry))  # noqa: PTH113
    except OSError:  # a folder may be writable without being readable
        return []


def _format_of(path: Path) -> str | None:
    try:
        return detect_format(path)
    except ModelError:  # pnnx's graph, or a damaged one, has weights all the same
        return "ncnn" if path.suffix.lower() == ".param" else None


def _owner(weights: Path, graph: Path) -> Path | None:
    """The graph in the folder, other than `graph`, that reads the file `weights`."""
    if not weights.is_file():
        return None
    beside = _files_beside(weights)
    links = [path for path in beside if path.is_symlink() and is_same(path, weights)]
    stems = {path.stem.lower() for path in (weights, *links) if path.suffix.lower() == ".bin"}
    for other in beside:
        is_namesake = not stems.isdisjoint([other.stem.lower(), stem(other).lower()])
        if not (is_namesake or ".onnx" in other.name.lower()) or is_same(other, graph) or is_same(other, weights):
            continue
        found = _format_of(other)
        if found == "onnx":
            used = external_data(other)
        elif found and is_namesake:
            used = [weights_beside(other) if weights_beside(other).exists() else weights]
        else:
            continue
        if any(os.path.exists(path) and is_same(path, weights) for path in used):  # noqa: PTH110
            return other
    return None


def _likely_owner(target: Path, source_files: Sequence[Path]) -> Path | None:
    """A graph that lacks weights of its own name, where the weights of `target` are there without their graph."""
    if target.exists() or format_of_target(target) == "onnx" or not companion(target).is_file():
        return None
    for other in _files_beside(target):
        is_source = any(is_same(other, source) for source in source_files)
        if is_source or not _GRAPH_NAME.search(other.name) or weights_beside(other).exists():
            continue
        if _format_of(other) in ("ir", "ncnn"):
            return other
    return None


def require_unowned(paths: Sequence[Path]) -> None:
    """Refuses to write `paths`, a graph and its weights or one other file, over a part of another model."""
    first = paths[0]
    is_graph = first.suffix.lower() in SUFFIXES.values()
    for path in paths[1:] if is_graph else paths:
        other_name = f"choose another name, such as {_marked(first)}" if is_graph else "choose another name"
        if graph := _owner(path, first):
            raise UsageError(
                f"writing {first} would overwrite {path}, the weights of {graph}", f"remove that model, or {other_name}"
            )
        if is_graph and path.is_file() and is_binary_param(text.read_bytes(path, 4)):
            raise UsageError(f"writing {first} would overwrite {path}, which is an ncnn graph", other_name)


def require_free(target: Path, source_files: Sequence[Path]) -> None:
    if source := _clash(target, source_files):
        raise UsageError(
            f"writing {target} would overwrite {source}, which belongs to the source",
            f"choose another name, such as {_marked(target)}",
        )
    if format_of_target(target) != "onnx":  # whether ONNX needs a second file shows only when it is published
        require_unowned([target, companion(target)])
    if graph := _likely_owner(target, source_files):
        raise UsageError(
            f"writing {target} would overwrite {companion(target)}, which may be the weights of {graph}",
            f"remove {companion(target)}, or choose another name, such as {_marked(target)}",
        )
    if folder := next((path for path in (target, companion(target)) if path.is_dir()), None):
        raise UsageError(f"{folder} is a folder", "name a file to write")


def failed_name(target: Path) -> Path:
    """Where a model that failed its check is kept."""
    failed = target.with_suffix(f".failed{target.suffix}")
    return failed_name(_marked(target)) if _owner(companion(failed), failed) else failed


def stays_inside(entry: str) -> bool:
    """Whether a path from a file leads nowhere but down, on every system."""
    path = PureWindowsPath(entry)
    return not path.anchor and ".." not in path.parts and "\0" not in entry and len(entry) <= limits.LONGEST_PATH


def lies_in(path: Path, folder: Path) -> bool:
    """With links followed."""
    return path.resolve().is_relative_to(folder.resolve())
