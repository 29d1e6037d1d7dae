"""A check as one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Iterator, Sequence
from importlib.resources import files as resources
from pathlib import Path
from typing import Any

import numpy as np
from lxml import html
from lxml.builder import E
from PIL import Image

from mconv.checker.locate.first_difference import Traces
from mconv.checker.rounds import Outcome
from mconv.checker.specs import Array
from mconv.converters import overwriting
from mconv.results.checks import Check, OutputCheck
from mconv.results.conversions import Cost
from mconv.support.selection import channel_axis
from mconv.support.text import printable
from mconv.support.wording import VERDICT_WORDS

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 280, 56, 24
_MIN_ERROR_SHOWN = 1e-8
_MIN_SIDE, _MAX_SIDE, _MAX_PICTURES = 4, 512, 8
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def _tag(name: str, /, *children: Any, **attributes: object) -> Any:
    """Strings become text nodes, so that no name from a model can be taken for markup."""
    settings = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    return E(name, settings, *(printable(child) if isinstance(child, str) else child for child in children))


def write_page(path: Path, title: str, outcome: Outcome, traces: Traces | None, cost: Cost | None) -> None:
    check = outcome.check
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", title),
        E.style(resources(__package__).joinpath("page.css").read_text()),
    )
    body = _tag("body", _tag("h1", title), *_verdict(check))
    if check.outputs:
        body.extend([_tag("h2", "Outputs"), _table(check.outputs)])
    for device in check.deciding_devices:
        body.append(_tag("h2", f"On {device.device}: {VERDICT_WORDS[device.verdict]}"))
        if device.outputs:
            body.append(_table(device.outputs))
        body.extend(_tag("p", f"Not exercised: {item}", class_="note") for item in device.not_exercised)
        if device.cpu_layers:
            body.append(_tag("p", f"Layers that fall back to the CPU: {', '.join(device.cpu_layers)}", class_="note"))
    if cost:
        body.extend([_tag("h2", "Cost"), _tag("p", f"The model goes {cost}.")])
    for heading, items in (("Exercised", check.exercised), ("Not exercised", check.not_exercised)):
        if items:
            body.extend([_tag("h2", heading), _tag("ul", *(_tag("li", item) for item in items))])
    if traces and traces.pairs:
        legend = (
            "Root mean square error of each tensor that both files have, "
            "relative to the source's. Point at a dot for its layer."
        )
        body.extend([_tag("h2", "Error along the network"), _plot(traces, check), _tag("p", legend, class_="note")])
    if outcome.example:
        rows = zip(check.outputs, outcome.example.wanted, outcome.example.got)
        sections = [_images(*row) for row in rows]
        body.extend([section for section in sections if section is not None][:_MAX_PICTURES])
    overwriting.write_file(
        path, html.tostring(_tag("html", head, body, lang="en"), doctype="<!DOCTYPE html>", encoding="utf-8")
    )


def _verdict(check: Check) -> Iterator[Any]:
    lines = [line for line in (check.reason, str(check.first_difference or "")) if line]
    yield _tag(
        "div",
        _tag("strong", VERDICT_WORDS[check.verdict]),
        *(_tag("p", line) for line in lines),
        class_=f"verdict {check.verdict}",
    )
    yield from (_tag("p", warning, class_="verdict undecided") for warning in check.warnings)
    if check.input_shapes:
        sizes = (", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) for shapes in check.input_shapes)
        yield _tag("p", f"{check.samples} samples at {' and '.join(sizes)}", class_="note")


def _table(outputs: Sequence[OutputCheck]) -> Any:
    rows = [_tag("tr", *(_tag("td", cell) for cell in output.cells()), class_=output.verdict) for output in outputs]
    return _tag("table", _tag("tr", *(_tag("th", heading) for heading in OutputCheck.HEADINGS)), *rows)


def _plot(traces: Traces, check: Check) -> Any:
    pairs = list(traces.pairs.values())
    levels = [math.log10(min(max(pair.error, _MIN_ERROR_SHOWN), 100)) for pair in pairs]
    low, high = math.floor(min(levels)), math.floor(max(levels)) + 1

    def height(level: float) -> float:
        return round(_HEIGHT - _MARGIN - (level - low) / (high - low) * (_HEIGHT - 2 * _MARGIN), 1)

    svg = _tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Error of each layer")
    for level in range(low, high + 1):
        svg.append(_tag("line", x1=_LEFT, x2=_WIDTH, y1=height(level), y2=height(level)))
        svg.append(_tag("text", f"1e{level}", x=_LEFT - 8, y=height(level) + 4, text_anchor="end"))
    step = (_WIDTH - _LEFT - 2 * _MARGIN) / max(len(pairs) - 1, 1)
    points = [(round(_LEFT + _MARGIN + at * step, 1), height(level)) for at, level in enumerate(levels)]
    svg.append(_tag("polyline", points=" ".join(f"{x},{y}" for x, y in points)))
    svg.append(_tag("text", "input", x=_LEFT, y=_HEIGHT - 4))
    svg.append(_tag("text", "output", x=_WIDTH, y=_HEIGHT - 4, text_anchor="end"))
    for pair, (x, y) in zip(pairs, points):
        tensor = traces.target[pair.target]
        is_first = check.first_difference is not None and check.first_difference.target_tensor == tensor.names[0]
        tip = _tag("title", f"{tensor.layer} ({tensor.kind}): {pair.error:.1e}")
        svg.append(_tag("circle", tip, cx=x, cy=y, r=6 if is_first else 3, class_="first" if is_first else ""))
        if is_first:
            side, shift = ("end", -10) if x > _WIDTH / 3 else ("start", 10)
            svg.append(_tag("text", tensor.layer[-60:], x=x + shift, y=y - 8, text_anchor=side, class_="first"))
    return svg


def _images(output: OutputCheck, want: Array, got: Array) -> Any:
    """In colour for three channels, and else the channel that is furthest off."""
    if want.size != got.size or max(want.ndim, got.ndim) < 3 or output.measure == "unmatched share":
        return None
    stacks = [_planes(side.reshape(want.shape)) for side in (want, got)]
    if min(stacks[0].shape[1:]) < _MIN_SIDE or not want.size:
        return None
    errors = np.abs(stacks[0] - stacks[1])
    channel = int(errors.max(axis=(1, 2)).argmax())
    chosen = slice(None) if len(errors) == 3 else slice(channel, channel + 1)
    own, other, error = stacks[0][chosen], stacks[1][chosen], errors[chosen].max(axis=0, keepdims=True)
    low, high = float(own.min()), float(own.max())
    figures = [
        _figure(f"source, {low:.3g} to {high:.3g}", own, low, high),
        _figure("target, on the same scale", other, low, high),
        _figure(f"difference, 0 to {error.max():.3g}", error, 0, float(error.max())),
    ]
    heading = output.name
    if len(errors) not in (1, 3):
        heading += f", channel {channel} of {len(errors)}"
    return _tag("section", _tag("h2", heading), _tag("div", *figures, class_="images"))


def _planes(values: Array) -> Array:
    values = np.nan_to_num(values.astype("float64"), posinf=0, neginf=0)
    values = np.moveaxis(values, -1, 0) if channel_axis(values.shape) == values.ndim - 1 else np.atleast_2d(values)
    values = np.atleast_2d(np.squeeze(values))
    return values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])


def _figure(caption: str, planes: Array, low: float, high: float) -> Any:
    pixels = (np.clip((planes - low) / (high - low or 1), 0, 1) * 255).astype("uint8")
    image, content = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]), io.BytesIO()
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    image.save(content, "PNG")
    address = "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
    return _tag("figure", _tag("img", src=address, alt=caption), _tag("figcaption", caption))
