"""A convolution of any number of samples as that of one image, in which they lie below each other."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from mconv.analysis.batch_axis import mixing_node
from mconv.converters.input_sizes import first_axes, no_batch
from mconv.converters.ncnn.passes.convolutions import activate_before_moving
from mconv.converters.profile import Findings
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, with_axis
from mconv.ir.graph import Graph, Value, static_shape
from mconv.ir.node import Node
from mconv.passes.driver import RuleSet
from mconv.passes.layouts import choose_layouts
from mconv.passes.rewriter import sweep
from mconv.passes.rules import simplify

MAX_COPIES = 2  # of a layer and its weights, one for each sample
_TIDY = RuleSet(
    [
        activate_before_moving,
        simplify.merge_reshapes,
        simplify.merge_transposes,
        simplify.merge_transposes_past_ones,
        simplify.share_transposes,
    ]
)


def stack_samples(graph: Graph, findings: Findings) -> None:
    """Stacks before writing, so that the samples can stay below each other from one convolution to the next."""
    mixers = {name: mixing_node(graph, name) for name in first_axes(graph)}
    findings.no_batch_reasons = [no_batch(name, node) for name, node in mixers.items() if node]
    if any(map(_is_plain_batch, graph.nodes)) and sweep(graph, _stacked_if_plain):
        _TIDY(graph)
        choose_layouts(graph, _TIDY)


def _is_plain_batch(node: Node) -> TypeGuard[ops.Convolution]:
    """Any other convolution is left to the writer, which can name an obstacle."""
    if not isinstance(node, ops.Convolution) or node.x.shape[0] in range(MAX_COPIES + 1):
        return False
    return node.x.rank in (3, 4) and node.weight.const is not None and node.has_plain_pads()


def _stacked_if_plain(b: Builder, node: Node) -> Value | None:
    return convolve_stacked(b, node) if _is_plain_batch(node) else None


def convolve_stacked(b: Builder, node: ops.Convolution) -> Value:
    return b.move_axis(convolve_by_channel(b, node, b.move_axis(node.x, 0, 1)), 1, 0)


def convolve_by_channel(b: Builder, node: ops.Convolution, samples: Value) -> Value:
    """`samples` is the node's input with its channels before its batch, and so is the result."""
    if node.x.rank == 3:
        return _as_rows(b, node, samples)
    return _transposed(b, node, samples) if isinstance(node, ops.ConvTranspose) else _forward(b, node, samples)


def _as_rows(b: Builder, node: ops.Convolution, samples: Value) -> Value:
    """Signals become the rows of an image, under a kernel that is one row high."""
    weight = b.unsqueeze(node.weight, 2)
    changes: dict[str, object] = {
        "strides": (1, *node.strides),
        "dilations": (1, *node.dilations),
        "pads": ((0, 0), *node.pads),
    }
    if isinstance(node, ops.ConvTranspose):
        changes["output_padding"] = (0, *node.output_padding)
    if node.int8:
        changes["int8"] = replace(
            node.int8, values=node.int8.values.reshaped(static_shape(weight.shape, "its weights"))
        )
    return b.squeeze(b.rebuild(node, b.unsqueeze(samples, 0), weight, node.bias, **changes), 0)


def _forward(b: Builder, node: ops.Convolution, samples: Value) -> Value:
    """Each sample is padded to whole strides. The windows that reach into the next one are dropped."""
    (before, after), stride, height = node.pads[0], node.strides[0], node.x.shape[2]
    rows = dims.ceil_divide(height + before + after, stride)
    tall = _stacked(b, samples, before, rows * stride - height - before)
    pads = ((0, max(node.spans()[0] - stride, 0)), *node.pads[1:])
    return _parted(b, node, b.rebuild(node, tall, node.weight, node.bias, pads=pads), rows, 0)


def _transposed(b: Builder, node: ops.ConvTranspose, samples: Value) -> Value:
    """Rows of zeros keep what the samples spread out apart."""
    (before, after), stride = node.pads[0], node.strides[0]
    lead = dims.ceil_divide(dims.maximum(-before, 0), stride)
    gap = dims.ceil_divide(node.spans()[0] + node.output_padding[0] + dims.maximum(-after, 0), stride) - 1
    y = b.rebuild(
        node,
        _stacked(b, samples, lead, gap),
        node.weight,
        node.bias,
        pads=((0, max(node.spans()[0] - stride, 0)), *node.pads[1:]),
        output_padding=(max(stride - node.spans()[0], 0), *node.output_padding[1:]),
    )
    return _parted(b, node, y, (lead + node.x.shape[2] + gap) * stride, lead * stride + before)


def _stacked(b: Builder, samples: Value, before: Dim, after: Dim) -> Value:
    padded = b.pad(samples, with_axis(((0, 0),) * samples.rank, 2, (before, after)))
    channels, count, height, *rest = padded.shape
    return b.reshape(padded, (1, channels, count * height, *rest))


def _parted(b: Builder, node: ops.Convolution, tall: Value, rows: Dim, first: Dim) -> Value:
    count, channels, height, *rest = node.y.shape
    return b.slice(b.reshape(tall, (channels, count, rows, *rest)), 2, first, first + height)
