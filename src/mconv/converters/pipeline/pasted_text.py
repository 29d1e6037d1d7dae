"""Tells a descriptor from the text in and around it. Any word could be a tensor, so the grammar alone refuses none."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mconv.converters.pipeline.tokens import ASSET, MODEL_SUFFIXES, NUMBER, TensorLookup, header_of, suffix_of
from mconv.errors import ModelError
from mconv.support.wording import counted

_COMMENT_HINT = "remove it, or make it a comment with #"
_MAX_TITLE_LINES, _MAX_LEADING_TOKENS = 200, 10_000
_BLOCK_COMMENT = re.compile(r"(?<!\S)(/\*.*?(\*/|\Z)|<!--.*?(-->|\Z))", re.DOTALL)
_LINE_COMMENT = re.compile(r"(?<!\S)(#|//).*")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060]")
# Also as other languages and spreadsheets write it, and with a separator behind it.
_ANY_NUMBER = re.compile(r"[-+\u2212\u2013]?[.,]?\d[\d.,;']*([eE][-+]?\d+)?[f%]?[,;]?")
_PUNCTUATED = re.compile(r"[\W_]+|[\"'`(\[{<*|\u2018\u201c].*|.*[,;.:!?\"`|\u2019\u201d]")


class Line(NamedTuple):
    number: int
    words: list[str]
    is_indented: bool


def lines_of(content: str) -> list[Line]:
    """Those that hold more than comments."""
    content = _BLOCK_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), _INVISIBLE.sub("", content))
    lines = enumerate(_LINE_COMMENT.sub("", content).split("\n"), 1)
    return [Line(number, line.split(), line[0].isspace()) for number, line in lines if line.strip()]


def _comments_of(content: str) -> list[str]:
    return [match[0] for pattern in (_BLOCK_COMMENT, _LINE_COMMENT) for match in pattern.finditer(content)]


def _is_meant_as_number(word: str) -> bool:
    return _ANY_NUMBER.fullmatch(word) is not None


def _is_name(word: str) -> bool:
    """Whether a file or a tensor may be called so."""
    return word.isprintable() and not _PUNCTUATED.fullmatch(word) and not _LINE_COMMENT.match(word)


def _is_prose(line: Line) -> bool:
    """Whether it starts as a sentence or a heading does, or is several plain words."""
    first = line.words[0]
    starts_a_sentence = first.isalpha() and (not first.isascii() or (first.istitle() and len(first) > 1))
    return starts_a_sentence or (len(line.words) > 2 and all(map(str.isalpha, line.words)))


def _require_no_line_numbers(path: Path, lines: Sequence[Line]) -> None:
    """They may be in front of the lines, between them or above them, and would pass for the descriptor's numbers."""

    def count_up(words: Sequence[str]) -> bool:
        return len(words) > 2 and all(word == str(number) for number, word in enumerate(words, 1))

    texts, half = [" ".join(line.words) for line in lines], len(lines) // 2
    is_between = count_up(texts[::2]) and _is_meant_as_number(lines[1].words[0])
    is_above = count_up(texts[:half]) and all(len(line.words) > 1 for line in lines[-1:])
    if count_up([line.words[0] for line in lines]) or is_between or is_above:
        raise ModelError(
            f"{path} seems to hold its own line numbers, which would be read as numbers of the pipeline",
            "remove them; if they belong to it, join two lines",
        )


def _misplaced(path: Path, line: int, word: str, what: str) -> ModelError:
    """The error for a word that is not `what` its place asks for."""
    place = f'{path}, line {line}: "{word[:60]}"'
    if _is_meant_as_number(word):
        hint = "write numbers as in -0.25, with a decimal point, and with only white space between them"
        return ModelError(f"{place} is not a number as a descriptor has them", hint)
    if re.search("[,;|]", word):
        return ModelError(f"{place} is no {what}", "put only white space between names, and # before a comment")
    return ModelError(f"{place} is no {what}", _COMMENT_HINT)


def _first_line(lines: Sequence[Line]) -> int | None:
    """Where the descriptor begins, below any title."""
    tokens, start = list(islice((word for line in lines for word in line.words), _MAX_LEADING_TOKENS)), 0
    for at, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if header_of(tokens[start:]):
            return at
        start += len(line.words)
    return None


def holds_descriptor(content: str) -> bool:
    return _first_line(lines_of(content)) is not None


def own_lines(path: Path, content: str) -> tuple[list[Line], list[str]]:
    """The lines without a title and comments, and notes of what was left out."""
    lines, comments = lines_of(content), _comments_of(content)
    first = _first_line(lines)
    for line in lines[:first]:
        _require_title(path, line, lines)
    only_line = content.split("\n")[lines[0].number - 1] if len(lines) == 1 else ""
    if any(_is_model(word) for comment in _comments_of(only_line) for word in comment.split()):
        raise ModelError(
            f"{path} is one line with models in a comment, whose end may have been lost", "remove the comment"
        )
    if first is None:
        hint = "a descriptor is numbers, then .bin assets, then model files, each with the names of its tensors"
        raise ModelError(f"{path} is no pipeline descriptor", hint)
    _require_no_line_numbers(path, lines[first:])
    notes = [f"{path.name}: skipped {counted(first, 'line')} above the descriptor"] if first else []
    if comments:
        notes.append(f"{path.name}: skipped {counted(len(comments), 'comment')}")
    return lines[first:], notes


def _is_model(token: str) -> bool:
    return suffix_of(token) in MODEL_SUFFIXES


def _require_title(path: Path, line: Line, lines: Sequence[Line]) -> None:
    """Refuses to skip a line that seems to be a part of the descriptor, and names what has kept it from being one."""
    if len(line.words) == 1 and line.words[0].isdigit():  # web pages are full of them
        return
    numbers = sum(map(_is_meant_as_number, line.words))
    names = [word.strip("\"'`,;") for word in line.words]
    if 2 * numbers <= len(names) and not any(_is_model(name) or ASSET.fullmatch(name) for name in names):
        return
    for later in lines[lines.index(line) :]:
        for word in later.words:
            if not NUMBER.fullmatch(word) and not (ASSET.fullmatch(word) and _is_file_name(word)):
                raise _misplaced(path, later.number, word, "number, asset or model in its place")


def _is_file_name(token: str) -> bool:
    return _is_name(token) and not re.search("[,;|]", token)


def require_stages(path: Path, lines: Sequence[Line], suffixes: Collection[str], tensors_of: TensorLookup) -> None:
    """Refuses the first word that would be read as a file or a tensor, but is hardly meant as one."""
    is_one_a_line = not any(suffix_of(word) in suffixes for line in lines for word in line.words[1:])
    model, taken, is_whole = "", 0, False
    for line in lines:
        first, has_model = line.words[0], any(suffix_of(word) in suffixes for word in line.words)
        may_be_other_text = is_whole and not has_model and not line.is_indented
        if (
            may_be_other_text
            and (_is_prose(line) or (is_one_a_line and suffix_of(first)))
            and first not in tensors_of(model)
        ):
            message = f'{path}, line {line.number}: "{" ".join(line.words)[:60]}" is no stage'
            raise ModelError(message, f"{_COMMENT_HINT}; if these are more tensors of {model}, indent them")
        for word in line.words:
            if suffix_of(word) in suffixes or (ASSET.fullmatch(word) and not taken):
                if not _is_file_name(word):
                    raise _misplaced(path, line.number, word, "name of a file")
                if suffix_of(word) in suffixes:
                    model, taken = word, 0
            elif model:
                taken += 1
                if not NUMBER.fullmatch(word) and not _is_tensor_name(word) and word not in tensors_of(model):
                    raise _misplaced(path, line.number, word, f"tensor of {model}")
        if has_model:
            is_whole = taken > 1


def _is_tensor_name(token: str) -> bool:
    return _is_name(token) and not _is_meant_as_number(token) and not ASSET.fullmatch(token)
