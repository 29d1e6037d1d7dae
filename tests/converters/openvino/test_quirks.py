"""Each fault of OpenVINO's CPU plugin that the writer works around, shown on a valid model in the real runtime."""

import platform

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import mconv
from cases.openvino.control import counted_loop
from helpers.ir_models import const, make, outputs_of, parameter, save
from helpers.onnx_models import write_model
from helpers.quantized_models import as_users_run_ir, convolved, dequantized, error_of, levels, rounded, without_vnni
from helpers.runtime_faults import Demonstrations, differs, fails
from helpers.runtimes import run, run_converted, signed, whole
from mconv.checker.runtimes import process
from mconv.checker.specs import ModelFile
from mconv.converters.openvino import quirks

FAULTS = Demonstrations("openvino", quirks)
CORE = ov.Core()


def infer(build, *arrays, shapes=None):
    shapes = shapes or [array.shape for array in arrays]
    parameters = [parameter(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]
    model = ov.Model(outputs_of(build(*parameters)), parameters)
    return CORE.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(list(arrays))[0]


def infer_in_child(folder, build, x, shape=None):
    path = save(folder / "model.xml", build, [shape or x.shape])
    model = ModelFile("ir", path, path.with_suffix(".bin"), [mconv.Port("in0", x.shape, "float32")], ["out0"])
    return process.call(model, 120, "run", [[[x]]])[0][0]


def test_every_quirk_has_a_test():
    assert FAULTS.tested == FAULTS.declared


@pytest.mark.parametrize(("dtype", "number"), [("int64", 2**40), ("uint32", 2**32 - 5), ("uint64", 2**40)])
@FAULTS.shows(quirks.INTEGERS_ARE_INT32)
def test_integers_are_int32(dtype, number):
    return differs(infer(lambda x: ops.maximum(x, const([1], dtype)), np.array([number], dtype)), [number])


@FAULTS.shows(quirks.SIZES_ARE_NEVER_NEGATIVE)
def test_sizes_are_never_negative():
    def build(x):
        length = ops.gather(ops.shape_of(x), const([1]), const(0))
        last = ops.minimum(const([0]), ops.maximum(ops.add(length, const([-6])), const([-1])))
        stop = ops.add(last, ops.multiply(length, const([-1])))
        return ops.slice(x, const([0]), stop, const([-1]), const([1]))

    x = signed((2, 4))
    return differs(infer(build, x, shapes=[(2, -1)]), x[:, 0:-5:-1])


@FAULTS.shows(quirks.FUSED_DIVIDE_MISROUNDS)
def test_fused_divide_misrounds():
    def build(x):
        one, two, three = (const(number, "int32") for number in (1, 2, 3))
        return ops.multiply(ops.divide(ops.add(x, one), three), two)

    x = whole((4, 7), -20, 20)
    return differs(infer(build, x), (x + 1) // 3 * 2)


@FAULTS.shows(quirks.FUSED_PRELU_MISREADS_SLOPE)
def test_fused_prelu_misreads_slope():
    def build(x):
        return ops.prelu(ops.matmul(x, const(weights), False, True), const(slope))

    x, weights, slope = signed((1, 3, 1, 6)), signed((8, 6), 1), signed((1, 3, 1, 1), 2)
    product = x @ weights.T
    return fails(lambda: infer(build, x), np.where(product > 0, product, product * slope), "data.size.. == OC")


@FAULTS.shows(quirks.REDUCTION_MISREADS_CHANNELS)
def test_reduction_misreads_channels():
    x, bias = signed((3, 4, 5)), signed((1, 4), 1)
    return differs(infer(lambda x: ops.add(ops.reduce_sum(x, const([2])), const(bias)), x), x.sum(2) + bias)


@FAULTS.shows(quirks.IDLE_LOOP_IS_STALE)
def test_idle_loop_is_stale():
    x, trips = parameter((2, 3)), parameter((), "int64")
    compiled = CORE.compile_model(ov.Model(counted_loop(x, trips, stops_early=False), [x, trips]), "CPU")
    return [len(compiled([signed((2, 3)), np.array(count)])[1]) for count in (3, 0)] != [3, 0]


@FAULTS.shows(quirks.DYNAMIC_SEQUENCE_IGNORES_LENGTHS)
def test_dynamic_sequence_ignores_lengths():
    def build(x, lengths):
        weights = [const(signed(shape)) for shape in ((1, 12, 3), (1, 12, 4), (1, 12))]
        return ops.gru_sequence(x, const(signed((1, 1, 4))), lengths, *weights, 4, "forward").output(0)

    y = infer(build, signed((1, 5, 3)), np.int32([2]), shapes=[(1, -1, 3), (1,)])
    return differs(y[:, :, 2:], np.zeros((1, 1, 3, 4)))


@FAULTS.shows(quirks.BODY_MISFUSES_FAKE_QUANTIZE)
def test_body_misfuses_fake_quantize():
    def build(x):
        item = parameter((1, 3))
        rounded = ops.fake_quantize(ops.multiply(const(factors), item), *map(const, [-128.0, 127.0] * 2), 256)
        result, loop = ops.result(rounded), ops.tensor_iterator()
        loop.set_function(ov.Model([result], [item]))
        loop.set_sliced_input(item, x.output(0), 0, 1, 1, -1, 0)
        return [loop.get_concatenated_slices(result.output(0), 0, 1, 1, -1, 0)]

    x, factors = signed((4, 3)), np.array([-1, 20, -30], "float32")
    return differs(infer(build, x), np.round(x * factors))


@FAULTS.shows(quirks.SLICE_BEFORE_GATHER_IS_DROPPED)
def test_slice_before_gather_is_dropped():
    def build(x, indices):
        return ops.gather_elements(ops.slice(x, const([0]), const([2]), const([1]), const([1])), indices, 0)

    x, indices = signed((3, 5)), whole((4, 2), 0, 3)
    return fails(lambda: infer(build, x, indices), np.take_along_axis(x[:, :2], indices, 0), "not consistent")


@FAULTS.shows(quirks.EMPTY_MATMUL_FAILS)
def test_empty_matmul_fails(tmp_path):
    def build(x):
        return ops.matmul(x, const(signed((2, 0, 4))), False, False)

    x = signed((2, 3, 0))
    return fails(lambda: infer_in_child(tmp_path, build, x), np.zeros((2, 3, 4)), "not initialized|ended with SIG")


@FAULTS.shows(quirks.EMPTY_BLOCKS_FAIL)
def test_empty_blocks_fail(tmp_path):
    def build(x):
        return ops.space_to_depth(x, "blocks_first", 2)

    x = signed((1, 2, 4, 0))
    return fails(
        lambda: infer_in_child(tmp_path, build, x, [1, 2, -1, -1]), np.zeros((1, 8, 2, 0)), "multiple of divisor"
    )


@FAULTS.shows(quirks.NEGATIVE_PAD_CRASHES)
@pytest.mark.posix
def test_negative_pad_crashes(tmp_path):
    def build(x):
        return make(12, "Pad", x, [0, 5], [0, -4], 0.0, pad_mode="constant")

    return fails(lambda: infer_in_child(tmp_path, build, signed((2, 3))), np.zeros((2, 4)), "ended with SIG")


@FAULTS.shows(quirks.DYNAMIC_TILE_IS_WRONG)
def test_dynamic_tile_is_wrong():
    def is_wrong(shape, stated, repeats):
        x = signed(shape)
        return differs(infer(lambda x: ops.tile(x, const(repeats)), x, shapes=[stated]), np.tile(x, repeats))

    # The plugin chooses a memory layout by the CPU's vector width, so no one shape need show it everywhere.
    return any(is_wrong((17, channels, 1, 17), (-1, channels, -1, 17), [1, 2, 3, 1]) for channels in (1, 8, 16))


@FAULTS.shows(quirks.BROADCAST_MIXES_LAYOUTS)
def test_broadcast_mixes_layouts():
    def pooled(x):
        resized = ops.interpolate(x, const([2, 1]), "linear_onnx", "sizes", axes=const([2, 3]))
        return ops.avg_pool(resized, [1, 1], [0, 0], [0, 0], [2, 1], False, "floor")

    def spread(x):
        batch = ops.gather(ops.shape_of(x), const([0]), const(0))
        return ops.broadcast(pooled(x), ops.concat([batch, const([4, 3, 5])], 0))

    pixel, image = (infer(build, signed((2, 4, 3, 2)), shapes=[(-1, 4, 3, 2)]) for build in (pooled, spread))
    return differs(image, np.broadcast_to(pixel, image.shape))


def test_a_pooled_pixel_is_spread_over_a_dynamic_batch(tmp_path):
    body = """r = Resize<mode="linear">(x, , scales) p = AveragePool<kernel_shape=[6,4]>(r) y = Expand(p, sizes)"""
    x, numbers = signed((2, 4, 3, 2)), {"scales": np.float32([1, 1, 2, 2]), "sizes": np.int64([1, 1, 3, 5])}
    source = write_model(tmp_path / "a.onnx", {"x": x}, body, **numbers)
    conversion = mconv.convert(source, tmp_path / "a.xml", input_shapes="N,4,3,2", check=False)
    assert not differs(
        run_converted(conversion, [x])[0], run(source, [x], [mconv.Port("x", x.shape, "float32")], ["y"])[0]
    )


@FAULTS.shows(quirks.LRN_TRUNCATES_BIAS)
def test_lrn_truncates_bias():
    x = signed((1, 6, 3, 4))
    squares = np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])
    want = x / (1.5 + 0.5 / 3 * (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:])) ** 0.75
    return differs(infer(lambda x: ops.lrn(x, const([1]), 0.5, 0.75, 1.5, 3), x), want)


@FAULTS.shows(quirks.NMS_SUPPRESSES_AT_THRESHOLD)
def test_nms_suppresses_at_threshold():
    def build(boxes, scores):
        attrs = {"box_encoding": "corner", "sort_result_descending": False, "output_type": "i64"}
        return make(9, "NonMaxSuppression", boxes, scores, 5, 0.5, 0.0, **attrs).output(0)

    whole_and_half = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1]]])
    return differs(infer(build, whole_and_half, np.float32([[[0.9, 0.8]]])), [[0, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("op", ["ROIAlign", "ROIPooling"])
@FAULTS.shows(quirks.REGIONS_NEED_STATIC_WIDTH)
def test_regions_need_static_width(op):
    def build(x, regions):
        if op == "ROIPooling":
            return make(2, op, x, regions, output_size=[2, 2], spatial_scale=1.0, method="max")
        attrs = {"sampling_ratio": 1, "spatial_scale": 1.0, "mode": "avg", "aligned_mode": "asymmetric"}
        return make(9, op, x, regions, [0], pooled_h=2, pooled_w=2, **attrs)

    x = np.full((1, 3, 5, 7), 2, "float32")
    regions = np.float32([[0, 0, 0, 3, 3]] if op == "ROIPooling" else [[0, 0, 3, 3]])
    shapes = [x.shape, (-1, -1)]
    return fails(lambda: infer(build, x, regions, shapes=shapes), np.full((1, 3, 2, 2), 2), "invalid shape on 1st")


def interpolate(x, scales, axes):
    options = {"axes": const(axes), "coordinate_transformation_mode": "asymmetric"}
    return infer(lambda x: ops.interpolate(x, const(scales), "linear_onnx", "scales", **options), x)


def interpolated(x, scales):
    for axis, scale in enumerate(scales):
        size = x.shape[axis]
        positions = np.arange(int(size * scale)) / scale
        x = np.apply_along_axis(lambda row, at, known: np.interp(at, known, row), axis, x, positions, np.arange(size))
    return x


@FAULTS.shows(quirks.INTERPOLATE_IS_SPATIAL_ONLY)
def test_interpolate_is_spatial_only():
    x, scales = signed((3, 5, 2, 4)), [2.0] * 4
    return fails(lambda: interpolate(x, scales, [0, 1, 2, 3]), interpolated(x, scales), "only supports resize on")


@FAULTS.shows(quirks.INTERPOLATE_COPIES_SAME_SHAPE)
def test_interpolate_copies_same_shape():
    x = signed((1, 1, 2, 3))
    return differs(interpolate(x, [1.0, 1.25], [2, 3]), interpolated(x, [1, 1, 1, 1.25]))


def noise_arguments():
    return ops.constant(np.array([8])), ops.constant(np.float32(0)), ops.constant(np.float32(1)), "f32"


@FAULTS.shows(quirks.UNSEEDED_NOISE_IS_SHARED)
def test_unseeded_noise_is_shared():
    def build(x):
        arguments = noise_arguments()
        return ops.concat([x, ops.random_uniform(*arguments), ops.random_uniform(*arguments)], 0)

    _, first, second = infer(build, signed((8,))).reshape(3, 8)
    return np.array_equal(first, second)


@FAULTS.shows(quirks.SUBTRACTED_NOISE_IS_FROZEN)
def test_subtracted_noise_is_frozen():
    x = parameter([8], np.float32)
    compiled = CORE.compile_model(ov.Model([ops.subtract(x, ops.random_uniform(*noise_arguments(), 1, 2))], [x]), "CPU")
    return np.array_equal(*(compiled([signed((8,))])[0].copy() for _ in range(2)))


ON_X86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are the kernels of x86")


def int8_differs(folder, build, x, run_all=without_vnni):
    path = save(folder / "model.xml", build, [x.shape])
    return error_of(run_all([(path, x)])[0][0], run(path, [x])[0]) > 1e-3


@ON_X86
@FAULTS.shows(quirks.INT8_SUMS_SATURATE)
def test_int8_sums_saturate(tmp_path):
    return int8_differs(tmp_path, lambda x: convolved(rounded(x, 0.01, 128), 5), signed((1, 8, 6, 7)))


@ON_X86
@FAULTS.shows(quirks.SIGNED_INPUT_HALVES_WEIGHTS)
def test_signed_input_halves_weights(tmp_path):
    def build(x):
        weights = dequantized(levels(16, 1, 1, 2, 2, 3) // 2)
        return ops.group_convolution(rounded(x, 0.01, 128), weights, *[[1] * 3] * 4)

    return int8_differs(tmp_path, build, signed((1, 16, 3, 4, 5)))


@ON_X86
@FAULTS.shows(quirks.TRANSPOSED_MISREADS_ZERO_POINT)
def test_transposed_misreads_zero_point(tmp_path):
    def build(x):
        weights = ops.subtract(ops.convert(ops.constant(whole((8, 6, 2, 2), 0, 256, "uint8")), "f32"), const(128.0))
        return ops.convolution_backprop_data(rounded(x, 0.01), ops.multiply(weights, const(0.01)), [2, 2])

    return int8_differs(tmp_path, build, signed((1, 8, 6, 7)), lambda jobs: [as_users_run_ir(*jobs[0])])


@FAULTS.shows(quirks.ZERO_MEANS_DEFAULT)
def test_zero_means_default():
    x = signed((2, 5))
    return differs(infer(lambda x: ops.hard_sigmoid(x, const(1.0), const(0.0)), x), np.clip(x, 0, 1))


@FAULTS.shows(quirks.PAD_MISFUSES_INTO_DECONVOLUTION)
def test_pad_misfuses_into_deconvolution():
    def build(x):
        padded = ops.pad(x, const([0, 0, 1]), const([0, 0, 1]), "constant", const(0.0))
        return ops.convolution_backprop_data(padded, const(np.ones((1, 1, 2))), [2], pads_begin=[2], pads_end=[2])

    x = signed((1, 1, 4))
    return differs(infer(build, x), x.repeat(2, 2))


@FAULTS.shows(quirks.ALIGNED_NEAREST_MISSES_PIXEL)
def test_aligned_nearest_misses_pixel():
    def build(x):
        settings = {"coordinate_transformation_mode": "align_corners", "nearest_mode": "floor", "axes": const([2, 3])}
        return ops.interpolate(x, const([1, 42]), "nearest", "sizes", **settings)

    x = signed((1, 1, 1, 2))
    return differs(infer(build, x), x[..., np.arange(42) // 41])


@FAULTS.shows(quirks.ABS_SINKS_INTO_CONCAT)
def test_abs_sinks_into_concat():
    def build(x):
        joined = ops.concat([x, x], 0)
        return ops.add(joined, ops.absolute(joined))

    return differs(infer(build, np.float32([-1, -2])), np.zeros(4))


@FAULTS.shows(quirks.STRIDE_MOVES_PAST_PADS)
def test_stride_moves_past_pads():
    x = signed((1, 1, 5))
    got = infer(lambda x: ops.convolution(ops.relu(x), const(np.ones((1, 1, 1))), [2], [1], [1], [1]), x)
    return differs(got, np.pad(np.maximum(x, 0), [(0, 0), (0, 0), (1, 1)])[..., ::2])


@FAULTS.shows(quirks.ACTIVATION_MOVES_BEFORE_MAX_POOL)
def test_activation_moves_before_max_pool():
    def build(x):
        y = ops.convolution(x, const(np.ones((1, 1, 1, 1)) * 2), [1, 1], [0, 0], [0, 0], [1, 1])
        return ops.absolute(make(1, "MaxPool", y, strides=[1, 1], pads_begin=[0, 0], pads_end=[0, 0], kernel=[1, 2]))

    return differs(infer(build, np.float32([[[[-3, 1]]]])), np.float32([[[[2]]]]))


@FAULTS.shows(quirks.SOFTPLUS_GOES_NEGATIVE)
def test_softplus_goes_negative():
    return infer(ops.softplus, np.linspace(-40, 0, 4000, dtype="float32")).min() < 0


@FAULTS.shows(quirks.LRN_NEEDS_STATIC_CHANNELS)
def test_lrn_needs_static_channels():
    def build(x):
        return ops.lrn(x, const([1]), 1e-4, 0.75, 1.0, 5)

    x = signed((3, 5, 10, 1))
    return fails(lambda: infer(build, x, shapes=[(3, -1, -1, 1)]), infer(build, x), "descriptor was not found")


@FAULTS.shows(quirks.GREATER_HOLDS_FOR_NAN, on_every_processor=False)
def test_greater_holds_for_nan():
    x = parameter([16], np.float32)
    compiled = CORE.compile_model(ov.Model([ops.greater(x, np.float32(0))], [x]), "CPU")
    return compiled([np.full(16, np.nan, "float32")])[0].any()


@pytest.mark.parametrize("test", ["Greater", "GreaterOrEqual"])
def test_nan_is_greater_than_nothing(test, tmp_path):
    x = np.resize(np.float32([np.nan, -3, 2, -np.inf]), (1, 19))
    body, weights = f"c = {test}(x, least) y = Where(c, x, least)", {"least": np.float32(-1)}
    conversion = mconv.convert(write_model(tmp_path / "a.onnx", {"x": x}, body, **weights), to="ir", check=False)
    np.testing.assert_array_equal(run_converted(conversion, [x])[0], np.where(x > -1, x, -1))


@FAULTS.shows(quirks.BRANCH_RESULT_GETS_LOST)
def test_branch_result_gets_lost():
    def build(x):
        branch = ops.if_op(ops.greater(ops.gather(ops.shape_of(x), 1, 0), const(80)).output(0))
        inputs = [parameter([-1, -1]) for _ in range(2)]
        results = [ops.result(function(each)) for function, each in zip((ops.relu, ops.sin), inputs)]
        branch.set_then_body(ov.Model(results[:1], inputs[:1]))
        branch.set_else_body(ov.Model(results[1:], inputs[1:]))
        branch.set_input(x.output(0), *inputs)
        y = ops.cos(ops.absolute(branch.set_output(*results)))
        return ops.softmax(ops.multiply(ops.concat([y, y, y], 0), const(4.0)), 1)

    x = signed((4, 6))
    powers = np.tile(np.exp(4 * np.cos(np.sin(x))), (3, 1))
    return differs(infer(build, x, shapes=[(-1, -1)]), powers / powers.sum(1, keepdims=True))


@FAULTS.shows(quirks.PADDED_POINTWISE_CRASHES)
@pytest.mark.posix
def test_padded_pointwise_crashes(tmp_path):
    def build(x):
        return ops.add(ops.convolution(x, const(np.eye(2)[..., None]), [1], [1], [2], [1]), const(np.ones((1, 2, 1))))

    x = signed((1, 2, 1))
    want = np.pad(x, [(0, 0), (0, 0), (1, 2)]) + 1
    return fails(lambda: infer_in_child(tmp_path, build, x, (1, 2, -1)), want, "ended with SIG")


@FAULTS.shows(quirks.SINGLE_COLUMN_IS_WRONG, on_every_processor=False)
def test_single_column_is_wrong():
    x = signed((1, 1, 8, 4))
    got = infer(lambda x: ops.convolution(x, const(np.ones((1, 1, 3, 3))), [1, 2], [0, 0], [0, 0], [1, 1]), x)
    return differs(got, [[[[x[0, 0, row : row + 3, :3].sum()] for row in range(6)]]])


@FAULTS.shows(quirks.CHANNEL_ORDER_IS_INVERTED)
def test_channel_order_is_inverted():
    def build(x):
        rounded = ops.floor(ops.gather(x, const([0, 2, 3, 1]), const(1)))
        return ops.convolution(rounded, const(np.eye(4)[..., None, None]), [1, 1], [0, 0], [0, 0], [1, 1])

    x = signed((2, 4, 3, 5))
    return differs(infer(build, x), np.floor(x)[:, [0, 2, 3, 1]])


@FAULTS.shows(quirks.DIVISION_IS_APPROXIMATE)
def test_division_is_approximate():
    x = np.arange(64, dtype="float32")
    return differs(infer(lambda x: ops.floor(ops.divide(x, const(41.0))), 41 * x), x)


@FAULTS.shows(quirks.SCALAR_LOSES_AXES)
def test_scalar_loses_axes():
    def build(x):
        return ops.cumsum(ops.add(ops.transpose(x, const([0, 2, 1])), const(np.ones((1, 1, 1, 1)))), const(1))

    x = signed((2, 3, 5))
    return differs(infer(build, x), (x.transpose(0, 2, 1)[None] + 1).cumsum(1))


@FAULTS.shows(quirks.BOOLEAN_CAST_NEEDS_ONE_OUTPUT)
def test_boolean_cast_needs_one_output():
    def build(x):
        return ops.convert(ops.convert(ops.variadic_split(x, const(0), const([1, 3])).output(1), "boolean"), "f32")

    return fails(lambda: infer(build, np.float32([0, 1, 0, -2])), [1, 0, 1], "Default output not supported")


@FAULTS.shows(quirks.REDUCTION_MOVES_NEW_AXIS)
def test_reduction_moves_new_axis():
    def build(x):
        return ops.relu(ops.reduce_min(ops.reshape(x, const([2, 3, 1, 5]), True), const([0, 3]), True))

    x = signed((2, 3, 5), low=0)
    return differs(infer(build, x), x[:, :, None].min((0, 3), keepdims=True))


@FAULTS.shows(quirks.EMPTY_BROADCAST_IS_DROPPED)
def test_empty_broadcast_is_dropped():
    def build(x):
        return ops.add(ops.broadcast(x, ops.subtract(ops.shape_of(x), const([1, 0]))), const(0.5))

    return infer(build, signed((1, 3)), shapes=[(1, -1)]).shape != (0, 3)


@FAULTS.shows(quirks.MATMUL_NEEDS_EQUAL_STACKS)
def test_matmul_needs_equal_stacks():
    def build(x):
        return ops.add(ops.matmul(x, const(weights), False, False), const(1.0))

    x, weights = signed((5, 6)), signed((2, 6, 1), 1)
    return fails(lambda: infer(build, x, shapes=[(-1, 6)]), x @ weights + 1, "primitive descriptor")


@FAULTS.shows(quirks.SOFTMAX_IGNORES_LOST_AXIS)
def test_softmax_ignores_lost_axis():
    def build(x):
        powers = ops.exp(ops.subtract(x, ops.reduce_max(x, const([1]), True)))
        return ops.relu(ops.divide(powers, ops.reduce_sum(powers, const([1]), False)))

    x = signed((3, 3, 5))
    powers = np.exp(x - x.max(1, keepdims=True))
    return differs(infer(build, x), powers / powers.sum(1))


@FAULTS.shows(quirks.SHUFFLED_BATCH_FAILS)
def test_shuffled_batch_fails():
    def build(x):
        turned = ops.transpose(ops.reshape(x, const([2, -1, 3, 5, 7]), True), const([1, 0, 2, 3, 4]))
        return ops.reshape(turned, const([-1, 3, 5, 7]), True)

    x = signed((4, 3, 5, 7))
    return fails(lambda: infer(build, x, shapes=[(-1, 3, 5, 7)]), x[[0, 2, 1, 3]], "dynamic dimension")


@FAULTS.shows(quirks.TRUTH_OF_A_SIZE_IS_THE_SIZE)
def test_truth_of_a_size_is_the_size():
    def build(x):
        start = ops.gather(ops.shape_of(x), const([1]), const(0))
        for dtype in ("boolean", "i64", "u8", "i64"):
            start = ops.convert(start, dtype)
        return ops.slice(x, start, const([2**63 - 1]), const([3]), const([1]))

    x = signed((2, 8))
    return differs(infer(build, x, shapes=[(2, -1)]), x[:, 1::3])


@FAULTS.shows(quirks.NORM_CANNOT_WIDEN)
def test_norm_cannot_widen():
    def build(x):
        return ops.multiply(ops.mvn(x, const([2, 3]), True, 0.05, "inside_sqrt"), const(gains))

    x, gains = signed((2, 1, 3, 10)), signed((1, 4, 1, 1), 1)
    wanted = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 0.05) * gains
    return fails(lambda: infer(build, x, shapes=[(2, -1, 3, 10)]), wanted, "scales data size")


@FAULTS.shows(quirks.SHARED_CONVOLUTION_MISFUSES_BIAS)
def test_shared_convolution_misfuses_bias():
    def build(x):
        y = ops.convolution(x, const(np.eye(2, dtype="float32").reshape(2, 2, 1, 1)), [1, 1], [0, 0], [0, 0], [1, 1])
        return [ops.fake_quantize(ops.add(y, const(bias)), *map(const, [-128.0, 127.0] * 2), 256), ops.tanh(y)]

    x, bias = signed((1, 2, 3, 5)), np.float32([-3, 7]).reshape(1, 2, 1, 1)
    return differs(infer(build, x, shapes=[(1, 2, -1, 5)]), np.round(x + bias))


@FAULTS.shows(quirks.QUANTIZER_MISFUSES_CONSTANT)
def test_quantizer_misfuses_constant():
    def build(x):
        return ops.fake_quantize(ops.add(const(bias), x), *map(const, [-128.0, 127.0] * 2), 256)

    x, bias = signed((1, 2, 3, 5)), np.float32([-3, 7]).reshape(1, 2, 1, 1)
    return differs(infer(build, x, shapes=[(1, 2, -1, 5)]), np.round(x + bias))


@FAULTS.shows(quirks.MATMUL_MISFUSES_CONSTANTS)
def test_matmul_misfuses_constants():
    def build(x):
        return ops.fake_quantize(ops.matmul(x, x, False, True), *map(const, [-128 * steps, 127 * steps] * 2), 256)

    x, steps = signed((2, 3, 5, 4)), np.float32([0.25, 0.5, 1]).reshape(1, 3, 1, 1)
    return fails(lambda: infer(build, x), np.round(x @ x.swapaxes(2, 3) / steps) * steps, "scale.size")


@FAULTS.shows(quirks.NAN_BECOMES_FALSE)
def test_nan_becomes_false():
    x = np.float32([[np.nan, 0, -2, 3] * 5])
    return differs(infer(lambda x: ops.select(ops.convert(x, "boolean"), const(7.0), const(1.0)), x), (x != 0) * 6 + 1)


@FAULTS.shows(quirks.INFINITY_MOVES_INTO_WEIGHTS)
def test_infinity_moves_into_weights():
    def build(x):
        y = ops.convolution(x, const(np.ones((1, 2, 1, 1), "float32")), [1, 1], [0, 0], [0, 0], [1, 1])
        return ops.clamp(ops.divide(y, const(0.0)), -1, 1)

    x = signed((1, 2, 3, 5))
    return differs(infer(build, x), np.sign(x.sum(1, keepdims=True)))


@FAULTS.shows(quirks.ZERO_KEEPS_ITS_SIGN, on_every_processor=False)
def test_zero_keeps_its_sign():
    x = parameter([5], np.float32)
    compiled = CORE.compile_model(ov.Model([ops.divide(const(1.0), ops.sqrt(ops.abs(x)))], [x]), "CPU")
    return (compiled([np.float32([0, -0.0, 0, -0.0, 1])])[0] < 0).any()


@FAULTS.shows(quirks.VECTOR_PRODUCT_GAINS_AXIS, on_every_processor=False)
def test_vector_product_gains_axis():
    x = parameter([3], np.float32)
    weights = ops.multiply(ops.convert(ops.constant(np.ones((4, 3), "int8")), "f32"), signed((4, 1)))
    y = ops.abs(ops.matmul(ops.fake_quantize(x, *np.float32([-12.8, 12.7] * 2), 256), weights, False, True))
    return CORE.compile_model(ov.Model([y], [x]), "CPU")([signed(3)])[0].shape != (4,)


@FAULTS.shows(quirks.FUSED_NAN_TEST_HOLDS, on_every_processor=False)
def test_fused_nan_test_holds():
    def build(x):
        scores = ops.log_softmax(x, 2)
        return ops.select(make(10, "IsNaN", scores), const(0, "float32"), scores)

    return not infer(build, signed((2, 4, 5))).any()


@FAULTS.shows(quirks.COLUMN_IS_MISSLICED, on_every_processor=False)
def test_column_is_missliced():
    def build(x):
        y = ops.convolution_backprop_data(x, const(np.ones((4, 1, 1, 1))), [1, 1], None, [0, 0], [0, 0], [1, 1])
        return ops.slice(y, [1], [99], [1], [2])

    x = signed((1, 4, 7, 1))
    return differs(infer(build, x, shapes=[(1, 4, -1, -1)]), x.sum(1, keepdims=True)[:, :, 1:])
