"""No param of a layer is dropped in silence, wherever in the file the layer stands."""

import numpy as np
import pytest

import mconv
from helpers.ncnn_models import write_graph
from helpers.runtimes import assert_close, run, run_converted, signed

X = signed((1, 3, 4, 5))
INPUT = "Input x 0 1 x 0=5 1=4 2=3"


def clip(folder, params, after=(), foot=""):
    path = write_graph(folder / "m.param", [INPUT, f"Clip clip 1 1 x y {params}", *after])
    path.write_text(path.read_text() + foot)
    path.with_suffix(".bin").write_bytes(b"")
    return path


def convert(source):
    return mconv.convert(source, source.with_name("out.onnx"), check=False)


@pytest.mark.parametrize("after", [[], ["TanH last 1 1 y z"]], ids=["last line", "inner line"])
@pytest.mark.parametrize(
    "broken", ["1 = 0.5", "1 =0.5", "1= 0.5", "1=", "=0.5", "0.5", "1:0.5", "max=0.5", "1=0.5x", "1=0. 5", "\n1 = 0.5"]
)
def test_a_param_that_cannot_be_parsed_is_an_error(broken, after, tmp_path):
    with pytest.raises(mconv.ModelError, match=r"m\.param, line [45]"):
        convert(clip(tmp_path, f"0=-0.5 {broken}", after))
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("broken", ["1 = 0.5", "max=0.5"])
def test_it_is_an_error_without_line_breaks_too(broken, tmp_path):
    source = clip(tmp_path, f"0=-0.5 {broken}")
    source.write_text(" ".join(source.read_text().split()))
    with pytest.raises(mconv.ModelError, match="is no param"):
        convert(source)


@pytest.mark.parametrize("foot", ["Footer\n© 2024 Example, Inc.\n", "3 comments\n", "1.2k stars\n"])
def test_the_foot_of_a_page_is_still_skipped(foot, tmp_path):
    conversion = convert(clip(tmp_path, "0=-0.5 1=0.25", foot=foot))
    assert "after the last layer" in conversion.notes[0]
    assert_close(run_converted(conversion, [X])[0], np.clip(X, -0.5, 0.25))


def test_a_repeated_param_has_its_last_value_as_in_ncnn(tmp_path):
    source = clip(tmp_path, "0=-0.5 1=1.5 1=0.25")
    conversion = convert(source)
    assert "param 1 twice" in conversion.notes[0]
    assert_close(
        run_converted(conversion, [X])[0], run(source, [X], [mconv.Port("x", X.shape[1:], "float32")], ["y"])[0]
    )
