"""No command replaces a file that the user has not named, unless it is known to be the earlier target's own."""

import struct
from pathlib import Path

import onnx
import pytest

import mconv
from helpers.commands import json_of, mconv_command, refusal
from helpers.ncnn_models import with_weights
from helpers.onnx_models import write_model
from helpers.runtimes import assert_close, run_converted, signed
from mconv.converters import overwriting
from mconv.converters.registry import BY_SUFFIX

pytestmark = pytest.mark.usefixtures("as_users_run_it")
X, W = signed((1, 300)), signed((300, 5), 1)
LINES = ["Input x 0 1 x 0=8", "InnerProduct y 1 1 x y 0=4 2=32"]
# The same graph as ncnn2mem writes it.
BINARY = struct.pack("<20i", 7767517, 2, 2, 16, 0, 1, 0, 0, 8, -233, 15, 1, 1, 0, 1, 0, 4, 2, 32, -233)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def neighbour(name):
    """An ncnn model with its graph in `name` and its weights in mine.bin."""
    graph = with_weights(Path(), LINES, "mine").rename(name)
    Path("graph.txt").unlink()
    if name.endswith(".bin"):
        graph.write_bytes(BINARY)


@pytest.fixture(autouse=True)
def source(tmp_path):
    return write_model(tmp_path / "other.onnx", {"x": X}, "y = MatMul(x, w)", w=W)


@pytest.mark.parametrize("target", ["mine.xml", "mine.param"])
@pytest.mark.parametrize(
    "name", ["mine.param.txt", "mine.param.bin", "mine.txt", "mine.proto", "mine", "mine.param.bak", "mine-opt.param"]
)
def test_a_target_that_would_take_the_weights_is_refused(name, target):
    neighbour(name)
    before = contents()
    assert "would overwrite mine.bin" in refusal(f"convert other.onnx {target} --no-check", 2)
    assert contents() == before


def test_the_default_target_steps_aside(source):
    neighbour("mine.param.txt")
    source.rename("mine.onnx")
    before = contents()
    assert json_of("onnx2ir mine.onnx --no-check")["files"] == ["mine.ov.xml", "mine.ov.bin"]
    assert before.items() <= contents().items()


def test_synth_spares_them_too():
    neighbour("mine.param.bin")
    with_weights(Path(), LINES, "second")
    before = contents()
    assert "the weights of mine.param.bin" in refusal("synth second.param mine.param", 2)
    assert contents() == before


def test_a_binary_graph_is_not_taken_for_old_weights():
    neighbour("mine.param.bin")
    assert "would overwrite mine.param.bin" in refusal("convert other.onnx mine.param.xml --no-check", 2)
    assert Path("mine.param.bin").read_bytes() == BINARY


def test_the_external_data_of_an_onnx_model_is_spared(source):
    onnx.save(onnx.load(source), "large.onnx", save_as_external_data=True, location="mine.bin")
    before = contents()
    assert "the weights of large.onnx" in refusal("convert other.onnx mine.xml --no-check", 2)
    assert contents() == before


def test_a_report_does_not_take_their_place():
    neighbour("mine.param.txt")
    before = contents()
    assert "the weights of mine.param.txt" in refusal("convert other.onnx out.onnx --save-reference mine.bin", 2)
    assert before.items() <= contents().items()


@pytest.mark.parametrize("target", ["mine.xml", "mine.param"])
def test_an_earlier_result_is_replaced(target, source):
    Path("mine.txt").write_text("Notes on the model\n")
    assert mconv_command(f"convert other.onnx {target} --precision fp16 --no-check").exit_code == 0
    assert_close(run_converted(mconv.convert(source, target, check=False), [X])[0], X @ W)


@pytest.mark.parametrize(("target", "aside"), [("other.param", "other.ncnn"), ("other.xml", "other.ov")])
@pytest.mark.parametrize("has_stale_graph", [False, True])
@pytest.mark.parametrize("kind", ["longer", "shorter", "archive", pytest.param("broken link", marks=pytest.mark.posix)])
def test_weights_of_unknown_origin_are_spared(target, aside, has_stale_graph, kind, source):
    graph, weights = mconv.convert(source, target, check=False).files
    old = weights.read_bytes()
    weights.unlink()
    if kind == "broken link":
        weights.symlink_to("elsewhere")
    else:
        weights.write_bytes({"longer": old + bytes(4), "shorter": old[:-4], "archive": b"PK\x03\x04" + old[4:]}[kind])
    if not has_stale_graph:
        graph.unlink()
    before = contents()
    assert "not known to be the weights of an earlier" in refusal(f"convert other.onnx {target} --no-check", 2)
    assert contents() == before
    for _ in range(2):
        result = mconv.convert(source, to=BY_SUFFIX[graph.suffix].key, check=False)
        assert [path.name for path in result.files] == [aside + graph.suffix, f"{aside}.bin"]
    assert before.items() <= contents().items() and weights.is_symlink() == (kind == "broken link")
    assert_close(run_converted(result, [X])[0], X @ W)


@pytest.mark.parametrize("line", ["onnx2ncnn other.onnx", "onnx2ir other.onnx", "convert other.onnx other.xml"])
def test_a_rerun_brings_back_a_graph_that_was_removed(line):
    graph, _ = json_of(f"{line} --no-check")["files"]
    before = contents()
    Path(graph).unlink()
    json_of(f"{line} --no-check")
    assert contents() == before


@pytest.mark.posix
def test_weights_that_two_graphs_share_are_spared(source):
    mconv.convert(source, "mine.param", check=False)
    Path("copy.param").write_bytes(Path("mine.param").read_bytes())
    Path("copy.bin").symlink_to("mine.bin")
    assert "the weights of copy.param" in refusal("convert other.onnx mine.param --no-check --precision fp16", 2)
    Path("copy.param").rename("mine.param.txt")
    assert "the weights of mine.param.txt" in refusal("convert other.onnx mine.param --no-check --precision fp16", 2)


def test_a_link_is_replaced_and_not_what_it_leads_to(source):
    for path in mconv.convert(source, "store/v1.param", check=False).files:
        Path(f"mine{path.suffix}").symlink_to(path)
    before = Path("store/v1.bin").read_bytes()
    mconv.convert(source, "mine.param", precision="fp16", check=False)
    assert Path("store/v1.bin").read_bytes() == before != Path("mine.bin").read_bytes()


def test_external_data_is_replaced_only_for_the_graph_that_names_it(source, monkeypatch):
    Path("big.onnx.data").write_text("mine")
    mconv.convert(source, "big.onnx", check=False)
    monkeypatch.setattr("mconv.converters.onnx.payloads.LARGEST_FILE", 0)
    assert "would overwrite big.onnx.data" in refusal("convert other.onnx big.onnx --no-check", 2)
    Path("big.onnx.data").unlink()
    for precision in ("fp16", "fp32"):
        result = mconv.convert(source, "big.onnx", precision=precision, check=False)
    assert_close(run_converted(result, [X])[0], X @ W)


def test_the_way_back_spares_the_original(source):
    original = source.read_bytes()
    json_of("onnx2ir other.onnx --no-check")
    for flags in ("", "--precision fp16"):
        assert json_of(f"ir2onnx other.xml --no-check {flags}")["files"] == ["other.converted.onnx"]
    Path("other.converted.onnx").write_bytes(original)
    assert "which mconv has not written" in refusal("ir2onnx other.xml --no-check", 2)
    assert source.read_bytes() == original


def test_graphs_of_other_tools_are_told_from_mconvs(source):
    import openvino

    write_model(source, {"x": X}, "m = MatMul(x, w) y = LeakyRelu<alpha=0.3>(m)", w=W)
    for name in ("a.onnx", "b.xml", "c.param"):
        assert overwriting.is_written_by_mconv(mconv.convert(source, name, check=False).files[0])
    Path("formula.param").write_bytes(b'7767517\n2 2\nInput x=1.5 0 1 x\nReshape y 1 1 x y 6="*(0w,0.5),2"\n')
    assert overwriting.is_written_by_mconv(Path("formula.param"))
    openvino.save_model(openvino.Core().read_model("b.xml"), "theirs.xml")
    Path("aligned.param").write_text(Path("c.param").read_text().replace("Input ", "Input            "))
    Path("by-hand.param").write_text("7767517\n2 2\nInput x 0 1 x\nReLU y 1 1 x y 0=0.3\n")
    assert not any(
        map(overwriting.is_written_by_mconv, map(Path, [source, "theirs.xml", "aligned.param", "by-hand.param"]))
    )
    mconv.convert(source, "theirs.xml", check=False)  # named, and with weights that fit it


@pytest.mark.parametrize(("suffix", "taken"), [(".onnx", ".onnx"), (".param", ".param"), (".xml", ".bin")])
def test_a_failed_model_takes_nothing_away(suffix, taken, source, monkeypatch):
    monkeypatch.setattr("mconv.workflows.conversion.writing._check", lambda *_, **__: mconv.Check("different", "it is"))
    Path(f"m.failed{taken}").write_text("mine")
    for _ in range(2):
        with pytest.raises(mconv.NotEquivalentError, match=f"kept as m.2.failed{suffix}") as caught:
            mconv.convert(source, f"m{suffix}")
    assert Path(f"m.failed{taken}").read_text() == "mine"
    assert_close(run_converted(caught.value.conversion, [X])[0], X @ W)


def test_a_batch_replaces_only_its_own_files(source):
    line = "batch other.onnx --to ncnn --out out --no-check"
    Path("out").mkdir()
    for name in ("out/other.param", "out/other.bin"):
        Path(name).write_text("mine")
        assert f"would overwrite {name}" in json_of(line, 3)["models"][0]["message"]
        assert Path(name).read_text() == "mine"
        Path(name).unlink()
    json_of(line)
    Path("out/other.param").unlink()
    json_of(f"{line} --precision fp16")
    assert Path("out/other.bin").stat().st_size == 4 + 2 * W.size
