"""Names of model files, and how new files take their place without ever being seen half-written."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from mconv import limits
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
    usual = graph.with_name(f"{stem(graph)}.bin")
    names = (
        [graph.with_suffix(".bin"), usual, usual.with_suffix(".BIN")]
        if graph.suffix.lower() in (".param", ".xml")
        else []
    )
    return next((path for path in names if path.exists()), usual)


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
    return plain.with_suffix(_CLASH_MARKS[target_format] + plain.suffix) if _clash(plain, source_files) else plain


def require_free(target: Path, source_files: Sequence[Path]) -> None:
    if source := _clash(target, source_files):
        other = target.with_suffix(_CLASH_MARKS[format_of_target(target)] + target.suffix)
        raise UsageError(
            f"writing {target} would overwrite {source}, which belongs to the source",
            f"choose another name, such as {other}",
        )
    if folder := next((path for path in (target, companion(target)) if path.is_dir()), None):
        raise UsageError(f"{folder} is a folder", "name a file to write")


def failed_name(target: Path) -> Path:
    return target.with_suffix(f".failed{target.suffix}")


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A hidden folder on the file system of `target`, from which `publish` can move files."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mconv-", dir=target.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise ModelError(
            f"cannot write {target}: {error.strerror or error}", "check the folder, its permissions and the free space"
        ) from None


def publish(staged: Sequence[Path], folder: Path) -> list[Path]:
    """Moves a graph and its weights. A kill leaves the old pair, the new pair or no graph."""
    if len(staged) > 1:
        (folder / staged[0].name).unlink(missing_ok=True)
    for path in reversed(staged):
        path.replace(folder / path.name)
    return [folder / path.name for path in staged]


def write_whole(path: Path, data: bytes) -> None:
    with staging(path) as folder:
        (folder / path.name).write_bytes(data)
        publish([folder / path.name], path.parent)


def stays_inside(entry: str) -> bool:
    """Whether a path from a file leads nowhere but down, on every system."""
    path = PureWindowsPath(entry)
    return not path.anchor and ".." not in path.parts and "\0" not in entry and len(entry) <= limits.LONGEST_PATH


def lies_in(path: Path, folder: Path) -> bool:
    """With links followed."""
    return path.resolve().is_relative_to(folder.resolve())
