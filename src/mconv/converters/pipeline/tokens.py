"""What a token of a descriptor is, by its looks."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import TypeAlias

from mconv.converters.registry import GRAPH_SUFFIXES
from mconv.support import limits

# The tensors of the model that a token names, as far as it is at hand.
TensorLookup: TypeAlias = Callable[[str], Collection[str]]
NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?f?")
ASSET = re.compile(r".+(?<!\.param)\.(bin|npy|npz|raw|dat)", re.IGNORECASE)
_FILE = re.compile(r".+?(\.param\.bin|\.(?!txt$|md$)[a-z][a-z0-9]{1,9})", re.IGNORECASE)
_UNSUPPORTED_SUFFIXES = (".vdnn", ".dlc", ".mnn", ".rknn", ".mlmodel")
MODEL_SUFFIXES = (*GRAPH_SUFFIXES, *_UNSUPPORTED_SUFFIXES)


def model_stem(model: str) -> str:
    match = _FILE.fullmatch(model)
    return model[: match.start(1)] if match else model


def suffix_of(token: str) -> str:
    return token[len(model_stem(token)) :].lower() if len(token) <= limits.MAX_PATH_LENGTH else ""


def header_of(tokens: Sequence[str]) -> tuple[list[str], list[str], int] | None:
    """The leading numbers, the shared assets, and where the first model stands."""
    numbers = list(takewhile(NUMBER.fullmatch, tokens))
    assets = list(takewhile(ASSET.fullmatch, tokens[len(numbers) :]))
    at = len(numbers) + len(assets)
    at += len(list(takewhile(NUMBER.fullmatch, tokens[at:])))
    if at == len(tokens) or not suffix_of(tokens[at]) or ASSET.fullmatch(tokens[at]):
        return None
    # Prose may well begin with something that looks like a file.
    suffix = suffix_of(tokens[at])
    if at == 0 and suffix not in MODEL_SUFFIXES and suffix not in map(suffix_of, tokens[1:]):
        return None
    return numbers, assets, at
