"""C++ programs on converted models, built against the ncnn that NCNN_PREFIX names."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mconv
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, signed, whole
from helpers.snippets import compiler_flags

pytestmark = [pytest.mark.cpp, pytest.mark.usefixtures("in_own_folder")]
APPLICATION = Path(__file__).parents[1] / "examples" / "detector_app"
PIXELS = whole((32, 32, 3), 0, 256, "uint8")
IMAGE = PIXELS.transpose(2, 0, 1)[None].astype("float32") / 255


def detector():
    """Its head is (4 + 3 classes, 16 anchors), with boxes that lie apart. Returns the file and the head."""
    body = "c = Conv<strides=[8,8]>(x, w) r = Reshape(c, rows) s = Sigmoid(r) y = Add(s, anchors)"
    anchors = np.zeros((7, 16), "float32")
    anchors[:4] = [np.arange(16) % 4 * 8, np.arange(16) // 4 * 8, [3] * 16, [2] * 16]
    weights = {"w": signed((7, 3, 8, 8)) / 8, "rows": np.int64([1, 7, 16]), "anchors": anchors}
    source = write_model(Path("a.onnx"), {"x": IMAGE}, body, **weights)
    return source, run(source, [IMAGE], mconv.inspect(source).inputs)[0][0]


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_example_finds_the_objects_of_the_source():
    compiler_flags(".param")
    source, head = detector()
    mconv.convert(source, "m.param", port_names="numbered")
    Image.fromarray(PIXELS).save("picture.ppm")
    output_of("cmake", "-S", APPLICATION, "-B", "build", f"-DCMAKE_PREFIX_PATH={os.environ['MCONV_NCNN_PREFIX']}")
    output_of("cmake", "--build", "build")
    got = np.loadtxt(output_of("build/detect", "m.param", "m.bin", "picture.ppm", "32", "0").splitlines())
    rows = np.vstack([head[4:].argmax(0), head[4:].max(0), head[:2] - head[2:4] / 2, head[:2] + head[2:4] / 2]).T
    np.testing.assert_allclose(got, rows[np.argsort(-rows[:, 1])].clip(0, 32), atol=0.051)


def test_code_for_the_headers_of_ncnn2mem_gives_the_result_of_the_source():
    source, head = detector()
    mconv.convert(source, "net.param.bin", c_headers=True)
    Path("main.cpp").write_text(f"""
        #include <cstdio>
        #include <net.h>
        #include "net.id.h"
        #include "net.mem.h"
        int main() {{
            const unsigned char pixels[] = {{{",".join(map(str, PIXELS.ravel()))}}};
            const float norm[] = {{1 / 255.f, 1 / 255.f, 1 / 255.f}};
            ncnn::Net net;
            if (net.load_param(net_param_bin) != sizeof net_param_bin) return 1;
            if (net.load_model(net_bin) != sizeof net_bin) return 1;
            ncnn::Mat x = ncnn::Mat::from_pixels(pixels, ncnn::Mat::PIXEL_RGB, 32, 32), y;
            x.substract_mean_normalize(nullptr, norm);
            ncnn::Extractor extractor = net.create_extractor();
            if (extractor.input(net_param_id::BLOB_x, x) || extractor.extract(net_param_id::BLOB_y, y)) return 1;
            for (int at = 0; at < y.w * y.h; at++) printf("%.7g ", y[at]);
        }}""")
    output_of("c++", "main.cpp", "-o", "main", *compiler_flags(".param"))
    assert_close(np.array(output_of("./main").split(), float).reshape(head.shape), head)
