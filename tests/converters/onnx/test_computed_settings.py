"""Ops whose scales, regions or lengths are known only while the model runs, and those on many small images."""

import numpy as np
import onnx
import pytest

import mconv
from helpers.onnx_models import assert_right_at, write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole

EVERYWHERE = ["onnx", "ir", "ncnn"]


@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
def test_a_resize_by_ratios_that_are_inputs(mode, coordinates, tmp_path):
    body = f"""s = Concat<axis=0>(ones, ratios)
        r = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, , s) y = Tanh(r)"""
    settings = [((1, 2, 9, 14), (0.5, 0.3)), ((1, 2, 7, 5), (1.7, 2)), ((1, 2, 40, 8), (0.299999, 0.75))]
    cases = [{"x": signed(shape), "ratios": np.float32(ratios)} for shape, ratios in settings]
    _, as_ir = assert_right_at(tmp_path, body, {"x": "1,2,H,W"}, cases, ["onnx", "ir"], ones=np.ones(2, "float32"))
    for name in ("back.onnx", "back.xml"):
        back = mconv.convert(as_ir.files[0], tmp_path / name, check=False)
        for case in cases:
            assert_close(*(run_converted(each, [*case.values()])[0] for each in (back, as_ir)))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("size", [(5, 4), (1, 6)])
def test_crop_and_resize(mode, size, tmp_path):
    body = f"""first, last = Split(box) roi = Concat<axis=0>(zeros, first, ones, last)
        y = Resize<mode="{mode}", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=-7.0>
        (x, roi, , size)"""
    boxes = [(0.1, 0.2, 0.7, 0.9), (0, 0, 1, 1), (0.9, -0.3, 0.23, 1.2)]
    cases = [{"x": signed((1, 2, 9, 14)), "box": np.float32(box)} for box in boxes]
    weights = {"zeros": np.zeros(2, "float32"), "ones": np.ones(2, "float32"), "size": np.int64([1, 2, *size])}
    assert_right_at(tmp_path, body, None, cases, EVERYWHERE, **weights)


@pytest.mark.parametrize(
    ("parts", "settings"), [(1, "onesided=1"), (1, "onesided=0"), (2, "inverse=1"), (2, "inverse=0")]
)
def test_a_fourier_transform_of_a_dynamic_length(parts, settings, tmp_path):
    cases = [{"x": signed((2, length, 3, parts))} for length in (8, 13)]
    assert_right_at(tmp_path, f"y = DFT<axis=1, {settings}>(x)", f"2,L,3,{parts}", cases, ["onnx", "ir"])


@pytest.mark.parametrize(("name", "opset"), [("b.onnx", 20), ("b.xml", None)])
def test_a_long_fourier_transform_needs_no_matrix(name, opset, tmp_path):
    x = signed((1, 8192, 1))
    source = write_model(tmp_path / "a.onnx", {"x": x}, "y = DFT<axis=1, onesided=1>(x)")
    conversion, want = mconv.convert(source, tmp_path / name, opset=opset, check=False), np.fft.rfft(x.ravel())
    assert conversion.cost.target_bytes < 10_000
    assert_close(run_converted(conversion, [x])[0], np.stack([want.real, want.imag], -1))


@pytest.mark.parametrize("kernel", [[2, 2], [3, 2], [2]])
def test_unpooling_puts_each_value_at_the_first_of_equal_peaks(kernel, tmp_path):
    window = f"<kernel_shape={kernel}, strides={kernel}>"
    body = f"p, at = MaxPool{window}(x) r = Tanh(p) y = MaxUnpool{window}(r, at)"
    x = whole((1, 8, 48, 64)[: 2 + len(kernel)], -3, 2, "float32")
    conversions = assert_right_at(tmp_path, body, None, [{"x": x}], EVERYWHERE)
    assert all(each.cost.target_layers < 40 for each in conversions)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("is_aligned", "sizes"), [(1, (5, 7)), (0, (5, 7)), (0, (3, 5, 4))])
def test_samples_of_many_small_images(mode, padding, is_aligned, sizes, tmp_path):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={is_aligned}>(x, grid)'
    arrays = {"x": signed((70, 2, *sizes)), "grid": signed((70, *(2, 3, 2)[: len(sizes)], len(sizes)), 1, -1.6, 1.6)}
    source = write_model(tmp_path / "a.onnx", arrays, body, opset=20)
    (want,) = run(source, [*arrays.values()], mconv.inspect(source).inputs)
    for name in ("b.param", "c.xml"):
        conversion = mconv.convert(source, tmp_path / name, check=False)
        assert_close(run_converted(conversion, [*arrays.values()])[0], want)


@pytest.mark.parametrize("name", ["b.onnx", "b.xml", "b.param"])
def test_the_flat_slopes_of_mxnet_go_along_the_channels(name, tmp_path):
    x, slopes = signed((1, 4, 3, 5)), signed(4, 1)
    conversion = mconv.convert(write_model(tmp_path / "a.onnx", {"x": x}, "y = PRelu(x, s)", s=slopes), tmp_path / name)
    assert conversion.status == "ok"
    assert_close(run_converted(conversion, [x])[0], np.where(x < 0, x * slopes[:, None, None], x))


@pytest.mark.parametrize("name", ["b.onnx", "b.xml", "b.param"])
def test_the_quantisers_of_nncf(name, tmp_path):
    x, ends = signed((1, 3, 4, 5)), {"low": np.float32([-1.5]), "high": np.float32([2])}
    body = "y = org.openvinotoolkit.FakeQuantize<levels=8>(x, low, high, low, high)"
    model = onnx.load(source := write_model(tmp_path / "a.onnx", {"x": x}, body, **ends))
    model.opset_import.add(domain="org.openvinotoolkit", version=1)
    onnx.save(model, source)
    conversion = mconv.convert(source, tmp_path / name)
    assert conversion.status == "ok"
    assert_close(run_converted(conversion, [x])[0], np.round(x.clip(-1.5, 2) * 2) / 2)


def test_the_check_allows_for_the_digits_that_onnxruntime_loses_in_a_long_transform(tmp_path):
    source = write_model(tmp_path / "a.onnx", {"x": signed((1, 6000, 1))}, "y = DFT<axis=1, onesided=1>(x)")
    assert mconv.convert(source, to="ir").status == "ok"
