"""Turns files into text in any common encoding, and names into text that is safe to show."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress
from pathlib import Path

from mconv.errors import ModelError
from mconv.support import limits

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        if path.exists() and not path.is_file() and not path.is_dir():
            raise ModelError(f"{path} is a pipe or a device, which cannot be read twice", "save it to a file first")
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        hint = "name the model file itself" if path.is_dir() else "check the path and its permissions"
        raise ModelError(f"cannot read {path}: {error.strerror}", hint) from None


def read_whole(path: Path) -> bytes:
    """A graph or another file that has to fit into memory."""
    with suppress(OSError):  # reading reports it
        limits.require(path.stat().st_size, limits.LARGEST_TEXT, f"{path} has", "bytes")
    return read_bytes(path)


def read_text(path: Path) -> str:
    return decode(read_whole(path))


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 survive as surrogates, so that names can be written back unchanged."""
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), None)
    if encoding is None and len(data) > 8 and (not any(data[1:8:2]) or not any(data[0:8:2])):
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    text = data.decode(encoding, "replace") if encoding else data.decode("utf-8-sig", "surrogateescape")
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "").rstrip("\0\x1a"))


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def printable(name: str) -> str:
    """With escapes in the place of what would steer a terminal or break XML."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
