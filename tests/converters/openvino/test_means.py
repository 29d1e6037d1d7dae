"""The pre-process section of an IR file, whose means OpenVINO subtracts as it loads the model."""

import numpy as np
import pytest
from openvino import opset13 as ops

import mconv
from helpers.ir_models import save
from helpers.runtimes import assert_close, run, run_converted, signed

X, IMAGE = signed((1, 3, 2, 5)), signed((3, 2, 5), 1)
VALUES = [f'value="{value}"' for value in (0.25, -1.5, 1)]
PLANES = [f'offset="{40 * channel}" size="40"' for channel in range(3)]


def with_means(folder, means, version=10, name="in0", extra=""):
    path = save(folder / "m.xml", ops.tanh, [X.shape])
    path.with_suffix(".bin").write_bytes(IMAGE.tobytes())
    channels = "".join(f'<channel id="{at}"><mean {mean}/>{extra}</channel>' for at, mean in enumerate(means))
    section = f'<pre-process mean-precision="FP32" reference-layer-name="{name}">{channels}</pre-process>'
    text = path.read_text().replace('version="11"', f'version="{version}"')
    path.write_text(text.replace("</net>", f"{section}</net>"))
    return path


@pytest.mark.parametrize("target", ["out.onnx", "out.param", "out.xml"])
@pytest.mark.parametrize("version", [10, 11])
@pytest.mark.parametrize(
    ("means", "subtracted"), [(PLANES, IMAGE), (VALUES, np.float32([0.25, -1.5, 1])[:, None, None])]
)
def test_the_mean_is_subtracted_as_in_openvino(means, subtracted, version, target, tmp_path):
    source = with_means(tmp_path, means, version)
    conversion = mconv.convert(source, tmp_path / target, check=False)
    assert_close(run(source, [X])[0], np.tanh(X - subtracted))
    assert_close(run_converted(conversion, [X])[0], np.tanh(X - subtracted))


def test_scales_are_ignored_as_in_openvino(tmp_path):
    source = with_means(tmp_path, VALUES, extra='<scale value="3"/>')
    conversion = mconv.convert(source, tmp_path / "out.onnx", check=False)
    assert_close(run_converted(conversion, [X])[0], run(source, [X])[0])
    assert any("ignores the scales" in note for note in conversion.notes)


@pytest.mark.parametrize(
    ("means", "name", "words"),
    [
        (VALUES[:2], "in0", "each of the 3 channels"),
        (VALUES, "other", 'the input "other"'),
        ([*PLANES[:2], VALUES[0]], "in0", "must all have a number"),
        ([*PLANES[:2], 'offset="80" size="20"'], "in0", "must be 10 float32 numbers"),
        ([*PLANES[:2], 'offset="100" size="40"'], "in0", "needs 140"),
    ],
)
def test_means_that_do_not_fit_are_refused(means, name, words, tmp_path):
    with pytest.raises(mconv.ModelError, match=words):
        mconv.convert(with_means(tmp_path, means, name=name), tmp_path / "out.onnx", check=False)
