"""Runs what the README and the pages in docs/ show, and holds their tables against the code."""

import dataclasses
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import click
import numpy as np
import pytest
from PIL import Image

import mconv
from helpers.commands import mconv_command
from helpers.decoders import Decoder, calls, source_logits
from mconv.cli.arguments import group
from mconv.converters.ncnn.ops import READERS
from mconv.converters.ncnn.param import KNOWN_TYPES

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = {"README.md": ROOT / "README.md"} | {
    path.relative_to(DOCS).as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks_of(name, indent=""):
    """Language, the file that the block stands for, and content."""
    return re.findall(rf"^{indent}```(\w+)(?: file=(\S+))?\n(.*?)^{indent}```", text_of(name), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        for script, model in (
            ("image_encoder", "models/encoder.xml"),
            ("pose_network", "models/pose.param"),
            ("diffusion_pipeline", "camera/camera.txt"),
        ):
            runpy.run_path(str(ROOT / "examples" / f"{script}.py"))["main"](folder / model)
    shutil.copytree(folder / "models", folder, dirs_exist_ok=True)
    (folder / "pictures").mkdir()
    for seed in range(8):
        pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), "uint8")
        Image.fromarray(pixels).resize((80, 60)).save(folder / "pictures" / f"{seed}.png")
    return folder


@pytest.fixture
def forgets_plugins():
    before = [(table, dict(table)) for table in (KNOWN_TYPES, READERS)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)


def run_line(line):
    command, _, remark = line.partition(" #")
    program, _, arguments = command.strip().partition(" ")
    if program == "mconv":
        result, stated = mconv_command(arguments), re.search(r"exits (\d)", remark)
        assert result.exit_code == (int(stated[1]) if stated else 0), f"{line}\n{result.output}"
    elif program == "make":  # without a Makefile on the page it is the checkout's, which would install and test
        place = [] if Path("Makefile").exists() else ["--dry-run", "-C", ROOT]
        subprocess.run(["make", *place, *arguments.split()], check=True)
    else:
        raise AssertionError(f"the tests cannot run {line}")


def run_session(content):
    """Commands after a prompt, of which mconv's print what is shown. Only numbers may differ."""

    def words(text):
        return re.sub(r"\d[\d.,e+-]*", "0", text).split()

    for entry in re.split(r"^\$ ", content, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        program, *arguments = command.split()
        if program == "python":
            runpy.run_path(str(ROOT / arguments[0]))["main"](Path(arguments[1]))
        elif command != "pip install .":
            result = mconv_command(command.removeprefix("mconv "))
            assert (result.exit_code, words(result.stdout)) == (0, words(shown))


@pytest.mark.parametrize(
    "name", [name for name in PAGES if any(block[0] in ("sh", "python") for block in blocks_of(name))]
)
@pytest.mark.posix
def test_the_examples_of_a_page_work(name, examples, tmp_path, monkeypatch, forgets_plugins):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "work"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for language, file, content in blocks_of(name):
        if file:
            Path(file).write_text(content)
        elif language == "python":
            exec(content, {})
        elif language == "console":
            run_session(content)
        elif language == "sh":
            for line in content.splitlines():
                run_line(line)


def test_the_example_that_generates_picks_the_tokens_of_its_source(tmp_path):
    source = Decoder().ir(tmp_path / "source.xml")
    generate = runpy.run_path(str(ROOT / "examples" / "generate_text.py"))["generate"]
    tokens = [4, 2099, *generate(mconv.convert(source, tmp_path / "decoder.param", check=False), [4, 2099], 3)]
    (feed,) = calls([4], padding=0)
    assert source_logits(source, [feed | {"input_ids": np.array([tokens[:4]])}]).argmax() == tokens[4]


def test_the_workflow_runs_the_command_of_the_guide():
    (command,) = re.findall("run: (mconv .*)", (ROOT / "examples" / "github-workflow.yml").read_text())
    assert ("sh", "", f"{command}\n") in blocks_of("guides.md")


def test_the_table_of_ops_is_current():
    generator = runpy.run_path(str(ROOT / "tools" / "generate_tables.py"))
    assert text_of("supported-ops.md") == generator["render"](), "run `make docs`"


def test_the_code_that_the_architecture_quotes_is_there():
    ((_, _, quoted),) = blocks_of("internals/architecture.md", indent="   ")
    assert textwrap.dedent(quoted) in (ROOT / "src/mconv/converters/ncnn/ops/shapes.py").read_text()


def anchors_of(path):
    headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for link, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(name)):
        assert (target := PAGES[name].parent / link if link else PAGES[name]).exists()
        assert not anchor or anchor in anchors_of(target)


def test_every_page_is_in_an_index():
    listed = re.findall(r"\(docs/(\S+\.md)\)", text_of("README.md"))
    listed += [f"internals/{name}" for name in re.findall(r"\((\S+\.md)\)", text_of("internals/README.md"))]
    assert PAGES.keys() - listed == {"README.md"}


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r"docs/([\w/-]+\.md)", source)) <= PAGES.keys()


def test_every_flag_is_in_the_manual():
    manual = "".join(text_of(name) for name in PAGES if not name.startswith("internals/"))
    commands = [*group.commands.values(), *group.commands["pipeline"].commands.values()]
    options = [option for command in commands for option in command.params if isinstance(option, click.Option)]
    flags = {(option.secondary_opts or option.opts)[0] for option in options}
    assert {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)} == set()


@pytest.mark.parametrize("name", mconv.__all__)
def test_every_public_name_is_in_the_manual_with_its_fields(name):
    rows = [line for line in text_of("python.md").splitlines() if re.search(rf"`{name}\b", line)]
    assert rows
    if dataclasses.is_dataclass(public := getattr(mconv, name)):
        (row,) = (row for row in rows if row.startswith(f"| `{name}`"))
        shown = re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", row))[1:]
        assert shown == [field.name for field in dataclasses.fields(public)]
