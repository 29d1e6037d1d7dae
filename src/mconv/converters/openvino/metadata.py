"""The rt_info of an OpenVINO file, whose tree becomes the flat keys of the graph's metadata.

What OpenVINO takes over from an ONNX file lies below `framework`, so those keys stay as they are. The others are
paths with spaces between their parts: "model_info labels", as OpenVINO's Model API reads it from ONNX, and
"rt_info GROUP KEY" for the rest.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from lxml import etree

from mconv.converters.openvino.xml import Element
from mconv.support import limits

# How the source file was made, which would be untrue of any other.
_PROVENANCE = (
    "Runtime_version",
    "OpenVINO Runtime",
    "MO_version",
    "conversion_parameters",
    "legacy_frontend",
    "version",
)
_TAG = re.compile(r"(?!xml)[a-z_][\w.-]*", re.ASCII | re.IGNORECASE)


def read_metadata(net: Element) -> dict[str, str]:
    section = net.find("rt_info")
    if section is None:
        return {}
    return {_key(path): value for path, value in _leaves(section, ()) if path[0] not in _PROVENANCE}


def _leaves(group: Element, parents: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    for child in group.iterchildren(etree.Element):
        path = (*parents, child.get("name", str(child.tag)))
        if (value := child.get("value")) is None:
            yield from _leaves(child, path)
        else:
            yield path, value


def _key(path: tuple[str, ...]) -> str:
    if len(path) == 2 and path[0] == "framework":
        return path[1]
    parts = [part.replace("%", "%25").replace(" ", "%20") for part in path]
    return " ".join(parts if len(path) > 1 and path[0] == "model_info" else ["rt_info", *parts])


def _path(key: str) -> tuple[str, ...]:
    path = tuple(map(unquote, key.removeprefix("rt_info ").split(" ")))
    is_path = _key(path) == key and all(path) and len(path) <= limits.DEEPEST_NESTING
    return path if is_path and path[0] not in (*_PROVENANCE, "framework") else ("framework", key)


def write_metadata(net: Element, metadata: Mapping[str, str]) -> None:
    paths = {key: _path(key) for key in metadata}
    groups = {path[:end] for path in paths.values() for end in range(1, len(path))}
    tree: dict[str, Any] = {}
    for key, path in paths.items():
        *parents, name = ("framework", key) if path in groups else path  # no entry is both a value and a group
        group = tree
        for part in parents:
            group = group.setdefault(part, {})
        group[name] = metadata[key]
    if tree:
        _write_group(etree.SubElement(net, "rt_info"), tree)


def _write_group(parent: Element, group: Mapping[str, Any]) -> None:
    for name, content in group.items():
        # Older releases of OpenVINO know an entry by its tag alone.
        child = etree.SubElement(parent, name) if _TAG.fullmatch(name) else etree.SubElement(parent, "info", name=name)
        if isinstance(content, str):
            child.set("value", content)
        else:
            _write_group(child, content)


def read_layout(port: Element | None) -> str:
    """A port's layout in the form [N,C,H,W], whichever form the file has."""
    attribute = None if port is None else port.find("rt_info/attribute[@name='layout']")
    layout = "" if attribute is None else attribute.get("layout", "").replace(" ", "")
    if layout and not layout.startswith("["):
        return "[" + ",".join(re.findall(r"\.\.\.|.", layout)) + "]"
    return layout


def write_layout(port: Element, layout: str) -> None:
    etree.SubElement(etree.SubElement(port, "rt_info"), "attribute", name="layout", version="0", layout=layout)
