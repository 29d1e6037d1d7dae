"""IR files: element types, the rules of v10, odd but valid XML, state, and what the written models look like."""

import re
from collections import Counter

import numpy as np
import onnx
import openvino as ov
import pytest
from lxml import etree
from openvino import opset13 as ops
from openvino.passes import ConstantFolding

import mconv
from helpers.ir_models import const, parameter, save, small_net, weights
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run, run_converted, signed, whole
from mconv.converters.onnx import payloads

TARGETS = ["out.onnx", "out.param", "out.xml"]


def assert_converts(source, target, arrays, **options):
    conversion = mconv.convert(source, source.with_name(target), check=False, **options)
    for got, want in zip(run_converted(conversion, arrays), run(source, arrays), strict=True):
        assert_close(got, want)
    return conversion


def layer_counts(conversion):
    return Counter(line.split()[0] for line in conversion.files[0].read_text().splitlines()[2:])


def edit(path, change):
    tree = etree.parse(path)
    change(tree.getroot())
    tree.write(path)


def packed(element_type, shape):
    tensor = ov.Tensor(getattr(ov.Type, element_type), shape)
    raw = tensor.data.view("uint8").reshape(-1)
    raw[:] = whole(raw.size, 0, 256, "uint8") & {"f8e4m3": 0xBF, "f8e5m2": 0xBF, "bf16": 0xBF, "f8e8m0": 0x7F}.get(
        element_type, 0xFF
    )
    return ov.op.Constant(tensor)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "element_type",
    ["u1", "u2", "u4", "i4", "nf4", "f4e2m1", "u8", "i8", "f8e4m3", "f8e5m2", "f8e8m0", "bf16", "i16", "u16"],
)
def test_compressed_weights(element_type, target, tmp_path):
    def dense(x):
        groups = ops.multiply(
            ops.subtract(ops.convert(packed(element_type, [40, 4, 16]), "f32"), const(0.5)), weights(40, 4, 1)
        )
        return ops.matmul(x, ops.reshape(groups, [40, 64], False), False, True)

    source = save(tmp_path / "source.xml", dense, [(3, 64)])
    # The CPU plugin has kernels of its own for some of these, so the reference is OpenVINO's constant folding.
    folded = ov.Core().read_model(source)
    ConstantFolding().run_on_model(folded)
    ov.save_model(folded, tmp_path / "folded.xml", compress_to_fp16=False)
    conversion, x = mconv.convert(source, tmp_path / target, check=False), [signed((3, 64))]
    assert_close(run_converted(conversion, x)[0], run(tmp_path / "folded.xml", x)[0])
    if target == "out.onnx" and element_type not in ("bf16", "i16", "u16"):
        assert max(len(tensor.raw_data) for tensor in onnx.load(conversion.files[0]).graph.initializer) <= (
            1280 if element_type in ("u4", "i4", "nf4", "f4e2m1") else 2560
        )


@pytest.mark.parametrize("target", TARGETS)
def test_precision(target, tmp_path):
    def wide(x):
        return ops.add(ops.convolution(x, weights(32, 32, 3, 3), [1, 1], [0, 0], [0, 0], [1, 1]), const(1e5))

    half = save(tmp_path / "half.xml", wide, [(1, 32, 5, 6)], fp16=True)
    full = save(tmp_path / "full.xml", wide, [(1, 32, 5, 6)])

    def stored(source, precision):
        conversion = mconv.convert(source, tmp_path / target, precision=precision, check=precision == "fp16")
        assert conversion.status == "ok"
        return conversion.files[-1].read_bytes()

    bits = signed((32, 32, 3, 3), 7, -1, 1).astype("float16").tobytes()
    assert bits in stored(half, "keep")
    assert bits in stored(full, "fp16")
    assert len(stored(half, "fp32")) > 2 * len(bits)


@pytest.mark.parametrize("target", TARGETS)
def test_embedded_preprocessing(target, tmp_path):
    preparation = ov.preprocess.PrePostProcessor(
        ov.Core().read_model(save(tmp_path / "plain.xml", small_net, [(1, 3, 8, 10)]))
    )
    preparation.input().tensor().set_element_type(ov.Type.u8).set_layout(
        ov.Layout("NHWC")
    ).set_spatial_dynamic_shape().set_color_format(ov.preprocess.ColorFormat.BGR)
    preparation.input().model().set_layout(ov.Layout("NCHW"))
    steps = (
        preparation.input().preprocess().convert_element_type(ov.Type.f32).convert_color(ov.preprocess.ColorFormat.RGB)
    )
    steps.resize(ov.preprocess.ResizeAlgorithm.RESIZE_LINEAR).mean([120.0, 110.0, 100.0]).scale(58.0)
    ov.save_model(preparation.build(), tmp_path / "source.xml")
    conversion = assert_converts(tmp_path / "source.xml", target, [whole((1, 21, 17, 3), 0, 256, "uint8")])
    assert conversion.inputs[0].shape[-3:] == ("H", "W", 3)


def test_v10_names_by_layer_and_changes_types(tmp_path):
    source = save(
        tmp_path / "source.xml", lambda x: ops.topk(x, 2, 1, "max", "value", "i64", name="top"), [(2, 5)], ["float16"]
    )
    source.write_text(re.sub(r' output_names="\w+"', "", source.read_text()).replace('version="11"', 'version="10"'))
    conversion = mconv.convert(source, to="onnx")
    assert (conversion.status, conversion.inputs[0].dtype) == ("ok", "float32")
    assert [(port.name, port.dtype) for port in conversion.outputs] == [("top.0", "float32"), ("top.1", "int32")]


@pytest.mark.parametrize("target", TARGETS)
def test_order_of_layers_ports_and_spellings(target, tmp_path):
    def scramble(net):
        net.find("layers")[:] = list(net.find("layers"))[::-1]
        subtract = net.find(".//layer[@type='Subtract']")
        subtract.find("input")[:] = list(subtract.find("input"))[::-1]
        net.find(".//layer[@type='ReLU']").set("type", "Relu")
        net.find(".//layer[@type='Convolution']/data").attrib.update(
            {"strides": "1.0,1.0", "output_padding": "0,0", "auto_pad": "EXPLICIT"}
        )
        for dim in net.iterfind(".//layer[@type='Add']//dim"):
            dim.text = "77"
        etree.SubElement(etree.SubElement(net, "meta_data"), "name", value="anything")

    source = save(
        tmp_path / "source.xml", lambda x, unused: ops.subtract(small_net(x), weights(5, 1, 1)), [(1, 3, 9, 12), (2,)]
    )
    edit(source, scramble)
    conversion = assert_converts(source, target, [signed((2,)), signed((1, 3, 9, 12))])
    assert [port.name for port in conversion.inputs] == ["in1", "in0"]


@pytest.mark.parametrize("target", TARGETS)
def test_awkward_names_and_outputs(target, tmp_path):
    def outputs(x):
        first, second, third = ops.relu(x, name="twin"), ops.abs(x, name="twin"), ops.negative(x)
        for node, name in ((first, "n" * 280 + "a" * 20), (second, "n" * 280 + "b" * 20), (third, "a b,c")):
            node.output(0).set_names({name})
        return [first, second, third, third, x, weights(2, 3)]

    conversion = assert_converts(save(tmp_path / "source.xml", outputs, [(2, 5)]), target, [signed((2, 5))])
    assert len({port.name for port in conversion.outputs}) == 6
    assert conversion.outputs[2].name == ("a_b,c" if target == "out.param" else "a b,c")
    assert any("is named" in note for note in conversion.notes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda net: net.find(".//layer[@type='ReLU']").set("version", "extension"),
            r'"relu" \(ReLU-extension\): it is an extension op',
        ),
        (lambda net: net.find(".//layer[@type='ReLU']").set("type", "Multinomial"), "cannot convert this op"),
        (lambda net: net.find(".//layer[@type='Add']/data").set("auto_broadcast", "pdpd"), 'auto_broadcast="pdpd"'),
        (lambda net: net.find(".//layer[@type='Const']/data").set("size", "8"), "its shape needs 864 bytes"),
        (lambda net: net.find(".//layer[@type='Const']/data").set("offset", "99999"), "they run out in layer 1"),
        (lambda net: net.find("edges").remove(net.find("edges")[0]), "no edge leads"),
        (
            lambda net: net.find("edges/edge[@from-layer='0']").attrib.update({"from-layer": "5", "from-port": "1"}),
            "depends on itself",
        ),
    ],
)
def test_refusals(change, words, tmp_path):
    source = save(tmp_path / "source.xml", small_net, [(1, 3, 9, 12)])
    edit(source, change)
    with pytest.raises(mconv.ModelError, match=words):
        mconv.convert(source, to="onnx")


def test_bounded_sizes_are_checked_within_their_bounds(tmp_path):
    x = ops.parameter(ov.PartialShape("[1,3,4..10,..6]"), np.float32)
    ov.save_model(ov.Model([small_net(x)], [x]), tmp_path / "source.xml")
    conversion = mconv.convert(tmp_path / "source.xml", to="ncnn")
    assert (conversion.status, len(conversion.check.input_shapes)) == ("ok", 4)


def stateful(path, initial, update):
    x = parameter((1, 4), name="x")
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = (
        ov.PartialShape([-1 if not len(initial) else 1, 4]),
        ov.Type.f32,
        "memory",
    )
    variable = ov.op.util.Variable(info)
    state = update(ov.opset6.read_value(const(initial), variable), x)
    ov.save_model(
        ov.Model([ops.result(ops.reduce_sum(ops.tanh(state), [0]))], [ov.opset6.assign(state, variable)], [x]),
        path,
        False,
    )
    return path


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("initial", [0, 0.75])
def test_state_becomes_last_inputs_and_outputs(initial, target, tmp_path):
    source = stateful(
        tmp_path / "source.xml", np.full((1, 4), initial, "float32"), lambda state, x: ops.subtract(x, state)
    )
    conversion = mconv.convert(source, tmp_path / target)
    assert (conversion.status, conversion.states) == ("ok", 2 if initial else 1)
    assert ([port.name for port in conversion.inputs[:2]], conversion.outputs[1].name) == (
        ["x", "memory"],
        "memory.next",
    )


def test_the_checker_steps_a_stateful_model(tmp_path):
    zeros = np.zeros((1, 4), "float32")
    mconv.convert(stateful(tmp_path / "other.xml", zeros, lambda state, x: ops.add(x, state)), to="onnx", check=False)
    source = stateful(tmp_path / "source.xml", zeros, lambda state, x: ops.subtract(x, state))
    assert mconv.check(source, tmp_path / "other.onnx").verdict == "different"  # the first step agrees


def test_a_growing_state(tmp_path):
    source = stateful(tmp_path / "source.xml", np.zeros((0, 4), "float32"), lambda state, x: ops.concat([state, x], 0))
    assert mconv.convert(source, to="onnx").status == "ok"
    conversion = mconv.convert(source, to="ncnn")
    assert (conversion.status, conversion.state[0].initial_shape) == ("ok", (1, 4))  # ncnn has no empty tensors


def test_a_group_norm_chain_and_a_convolution_with_bias_and_activation_fuse(tmp_path):
    def block(x):
        y = ops.relu(
            ops.add(ops.convolution(x, weights(8, 3, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1]), weights(1, 8, 1, 1))
        )
        normal = ops.reshape(
            ops.mvn(ops.reshape(y, [0, 4, -1], True), [2], True, 1e-6, "inside_sqrt"), ops.shape_of(y), False
        )
        return ops.add(ops.multiply(normal, weights(1, 8, 1, 1)), weights(8, 1, 1, seed=3))

    conversion = assert_converts(
        save(tmp_path / "source.xml", block, [(1, 3, -1, -1)], fp16=True), "out.param", [signed((1, 3, 5, 7))]
    )
    assert layer_counts(conversion) == {"Input": 1, "Convolution": 1, "GroupNorm": 1}


def transformer(ids, mask):
    def dense(x, seed, outputs=16):
        return ops.add(ops.matmul(x, weights(outputs, 16, seed=seed), False, True), weights(outputs, seed=seed))

    positions = ops.slice(weights(1, 40, 16), [0], ops.gather(ops.shape_of(ids), [1], 0), [1], [1])
    x = ops.add(ops.gather(weights(30, 16), ids, 0), positions)
    x = ops.add(ops.multiply(ops.mvn(x, [-1], True, 1e-5, "inside_sqrt"), weights(16)), weights(16))
    q, k, v = (ops.transpose(ops.reshape(dense(x, seed), [0, 0, 4, 4], True), [0, 2, 1, 3]) for seed in range(3))
    penalty = ops.unsqueeze(ops.select(ops.convert(mask, "boolean"), const(0.0), const(-np.inf)), [1, 2])
    shares = ops.softmax(ops.add(ops.divide(ops.matmul(q, k, False, True), const(2.0)), penalty), -1)
    shares = ops.select(ops.is_nan(shares), const(0.0), shares)
    x = dense(ops.reshape(ops.transpose(ops.matmul(shares, v, False, False), [0, 2, 1, 3]), [0, 0, 16], True), 4)
    x = ops.multiply(ops.multiply(x, ops.add(ops.erf(ops.divide(x, const(2**0.5))), const(1.0))), const(0.5))
    power = ops.reduce_mean(ops.power(x, const(2.0)), [-1], True)
    return ops.multiply(ops.multiply(x, ops.power(ops.add(power, const(1e-6)), const(-0.5))), weights(16, seed=9))


def test_one_converted_transformer_serves_every_length(tmp_path):
    source = save(tmp_path / "source.xml", transformer, [(-1, -1)] * 2, ["int64"] * 2)
    for length, masked in ((7, 2), (33, 5), (4, 4)):
        conversion = assert_converts(
            source, "out.param", [whole((1, length), 0, 30, "int64"), np.int64([np.arange(length) >= masked])]
        )
    assert conversion.inputs[0] == mconv.Port("in0", ("L",), "int32")
    assert {"Embed": 1, "LayerNorm": 1, "SDPA": 1, "Gemm": 4, "GELU": 1, "RMSNorm": 1}.items() <= layer_counts(
        conversion
    ).items()
    assert conversion.oldest_release == 20260113  # for SDPA


def test_rounded_functions_of_positions_need_fixed_sizes_in_ncnn(tmp_path):
    def buckets(x):
        positions = ops.range(const(1), ops.add(ops.gather(ops.shape_of(x), 1, 0), const(1)), const(1), "f32")
        return ops.add(x, ops.floor(ops.multiply(ops.log(positions), const(2.5))))

    source = save(tmp_path / "source.xml", buckets, [(1, -1)])
    with pytest.raises(mconv.ModelError, match="--input-shape"):
        mconv.convert(source, to="ncnn")
    assert mconv.convert(source, to="ncnn", input_shapes="1,40").status == "ok"


def test_fake_quantize_becomes_a_linear_pair_only_where_that_is_exact(tmp_path):
    for low, high, is_pair in ((-12.8, 12.7, True), (0, 6, True), (-0.7, 2.3, False), (-0.5, 25, False)):
        limits = [np.float32(limit) for limit in (low, high) * 2]
        source = save(tmp_path / "source.xml", lambda x, limits=limits: ops.fake_quantize(x, *limits, 256), [(4, 5)])
        ops_used = {
            node.op_type
            for node in onnx.load(assert_converts(source, "out.onnx", [signed((4, 5))]).files[0]).graph.node
        }
        assert (ops_used == {"QuantizeLinear", "DequantizeLinear"}) == is_pair


def test_params_are_written_as_old_releases_read_them(tmp_path):
    source = save(
        tmp_path / "source.xml",
        lambda x: ops.log(ops.clamp(ops.multiply(x, const(5e9)), 1.234567891e-10, np.inf)),
        [(1, 8)],
    )
    text = assert_converts(source, "out.param", [signed((1, 8))]).files[0].read_text()
    assert all(re.fullmatch(r"-?\d+|-?\d\.\d{8}e[-+]\d\d", number) for number in re.findall(r"=(\S+)", text))


def test_large_weights_go_to_an_external_file_and_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(payloads, "LARGEST_FILE", 2000)
    source = save(
        tmp_path / "source.xml",
        lambda x: ops.matmul(ops.matmul(x, weights(30, 40), False, False), weights(40, 50), False, False),
        [(2, 30)],
    )
    conversion = mconv.convert(source, tmp_path / "far" / "big.onnx")
    assert (conversion.status, [path.name for path in conversion.files]) == ("ok", ["big.onnx", "big.onnx.data"])
    assert mconv.convert(conversion.files[0], tmp_path / "back.param").status == "ok"
    conversion.files[1].unlink()
    with pytest.raises(mconv.ModelError, match=r"big\.onnx\.data, which is missing"):
        mconv.convert(conversion.files[0], tmp_path / "back.param")


def test_a_size_that_may_be_negative_on_the_way_is_computed_right_and_read_back(tmp_path):
    """OpenVINO would take L - 5 for 0 or more, and drop the minimum."""
    bounds = {name: np.array([number]) for name, number in {"a": 2, "z": -6, "axis": 1, "step": -1}.items()}
    source = write_model(tmp_path / "source.onnx", {"x": signed((2, 4))}, "y = Slice(x, a, z, axis, step)", **bounds)
    as_ir = mconv.convert(source, tmp_path / "model.xml", input_shapes="2,L", check=False)
    back = mconv.convert(tmp_path / "model.xml", tmp_path / "back.onnx", check=False)
    for x in (signed((2, length)) for length in (0, 1, 4, 7)):
        for conversion in (as_ir, back):
            assert eval(conversion.outputs[0].shape[1], {"L": x.shape[1]}) == x[:, 2:-6:-1].shape[1]
            np.testing.assert_array_equal(run_converted(conversion, [x])[0], x[:, 2:-6:-1])
