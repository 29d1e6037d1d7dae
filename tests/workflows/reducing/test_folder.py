"""The folder of `--reduce` appears whole or not at all, and takes the place of nothing."""

from pathlib import Path

import pytest

import mconv
from helpers.checking import model
from helpers.commands import names_in, refusal

pytestmark = pytest.mark.usefixtures("in_own_folder")


@pytest.fixture
def pair():
    text = "(float[1,9] x) => (float[1,9] y) { a = Abs(x) b = Mul(a, gain) y = Sin(b) }"
    return model("a", text, gain=1.0), model("b", text, gain=1.05)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("check a.onnx b.onnx --reduce mine", "overwrites nothing"),
        ("check a.onnx b.onnx --reduce a.onnx", "overwrites nothing"),
        ("check a.onnx b.onnx --reduce part --report part/a.html", "a folder of its own"),
        ("convert a.onnx part/a.param --reduce part", "a folder of its own"),
        ("convert a.onnx a.param --reduce part --no-check", "leave out --no-check"),
        ("check a.onnx --save-reference a.npz --reduce part", "needs two models"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(line, said, pair):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert said in refusal(line, 2)
    assert names_in(Path()) == ["a.onnx", "b.onnx", "mine"] and Path("mine/notes.txt").read_text() == "mine"


@pytest.mark.posix
def test_an_empty_folder_behind_a_link_is_filled(pair):
    Path("real").mkdir()
    Path("link").symlink_to("real")
    mconv.check(*pair, reduce="link")
    assert names_in(Path("real")) == ["inputs.npz", "reproduce.sh", "source.onnx", "target.onnx"]


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_verdict(pair):
    def progress(step):
        Path("part").mkdir(exist_ok=True)
        Path("part/source.onnx").write_text("mine")

    check = mconv.check(*pair, reduce="part", progress=progress)
    assert (check.verdict, check.reduction) == ("different", None) and "nothing was written" in check.warnings[-1]
    assert names_in(Path()) == ["a.onnx", "b.onnx", "part"] and Path("part/source.onnx").read_text() == "mine"


def test_an_interrupt_leaves_nothing(pair):
    def progress(step):
        if step.startswith("trying"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mconv.check(*pair, reduce="part", progress=progress)
    assert names_in(Path()) == ["a.onnx", "b.onnx"]
