"""The names of a model's files."""

from __future__ import annotations

from pathlib import Path
from pkgutil import resolve_name

from mconv.converters.registry import (
    BY_SHARED_SUFFIX,
    BY_SUFFIX,
    FORMATS,
    GRAPH_SUFFIXES,
    TARGET_SUFFIXES,
    Format,
    Target,
)
from mconv.errors import ModelError, UsageError
from mconv.support import files
from mconv.support.selection import Selection
from mconv.support.wording import alternatives, quoted

_BY_BINARY_SUFFIX = {each.binary_suffix: each for each in FORMATS.values() if each.binary_suffix}
_WEIGHTS_BESIDE = [each for each in FORMATS.values() if each.weights_suffix]
# Of the graphs that find their weights by their own name, and of those that hold or name them.
PAIRED_SUFFIXES = [suffix for each in _WEIGHTS_BESIDE for suffix in (each.suffix, *each.unofficial_suffixes)]
SELF_CONTAINED_SUFFIXES = [suffix for suffix, each in BY_SUFFIX.items() if not each.weights_suffix]


def stem(path: Path) -> str:
    """The name without the suffixes of a model: "net" for net.param.txt."""
    name = path.name
    for suffixes in ([".txt"], [".bin"], [*PAIRED_SUFFIXES, *BY_SHARED_SUFFIX], SELF_CONTAINED_SUFFIXES):
        for suffix in sorted(suffixes):
            if name.lower().endswith(suffix) and len(name) > len(suffix):
                name = name[: -len(suffix)]
    return name


def is_self_contained(graph: Path) -> bool:
    """Whether, by its suffix, the graph holds its weights or names their files."""
    return graph.suffix.lower() in SELF_CONTAINED_SUFFIXES


def weights_beside(graph: Path) -> Path:
    """The weights of a graph that is read: net.bin for net.param.txt too, but net.onnx.bin for net.onnx.param."""
    names, own = [stem(graph)], ".bin"
    if (named := (BY_SUFFIX | BY_SHARED_SUFFIX).get(graph.suffix.lower())) and named.weights_suffix:
        names, own = [graph.stem, *names], named.weights_suffix
    paths = [graph.with_name(name + suffix) for name in names for suffix in (own, own.upper(), own.title())]
    return next((path for path in paths if path != graph and path.exists()), graph.with_name(stem(graph) + own))


def named_format(path: Path) -> Format | None:
    """The format that the suffix of a file stands for."""
    suffix = path.suffix.lower()
    if suffix in BY_SHARED_SUFFIX and weights_beside(path).exists():
        return BY_SHARED_SUFFIX[suffix]
    return BY_SUFFIX.get(suffix)


def model_at(source: files.PathLike) -> Path:
    """A folder stands for the one model in it."""
    if not (path := Path(source)).is_dir():
        return path
    names = sorted(each.name for each in path.glob("[!.]*") if ".failed." not in each.name)
    models = [name for name in names if name.lower().endswith(GRAPH_SUFFIXES) or named_format(path / name)]
    if len(models) != 1:
        message = f"{path} is a folder with {f'the models {quoted(models)}' if models else 'no model'}"
        raise ModelError(message, "name a model's file, or convert all below a folder with `mconv batch`")
    return path / models[0]


def weights_of(graph: Path, selection: Selection) -> Path:
    return selection.weights or weights_beside(graph)


def external_data(graph: Path) -> list[Path]:
    """The data files that a graph names. One of another format names none."""
    names = {
        name for each in FORMATS.values() if each.external_data for name in resolve_name(each.external_data)(graph)
    }
    return [graph.parent / name for name in sorted(names) if files.stays_inside(name)]


def split_target(path: Path) -> tuple[str, str]:
    """The stem and the suffix of a target's name: "net" and ".param.bin"."""
    both = "".join(path.suffixes[-2:])
    return (path.name.removesuffix(both), both) if both.lower() in _BY_BINARY_SUFFIX else (path.stem, path.suffix)


def is_target(path: Path) -> bool:
    return isinstance(_named_by_suffix(path), Target)


def _named_by_suffix(path: Path) -> Format | None:
    return (BY_SUFFIX | _BY_BINARY_SUFFIX).get(split_target(path)[1].lower())


def format_of_target(path: Path) -> Target:
    named = _named_by_suffix(path)
    if isinstance(named, Target):
        return named
    fault = (
        f"is for {named.name}, which mconv reads but does not write" if named else "does not tell which format to write"
    )
    raise UsageError(f"the name {path} {fault}", f"end it in {alternatives(TARGET_SUFFIXES)}")


def companion(graph: Path) -> Path:
    """The file that gets the weights of a graph that is written, if they need one."""
    return graph.with_name(format_of_target(graph).weights_name.format(stem=split_target(graph)[0], name=graph.name))


def with_infix(target: Path) -> Path:
    """Another name for a target whose own is taken, such as net.ncnn.param."""
    return target.with_name(format_of_target(target).infix.join(split_target(target)))
