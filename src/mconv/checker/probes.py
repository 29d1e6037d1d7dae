"""Fetches single inner tensors of the source: the conditions of its branches, and the scores behind its choices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mconv.checker.inputs import generated
from mconv.checker.runtimes.process import RunFailed, Worker
from mconv.checker.specs import Case, Plan, Round


def fetch(plan: Plan, worker: Worker, current: Round, names: Sequence[str]) -> list[Case]:
    """For each case. Nothing, if the runtime cannot give them."""
    cut = replace(plan.source, outputs=list(names), is_cut=True)
    try:
        return worker.call(cut, "run", generated.sequences_for_source(plan, current.sequences))
    except RunFailed:
        return []


class BranchCoverage:
    """Which sides of the source's branches the inputs have taken."""

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self.plan, self.worker = plan, worker
        self.taken: dict[str, set[bool]] = {branch.condition: set() for branch in plan.branches if branch.condition}

    @property
    def is_complete(self) -> bool:
        return all(len(sides) == 2 for sides in self.taken.values())

    def record(self, current: Round) -> None:
        if self.is_complete:
            return
        results = fetch(self.plan, self.worker, current, list(self.taken))
        if not results and not any(self.taken.values()):
            self.taken = {}
        for case in results:
            for sides, condition in zip(self.taken.values(), case):
                sides.add(bool(condition.any()))

    def exercised(self) -> list[str]:
        both = [branch for branch in self.plan.branches if len(self.taken.get(branch.condition, ())) == 2]
        return [f'both branches of "{branch.layer}"' for branch in both]

    def not_exercised(self) -> list[str]:
        gaps = []
        for branch in self.plan.branches:
            sides = self.taken.get(branch.condition)
            if not sides:
                gaps.append(f'perhaps a branch of "{branch.layer}", whose condition cannot be watched')
            elif len(sides) == 1:
                gaps.append(f'the {"else" if True in sides else "then"} branch of "{branch.layer}"')
        return gaps
