"""How often an ImageNet classifier in int8 keeps its best class, on pictures that it was not calibrated on.

Usage: python int8_accuracy.py MODEL.onnx

It compares mconv's int8 for ncnn with onnxruntime's quantiser, on the same pictures. Those are crops of the sample
photographs that come with scikit-image, which the extra `bench` installs.
"""

import contextlib
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from onnxruntime import quantization
from PIL import Image

import mconv

CALIBRATION = (
    "astronaut.png", "coffee.png", "motorcycle_left.png", "brick.png", "coins.png", "ihc.png", "grass.png",
    "hubble_deep_field.jpg",
)  # fmt: skip
UNSEEN = ("chelsea.png", "rocket.jpg", "camera.png", "retina.jpg", "gravel.png", "moon.png")
MEAN, SCALE, SIDE = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375]), 224
UNSIGNED = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
PEERS = {
    "defaults": {},
    "per channel": {"per_channel": True},
    "per channel, unsigned": {"per_channel": True, **UNSIGNED},
    "per channel, percentiles": {"per_channel": True, "calibrate_method": quantization.CalibrationMethod.Percentile},
}


def crops(names: tuple[str, ...], count: int) -> np.ndarray:
    rng, found = np.random.default_rng(0), []
    for name in names:
        image = Image.open(str(files("skimage") / "data" / name)).convert("RGB")
        for _ in range(count):
            side = int(min(image.size) * rng.uniform(0.4, 1))
            left, top = (rng.integers(0, size - side + 1) for size in image.size)
            found.append(np.asarray(image.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))))
    return ((np.stack(found) - MEAN) / SCALE).transpose(0, 3, 1, 2)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, name: str, pictures: np.ndarray) -> None:
        self.feeds = ({name: picture[None]} for picture in pictures)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def main(source: Path) -> None:
    (port,), seen, unseen = mconv.inspect(source).inputs, crops(CALIBRATION, 8), crops(UNSEEN, 50)
    print("| Quantiser | Size ÷ fp32 | Lowest cosine | The best class agrees on |\n|---|---|---|---|")

    def show(title: str, paths: list[Path]) -> None:
        options = {"tolerance": "int8", "min_cosine": 0, "min_top_1": 0, "fp32_only": True}
        (output,) = mconv.check(source, paths[0], inputs={port.name: unseen}, **options).outputs
        share = sum(path.stat().st_size for path in paths) / source.stat().st_size
        agreed = f"{output.ranking.top_1 * output.ranking.samples:.0f} of {output.ranking.samples}"
        print(f"| {title} | {share:.1%} | {output.cosine:.4f} | {agreed} |", flush=True)

    with tempfile.TemporaryDirectory() as name:
        # Its own check gets the same pictures, so that none is held back from the calibration.
        own = {"calibrate": {port.name: seen}, "inputs": {port.name: seen}}
        show("mconv, for ncnn", mconv.convert(source, Path(name, "int8.param"), precision="int8", **own).files[:2])
        for title, settings in PEERS.items():
            target = Path(name, "peer.onnx")
            with contextlib.redirect_stdout(sys.stderr):
                quantization.quantize_static(source, target, Samples(port.name, seen), **settings)
            show(f"onnxruntime, {title}", [target])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
