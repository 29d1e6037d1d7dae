"""Whatever is done to a file, a parser either reads it or refuses it with one of mconv's errors."""

import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from helpers.fuzzing import PARSERS

pytestmark = pytest.mark.usefixtures("as_users_run_it")
_NUMBERS = [
    b"0",
    b"-1",
    b"1",
    b"7",
    b"-233",
    b"65536",
    b"2147483647",
    b"-2147483648",
    b"1e39",
    b"nan",
    b"",
    b"9" * 5000,
]
_WORDS = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\xc0\x7f", b"\0\0\0\x80"]


@st.composite
def damaged(draw, seeds):
    data = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(1, 3))):
        at, numbers = draw(st.integers(0, len(data))), [match.span() for match in re.finditer(rb"-?\d+", data)]
        kind = draw(st.sampled_from(["number", "number", "word", "bytes", "gap", "cut"]))
        if kind == "number" and numbers:
            start, end = draw(st.sampled_from(numbers))
            data = data[:start] + draw(st.sampled_from(_NUMBERS)) + data[end:]
        elif kind == "word":
            data = data[: at // 4 * 4] + draw(st.sampled_from(_WORDS)) + data[at // 4 * 4 + 4 :]
        elif kind == "gap":
            data = data[:at] + data[at + draw(st.integers(1, 40)) :]
        else:
            data = data[:at] + (b"" if kind == "cut" else draw(st.binary(min_size=1, max_size=1)) + data[at + 1 :])
    return data


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.slow
def test_only_mconvs_errors_escape(name, tmp_path):
    parser = PARSERS[name]
    seeds = parser.seeds(tmp_path)
    for seed in seeds:
        parser.read(tmp_path, seed)  # or the damage would test the refusal of the seed

    @settings(max_examples=250, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(damaged(seeds))
    def feed(data):
        parser.feed(tmp_path, data)

    feed()
