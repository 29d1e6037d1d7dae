"""Paddle as a source: each op in all three targets against Paddle, and its files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as f

import mconv
from helpers.commands import json_of, refusal
from helpers.runtimes import assert_close, run_converted, signed
from mconv.converters.paddle.ops import READERS

pytestmark = [pytest.mark.usefixtures("in_own_folder"), pytest.mark.filterwarnings("ignore")]
IMAGE, ROWS = (1, 4, 7, 10), (1, 5, 6)


def weights(*shape):
    return paddle.to_tensor(signed(shape, sum(shape), -1, 1))


def last(x):
    return x.transpose([0, 2, 3, 1])


def resized(mode):
    modes = [{}, {"align_corners": True}, {"align_mode": 1}] if mode == "bilinear" else [{}]
    sizes = {"size": [5, 17]}, {"scale_factor": 2}, {"scale_factor": [1.5, 0.75]}
    return lambda x: [f.interpolate(x, mode=mode, **size, **each) for size in sizes for each in modes]


def with_statistics(norm):
    for at, parameter in enumerate(norm.parameters()):
        parameter.set_value(signed(parameter.shape, at, 0.5, 2))
    return norm


def recurrent(layer):
    return lambda x: paddle.utils.flatten(layer(x))


# Each gives a list of results. A layer's weights go into the file of weights, and `weights` into the program.
CASES = {
    "functions": (ROWS, lambda x: [getattr(paddle, name)(x) for name in ["abs", "ceil", "cos", "erf", "exp", "floor",
        "sign", "sin", "square", "tanh"]]),
    "positive": (ROWS, lambda x: [getattr(paddle, name)(x.abs() + 0.1)
        for name in ["log", "reciprocal", "rsqrt", "sqrt"]]),
    "activations": (ROWS, lambda x: [getattr(f, name)(x * 4) for name in ["relu", "relu6", "sigmoid", "silu", "swish",
        "hardswish", "hardsigmoid", "mish", "gelu"]]),
    "parameters": (ROWS, lambda x: [
        f.leaky_relu(x, 0.3), f.elu(x, 0.7), f.gelu(x, True), f.softplus(x, 2), f.hardtanh(x, -0.5, 1), f.softmax(x, 1),
        f.log_softmax(x), x.clip(-1), x.clip(x.mean(), x.max() / 2), paddle.scale(x, 2, 3, False), x**3,
        f.dropout(x, 0.3, training=False, mode="downscale_in_infer"), paddle.assign(x), (x * 5).cast("int32"),
    ]),
    "arithmetic": (ROWS, lambda x: [
        x + weights(6), x - weights(5, 1), x * weights(6), x / weights(6), paddle.maximum(x, weights(6)),
        paddle.minimum(x, weights(6)), x.abs() ** weights(6), x % weights(6), paddle.add_n([x, x.exp(), x.sin()]),
        (x * 9).cast("int64") // paddle.to_tensor([3, -2, 4, 1, 5, -3]),
    ]),
    "logic": (ROWS, lambda x: [
        x.floor() == 0, x.floor() != 0, x < 1, x.floor() <= 0, x.floor() >= 0, paddle.where(x > 0, x, x.cos()),
        paddle.logical_and(x > 0, x < 1), paddle.logical_or(x > 1, x < 0), paddle.logical_xor(x > 0, x > 1),
        paddle.logical_not(x > 0), (x > 1.5).any(1), (x > -1.5).all(-1),
    ]),
    "reductions": (ROWS, lambda x: [
        x.mean([1, 2]), x.sum(-1, keepdim=True), x.prod(1), x.max(), x.min(2), x.argmax(1), x.argmin(), f.normalize(x),
        *x.topk(3), x.cumsum(1), x.cumsum(),
    ]),
    "convolutions": (IMAGE, lambda x: [
        f.conv2d(x, weights(6, 2, 3, 2), weights(6), [2, 1], [1, 0, 2, 1], [1, 2], 2),
        f.conv2d(last(x), weights(3, 4, 3, 2), stride=2, padding="SAME", data_format="NHWC"),
        f.conv2d(x, weights(4, 1, 3, 3), padding="VALID", groups=4), f.conv3d(x.unsqueeze(1), weights(2, 1, 2, 3, 2)),
        f.conv2d_transpose(x, weights(4, 3, 3, 4), stride=[2, 3], padding=[1, 0], output_padding=1),
        f.conv2d_transpose(x, weights(4, 1, 3, 3), stride=2, groups=4, output_size=[16, 21]),
    ]),
    "pools": (IMAGE, lambda x: [
        f.max_pool2d(x, [3, 2], 2, [1, 0]), f.max_pool2d(x, 2, ceil_mode=True), f.avg_pool2d(x, 3, 2, 1),
        f.avg_pool2d(x, 3, 2, 1, exclusive=False), f.avg_pool2d(x, 3, 2, 1, True, False), f.avg_pool2d(x, 3, 2, "SAME"),
        f.adaptive_avg_pool2d(x, [3, 5]), f.adaptive_max_pool2d(x, [1, 4]),
        f.avg_pool2d(last(x), 2, data_format="NHWC"),
    ]),
    "norms": (IMAGE, [nn.BatchNorm2D(4), nn.LayerNorm([7, 10]), nn.GroupNorm(2, 4), nn.InstanceNorm2D(4), nn.PReLU(4),
        nn.PReLU()]),
    "products": (ROWS, lambda x: [
        paddle.matmul(x, x, transpose_x=True), paddle.bmm(x, weights(1, 6, 2)), f.linear(x, weights(6, 3), weights(3)),
        f.embedding((x + 2).cast("int64"), weights(4, 3), padding_idx=1),
    ]),
    "nearest": (IMAGE, resized("nearest")),
    "bilinear": (IMAGE, resized("bilinear")),
    "bicubic": (IMAGE, resized("bicubic")),
    "sampling": (IMAGE, lambda x: [
        f.pixel_shuffle(x, 2), f.pixel_unshuffle(x[:, :, 1:], 2), f.grid_sample(x, weights(1, 3, 5, 2) * 1.2),
    ]),
    "shapes": (IMAGE, lambda x: [
        x.reshape([0, -1, 5]), x.flatten(1, 2), x.unsqueeze([2, -1]).squeeze([2]), paddle.concat([x, x * 2], -1),
        paddle.stack([x[0], x[0] * 2], 1), *x.split([1, -1], 2), *x.chunk(2, 1), *x[:, :2].unbind(1),
        *paddle.unstack(x[:, 1:3], 1), x[:, -1, 2:-1], x[:, :, ::3, 7:1:-2], x[:, :1].expand([-1, 3, -1, -1]),
        x[:, :, :1].expand_as(x), x.tile([2, 1]), x.flip([1, 3]), paddle.full_like(x, 2) * x,
        paddle.full(paddle.shape(x), 3.0) + x, paddle.arange(10, dtype="float32") * x,
    ]),
    "picks": (IMAGE, lambda x: [
        f.pad(x, [0, 0, 0, 1, 2, 0, 1, 3], value=-2), *(f.pad(x, [1, 2, 3, 0], mode)
            for mode in ("reflect", "replicate")),
        x.gather(paddle.to_tensor([3, 0]), 2), x.index_select(paddle.to_tensor([1, 1]), 1),
        x.gather_nd(paddle.to_tensor([[0, 2], [0, 1]])), x.take_along_axis(x.argmax(1, True), 1, False),
    ]),
    "recurrent": (ROWS, [nn.LSTM(6, 4, 2, "bidirect"), nn.GRU(6, 3)]),
}  # fmt: skip


class Net(nn.Layer):
    def __init__(self, compute):
        super().__init__()
        self.parts = nn.LayerList([*map(with_statistics, compute)] if isinstance(compute, list) else [])
        self.compute = None if self.parts else compute
        self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        x = x * self.gain
        return self.compute(x) if self.compute else paddle.utils.flatten([part(x) for part in self.parts])


def saved(compute, shape, name="model"):
    net = Net(compute)
    net.eval()
    paddle.jit.save(net, name, [paddle.static.InputSpec(shape, name="x")])
    return net, Path(f"{name}.json")


@pytest.mark.parametrize("case", CASES)
def test_the_ops_compute_what_paddle_does(case):
    shape, compute = CASES[case]
    (net, source), x = saved(compute, shape), signed(shape)
    wanted = [each.numpy() for each in net(paddle.to_tensor(x))]
    for name in ("b.onnx", "c.xml", "d.param"):
        conversion = mconv.convert(source, name, check=False)
        for at, (got, want) in enumerate(zip(run_converted(conversion, [x]), wanted, strict=True)):
            print(name, at)
            assert_close(got, want)


def test_every_op_has_a_case():
    seen = {
        layer.type.rstrip("_")
        for shape, compute in CASES.values()
        for layer in mconv.inspect(saved(compute, shape)[1]).layers
    }
    assert READERS.keys() - seen == {"pow", "shape"}  # the older form has these


def rows(x):
    return paddle.pow(x, 3.0).reshape([0, 4 * paddle.shape(x)[2], -1])


def small_net(name="model"):
    layers = nn.Sequential(nn.Conv2D(3, 8, 3, 2, 1), nn.BatchNorm2D(8), nn.Hardswish(), nn.Conv2D(8, 4, 1), Net(rows))
    layers.eval()
    paddle.jit.save(layers, name, [paddle.static.InputSpec([None, 3, None, None], name="x")])
    return layers


def old_net(folder):
    """Paddle 3 writes the older form only in a process that starts with this flag."""
    code = f"import test_paddle; test_paddle.small_net({str(folder / 'model')!r})"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"FLAGS_enable_pir_api": "0", "PYTHONPATH": paths}, check=True
    )
    return folder / "model.pdmodel"


@pytest.mark.parametrize("is_old", [False, True])
def test_both_forms_are_checked_whole_and_in_parts(is_old, tmp_path):
    old_net(tmp_path / "in") if is_old else small_net("in/model")
    report = json_of("paddle2ncnn in")
    assert (report["status"], report["files"][0], report["inputs"][0]["shape"]) == (
        "ok",
        "in/model.param",
        [3, "H", "W"],
    )
    source = next(Path("in").glob("*.pdmodel" if is_old else "*.json"))
    assert mconv.check(source, "in/model.param").verdict == "equivalent"
    (inner,) = (layer.name for layer in mconv.inspect(source).layers if layer.type == "hardswish")
    assert mconv.convert(source, "head.onnx", output_tensors=[inner]).status == "ok"
    assert mconv.convert(source, "tail.xml", input_tensors=[inner]).status == "ok"


def test_the_check_tells_another_models_weights():
    small_net("a"), small_net("b")
    assert mconv.check("a.json", mconv.convert("b.json", "b.onnx").files[0]).verdict == "different"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_program_from_an_editor_converts_alike(encoding):
    small_net()
    want = mconv.convert("model.json", "a.onnx", check=False).files[0].read_bytes()
    pretty = json.dumps(dict(reversed(json.loads(Path("model.json").read_text()).items())), indent=2)
    Path("model.json").write_text(pretty, encoding, newline="\r\n")
    assert mconv.convert("model.json", "b.onnx").files[0].read_bytes() == want


def test_damaged_files_get_a_clear_error(as_users_run_it, tmp_path):
    small_net()
    for source, name, words in [
        ("model.json", "model.json", "cut off or damaged"),
        ("model.json", "model.pdiparams", "cut off or belongs to another model"),
        (old := old_net(tmp_path / "old"), old, "cut off"),
    ]:
        whole = Path(name).read_bytes()
        Path(name).write_bytes(whole[: len(whole) // 2])
        assert words in refusal(f"convert {source} b.onnx")
        Path(name).write_bytes(whole)
    assert "name model.json" in refusal("convert model.pdiparams b.onnx")
    Path("model.pdiparams").unlink()
    assert "model.pdiparams are missing" in refusal("convert model.json b.onnx")
    assert json_of("inspect model.json")["inputs"][0]["name"] == "x"


def test_an_unknown_op_is_refused_with_a_cut():
    saved(lambda x: [paddle.lgamma(x.exp())], ROWS)
    message = refusal("convert model.json b.onnx")
    assert "(lgamma): mconv cannot convert this op" in message and "--output-tensor exp." in message


def test_a_batch_takes_only_the_json_that_has_weights():
    small_net("models/net")
    Path("models/labels.json").write_text("[]")
    assert [item.name for item in mconv.batch("models", to="onnx", out="out").models if item.status == "ok"] == [
        "net.json"
    ]
    assert np.isfinite(mconv.inspect("out/net.onnx").flops)
