"""How results look on a terminal."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from mconv.errors import MconvError, Obstacle
from mconv.results import Check, Conversion, Inspection, Port
from mconv.text import FORMAT_NAMES

_MOST_OF_A_KIND = 3
_VERDICTS = {"equivalent": "equivalent", "different": "NOT equivalent", "undecided": "could not decide"}


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    from rich.console import Console
    from rich.markup import escape

    with Console(stderr=True).status("starting") as status:
        yield lambda step: status.update(escape(step))


def _table(rows: Sequence[Sequence[str]], file: TextIO) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip(), file=file)


def _shape(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def _ports(inputs: Sequence[Port], outputs: Sequence[Port], file: TextIO) -> None:
    _table(
        [
            (side, port.name, port.dtype, _shape(port.shape))
            for side, ports in (("input", inputs), ("output", outputs))
            for port in ports
        ],
        file,
    )


def _notes(notes: Sequence[str]) -> None:
    for note in notes:
        print(f"warning: {note}", file=sys.stderr)


def _obstacles(obstacles: Sequence[Obstacle], file: TextIO) -> None:
    totals, seen = Counter(obstacle.reason for obstacle in obstacles), Counter[str]()
    for obstacle in obstacles:
        seen[obstacle.reason] += 1
        if seen[obstacle.reason] <= _MOST_OF_A_KIND:
            print(f"  {obstacle}", file=file)
        if seen[obstacle.reason] == _MOST_OF_A_KIND < totals[obstacle.reason]:
            print(
                f"  and {totals[obstacle.reason] - _MOST_OF_A_KIND} more for the same reason (--json lists all)",
                file=file,
            )


def show_error(error: MconvError) -> None:
    print(f"error: {error.message}", file=sys.stderr)
    _obstacles(error.obstacles, sys.stderr)
    if error.hint:
        print(f"hint: {error.hint}", file=sys.stderr)


def show_check(check: Check, file: TextIO) -> None:
    if check.outputs:
        trials = [" ".join(map(_shape, shapes.values())) or "no inputs" for shapes in check.input_shapes]
        print(f"checked at {' and '.join(trials)}", file=file)
        rows = [
            (
                out.name,
                out.measure,
                "-" if out.error is None else f"{out.error:.1e}",
                f"{out.limit:.0e}",
                out.verdict,
                out.detail,
            )
            for out in check.outputs
        ]
        _table([("output", "measure", "error", "limit", "verdict", ""), *rows], file)
    print(_VERDICTS[check.verdict] + (f": {check.reason}" if check.reason else ""), file=file)


def show_conversion(conversion: Conversion, file: TextIO) -> None:
    _notes(conversion.notes)
    print(f"wrote {' and '.join(map(str, conversion.files))}", file=file)
    _ports(conversion.inputs, conversion.outputs, file)
    if conversion.check:
        show_check(conversion.check, file)


def show_inspection(inspection: Inspection, with_layers: bool, file: TextIO) -> None:
    _notes(inspection.notes)
    stored = "no weights file" if inspection.weight_bytes is None else f"{inspection.weight_bytes:,} bytes"
    print(
        f"{FORMAT_NAMES[inspection.format]}, {len(inspection.layers)} layers, "
        f"{inspection.weight_count:,} weights, {stored}",
        file=file,
    )
    _ports(inspection.inputs, inspection.outputs, file)
    print("layers", file=file)
    if with_layers:
        _table([(layer.number, layer.type, layer.name) for layer in inspection.layers], file)
    else:
        _table(
            [(kind, str(count)) for kind, count in Counter(layer.type for layer in inspection.layers).most_common()],
            file,
        )
    for target, obstacles in inspection.obstacles.items():
        print(f"to {FORMAT_NAMES[target]}: {'blocked' if obstacles else 'open'}", file=file)
        _obstacles(obstacles, file)
