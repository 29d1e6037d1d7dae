"""Child processes run the same mconv as their parent."""

import subprocess
from pathlib import Path

import mconv
from mconv.support.children import start_module


def test_a_child_searches_the_folder_that_holds_the_package(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with start_module("site", stdout=subprocess.PIPE) as child:
        search_path = child.stdout.read().decode()
    package = Path(mconv.__file__).parent
    assert repr(str(package.parent)) in search_path and repr(str(package)) not in search_path
