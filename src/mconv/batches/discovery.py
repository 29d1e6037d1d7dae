"""Which models a batch holds, and where each goes."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mconv.converters import file_names
from mconv.converters.registry import BY_SUFFIX, FORMATS, GRAPH_SUFFIXES
from mconv.errors import ModelError
from mconv.support import files, text
from mconv.support.wording import alternatives

_SUFFIXES = [*GRAPH_SUFFIXES, *(f"{each.suffix}.txt" for each in FORMATS.values() if each.is_in_text)]
_MODEL_NAME = re.compile(rf"(?!\.).*(?<!\.failed)({'|'.join(map(re.escape, _SUFFIXES))})", re.IGNORECASE)
_OTHER_XML = re.compile(r"\s*(<[?!][^>]*>\s*)*<(?!net\b|html\b)\w", re.IGNORECASE)


def find_models(roots: Sequence[Path], out: Path, suffix: str) -> dict[str, tuple[Path, Path]]:
    """Source and target by the model's path below the folder that holds all the roots."""
    if missing := [root for root in roots if not root.exists()]:
        raise ModelError(f"cannot read {missing[0]}: there is no such file or folder", "check the path")
    found: dict[str, Path] = {}
    for root in roots:
        paths = _below(root, out) if root.is_dir() else [root]
        found |= {os.path.abspath(path): path for path in paths}  # noqa: PTH100
    if not found:
        raise ModelError(
            f"there is no model in {', '.join(map(str, roots))}",
            f"name {alternatives(BY_SUFFIX)} files, or folders with such",
        )
    top = os.path.commonpath([os.path.abspath(root if root.is_dir() else root.parent) for root in roots])  # noqa: PTH100
    names = {Path(absolute).relative_to(top): path for absolute, path in found.items()}
    stems = Counter((name.parent, file_names.stem(name).lower()) for name in names)

    def target(name: Path) -> Path:
        stem = file_names.stem(name)
        if stems[name.parent, stem.lower()] > 1:
            stem = name.name.replace(".", "_")
        return out / name.parent / (stem + suffix)

    return {name.as_posix(): (path, target(name)) for name, path in names.items()}


def _below(root: Path, out: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if name[0] != "." and not files.is_same(Path(folder, name), out))
        for path in (Path(folder, name) for name in sorted(names) if _MODEL_NAME.fullmatch(name)):
            if path.suffix.lower() != ".xml" or not _is_other_xml(path):
                yield path


def _is_other_xml(path: Path) -> bool:
    """Such as labels or test results. A file that cannot be read counts as a model, so that it is reported."""
    try:
        return _OTHER_XML.match(text.decode(text.read_bytes(path, 4096))) is not None
    except ModelError:
        return False
