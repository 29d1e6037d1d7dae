"""Size and accuracy of an ImageNet classifier in ncnn int8, on pictures that it was not calibrated on.

Usage: python int8_accuracy.py MODEL

The pictures are crops of the sample photographs that come with scikit-image, which the extra `bench` installs.
"""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

import mconv

CALIBRATION = (
    "astronaut.png", "coffee.png", "motorcycle_left.png", "brick.png", "coins.png", "ihc.png", "grass.png",
    "hubble_deep_field.jpg",
)  # fmt: skip
UNSEEN = ("chelsea.png", "rocket.jpg", "camera.png", "retina.jpg", "gravel.png", "moon.png")
IMAGENET = {"mean": (123.675, 116.28, 103.53), "scale": (58.395, 57.12, 57.375)}


def write_crops(folder: Path, names: tuple[str, ...], count: int) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for name in names:
        image = Image.open(str(files("skimage") / "data" / name))
        for number in range(count):
            side = int(min(image.size) * (rng.uniform(0.5, 0.9) if number else 1))
            left, top = (rng.integers(0, size - side + 1) for size in image.size)
            image.crop((left, top, left + side, top + side)).save(folder / f"{name}.{number}.png")
    return folder


def main(source: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seen, unseen = write_crops(folder / "seen", CALIBRATION, 8), write_crops(folder / "unseen", UNSEEN, 4)
        exact = mconv.convert(source, folder / "fp32.param", precision="fp32", check=False)
        rounded = mconv.convert(
            source, folder / "int8.param", precision="int8", calibrate=seen, inputs=unseen, **IMAGENET
        )
        share = rounded.files[1].stat().st_size / exact.files[1].stat().st_size
    output = rounded.check.outputs[0]
    print(*rounded.notes, sep="\n")
    accuracy = f"minimum cosine {output.cosine:.4f}, {output.ranking}"
    print(f"{share:.1%} of fp32; on {rounded.check.samples} pictures, {accuracy}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
