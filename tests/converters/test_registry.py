"""The records of the formats, and the profiles that writers take."""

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
def test_the_make_rules_know_every_format(target, tmp_path):
    (tmp_path / "models").mkdir()
    for key, source in FORMATS.items():
        (tmp_path / "models" / f"{key}{source.suffix}").touch()
    rules = Path(mconv_command("rules").stdout.strip())
    command = ["make", "--dry-run", "-f", rules, "convert", f"TO={target.key}"]
    commands = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    for key, source in FORMATS.items():
        assert f"convert 'models/{key}{source.suffix}' 'build/{key}{target.suffix}'" in commands


@pytest.mark.parametrize(
    ("profile", "has_it"),
    [
        (Profile("ir"), True),
        (Profile("ncnn"), False),
        (Profile("ir", release=(2025, 0)), False),
        (Profile("ir", release=(2025, 1)), True),
        (Profile("ir", release=(2025, 4, 1)), True),
        (Profile("ir", release=(2026, 0)), False),
        (Profile("ir", device="gpu"), True),
        (Profile("ir", device="cpu"), False),
    ],
)
def test_a_profile_has_the_quirks_of_its_format_release_and_device(profile, has_it):
    quirk = Quirk("example", "ir", "it adds wrongly", since=(2025, 1), fixed_in=(2026, 0), devices=("gpu",))
    assert profile.has(quirk) is has_it


def test_a_quirk_without_bounds_is_in_every_release_and_device():
    assert Profile("ncnn", release=(1, 0, 20261020), device="arm").has(Quirk("example", "ncnn", "it adds wrongly"))
