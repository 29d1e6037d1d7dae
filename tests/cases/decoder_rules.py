"""Cases for the rules that recognise the parts of a decoder."""

import numpy as np

from cases.rules import declines, fires
from helpers.runtimes import signed
from mconv.converters.ncnn.passes import buckets
from mconv.ir import dims, ops
from mconv.passes.rules import attention, masks, rotary

QUERIES, KEYS, ANGLES = (2, 6, 3, 4), (2, 2, 5, 4), (2, 1, 3, 2)


def grouped(axis):
    """With axis 2, each head is repeated in a row. With axis 1, all heads are."""

    def build(b, query, key, value):
        shape = (2, 2, 3, 5, 4) if axis == 2 else (2, 3, 2, 5, 4)
        key, value = (b.reshape(b.expand(b.unsqueeze(x, axis), shape), (2, 6, 5, 4)) for x in (key, value))
        return b.op(ops.Attention, query, key, value, b.weights(6, 3, 5), scale=0.7)

    return build


rule = attention.group_query_heads
fires(rule, "heads in a row", grouped(2), "Attention", QUERIES, KEYS, KEYS)
declines(rule, "heads in turn", grouped(1), QUERIES, KEYS, KEYS)


def rotated(table, negates_second=True, cut=2):
    def build(b, x, angles):
        first, second = b.slice(x, 3, 0, cut), b.slice(x, 3, cut, 4)
        turned = b.concat([b.op(ops.Neg, second), first] if negates_second else [b.op(ops.Neg, first), second], 3)
        cos, sin = (table(b, angles, op) for op in (ops.Cos, ops.Sin))
        return b.add(b.mul(x, cos), b.mul(turned, sin))

    return build


def doubled(b, angles, op):
    return b.mul(b.op(op, b.concat([angles, angles], 3)), 1.1)


def stored(b, angles, op):
    return b.op(op, b.const(np.tile(signed((3, 2)), 2)))


rule = rotary.fuse_rotary_embedding
fires(rule, "computed angles", rotated(doubled), "Cos Mul Sin Mul RotaryEmbedding", QUERIES, ANGLES)
fires(rule, "stored angles", rotated(stored), "RotaryEmbedding", QUERIES, ANGLES)
declines(rule, "other halves", rotated(lambda b, a, op: b.op(op, b.concat([a, b.mul(a, 2)], 3))), QUERIES, ANGLES)
declines(rule, "stored, with other halves", rotated(lambda b, a, op: b.weights(3, 4)), QUERIES, ANGLES)
declines(rule, "halves not swapped", rotated(doubled, negates_second=False), QUERIES, ANGLES)
declines(rule, "unequal parts", rotated(doubled, cut=1), QUERIES, ANGLES)


def picked(is_transposed):
    def build(b, x):
        rows, columns = x.shape
        row, column = b.unsqueeze(b.iota(rows, "int64"), 1), b.iota(columns, "int64")
        indices = b.add(row, b.mul(column, rows)) if is_transposed else b.add(column, b.mul(row, columns))
        return b.gather(b.reshape(x, (-1,)), indices, 0)

    return build


rule = masks.drop_identity_gather
fires(rule, "in order", picked(is_transposed=False), "Reshape Reshape", (2, 3))
declines(rule, "transposed", picked(is_transposed=True), (2, 3))
declines(rule, "transposed, at any size", picked(is_transposed=True), (dims.symbol("N"), dims.symbol("L")))

rule = masks.drop_true_operand
fires(rule, "true", lambda b, x: b.apply(ops.And, True, b.apply(ops.Greater, x, 0)), "Greater")
declines(rule, "false", lambda b, x: b.apply(ops.And, False, b.apply(ops.Greater, x, 0)))


def sizes_between(stop):
    def build(b, x):
        (count,) = b.as_sizes(b.cast(b.reshape(b.reduce(ops.ReduceMax, x, range(4)), (1,)), "int64"), 1)
        return b.slice(b.sizes([7, count + 4, 9]), 0, 1, stop(count))

    return build


rule = masks.pick_from_sizes
fires(rule, "fixed bounds", sizes_between(lambda count: 3), "ReduceMax Reshape Cast Measure Sizes")
declines(rule, "a computed bound", sizes_between(lambda count: dims.minimum(count + 1, 3)))


def bucketed(last=31, factor=16):
    def build(b, distance):
        scaled = b.mul(b.div(b.op(ops.Log, b.div(b.cast(distance, "float32"), 16)), np.log(8)), factor)
        return b.apply(ops.Min, b.add(b.cast(scaled, "int64"), 16), last)

    return build


DISTANCES = np.arange(1, 301).reshape(3, 100)
rule = buckets.look_up_buckets
fires(rule, "T5", bucketed(), "Clip Sub Gather", DISTANCES)
declines(rule, "no last bucket in reach", bucketed(last=999), DISTANCES)
declines(rule, "falling", bucketed(factor=-16), DISTANCES)


def signed_buckets(b, distance):
    size = b.op(ops.Abs, distance)
    far = b.add(b.op(ops.Ceil, b.mul(b.op(ops.Log, b.div(b.cast(size, "float32"), 8)), 5.3)), 8)
    signed = b.mul(far, b.cast(b.op(ops.Sign, distance), "float32"))
    bucket = b.where(b.apply(ops.LessOrEqual, size, 8), b.cast(distance, "float32"), signed)
    return b.clip(b.add(b.unsqueeze(b.cast(bucket, "int64"), 0), 20), 0, 39)


fires(rule, "DeBERTa", signed_buckets, "Clip Sub Gather Reshape", DISTANCES - 150)
