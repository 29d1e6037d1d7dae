"""A descriptor as people paste it is read as the clean one, or refused with the cause."""

import re
from pathlib import Path

import pytest

import mconv
from helpers.commands import json_of
from helpers.ncnn_models import write_graph
from helpers.text_forms import numbered

pytestmark = pytest.mark.usefixtures("as_users_run_it")
CLEAN = "-1 30 0.20\ntime.bin\n1.0 249\nnight_a.vdnn image /a/out:0\n0.5 2\nday_b.vdnn b.bin code picture\n"


def exported(text):
    Path("d.txt").write_text(text, encoding="utf-8")
    notes = mconv.export_pipeline("d.txt", "e.txt").notes
    return Path("e.txt").read_text(), notes


def before(word, text):
    return CLEAN.replace(word, text + word)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (f"```\n{CLEAN}```\n", None),
        (f"~~~ text\n{CLEAN}~~~", None),
        (f"```text {' '.join(CLEAN.split())}```", None),
        (f"{CLEAN}```\nThanks", "outside the code fence"),
        (f"Version 2 of 3:\n```txt\n{CLEAN}```\nis what i have\n", "outside the code fence"),
        (before("day_b", "# the old one\n// day_old.vdnn in out\n"), "2 comments"),
        (before("\n0.5", " # was 0,3"), "1 comment"),
        (before("time", "/* shared\nby all */ <!-- 3 --> "), "2 comments"),
        (before("image", "\u200b"), None),
        (before("picture", "\n"), None),
        (f"Fork 12\n7\n18.4 KB\n{CLEAN}", "3 lines above"),
    ],
)
def test_it_is_read_as_the_clean_one(text, note):
    tokens, notes = exported(text)
    assert tokens == CLEAN
    assert (len(notes) == 1 and note in notes[0]) if note else not notes
    assert json_of("inspect d.txt")["numbers"] == ["-1", "30", "0.20"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.20", "0,20"), 'line 1: "0,20" is not a number'),
        (f"```\n{CLEAN.replace('0.5', '0,5')}```", 'line 6: "0,5" is not a number'),
        (CLEAN.replace("1.0", "1,0").replace(" ", "\n"), 'line 5: "1,0" is not a number'),
        (" ".join(CLEAN.replace("0.20", "0,20").split()), 'line 1: "0,20" is not a number'),
        (CLEAN.replace("-1", "\u22121"), 'line 1: "\u22121" is not a number'),
        (CLEAN.replace(" ", ", "), 'line 1: "-1," is not a number'),
        (before(" /a", ","), 'line 4: "image," is no tensor of night_a.vdnn'),
        (CLEAN.replace("0.20\n", "0.20;"), 'line 1: "0.20;time.bin" is no name of a file'),
        (CLEAN.replace("day_b.vdnn", '"day_b.vdnn"'), 'line 6: ""day_b.vdnn"" is no tensor'),
        (before("night_a", "- "), 'line 4: "-" is no number, asset or model'),
        (before("1.0", "Night mode\n"), 'line 3: "Night" is no number, asset or model'),
        (before("0.5", "Day mode\n"), 'line 5: "Day mode" is no stage'),
        (before("0.5", "; the old one\n"), 'line 5: ";" is no tensor'),
        (before("0.5", "(old) "), 'line 5: "(old)" is no tensor'),
        (before("0.5", "night_c.vdn x y\n"), 'line 5: "night_c.vdn x y" is no stage'),
        (f"{CLEAN}Terms Privacy", 'line 7: "Terms Privacy" is no stage'),
        (f"{CLEAN}© 2026", 'line 7: "©" is no tensor'),
        (f"{CLEAN}1.0 48", "the number 1.0 stands among the tensors of day_b.vdnn"),
        (" ".join(before("day_b", "# old\n").split()), "one line with models in a comment"),
        (f"```\n-1 30\n```\nand\n```\n{CLEAN}```", "not clear which part"),
        (numbered(CLEAN.replace("\ntime", " time"), " "), "line numbers"),
        (numbered(CLEAN, " "), "line"),
        (numbered(CLEAN, "\n"), "line"),
        (f"1\n2\n3\n4\n5\n6\n{CLEAN}", "line numbers"),
    ],
)
def test_it_is_refused_with_the_cause(text, cause):
    with pytest.raises(mconv.ModelError, match=re.escape(cause)):
        exported(text)


def test_the_real_model_vouches_for_an_odd_name():
    write_graph(Path("net.param"), ["Input a 0 1 (x)", "Split b 1 3 (x) 1.5 y Softmax"])
    assert exported("net.vdnn (x) 1.5 y\nSoftmax")[0] == "net.vdnn (x) 1.5 y Softmax\n"


def test_json_in_a_fence_and_with_a_key_twice():
    exported(CLEAN)
    mconv.export_pipeline("d.txt", "d.json")
    document = Path("d.json").read_text()
    assert exported(f"```json\n{document}```\n")[0] == CLEAN
    with pytest.raises(mconv.ModelError, match='"assets" stands twice'):
        exported(document.replace('"groups"', '"assets": [], "groups"'))
    with pytest.raises(mconv.ModelError, match='cannot hold the name "#1"'):
        exported(document.replace('"image"', '"#1"'))
