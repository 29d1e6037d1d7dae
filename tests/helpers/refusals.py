"""Conversions of the op tables that may be refused, or may narrow their sizes, only if they are listed."""

from pathlib import Path

import mconv
from helpers.runtimes import takes

_LIST = Path(__file__).parents[1] / "cases" / "refusals.txt"
EXPECTED = {line for line in _LIST.read_text().splitlines() if not line.startswith("#")}


def convert_unless_listed(case_name, source, target, arrays, **options):
    """The conversion, or None if it is listed as one that is refused or does not take these arrays."""
    try:
        conversion = mconv.convert(source, target, check=False, **options)
        outcome = "" if takes(conversion, arrays) else "narrowed"
    except mconv.ModelError:
        outcome = "refused"
    line = f"{target.name} {case_name}"
    listed = next((each for each in ("refused", "narrowed") if f"{each} {line}" in EXPECTED), "")
    assert outcome == listed, f"{line} is {outcome or 'converted'}, unlike what {_LIST.name} says"
    return None if outcome else conversion
