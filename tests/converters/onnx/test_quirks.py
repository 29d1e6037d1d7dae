"""Each fault of onnxruntime that the writer works around, shown on a valid model in the real runtime."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import mconv
from helpers.onnx_models import write_model
from helpers.quantized_models import as_users_run_onnx
from helpers.runtime_faults import Demonstrations, fails
from helpers.runtimes import run, signed, whole
from mconv.converters.onnx import quirks
from random_graphs.runtimes import onnxruntime_model

FAULTS = Demonstrations("onnxruntime", quirks)
IMAGE = signed((1, 4, 6, 6))
NO_KERNEL = "Could not find an implementation"


@pytest.fixture
def is_faulty(tmp_path):
    """Whether onnxruntime refuses a model with `error`, or departs from `want`, by default ONNX's own reference."""

    def check(body, x, error, want=None, **weights):
        path = write_model(tmp_path / "model.onnx", {"x": x}, body, **weights)
        model = onnx.shape_inference.infer_shapes(onnx.load(path), check_type=True, strict_mode=True)
        if want is None:
            want = ReferenceEvaluator(model).run(None, {"x": x})[0]
        return fails(lambda: run(path, [x], [mconv.Port("x", x.shape, x.dtype.name)])[0], want, error)

    return check


def test_every_quirk_has_a_test():
    assert FAULTS.tested == FAULTS.declared


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint16"])
@FAULTS.shows(quirks.WHERE_LACKS_TYPES)
def test_where_lacks_types(is_faulty, dtype):
    x, other = whole((2, 3), 0, 9, dtype), np.zeros((2, 3), dtype)
    return is_faulty("y = Where(c, x, o)", x, NO_KERNEL, c=signed((2, 3)) > 0, o=other)


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
@FAULTS.shows(quirks.PAD_LACKS_TYPES)
def test_pad_lacks_types(is_faulty, dtype):
    return is_faulty("y = Pad(x, p)", whole((2, 3), 1, 9, dtype), NO_KERNEL, p=[0, 1, 2, 0])


@pytest.mark.parametrize("op", ["DepthToSpace", "SpaceToDepth"])
@FAULTS.shows(quirks.BLOCK_MOVES_LACK_TYPES)
def test_block_moves_lack_types(is_faulty, op):
    return is_faulty(f"y = {op}<blocksize=2>(x)", whole((1, 4, 2, 6), -9, 9), NO_KERNEL)


@FAULTS.shows(quirks.GEMM_LACKS_INTEGERS)
def test_gemm_lacks_integers(is_faulty):
    return is_faulty("y = Gemm<transB=1>(x, w)", whole((2, 3), -9, 9), NO_KERNEL, w=whole((4, 3), -9, 9, seed=1))


@pytest.mark.parametrize(
    ("x", "size", "alpha", "beta", "error"),
    [
        (IMAGE[..., 0], 3, 0.1, 0.5, "NumDimensions"),
        (IMAGE, 4, 0.1, 0.5, "size_ % 2"),
        (IMAGE, 3, -0.1, 0.5, "alpha_ > 0"),
        (IMAGE, 3, 0.1, -0.5, "beta_ > 0"),
    ],
    ids=["rank", "size", "alpha", "beta"],
)
@FAULTS.shows(quirks.LRN_IS_RESTRICTED)
def test_lrn_is_restricted(is_faulty, x, size, alpha, beta, error):
    windows = [x[:, max(channel - (size - 1) // 2, 0) : channel + size // 2 + 1] for channel in range(x.shape[1])]
    want = x / (1 + alpha / size * np.stack([(window**2).sum(1) for window in windows], 1)) ** beta
    return is_faulty(f"y = LRN<size={size}, alpha={alpha}, beta={beta}>(x)", x.copy(), error, want)


@FAULTS.shows(quirks.SAME_PADS_IGNORE_DILATION)
def test_same_pads_of_a_convolution_ignore_dilation(is_faulty):
    body = 'y = Conv<auto_pad="SAME_UPPER", dilations=[2,2]>(x, w)'
    return is_faulty(body, IMAGE, "Dilation not supported", w=(2, 4, 3, 3))


@FAULTS.shows(quirks.SAME_PADS_IGNORE_DILATION)
def test_same_pads_of_pooling_ignore_dilation(is_faulty):
    padded = np.pad(IMAGE, [(0, 0), (0, 0), (0, 0), (1, 1)], constant_values=-np.inf)
    body = 'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[1,2], dilations=[1,2]>(x)'
    return is_faulty(body, IMAGE, "Dilation not supported", np.maximum(padded[..., :-2], padded[..., 2:]))


@pytest.mark.parametrize("op", ["Conv", "MaxPool"])
@FAULTS.shows(quirks.SAME_PADS_GO_NEGATIVE)
def test_same_pads_go_negative(is_faulty, op):
    inputs = "x, w" if op == "Conv" else "x"
    body = f'y = {op}<auto_pad="SAME_UPPER", kernel_shape=[1,1], strides=[6,6]>({inputs})'
    identity = np.eye(4, dtype="float32").reshape(4, 4, 1, 1)
    return is_faulty(body, IMAGE, "must be non-negative", IMAGE[..., :1, :1], w=identity)


@FAULTS.shows(quirks.OUTPUT_PADDING_BELOW_STRIDE)
def test_output_padding_below_stride(is_faulty):
    body = "y = ConvTranspose<output_padding=[1,1], dilations=[2,2]>(x, w)"
    identity = np.eye(4, dtype="float32").reshape(4, 4, 1, 1)
    return is_faulty(body, IMAGE, "output_padding", np.pad(IMAGE, [(0, 0), (0, 0), (0, 1), (0, 1)]), w=identity)


@FAULTS.shows(quirks.POOL_PADS_BELOW_KERNEL)
def test_pool_pads_below_kernel(is_faulty):
    body = "y = AveragePool<kernel_shape=[2,2], pads=[2,0,0,2], count_include_pad=1>(x)"
    return is_faulty(body, IMAGE, "Pad should be smaller than kernel")


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@FAULTS.shows(quirks.RESIZE_IS_SPATIAL_ONLY)
def test_resize_is_spatial_only(is_faulty, mode):
    body = f'y = Resize<mode="{mode}">(x, , s)'
    return is_faulty(body, signed((2, 1, 2, 3)), "mode only supports", s=np.float32([2, 1, 1, 2]))


@FAULTS.shows(quirks.RESIZE_COPIES_SAME_SHAPE)
def test_resize_copies_same_shape(is_faulty):
    body = 'y = Resize<mode="linear">(x, , s)'
    return is_faulty(body, signed((1, 1, 2, 3)), "mode only supports", s=np.float32([1, 1, 1, 1.25]))


@FAULTS.shows(quirks.OPTIMIZER_ROUNDS_WEIGHTS)
def test_optimizer_rounds_weights(tmp_path):
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) c = Conv(d, w)
        r = QuantizeLinear(c, fine, z) y = DequantizeLinear(r, fine, z)"""
    weights = np.float32([[1, 0, 0, 0], [0, 0.003, 0, 0]]).reshape(2, 4, 1, 1)
    numbers = {"s": np.float32(0.02), "fine": np.float32(0.0001), "z": np.uint8(128)}
    path = write_model(tmp_path / "model.onnx", {"x": IMAGE}, body, w=weights, **numbers)
    return np.abs(as_users_run_onnx(path, IMAGE)[0][0, 1] - 0.003 * IMAGE[0, 1]).max() > 0.001


@FAULTS.shows(quirks.OPTIMIZER_REGROUPS_INTEGERS)
def test_optimizer_regroups_integers(tmp_path):
    x = np.array([3, 4])
    path = write_model(tmp_path / "model.onnx", {"x": x}, "q = Div(one, x) y = Mul(q, x)", one=[1])
    return onnxruntime_model(path, optimize=True)([x])[0].any()
