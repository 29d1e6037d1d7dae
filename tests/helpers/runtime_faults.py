"""Ties a test that shows a runtime's fault to its entry in a format's quirks.py."""

import functools
import re
from importlib.metadata import version

import numpy as np
import pytest

from mconv.checker.runtimes.process import RunFailed
from mconv.converters.profile import Quirk


def is_in_release(quirk, release):
    return quirk.fixed_in is None or release < quirk.fixed_in


class Demonstrations:
    """The tests of one runtime's quirks."""

    def __init__(self, package, module):
        self.package = package
        self.release = tuple(int(part) for part in re.findall(r"\d+", version(package))[:3])
        self.declared = {item.name for item in vars(module).values() if isinstance(item, Quirk)}
        self.tested = set()

    def shows(self, quirk, on_every_processor=True):
        """Makes a test of a function that returns whether the fault showed. It must, until `fixed_in`."""
        self.tested.add(quirk.name)

        def decorate(demonstrate):
            @functools.wraps(demonstrate)
            def test(*arguments, **fixtures):
                is_expected = is_in_release(quirk, self.release)
                is_faulty = demonstrate(*arguments, **fixtures)
                if is_expected and not is_faulty and not on_every_processor:
                    pytest.skip(f"the kernels for this processor do not show {quirk.name}")
                if is_expected and not is_faulty:
                    pytest.fail(f"{self.package} no longer shows {quirk.name}: set fixed_in={self.release} on it")
                if is_faulty and not is_expected:
                    pytest.fail(f"{self.package} {self.release} shows {quirk.name}: correct its fixed_in")

            return test

        return decorate


def differs(got, want):
    return got.shape != np.shape(want) or not np.allclose(got, want, rtol=0, atol=1e-4)


def fails(compute, want, error):
    """Whether the result is wrong or `error` matches the refusal. Any other error is a mistake in the test."""
    try:
        return differs(compute(), want)
    except Exception as raised:
        if re.search(error, str(raised)) and (not isinstance(raised, RunFailed) or raised.is_models_fault):
            return True
        raise
