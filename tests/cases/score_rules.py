"""The cases of the rule for normalised scores."""

from cases.rules import declines, fires
from mconv.ir import ops
from mconv.passes.rules import activations


def less_total(axes, keepdims=True):
    return lambda b, x: b.sub(x, b.reduce(ops.ReduceLogSumExp, x, axes, keepdims))


rule = activations.fuse_log_softmax
fires(rule, "one axis", less_total([1]), "LogSoftmax")
declines(rule, "two axes", less_total([1, 2]))
declines(rule, "along the other axis", less_total([1], keepdims=False), (3, 3))
