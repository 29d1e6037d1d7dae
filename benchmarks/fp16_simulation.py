"""How well the simulation of fp16 predicts ARM and Vulkan: `fp16_simulation.py ARM_PYTHON LOW..HIGH:MODEL.param ...`.

Each ncnn file must state its input sizes, as mconv's own do. It gets one generated input in its range. Each layer
runs alone on each device, and then the whole model does. The table has the simulated error over the greater of the
two measured ones, each as a root mean square. Above 1 is the safe side.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import mconv
from mconv.checker.inputs.generated import pattern
from mconv.checker.runtimes.process import Worker
from mconv.checker.runtimes.runner import open_runner
from mconv.checker.specs import DEFAULTS, TIME_LIMIT_S, Device, InputSpec, ModelFile
from mconv.phones.jobs import port_blobs
from mconv.phones.layers import layer_specs
from mconv.phones.measuring import Measurements
from mconv.phones.replay import Replay
from mconv.phones.scenes import as_scene
from mconv.phones.specs import Mode

WHOLE = "Whole models, at their outputs"
MIN_LAYERS = 8  # of a kind, for a row


def size(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors, dtype="float64").mean()))


def add_ratios(ratios: dict[str, list[float]], argument: str, devices: list[Device], folder: Path) -> None:
    ends, _, name = argument.partition(":")
    (low, high), path, rng = map(float, ends.split("..")), Path(name), np.random.default_rng(0)
    found = mconv.inspect(path)
    ports, outputs = found.inputs, [port.name for port in found.outputs]
    model = ModelFile("ncnn", path, path.with_suffix(".bin"), ports, outputs, configuration=DEFAULTS)
    specs = [InputSpec(port.name, found.flops_shapes[port.name], port.dtype) for port in ports]
    case = [as_scene(spec, low + (high - low) * pattern(spec.shape, rng), rng) for spec in specs]
    runner, layers = open_runner(model, folder), layer_specs(model)
    replay = Replay(runner.net, layers, *port_blobs(runner, [case]))
    replay.survey()
    Measurements(runner.net, folder).save_exact(replay.fed, replay.outputs)
    exact, measured = replay.run({}, replay.outputs), defaultdict(float)
    for device in devices:
        with Worker(TIME_LIMIT_S) as worker:
            worker.call(replace(model, device=device), "mconv.phones.jobs:save_errors", folder, Mode.FP16)
            (results,) = worker.call(replace(model, device=device), "run", [[case]])
        errors = {WHOLE: np.concatenate([(got - want).ravel() for got, want in zip(results, exact)])}
        errors |= {
            step: Measurements(runner.net, folder).error(replay.tops[step][0], Mode.FP16) for step in replay.work
        }
        measured |= {key: max(measured[key], size(error)) for key, error in errors.items() if error is not None}
    simulated = replay.run({step: layers[step].mode for step in replay.steps}, replay.outputs)
    errors = np.concatenate([(got - want).ravel() for got, want in zip(simulated, exact)])
    ratios[WHOLE].append(size(errors) / measured[WHOLE])
    print(f"{path}: {ratios[WHOLE][-1]:.2f}", file=sys.stderr)
    kinds = [layer.type for layer in runner.net.layers()]
    for step in (step for step in replay.work if measured[step] and layers[step].mode is not Mode.FP32):
        top = replay.tops[step][0]
        error = replay.run({step: layers[step].mode}, [top])[0] - replay.exact(top)
        ratios[kinds[step] + " by Winograd's method" * bool(layers[step].winograd)].append(size(error) / measured[step])


def main(arm_python: str, *models: str) -> None:
    ratios: dict[str, list[float]] = defaultdict(list)
    for argument in models:
        with tempfile.TemporaryDirectory() as folder:
            add_ratios(ratios, argument, [Device("arm", Path(arm_python)), Device("vulkan")], Path(folder))
    print("| Layers | Count | Least | Lowest tenth | Median | Highest tenth |\n|---|---|---|---|---|---|")
    for kind, found in sorted(ratios.items()):
        if len(found) >= MIN_LAYERS or kind == WHOLE:
            cells = (f"{ratio:.2f}" for ratio in np.quantile(found, [0, 0.1, 0.5, 0.9]))
            print(f"| {' | '.join([kind, str(len(found)), *cells])} |")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
