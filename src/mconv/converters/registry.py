"""The model formats, one record each. Code outside a format's folder asks the record, and never compares keys.

`mconv --help` reads this table, so it names code as "module:attribute", which is imported only when it is used.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Form(NamedTuple):
    """What a reader is asked for, where one model can be read as several graphs. It learns no more of the target."""

    # A batch is 1, and no tensor is empty, so that no size may depend on the data.
    is_one_sample: bool = False
    # A loop stays one even where a form without it exists.
    keeps_loops: bool = True
    # An input with a default stays an input.
    keeps_defaults: bool = False
    # An STFT stays one op, and does not become a convolution.
    keeps_stft: bool = False
    # A cache that only passes from call to call has its entries where the source has them.
    keeps_cache_layout: bool = True
    # NaN is replaced before a comparison that must be false for it.
    guards_comparisons: bool = True
    # Layers stay as the file has them where no rewrite gains. Not so those that came after `release` of its runtime,
    # nor, without `keeps_kernels`, those that have no more than a choice of float kernels to lose.
    keeps_layers: bool = False
    release: int | None = None
    keeps_kernels: bool = True


PLAIN = Form()
ONE_SAMPLE = Form(is_one_sample=True, keeps_loops=False, keeps_cache_layout=False, guards_comparisons=False)


@dataclass(kw_only=True, eq=False, repr=False)
class Format:
    """A format that mconv reads. `key` is public: it stands in the names of commands, in JSON and in `--to`."""

    key: str
    name: str

    # Of the graph file. cli/find_models.sh finds it in the text of this file, as mconv may not be installed yet.
    suffix: str
    # Of the graph's binary form, where that has its own.
    binary_suffix: str | None = None
    # Of its other kinds of file. A shared one, such as .json, means a model only where its weights lie beside it.
    other_suffix: str | None = None
    shared_suffix: str | None = None
    # Other suffixes that people give to such graphs.
    unofficial_suffixes: tuple[str, ...] = ()
    # Of the weights that lie beside a graph. Without one, a graph holds its weights or names their files.
    weights_suffix: str | None = None
    # (path) -> the names of the data files that a graph names.
    external_data: str | None = None

    # A regular expression for the first bytes of a binary graph.
    magic: bytes | None = None
    # (text) -> whether a graph is somewhere in it, for a text format.
    is_in_text: str | None = None
    # A regular expression for the name of an entry, if a graph is a zip archive.
    archive_entry: str | None = None

    # What the extra of the format's key installs: by the name of each module, its package.
    packages: Mapping[str, str] = field(default_factory=dict)
    # Loading a file may run code in it, so that takes --trust-source.
    can_hold_code: bool = False

    # (path, weights, selection, weightless) -> Reader with a `weights_suffix`, and else (path, selection) -> Reader.
    reader: str
    # By language: (snippets.Model) -> the lines that run the model.
    snippets: str | None = None
    # (path, weights) -> Cutter, which --reduce needs.
    cutter: str | None = None
    # (path) -> None. Refuses a file that is not safe to hand to the runtime. By default, the reader must open it.
    file_check: str | None = None
    # (source, target, selection, seed) -> files and notes. Copies a graph with random weights.
    synthesizer: str | None = None

    has_batch_axis: bool = True
    # A file declares which tensors are its outputs, and the types and ranks of its ports.
    declares_ports: bool = True
    has_empty_tensors: bool = True
    # The runtime computes float64 tensors in float64.
    has_float64: bool = False
    # Its kernels keep NaN and infinity.
    has_special_values: bool = False
    # The check can fetch the tensors that decide an If, an ArgMax or a TopK.
    can_probe: bool = False
    # On phones its runtime computes in fp16, which `--device` checks.
    has_devices: bool = False
    # Its runtime can make an input from pixels and normalise it, which a snippet shows.
    has_pixel_functions: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class Target(Format):
    """A format that mconv writes, too."""

    # Goes before the suffix where the plain name of a target is taken.
    infix: str
    # The file that gets the weights, from the {stem} or the whole {name} of the graph file.
    weights_name: str
    # (graph, weights) -> whether the graph uses up exactly the bytes of weights that lie beside it.
    fits_weights: str | None = None
    # A regular expression for how a graph begins that mconv has written, and other tools' graphs do not.
    signature: bytes

    # What its passes and its writer want a reader to give them.
    form: Form = PLAIN
    # (profile, findings) -> the passes that run for this target alone, in their order.
    passes: str
    # (graph, profile, findings) -> Writer.
    writer: str

    opsets: range | None = None
    # The oldest release of its runtime that a target can be written for, if a release can be asked for.
    oldest_release: int | None = None
    # Without a place for it, metadata goes into a file beside the model.
    has_metadata: bool = True
    # int8 is a mode of the layers, not a pair of quantise and dequantise ops around them.
    has_int8_layers: bool = False
    # All its int8 kernels take signed weights, which are safe on every processor only in 7 bits.
    has_7_bit_weights: bool = False


OPENVINO = Target(
    key="ir",
    name="OpenVINO IR",
    suffix=".xml",
    infix=".ov",
    weights_suffix=".bin",
    weights_name="{stem}.bin",
    fits_weights="mconv.converters.openvino.serializing:fits_weights",
    signature=rb"<\?xml version='1.0' encoding='UTF-8'\?>\n<net name=\"[^\"]*\" version=\"11\">\n\t<layers>",
    is_in_text="mconv.files.repair:holds_net",
    reader="mconv.converters.openvino.reader:OpenVinoReader",
    passes="mconv.converters.openvino.passes:pass_list",
    has_7_bit_weights=True,
    writer="mconv.converters.openvino.writer:OpenVinoWriter",
    snippets="mconv.converters.openvino.snippets:SNIPPETS",
    cutter="mconv.converters.openvino.cutting:OpenVinoCutter",
    can_probe=True,
)
NCNN = Target(
    key="ncnn",
    name="ncnn",
    suffix=".param",
    binary_suffix=".param.bin",
    unofficial_suffixes=(".proto",),
    infix=".ncnn",
    weights_suffix=".bin",
    weights_name="{stem}.bin",
    fits_weights="mconv.converters.ncnn.weights:fits_weights",
    # The format has no place for a name. Other tools align their columns, and give floats another number of digits.
    signature=rb"7767517\n(?!.*(  |[\t\r]| -?\d+=([-+.\de]+,)*-?\d+(e|\.(?!\d{8}e|\d*\Z))))",
    magic=rb"\xdd\x85\x76\x00",
    is_in_text="mconv.files.repair:holds_param",
    reader="mconv.converters.ncnn.reader:NcnnReader",
    passes="mconv.converters.ncnn.passes:pass_list",
    writer="mconv.converters.ncnn.writer:NcnnWriter",
    snippets="mconv.converters.ncnn.snippets:SNIPPETS",
    cutter="mconv.converters.ncnn.cutting:NcnnCutter",
    synthesizer="mconv.converters.ncnn.synth:synthesize",
    form=ONE_SAMPLE,
    oldest_release=20231027,
    has_batch_axis=False,
    declares_ports=False,
    has_metadata=False,
    has_empty_tensors=False,
    has_int8_layers=True,
    has_devices=True,
    has_pixel_functions=True,
)
ONNX = Target(
    key="onnx",
    name="ONNX",
    suffix=".onnx",
    infix=".converted",
    weights_name="{name}.data",
    external_data="mconv.files.onnx_wire:data_locations",
    signature=rb"\x08.\x12\x05mconv",  # its IR version and its producer
    # Its IR version, and then a field that is a string, a number or the graph.
    magic=rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]..",
    reader="mconv.converters.onnx.reader:OnnxReader",
    passes="mconv.converters.onnx.passes:pass_list",
    writer="mconv.converters.onnx.writer:prepare",
    snippets="mconv.converters.onnx.snippets:SNIPPETS",
    cutter="mconv.converters.onnx.cutting:OnnxCutter",
    file_check="mconv.converters.onnx.file_check:require_local_data",
    form=Form(keeps_defaults=True, keeps_stft=True),
    opsets=range(13, 24),
    has_float64=True,
    has_special_values=True,
    can_probe=True,
)

TFLITE = Format(
    key="tflite",
    name="TFLite",
    suffix=".tflite",
    magic=rb"....TFL3",
    packages={"ai_edge_litert": "ai-edge-litert"},
    reader="mconv.converters.tflite.reader:TfliteReader",
    can_probe=True,
)
TORCH = Format(
    key="torch",
    name="PyTorch",
    suffix=".pt2",
    other_suffix=".pt",
    archive_entry=r"[^/]*/(constants\.pkl|models/model\.json)|serialized_exported_program\.json",
    packages={"torch": "torch", "onnxscript": "onnxscript"},
    can_hold_code=True,
    reader="mconv.converters.torch:TorchReader",
    file_check="mconv.support.sources:require_trust",
    has_float64=True,
    has_special_values=True,
)
PADDLE = Format(
    key="paddle",
    name="Paddle",
    suffix=".pdmodel",
    shared_suffix=".json",
    weights_suffix=".pdiparams",
    # Its first block, whose number is 0 and whose parent's is -1.
    magic=rb"\n[\x80-\xff]{0,4}.\x08\x00\x10\xff{4}",
    is_in_text="mconv.files.paddle_programs:holds_program",
    packages={"paddle": "paddlepaddle"},
    reader="mconv.converters.paddle.reader:PaddleReader",
    can_probe=True,
)

FORMATS = {each.key: each for each in (OPENVINO, NCNN, ONNX, TFLITE, TORCH, PADDLE)}
TARGETS = {key: each for key, each in FORMATS.items() if isinstance(each, Target)}
TARGET_SUFFIXES = sorted(each.suffix for each in TARGETS.values())
BY_SUFFIX = {suffix: each for each in FORMATS.values() for suffix in (each.suffix, each.other_suffix) if suffix}
BY_SHARED_SUFFIX = {each.shared_suffix: each for each in FORMATS.values() if each.shared_suffix}
GRAPH_SUFFIXES = (*BY_SUFFIX, *(each.binary_suffix for each in FORMATS.values() if each.binary_suffix))
