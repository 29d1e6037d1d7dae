"""Takes a file's content out of the Markdown code fence in which it was pasted."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from mconv.errors import ModelError

# On a line of its own, perhaps with a language, or at an end of a line that has lost its breaks.
_FENCE = re.compile(r"^[ \t]*(?:```+|~~~+)(?:[ \t]*[a-zA-Z]+[ \t]*$|[a-zA-Z]+[ \t])?|```[ \t]*$", re.MULTILINE)
_MAX_FENCES = 100


def split_at_fences(content: str) -> list[str]:
    return _FENCE.split(content, _MAX_FENCES)


def unfenced(path: Path, content: str, is_wanted: Callable[[str], bool]) -> tuple[str, list[str]]:
    """The one part that is wanted, on the lines on which it stood, and notes of what was left out."""
    parts = split_at_fences(content)
    if len(parts) == 1:
        return content, []
    fenced = [at for at in range(1, len(parts), 2) if parts[at].strip()]
    wanted = [at for at, part in enumerate(parts) if is_wanted(part)] or fenced
    if len({*wanted, *fenced[: len(parts) - 2]}) != 1:
        raise ModelError(
            f"{path} has code fences (```), and it is not clear which part of it is meant",
            "remove the fences and all other text",
        )
    above, own, below = "".join(parts[: wanted[0]]), parts[wanted[0]], "".join(parts[wanted[0] + 1 :])
    notes = [f"{path.name}: skipped the text outside the code fence"] if (above + below).strip() else []
    return "\n" * above.count("\n") + own, notes
