"""The shared pass lists. A conversion runs them in this order, and then the list of its target.

joining          for each stage of a fused pipeline
preprocessing
OPTIMIZE
OPTIMIZE         again for --channels-first, which comes after the plan of the check
BEFORE_INT8      for int8; the calibration comes next
to_int8
to_precision
converters/FORMAT/passes/__init__.py
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from functools import partial
from typing import TYPE_CHECKING

from mconv.analysis.liveness import drop_all_dead_nodes
from mconv.ir import ops
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.passes import layouts
from mconv.passes.driver import Pass, RuleFamily, RuleSet, on_demand
from mconv.passes.precision import set_precision
from mconv.passes.preprocessing import add_preprocessing
from mconv.passes.rules import activations, layer_inputs, layer_pairs, norms, simplify, weights
from mconv.support.selection import Preprocessing

if TYPE_CHECKING:
    from mconv.passes.int8 import Range, Scheme

# Fusions and simplifications make room for each other, so they run as one set. Order matters among rules of one root.
_REWRITE_RULES = (
    activations.fuse_swish,
    activations.fuse_hard_swish,
    activations.fuse_clipped_swish,
    activations.fuse_hard_sigmoid,
    activations.fuse_mish,
    activations.fuse_gelu,
    activations.fuse_log_softmax,
    activations.fuse_softmax,
    activations.fuse_leaky_relu,
    activations.fuse_prelu,
    activations.limit_to_clip,
    activations.prelu_to_leaky_relu,
    RuleFamily("mconv.passes.rules.attention:RULES", ops.Softmax, ops.Where, ops.Attention),
    RuleFamily("mconv.passes.rules.rotary:RULES", ops.Mul),
    simplify.drop_empty_product,
    weights.matmul_to_linear,
    RuleFamily("mconv.passes.rules.quantization:JOINING_RULES", ops.Concat),
    weights.fold_bias,
    weights.fold_scale,
    weights.fold_bias_past_scale,
    weights.fold_batch_norm,
    weights.fold_pad,
    weights.invert_constant,
    weights.drop_reshapes_around_linear,
    norms.fuse_layer_norm,
    norms.fuse_rms_norm,
    norms.fuse_group_norm,
    norms.fold_norm_scale,
    norms.fold_norm_bias,
    simplify.drop_identity_reshape,
    simplify.merge_reshapes,
    simplify.merge_transposes,
    simplify.merge_transposes_past_ones,
    simplify.share_transposes,
    simplify.keep_reduced_axes,
    simplify.reduce_before_transpose,
    simplify.merge_casts,
    simplify.drop_neutral_operand,
    simplify.drop_expand_before_broadcast,
    simplify.drop_index_wrapping,
    simplify.merge_clips,
    simplify.expand_power,
    simplify.reciprocal_to_division,
    simplify.find_fully_masked_rows,
    simplify.gather_to_slice,
    RuleFamily("mconv.passes.rules.masks:RULES", ops.And, ops.Gather, ops.Slice),
    simplify.fuse_depth_to_space,
    RuleFamily("mconv.passes.rules.slices:RULES", ops.Scattering, ops.Slice, ops.Concat),
    layer_inputs.merge_factors,
    layer_inputs.fold_input_scale,
    layer_inputs.fold_input_shift,
    layer_inputs.fold_channel_order,
    weights.move_before_reshape,
    layer_pairs.merge_pointwise,
    layer_pairs.merge_upsampling,
    layer_pairs.move_before_shuffle,
)
_REWRITE = RuleSet(_REWRITE_RULES)
_ROUNDING_RULES = [RuleFamily("mconv.passes.rules.quantization:ROUNDING_RULES", Node)]

OPTIMIZE = (
    Pass("drop-dead-nodes", drop_all_dead_nodes),
    Pass("rewrite", _REWRITE),
    Pass("decoder", on_demand("mconv.passes.decoders:optimize_decoder", lambda graph: graph.decoder)),
    Pass("layouts", partial(layouts.choose_layouts, tidy=_REWRITE)),
)
BEFORE_INT8 = (
    # No layer in a body becomes int8, so there the source's own rounding stays.
    Pass("drop-rounding", RuleSet(_ROUNDING_RULES, enters_bodies=False)),
    *OPTIMIZE,
)


def joining(part: Graph, stage: str, fed: Mapping[str, Value]) -> list[Pass]:
    from mconv.passes.joining import append_stage

    return [Pass("join", partial(append_stage, part=part, stage=stage, fed=fed))]


def preprocessing(by_input: Mapping[int, Preprocessing]) -> list[Pass]:
    if not by_input:
        return []
    return [Pass("preprocessing", partial(add_preprocessing, preprocessing=by_input))]


def to_int8(ranges: Mapping[Node, Range], scheme: Scheme) -> list[Pass]:
    from mconv.passes.int8 import quantize

    return [Pass("int8", partial(quantize, ranges=ranges, scheme=scheme))]


def to_precision(precision: str, float_layers: Container[str] = ()) -> list[Pass]:
    if precision == "keep":
        return []
    return [Pass("precision", partial(set_precision, precision=precision, float_layers=float_layers))]
