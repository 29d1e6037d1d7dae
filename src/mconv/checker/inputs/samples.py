"""The user's own inputs: arrays and images, one file or a folder of them."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mconv.checker.specs import Array, InputSpec
from mconv.errors import ModelError, UsageError
from mconv.results.conversions import Port
from mconv.support.selection import channel_axis, require_name
from mconv.support.wording import range_text

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_KINDS = "a .npy file, a .npz file, an image or a folder of them"


@dataclass
class Samples:
    """Each sample holds some or all of the inputs, by their position."""

    cases: list[dict[int, Array]] = field(default_factory=list)
    has_images: bool = False


def load_samples(
    sources: Mapping[str, Path | Array],
    ports: Sequence[Port],
    specs: Sequence[InputSpec],
    max_samples: int | None = None,
) -> Samples:
    """The name "" means the only input, or those that a .npz file names. `specs` give images their size."""
    names, samples, columns = [port.name for port in ports], Samples(), []
    for name, source in sources.items():
        column: list[dict[int, Array]] = []
        for item in _listing(source):
            if max_samples and len(column) >= max_samples:
                break
            if isinstance(item, Path) and item.suffix.lower() in _PICTURES:
                at, samples.has_images = _position(name, names), True
                column.append({at: _within_limits(_image(item, specs[at]), ports[at], specs[at], str(item))})
                continue
            place = str(item) if isinstance(item, Path) else "the array"
            arrays = _arrays(item, name, names) if isinstance(item, Path) else {_position(name, names): item}
            column += _joined(
                [[{at: part} for part in _fitted(array, ports[at], specs[at], place)] for at, array in arrays.items()]
            )
        columns.append(column[:max_samples])
    samples.cases = _joined(columns) if columns else []
    return samples


def names_in(sources: Mapping[str, Path | Array]) -> set[str]:
    """The inputs that the sources may have values for."""
    names = set(sources)
    for item in _listing(sources[""])[:1] if "" in sources else ():
        if isinstance(item, Path) and zipfile.is_zipfile(item):
            with zipfile.ZipFile(item) as archive:
                names |= {name.removesuffix(".npy") for name in archive.namelist()}
    return names


def _joined(columns: Sequence[Sequence[dict[int, Array]]]) -> list[dict[int, Array]]:
    """An input with one sample goes with every sample of the others."""
    counts = {len(column) for column in columns}
    if len(counts - {1}) > 1:
        shown = " and ".join(map(str, sorted(counts - {1})))
        raise UsageError(f"the inputs have {shown} samples", "give each input the same number, or one")
    return [
        {at: array for column in columns for at, array in column[row % len(column)].items()}
        for row in range(max(counts))
    ]


def _listing(source: Path | Array) -> Sequence[Path | Array]:
    if not isinstance(source, Path) or source.is_file():
        return [source]
    if not source.is_dir():
        raise ModelError(f"cannot read {source}: there is no such file", f"name {_KINDS}")
    found = sorted(
        path
        for path in source.rglob("*")
        if path.suffix.lower() in (*_PICTURES, ".npy", ".npz") and not path.name.startswith(".")
    )
    if not found:
        raise ModelError(f"{source} holds no samples", f"name {_KINDS}")
    return found


def _position(name: str, names: Sequence[str]) -> int:
    if not name and len(names) != 1:
        raise UsageError(
            f"the model has {len(names)} inputs, so samples need a name",
            f"write NAME=FILE for any of {', '.join(names)}",
        )
    require_name(name or names[0], names, "input")
    return names.index(name or names[0])


def _arrays(path: Path, name: str, names: Sequence[str]) -> dict[int, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {_position(name, names): loaded}
        with loaded:
            if len(loaded) == 1 and (name or len(names) == 1):
                return {_position(name, names): loaded[loaded.files[0]]}
            keys = [key for key in ([name] if name else names) if key in loaded]
            if not keys:
                hint = f"name its arrays after the inputs: {', '.join(names)}"
                raise ModelError(f"{path} holds {', '.join(loaded) or 'nothing'}, and no input of the model", hint)
            return {_position(key, names): loaded[key] for key in keys}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise ModelError(f"{path} holds no array of numbers", f"name {_KINDS}") from None


def _fitted(array: Array, port: Port, spec: InputSpec, place: str) -> list[Array]:
    """One sample with or without its batch axis, or a stack of them."""
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and "float" not in spec.dtype and (array % 1).any()):
        raise ModelError(f'{place} holds {array.dtype}, but "{port.name}" takes {spec.dtype}', "save it in that type")
    if spec.table_rows and array.size and not 0 <= array.min() <= array.max() < spec.table_rows:
        message = (
            f"{place} holds numbers from {array.min()} to {array.max()}, "
            f'but "{port.name}" picks from {spec.table_rows} rows'
        )
        raise ModelError(message, "use inputs that were made for this model")
    wanted, array = port.shape or (), array.astype(spec.dtype)
    stacks = [array[None], array[None, None]]
    if array.ndim:
        stacks += [array[:, None], array]
    for stack in stacks:
        sizes = stack.shape[1:]
        if (
            len(stack)
            and len(sizes) == len(wanted)
            and all(isinstance(a, str) or a == b for a, b in zip(wanted, sizes))
        ):
            return [_within_limits(np.asarray(part), port, spec, place) for part in stack]
    raise ModelError(
        f'{place} has the shape {list(array.shape)}, but "{port.name}" takes [{", ".join(map(str, wanted))}]',
        "save it in that shape, or change the model's with --input-shape",
    )


def _within_limits(sample: Array, port: Port, spec: InputSpec, place: str) -> Array:
    """The conversion may rely on the range and the bounds, so a sample outside them would show nothing."""
    if spec.stated_range and not spec.is_range_implied and sample.size:
        low, high = np.array(spec.stated_range).astype(spec.dtype if "float" in spec.dtype else "float64")
        if not low <= sample.min() <= sample.max() <= high:
            found = f"{place} holds values from {sample.min():g} to {sample.max():g}"
            message = f'{found}, but "{port.name}" takes {range_text(*spec.stated_range)}'
            raise UsageError(message, "give samples within that range, or state a wider one with --input-range")
    for name, size in zip(port.shape or (), sample.shape):
        least, most = port.bounds.get(str(name), (0, None))
        if size and not least <= size <= (most or size):
            found = f"{place} has the shape {list(sample.shape)}"
            message = f'{found}, but the size {name} of "{port.name}" is {least}..{most or ""}'
            raise UsageError(message, "give samples within those bounds, or state wider ones with --input-shape")
    return sample


def _image(path: Path, spec: InputSpec) -> Array:
    """Resized to the input, with values from 0 to 255."""
    from PIL import Image, ImageOps

    axis, shape = channel_axis(spec.shape), spec.shape
    if axis is None or len(shape) < 3:
        raise UsageError(
            f'"{spec.name}" has the shape {list(shape)}, which is no image', f"give {path.name} as a .npy file"
        )
    is_last = axis == len(shape) - 1
    height, width = shape[-3:-1] if is_last else shape[-2:]
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert(_MODES[shape[axis]])
            pixels = np.asarray(upright.resize((width, height), Image.Resampling.BILINEAR)).reshape(height, width, -1)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ModelError(f"cannot read the image {path}: {error}", "remove it, or save it again") from None
    return np.broadcast_to(pixels if is_last else pixels.transpose(2, 0, 1), shape).astype(spec.dtype)
