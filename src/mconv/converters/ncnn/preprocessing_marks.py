"""Notes built-in preprocessing in the name of an Input layer, since ncnn has no metadata.

Applications feed the blob, whose name stays. The layer's looks like
`image/preprocessed:mean=127.5:scale=127.5:reversed`. Numbers that would not fit are left out.
"""

from __future__ import annotations

import re

from mconv.converters.ncnn.assembly import legal_name
from mconv.support.selection import Preprocessing

_MAX_NAME_LETTERS, _MAX_NUMBERS = 24, 4
_MARK = re.compile(r"/preprocessed(?::mean=([^:]+):scale=([^:]+))?(:reversed)?$")


def marked(name: str, steps: Preprocessing | None) -> str:
    if steps is None:
        return name
    parts = [f"{legal_name(name)[:_MAX_NAME_LETTERS]}/preprocessed"]
    if 0 < max(len(steps.mean), len(steps.scale)) <= _MAX_NUMBERS:
        for key, numbers in (("mean", steps.mean), ("scale", steps.scale)):
            parts.append(f"{key}={','.join(f'{number:.7g}' for number in numbers)}")
    if steps.reverse:
        parts.append("reversed")
    return ":".join(parts)


def mark_of(layer_name: str) -> Preprocessing | None:
    """Its mean and scale are empty where the name does not have them."""
    match = _MARK.search(layer_name)
    if match is None:
        return None
    try:
        mean, scale = (tuple(map(float, numbers.split(","))) if numbers else () for numbers in match.group(1, 2))
    except ValueError:
        return None
    return None if 0 in scale else Preprocessing(1, mean, scale, bool(match[3]))
