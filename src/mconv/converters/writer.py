"""The base class of writers, with the walk over the graph that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from mconv.analysis.liveness import needed_nodes
from mconv.analysis.uses import add_consumers, link_consumers
from mconv.converters.handlers import Handlers
from mconv.converters.integers import IntegerLimit
from mconv.converters.obstacles import Obstacles
from mconv.converters.profile import Findings, Profile
from mconv.errors import Unsupported
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.results.conversions import Port

# A handler writes the node itself and returns None, or returns the same results made from other ops.
Rewritten: TypeAlias = Value | Sequence[Value] | None
WriteHandlers: TypeAlias = Handlers[type[Node], Callable[[Any, Any], Rewritten]]


class Names:
    """A source of unique names."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def is_taken(self, name: str) -> bool:
        return name in self._counts

    def claim(self, name_hint: str) -> str:
        name = name_hint
        while name in self._counts:
            self._counts[name_hint] += 1
            name = f"{name_hint}_{self._counts[name_hint]}"
        self._counts[name] = 0
        return name


class Writer(ABC):
    """A graph in the terms of one format. Making it finds every obstacle; only `save` touches weights."""

    handlers: ClassVar[Mapping[type[Node], Callable[[Any, Any], Rewritten]]]
    # Whether compressed weights are decompressed by the model, rather than now.
    decompresses_at_run_time: ClassVar[bool]
    # The ops that cannot be written, each with the reason.
    unsupported_ops: ClassVar[Mapping[type[Node], str]] = {}
    integer_limit: ClassVar[IntegerLimit | None] = None

    def __init__(self, graph: Graph, profile: Profile, findings: Findings) -> None:
        self.graph, self.profile, self.findings = graph, profile, findings
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.oldest_release: int | None = None
        self.cpu_layers: list[str] = []
        # Whether the runtime rounds activations to 8 bits for its kernels on compressed weights.
        self.rounds_activations = False
        self.obstacles = Obstacles()
        # What the user should hear about the writing, from the passes for this target on.
        self.notes: list[str] = []
        self.b = Builder(Graph())
        results = [output.value for output in graph.outputs]
        self.nodes = needed_nodes(graph.nodes, results, self.decompresses_at_run_time)
        link_consumers(graph, self.nodes)

    @abstractmethod
    def save(self, path: Path) -> list[Path]:
        """Writes the files and returns them, the graph first."""

    @abstractmethod
    def layer_count(self) -> int:
        """How many layers the file has, as `inspect` counts them."""

    @abstractmethod
    def alias(self, value: Value, same: Value) -> None:
        """Records that `value` is the tensor that was written for `same`."""

    def protect(self, remedies: Mapping[str, bool], reason: str, direct: Sequence[str] = ()) -> None:
        """Gives layers, by name, fp32 arithmetic on a device, and where true fp32 tensors. Only for ncnn.

        The `direct` ones stay in fp16, without Winograd's method.
        """
        raise NotImplementedError

    def rescale(self, peaks: Mapping[str, tuple[float, float]]) -> bool:
        """Says whether it could lower these peaks of layers' results without changing the outputs. Only for ncnn."""
        raise NotImplementedError

    def nonzero_sizes(self, node: Node) -> Sequence[Dim]:
        """The sizes at which the runtime gets a node wrong when they are 0, though it has empty tensors."""
        return ()

    def write_headers(self, target: Path) -> list[Path]:
        """Writes C++ headers beside the saved model. Only for ncnn."""
        raise NotImplementedError

    def described(self, *kinds: str) -> str:
        """A few words on what the graph's description has of these kinds."""
        shapes = {value.name: value.shape for value in self.graph.inputs}
        shapes |= {output.name: output.value.shape for output in self.graph.outputs}
        return self.graph.description.summary(shapes, kinds)

    def metadata(self) -> dict[str, str]:
        """All of the description that says something of the model as it is written."""
        description = self.graph.description
        infos = [description.port(value.name, value.shape) for value in self.graph.inputs]
        infos += [description.port(output.name, output.value.shape) for output in self.graph.outputs]
        ports = {written.name: info for written, info in zip([*self.inputs, *self.outputs], infos)}
        return description.metadata_with(ports, "aliases", "layout", "doc_string", "denotation", "axis_denotations")

    def refuse_wide_ports(self, reason: str) -> None:
        ports = [(f'input "{value.name}"', value) for value in self.graph.inputs]
        ports += [(f'output "{output.name}"', output.value) for output in self.graph.outputs]
        for place, value in ports:
            if value.dtype in ("uint32", "uint64"):
                self.obstacles.add(place, f"it is {value.dtype}, and {reason}")

    def write_all(self) -> None:
        blocked: set[Value] = set()
        blocked_sizes: set[str] = set()
        for node in self.nodes:
            place = node.origins[-1] if node.origins else node.op_type
            if blocked.isdisjoint(node.operands()) and blocked_sizes.isdisjoint(node.symbols()):
                with self.obstacles.at(place):
                    self.write(node)
                    continue
            elif type(node) in self.unsupported_ops:
                self.obstacles.add(place, self.unsupported_ops[type(node)])
            self.obstacles.stop_at(value for value in node.operands() if value not in blocked)
            blocked.update(node.outputs)
            blocked_sizes.update(node.defines)
        self.obstacles.stop_at(output.value for output in self.graph.outputs if output.value not in blocked)

    def write(self, node: Node) -> None:
        outer = self.b.origins, self.b.graph.nodes
        self.b.origins, self.b.graph.nodes = node.origins, []
        try:
            results = self.handlers.get(type(node), Writer.expand)(self, node)
            if results is not None:
                if isinstance(results, Value):
                    results = [results]
                pairs = list(zip(node.outputs, results, strict=True))
                if len(pairs) > 1:
                    pairs = [(value, same) for value, same in pairs if value.consumers]
                self.write_pending(same for _, same in pairs)
                for value, same in pairs:
                    self.alias(value, same)
        finally:
            self.b.origins, self.b.graph.nodes = outer

    def write_pending(self, values: Iterable[Value]) -> None:
        """Writes those nodes that the current handler has built and `values` need."""
        pending, results = self.b.graph.nodes, list(values)
        if needed := needed_nodes(pending, results, self.decompresses_at_run_time):
            done = set(needed)
            pending[:] = [node for node in pending if node not in done]
            add_consumers([*needed, *pending], results)
            for node in needed:
                self.write(node)

    def expand(self, node: Node) -> Value | Sequence[Value]:
        results = node.expand(self.b)
        if results is None:
            raise Unsupported(self.unsupported_ops.get(type(node), f"the target has no counterpart of {node.op_type}"))
        return results
