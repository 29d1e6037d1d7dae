"""The target that a writer writes for, and the runtime faults that it may have to work around."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mconv.ir.graph import Graph
    from mconv.ir.node import Node

COMPRESSED_WEIGHTS = ("fast", "exact")


class Quirk(NamedTuple):
    """A fault of one format's runtime. `fault` says what the runtime does wrong.

    `fixed_in` is the first version without it, such as (2025, 4), which its test relies on.
    """

    name: str
    format: str
    fault: str
    fixed_in: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Profile:
    """A target: the key of its format, and what the user has asked for. Without an `opset` the writer chooses one."""

    format: str
    opset: int | None = None
    # ncnn's release, as a date, whose layers and params are all that may be used. Workarounds stay in any case.
    layers_of: int | None = None
    # One of `COMPRESSED_WEIGHTS`, if the user has chosen.
    compressed_weights: str | None = None
    # The layers of a quantised model that must compute exactly what the source's do.
    exact_layers: frozenset[str] = frozenset()
    # The precision that the user has asked for, and the layers of the source that it must spare.
    precision: str = "keep"
    float_layers: frozenset[str] = frozenset()
    # The graph file is binary, and knows its layers and blobs by their numbers.
    is_binary: bool = False
    # The key of the source's format, if the source is one model.
    source_format: str = ""

    @property
    def is_same_format(self) -> bool:
        """Whether the source runs in the same runtime, and so shares its limits and faults."""
        return self.source_format == self.format

    def stays_quantized(self, graph: Graph) -> bool:
        return graph.compute_precision == "int8" and self.precision == "keep"

    def keeps_float(self, node: Node) -> bool:
        return node.comes_from(self.float_layers)

    def may_use(self, first_release: int) -> bool:
        """Whether the target's ncnn has what came with this release."""
        return self.layers_of is None or first_release <= self.layers_of

    def chooses_weights(self, graph: Graph) -> bool:
        """Whether compressed weights may get kernels of their own."""
        return self.compressed_weights is not None or graph.decoder is not None

    def has_fast_weights(self, graph: Graph) -> bool:
        """Whether compressed weights go to kernels that round activations. A decoder's speed depends on that."""
        return self.compressed_weights == "fast" or (self.compressed_weights is None and graph.decoder is not None)

    def needs_exact(self, node: Node) -> bool:
        """Whether a node of a quantised model must do without the quick forms that round a little differently."""
        return self.compressed_weights == "exact" or node.name in self.exact_layers

    def has(self, quirk: Quirk) -> bool:
        """Whether the model may meet this fault. A fixed one counts, as applications keep their old release."""
        return quirk.format == self.format


@dataclass
class Findings:
    """What the passes for a target know and the graph after them no longer shows. Its writer keeps them."""

    # The layers that got a quick form which rounds a little differently.
    inexact_layers: list[str] = field(default_factory=list)
    # Why dynamic first axes are no batch.
    no_batch_reasons: list[str] = field(default_factory=list)
