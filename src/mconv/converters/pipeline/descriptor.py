"""The token form: NUMBER* ASSET* (NUMBER* MODEL ASSET? TENSOR*)+, with any white space between."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from mconv.converters.pipeline import pasted_text
from mconv.converters.pipeline.pasted_text import Line
from mconv.converters.pipeline.tokens import (
    ASSET,
    MODEL_SUFFIXES,
    NUMBER,
    TensorLookup,
    header_of,
    model_stem,
    suffix_of,
)
from mconv.converters.writer import Names
from mconv.errors import ModelError
from mconv.ir.pipeline import Pipeline, Stage
from mconv.support import files, limits

_INPUT_NAME = re.compile(r"(in|inp|input\w*|im|img|image\w*|data|x)([\W_\d].*)?", re.IGNORECASE)


def _is_fraction(token: str) -> bool:
    return bool(NUMBER.fullmatch(token)) and not token.isdigit()


def parse(path: Path, content: str, tensors_of: TensorLookup) -> Pipeline:
    lines, notes = pasted_text.own_lines(path, content)
    tokens = [word for line in lines for word in line.words]
    header = header_of(tokens)
    assert header
    numbers, assets, first_model = header
    pipeline = Pipeline(numbers, assets, notes=notes)
    suffixes = {*MODEL_SUFFIXES, suffix_of(tokens[first_model])}
    starts = [at for at in range(first_model, len(tokens)) if suffix_of(tokens[at]) in suffixes]
    limits.require(len(starts), limits.MAX_STAGES, f"{path} has", "stages")
    pasted_text.require_stages(path, lines, suffixes, tensors_of)
    leading_numbers, names = [tokens[len(numbers) + len(assets) : first_model]], Names()
    for start, end in zip(starts, [*starts[1:], len(tokens)]):
        model, *rest = tokens[start:end]
        asset = rest.pop(0) if rest and ASSET.fullmatch(rest[0]) else None
        count = len(rest)
        # Numbers before the next model lead its group, unless this model has tensors of such names.
        while (
            end < len(tokens)
            and count
            and NUMBER.fullmatch(rest[count - 1])
            and rest[count - 1] not in tensors_of(model)
        ):
            count -= 1
        tensors = rest[:count]
        if stray := [name for name in tensors if _is_fraction(name) and name not in tensors_of(model)]:
            message = f"{path}: the number {stray[0]} stands among the tensors of {model}"
            raise ModelError(message, "numbers lead a group of stages; check whether a model is missing after them")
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
    if unfit := [token for line in lines for token in line if pasted_text.lines_of(token) != [Line(1, [token], False)]]:
        raise ModelError(
            f'a descriptor cannot hold the name "{unfit[0]}"',
            "keep the JSON form, or use a name that has no spaces and does not start as a comment does",
        )
    return "".join(" ".join(line) + "\n" for line in lines)
