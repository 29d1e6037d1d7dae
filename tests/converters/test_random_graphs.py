"""A seeded slice of the random graphs. `make fuzz-graphs` runs many more."""

from collections import Counter

import pytest

from random_graphs.running import run_seeds, summary

SEEDS = range(120)
# A change in these numbers is a change in what converts. `python tools/fuzz_graphs.py --count 120` gives the reasons.
REFUSALS = {"param": 2}


@pytest.mark.posix
def test_random_graphs_convert_rightly_or_are_refused():
    by_seed = dict(run_seeds(SEEDS))
    assert {seed: each for seed, outcomes in by_seed.items() for each in outcomes if each.kind == "failed"} == {}
    outcomes = [each for found in by_seed.values() for each in found]
    assert Counter(each.route.split()[-1] for each in outcomes if each.kind == "refused") == REFUSALS, summary(outcomes)
    right = Counter(each.route for each in outcomes if each.kind == "right")
    assert len(right) == 9
    assert right.total() > 0.9 * 3 * len(SEEDS), summary(outcomes)
