"""From a seed to a model file, with the inputs to run it on."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import openvino
from onnx.reference import ReferenceEvaluator

import mconv
from helpers.ir_models import parameter
from helpers.ncnn_models import with_weights
from mconv.converters.dispatch import open_reader, read_graph
from mconv.converters.profile import Profile
from mconv.converters.registry import FORMATS
from mconv.support.selection import Selection
from random_graphs import layer_steps, math_steps, shape_steps  # noqa: F401 (they register their steps)
from random_graphs.draft import Draft, Invalid
from random_graphs.inputs import Input, random_cases
from random_graphs.ncnn_layers import random_layer
from random_graphs.near_misses import RULES, near_miss
from random_graphs.openvino_layers import random_op
from random_graphs.runtimes import ncnn_model, onnxruntime_model, openvino_model, openvino_reference, save_as_ir
from random_graphs.steps import grow

_FIXED_SIZES = (1, 2, 3, 4, 4, 5, 6, 8, 8, 9, 12)


@dataclass
class Source:
    """`run` is the model in its own runtime, and each of `others` loads it in a second reference."""

    path: Path
    inputs: list[Input]
    cases: list
    run: Callable
    others: list[Callable]
    # The same computation as ONNX, in which rounding errors are tried out. The inputs of an ncnn model's have a batch.
    twin: Callable
    options: dict = field(default_factory=dict)


def make_source(seed, folder):
    rng = random.Random(seed)
    kind = rng.choices(["onnx", "ir", "ir ops", "ncnn"], [12, 3, 2, 3])[0]
    while True:
        try:
            if kind == "ncnn":
                return _ncnn_source(rng, folder)
            if kind == "ir ops":
                return _ir_ops_source(rng, folder)
            source = _onnx_source(rng, folder)
            return _ir_source(source) if kind == "ir" else source
        except Invalid:
            continue


def _random_shape(rng):
    rank, dynamic = rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5]), rng.choice([0, 0.5, 0.9])
    sizes = _FIXED_SIZES[: 7 if rank == 5 else None]
    shape = [name if rng.random() < dynamic else rng.choice(sizes) for name in "NCDHW"[-rank:]]
    if rank > 2:
        shape[:2] = rng.choice([1, 1, 1, 1, 2, "N"]), rng.choice([1, 2, 3, 4, 4, 8, 16 if rank < 5 else 2, shape[1]])
    return tuple(shape)


def _onnx_source(rng, folder):
    if rng.random() < 0.35:
        d, outputs = near_miss(rng, folder, rng.choice(RULES))
        count = rng.choice([0, 0, 1, 2])
        grow(d, count)
        outputs = [*outputs[bool(count) :], d.results[-1].name]
    else:
        inputs = [Input("x", _random_shape(rng))]
        if rng.random() < 0.25:
            inputs.insert(0, Input("z", tuple(size if rng.random() < 0.8 else 1 for size in inputs[0].shape)))
        if rng.random() < 0.08:
            inputs.insert(
                0, Input("ids", inputs[-1].shape[-2:], rng.choice(["int32", "int64"]), rng.choice([0, -3]), 5)
            )
        d = Draft(rng, inputs, random_cases(rng, inputs), rng.choice([13, 17, 17, 18, 19, 21]))
        grow(d, rng.randint(1, 6))
        made = [each.name for each in d.results[len(inputs) :]]
        outputs = [name for name in made if name == made[-1] or rng.random() < 0.2]
    model, path = d.model(list(dict.fromkeys(outputs))), folder / "source.onnx"
    names = [each.name for each in model.graph.input]
    if not names or not model.graph.node:
        raise Invalid
    onnx.save(model, path)
    cases = [[arrays[name] for name in names] for arrays in d.cases.values()]
    try:
        run = onnxruntime_model(path, optimize=True)
        run(cases[0])
    except Exception:  # its shape inference may object to what its kernels take
        raise Invalid from None

    def by_definition():
        evaluator = ReferenceEvaluator(model)
        return lambda arrays: evaluator.run(None, dict(zip(names, arrays)))

    inputs = [each for each in d.inputs if each.name in names]
    return Source(path, inputs, cases, run, [by_definition, lambda: openvino_model(path)], lambda: model)


def _ir_source(source):
    path = source.path.with_suffix(".xml")
    try:
        save_as_ir(source.path, path)
        run = openvino_model(path, LP_TRANSFORMS_MODE="NO")
        run(source.cases[0])
    except Exception:
        raise Invalid from None
    return Source(path, source.inputs, source.cases, run, [lambda: source.run], source.twin)


def _ir_ops_source(rng, folder):
    inputs, path = [Input("x", _random_shape(rng))], folder / "source.xml"
    cases = random_cases(rng, inputs)
    x = parameter([size if isinstance(size, int) else -1 for size in inputs[0].shape], name="x")
    y, shape = x.output(0), cases[0][0].shape
    for _ in range(rng.randint(1, 3)):
        try:
            y = random_op(rng, y, shape)
            model = openvino.Model([y], [x])
            shapes = [_result_shape(model, case[0].shape) for case in cases]
        except RuntimeError:
            raise Invalid from None
        if not (shape := shapes[0]):
            raise Invalid
    cases = [case for case, fits in zip(cases, shapes) if fits]
    openvino.save_model(model, path, compress_to_fp16=False)
    try:
        run = openvino_model(path)
    except RuntimeError:
        raise Invalid from None
    return Source(path, inputs, cases, run, [lambda: openvino_reference(path)], lambda: _as_onnx(path))


def _result_shape(model, shape):
    """The shape of the result, or None if an input of this shape does not fit or leaves a tensor empty."""
    fixed = model.clone()
    try:
        fixed.reshape(list(shape))
    except RuntimeError:
        return None
    results = [node.get_output_shape(0) for node in fixed.get_ordered_ops() if node.get_type_name() != "Constant"]
    return tuple(results[-1]) if all(all(each) for each in results) else None


def _as_onnx(path, **options):
    return onnx.load(mconv.convert(path, path.with_name("twin.onnx"), check=False, **options).files[0])


def _ncnn_source(rng, folder):
    shape = [size if isinstance(size, int) else rng.choice(_FIXED_SIZES) for size in _random_shape(rng)][-3:]
    shape = [rng.choice([2, 3, 4, 8]), *shape][rng.choice([0, 1, 1, 1]) :]
    dynamic = [f"S{at}" if at and rng.random() < 0.4 else size for at, size in enumerate(shape)]
    inputs = [Input("x", tuple(dynamic))]
    cases = random_cases(rng, inputs, {f"S{at}": size for at, size in enumerate(shape)})
    lines, blob, y = ["Input x 0 1 x"], "x", cases[0][0]
    for at in range(rng.randint(1, 4)):
        text, uses = random_layer(rng, y.shape)
        (kind, _, params), taken = text.partition(" "), [blob]
        if uses == 2:
            taken = [f"a{at}", f"c{at}"]
            lines += [f"Split s{at} 1 2 {blob} a{at} b{at}", f"TanH h{at} 1 1 b{at} c{at}"]
        blob = f"t{at}"
        lines.append(f"{kind} {blob} {uses} 1 {' '.join(taken)} {blob} {params}".strip())
        path = _fitting(folder, lines, cases[0][0].shape)
        try:
            y = ncnn_model(path, ["x"], [blob])(cases[0])[0]
        except RuntimeError:
            raise Invalid from None
    blobs = ncnn_model(path, ["x"], [f"t{each}" for each in range(at + 1)])
    limit = 88 if any(line.startswith("Reduction") and " 0=10 " in line for line in lines) else np.inf  # of LogSumExp
    cases = [case for case in cases if _fits(path, case[0].shape) and _stays_below(limit, blobs, case)]

    options = {"input_shapes": {"x": (1, *dynamic)}}
    run, unpacked = ncnn_model(path, ["x"], [blob]), lambda: ncnn_model(path, ["x"], [blob], packing=False)
    return Source(path, inputs, cases, run, [unpacked], lambda: _as_onnx(path, **options), options)


def _stays_below(limit, run, case):
    """What ncnn's layers make of a NaN, or of an overflow inside them, is an accident of their kernels."""
    try:
        return all((blob <= limit).all() for blob in [*case, *run(case)])
    except RuntimeError:
        return False


def _fitting(folder, lines, shape):
    try:
        path = with_weights(folder, lines, "source")
    except mconv.MconvError:
        raise Invalid from None
    if not _fits(path, shape):
        raise Invalid
    return path


def _fits(path, shape):
    """ncnn checks few shapes, and reads or writes beyond a blob where they do not fit."""
    try:
        read_graph(open_reader(path, FORMATS["ncnn"], Selection(shapes={"x": (1, *shape)})), Profile("onnx"))
    except mconv.ModelError:
        return False
    return True
