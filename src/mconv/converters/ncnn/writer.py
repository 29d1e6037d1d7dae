"""The state of writing one ncnn model, and what the op handlers may ask of it.

Integers and booleans travel as floats. A value has any number of blobs, which differ in shape alone;
a Reshape layer is written only when a handler asks for a shape that is not among them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mconv.converters.file_names import companion
from mconv.converters.input_sizes import first_axes, no_batch
from mconv.converters.ncnn import layout, quirks
from mconv.converters.ncnn.assembly import Blob, PendingLayer, assemble
from mconv.converters.ncnn.formulas import AXIS_LETTERS, Formula, named_sizes
from mconv.converters.ncnn.param import Layer, format_net
from mconv.converters.ncnn.weights import write_weights
from mconv.converters.profile import Profile
from mconv.converters.reader import port
from mconv.converters.writer import Rewritten, Writer, registrar
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.batch_axis import mixing_node
from mconv.ir.dims import Dim, Shape, Sym
from mconv.ir.graph import Graph, Value, static, static_shape
from mconv.ir.node import Node
from mconv.ir.ops.indexing import table_sizes
from mconv.ir.tensors import Computed, Tensor

_MAX_SAMPLES = 64
_HELPER_NAMES = {"MemoryData": "/constant", "Reshape": "/reshape"}  # they leave the plain name to the layer itself
_NO_16_BIT_FEATURES = 7  # as a feature mask: fp16 arithmetic, fp16 storage and bf16 are off
# The element-wise layers that are free of quirks.ELEMENTWISE_IGNORES_DEPTH in every release.
_SAFE_ON_VOLUMES = ("UnaryOp", "BinaryOp", "ReLU", "Clip", "Sigmoid", "TanH", "Swish")
# What came after this release is named in the report.
_OLD_RELEASE, _NEWER_LAYERS = "20250503", ("Flip", "SDPA", "RotaryEmbed")
_FIRST_NEWER_OPERATION = {"UnaryOp": 20, "BinaryOp": 12}
_NO_INTEGERS = "ncnn has no integer arithmetic"
_SORTS, _VARIES = "ncnn cannot sort", "its output size depends on the data"


class NcnnWriter(Writer):
    handlers: ClassVar[dict[type[Node], Callable[[Any, Any], Rewritten]]] = {}
    decompresses_at_run_time = False
    unsupported_ops: ClassVar[Mapping[type[Node], str]] = {
        ops.NonMaxSuppression: _VARIES, ops.NonZero: _VARIES, ops.Measure: "it takes a size from the data",
        ops.TopK: _SORTS, ops.ScatterElements: "ncnn cannot write to places that depend on the data",
        ops.IsNaN: "ncnn's kernels do not keep NaN", ops.IsInf: "ncnn's kernels do not keep infinities",
        **dict.fromkeys((ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor, ops.BitwiseNot), _NO_INTEGERS),
    }  # fmt: skip

    def __init__(self, graph: Graph, profile: Profile) -> None:
        super().__init__(graph, profile)
        self.drafts: list[PendingLayer] = []
        self.views: dict[Value, list[Blob]] = {}
        self.measures: dict[Dim, tuple[Blob, str, int]] = {}
        # Layers that can still take an activation, by their result.
        self.activatable: dict[Value, PendingLayer] = {}
        # Results that may have no rows at all, which no ncnn layer can take.
        self.final: dict[Value, Blob] = {}
        # Masks that have been broadcast, by value and shape, since every block of a transformer asks for the same.
        self.expanded: dict[tuple[Value, Shape], Blob] = {}
        self.layers: list[Layer] = []
        self._stem = "input"
        tables = table_sizes(graph)
        entries = []
        for index, value in enumerate(graph.inputs):
            with self.obstacles.at(f'input "{value.name}"'):
                if index >= len(graph.inputs) - graph.states and not dims.is_static(value.shape):
                    raise Unsupported(
                        "it is a state that starts empty or changes its size, and ncnn has no empty tensors"
                    )
                entries.append(self._write_input(value, tables.get(value, 0)))
        if not self.obstacles:
            self.write_all()
        self.refuse_wide_ports("ncnn's floats hold integers only up to 2^24")
        exits = []
        for output in graph.outputs if not self.obstacles else ():
            with self.obstacles.at(f'output "{output.name}"'):
                self._stem = output.name
                exits.append(
                    (
                        output.name,
                        self.final.get(output.value) or self.blob(output.value, layout.natural(output.value.shape)),
                    )
                )
        if not self.obstacles:
            self._describe_ports(entries, exits)
        else:
            self._blame_first_axes()

    def _blame_first_axes(self) -> None:
        """A dynamic first axis that is no batch has stayed, and few layers can take one."""
        for name in first_axes(self.graph):
            if node := mixing_node(self.graph, name):
                first = self.obstacles.found[0]
                self.obstacles.found[0] = replace(first, reason=f"{first.reason}; {no_batch(name, node)}")
                self.obstacles.need_shapes = True

    def _write_input(self, value: Value, table_rows: int) -> Blob:
        shape = layout.entry(value.shape)
        # The outermost size that is set gives the rank, so a hint without it would mislead.
        hint = {
            letter: size
            for letter, size in zip(AXIS_LETTERS[len(shape)], shape)
            if isinstance(size, int) and isinstance(shape[0], int)
        }
        self._stem = value.name
        blob = self.layer("Input", [], shape, **hint)
        blob.table_rows = table_rows
        return self.bind(value, blob)

    def _describe_ports(self, entries: list[Blob], exits: list[tuple[str, Blob]]) -> None:
        self.layers, names = assemble(self.drafts, exits)
        newer = {
            layer.kind if layer.kind in _NEWER_LAYERS else f"{layer.kind} 0={layer.op_type}"
            for layer in self.layers
            if layer.kind in _NEWER_LAYERS
            or layer.params.get("op_type", 0) >= _FIRST_NEWER_OPERATION.get(layer.kind, math.inf)
        }
        if newer:
            self.graph.note(f"the model needs a release of ncnn after {_OLD_RELEASE}, for {', '.join(sorted(newer))}")
        name_hints = [(value.name, value) for value in self.graph.inputs] + [
            (out.name, out.value) for out in self.graph.outputs
        ]
        ports = []
        for name, (name_hint, value), blob in zip(names, name_hints, entries + [blob for _, blob in exits]):
            ports.append(port(name, blob.shape, "int32" if blob.table_rows else "float32"))
            if name != name_hint:
                self.graph.note(f'"{name_hint}" is named "{name}", as ncnn needs short, unique names without spaces')
            if blob.table_rows:
                self.graph.note(f'"{name}" is int32 in ncnn, and must lie between 0 and {blob.table_rows - 1}')
            elif value.dtype != "float32":
                self.graph.note(f'"{name}" is float32 in ncnn, not {value.dtype}')
            if value in self.final:
                self.graph.note(f'"{name}" has ncnn\'s rows of label, score and box, as many as there are detections')
            elif blob.shape not in (value.shape, value.shape[1:]):
                self.graph.note(f'"{name}" has the shape {list(blob.shape)} in ncnn, not {list(value.shape)}')
        self.inputs, self.outputs = ports[: len(entries)], ports[len(entries) :]

    def save(self, path: Path) -> list[Path]:
        write_weights(self.layers, companion(path))
        path.write_bytes(format_net(self.layers))
        return [path, companion(path)]

    def write(self, node: Node) -> None:
        self._stem, first = node.name, len(self.drafts)
        if not isinstance(node, ops.PadDetections) and not self.final.keys().isdisjoint(node.operands()):
            raise Unsupported("it works on detections, of which there may be none, and ncnn has no empty tensors")
        super().write(node)
        if self.graph.compute_precision != "int8" and self.graph.keeps_float(node):
            for draft in self.drafts[first:] or self.drafts[-1:]:  # an activation may have joined the latest layer
                draft.params["_featmask"] = draft.params.get("_featmask", 0) | _NO_16_BIT_FEATURES

    # Layers

    def layer(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shape: Shape,
        weights: Mapping[str, Tensor] | None = None,
        /,
        **params: Any,
    ) -> Blob:
        self.drafts.append(
            PendingLayer(kind, self._stem + _HELPER_NAMES.get(kind, ""), list(inputs), [], params, dict(weights or {}))
        )
        return self.further_output(shape)

    def further_output(self, shape: Shape) -> Blob:
        """One more output of the latest layer."""
        if 0 in shape:
            raise Unsupported("it makes an empty tensor, which ncnn cannot hold")
        blob = Blob(shape)
        self.drafts[-1].outputs.append(blob)
        for letter, size in named_sizes(shape).items():
            if isinstance(size, Sym):
                core, offset = dims.split_offset(size)
                self.measures.setdefault(core, (blob, letter, offset))
        return blob

    def finish(
        self,
        node: Node,
        kind: str,
        inputs: Sequence[Blob],
        shape: Shape,
        weights: Mapping[str, Tensor] | None = None,
        /,
        **params: Any,
    ) -> Rewritten:
        """The layer that gives the result of `node`. A handler returns what this returns."""
        self.bind(node.y, self.layer(kind, inputs, shape, weights, **params))
        return None

    def in_place(self, node: Node, kind: str, x: Value | None = None, /, **params: Any) -> Rewritten:
        """A layer that treats each element alone, so any shape will do."""
        blob = self.blob(x or node.x)
        if len(blob.shape) == 4 and kind not in _SAFE_ON_VOLUMES and self.profile.has(quirks.ELEMENTWISE_IGNORES_DEPTH):
            blob = self.blob(x or node.x, layout.planes(blob.shape, 2))
        return self.finish(node, kind, [blob], blob.shape, **params)

    def each_sample(self, node: Node, batched: Sequence[int] = (0,)) -> Value:
        """For a layer that takes one image: the same op on each sample of a batch."""
        count = static(node.x.shape[0], "the batch of a layer that ncnn runs on one sample")
        if count > _MAX_SAMPLES:
            raise Unsupported(
                f"ncnn runs it on one sample, and its batch of {count} is above the limit of {_MAX_SAMPLES} copies"
            )
        columns = [
            self.b.split(value, count, 0) if value and slot in batched else [value] * count
            for slot, value in enumerate(node.inputs)
        ]
        return self.b.concat([self.b.rebuild(node, *inputs) for inputs in zip(*columns)], 0)

    def formula(self, blob: Blob) -> Formula[Blob]:
        return Formula(blob, blob.shape, self.measures)

    # Blobs

    def bind(self, value: Value, blob: Blob) -> Blob:
        blob.name_hint = blob.name_hint or value.name
        self.views[value] = [blob]
        return blob

    def alias(self, value: Value, same: Value) -> None:
        if same in self.final:
            self.final[value] = self.final[same]
        elif same.const is not None and same not in self.views:
            self.blob(same, layout.natural(value.shape))
        self.views[value] = self.blobs(same)

    def blobs(self, value: Value) -> list[Blob]:
        if value not in self.views:
            self.write_pending([value])
        return self.views.setdefault(value, [])

    def blob(self, value: Value, shape: Shape | None = None) -> Blob:
        """A float blob that holds `value`, in the given shape or else in whichever is at hand."""
        views = self.blobs(value)
        if views and views[0].table_rows and not any(not blob.table_rows for blob in views):
            views.append(self._as_floats(value))
        floats = [blob for blob in views if not blob.table_rows]
        wanted = layout.natural(value.shape) if shape is None else shape
        if found := next((blob for blob in floats if blob.shape == wanted), None):
            return found
        if floats and shape is None:
            return floats[0]
        views.append(self._constant(value.const, wanted) if value.const else self._reshape(floats[0], wanted))
        return views[-1]

    def row_numbers(self, value: Value) -> Blob | None:
        """`value` as a vector of int32, if it is an input of that type."""
        views = self.blobs(value)
        if not views or not views[0].table_rows:
            return None
        if len(views[0].shape) == 1:
            return views[0]
        return self._reshape(views[0], (dims.product(views[0].shape),))

    def _as_floats(self, value: Value) -> Blob:
        """ncnn cannot convert int32, but it can look each number up."""
        numbers, count = self.row_numbers(value), self.views[value][0].table_rows
        assert numbers
        table = Computed((count, 1), "float32", lambda: np.arange(count))
        return self.layer(
            "Embed",
            [numbers],
            (*numbers.shape, 1),
            {"weight": table},
            num_output=1,
            input_dim=count,
            weight_data_size=count,
        )

    def _constant(self, tensor: Tensor, shape: Shape) -> Blob:
        sizes: dict[str, Any] = dict(zip(AXIS_LETTERS[len(shape)], static_shape(shape, "a constant")))
        floats = tensor.astype("float32")
        return self.layer(
            "MemoryData", [], shape, {"data": floats}, load_type=int(floats.storage_form.dtype != "float16"), **sizes
        )

    def _reshape(self, blob: Blob, shape: Shape) -> Blob:
        own = named_sizes(blob.shape)
        copyable = dict(own)
        if (len(blob.shape), len(shape)) == (4, 3) and self.profile.has(quirks.RESHAPE_COPIES_PACKED_CHANNELS):
            del copyable["c"]
        sizes: dict[str, Any] = dict(zip(AXIS_LETTERS[len(shape)], shape))
        for letter, size in sizes.items():
            if isinstance(size, Sym) and copyable.get(letter) == size:
                sizes[letter] = 0  # copies the input's size of that name
        dynamic = [letter for letter, size in sizes.items() if isinstance(size, Sym)]
        if dynamic:
            sizes[max(dynamic, key=lambda letter: dims.weight(sizes[letter]))] = -1
        if len(dynamic) <= 1:
            return self.layer("Reshape", [blob], shape, **sizes)
        formula = self.formula(blob)
        text = formula.spell([own[letter] if size == 0 else size for letter, size in reversed(sizes.items())])
        return self.layer("Reshape", formula.blobs, shape, shape_expr=text)


def constants(**values: Value | None) -> dict[str, Tensor]:
    """Those of the values that are given, as the weights of a layer."""
    if any(value and value.const is None for value in values.values()):
        raise Unsupported("ncnn needs its weights to be constants")
    return {name: value.const for name, value in values.items() if value and value.const}


def are_constants(values: Sequence[Value | None]) -> bool:
    return all(value is None or value.const is not None for value in values)


writes = registrar(NcnnWriter.handlers)
