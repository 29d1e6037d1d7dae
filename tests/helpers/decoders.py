"""Tiny decoders in the forms that optimum exports, and a loop that generates with any of them in its own runtime."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import ncnn
import numpy as np
import onnx
import onnxruntime
import openvino
from onnx import helper, numpy_helper
from openvino import opset13

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, LAYERS, POSITIONS = 2100, 64, 4, 16, 2, 40
GROUP, WINDOW = 32, 24


@dataclass(frozen=True)
class Decoder:
    """`family` is "llama" (rotary, shared heads), "gpt2" (learned positions), "capped" or "speech".

    "capped" limits its scores, so its attention is no single op. "speech" has neither mask nor positions, and
    attends to an encoder's output. `weights` are "float", "int8" or "int4". A `fault` makes it another model.
    """

    family: str = "llama"
    weights: str = "float"
    fault: str = ""
    # The layers that see only the last WINDOW tokens, and keep no more of them.
    sliding: tuple[int, ...] = ()
    # As older exports of "speech" are: the heads are merged with the batch, and the positions are a slice of a table.
    is_legacy: bool = False

    @property
    def shared_heads(self):
        return 2 if self.family in ("llama", "capped") else HEADS

    def onnx(self, path):
        """With ports for past and present."""
        onnx.save(_Builder(self).model(), path)
        return Path(path)

    def ir(self, path):
        """With hidden state and `beam_idx`, and with sizes that have no names."""
        model = openvino.Core().read_model(_Builder(self).model().SerializeToString())
        beams = opset13.parameter([-1], np.int32, name="beam_idx")
        beams.output(0).set_names({"beam_idx"})
        batch = opset13.gather(opset13.shape_of(model.input("input_ids")), [0], 0)
        shape = opset13.concat([batch, opset13.constant(np.array([self.shared_heads, 0, HEAD_SIZE]))], 0)
        sinks = []

        def hide(name, port, initial, following=None):
            users = port.get_target_inputs()
            info = openvino.op.util.VariableInfo()
            info.data_shape, info.data_type, info.variable_id = port.get_partial_shape(), openvino.Type.f32, name
            variable = openvino.op.util.Variable(info)
            state = opset13.read_value(initial, variable)
            for user in users:
                user.replace_source_output((opset13.gather(state, beams, 0) if following else state).output(0))
            sinks.append(opset13.assign(following.get_node() if following else state, variable))

        for port in (port for port in model.inputs if "past" in port.any_name):
            present = model.output(port.any_name.replace("past_key_values", "present")).get_node().input_value(0)
            hide(port.any_name, port, opset13.broadcast(np.float32(0), shape), present)
        for node in model.get_ordered_ops():
            if node.friendly_name.startswith("heard"):
                hide(node.friendly_name, node.output(0), node)
        inputs = [port.get_node() for port in model.inputs if "past" not in port.any_name]
        openvino.save_model(openvino.Model(model.get_results()[:1], sinks, [*inputs, beams]), path, False)
        return Path(path)


class _Builder:
    def __init__(self, decoder):
        self.decoder, self.family = decoder, decoder.family
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)

    def const(self, content):
        array = np.asarray(content)
        array = array.astype("float32") if array.dtype == float else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind, *inputs, name=None, **attributes):
        name = name or f"t{len(self.nodes)}"
        names = [each if isinstance(each, str) else self.const(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def matrix(self, rows, columns, form=None):
        """Compressed ones are asymmetric: int8 by rows, and int4 by groups."""
        form = form or self.decoder.weights
        if form == "float":
            return self.const(self.rng.standard_normal((rows, columns)) * columns**-0.5)
        top, shape, dtype = (255, (rows, columns), "uint8")
        if form == "int4":
            top, shape, dtype = 15, (rows, columns // GROUP, GROUP), ml_dtypes.uint4
        values = self.rng.standard_normal(shape) * columns**-0.5
        low, high = values.min(-1, keepdims=True), values.max(-1, keepdims=True)
        scales = ((high - low) / top).astype("float32")
        zeros = np.round(-low / scales)
        levels = np.clip(np.round(values / scales) + zeros, 0, top)
        floats = [
            self.op("Cast", each.astype("uint8").astype(dtype), to=onnx.TensorProto.FLOAT) for each in (levels, zeros)
        ]
        product = self.op("Mul", self.op("Sub", *floats), scales)
        return self.op("Reshape", product, [rows, columns]) if form == "int4" else product

    def dense(self, x, outputs, inputs=WIDTH):
        y = self.op("MatMul", x, self.op("Transpose", self.matrix(outputs, inputs)))
        return y if self.family == "llama" else self.op("Add", y, self.rng.standard_normal(outputs) * 0.3)

    def norm(self, x):
        scale = self.rng.uniform(0.5, 1.5, WIDTH)
        if self.family in ("gpt2", "speech"):
            return self.op("LayerNormalization", x, scale, self.rng.standard_normal(WIDTH) * 0.1)
        power = self.op("Add", self.op("ReduceMean", self.op("Pow", x, 2.0), [-1]), 1e-5)
        return self.op("Mul", scale, self.op("Mul", x, self.op("Div", 1.0, self.op("Sqrt", power))))

    def heads(self, x, count, name=None):
        split = self.op("Reshape", self.dense(x, count * HEAD_SIZE), [0, 0, count, HEAD_SIZE])
        return self.op("Transpose", split, perm=[0, 2, 1, 3], name=name)

    def rotated(self, x, cos, sin):
        half = HEAD_SIZE // 2
        first, second = (self.op("Slice", x, [start], [start + half], [3]) for start in (0, half))
        turned = self.op("Concat", self.op("Neg", second), first, axis=-1)
        return self.op("Add", self.op("Mul", x, cos), self.op("Mul", turned, sin))

    def repeated(self, x):
        if self.decoder.shared_heads == HEADS:
            return x
        copies = self.op("Expand", self.op("Unsqueeze", x, [2]), [1, 1, HEADS // self.decoder.shared_heads, 1, 1])
        return self.op("Reshape", copies, [0, HEADS, -1, HEAD_SIZE])

    def attend(self, query, key, value, mask=None):
        perm = [0, 1, 3, 2]
        if self.decoder.is_legacy:
            query, key, value = (self.op("Reshape", x, [HEADS, -1, HEAD_SIZE]) for x in (query, key, value))
            mask, perm = mask and self.op("Squeeze", mask, [0]), [0, 2, 1]
        scores = self.op("Mul", self.op("MatMul", query, self.op("Transpose", key, perm=perm)), 0.5)
        if self.family == "capped":
            scores = self.op("Mul", self.op("Tanh", self.op("Div", scores, 5.0)), 5.0)
        scores = self.op("Add", scores, mask, name=f"masked.{len(self.nodes)}") if mask else scores
        mixed = self.op("MatMul", self.op("Softmax", scores), value)
        mixed = self.op("Reshape", mixed, [1, HEADS, -1, HEAD_SIZE]) if self.decoder.is_legacy else mixed
        joined = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.dense(self.op("Reshape", joined, [0, 0, WIDTH]), WIDTH)

    def mask(self, places, total):
        """The padding mask is picked element by element, as the transformers library does it."""
        keys = self.op("Range", 0, total, 1)
        is_seen = self.op("LessOrEqual", keys, self.op("Unsqueeze", places, [0, 1, 3]))
        if self.family != "speech" and self.decoder.fault != "ignores the mask":
            rows = self.op("Unsqueeze", self.op("Range", 0, self.size("input_ids", 0), 1), [1, 2, 3])
            picks = self.op("Add", keys, self.op("Mul", rows, self.size("attention_mask", 1)))
            flat = self.op("Reshape", self.op("Cast", "attention_mask", to=onnx.TensorProto.BOOL), [-1])
            is_seen = self.op("And", is_seen, self.op("Gather", flat, picks))
        return self.op("Where", is_seen, 0.0, np.finfo("float32").min)

    def cached(self, layer, kind, new):
        past, fault = f"past_key_values.{layer}.{kind}", self.decoder.fault if layer == LAYERS - 1 else ""
        if fault == "drops the cache":
            past = self.op("Mul", past, 0.0)
        elif fault == "shifts the cache" and kind == "value":
            parts = [self.op("Slice", past, [start], [stop], [2]) for start, stop in ((1, 2**30), (0, 1))]
            past = self.op("Concat", *parts, axis=2)
        if layer not in self.decoder.sliding:
            return self.op("Concat", past, new, axis=2, name=f"present.{layer}.{kind}")
        joined = self.op("Concat", past, new, axis=2)
        self.op("Slice", joined, [1 - WINDOW], [2**30], [2], name=f"present.{layer}.{kind}")
        return joined

    def windowed(self, mask, places, total, key):
        is_near = self.op(
            "Less", self.op("Sub", self.op("Unsqueeze", places, [1]), self.op("Range", 0, total, 1)), WINDOW
        )
        start = self.op("Unsqueeze", self.op("Neg", self.size(key, 2)), [0])
        return self.op("Slice", self.op("Where", is_near, mask, np.finfo("float32").min), start, [2**30], [3])

    def logits(self):
        past, count = self.size("past_key_values.0.key", 2), self.size("input_ids", 1)
        if self.decoder.sliding:
            past = self.op("Sub", self.size("attention_mask", 1), count)
        places = self.op("Add", self.op("Range", 0, count, 1), past)
        positions = {"counts its own positions": self.op("Unsqueeze", places, [0])}.get(
            self.decoder.fault, "position_ids"
        )
        if self.decoder.fault == "restarts its positions":
            positions = self.op("Sub", "position_ids", past)
        mask = self.mask(places, self.op("Add", past, count))
        table = self.matrix(VOCABULARY, WIDTH, "float" if self.decoder.weights == "float" else "int8")
        x = self.op("Mul", self.op("Gather", table, "input_ids"), 8.0)
        if self.decoder.is_legacy:
            ends = [self.op("Unsqueeze", end, [0]) for end in (past, self.op("Add", past, count))]
            x = self.op("Add", x, self.op("Slice", self.rng.standard_normal((POSITIONS, WIDTH)), *ends))
        elif self.family in ("gpt2", "speech"):
            rows = places if self.family == "speech" else positions
            x = self.op("Add", x, self.op("Gather", self.rng.standard_normal((POSITIONS, WIDTH)), rows))
        else:
            floats = self.op("Cast", self.op("Unsqueeze", positions, [1, 3]), to=onnx.TensorProto.FLOAT)
            angles = self.op("Mul", floats, 1000.0 ** -np.linspace(0, 1, HEAD_SIZE // 2))
            tables = [self.op(kind, self.op("Concat", angles, angles, axis=-1)) for kind in ("Cos", "Sin")]
        for layer in range(LAYERS):
            normal = self.norm(x)
            query, key, value = (self.heads(normal, count) for count in (HEADS, *[self.decoder.shared_heads] * 2))
            if self.family in ("llama", "capped"):
                query, key = self.rotated(query, *tables), self.rotated(key, *tables)
            key, value = (self.repeated(self.cached(layer, *pair)) for pair in (("key", key), ("value", value)))
            seen = (
                self.windowed(mask, places, self.op("Add", past, count), key) if layer in self.decoder.sliding else mask
            )
            x = self.op("Add", x, self.attend(query, key, value, seen))
            if self.family == "speech":
                heard = [self.heads("encoder_hidden_states", HEADS, f"heard.{layer}.{kind}") for kind in "kv"]
                x = self.op("Add", x, self.attend(self.heads(self.norm(x), HEADS), *heard))
            x = self.op("Add", x, self.dense(self.op("Tanh", self.dense(self.norm(x), 96)), WIDTH, 96))
        gain = 1.02 if self.decoder.fault == "is 2% off" else 1.0
        return self.op("MatMul", self.op("Mul", self.norm(x), gain), self.op("Transpose", table), name="logits")

    def model(self):
        def port(name, shape, kind=onnx.TensorProto.FLOAT):
            return helper.make_tensor_value_info(name, kind, shape)

        inputs = [port("input_ids", ["batch", "new"], onnx.TensorProto.INT64)]
        if self.family == "speech":
            inputs.append(port("encoder_hidden_states", ["batch", "frames", WIDTH]))
        else:
            inputs.append(port("attention_mask", ["batch", "old + new"], onnx.TensorProto.INT64))
            inputs.append(port("position_ids", ["batch", "new"], onnx.TensorProto.INT64))
        outputs = [port(self.logits(), ["batch", "new", VOCABULARY])]
        for name in (f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")):
            old, more = ("kept", None) if int(name[0]) in self.decoder.sliding else ("old", "old + new")
            inputs.append(port(f"past_key_values.{name}", ["batch", self.decoder.shared_heads, old, HEAD_SIZE]))
            outputs.append(port(f"present.{name}", ["batch", self.decoder.shared_heads, more, HEAD_SIZE]))
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def calls(lengths=(5, 1, 1, 20, 1), padding=2):
    """The inputs of each call. The prompt is padded on the left, and the caches outgrow their first memory."""
    rng = np.random.default_rng(1)
    mask = (np.arange(sum(lengths)) >= padding).astype("int64")[None]
    speech, past = rng.standard_normal((1, 11, WIDTH)).astype("float32"), 0
    for count in lengths:
        yield {
            "input_ids": rng.integers(VOCABULARY - 100, VOCABULARY, (1, count)),
            "attention_mask": mask[:, : past + count],
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past : past + count],
            "beam_idx": np.zeros(1, "int32"),
            "encoder_hidden_states": speech,
        }
        past += count


def source_logits(path, feeds):
    """The scores for the next token after each call, from a file of `Decoder`."""
    if path.suffix == ".xml":
        return _generate(_openvino(path), {}, [], feeds)
    ports = [port for port in onnxruntime.InferenceSession(path).get_inputs() if "past" in port.name]
    state = {port.name: np.zeros((1, port.shape[1], 0, HEAD_SIZE), "float32") for port in ports}
    return _generate(_onnx(path), state, [name.replace("past_key_values", "present") for name in state], feeds)


def target_logits(conversion, feeds):
    """The same from a converted model, by what the conversion reports alone."""
    path = conversion.files[0]
    state = {each.input: np.zeros(each.initial_shape, each.dtype) for each in conversion.state}
    return _generate(runner(path, conversion.inputs), state, [each.output for each in conversion.state], feeds)


def runner(path, ports=()):
    """A function of the inputs by name and of the names of the outputs, of which the first is no state."""
    return _ncnn(path, ports) if path.suffix == ".param" else {".xml": _openvino, ".onnx": _onnx}[path.suffix](path)


def _generate(call, state, state_outputs, feeds):
    rows = []
    for feed in feeds:
        logits, *after = call(feed | state, ["logits", *state_outputs])
        state = dict(zip(state, after, strict=True))
        rows.append(np.array(logits).reshape(-1, VOCABULARY)[-1])
    return np.array(rows)


def _onnx(path):
    session = onnxruntime.InferenceSession(path)
    return lambda feed, wanted: session.run(wanted, {port.name: feed[port.name] for port in session.get_inputs()})


def _openvino(path):
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}
    model = openvino.Core().compile_model(path, "CPU", exact)
    request, names = model.create_infer_request(), {name for port in model.inputs for name in port.names}

    def call(feed, wanted):
        results = request.infer({name: array for name, array in feed.items() if name in names})
        return [results[name] for name in wanted]

    return call


def _ncnn(path, ports):
    net = ncnn.Net()
    net.opt.use_fp16_storage = False
    assert net.load_param(str(path)) == net.load_model(str(path.with_suffix(".bin"))) == 0

    def call(feed, wanted):
        extractor = net.create_extractor()
        for port in ports:
            given = feed[port.name]
            if isinstance(given, np.ndarray):
                array = np.ascontiguousarray(given.reshape(given.shape[-len(port.shape) :]), port.dtype)
                given = ncnn.Mat(array).clone() if array.size else ncnn.Mat()
            extractor.input(port.name, given)
        results = [extractor.extract(name, type=int(name != wanted[0])) for name in wanted]
        assert not any(code for code, _ in results)
        return [mat for _, mat in results]

    return call
