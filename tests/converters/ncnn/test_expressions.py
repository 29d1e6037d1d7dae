"""Sizes from ncnn's shape expressions must be the very ones that its int32 and float32 arithmetic gives."""

import pytest

import mconv
from helpers.ncnn_models import one_layer, with_weights
from helpers.runtimes import assert_close, run, run_converted, signed

WIDTHS = (9, 10, 21, 30, 45, 50, 90, 100, 147, 170, 330, 480, 640, 1920)
# The first ones are exact, so that they stay formulas. The others depend on float rounding.
EXACT = [
    "/(0w,3)", "ceil(/(0w,1.5))", "*(+(0w,1),0.75)", "+(0w,trunc(/(-(20,0w),3)))", "+(0w,//(-(20,0w),3))", "*(0w,0.7)",
]  # fmt: skip
ROUNDED = [
    "*(0w,1.3)", "ceil(*(0w,0.6))", "round(*(0w,0.35))", "/(0w,1.4)", "//(0w,0.3)", "*(/(0w,7),7)",
    "max(*(0w,0.7),20.5)", "+(0w,round(*(0w,-0.35)))", "+(*(0w,0.7),*(0h,0.1))", "/(*(0w,7),+(0h,4))",
]  # fmt: skip


def resizing(folder, expressions):
    lines = [f'Interp out{n} 1 1 x{n} out{n} 0=2 9="{expression},2"' for n, expression in enumerate(expressions)]
    fork = f"Split fork 1 {len(lines)} in0 " + " ".join(f"x{n}" for n in range(len(lines)))
    return with_weights(folder, ["Input in0 0 1 in0", fork, *lines])


def assert_same_at(source, conversion, widths):
    names = [port.name for port in conversion.outputs]
    for width in widths:
        x = signed((1, 3, width))
        fed = x if conversion.files[0].suffix == ".param" else x[None]
        for name, got, want in zip(names, run_converted(conversion, [fed]), run(source, [x], outputs=names)):
            assert got.shape[-1] == want.shape[-1], (name, width)
            assert_close(got, want, 1e-3)


@pytest.mark.parametrize("to", ["onnx", "ir"])
def test_dynamic_sizes(to, tmp_path):
    source = resizing(tmp_path, EXACT + ROUNDED)
    conversion = mconv.convert(source, to=to, input_shapes={"in0": (1, 1, "H", "W")}, check=False)
    assert [port.shape[-1] == "?" for port in conversion.outputs] == [False] * len(EXACT) + [True] * len(ROUNDED)
    assert_same_at(source, conversion, WIDTHS)


@pytest.mark.parametrize("width", [21, 90, 170])
def test_fixed_sizes(width, tmp_path):
    source = resizing(tmp_path, [*EXACT, *ROUNDED, "square(sqrt(0w))", "+(4,remainder(neg(0w),3))", "+(0w,sign(-0.5))"])
    conversion = mconv.convert(source, to="onnx", input_shapes={"in0": (1, 1, 3, width)}, check=False)
    assert_same_at(source, conversion, [width])


@pytest.mark.parametrize("to", ["onnx", "ir"])
@pytest.mark.parametrize("bounds", [("neg(/(0w,2))", "neg(//(0w,10))"), ("*(0w,-0.7)", "*(0w,0.9)")])
def test_crop_counts_from_the_end(bounds, to, tmp_path):
    source = with_weights(tmp_path, one_layer('Crop 19="{}" 20="{}" 21="2"'.format(*bounds), 1))
    conversion = mconv.convert(source, to=to, input_shapes={"in0": (1, 1, "H", "W")})
    assert conversion.status == "ok"
    assert_same_at(source, conversion, WIDTHS[:6])


def test_from_ncnn_to_ncnn(tmp_path):
    source = resizing(tmp_path, EXACT + ROUNDED)
    conversion = mconv.convert(source, tmp_path / "a.param", input_shapes={"in0": (1, 1, "H", "W")}, check=False)
    assert_same_at(source, conversion, WIDTHS[:4])
