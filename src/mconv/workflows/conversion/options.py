"""The options of a conversion, from the arguments that the public functions and a batch's jobs take."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from mconv.converters import file_names
from mconv.converters.profile import COMPRESSED_WEIGHTS, Profile
from mconv.converters.registry import FORMATS, TARGETS, Target
from mconv.errors import UsageError
from mconv.options.checking import CheckOptions, Inputs, require_devices, sample_sources, validate
from mconv.passes.precision import PRECISIONS
from mconv.support.files import PathLike
from mconv.support.selection import FixedOption, Selection, ShapeOption, as_names, parse_selection
from mconv.support.wording import alternatives
from mconv.workflows.checking.failure import OnFailure


@dataclass(frozen=True)
class ConversionOptions:
    profile: Profile
    selection: Selection
    calibrate: Inputs
    check: bool
    checking: CheckOptions
    has_headers: bool = False
    on_failure: OnFailure | None = None

    def for_target(self, target: Path | None) -> ConversionOptions:
        """With what the name of the target says."""
        is_binary = (
            target is not None and file_names.split_target(target)[1].lower() == self.target_format.binary_suffix
        )
        if self.has_headers and not is_binary:
            raise UsageError("--c-headers is for ncnn's binary param", "name a target NAME.param.bin")
        return self.with_profile(is_binary=is_binary)

    def with_profile(self, **changes: Any) -> ConversionOptions:
        return replace(self, profile=replace(self.profile, **changes))

    def for_trial(self) -> ConversionOptions:
        """For a check whose verdict alone counts, and which leaves no reports."""
        checking = self.checking.copy()
        checking.update({"report": None, "junit": None, "save_reference": None})
        return replace(self, checking=checking, has_headers=False, on_failure=None)

    @property
    def target_format(self) -> Target:
        return TARGETS[self.profile.format]

    @property
    def compute_precision(self) -> str:
        """The coarsest precision that the conversion adds to the model's own."""
        return "fp32" if self.profile.precision == "keep" else self.profile.precision


def parse_options(
    target_format: Target,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix_inputs: FixedOption = None,
    weights: PathLike | None = None,
    precision: str = "keep",
    calibrate: Inputs = None,
    keep_float: Sequence[str] = (),
    opset: int | None = None,
    ncnn_release: int | None = None,
    compressed_weights: str | None = None,
    c_headers: bool = False,
    check: bool = True,
    **checking: Unpack[CheckOptions],
) -> ConversionOptions:
    """Raises UsageError for what is wrong whatever the model holds."""
    selection = parse_selection(input_shapes, input_tensors, output_tensors, weights, fix_inputs)
    if precision not in PRECISIONS:
        raise UsageError(f'"{precision}" is no precision', f"choose one of {', '.join(PRECISIONS)}")
    if opset is not None:
        _require_opset(target_format, opset)
    if ncnn_release is not None:
        _require_release(target_format, ncnn_release)
    if compressed_weights not in (None, *COMPRESSED_WEIGHTS):
        message = f'"{compressed_weights}" is no way to compute with compressed weights'
        raise UsageError(message, f"choose {alternatives(COMPRESSED_WEIGHTS)}")
    validate(checking, check)
    selection = replace(selection, samples=sample_sources(checking.get("inputs")))
    require_devices(checking, target_format)
    if calibrate and precision != "int8":
        raise UsageError("--calibrate is for int8", "add --precision int8")
    profile = Profile(
        target_format.key,
        opset,
        layers_of=ncnn_release,
        compressed_weights=compressed_weights,
        precision=precision,
        float_layers=frozenset(as_names(keep_float)),
    )
    return ConversionOptions(profile, selection, calibrate, check, checking, c_headers)


def _require_opset(target_format: Target, opset: int) -> None:
    opsets = target_format.opsets
    if opsets is None:
        names = alternatives(each.name for each in TARGETS.values() if each.opsets)
        raise UsageError(f"only {names} has an opset", "leave out --opset")
    if opset not in opsets:
        raise UsageError(f"mconv does not write opset {opset}", f"choose one from {opsets[0]} to {opsets[-1]}")


def _require_release(target_format: Target, release: int) -> None:
    oldest = target_format.oldest_release
    if oldest is None:
        raise UsageError(f"the target is {target_format.name}, not ncnn", "leave out --ncnn-release")
    if not (isinstance(release, int) and re.fullmatch(r"20\d\d(0[1-9]|1[0-2])[0-3]\d", str(release))):
        raise UsageError(f"{release!r} is no release of ncnn", f"give its date as a number, such as {oldest}")
    if release < oldest:
        raise UsageError(f"mconv does not write for ncnn {release}", f"the oldest release that it knows is {oldest}")


def target_format_of(target: PathLike | None, to: str | None) -> Target:
    """The format that a target's suffix or the key `to` names. Where both are given, they must agree."""
    if to is not None and to not in TARGETS:
        fault = f"mconv reads {FORMATS[to].name}, but does not write it" if to in FORMATS else f'"{to}" is no format'
        raise UsageError(fault, f"choose one of {', '.join(TARGETS)}")
    if target is None:
        if to is None:
            raise UsageError("there is no target", "give a target file, or a format with to=")
        return TARGETS[to]
    named = file_names.format_of_target(Path(target))
    if to is not None and named.key != to:
        raise UsageError(f"{target} is no name for {TARGETS[to].name}", f"end it in {TARGETS[to].suffix}")
    return named
