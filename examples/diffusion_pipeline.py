"""Writes a small pipeline: an encoder as IR, a UNet as ONNX, a decoder as ncnn, and a descriptor that names them.

Usage: python diffusion_pipeline.py camera/camera.txt
"""

import sys
import tempfile
from pathlib import Path

import image_encoder
import numpy as np
import onnx

import mconv

# As a device has it: the models are named in a closed format, and found by their stems.
DESCRIPTOR = """-1 30 0.20 time_embedding.bin
1.0 249 48
night_encoder.vdnn image latent
night_unet.vdnn sample time denoised
night_decoder.vdnn code picture
"""
UNET = """
<ir_version: 8, opset_import: ["" : 17]>
unet (float[1,4,H,W] sample, float[1,8] time) => (float[1,4,H,W] denoised)
<int64[2] corner = {2, 3}>
{
    shift = Gemm(time, project)
    shifts = Unsqueeze(shift, corner)
    wide = Conv<pads=[1,1,1,1]>(sample, widen)
    timed = Add(wide, shifts)
    skip = Relu(timed)
    small = Conv<pads=[1,1,1,1], strides=[2,2]>(skip, down)
    active = Relu(small)
    size = Shape(skip)
    large = Resize<mode="linear">(active, , , size)
    both = Concat<axis=1>(large, skip)
    noise = Conv<pads=[1,1,1,1]>(both, narrow)
    denoised = Sub(sample, noise)
}
"""
UNET_WEIGHTS = {"project": (8, 16), "widen": (16, 4, 3, 3), "down": (16, 16, 3, 3), "narrow": (4, 32, 3, 3)}
DECODER = """7767517
6 6
Input code 0 1 code
Convolution widen 1 1 code a 0=16 1=3 4=1 5=1 6=576 9=1
Interp double 1 1 a b 0=1 1=2.0 2=2.0
Convolution detail 1 1 b c 0=48 1=3 4=1 5=1 6=6912
PixelShuffle spread 1 1 c d 0=4
Sigmoid squash 1 1 d picture
"""


def main(path):
    folder, rng = path.parent, np.random.default_rng(0)
    image_encoder.main(folder / "night_encoder.xml")
    unet = onnx.parser.parse_model(UNET)
    for name, shape in UNET_WEIGHTS.items():
        unet.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.1, shape).astype("float32"), name))
    onnx.save(unet, folder / "night_unet.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        (graph := Path(scratch, "graph.param")).write_text(DECODER)
        mconv.synth(graph, folder / "night_decoder.param")
    rng.normal(size=8).astype("<f4").tofile(folder / "time_embedding.bin")
    path.write_text(DESCRIPTOR)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
