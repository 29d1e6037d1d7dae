"""ncnn, in light mode as applications use it, which also shows a missing Split."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from mconv.checker.inputs.noise import noise_inputs
from mconv.checker.runtimes import memory
from mconv.checker.runtimes.ncnn_custom import register_custom_layers
from mconv.checker.runtimes.runner import InnerTensor, MissingDevice, NothingToChange, Refused, Runner
from mconv.checker.specs import DEFAULTS, FP16_STORAGE, TIMED, UNPACKED, Case, ModelFile
from mconv.files import recognition, repair
from mconv.results.conversions import Port
from mconv.support import text

_LOSSY_OPTIONS = (
    "use_vulkan_compute", "use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage",
    "use_bf16_packed",
)  # fmt: skip


class NcnnRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        self.net = ncnn.Net()
        device = model.device.name if model.device else None
        if device == "arm" and not ncnn.cpu_support_arm_asimdhp():
            raise MissingDevice(f"this {platform.machine()} CPU is no ARM with fp16; --device-python names an emulator")
        if device:
            self.net.opt.use_vulkan_compute = device == "vulkan"
            if model.configuration == FP16_STORAGE:
                self.net.opt.use_fp16_arithmetic = False
        elif model.configuration == TIMED:
            self.net.opt.num_threads = 1
        else:
            for option in _LOSSY_OPTIONS:
                if hasattr(self.net.opt, option):
                    setattr(self.net.opt, option, False)
            self.net.opt.use_winograd_convolution = model.configuration == DEFAULTS
            self.net.opt.num_threads = 1 if model.is_small else self.net.opt.num_threads
        data, graph, weights = model.path.read_bytes(), scratch / "model.param", model.weights
        self.is_binary = recognition.is_binary_param(data)
        if model.may_repair and not self.is_binary:
            data = text.encode(repair.repair_param(model.path, data).text)
        if model.configuration == UNPACKED:
            if not re.search(rb"^ConvolutionDepthWise\s.*\s8=[1-9]", data, re.MULTILINE):
                raise NothingToChange("it has no int8 depthwise layer")
            self.net.opt.use_packing_layout = False
        graph.write_bytes(data)
        register_custom_layers(self.net, b"" if self.is_binary else data)
        if not weights.exists():
            weights = scratch / "empty.bin"
            weights.touch()
        if self.net.load_param_bin(str(graph)) if self.is_binary else self.net.load_param(str(graph)):
            raise Refused("the graph does not load")
        if device == "vulkan" and not self.net.opt.use_vulkan_compute:  # ncnn turns it off in silence
            raise MissingDevice("ncnn finds no Vulkan device")
        memory.forget_failed_allocations()
        if self.net.load_model(str(weights)):
            raise _failure("the weights do not load")
        memory.keep_freed_blocks()

    def ports(self) -> tuple[list[Port], list[Port]]:
        names = (
            (self.net.input_indexes(), self.net.output_indexes())
            if self.is_binary
            else (self.net.input_names(), self.net.output_names())
        )
        inputs, outputs = ([Port(str(name), None, "float32") for name in side] for side in names)
        return inputs, outputs

    def run(self, sequences: Sequence[Sequence[Case]]) -> list[Case]:
        """ncnn has no batch axis, so a batch runs one sample at a time, as it would in an application."""
        results = []
        for sequence in sequences:
            is_batched = self.batched(sequence[0])
            if not any(is_batched):
                results += super().run([sequence])
                continue
            samples = [
                [[array[at : at + 1] if cut else array for array, cut in zip(case, is_batched)] for case in sequence]
                for at in range(len(sequence[0][is_batched.index(True)]))
            ]
            runs = [Runner.run(self, [sample]) for sample in samples]
            results += [[np.stack(parts) for parts in zip(*step)] for step in zip(*runs)]
        return results

    def batched(self, case: Case) -> list[bool]:
        return [
            self.model.has_batch_axis and array.ndim == len(port.shape or ()) + 1 and len(array) > 1
            for array, port in zip(case, self.model.all_inputs)
        ]

    def feed(self, inputs: Case) -> dict[str, Any]:
        """Arrays, and the Mats of caches. An empty cache stays unset."""
        pairs = zip(self.model.all_inputs, inputs)
        fed = {port.name: held for port, held in pairs if isinstance(held, ncnn.Mat) or held.size}
        return fed | noise_inputs(self.model.noise, [held for held in inputs if isinstance(held, np.ndarray)])

    def _fed_extractor(self, inputs: Case, is_light: bool) -> Any:
        key, extractor = int if self.is_binary else str, self.net.create_extractor()
        extractor.set_light_mode(is_light)
        for name, array in self.feed(inputs).items():
            if extractor.input(key(name), array if isinstance(array, ncnn.Mat) else ncnn.Mat(array).clone()):
                raise Refused(f'it has no blob "{name}"')
        return extractor

    def inner_tensors(self, inputs: Case) -> Iterator[InnerTensor]:
        extractor, layers = self._fed_extractor(inputs, is_light=not self.model.is_cut), self.net.layers()
        names = [str(at) if self.is_binary else blob.name for at, blob in enumerate(self.net.blobs())]
        fed = {port.name: array for port, array in zip(self.model.all_inputs, inputs)}
        wanted, needed = set(self.model.all_outputs), []
        caches = {state.output for state in self.model.state if state.is_opaque}
        for number, layer in reversed(list(enumerate(layers))):
            if any(names[top] in wanted and names[top] not in fed for top in layer.tops):
                needed.append((number, layer))
                wanted.update(names[bottom] for bottom in layer.bottoms)
        yield from (InnerTensor(name, [name], name, "Input", [], array) for name, array in fed.items())
        varying = set(fed)
        for number, layer in reversed(needed):
            sources = [names[bottom] for bottom in layer.bottoms]
            if varying.isdisjoint(sources):
                continue
            for top in (top for top in layer.tops if names[top] not in caches):
                code, mat = extractor.extract(top)
                if not code and not mat.empty():
                    varying.add(names[top])
                    yield InnerTensor(
                        names[top], [names[top]], layer.name or f"layer{number}", layer.type, sources, np.array(mat)
                    )

    def infer(self, inputs: Case) -> Case:
        # Light mode frees a blob after its use, and a cut may ask for it afterwards.
        key, extractor = int if self.is_binary else str, self._fed_extractor(inputs, not self.model.is_cut)
        outputs = []
        are_opaque = [False] * len(self.model.outputs) + [state.is_opaque for state in self.model.state]
        for name, is_opaque in zip(self.model.all_outputs, are_opaque):
            memory.forget_failed_allocations()
            code, mat = extractor.extract(key(name), type=int(is_opaque))  # 1 leaves it as it is
            if code:
                raise _failure(f'computing "{name}" fails with {code}')
            if mat.empty() and memory.has_allocation_failed():
                raise MemoryError
            if is_opaque:
                outputs.append(mat)
            else:
                outputs.append(np.zeros(0, "float32") if mat.empty() else np.array(mat))
        return outputs


def _failure(message: str) -> Exception:
    return MemoryError() if memory.has_allocation_failed() else Refused(message)


load = NcnnRunner
