"""Prints the lowest version that pyproject.toml allows of each package that users install, as arguments for pip."""

import re
import sys
import tomllib
from pathlib import Path

USERS_EXTRAS = ("dask",)


def pinned(requirement: str) -> str:
    bound = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if not bound:
        sys.exit(f'"{requirement}" in pyproject.toml must start with a lower bound')
    return f"{bound[1]}=={bound[2]}"


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [each for extra in USERS_EXTRAS for each in project["optional-dependencies"][extra]]
    print(*map(pinned, [*project["dependencies"], *extras]))
