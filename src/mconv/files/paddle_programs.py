"""Reads a Paddle program in the JSON form of Paddle 3, into which Paddle itself translates the older form."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mconv.support import text

TRANSLATED = "model.json"
INPUTS = ("data", "feed")
# Paddle writes its header first, but a formatter may have changed the order of the keys.
_MAGIC = re.compile(r'\s*\{\s*("base_code"\s*:\s*\{[^{}]*"magic"\s*:\s*"pir"|"program"\s*:\s*\{\s*"regions")')


def holds_program(content: str) -> bool:
    return _MAGIC.match(content) is not None


def is_old_program(path: Path) -> bool:
    return not holds_program(text.decode(text.read_bytes(path, 4096)))


def translate(path: Path, folder: Path) -> None:
    """Only for a child process, as Paddle crashes on some damaged files."""
    import paddle

    paddle.enable_static()
    program = paddle.pir.translate_to_pir(paddle.base.core.ProgramDesc(path.read_bytes()))
    paddle.base.core.serialize_pir_program(program, str(folder / TRANSLATED))


def load_program(path: Path) -> tuple[Any, list[Any]]:
    """The whole document, and the list of its ops."""
    document = json.loads(text.read_text(path))
    return document, document["program"]["regions"][0]["blocks"][0]["ops"]


def kind_of(op: Any) -> str:
    """Without the number of its dialect."""
    return op["#"].partition(".")[2] or op["#"]


def results_of(op: Any) -> list[Any]:
    return op["O"] if isinstance(op["O"], list) else [op["O"]]


def attributes_of(op: Any) -> dict[str, Any]:
    return {} if kind_of(op) == "p" else {each["N"]: _plain(each["AT"]) for each in op.get("A", ())}


def _plain(attribute: Any) -> Any:
    kind, value = kind_of(attribute), attribute.get("D")
    if "VD" in attribute:  # infinity or NaN
        return float(attribute["VD"])
    if kind in ("a_i32", "a_i64"):
        return int(value)
    return [*map(_plain, value)] if kind == "a_array" else value[-1] if kind == "a_scalar" else value


def tensor_names(ops: Sequence[Any]) -> dict[int, str]:
    """Only ports and weights have names in the file. Any other tensor is named after its op and the op's number."""
    names: dict[int, str] = {}
    for number, op in enumerate(ops):
        kind = kind_of(op)
        name = (
            op["A"][3]
            if kind == "p"
            else attributes_of(op)["name"]
            if kind in (*INPUTS, "fetch")
            else f"{kind.rstrip('_')}.{number}"
        )
        names |= {result["%"]: f"{name}:{at}" if at else str(name) for at, result in enumerate(results_of(op))}
    return names
