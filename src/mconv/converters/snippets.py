"""What the formats share to print the few lines that run a model in its own runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mconv.converters.loops import Feed, Loop, c_loop
from mconv.errors import ModelError
from mconv.support import text
from mconv.support.selection import Preprocessing

LANGUAGES = ("python", "cpp")


@dataclass(frozen=True)
class Model:
    """A model file, and its inputs as the runtime takes them."""

    path: Path
    weights: Path
    feeds: Sequence[Feed]
    outputs: Sequence[str]
    is_binary: bool
    # For a model with state. `feeds` and `outputs` then leave out those of the state.
    loop: Loop | None
    # By the name of an input: what the model does itself, and what the snippet is to do.
    built_in: Mapping[str, Preprocessing]
    preprocessing: Mapping[str, Preprocessing]


def not_as_saved(model: Model) -> ModelError:
    """For a pasted file, which mconv can read and its runtime cannot."""
    message = f"{model.path} needs repairs before its runtime can load it"
    return ModelError(message, "write a clean copy with `mconv convert`, and inspect that")


def python_inputs(feeds: Sequence[Feed]) -> list[str]:
    return ["inputs = {", *(f"    {feed.port.name!r}: {feed.numpy()}," for feed in feeds), "}"]


def c_string(name: object) -> str:
    """A C string literal. Octal escapes have a fixed length, and a question mark could start a trigraph."""
    letters = [
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode(str(name))
    ]
    return '"' + "".join(letters) + '"'


def c_sizes(sizes: Sequence[object] | None) -> str:
    return ", ".join(map(str, sizes or ()))


def c_program(includes: Sequence[str], body: Sequence[str]) -> list[str]:
    """`includes` are the lines for the runtime's header."""
    standard = [f"#include <{header}>" for header in ("algorithm", "cstdint", "iostream", "vector")]
    return [*standard, "", *includes, "", "int main() {", *(f"    {line}" for line in body), "}"]


def c_data(name: str, feed: Feed, half: str = "") -> list[str]:
    """A vector with the elements of an input. `half` is the runtime's own name for float16."""
    types = {"float32": "float", "float64": "double", "float16": half, "bool": "uint8_t"}
    kind = types.get(feed.port.dtype, f"{feed.port.dtype}_t")
    size = " * ".join(size if size.isalnum() else f"({size})" for size in feed.sizes) or "1"
    element = f"{half}(float({feed.c_element()}))" if kind == half else feed.c_element()
    return [
        f"std::vector<{kind}> {name}({size});",
        f"for (size_t i = 0; i < {name}.size(); i++) {name}[i] = {element};",
    ]


def c_calls(model: Model, call: Sequence[str], report: Sequence[str], scores: tuple[str, str, str]) -> list[str]:
    """One call, or the loop of a model with state. `report` prints the outputs' shapes; for `scores` see `c_loop`."""
    if model.loop and model.loop.prompt:
        return c_loop(model.loop, call, scores)
    return c_loop(model.loop, [*call, *report], scores) if model.loop else [*call, *report]
