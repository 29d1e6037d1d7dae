"""Finds the options with which a conversion that rounds too much passes. Each is tried before it is offered."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from mconv.workflows.conversion.options import ConversionOptions
from mconv.workflows.retries import Retries

if TYPE_CHECKING:
    from mconv.results.checks import Check

_MAX_SECONDS = 30  # by which all trials should have ended
_MAX_ROUNDS = 3  # once a layer is exempt, the next may show


def less_rounding(
    check: Check, options: ConversionOptions, seconds: float, convert: Callable[[ConversionOptions], Check]
) -> str:
    """Advice for a conversion that took `seconds` and gave `check`. Empty if its rounding is not at fault."""
    if options.profile.precision not in ("fp16", "int8") or not check.outputs or check.devices:
        return ""
    retries, options = Retries(seconds=_MAX_SECONDS - seconds), options.for_trial()
    options.checking.update({"devices": (), "device_python": None})

    def attempt(changed: ConversionOptions) -> Check | None:
        return retries.attempt(lambda: convert(changed))

    layers: list[str] = []
    latest: Check | None = check
    for _ in range(_MAX_ROUNDS):
        named = latest.first_difference.source_layers if latest and latest.first_difference else []
        if not (new := [name for name in named if name not in (*options.profile.float_layers, *layers)]):
            break
        layers += new
        latest = attempt(options.with_profile(float_layers=options.profile.float_layers.union(layers)))
        if latest and latest.verdict == "equivalent":
            return f"it passes if you add {shlex.join(word for name in layers for word in ('--keep-float', name))}"
    for precision in ("fp16", "keep") if options.profile.precision == "int8" else ("keep",):
        latest = attempt(replace(options.with_profile(precision=precision), calibrate=None))
        if latest and latest.verdict == "equivalent":
            return f"it passes with --precision {precision}{' and without --calibrate' if options.calibrate else ''}"
    return "" if latest else "see whether it passes with --precision keep, for which there was no time"
