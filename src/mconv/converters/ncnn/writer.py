"""The state of writing one ncnn model, and what the op handlers may ask of it.

Integers and booleans travel as floats. A value has any number of blobs, which differ in shape alone;
a Reshape layer is written only when a handler asks for a shape that is not among them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mconv.analysis.sizing import growing_symbols
from mconv.converters.file_names import companion
from mconv.converters.integers import IN_FLOAT32, IntegerLimit
from mconv.converters.ncnn import inefficient_lowerings, layout, quirks, releases, vulkan
from mconv.converters.ncnn.assembly import NO_WINOGRAD, Blob, PendingLayer, assemble, needed_layers
from mconv.converters.ncnn.device_faults import avoid_device_faults
from mconv.converters.ncnn.expression_writer import ExpressionWriter, SizeSources
from mconv.converters.ncnn.hazards import Hazards, protection_for_params
from mconv.converters.ncnn.islands import Islands, Level, Protection, require
from mconv.converters.ncnn.layout import AXIS_LETTERS, named_sizes
from mconv.converters.ncnn.ops import WRITERS
from mconv.converters.ncnn.ops.common import is_filter_bank
from mconv.converters.ncnn.param import Layer, blob_numbers, format_binary, format_net, int32_fault
from mconv.converters.ncnn.poles import nodes_with_infinities
from mconv.converters.ncnn.preprocessing_marks import marked
from mconv.converters.ncnn.requantization import fuse_requantization
from mconv.converters.ncnn.rescaling import rescale
from mconv.converters.ncnn.weights import content_key, table_of, write_weights
from mconv.converters.profile import Findings, Profile
from mconv.converters.reader import port
from mconv.converters.writer import Rewritten, Writer
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim, Shape, Sym
from mconv.ir.graph import Graph, Value, static, static_shape
from mconv.ir.node import Node
from mconv.ir.ops.indexing import table_sizes
from mconv.ir.tensors import Computed, Tensor
from mconv.results.conversions import Detail
from mconv.support.notes import note, note_detail
from mconv.support.wording import quoted

_MAX_SAMPLES = 64
_MIN_SHARED_SIZE = 64  # elements of a constant; a smaller one is cheaper to repeat than to pass through a Split
_MAX_COMPARED_BLOB = 2**22  # elements; each block of a transformer may compute the same large mask anew
_MAX_COPIED_BYTES = 2**16  # of further copies of a dense layer's weights
_MANY_ROWS = 16  # with so many, packing the weights costs next to nothing
_MIN_SAVED_BYTES = 2**10  # that are worth a further layer
_NAME_SUFFIXES = {"MemoryData": "/constant", "Reshape": "/reshape"}  # they leave the plain name to the layer itself
_KEPT_FLOAT = Protection(Level.ISLAND, "--keep-float asks for it")
# The element-wise layers that are free of quirks.ELEMENTWISE_IGNORES_DEPTH in every release.
_SAFE_ON_VOLUMES = ("UnaryOp", "BinaryOp", "ReLU", "Clip", "Sigmoid", "TanH", "Swish")
_NO_INTEGERS = "ncnn has no integer arithmetic"
_DATA_DEPENDENT_SIZE = "its output size depends on the data"


class NcnnWriter(Writer):
    """A graph as ncnn layers."""

    handlers = WRITERS
    decompresses_at_run_time = False
    integer_limit = IntegerLimit("ncnn's floats count only up to 2^24", IN_FLOAT32, wraps=False)
    unsupported_ops: ClassVar[Mapping[type[Node], str]] = {
        ops.NonMaxSuppression: _DATA_DEPENDENT_SIZE, ops.NonZero: _DATA_DEPENDENT_SIZE,
        ops.Measure: "it takes a size from the data",
        **dict.fromkeys((ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor, ops.BitwiseNot), _NO_INTEGERS),
    }  # fmt: skip

    def __init__(self, graph: Graph, profile: Profile, findings: Findings) -> None:
        super().__init__(graph, profile, findings)
        self.pending_layers: list[PendingLayer] = []
        self.views: dict[Value, list[Blob]] = {}
        self.size_sources = SizeSources()
        # Layers that can still take an activation, by their result.
        self.fusable_layers: dict[Value, PendingLayer] = {}
        # Results that may have no rows at all, which no ncnn layer can take.
        self.detections: dict[Value, Blob] = {}
        # Masks that have been broadcast, by value and shape, since every block of a transformer asks for the same.
        self.broadcast_masks: dict[tuple[Value, Shape], Blob] = {}
        # Constants that are blobs, by their content and shape.
        self._constant_blobs: dict[Hashable, dict[Shape, Blob]] = {}
        self._sharable_weights = Counter(
            hash(content_key(node.weight.const))
            for node in self.nodes
            if (isinstance(node, ops.Linear) or is_filter_bank(node)) and node.weight.const
        )
        self.hazards = Hazards(graph, self.nodes)
        self.with_infinities = nodes_with_infinities(graph, self.nodes)
        # Whether all layers of the op that is being written will stay in fp32.
        self.is_in_island = False
        self._protections: dict[PendingLayer, Protection] = {}
        self._island_notes: list[str] = []
        self._pending_by_name: dict[str, PendingLayer] = {}
        self.layers: list[Layer] = []
        self._layer_name = "input"
        input_blobs = self._add_inputs()
        if not self.obstacles:
            self.write_all()
        self.refuse_wide_ports("ncnn's floats hold integers only up to 2^24")
        self._results = [] if self.obstacles else self._output_blobs()
        if self.obstacles:
            self._explain_first_axes()
            return
        self.pending_layers = needed_layers(self.pending_layers, [blob for _, blob in self._results])
        for pending in self.pending_layers:
            if fault := int32_fault(pending.kind, pending.params, [blob.shape for blob in pending.outputs]):
                self.obstacles.add(pending.place, fault)
        if self.obstacles:
            return
        fuse_requantization(self.pending_layers, {blob for _, blob in self._results})
        for pending in self.pending_layers:
            avoid_device_faults(pending, profile)
            if protection := protection_for_params(pending):
                require(self._protections, pending, protection)
        names = self._assemble(self._protections)
        for text in inefficient_lowerings.notes(self.nodes, self.pending_layers):
            note_detail(text)
        self._require_release()
        self._describe_ports(names, input_blobs + [blob for _, blob in self._results])

    def protect(self, remedies: Mapping[str, bool], reason: str, direct: Sequence[str] = ()) -> None:
        """Layers and ports keep their names."""
        for params in (self._pending_by_name[name].params for name in direct):
            params["_featmask"] = params.get("_featmask", 0) | NO_WINOGRAD
        if direct:
            self.notes.append(Detail(f"Winograd's method is off for {quoted(direct, 8)}, as {reason}"))
        for name in remedies.keys() & self._pending_by_name.keys():
            level = Level.ISLAND if remedies[name] else Level.ARITHMETIC
            require(self._protections, self._pending_by_name[name], Protection(level, reason))
        self._assemble(self._protections)

    def rescale(self, peaks: Mapping[str, tuple[float, float]]) -> bool:
        by_layer = {pending: peaks[name] for name, pending in self._pending_by_name.items() if name in peaks}
        if changed := rescale(self.pending_layers, [blob for _, blob in self._results], by_layer):
            names = [name for name, pending in self._pending_by_name.items() if pending in changed]
            self.notes.append(Detail(f"powers of 2 move between {quoted(names, 8)}, to keep within fp16's range"))
            self._assemble(self._protections)
        return bool(changed)

    def _assemble(self, protections: Mapping[PendingLayer, Protection]) -> list[str]:
        """Makes `self.layers` and the notes on their islands. Returns the names of the ports."""
        wide = {blob: reason for value, reason in self.hazards.wide.items() for blob in self.views.get(value, ())}
        islands = Islands(self.pending_layers, [blob for _, blob in self._results], protections, wide)
        self.layers, names = assemble(islands.layers, self._results, islands.fp32_blobs)
        self.cpu_layers = vulkan.cpu_layers(self.layers)
        # The check knows the layers of a binary param by their numbers.
        known = {
            layer.name: f"layer{at}" if self.profile.is_binary else layer.name for at, layer in enumerate(self.layers)
        }
        self._pending_by_name = {known[copy.name]: pending for pending, copy in islands.copies.items()}
        self._blob_numbers = blob_numbers(self.layers, names)
        others = [text for text in self.notes if text not in self._island_notes]
        self._island_notes = [*map(Detail, islands.notes())]
        self.notes = others + self._island_notes
        return names

    def _add_inputs(self) -> list[Blob]:
        graph, blobs = self.graph, []
        tables = table_sizes(graph)
        empty = {graph.input_of(state): state for state in graph.state if 0 in graph.initial_shape(state)}
        for value in graph.inputs:
            with self.obstacles.at(f'input "{value.name}"'):
                is_cache = value in empty and graph.output_of(empty[value]).is_opaque
                if (
                    not is_cache
                    and not growing_symbols(graph).isdisjoint(dims.symbols_in(value.shape))
                    and value in empty
                ):
                    raise Unsupported(
                        "it is a state that starts empty and is not just appended to, and ncnn has no empty tensors"
                    )
                blobs.append(self._add_input(value, tables.get(value, 0)))
                if is_cache:
                    self.size_sources.forget(blobs[-1])
        return blobs

    def _output_blobs(self) -> list[tuple[str, Blob]]:
        blobs = []
        for output in self.graph.outputs:
            with self.obstacles.at(f'output "{output.name}"'):
                self._layer_name = output.name
                if output.value in self.detections:
                    blob = self.detections[output.value]
                else:
                    blob = self.blob(output.value, layout.natural(output.value.shape))
                blobs.append((self.graph.description.output_name(output.name), blob))
        return blobs

    def _explain_first_axes(self) -> None:
        """Adds to the first obstacle that a dynamic first axis is no batch. Few layers can take such an axis."""
        for reason in self.findings.no_batch_reasons:
            first = self.obstacles.found[0]
            self.obstacles.found[0] = replace(first, reason=f"{first.reason}; {reason}")
            self.obstacles.need_shapes = True

    def _add_input(self, value: Value, table_rows: int) -> Blob:
        shape = layout.for_input(value.shape)
        letters = AXIS_LETTERS[len(shape)]
        # The rank shows in whether d, c or h is set, so there -1 stands for a dynamic size.
        hint = {"d" if "d" in letters else letters[0]: -1}
        hint |= {letter: size for letter, size in zip(letters, shape) if isinstance(size, int)}
        name = self.graph.description.input_name(value.name)
        self._layer_name = marked(name, self.graph.description.preprocessing.get(value.name))
        blob = self.layer("Input", [], shape, **hint)
        blob.table_rows, blob.name_hint = table_rows, name
        return self.bind(value, blob)

    def _require_release(self) -> None:
        needs = []
        for pending in self.pending_layers:
            shapes = [blob.shape for blob in (*pending.inputs, *pending.outputs[:1])]
            needs.append((releases.newest_need(pending.kind, pending.params, shapes), pending))
        self.oldest_release = max((need.release for need, _ in needs), default=releases.OLDEST)
        for need, pending in needs:
            if not self.profile.may_use(need.release):
                self.obstacles.add(pending.place, f"it needs {need.feature}, which came with ncnn {need.release}")
                self.obstacles.need_shapes |= need.is_for_dynamic_sizes
                self.obstacles.needed_release = self.oldest_release

    def _describe_ports(self, names: list[str], blobs: list[Blob]) -> None:
        name_hints = [(self.graph.description.input_name(value.name), value) for value in self.graph.inputs]
        name_hints += [(name, output.value) for (name, _), output in zip(self._results, self.graph.outputs)]
        ports = []
        for name, (name_hint, value), blob in zip(names, name_hints, blobs):
            if blob.table_rows:
                ports.append(replace(port(name, blob.shape, "int32"), range=(0, blob.table_rows - 1)))
            else:
                ports.append(port(name, blob.shape, "float32"))
            if name != name_hint:
                note(f'"{name_hint}" is named "{name}", as ncnn needs short, unique names without spaces')
            if 0 in blob.shape:
                note(f'"{name}" is empty, so leave it unset in ncnn')
            elif value.dtype != ports[-1].dtype:
                note_detail(f'"{name}" is {ports[-1].dtype} in ncnn, not {value.dtype}')
            if value in self.detections:
                note(f'"{name}" has ncnn\'s rows of label, score and box, as many as there are detections')
            elif blob.shape not in (value.shape, value.shape[1:]):
                note_detail(f'"{name}" has the shape {list(blob.shape)} in ncnn, not {list(value.shape)}')
        if self.profile.is_binary:
            ports = [replace(each, index=self._blob_numbers[each.name]) for each in ports]
        self.inputs, self.outputs = ports[: len(self.graph.inputs)], ports[len(self.graph.inputs) :]

    def layer_count(self) -> int:
        return len(self.layers)

    def save(self, path: Path) -> list[Path]:
        write_weights(self.layers, companion(path), are_quantized=self.profile.stays_quantized(self.graph))
        path.write_bytes(
            format_binary(self.layers, self._blob_numbers) if self.profile.is_binary else format_net(self.layers)
        )
        return [path, companion(path)]

    def write_headers(self, target: Path) -> list[Path]:
        from mconv.converters.ncnn.headers import write_headers

        return write_headers(target, [layer.name for layer in self.layers], self._blob_numbers)

    def write(self, node: Node) -> None:
        self._layer_name, first = node.name, len(self.pending_layers)
        if not isinstance(node, ops.PadDetections) and not self.detections.keys().isdisjoint(node.operands()):
            raise Unsupported("it works on detections, of which there may be none, and ncnn has no empty tensors")
        outer = self.is_in_island
        with self.hazards.writing(node) as reason:
            self.is_in_island = outer or bool(reason)
            try:
                super().write(node)
            finally:
                self.is_in_island = outer
        own = self.pending_layers[first:]
        if self.graph.compute_precision != "int8" and self.profile.keeps_float(node):
            # Without a layer of its own, the node may be an activation that has joined an earlier one.
            blobs = [blob for value in node.outputs for blob in self.views.get(value, [])[:1]]
            for pending in own or [layer for layer in self.pending_layers if set(layer.outputs) & set(blobs)]:
                require(self._protections, pending, _KEPT_FLOAT)
        elif reason:
            self.keep_fp32(own, reason)

    def keep_fp32(self, layers: Sequence[PendingLayer], reason: str) -> None:
        """Puts these layers into an fp32 island."""
        for pending in layers:
            require(self._protections, pending, Protection(Level.ISLAND, reason))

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
        """Adds a layer, and returns its first output."""
        name_hint = self._layer_name + _NAME_SUFFIXES.get(kind, "")
        pending = PendingLayer(kind, name_hint, list(inputs), [], params, dict(weights or {}), self.place)
        self.pending_layers.append(pending)
        return self.add_output(shape)

    @property
    def place(self) -> str:
        """The source layer that is being written."""
        return str(self.b.origins[-1]) if self.b.origins else f'"{self._layer_name}"'

    def add_output(self, shape: Shape) -> Blob:
        """One more output of the latest layer."""
        if 0 in shape and self.pending_layers[-1].kind != "Input":  # an input that nothing takes need not be fed
            raise Unsupported("it makes an empty tensor, which ncnn cannot hold")
        blob = Blob(shape)
        self.pending_layers[-1].outputs.append(blob)
        self.size_sources.add(blob)
        return blob

    def bind_caches(self, values: Sequence[Value]) -> None:
        """More outputs of the latest layer, in a layout that no other layer can read."""
        for value in values:
            self.size_sources.forget(self.bind(value, self.add_output(value.shape[1:])))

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
        """Adds the layer that gives the result of `node`. A handler returns what this returns."""
        self.bind(node.y, self.layer(kind, inputs, shape, weights, **params))
        return None

    def elementwise(self, node: Node, kind: str, x: Value | None = None, /, **params: Any) -> Rewritten:
        """Adds an element-wise layer on `x`, or on the node's first input. Any shape will do for it."""
        if x is None:
            x = node.x
        blob = self.blob(x)
        if len(blob.shape) == 4 and kind not in _SAFE_ON_VOLUMES and self.profile.has(quirks.ELEMENTWISE_IGNORES_DEPTH):
            blob = self.blob(x, layout.planes(blob.shape, 2))
        return self.finish(node, kind, [blob], blob.shape, **params)

    def each_sample(self, node: Node, batched: Sequence[int] = (0,)) -> Value:
        """The same op on each sample of a batch, for a layer that takes one image. `batched` are input slots."""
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

    def shares_weights(self, node: ops.Linear | ops.Conv) -> bool:
        """Whether a layer should take its weights from a blob, since ncnn's layers cannot share their own.

        It then packs them anew on each call, which triples the time of a single row.
        """
        if node.weight.const is None or node.int8 or self.graph.decoder:
            return False
        users = max(self._sharable_weights[hash(content_key(node.weight.const))], node.weight.use_count)
        rows, copied = dims.product(node.x.shape[:-1]), (users - 1) * node.weight.const.storage_form.nbytes
        if isinstance(node, ops.Conv):  # it leaves the GPU
            return copied > _MAX_COPIED_BYTES
        if dims.at_most(_MANY_ROWS, rows):
            return copied >= _MIN_SAVED_BYTES
        return (users > 2 or not isinstance(rows, int)) and copied > _MAX_COPIED_BYTES

    def expression_writer(self, blob: Blob) -> ExpressionWriter:
        return ExpressionWriter(blob, self.size_sources, self._store_size)

    def _store_size(self, size: Dim) -> None:
        """Adds a blob that is there for its width alone."""
        pixel = self.blob(self.b.const(0, "float32"), (1, 1, 1))
        expression = self.expression_writer(pixel)
        text = expression.format([size, 1])
        self.layer("Interp", expression.blobs, (1, 1, size), resize_type=1, size_expr=text)

    # Blobs

    def bind(self, value: Value, blob: Blob) -> Blob:
        if not blob.name_hint:
            blob.name_hint = value.name
        self.views[value] = [blob]
        return blob

    def alias(self, value: Value, same: Value) -> None:
        if same in self.detections:
            self.detections[value] = self.detections[same]
        elif same.const is not None and same not in self.views:
            self.blob(same, layout.natural(value.shape))
        self.views[value] = self.blobs(same)
        if same in self.fusable_layers and same.use_count == 1:
            self.fusable_layers[value] = self.fusable_layers.pop(same)

    def blobs(self, value: Value) -> list[Blob]:
        if value not in self.views:
            self.write_pending([value])
        return self.views.setdefault(value, [])

    def blob(self, value: Value, shape: Shape | None = None) -> Blob:
        """A float blob that holds `value`, in the given shape or else in whichever is at hand."""
        if 0 in value.shape:
            raise Unsupported("it takes an empty tensor, which ncnn cannot hold")
        views = self.blobs(value)
        if views and all(blob.table_rows for blob in views):
            views.append(self._as_floats(value))
        floats = [blob for blob in views if not blob.table_rows]
        wanted = layout.natural(value.shape) if shape is None else shape
        if found := next((blob for blob in floats if blob.shape == wanted), None):
            return found
        if floats and shape is None:
            return floats[0]
        views.append(self._constant(value.const, wanted) if value.const else self._reshape(floats[0], wanted))
        return views[-1]

    def shapes_at_hand(self, value: Value) -> list[Shape]:
        """The shapes in which `value` needs no Reshape."""
        return [blob.shape for blob in self.blobs(value) if not blob.table_rows]

    def around(self, values: Sequence[Value], axis: int) -> layout.AxisView:
        """A way to hold values that differ only along `axis`, with that axis by itself and the fewest Reshapes."""
        fitting = layout.around(values[0].shape, axis)
        options = [layout.AxisView(fitting.shape(values[0].shape), fitting.axis(axis))]
        computed = [(value, self.shapes_at_hand(value)) for value in values if value.const is None]
        for value, shapes in computed[:2]:
            options += filter(None, (layout.find_axis(shape, value.shape, axis) for shape in shapes))
        return min(options, key=lambda view: sum(view.of(value.shape[axis]) not in at for value, at in computed))

    def int32_indices(self, value: Value) -> Blob | None:
        """`value` as a vector of int32, if it is an input of that type."""
        views = self.blobs(value)
        if not views or not views[0].table_rows:
            return None
        if len(views[0].shape) == 1:
            return views[0]
        return self._reshape(views[0], (dims.product(views[0].shape),))

    def _as_floats(self, value: Value) -> Blob:
        """An int32 input as floats. ncnn cannot convert it, but it can look each number up."""
        indices, count = self.int32_indices(value), self.views[value][0].table_rows
        assert indices
        table = Computed((count, 1), "float32", lambda: np.arange(count))
        return self.layer(
            "Embed",
            [indices],
            (*indices.shape, 1),
            {"weight": table},
            num_output=1,
            input_dim=count,
            weight_data_size=count,
        )

    def _constant(self, tensor: Tensor, shape: Shape) -> Blob:
        sizes: dict[str, Any] = dict(zip(AXIS_LETTERS[len(shape)], static_shape(shape, "a constant")))
        floats = tensor.astype("float32")
        blobs = (
            self._constant_blobs.setdefault(content_key(floats, _MAX_COMPARED_BLOB), {})
            if tensor.size >= _MIN_SHARED_SIZE
            else {}
        )
        if shape in blobs:
            return blobs[shape]
        if blobs and floats.nbytes >= _MIN_SAVED_BYTES:
            blobs[shape] = self._reshape(next(iter(blobs.values())), shape)
        else:
            is_plain = floats.storage_form.dtype != "float16" and table_of(floats, is_likely=True) is None
            blobs[shape] = self.layer("MemoryData", [], shape, {"data": floats}, load_type=int(is_plain), **sizes)
        return blobs[shape]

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
        expression = self.expression_writer(blob)
        foreign = [letter for letter in dynamic if expression.needs_other_blobs(sizes[letter])]
        if len(foreign) > 1 and (between := layout.detour(blob.shape, shape, expression.needs_other_blobs(shape[0]))):
            return self._reshape(self._reshape(blob, between), shape)
        if dynamic:
            sizes[max(foreign or dynamic, key=lambda letter: dims.weight(sizes[letter]))] = -1
        if len(dynamic) <= 1:
            return self.layer("Reshape", [blob], shape, **sizes)
        text = expression.format([own[letter] if size == 0 else size for letter, size in reversed(sizes.items())])
        return self.layer("Reshape", expression.blobs, shape, shape_expr=text)
