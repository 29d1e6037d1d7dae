"""Turns files into text in any of Unicode's encodings, and names into text that is safe to show."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path

from mconv.errors import ModelError
from mconv.support import limits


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
        limits.require(path.stat().st_size, limits.MAX_TEXT_BYTES, f"{path} has", "bytes")
    return read_bytes(path)


def read_text(path: Path) -> str:
    return decode(read_whole(path))


def decode(data: bytes) -> str:
    """Text with Unix line ends. Bytes that are not UTF-8 survive as surrogates, so that names stay as they are."""
    encoding = json.detect_encoding(data)  # UTF-8, UTF-16 or UTF-32, with or without a BOM
    text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    return re.sub(r"\r\r*\n?", "\n", text.replace("\ufeff", "").rstrip("\0\x1a"))


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def printable(name: str) -> str:
    """The name with escapes in the place of what would steer a terminal or break XML."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
