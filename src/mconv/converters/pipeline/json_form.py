"""The JSON form, which schemas/pipeline.schema.json describes. It can also hold wires and feeds."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mconv.converters.pipeline.descriptor import require_safe_entries
from mconv.errors import ModelError
from mconv.ir.pipeline import End, Feed, Pipeline, Stage
from mconv.support import limits
from mconv.support.validation import require_valid

FORMAT, VERSION = "mconv-pipeline", 1
OPENING = re.compile(r'^[ \t]*\{\s*"', re.MULTILINE)


def parse(path: Path, content: str) -> Pipeline:
    opening = OPENING.search(content)
    above = content[: opening.start() if opening else 0]
    try:
        document = json.loads("\n" * above.count("\n") + content[len(above) :], object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is broken JSON: {error}", "correct it, or export it again") from None
    require_valid(path, document, "pipeline", VERSION)
    limits.require(len(document["stages"]), limits.MAX_STAGES, f"{path} has", "stages")
    pipeline = Pipeline(
        document.get("numbers", []),
        document.get("assets", []),
        [Stage(**stage) for stage in document["stages"]],
        {group["name"]: group.get("numbers", []) for group in document.get("groups", [])},
        {End(**wire["to"]): End(**wire["from"]) for wire in document.get("wires", [])},
        [Feed(End(**feed["to"]), feed.get("asset"), feed.get("constant")) for feed in document.get("feeds", [])],
    )
    if above.strip():
        pipeline.notes.append(f"{path.name}: skipped the text above the JSON")
    if fault := _inconsistency(pipeline, document):
        raise ModelError(f"{path} contradicts itself: {fault}", "correct that entry")
    require_safe_entries(path, pipeline)
    return pipeline


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's parser would keep the last value in silence."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'the key "{key}" stands twice in one object')
    return dict(pairs)


def _inconsistency(pipeline: Pipeline, document: dict[str, Any]) -> str:
    places = {stage.name: at for at, stage in enumerate(pipeline.stages)}
    if len(places) < len(pipeline.stages) or len(pipeline.groups) < len(document.get("groups", [])):
        return "two stages or two groups have the same name"
    for stage in pipeline.stages:
        if stage.group is not None and stage.group not in pipeline.groups:
            return f'the group "{stage.group}" of "{stage.name}" is not among the groups'
    fed = [End(**entry["to"]) for key in ("wires", "feeds") for entry in document.get(key, [])]
    for end in (*fed, *pipeline.wires.values()):
        if end.stage not in places:
            return f'there is no stage "{end.stage}"'
    if len(set(fed)) < len(fed):
        return f"{next(end for end in fed if fed.count(end) > 1)} is fed twice"
    backwards = (
        f"{origin} feeds {end}, which does not come later"
        for end, origin in pipeline.wires.items()
        if places[origin.stage] >= places[end.stage]
    )
    return next(backwards, "")


def format_pipeline(pipeline: Pipeline) -> str:
    def without_defaults(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if value is not None and value != {} and key != "path"}

    document = {
        "format": FORMAT,
        "version": VERSION,
        "numbers": pipeline.numbers,
        "assets": pipeline.assets,
        "groups": [{"name": name, "numbers": numbers} for name, numbers in pipeline.groups.items()],
        "stages": [without_defaults(asdict(stage)) for stage in pipeline.stages],
        "wires": [{"from": origin._asdict(), "to": end._asdict()} for end, origin in pipeline.wires.items()],
        "feeds": [
            without_defaults({"to": feed.end._asdict(), "asset": feed.asset, "constant": feed.constant})
            for feed in pipeline.feeds
        ],
    }
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
