"""The records of the formats, and the profiles that writers take."""

import re
import subprocess
from pathlib import Path
from pkgutil import resolve_name

import pytest

from helpers.commands import mconv_command
from mconv.converters.profile import Profile, Quirk
from mconv.converters.registry import FORMATS, TARGETS
from mconv.converters.snippets import LANGUAGES


@pytest.mark.parametrize("record", TARGETS.values(), ids=TARGETS)
def test_a_record_names_code_that_exists(record):
    assert resolve_name(record.reader).format == record.key
    assert tuple(resolve_name(record.snippets)) == LANGUAGES
    assert record.magic or record.is_in_text
    for name in (record.writer, record.external_data, record.is_in_text, record.file_check, record.synthesizer):
        assert name is None or callable(resolve_name(name))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.posix
def test_the_make_rules_know_every_format(target, tmp_path):
    (tmp_path / "models").mkdir()
    for key, source in FORMATS.items():
        (tmp_path / "models" / f"{key}{source.suffix}").touch()
    rules = Path(mconv_command("rules").stdout.strip())
    command = ["make", "--dry-run", "-f", rules, "convert", f"TO={target.key}", "TRUST_SOURCE=1"]
    commands = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    for key, source in FORMATS.items():
        assert f"convert 'models/{key}{source.suffix}' 'build/{key}{target.suffix}'" in commands


@pytest.mark.posix
def test_make_passes_over_what_is_no_source_or_may_hold_code(tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("a.onnx", "a.tflite", "a.json", "b.pt", "c.json", "c.pdiparams", "labels.json"):
        (tmp_path / "models" / name).touch()
    command = ["make", "--dry-run", "-f", mconv_command("rules").stdout.strip(), "convert", "TO=ncnn"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.findall(r"convert 'models/(.*?)'", done.stdout) == ["a.onnx", "c.json"]
    assert '"models/b.pt"; it takes TRUST_SOURCE=1' in done.stderr


def test_a_profile_has_the_quirks_of_its_format_even_if_they_are_fixed():
    quirk = Quirk("example", "ir", "it adds wrongly", fixed_in=(2020, 1))
    assert Profile("ir").has(quirk) and not Profile("ncnn").has(quirk)
