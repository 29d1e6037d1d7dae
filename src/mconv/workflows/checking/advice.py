"""What a check advises, in words that a shell takes as they are."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

MAX_KEPT = 16  # layers that a message lists for --keep-float


def keep_float_flags(layers: Iterable[str]) -> str:
    return shlex.join(word for name in layers for word in ("--keep-float", name))


def for_overflow_in_file(target: Path, is_quantized: bool, layers: Sequence[str]) -> str:
    """For an ncnn file of any origin, which a conversion to ncnn can protect."""
    files = shlex.join([str(target), str(target.with_name(f"{target.stem}-fp32.param"))])
    flags = "--device arm" if is_quantized or len(layers) > MAX_KEPT else keep_float_flags(layers)
    return f"`mconv convert {files} {flags}` keeps them in fp32"
