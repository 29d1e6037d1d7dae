"""The options of a check, which `convert` and `check` share."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from mconv.converters.registry import FORMATS, Format
from mconv.errors import UsageError
from mconv.support.files import PathLike
from mconv.support.precisions import PRECISIONS
from mconv.support.presets import PRESETS
from mconv.support.selection import named_values
from mconv.support.wording import alternatives

DEVICES = ("arm", "vulkan")
PORT_NAMES = ("keep", "numbered")
# Files, folders or arrays by the name of an input, or strings such as "image=cat.png".
Inputs: TypeAlias = "Mapping[str, Any] | Sequence[PathLike] | PathLike | None"
# One number or one per channel, by the name of an input, or strings such as "image=124,116,104".
Numbers: TypeAlias = "Mapping[str, Sequence[float] | float] | Sequence[float] | Sequence[str] | float | str | None"
# The name of a preset by the name of an input, or strings such as "image=imagenet".
Presets: TypeAlias = "Mapping[str, str] | Sequence[str] | str | None"
# New names by old ones, or strings such as "image=data".
NewNames: TypeAlias = "Mapping[str, str] | Sequence[str] | str | None"
# The least and the greatest value by the name of an input, or strings such as "image=0..255".
ValueRanges: TypeAlias = "Mapping[str, Sequence[float] | str] | Sequence[str] | Sequence[float] | str | None"


class CheckOptions(TypedDict, total=False):
    """The options of a check. Each is the option of the command line that has its name."""

    input_ranges: ValueRanges
    inputs: Inputs
    seed: int
    samples: int | None
    tolerance: str | float | None
    min_cosine: float | None
    min_top_1: float | None
    top_k: int
    timeout: float | None
    preprocess: Presets
    mean: Numbers
    scale: Numbers
    reverse_channels: bool
    rename: NewNames
    port_names: str | None
    channels_first: Sequence[str] | str
    report: PathLike | None
    junit: PathLike | None
    save_reference: PathLike | None
    devices: Sequence[str] | str
    device_python: PathLike | None
    fp32_only: bool


def validate(options: CheckOptions, check: bool = True) -> None:
    if not check and result_files(options):
        raise UsageError("without a check there is nothing to report or save", "leave out --no-check")
    if unknown := sorted(options.keys() - CheckOptions.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    bounds = {
        "seed": (0, math.inf),
        "samples": (1, 10**6),
        "top_k": (1, math.inf),
        "min_cosine": (-1, 1),
        "min_top_1": (0, 1),
        "timeout": (1e-3, 10**6),
    }
    for key, (low, high) in bounds.items():
        number: Any = options.get(key)
        if number is not None and not low <= number <= high:
            span = f"from {low} up" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"--{key.replace('_', '-')} cannot be {number}", f"choose a number {span}")
    _validate_devices(options, check)
    if options.get("port_names") not in (None, *PORT_NAMES):
        raise UsageError(f"--port-names cannot be {options['port_names']}", f"choose {alternatives(PORT_NAMES)}")
    new_names(options)
    preset_names(options)
    value_ranges(options)
    if relative_error(options) is not None and options.get("min_cosine") is not None:
        raise UsageError("--tolerance and --min-cosine both set the limit", "give one of them")


def new_names(options: CheckOptions) -> dict[str, str]:
    return named_values(options.get("rename"), "--rename", "OLD=NEW")


def preset_names(options: CheckOptions) -> dict[str, str]:
    """By the name of an input. The name "" is for the only image."""
    given = options.get("preprocess") or ()
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [text.rpartition("=")[::2] for text in ([given] if isinstance(given, str) else given)]
    presets: dict[str, str] = {}
    for name, preset in pairs:
        if preset.lower() not in PRESETS:
            raise UsageError(f'"{preset}" is no preset for --preprocess', f"choose {alternatives(PRESETS)}")
        if presets.setdefault(name, preset.lower()) != preset.lower():
            raise UsageError(f'--preprocess is given twice for "{name or "the input"}"', "give each input one preset")
    return presets


def value_ranges(options: CheckOptions) -> dict[str, tuple[float, float]]:
    """By the name of an input. The name "" is for the only input."""
    given: Any = options.get("input_ranges") or ()
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif all(isinstance(item, str) for item in given):
        pairs = [text.rpartition("=")[::2] for text in ([given] if isinstance(given, str) else given)]
    else:
        pairs = [("", given)]
    ranges: dict[str, tuple[float, float]] = {}
    for name, ends in pairs:
        try:
            low, high = map(float, ends.split("..") if isinstance(ends, str) else ends)
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low <= high < math.inf or "..." in str(ends):
            message = f'"{ends}" in --input-range is not a range'
            raise UsageError(message, "write two finite numbers, the lower one first, as in image=0..255")
        if name in ranges:
            raise UsageError(f'--input-range is given twice for "{name or "the input"}"', "give each input one range")
        ranges[name] = low, high
    return ranges


def device_names(options: CheckOptions) -> list[str]:
    given = options.get("devices") or ()
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def device_python(options: CheckOptions, device: str) -> Path | None:
    """With both devices, the other interpreter is the ARM one, and Vulkan runs on this machine."""
    python = options.get("device_python")
    if not python or (device != "arm" and len(device_names(options)) > 1):
        return None
    found = shutil.which(python)
    if not found:
        raise UsageError(f"{python} is no program", "give --device-python the path of a Python interpreter")
    return Path(found).absolute()


def _validate_devices(options: CheckOptions, check: bool) -> None:
    names = device_names(options)
    for name in names:
        if name not in DEVICES:
            raise UsageError(f'"{name}" is no device', f"choose one of {', '.join(DEVICES)}")
        device_python(options, name)
    if names and not check:
        raise UsageError("--device is a part of the check", "leave out --no-check")
    if names and options.get("fp32_only"):
        raise UsageError("--device runs a model in fp16, which --fp32-only rules out", "give one of them")
    if options.get("device_python") and not names:
        raise UsageError("--device-python is for a device", "add --device arm")


def require_devices(options: CheckOptions, target_format: Format | None) -> None:
    if device_names(options) and not (target_format and target_format.has_devices):
        names = alternatives(each.name for each in FORMATS.values() if each.has_devices)
        raise UsageError(f"only a target in {names} can run on a device", "leave out --device")


def relative_error(options: CheckOptions) -> float | None:
    tolerance = options.get("tolerance")
    if tolerance is None or tolerance in PRECISIONS:
        return None
    try:
        if 0 <= float(tolerance) < math.inf:
            return float(tolerance)
    except ValueError:
        pass
    raise UsageError(
        f'"{tolerance}" is no tolerance', f"choose one of {', '.join(PRECISIONS)}, or a number such as 1e-4"
    )


def result_files(options: CheckOptions) -> list[Path]:
    return [Path(path) for path in (options.get("report"), options.get("junit"), options.get("save_reference")) if path]


def sample_sources(given: Inputs) -> dict[str, Any]:
    """A path or an array by the name of an input. The name "" is for the only input."""
    if isinstance(given, Mapping):
        import numpy as np

        return {
            name: Path(item) if isinstance(item, str | os.PathLike) else np.asarray(item)
            for name, item in given.items()
        }
    sources: dict[str, Any] = {}
    items = [given] if isinstance(given, str | os.PathLike) else given or ()
    for item in map(str, items):
        name, path = "", item
        if "=" in item and not Path(item).exists():
            name, path = item.split("=", 1)
        if name in sources:
            raise UsageError(f'samples are given twice for "{name or "the input"}"', "put them into one folder")
        sources[name] = Path(path)
    return sources
