"""ncnn, in light mode as applications use it, which also shows a missing Split."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import ncnn
from mconv import text
from mconv.checker.plan import Case, ModelFile
from mconv.checker.runners import Refused, Runner
from mconv.checker.runners.ncnn_custom import register_custom_layers
from mconv.results import Port

_LOSSY_OPTIONS = (
    "use_vulkan_compute", "use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage",
    "use_bf16_packed", "use_winograd_convolution",
)  # fmt: skip


class NcnnRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        self.net = ncnn.Net()
        for option in _LOSSY_OPTIONS:
            if hasattr(self.net.opt, option):
                setattr(self.net.opt, option, False)
        data, graph, weights = model.path.read_bytes(), scratch / "model.param", model.weights
        self.is_binary = text.is_binary_param(data)
        graph.write_bytes(data if self.is_binary else text.encode(text.mend_param(model.path, data).text))
        register_custom_layers(self.net, b"" if self.is_binary else graph.read_bytes())
        if not weights.exists():
            weights = scratch / "empty.bin"
            weights.touch()
        if self.net.load_param_bin(str(graph)) if self.is_binary else self.net.load_param(str(graph)):
            raise Refused("the graph does not load")
        if self.net.load_model(str(weights)):
            raise Refused("the weights do not load")

    def ports(self) -> tuple[list[Port], list[Port]]:
        names = (
            (self.net.input_indexes(), self.net.output_indexes())
            if self.is_binary
            else (self.net.input_names(), self.net.output_names())
        )
        inputs, outputs = ([Port(str(name), None, "float32") for name in side] for side in names)
        return inputs, outputs

    def infer(self, inputs: Case) -> Case:
        key = int if self.is_binary else str
        extractor = self.net.create_extractor()
        # Light mode frees a blob after its use, and a cut may ask for it afterwards.
        extractor.set_light_mode(not self.model.is_cut)
        for port, array in zip(self.model.inputs, inputs):
            if array.size and extractor.input(key(port.name), ncnn.Mat(array).clone()):  # an empty cache stays unset
                raise Refused(f'it has no blob "{port.name}"')
        outputs = []
        for name in self.model.outputs:
            code, mat = extractor.extract(key(name))
            if code:
                raise Refused(f'computing "{name}" fails with {code}')
            outputs.append(np.zeros(0, "float32") if mat.empty() else np.array(mat))
        return outputs


load = NcnnRunner
