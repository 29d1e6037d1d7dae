"""A resize between dynamic sizes takes the pixels that the source takes."""

import numpy as np
import onnxruntime
import pytest

import mconv
from helpers.checking import model
from helpers.runtimes import assert_close, run_converted, signed

pytestmark = pytest.mark.usefixtures("in_own_folder")

LIKE = "(float[1,2,H,W] x, float[1,2,h,w] like) => (y) { s = Shape(like) y = Resize<%s>(x, , , s) }"
PYRAMID = """(float[1,2,H,W] x) => (y) { p = MaxPool<kernel_shape=[1,1], strides=[%d,%d]>(x) s = Shape(%s)
    y = Resize<%s>(%s, , , s) }"""
FLOOR = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
PYTORCH = 'mode="%s", coordinate_transformation_mode="pytorch_half_pixel"'
# In the first three, ncnn's own Interp takes other pixels than onnxruntime.
PAIRS = [((14, 26), (46, 44)), ((26, 14), (22, 46)), ((2, 6), (82, 74)), ((9, 1), (1, 5)), ((1, 4099), (3, 5003))]


def converted_and_right(text, all_shapes, tolerance=0, **weights):
    source = model("a", text, **weights)
    conversion, session = mconv.convert(source, "b.param", check=False), onnxruntime.InferenceSession(source)
    for shapes in all_shapes:
        arrays = [signed((1, 2, *shape)) for shape in shapes]
        (want,) = session.run(None, {port.name: array for port, array in zip(conversion.inputs, arrays)})
        assert_close(run_converted(conversion, arrays)[0], want, tolerance)
    return conversion


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor"])
def test_nearest_between_any_sizes(coordinates, rounding):
    drawn = np.random.default_rng(0).integers(1, 90, (12, 2, 2)).tolist()
    settings = f'mode="nearest", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    converted_and_right(LIKE % settings, [*PAIRS, *drawn])


def test_nearest_down_to_the_size_of_features():
    converted_and_right(PYRAMID % (8, 8, "p", FLOOR, "x"), [[(size, size + 31)] for size in range(150, 200)])


def test_nearest_up_one_level_stays_one_layer_and_states_its_limit():
    conversion = converted_and_right(PYRAMID % (2, 2, "x", FLOOR, "p"), [[(7, 10)], [(1, 4095)], [(4096, 3)]])
    assert "GridSample" not in conversion.files[0].read_text()
    assert conversion.inputs[0].bounds == {"H": (1, 4096), "W": (1, 4096)}


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_one_pixel_comes_from_the_start_in_pytorch(mode):
    pairs = [((7, 9), (1, 4)), ((7, 9), (5, 1)), ((7, 9), (1, 1)), ((7, 9), (2, 12))]
    converted_and_right(LIKE % (PYTORCH % mode), pairs, 1e-4)
    converted_and_right(PYRAMID % (4, 4, "p", PYTORCH % mode, "x"), [[(4, 9)], [(13, 3)]], 1e-4)


def test_an_upsampling_needs_no_crop():
    conversion = converted_and_right(PYRAMID % (4, 4, "x", PYTORCH % "linear", "p"), [[(9, 14)]], 1e-4)
    assert "Crop" not in conversion.files[0].read_text()


def test_a_mask_of_ones_is_not_picked_from():
    text = PYRAMID.replace("y = Resize", "n = Shape(x) ones = Expand(one, n) m = Resize").replace(
        " }", " y = Add(m, p) }"
    )
    conversion = converted_and_right(text % (8, 8, "p", FLOOR, "ones"), [[(20, 33)]], one=1.0)
    assert "GridSample" not in conversion.files[0].read_text()
