"""Reads an ncnn graph into the shared IR. Every blob gains a batch axis of 1."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from mconv.analysis.size_search import SizeFinder
from mconv.analysis.sizing import are_ruled_out, pinned_symbols, stated_bounds
from mconv.converters import metadata_files, ultralytics
from mconv.converters.ncnn import weights
from mconv.converters.ncnn.layout import AXIS_LETTERS
from mconv.converters.ncnn.native import keep_as_is
from mconv.converters.ncnn.ops import READERS
from mconv.converters.ncnn.param import KNOWN_TYPES, Layer, Net, read_net
from mconv.converters.ncnn.preprocessing_marks import mark_of
from mconv.converters.ncnn.ranks import infer_ranks
from mconv.converters.obstacles import Obstacles
from mconv.converters.reader import Reader, input_shape, port, require_inputs
from mconv.errors import ModelError, Unsupported, UsageError
from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.description import Description
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Origin, Output, State, Value
from mconv.results.conversions import Port
from mconv.schemas.ncnn_weights import INT8_BLOCKS, blob_shape
from mconv.support.selection import Selection, StatedShape, require_name

# These pass their input on without looking at it, so integers may go through them.
_DATA_MOVEMENT = (
    "Split", "Noop", "DeepCopy", "Crop", "Slice", "Reshape", "Flatten", "Squeeze", "ExpandDims", "Concat", "Permute",
    "Packing",
)  # fmt: skip
_TAKE_INT8 = ("Convolution", "ConvolutionDepthWise", "InnerProduct", "Cast", "Padding", "ReLU", "Clip", *_DATA_MOVEMENT)
_TAKE_SHAPES = ("Crop", "Reshape", "Interp")  # their further inputs lend only their shapes
_MAX_PINNED_SIZE = 2**14
_TAKE_INT32 = ("Embed", "Dequantize", "Requantize")


class NcnnReader(Reader):
    """An ncnn model: a .param file and its .bin."""

    format = "ncnn"

    def __init__(self, path: Path, weights_path: Path, selection: Selection, weightless: bool = False) -> None:
        super().__init__(path, weights_path, selection)
        self.net = read_net(path)
        self.notes = list(self.net.notes)
        self.values: dict[str, Value] = {}
        self.producers = {blob: layer for layer in reversed(self.net.layers) for blob in layer.outputs}
        for name in (*selection.inputs, *selection.outputs):
            require_name(name, self.producers, "blob")
        self.output_names = list(selection.outputs) if selection.outputs else self._default_outputs()
        self.layers = self._needed_layers()
        self.input_names = self._input_names()
        caching = [layer for layer in self.layers if layer.params.get("kv_cache")]
        # The output for each input that is a cache.
        self.caches = {
            past: present for layer in caching for past, present in zip(layer.inputs[-2:], layer.outputs[1:])
        }
        if caching:
            self.notes.append(
                "caches are (heads, tokens, size) and start with 0 tokens; "
                "ncnn keeps them in a layout of its own, so they are not compared"
            )
        self.stated = selection.shapes_of(self.input_names)
        self._metadata_faults: list[str] = []
        self._metadata = metadata_files.read_beside(path, self._metadata_faults)
        self.notes += self._metadata_faults
        if (shape := ultralytics.input_shape(self._metadata)) and len(self.input_names) == 1 and not selection.inputs:
            self.stated = self.stated or ({} if self._hint(self.input_names[0]) else {self.input_names[0]: shape})
        if weightless:
            weights.attach_placeholders(self.net)
        elif opaque := weights.attach(self.net, weights_path):
            self._mark_weights_unknown_after(opaque)

    def _default_outputs(self) -> list[str]:
        """Blobs that nothing uses. ncnn's tools leave unused Split branches, which are not outputs."""
        used = {blob for layer in self.net.layers for blob in layer.inputs}
        unused = [
            blob
            for blob in dict.fromkeys(blob for layer in self.net.layers for blob in layer.outputs)
            if blob not in used
        ]
        for ignored in (("Split", "Input", "MemoryData"), ("Input",)):
            if outputs := [blob for blob in unused if self.producers[blob].kind not in ignored]:
                return outputs
        return unused

    def _needed_layers(self) -> list[Layer]:
        wanted, needed = set(self.output_names), []
        for layer in reversed(self.net.layers):
            if any(blob in wanted and blob not in self.selection.inputs for blob in layer.outputs):
                needed.append(layer)
                wanted.update(layer.inputs)
        return needed[::-1]

    def _input_names(self) -> list[str]:
        """The names of the inputs. Unused ones stay, unless the graph is cut at its inputs."""
        layers = self.layers if self.selection.inputs else self.net.layers
        declared = [blob for layer in layers if layer.kind == "Input" for blob in layer.outputs]
        return list(dict.fromkeys([*self.selection.inputs, *declared]))

    def _mark_weights_unknown_after(self, opaque: Layer) -> None:
        later = [layer for layer in self.layers if layer.number > opaque.number and weights.layout(layer)]
        if later and opaque not in self.layers:
            later[0].problem = f"its weights come after those of {opaque.origin}, whose size is unknown"
        elif opaque not in self.layers:
            self.notes.append(f"whether {self.weights.name} fits the graph cannot be told from {opaque.origin} on")
        missing = [layer for layer in self.layers if len(weights.layout(layer) or ()) > len(layer.weights)]
        if missing and opaque not in self.layers:
            missing[0].problem = f"{self.weights.name} runs out in its weights"
        weights.attach_placeholders(Net([*later, *missing]))

    def origins(self) -> list[Origin]:
        return [layer.origin for layer in self.net.layers]

    def layer_outputs(self) -> list[list[Port]]:
        def described(blob: str) -> Port:
            value = self.values.get(blob)
            return port(blob, value.shape[1:], value.dtype) if value else Port(blob, None, "float32")

        return [[*map(described, layer.outputs)] for layer in self.net.layers]

    def rounds_activations(self) -> bool:
        return any(layer.params.get("quantize_term") in INT8_BLOCKS.values() for layer in self.layers)

    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for layer in self.net.layers for weight in weights.layout(layer) or ())

    def stated_ports(self) -> tuple[list[Port], list[Port]]:
        integers = self._integer_blobs()
        inputs = [
            Port(name, self._hint(name) or None, "int32" if name in integers else "float32")
            for name in self.input_names
        ]
        return inputs, [Port(name, None, "float32") for name in self.output_names]

    def _hint(self, name: str) -> StatedShape:
        """The shape on a blob's Input layer, or () without one."""
        layer = self.producers[name]
        if layer.kind != "Input" or not layer.params:
            return ()
        return tuple(size if size > 0 else "?" for size in blob_shape(layer))

    def _make_inputs(self, b: Builder, sizes: Mapping[str, Dim], obstacles: Obstacles) -> dict[str, Value]:
        graph, values = b.graph, {}
        ranks = infer_ranks(
            self.net.layers,
            {layer.outputs[0] for layer in self.net.layers if layer.kind == "MemoryData" and layer.outputs},
        )
        integers = graph.table_rows = self._integer_blobs()
        for index, name in enumerate(self.input_names):
            hint = self._hint(name)
            stated = self.stated.get(name, ())
            if not stated and not hint and name in self.selection.fixed:
                stated = (1, *(self.selection.fixed[name].shape or (1,)))
            if not stated:
                rank = len(hint) if hint else ranks.get(name, 0)
                stated = (1, *["?"] * rank)
            if name in self.stated and not (2 <= len(stated) <= 5 and (stated[0] == 1 or isinstance(stated[0], str))):
                shown = ",".join(map(str, stated))
                raise UsageError(
                    f'the shape {shown} of "{name}" is not a batch of 1 followed by 1 to 4 sizes',
                    _with_a_batch_of_one(name, stated),
                )
            if len(stated) == 1:
                obstacles.add(self.producers[name].origin, f'nothing tells the rank of "{name}"')
                obstacles.need_shapes = True
                continue
            suffix = str(index) if index else ""
            symbols = [letter.upper() + suffix for letter in AXIS_LETTERS[len(stated) - 1]]
            shape = input_shape(stated[1:], symbols, sizes)
            if name in self.caches and len(shape) == 3:
                shape = (shape[0], dims.substitute(dims.symbol(f"past{index}", low=0), sizes), shape[2])
            values[name] = self.add_input(b, Value((1, *shape), "int32" if name in integers else "float32", name))
            if self.producers[name].kind == "Input" and (steps := mark_of(self.producers[name].name)):
                graph.description.preprocessing[name] = steps
            if len(hint) == len(shape):
                graph.size_hints |= {
                    symbol: size
                    for symbol, size in zip(map(dims.name_of, shape), hint)
                    if symbol and isinstance(size, int)
                }
        return values

    def _integer_blobs(self) -> dict[str, int]:
        """The blobs that hold int32, each with the number of rows of the table that it indexes, or 0."""
        integers: dict[str, int] = {}
        for layer in reversed(self.layers):
            passed = [integers[blob] for blob in layer.outputs if blob in integers and layer.kind in _DATA_MOVEMENT]
            if layer.kind in _TAKE_INT32 or passed:
                rows = min(passed, default=layer.params.get("input_dim", 0))
                integers |= dict.fromkeys(layer.inputs if layer.kind == "Concat" else layer.inputs[:1], rows)
        return integers

    def build_graph(self, sizes: Mapping[str, Dim]) -> tuple[Graph, Obstacles]:
        graph, obstacles = Graph(description=Description.from_metadata("", self._metadata)), Obstacles()
        b = Builder(graph)
        values = self.values = self._make_inputs(b, sizes, obstacles)
        has_inputs = not obstacles
        for layer in self.layers:
            if layer.kind == "Input":
                continue
            b.origins = (layer.origin,)
            with obstacles.at(layer.origin):
                self._require_valid(layer)
                if all(blob in values for blob in layer.inputs):
                    inputs = [values[blob] for blob in layer.inputs]
                    results = _read_layer(b, layer, inputs)
                    if self.form.keeps_layers:
                        results = keep_as_is(b, layer, inputs, results, self.form)
                    for blob, value in zip(layer.outputs, results):
                        if not value.name:
                            value.name = blob
                        values.setdefault(blob, value)
                    continue
            if has_inputs:
                obstacles.stop_at(map(values.get, layer.inputs))
        outputs = [(name, values[name]) for name in self.output_names if name in values]
        if has_inputs:
            obstacles.stop_at(value for _, value in outputs)
        graph.outputs = [
            Output(name, b.cast(value, "float32") if value.dtype == "int8" else value, name in self.caches.values())
            for name, value in outputs
        ]
        ports = {port.name for port in graph.inputs} | {output.name for output in graph.outputs}
        graph.state = [State(*pair, axis=2) for pair in self.caches.items() if ports.issuperset(pair)]
        return graph, obstacles

    def _require_valid(self, layer: Layer) -> None:
        if layer.problem:
            raise Unsupported(layer.problem)
        for blob in layer.inputs:
            if blob not in self.producers or self.producers[blob].number >= layer.number:
                raise Unsupported(f'no layer before it makes its input "{blob}"')
        for blob in layer.outputs:
            if self.producers[blob] is not layer or layer.outputs.count(blob) > 1:
                raise Unsupported(f'its output "{blob}" has the name of another blob, so ncnn would mix them up')

    def fallback_sizes(self, graph: Graph, obstacles: Obstacles) -> dict[str, Dim]:
        """The sizes on the Input layers, where the graph leaves no room for others."""
        hints = graph.size_hints
        if obstacles:
            return dict(hints) if obstacles.need_shapes else {}
        if (meant := self._sizes_beside_open_ones(graph)) and not are_ruled_out(graph, meant):
            return dict(meant)
        groups = pinned_symbols(graph)
        fitting = SizeFinder(graph).trials(1) if groups else [{}]
        if not fitting:
            raise ModelError(
                f"mconv finds no input size that fits {self.path.name}", "state the size with --input-shape"
            )
        pinned = frozenset().union(*groups)
        if confirmed := {name: hints[name] for name in pinned if name in hints and hints[name] == fitting[0][name]}:
            return dict(confirmed)
        alone = [name for name in pinned if {name} in groups]
        narrow = {name: sizes for name in alone if (sizes := self._fitting_sizes(graph, name, fitting[0]))}
        if only := {name: sizes[0] for name, sizes in narrow.items() if len(sizes) == 1}:
            return dict(only)
        if any(len(group) > 1 for group in groups):
            message, narrow = "takes one input size only, but its layers do not tell which", {}
        elif narrow:
            spans = " and ".join(f"{name} from {sizes[0]} to {sizes[-1]}" for name, sizes in sorted(narrow.items()))
            message = f"fits only {spans}; at other sizes, ncnn reads its blobs wrongly"
        else:
            return {}

        def shown(size: Dim) -> str:
            if sizes := narrow.get(dims.name_of(size) or ""):
                return f"{sizes[0]}..{sizes[-1]}"
            return str(size if narrow else dims.substitute(size, fitting[0]))

        shapes = [f"{value.name}={','.join(map(shown, value.shape))}" for value in graph.inputs]
        example = shlex.join(word for shape in shapes for word in ("--input-shape", shape))
        raise ModelError(f"{self.path.name} {message}", f"state the size; one that fits is {example}")

    @staticmethod
    def _fitting_sizes(graph: Graph, name: str, fitting: Mapping[str, int]) -> range | None:
        """The run of sizes around the one that fits. None if that is all that the user's bounds allow."""
        low, high = stated_bounds(graph).get(name, (1, math.inf))
        first = last = fitting[name]
        while first > max(low, 1) and not are_ruled_out(graph, {name: first - 1}):
            first -= 1
        while last < min(high, _MAX_PINNED_SIZE) and not are_ruled_out(graph, {name: last + 1}):
            last += 1
        return None if first <= max(low, 1) and last >= high else range(first, last + 1)

    def _sizes_beside_open_ones(self, graph: Graph) -> dict[str, int]:
        """A file that leaves some sizes open, as mconv's own do, means the others. Its layers may rely on them."""
        if not any("?" in self._hint(name) for name in self.input_names):
            return {}
        chosen = dims.symbols_in([value.shape for value in graph.inputs if value.name in self.stated])
        return {name: size for name, size in graph.size_hints.items() if name not in chosen}

    def advice(self, obstacles: Obstacles) -> str:
        if obstacles.need_shapes and self._metadata_faults:
            return f"correct the metadata, which may state the size: {self._metadata_faults[0]}"
        has_custom = any(layer.kind not in KNOWN_TYPES for layer in self.layers)
        return "describe the custom layers with --plugin FILE.py (see docs/custom-layers.md)" if has_custom else ""


def _with_a_batch_of_one(name: str, stated: StatedShape) -> str:
    """A hint. Four sizes are more likely a batch of images than one volume."""
    sizes = stated if len(stated) < 4 else stated[1:]
    if not 1 <= len(sizes) <= 4:
        return "an ncnn blob has 1 to 4 axes, and the shape has a 1 before them"
    option = shlex.quote(f"{name}=1,{','.join(map(str, sizes))}")
    return f"ncnn runs one sample at a time; write --input-shape {option}"


def _read_layer(b: Builder, layer: Layer, inputs: list[Value]) -> Sequence[Value]:
    if layer.kind not in READERS:
        raise Unsupported("mconv cannot convert this type of layer")
    require_inputs(READERS[layer.kind], len(inputs))
    data_inputs = inputs[:1] if layer.kind in _TAKE_SHAPES else inputs
    for value in data_inputs:
        if (value.dtype == "int8" and layer.kind not in _TAKE_INT8) or (
            value.dtype == "int32" and layer.kind not in _TAKE_INT32 + _DATA_MOVEMENT
        ):
            raise Unsupported(f"it would read {value.dtype} data as floats")
    results = READERS[layer.kind](b, layer, *inputs)
    results = [results] if isinstance(results, Value) else results
    if len(results) < len(layer.outputs):
        raise Unsupported(f"it lists {len(layer.outputs)} outputs, but makes {len(results)}")
    for value in results:
        if not 2 <= value.rank <= 5:
            raise Unsupported(f"its result would have {value.rank - 1} axes, where ncnn has 1 to 4")
    return results
