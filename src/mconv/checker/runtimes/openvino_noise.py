"""Replaces the random layers of an OpenVINO model with layers that give the check's fixed noise."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino
from openvino import opset13 as op
from openvino import passes

from mconv.checker.inputs import noise
from mconv.checker.specs import Draw


def fix_noise(net: Any, graph: Path, draws: Sequence[Draw]) -> None:
    """`graph` is the file that `net` was read from, which alone knows the order of the layers."""
    layers = ElementTree.parse(graph).iter("layer")
    names = [layer.get("name", "") for layer in layers if layer.get("type", "").lower() == "randomuniform"]
    streams = dict(zip(names, noise.streams([(name, False) for name in names], draws)))

    def replace(matcher: Any) -> bool:
        layer = matcher.get_match_root()
        shape, low, high = layer.input_values()
        count = op.reduce_prod(op.convert(shape, "i32"), np.int32(0))
        places = op.range(np.int32(0), count, np.int32(1), "i32")
        places = op.floor_mod(places, np.int32(noise.PERIOD))
        numbers = op.gather(noise.table(streams[layer.friendly_name], False), places, np.int32(0))
        scaled = op.add(op.multiply(op.convert(numbers, low.get_element_type()), op.subtract(high, low)), low)
        result = op.reshape(scaled, shape, special_zero=False)
        result.friendly_name = layer.friendly_name
        openvino.utils.replace_node(layer, result)
        return True

    manager = passes.Manager()  # it also visits the bodies of loops and branches
    manager.register_pass(passes.MatcherPass(passes.Matcher(passes.WrapType("opset8.RandomUniform"), "noise"), replace))
    manager.run_passes(net)
