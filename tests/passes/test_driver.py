"""Pass lists, the verifier between passes, and the dump."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mconv
from helpers.commands import mconv_command, names_in, refusal
from helpers.graphs import build_graph, op_types, run_graph
from helpers.onnx_models import classifier, write_model
from helpers.runtimes import signed
from mconv.converters.ncnn import passes as ncnn_passes
from mconv.converters.profile import Findings, Profile
from mconv.ir import ops
from mconv.ir.printer import format_graph
from mconv.ir.verifier import InvalidGraph, verify
from mconv.passes import pass_lists
from mconv.passes.copying import copy_graph
from mconv.passes.driver import Pass, RuleSet, after_reading, run_passes
from mconv.passes.op_patterns import Neg
from mconv.passes.patterns import X, rule

ONNX_PASSES = ["compressed-weights", "quantized", "fast-forms", "initial-values"]
SHARED = ["01-read.txt", "02-drop-dead-nodes.txt", "03-rewrite.txt"]


def swish(b, x):
    return b.mul(x, b.op(ops.Sigmoid, x))


def branches(b, x, condition):
    bodies = {"then_body": build_graph(swish, x.shape), "else_body": build_graph(swish, x.shape)}
    return b.op(ops.Linear, b.op(ops.If, condition, [x], **bodies), b.weights(4, 3))


def swish_model(name):
    return write_model(Path(name), {"x": signed((1, 3, 4, 5))}, "s = Sigmoid(x) y = Mul(x, s)")


@pytest.fixture
def dump(as_users_run_it, monkeypatch):
    monkeypatch.setenv("MCONV_DUMP", "deep/dump")
    return Path("deep/dump")


def test_the_first_rule_that_fits_wins():
    @rule(Neg(X))
    def to_abs(b, x):
        return b.op(ops.Abs, x)

    @rule(Neg(X))
    def to_exp(b, x):
        return b.op(ops.Exp, x)

    for rules, result in (([to_abs, to_exp], "Abs"), ([to_exp, to_abs], "Exp"), ([], "Neg")):
        graph = build_graph(lambda b, x: b.op(ops.Neg, x), (2, 3))
        run_passes(graph, [Pass("try", RuleSet(rules))])
        assert op_types(graph) == result


def test_rules_reach_into_bodies_and_leave_the_original_of_a_copy_alone(tmp_path):
    arrays = [signed((2, 3)), np.array(True)]
    graph = build_graph(branches, *arrays)
    before, copied = format_graph(graph), copy_graph(graph)
    assert format_graph(copied) == before
    assert run_passes(copied, pass_lists.OPTIMIZE) == {"fuse_swish": 2}
    got, want = (run_graph(each, arrays, tmp_path / "m.onnx")[0] for each in (copied, graph))
    np.testing.assert_allclose(got, want, atol=1e-6)
    run_passes(copied, pass_lists.to_precision("fp16"))
    verify(graph)
    assert format_graph(graph) == before != format_graph(copied)


def test_the_verifier_names_the_step_that_broke_the_graph(monkeypatch):
    graph = build_graph(swish, (2, 3))
    passes = [*pass_lists.to_precision("fp16"), Pass("reverse", lambda graph: graph.nodes.reverse())]
    with pytest.raises(InvalidGraph, match=r'after "reverse": node 0 \(Mul\)'):
        run_passes(graph, passes)
    with pytest.raises(InvalidGraph, match='after "read"'):
        after_reading(graph, "a model")
    monkeypatch.delenv("MCONV_DEBUG")
    monkeypatch.delenv("MCONV_VERIFY")
    after_reading(graph, "a model")


def test_the_dump_shows_the_graph_after_each_pass(dump, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("MCONV_DUMP")
        mconv.convert(swish_model("m.onnx"), "m.xml", check=False)
    assert not dump.exists()
    assert mconv_command("onnx2ncnn m.onnx n.param --no-check").exit_code == 0
    later = ["decoder", "layouts", *(each.name for each in ncnn_passes.pass_list(Profile("ncnn"), Findings()))]
    assert names_in(dump) == [*SHARED, *(f"{number:02}-{name}.txt" for number, name in enumerate(later, 4))]
    read, _, rewritten = ((dump / name).read_text() for name in SHARED)
    assert read.startswith('; m.onnx for ncnn, after "read": 2 nodes\ngraph(%x: float32[1,3,4,5])')
    assert "= Sigmoid(%x)" in read and "Swish" not in read
    assert "; fired 1 x fuse_swish\n" in rewritten and "= Swish(%x)" in rewritten and "= Sigmoid" not in rewritten
    assert mconv_command("ir2ncnn m.xml o.param --no-check").exit_code == 0
    assert names_in(dump / "run-2")[:3] == SHARED
    assert (dump / SHARED[0]).read_text() == read


def test_options_add_their_passes_to_the_dump(dump):
    np.save("sample.npy", signed((1, 3, 20, 24)))
    options = "--mean 1,2,3 --precision int8 --calibrate sample.npy --no-check"
    assert mconv_command(f"convert {classifier(Path('m.onnx'))} q.onnx {options}").exit_code == 0
    optimize = ["drop-dead-nodes", "rewrite", "decoder", "layouts"]
    steps = ["read", "preprocessing", *optimize, "drop-rounding", *optimize, "int8", "precision", *ONNX_PASSES]
    assert names_in(dump) == [f"{number:02}-{step}.txt" for number, step in enumerate(steps, 1)]


def test_the_conversions_of_a_batch_stay_apart(dump):
    mconv.batch([swish_model(f"{name}.onnx") for name in "ab"], to="ir", out="out", check=False, jobs=2)
    subjects = [{path.read_text().split()[1] for path in folder.glob("*.txt")} for folder in (dump, dump / "run-2")]
    assert subjects in ([{"a.onnx"}, {"b.onnx"}], [{"b.onnx"}, {"a.onnx"}])


def test_the_stages_of_a_fused_pipeline_share_one_dump(dump):
    stages = [
        {"name": name, "model": swish_model(f"{name}.onnx").name, "inputs": ["x"], "outputs": ["y"]} for name in "ab"
    ]
    Path("p.json").write_text(json.dumps({"format": "mconv-pipeline", "version": 1, "stages": stages}))
    assert mconv_command("pipeline fuse p.json fused.onnx --no-check").exit_code == 0
    assert [name[3:-4] for name in names_in(dump)] == [
        *["read", "join"] * 2,
        "drop-dead-nodes",
        "rewrite",
        "decoder",
        "layouts",
        *ONNX_PASSES,
    ]
    assert "; fired 2 x fuse_swish\n" in (dump / "06-rewrite.txt").read_text()


@pytest.mark.parametrize("command", ["onnx2ncnn m.onnx", "inspect m.onnx"])
@pytest.mark.parametrize("folder", ["m.onnx", "m.onnx/dump"])
def test_a_dump_that_cannot_be_written_is_a_clear_error(command, folder, dump, monkeypatch):
    source = swish_model("m.onnx").read_bytes()
    monkeypatch.setenv("MCONV_DUMP", folder)
    message = refusal(command, exit_code=2)
    assert f"cannot write the dump into {folder}" in message and "MCONV_DUMP" in message
    assert names_in(Path()) == ["m.onnx"] and Path("m.onnx").read_bytes() == source


IMPORT_AND_CONVERT = """
import importlib, sys
from pathlib import Path
import mconv

order, root = sys.argv[1], Path(mconv.__file__).parent
files = [*root.glob("passes/**/[a-z]*.py"), *root.glob("converters/*/passes/*.py")]
for file in sorted(files, reverse=order == "backwards"):
    importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"))
mconv.convert("m.onnx", f"{order}.param", check=False)
"""


def test_the_order_of_imports_changes_nothing(dump):
    # The first Mul fits two rules, and the result tells which came first.
    body = "c = Conv(x, w) d = Mul(c, one) s = Sigmoid(d) y = Mul(d, s)"
    write_model(Path("m.onnx"), {"x": signed((1, 3, 4, 5))}, body, w=(2, 3, 1, 2), one=np.float32(1))
    for order in ("forwards", "backwards"):
        subprocess.run([sys.executable, "-c", IMPORT_AND_CONVERT, order], check=True)
    first, second = ((folder / "03-rewrite.txt").read_text() for folder in (dump, dump / "run-2"))
    assert first == second and "fold_scale" in first and "drop_neutral_operand" not in first
    for suffix in (".param", ".bin"):
        assert Path(f"forwards{suffix}").read_bytes() == Path(f"backwards{suffix}").read_bytes()
