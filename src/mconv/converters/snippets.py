"""What the formats share to print the few lines that run a model in its own runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mconv.converters.loops import Loop
from mconv.results import Port
from mconv.support import text

LANGUAGES = ("python", "cpp")


@dataclass(frozen=True)
class Model:
    """A model file whose inputs have fixed shapes, as the runtime takes them."""

    path: Path
    weights: Path
    inputs: Sequence[Port]
    outputs: Sequence[str]
    is_binary: bool
    # For a model with state. `outputs` then leaves out those of the state.
    loop: Loop | None = None


def c_string(name: object) -> str:
    """A C string literal. Octal escapes have a fixed length, and a question mark could start a trigraph."""
    letters = [
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode(str(name))
    ]
    return '"' + "".join(letters) + '"'


def c_sizes(sizes: Sequence[object] | None) -> str:
    return ", ".join(map(str, sizes or ()))


def c_program(headers: Sequence[str], body: Sequence[str]) -> list[str]:
    return [*(f"#include <{header}>" for header in headers), "", "int main() {", *(f"    {line}" for line in body), "}"]


def c_type(dtype: str, half: str) -> str:
    """`half` is the runtime's own name for float16."""
    return {"float32": "float", "float64": "double", "float16": half, "bool": "bool"}.get(dtype, f"{dtype}_t")


def numpy_zeros(port: Port) -> str:
    return f"np.zeros({port.shape}, {port.dtype!r})"
