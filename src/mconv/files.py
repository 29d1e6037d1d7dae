"""Names of model files, and which of them may be written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from mconv import limits
from mconv.detection import detect_format
from mconv.errors import ModelError, UsageError

SUFFIXES = {"ir": ".xml", "ncnn": ".param", "onnx": ".onnx"}
_CLASH_MARKS = {"ir": ".ov", "ncnn": ".ncnn", "onnx": ".converted"}
_STRIPPED = (".txt", ".bin", ".param", ".proto", ".xml", ".onnx")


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
    return _marked(plain) if _clash(plain, source_files) or _neighbour(plain) else plain


def _marked(target: Path) -> Path:
    return target.with_suffix(_CLASH_MARKS[format_of_target(target)] + target.suffix)


def _neighbour(target: Path) -> Path | None:
    """A graph of the other format, whose weights have the name that those of `target` would take."""
    other = {"ir": "ncnn", "ncnn": "ir"}.get(format_of_target(target))
    if other and companion(target).exists() and (graph := target.with_suffix(SUFFIXES[other])).is_file():
        with suppress(ModelError):
            return graph if detect_format(graph) == other else None
    return None


def require_free(target: Path, source_files: Sequence[Path]) -> None:
    if source := _clash(target, source_files):
        raise UsageError(
            f"writing {target} would overwrite {source}, which belongs to the source",
            f"choose another name, such as {_marked(target)}",
        )
    if graph := _neighbour(target):
        raise UsageError(
            f"writing {target} would overwrite {companion(target)}, the weights of {graph}",
            f"remove that model, or choose another name, such as {_marked(target)}",
        )
    if folder := next((path for path in (target, companion(target)) if path.is_dir()), None):
        raise UsageError(f"{folder} is a folder", "name a file to write")


def failed_name(target: Path) -> Path:
    return target.with_suffix(f".failed{target.suffix}")


def stays_inside(entry: str) -> bool:
    """Whether a path from a file leads nowhere but down, on every system."""
    path = PureWindowsPath(entry)
    return not path.anchor and ".." not in path.parts and "\0" not in entry and len(entry) <= limits.LONGEST_PATH


def lies_in(path: Path, folder: Path) -> bool:
    """With links followed."""
    return path.resolve().is_relative_to(folder.resolve())
