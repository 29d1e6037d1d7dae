"""The common recipes of preprocessing, for RGB pixels from 0 to 255. `mconv --help` imports this module."""

from __future__ import annotations

from typing import NamedTuple


class Preset(NamedTuple):
    """`mean` and `scale` are in the order of the channels after any reversing."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    reverse: bool = False


PRESETS = {
    # torchvision's 0.485, 0.456, 0.406 and 0.229, 0.224, 0.225, times 255.
    "imagenet": Preset((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0..1": Preset((0.0,), (255.0,)),
    "-1..1": Preset((127.5,), (127.5,)),
    "caffe": Preset((103.939, 116.779, 123.68), (1.0,), reverse=True),
}
