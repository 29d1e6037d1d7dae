"""The faults of single layers on Vulkan and ARM: each shows in the runtime, and not in what mconv writes."""

import numpy as np
import pytest

import mconv
from helpers.fp16_cases import LOWEST, MASK, MASK_WEIGHTS, Case, job, layers_of, masks_of, run_in_16_bits
from helpers.ncnn_models import one_layer, with_weights
from helpers.runtimes import assert_close, run, run_converted, signed


@pytest.mark.parametrize(
    ("layer", "shape", "mask"),
    [
        ("Permute 0=1", (8, 3, 5), 16),
        ("Permute 0=3", (4, 5, 3, 7), 16),
        ("Interp 0=1 3=50 4=75", (3, 25, 38), 1),
        ("GroupNorm 0=4 1=4 3=0", (4, 400, 410), 16),
    ],
)
def test_a_faulty_shader_is_avoided(layer, shape, mask, tmp_path):
    x, source = signed(shape), with_weights(tmp_path, one_layer(layer, 1))
    conversion = mconv.convert(source, tmp_path / "b.param", input_shapes={"in0": (1, *shape)}, check=False)
    assert masks_of(layers_of(conversion)) == [(layer.split()[0], mask)]
    want, repaired = run_converted(conversion, [x])[0], job(conversion, [x])
    faulty, got = run_in_16_bits("vulkan", [(str(source), *repaired[1:]), repaired], tmp_path)
    assert np.abs(faulty - want).max() > 0.5, "ncnn has fixed this quirk: set its fixed_in"
    assert_close(got, want, 0.01)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Permute 0=1", (8, 4, 5)),
        ("Permute 0=1", (6, 3, 5)),
        ("Permute 0=3", (8, 3, 5)),
        ("Interp 0=2 1=2. 2=2.", (3, 5, 7)),
    ],
)
def test_a_shader_that_is_right_stays(layer, shape, tmp_path):
    x, source = signed(shape), with_weights(tmp_path, one_layer(layer, 1))
    conversion = mconv.convert(source, tmp_path / "b.param", input_shapes={"in0": (1, *shape)}, check=False)
    assert not masks_of(layers_of(conversion))
    assert_close(run_in_16_bits("vulkan", [job(conversion, [x])], tmp_path)[0], run_converted(conversion, [x])[0], 0.01)


@pytest.mark.parametrize("shape", [(1, 5, 1, 1), (1, 5, 1, 3), (1, 5, 4, 1)])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_no_interpolation_reads_before_an_axis_of_one_pixel(shape, mode, tmp_path):
    x = signed(shape)
    case = Case(f'y = Resize<mode="{mode}">(x, , , s)', {"x": x}, set(), {"s": [1, 5, 6, 7]})
    conversion, want = case.convert(tmp_path)
    assert_close(run_converted(conversion, [x])[0], want)
    for layer in (layer for layer in layers_of(conversion) if layer.kind == "Interp"):
        assert 1 not in run(conversion.files[0], [x], conversion.inputs, layer.inputs)[0].shape[1:]


@pytest.mark.parametrize("body", [f"{MASK} s = Add(x, d)", "k = Cast<to=9>(m) s = Where(k, x, fill)"])
def test_a_fully_masked_row_is_uniform_in_fp16(body, tmp_path):
    inputs = {"x": signed((1, 3, 8)), "m": (np.arange(24).reshape(1, 3, 8) < 11).astype("int64")}
    conversion, want = Case(f"{body} y = Softmax(s)", inputs, set(), MASK_WEIGHTS | {"fill": LOWEST}).convert(tmp_path)
    assert_close(run_converted(conversion, [*inputs.values()])[0], want)
    assert_close(run_in_16_bits("vulkan", [job(conversion, inputs.values())], tmp_path)[0], want, 0.01)


_ATTENTION = """
    n = Cast<to=1>(m) o = Sub(one, n) d = Mul(o, lowest)
    q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0,2,1,3]>(v1)
    s0 = MatMul(q, k) s = Add(s0, d) p = Softmax(s) a0 = MatMul(p, v)
    a1 = Transpose<perm=[0,2,1,3]>(a0) a = Reshape(a1, joined) y = MatMul(a, wo)
"""


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        (np.zeros((1, 1, 1, 5)), "MultiHeadAttention"),
        (np.arange(5).reshape(1, 1, 1, 5) < 3, "MultiHeadAttention"),
        (np.arange(25).reshape(1, 1, 5, 5) < 12, "SDPA"),
    ],
)
def test_fully_masked_attention_is_uniform_in_fp16(mask, kind, tmp_path):
    weights = {f"w{name}": signed((8, 8), seed) / 3 for seed, name in enumerate("qkvo")}
    weights |= {"one": np.float32(1), "lowest": LOWEST, "heads": [1, 5, 2, 4], "joined": [1, 5, 8]}
    inputs = {"x": signed((1, 5, 8)), "m": mask.astype("int64")}
    conversion, want = Case(_ATTENTION, inputs, set(), weights).convert(tmp_path)
    assert kind in [layer.kind for layer in layers_of(conversion)]
    assert_close(run_converted(conversion, [*inputs.values()])[0], want)
    assert_close(run_in_16_bits("vulkan", [job(conversion, inputs.values())], tmp_path)[0], want, 0.01)


def test_an_average_of_a_whole_image_is_a_global_pooling(tmp_path):
    inputs = {"x": signed((1, 4, 72, 128)) + 9}
    conversion, want = Case("y = AveragePool<kernel_shape=[72,128]>(x)", inputs, set()).convert(tmp_path)
    assert_close(run_in_16_bits("vulkan", [job(conversion, inputs.values())], tmp_path)[0], want, 0.01)


@pytest.mark.parametrize(("release", "masks", "oldest"), [(None, [], 20261020), (20250503, [("Erf", 16)], 20231027)])
def test_erf_stays_off_vulkan_in_an_old_release(release, masks, oldest, tmp_path):
    source = with_weights(tmp_path, one_layer("Erf", 1))
    options = {"input_shapes": "1,4,5,7", "ncnn_release": release, "check": False}
    conversion = mconv.convert(source, tmp_path / "b.param", **options)
    assert (masks_of(layers_of(conversion)), conversion.oldest_release) == (masks, oldest)
