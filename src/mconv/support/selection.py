"""Which part of a model the user asks for, and at which sizes."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from mconv.errors import ModelError, UsageError
from mconv.support.files import PathLike

# A string is a dynamic size: "H", "?", "28..1024" or "H:28..1024". Equal names mean equal sizes.
StatedShape: TypeAlias = tuple[int | str, ...]
ShapeOption: TypeAlias = Mapping[str, Sequence[int | str | None] | str] | Sequence[str] | str | None
# Numbers, an array or a .npy file by the name of an input, or strings such as "ratio=0.25".
FixedOption: TypeAlias = Mapping[str, Any] | Sequence[str] | str | None
_MAX_LISTED = 8
_BOUNDED_SIZE = re.compile(r"(?:([A-Za-z_]\w*)\s*:\s*)?([0-9]{0,10})\s*\.\.\s*([0-9]{0,10})")


@dataclass(frozen=True)
class Selection:
    """A shape under the name "" is meant for the only input. `samples` serve a file that states no shapes.

    `fixed` has an array for each input that becomes a constant.
    """

    shapes: Mapping[str, StatedShape] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    weights: Path | None = None
    samples: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def shapes_of(self, names: Sequence[str]) -> dict[str, StatedShape]:
        """The stated shapes, once it is clear that each belongs to one of the inputs `names`."""
        free = [name for name in names if name not in self.fixed]
        if "" in self.shapes and len(free) != 1:
            raise UsageError(
                f"--input-shape needs a name, as the model has {len(free)} inputs",
                f"write NAME=SHAPE for each of {_listed(free)}",
            )
        shapes = {name or free[0]: shape for name, shape in self.shapes.items()}
        for name in shapes:
            require_name(name, names, "input")
        return shapes


class Preprocessing(NamedTuple):
    """The channels along `axis` are reversed if asked, and then each becomes (x - mean) / scale."""

    axis: int
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    reverse: bool


def channel_axis(shape: Sequence[object]) -> int | None:
    """The axis of an image that holds its 1, 3 or 4 channels."""
    axes = (len(shape) - 3, len(shape) - 1) if len(shape) in (3, 4) else ()
    return next((axis for count in (3, 4, 1) for axis in axes if shape[axis] == count), None)


def require_name(name: str, known: Collection[str], what: str, owner: str = "model") -> None:
    if name in known:
        return
    if len(known) <= _MAX_LISTED:
        hint = f"its {what}s are {_listed(known)}"
    elif owner == "model":
        hint = "`mconv inspect --layers` lists them"
    else:
        hint = "`mconv inspect` lists them"
    import difflib

    same_letters = [other for other in known if other.casefold() == name.casefold()]
    if close := same_letters or difflib.get_close_matches(name, known, cutoff=0.5):
        hint = f"did you mean {_listed(close)}? {hint}"
    raise ModelError(f'the {owner} has no {what} named "{name}"', hint)


def _listed(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def as_names(names: Sequence[str]) -> list[str]:
    """The distinct names. A single string is one name."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def parse_selection(
    input_shapes: ShapeOption,
    input_tensors: Sequence[str],
    output_tensors: Sequence[str],
    weights: PathLike | None,
    fix_inputs: FixedOption = None,
) -> Selection:
    path = None if weights is None else Path(weights)
    fixed = {name: _fixed_array(name, given) for name, given in fixed_values(fix_inputs).items()}
    return Selection(parse_shapes(input_shapes), as_names(input_tensors), as_names(output_tensors), path, fixed=fixed)


def named_values(option: Mapping[str, Any] | Sequence[str] | str | None, flag: str, form: str) -> dict[str, Any]:
    """From a mapping, or from strings such as "image=data"."""
    if isinstance(option, Mapping):
        return dict(option)
    values: dict[str, Any] = {}
    for text in as_names(option or ()):
        name, _, value = text.rpartition("=")
        if not (name and value):
            raise UsageError(f'{flag} cannot take "{text}"', f"write {flag} {form}")
        if name in values:
            raise UsageError(f'{flag} is given twice for "{name}"', "give it once")
        values[name] = value
    return values


def fixed_values(option: FixedOption) -> dict[str, Any]:
    """By the name of an input. A value that names a file is a Path."""
    values = named_values(option, "--fix-input", "NAME=NUMBERS or NAME=FILE.npy")
    return {
        name: Path(value) if isinstance(value, str) and value.lower().endswith(".npy") else value
        for name, value in values.items()
    }


def _fixed_array(name: str, given: Any) -> Any:
    import numpy as np

    try:
        if isinstance(given, Path):
            array = np.load(given, allow_pickle=False)
        else:
            array = np.array(json.loads(f"[{given.strip('[]() ').lower()}]") if isinstance(given, str) else given)
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.size:
            return array
    except OSError as error:
        raise ModelError(f"cannot read {given}: {error.strerror}", "check the path") from None
    except (ValueError, EOFError, RecursionError):
        pass
    raise UsageError(f'--fix-input has no numbers for "{name}"', "write them as in 0.25 or 1,2,3, or name a .npy file")


def parse_shapes(option: ShapeOption) -> dict[str, StatedShape]:
    """From a mapping of names to sizes, or from strings such as "image=1,3,H,W"."""
    pairs: list[tuple[str, Sequence[int | str | None] | str]]
    if isinstance(option, Mapping):
        pairs = list(option.items())
    else:
        texts = [option] if isinstance(option, str) else option or ()
        pairs = [(name, sizes) for name, _, sizes in (text.rpartition("=") for text in texts)]
    shapes = {}
    for name, sizes in pairs:
        if name in shapes:
            raise UsageError(f'--input-shape is given twice for "{name or "the input"}"', "give each input one shape")
        if isinstance(sizes, str):
            sizes = _split_sizes(sizes.strip("[]() ").removesuffix(","))
        shapes[name] = tuple(_parse_size(size) for size in sizes)
    return shapes


def _split_sizes(text: str) -> list[str]:
    """From 1,3,H,W or 1x3xHxW or 1 3 H W."""
    if "," in text:
        return text.split(",")
    if re.search(r"[\d?.]\s*[xX*\xd7 ]", text) and not _BOUNDED_SIZE.fullmatch(text):
        return re.split(r"\s*[xX*\xd7]\s*|\s+", text)
    return [text] if text else []


def _parse_size(size: int | str | None) -> int | str:
    text = "?" if size is None else str(size).strip()
    if text in ("?", "-1", ".."):
        return "?"
    if re.fullmatch(r"0*[1-9][0-9]{0,9}", text):
        return int(text)
    if re.fullmatch(r"[A-Za-z_]\w*", text):
        return text
    if not (match := _BOUNDED_SIZE.fullmatch(text)):
        hint = "write positive numbers, names, bounds or ?, as in image=1,3,28..1024,W"
        raise UsageError(f'"{text}" in --input-shape is not a size', hint)
    name, low, high = match.groups()
    if high and int(high) < max(int(low or 1), 1):
        raise UsageError(f'no size lies within "{text}" in --input-shape', "write LOW..HIGH, as in 28..1024")
    if low and high and int(low) == int(high):
        return int(low)
    return f"{name}:{low}..{high}" if name else f"{low}..{high}"


def name_and_bounds(size: int | str) -> tuple[str, str]:
    """The two parts of a stated size. Each is empty where the size has none."""
    if isinstance(size, int) or size == "?":
        return "", ""
    return size.rpartition(":")[::2] if ".." in size else (size, "")
