"""The token form: NUMBER* ASSET* (NUMBER* MODEL ASSET? TENSOR*)+, with any white space between."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from mconv.converters.registry import GRAPH_SUFFIXES
from mconv.converters.writer import Names
from mconv.errors import ModelError
from mconv.ir.pipeline import Pipeline, Stage
from mconv.support import files, limits
from mconv.support.wording import counted

# The tensors of the model that a token names, as far as it is at hand.
TensorLookup: TypeAlias = Callable[[str], Collection[str]]
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?f?")
_ASSET = re.compile(r".+(?<!\.param)\.(bin|npy|npz|raw|dat)", re.IGNORECASE)
_FILE = re.compile(r".+?(\.param\.bin|\.(?!txt$|md$)[a-z][a-z0-9]{1,9})", re.IGNORECASE)
_UNSUPPORTED_SUFFIXES = (".vdnn", ".tflite", ".dlc", ".mnn", ".rknn", ".mlmodel")
_MODEL_SUFFIXES = (*GRAPH_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
_INPUT_NAME = re.compile(r"(in|inp|input\w*|im|img|image\w*|data|x)([\W_\d].*)?", re.IGNORECASE)
_MAX_TITLE_LINES, _MAX_LEADING_TOKENS = 200, 10_000


def model_stem(model: str) -> str:
    match = _FILE.fullmatch(model)
    return model[: match.start(1)] if match else model


def _suffix(token: str) -> str:
    return token[len(model_stem(token)) :].lower() if len(token) <= limits.MAX_PATH_LENGTH else ""


def _header(tokens: Sequence[str]) -> tuple[list[str], list[str], int] | None:
    """The leading numbers, the shared assets, and where the first model stands."""
    numbers = list(takewhile(_NUMBER.fullmatch, tokens))
    assets = list(takewhile(_ASSET.fullmatch, tokens[len(numbers) :]))
    at = len(numbers) + len(assets)
    at += len(list(takewhile(_NUMBER.fullmatch, tokens[at:])))
    if at == len(tokens) or not _suffix(tokens[at]) or _ASSET.fullmatch(tokens[at]):
        return None
    # Prose may well begin with something that looks like a file.
    suffix = _suffix(tokens[at])
    if at == 0 and suffix not in _MODEL_SUFFIXES and suffix not in map(_suffix, tokens[1:]):
        return None
    return numbers, assets, at


def first_line(lines: Sequence[str]) -> int | None:
    """Where the descriptor begins, below any title."""
    tokens, start = " ".join(lines).split(maxsplit=_MAX_LEADING_TOKENS)[:_MAX_LEADING_TOKENS], 0
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if line.split() and _header(tokens[start:]):
            return number
        start += len(line.split())
    return None


def parse(path: Path, content: str, tensors_of: TensorLookup) -> Pipeline:
    lines = [line for line in content.split("\n") if line.strip()]
    first = first_line(lines)
    tokens = " ".join(lines[first:]).split()
    if first is None or not (header := _header(tokens)):
        hint = "a descriptor is numbers, then .bin assets, then model files, each with the names of its tensors"
        raise ModelError(f"{path} is no pipeline descriptor", hint)
    numbers, assets, first_model = header
    pipeline = Pipeline(numbers, assets)
    if first:
        pipeline.notes.append(f"{path.name}: skipped {counted(first, 'line')} above the descriptor")
    suffixes = {*_MODEL_SUFFIXES, _suffix(tokens[first_model])}
    starts = [at for at in range(first_model, len(tokens)) if _suffix(tokens[at]) in suffixes]
    limits.require(len(starts), limits.MAX_STAGES, f"{path} has", "stages")
    leading_numbers, names = [tokens[len(numbers) + len(assets) : first_model]], Names()
    for start, end in zip(starts, [*starts[1:], len(tokens)]):
        model, *rest = tokens[start:end]
        asset = rest.pop(0) if rest and _ASSET.fullmatch(rest[0]) else None
        count = len(rest)
        # Numbers before the next model lead its group, unless this model has tensors of such names.
        while (
            end < len(tokens)
            and count
            and _NUMBER.fullmatch(rest[count - 1])
            and rest[count - 1] not in tensors_of(model)
        ):
            count -= 1
        tensors = rest[:count]
        leading_numbers.append(rest[count:])
        split = _guess_split(tensors)
        name = names.claim(PurePosixPath(model_stem(model)).name)
        pipeline.stages.append(Stage(name, model, tensors[:split], tensors[split:], asset, split_is_guess=True))
    _form_groups(pipeline, leading_numbers)
    require_safe_entries(path, pipeline)
    return pipeline


def _guess_split(tensors: Sequence[str]) -> int:
    """How many of the tensors are inputs, by their names. At least one is."""
    for at, name in enumerate(tensors[1:], 1):
        if name.lower().startswith("out"):
            return at
    named_as_inputs = len(list(takewhile(_INPUT_NAME.fullmatch, tensors)))
    return max(min(named_as_inputs, len(tensors) - 1), 1)


def _form_groups(pipeline: Pipeline, leading_numbers: Sequence[list[str]]) -> None:
    """Nothing marks the end of a group. Its stages' names do where they begin alike, and else the next numbers."""
    starts = [at for at, numbers in enumerate(leading_numbers) if numbers]
    names, length = Names(), len(pipeline.stages)
    for start, end in zip(starts, [*starts[1:], None]):
        stages = pipeline.stages[start:end]
        words = [re.split(r"[_\-.]", PurePosixPath(model_stem(stage.model)).name) for stage in stages]
        same_prefix = next((at for at, own in enumerate(words) if own[0] != words[0][0]), len(words))
        if same_prefix > 1:
            length = same_prefix
        elif end:  # or else the last group is as long as the one before
            length = len(stages)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*words[:length]))]
        name = names.claim("_".join(shared) or f"group{len(pipeline.groups) + 1}")
        pipeline.groups[name] = leading_numbers[start]
        for stage in stages[:length]:
            stage.group = name


def require_safe_entries(path: Path, pipeline: Pipeline) -> None:
    for entry in (*(stage.model for stage in pipeline.stages), *pipeline.all_assets()):
        if not files.stays_inside(entry):
            raise ModelError(
                f"{path} names {entry[:200]}, which lies outside its folder",
                "name the file relative to that folder, or use --bind",
            )


def tokens_of(pipeline: Pipeline) -> list[list[str]]:
    """One line for the header, for the numbers of each group and for each stage."""
    lines, opened_groups = [pipeline.numbers, pipeline.assets], set()
    for stage in pipeline.stages:
        if stage.group and stage.group not in opened_groups:
            opened_groups.add(stage.group)
            lines.append(pipeline.groups[stage.group])
        lines.append([stage.model, *filter(None, [stage.asset]), *stage.inputs, *stage.outputs])
    return [line for line in lines if line]


def format_pipeline(pipeline: Pipeline) -> str:
    lines = tokens_of(pipeline)
    if with_spaces := [token for line in lines for token in line if token.split() != [token]]:
        raise ModelError(
            f'a descriptor cannot hold the name "{with_spaces[0]}"', "keep the JSON form, or use a name without spaces"
        )
    return "".join(" ".join(line) + "\n" for line in lines)
