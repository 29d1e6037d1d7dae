"""What a file says about a model besides what it computes: metadata, and facts about its inputs and outputs."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mconv.ir.dims import Dim, Shape
from mconv.support.selection import Preprocessing
from mconv.support.wording import quoted

# The metadata entry in which a format keeps those facts about ports that it has no place for.
PORTS_KEY = "mconv.ports"
# Metadata that exporters and quantisers leave about themselves. It is carried along, but nobody misses it.
_TOOL_METADATA = re.compile(
    r"rt_info (nncf|optimum|runtime_options) |onnx\.(infer|quant\.|domain$|model_version$)|(onnx\.graph\.)?pkg\."
    r"|onnx\.graph\.doc_string$"
)
_BOUNDS = re.compile(r"([0-9]{0,18})\.\.([0-9]{0,18})")
_LAYOUT_AXIS = re.compile(r"[A-Za-z_]\w*|\?|\.\.\.", re.ASCII)
_MAX_NAMED = 3


@dataclass
class PortInfo:
    """Facts about one input or output. `bounds` and `axis_denotations` have an entry for each axis, or none."""

    aliases: list[str] = field(default_factory=list)
    layout: str = ""  # as in "[N,C,H,W]"
    bounds: list[str] = field(default_factory=list)  # as in "32..64", and empty for an axis without
    doc_string: str = ""
    denotation: str = ""
    axis_denotations: list[str] = field(default_factory=list)

    def fitted(self, shape: Shape) -> PortInfo:
        """Without what no longer holds for a port of this shape."""
        bounds = [
            bound if _BOUNDS.fullmatch(bound) and not isinstance(size, int) else ""
            for bound, size in zip(self.bounds, shape)
        ]
        return replace(
            self,
            layout=self.layout if _layout_fits(self.layout, len(shape)) else "",
            bounds=bounds if len(self.bounds) == len(shape) and any(bounds) else [],
            axis_denotations=self.axis_denotations if len(self.axis_denotations) == len(shape) else [],
        )

    def transposed(self, order: Sequence[int]) -> PortInfo:
        def ordered(entries: list[str]) -> list[str]:
            return [entries[axis] for axis in order] if len(entries) == len(order) else []

        axes = [] if "..." in self.layout else ordered(self.layout[1:-1].split(","))
        layout = f"[{','.join(axes)}]" if axes else ""
        return replace(
            self, layout=layout, bounds=ordered(self.bounds), axis_denotations=ordered(self.axis_denotations)
        )

    def size_bounds(self, shape: Shape) -> Iterator[tuple[Dim, int, float]]:
        """Each size of `shape` that has bounds, with the least and the most that it may be."""
        for size, bound in zip(shape, self.fitted(shape).bounds):
            if bound:
                low, _, high = bound.partition("..")
                yield size, int(low or 0), int(high) if high else math.inf


def _layout_fits(layout: str, rank: int) -> bool:
    axes = layout[1:-1].upper().split(",")
    named = [axis for axis in axes if axis != "?"]
    if layout[:1] + layout[-1:] != "[]" or not all(map(_LAYOUT_AXIS.fullmatch, axes)) or len(set(named)) < len(named):
        return False
    return len(axes) - 1 <= rank if "..." in axes else len(axes) == rank


@dataclass
class Description:
    """`metadata` has the flat keys of ONNX. `ports` go by the names of the graph's inputs and outputs."""

    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    ports: dict[str, PortInfo] = field(default_factory=dict)
    # What the first nodes do to the raw values of an input, by its name.
    preprocessing: dict[str, Preprocessing] = field(default_factory=dict)
    # The scale and the zero point of each port that holds quantised values.
    quantized_ports: dict[str, tuple[float, int]] = field(default_factory=dict)
    # The names that the user wants in the target. The graph keeps the source's.
    new_input_names: dict[str, str] = field(default_factory=dict)
    new_output_names: dict[str, str] = field(default_factory=dict)
    # For each port whose last axis has moved to the front, its new place, counted from the end.
    channel_axes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_metadata(cls, name: str, metadata: Mapping[str, str]) -> Description:
        """Takes the entry that `metadata_with` wrote apart again. A damaged one stays plain metadata."""
        try:
            ports = {port: _port_info(facts) for port, facts in json.loads(metadata[PORTS_KEY]).items()}
        except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
            return cls(name, dict(metadata))
        return cls(name, {key: value for key, value in metadata.items() if key != PORTS_KEY}, ports)

    def input_name(self, name: str) -> str:
        return self.new_input_names.get(name, name)

    def output_name(self, name: str) -> str:
        return self.new_output_names.get(name, name)

    def port(self, name: str, shape: Shape) -> PortInfo:
        return self.ports.get(name, PortInfo()).fitted(shape)

    def metadata_with(self, ports: Mapping[str, PortInfo], *facts: str) -> dict[str, str]:
        """The metadata, and in one more entry these fields of the ports."""
        kept = {
            name: {fact: value for fact, value in asdict(info).items() if value and fact in facts}
            for name, info in ports.items()
        }
        kept = {name: known for name, known in kept.items() if known}
        return self.metadata | ({PORTS_KEY: json.dumps(kept)} if kept else {})

    def summary(self, shapes: Mapping[str, Shape], only: Collection[str]) -> str:
        """A few words on what a user would miss of `only` these kinds, for ports of these shapes."""
        keys = [key.removeprefix("onnx.") for key in self.metadata if not _TOOL_METADATA.match(key)]
        ports = {name: self.port(name, shape) for name, shape in shapes.items()}
        kinds = {
            "layout": [name for name, info in ports.items() if info.layout],
            # Exporters number their tensors.
            "other names": [name for name, info in ports.items() if not all(map(str.isdigit, info.aliases))],
            "description": [
                name for name, info in ports.items() if info.doc_string or info.denotation or info.axis_denotations
            ],
        }
        parts = {"metadata": f"metadata ({listed(keys)})"} if keys else {}
        parts |= {kind: f"the {kind} of {listed(names)}" for kind, names in kinds.items() if names}
        return "; ".join(words for kind, words in parts.items() if kind in only)


def _port_info(facts: dict[str, Any]) -> PortInfo:
    info = PortInfo(**facts)
    for fact, empty in asdict(PortInfo()).items():
        value = getattr(info, fact)
        if type(value) is not type(empty) or not all(isinstance(item, str) for item in value):
            raise TypeError(fact)
    for match in filter(None, map(_BOUNDS.fullmatch, info.bounds)):
        if match[2] and int(match[2]) < max(int(match[1] or 1), 1):
            raise ValueError(match[0])
    return info


def listed(names: list[str]) -> str:
    """The first few, in quotes."""
    return quoted([name[:60] for name in names], _MAX_NAMED)
