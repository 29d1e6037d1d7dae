"""PyTorch as a source: exported programs, TorchScript and live modules."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mconv
from helpers.commands import json_of, refusal
from helpers.runtimes import assert_close, run_converted, signed, whole

pytestmark = [pytest.mark.usefixtures("in_own_folder"), pytest.mark.filterwarnings("ignore")]


def convolutions(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout(), nn.Conv2d(8, 4, 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)

    def forward(self, ids, gain):
        features = self.table(ids) * gain
        return {"scores": self.head(features), "mean": features.mean(1)}


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_like(module, conversion, *arrays):
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(module.eval()(*map(torch.tensor, arrays)))
    assert conversion.status == "ok"
    for got, want in zip(run_converted(conversion, arrays), wanted, strict=True):
        assert_close(got, want.numpy())


def test_a_program_keeps_its_dynamic_sizes_and_judges_any_conversion():
    module, sizes = convolutions().eval(), {2: torch.export.Dim("h", min=8, max=300), 3: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(module, (torch.randn(1, 3, 12, 16),), dynamic_shapes=(sizes,)), "a.pt2")
    conversion = mconv.convert("a.pt2", "a.param", trust_source=True)
    assert (conversion.inputs[0].shape, conversion.inputs[0].bounds["H"]) == ((3, "H", "W"), (8, 300))
    assert_like(module, conversion, signed((1, 3, 21, 9)))
    torch.jit.trace(convolutions(1).eval(), torch.randn(1, 3, 12, 16)).save("other.pt")
    other = mconv.convert("other.pt", "other.xml", input_shapes="1,3,H,W", trust_source=True, check=False)
    assert mconv.check("a.pt2", other.files[0], trust_source=True).verdict == "different"


def test_torchscript_takes_shapes_and_finds_its_integers():
    module, ids, gain = Tagger().eval(), whole((1, 11), 0, 50, "int64"), signed((1, 1, 8))
    torch.jit.trace(module, (torch.tensor(ids), torch.tensor(gain)), strict=False).save("a.pt")
    assert "--input-shape ids=" in refusal("torch2onnx a.pt --trust-source", 2)
    conversion = mconv.convert("a.pt", "a.onnx", input_shapes={"ids": "1,T", "gain": "1,1,8"}, trust_source=True)
    assert [(port.name, port.dtype) for port in conversion.inputs] == [("ids", "int64"), ("gain", "float32")]
    assert [port.name for port in conversion.outputs] == ["scores", "mean"]
    assert_like(module, conversion, ids, gain)
    np.savez("samples.npz", ids=ids.astype("int32"), gain=gain)
    report = json_of("torch2ir a.pt --trust-source --input samples.npz --no-check")
    assert (report["inputs"][0]["dtype"], report["inputs"][0]["shape"]) == ("int32", [1, 11])


def test_a_live_module_is_converted_for_inference_and_left_as_it_was():
    module = convolutions()
    conversion = mconv.convert(module, "a.onnx", example_inputs=torch.randn(2, 3, 12, 16), input_shapes="N,3,12,W")
    assert module.training and conversion.inputs[0].shape == ("N", 3, 12, "W")
    assert_like(module, conversion, signed((3, 3, 12, 7)))
    assert str(Path(__file__).parent).encode() not in conversion.files[0].read_bytes()


def test_keyword_inputs_and_named_outputs():
    module, ids, gain = Tagger(), whole((1, 11), 0, 50, "int64"), signed((1, 1, 8))
    conversion = mconv.convert(module, "a.param", example_inputs={"ids": torch.tensor(ids), "gain": torch.tensor(gain)})
    assert [port.name for port in (*conversion.inputs, *conversion.outputs)] == ["ids", "gain", "scores", "mean"]
    assert_like(module, conversion, ids, gain)


@pytest.mark.parametrize("is_script", [False, True])
@pytest.mark.parametrize(("function", "words"), [(torch.digamma, "PyTorch cannot export"), (torch.nonzero, "NonZero")])
def test_a_refusal_names_the_modules_layer(function, words, is_script):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), Odd(function))), torch.randn(1, 4)
    with pytest.raises(mconv.ModelError) as refused:
        mconv.convert(torch.jit.trace(module, x) if is_script else module, "a.param", example_inputs=x)
    assert (
        words in str(refused.value)
        and re.search("1[./]1", refused.value.obstacles[0].place)
        and "model.onnx" not in str(refused.value)
    )


def test_nothing_is_loaded_without_trust():
    Path("models").mkdir()
    torch.export.save(torch.export.export(convolutions().eval(), (torch.randn(1, 3, 8, 8),)), "models/a.pt2")
    torch.save(convolutions().state_dict(), "models/weights.pt")
    for command in ("torch2onnx models/a.pt2", "inspect models/a.pt2", "check models/a.pt2 --save-reference a.npz"):
        assert "--trust-source" in refusal(command)
    assert "--trust-source" in mconv.batch("models/a.pt2", to="onnx", out="out").models[0].message
    result = mconv.batch("models", to="onnx", out="out", trust_source=True)
    assert [(item.name, item.status) for item in result.models] == [("a.pt2", "ok")]
    assert [(each.name, each.reason) for each in result.skipped] == [
        ("weights.pt", "it is a checkpoint, which holds no graph")
    ]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_gets_the_lines_that_export_it(is_zip):
    torch.save({f"layer{at}": torch.zeros(3) for at in range(2000)}, "a.pt", _use_new_zipfile_serialization=is_zip)
    assert "torch.export.save(program" in refusal("convert a.pt a.onnx --trust-source")


def test_damaged_files_get_a_clear_error(as_users_run_it):
    torch.jit.trace(convolutions().eval(), torch.randn(1, 3, 8, 8)).save("a.pt")
    whole_file, command = Path("a.pt").read_bytes(), "convert a.pt a.onnx --trust-source --input-shape 1,3,8,8"
    assert "runs on neither floats nor integers" in refusal(command.replace("1,3,8,8", "1,5,8,8"))
    Path("a.pt").write_bytes(whole_file[:-500])
    assert "cut off or damaged" in refusal(command)
    Path("a.pt").write_bytes(whole_file[:2000] + bytes(3000) + whole_file[5000:])
    assert "cannot load a.pt" in refusal(command)
