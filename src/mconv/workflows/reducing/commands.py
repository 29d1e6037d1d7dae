"""The `check` or `convert` that has failed, as it is run on a part and as it is shown to the user."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mconv.options.checking import CheckOptions, device_names, device_python
from mconv.results.checks import Check
from mconv.support.progress import no_progress
from mconv.support.selection import parse_selection
from mconv.workflows.checking.comparing import compare_files
from mconv.workflows.conversion.converting import check_of_conversion
from mconv.workflows.conversion.options import ConversionOptions, parse_options, target_format_of

_PLURALS = ("input_shapes", "output_tensors", "inputs", "devices")
_FILES = ("inputs", "calibrate")


@dataclass(frozen=True)
class Command:
    """`arguments` are those of the Python function. Files go by their names in the part's folder."""

    verb: str
    arguments: Mapping[str, Any]
    source: str = ""
    target: str = ""
    # Of a conversion: the layers that it keeps float, wherever they are in the model.
    keep_float: frozenset[str] = field(default_factory=frozenset)

    def run(self, folder: Path, target_folder: Path) -> Check:
        """A conversion writes into `target_folder`."""
        arguments = self._located(folder)
        if self.verb == "check":
            shapes, outputs = arguments.pop("input_shapes", ()), arguments.pop("output_tensors", ())
            selection, checking = parse_selection(shapes, (), outputs, None), CheckOptions(**arguments)  # type: ignore[typeddict-item]
            return compare_files(folder / self.source, folder / self.target, selection, checking, no_progress)
        options = parse_options(target_format_of(self.target, None), **arguments)
        return check_of_conversion(folder / self.source, target_folder / self.target, options)

    def line(self, folder: Path) -> str:
        """For a shell."""
        files = [_as_argument(folder / name) for name in (self.source, self.target)]
        return shlex.join(["mconv", self.verb, *files, *self._flags(folder)])

    def _located(self, folder: Path) -> dict[str, Any]:
        return {
            key: folder / value if key in _FILES else value for key, value in self.arguments.items() if _is_set(value)
        }

    def _flags(self, folder: Path) -> Iterator[str]:
        for key, value in self._located(folder).items():
            flag = "--" + (key.removesuffix("s") if key in _PLURALS else key).replace("_", "-")
            for item in value if isinstance(value, list) else [value]:
                yield from [flag] if item is True else [flag, item.as_posix() if isinstance(item, Path) else str(item)]


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value != []


def _as_argument(path: Path) -> str:
    """With slashes, a path needs no quotes on Windows either."""
    return ("./" if str(path).startswith("-") else "") + path.as_posix()


def check_command(options: CheckOptions) -> Command:
    """With the options that say how a part is judged. The others are about the whole model's ports and reports."""
    devices = device_names(options)
    arguments = {
        "tolerance": options.get("tolerance"),
        "min_cosine": options.get("min_cosine"),
        "seed": options.get("seed") or None,
        "timeout": options.get("timeout"),
        "fp32_only": options.get("fp32_only"),
        "devices": devices,
        "device_python": next(filter(None, (device_python(options, name) for name in devices)), None),
    }
    return Command("check", arguments)


def convert_command(options: ConversionOptions, inputs_file: str) -> Command:
    """A part is calibrated on its own inputs, as the user's samples are for the model's."""
    arguments = {
        "precision": None if options.profile.precision == "keep" else options.profile.precision,
        "calibrate": inputs_file if options.calibrate else None,
        "opset": options.profile.opset,
        "ncnn_release": options.profile.layers_of,
        "compressed_weights": options.profile.compressed_weights,
        **check_command(options.checking).arguments,
    }
    target = f"target{options.target_format.suffix}"
    return Command("convert", arguments, target=target, keep_float=options.profile.float_layers)
