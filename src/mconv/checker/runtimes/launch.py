"""Starts the child process in another interpreter, which has numpy and ncnn but not mconv.

The folder above the package stays off the search path, as it may hold this machine's builds of those two.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("it is older than Python 3.11")
    spec = importlib.util.spec_from_file_location("mconv", Path(__file__).parents[2] / "__init__.py")
    assert spec and spec.loader
    sys.modules["mconv"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["mconv"])
    runpy.run_module("mconv.checker.runtimes", run_name="__main__")
