"""Repairs what copying and pasting did to a graph: its encoding, its line breaks and the clutter around it.

It changes no token, which is why the readers and the checker may both rely on it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mconv.errors import ModelError
from mconv.support import limits
from mconv.support.text import decode
from mconv.support.wording import counted

NCNN_MAGIC = 7767517
_PARAM_HEADER = re.compile(rf"{NCNN_MAGIC}\s+([0-9]{{1,10}})\s+[0-9]{{1,10}}(?!\S)")
_HEADER_OF_2017 = re.compile(r"\s*[0-9]{1,7}[ \t]+[0-9]{1,7}[ \t]*\n\s*Input\s")
_TOKEN = re.compile(r'-?\d+="[^"\n]*"|\S+')
_PARAM = re.compile(r"-?\d+=")
_BROKEN_PARAM = re.compile(r"[-+.\d\s]*=|,|[-+]?\d*[.,]\d\S*( |$)(?![^\W\d])")
_NET = re.compile(r"<net\s")


class Row(NamedTuple):
    """The tokens of one ncnn layer, and the line on which it starts."""

    line: int
    tokens: list[str]


@dataclass
class Repaired:
    text: str
    repairs: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def summary(self, path: Path) -> list[str]:
        return [f"{path.name}: {'; '.join(self.repairs)}"] if self.repairs else []


def holds_net(text: str) -> bool:
    return bool(_NET.search(text) and re.search(r"<layers\b", text))


def holds_param(text: str) -> bool:
    return bool(
        _PARAM_HEADER.search(text) or _PARAM_HEADER.search(_without_line_numbers(text)) or _HEADER_OF_2017.match(text)
    )


def _without_line_numbers(text: str) -> str:
    """Removes line numbers that stand in front of every line, or on lines of their own between them."""
    lines = text.split("\n")
    first = next((index for index, line in enumerate(lines) if str(NCNN_MAGIC) in line), 0)
    if re.fullmatch(rf"\s*1[\s:|.]*{NCNN_MAGIC}\s*", lines[first]):
        for number, index in enumerate(range(first, len(lines)), 1):
            lines[index] = re.sub(rf"^\s*{number}[\s:|.]*", "", lines[index], count=1)
    elif [line.strip() for line in lines[first + 1 : first + 4 : 2]] == ["2", "3"]:
        lines[first + 1 :] = ["" if line.strip().isdigit() else line for line in lines[first + 1 :]]
    return "\n".join(lines)


def repair_param(path: Path, data: bytes) -> Repaired:
    """One layer per line. `rows` holds the counts first, and then the layers."""
    original = decode(data)
    text = _without_line_numbers(original)
    header = _PARAM_HEADER.search(text)
    if header is None:
        if not _HEADER_OF_2017.match(text):
            raise ModelError(f"{path} has no ncnn header", "check that the file is whole")
        rows = [Row(number, line.split()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return Repaired(text, rows=rows)
    limits.require(int(header[1]), limits.MAX_LAYERS, f"{path} counts", "layers")
    above = text[: header.start()]
    repaired = Repaired("")
    if text != original:
        repaired.repairs.append("removed the line numbers")
    if above.strip():
        repaired.repairs.append(f"skipped {counted(len(above.splitlines()), 'line')} above the magic number")
    lines = enumerate(text[header.start() :].split("\n"), above.count("\n") + 1)
    tokens = [(number, token) for number, line in lines for token in _TOKEN.findall(line)]
    repaired.rows = [Row(tokens[1][0], [tokens[1][1], tokens[2][1]])]
    at = _take_layers(tokens, repaired)
    layers, expected = len(repaired.rows) - 1, int(tokens[1][1])
    if at < len(tokens):
        if layers < expected:
            raise ModelError(
                f"{path}, line {tokens[at][0]}: "
                f'layer {layers + 1} of {expected} cannot be read at "{tokens[at][1][:40]}"',
                "a layer is `Type name input-count output-count inputs outputs id=value`; check this line and the one "
                "above, and whether the file is cut off",
            )
        if layers == expected > 0:
            _require_no_stray_params(path, tokens[at - 1][0], tokens[at:], repaired)
        repaired.repairs.append(f"skipped {counted(tokens[-1][0] - tokens[at][0] + 1, 'line')} after the last layer")
    repaired.text = "\n".join([str(NCNN_MAGIC), *(" ".join(row.tokens) for row in repaired.rows), ""])
    return repaired


def _require_no_stray_params(path: Path, last_line: int, rest: list[tuple[int, str]], repaired: Repaired) -> None:
    """Text after the last layer is clutter only if it cannot be meant as a part of that layer."""
    line = rest[0][0]
    words = [token for number, token in rest[:8] if number == line]
    shown = " ".join(words)
    if line != last_line:
        is_stray = bool(_BROKEN_PARAM.match(shown))
    elif repaired.rows[0].line == last_line:  # with the line breaks gone, the foot of a page follows on the same line
        is_stray = not shown[0].isalpha() or "=" in shown
    else:
        is_stray = True
    if is_stray:
        raise ModelError(
            f'{path}, line {line}, layer "{" ".join(repaired.rows[-1].tokens[:2])}": "{shown[:40]}" is no param',
            "write each param as id=value, with no spaces in it, and remove any other text from the line",
        )


def _take_layers(tokens: list[tuple[int, str]], repaired: Repaired) -> int:
    """The counts of a layer fix where its names end, and its params last while tokens look like `id=`."""
    at, reflowed = 3, False
    while at + 4 <= len(tokens) and all(re.fullmatch(r"[0-9]{1,7}", token) for _, token in tokens[at + 2 : at + 4]):
        end = at + 4 + int(tokens[at + 2][1]) + int(tokens[at + 3][1])
        if end > len(tokens) or not re.match(r"[A-Za-z_]", tokens[at][1]):
            break
        while end < len(tokens) and _PARAM.match(tokens[end][1]):
            end += 1
        reflowed |= tokens[at][0] == tokens[at - 1][0] or tokens[at][0] != tokens[end - 1][0]
        repaired.rows.append(Row(tokens[at][0], [token for _, token in tokens[at:end]]))
        at = end
    if reflowed:
        repaired.repairs.append("restored the line breaks")
    return at


def repair_xml(path: Path, data: bytes) -> Repaired:
    """The net element alone, on the lines on which it stood."""
    text = decode(data)
    comments_blanked = re.sub(
        r"<!--.*?(-->|\Z)", lambda comment: re.sub(r"[^\n]", " ", comment[0]), text, flags=re.DOTALL
    )
    if "<!ENTITY" in comments_blanked:
        raise ModelError(
            f"{path} declares XML entities, which no IR file has", "remove its DOCTYPE, or get the file again"
        )
    opening, closing = _NET.search(comments_blanked), comments_blanked.rfind("</net>")
    start = opening.start() if opening else 0
    end = closing + len("</net>") if closing > 0 else len(text)
    repairs = []
    for clutter, place in ((comments_blanked[:start], "above"), (comments_blanked[end:], "after")):
        if lines := [line for line in re.sub(r"<[?!][^<>]*>", "", clutter).splitlines() if re.search(r"[^\d\s]", line)]:
            repairs.append(f"skipped {counted(len(lines), 'line')} {place} the model")
    body = comments_blanked[start:end]
    try:
        body.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, start + error.start) + 1
        raise ModelError(f"{path}, line {line}: the text is not UTF-8", "save the file as UTF-8") from None
    if "\xa0" in text and re.search(r">\s*\xa0|<\w+\xa0", text):
        body = body.replace("\xa0", " ")
    # Numbers between two tags are line numbers, unless they are the content of an element.
    if re.search(r">\s*\d[\d\s:|]*(<(?!/dim>)|\Z)", body):  # a quick look first, as the rest is slow
        body = re.sub(r"(<(/?)[^<>]*?(/?)>)(\s*\d[\d\s:|]*)(?=<(/?)|\Z)", _drop_line_number, body)
    if len(body) != end - start:
        repairs.append("removed the line numbers")
    return Repaired("\n" * text.count("\n", 0, start) + body, repairs)


def _drop_line_number(match: re.Match[str]) -> str:
    tag, closes, is_empty, digits, next_closes = match.groups()
    is_content = not closes and not is_empty and next_closes != ""
    return match[0] if is_content else tag + "\n" * digits.count("\n")
