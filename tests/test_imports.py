"""No module imports itself by way of others, whether at its top, in a function or for annotations."""

import re
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp
import pytest

import mconv


def imports(with_annotations):
    graph = grimp.build_graph("mconv", exclude_type_checking_imports=not with_annotations, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_there_is_no_cycle():
    at_run_time, everything = imports(with_annotations=False), imports(with_annotations=True)
    # A value knows its node and a node its values, and the builder makes the ops whose expansions get it. So the
    # modules of ir/ may name these types, without importing them when they run.
    for module, imported in everything.items():
        if module.startswith("mconv.ir."):
            imported -= {"mconv.ir.builder", "mconv.ir.graph"} - at_run_time[module]
    try:
        TopologicalSorter(everything).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_package_takes_the_name_of_a_public_function():
    """Importing it would put the package in the function's place."""
    assert {path.stem for path in Path(mconv.__file__).parent.iterdir()}.isdisjoint(mconv.__all__)


@pytest.mark.parametrize("name", ["ncnn", "onnx", "openvino", "paddle", "tflite"])
def test_every_file_with_handlers_is_a_listed_family(name):
    package = import_module(f"mconv.converters.{name}.ops")
    files = Path(package.__file__).parent.glob("*.py")
    with_handlers = {path.stem for path in files if re.search("^@(reads|writes)", path.read_text(), re.MULTILINE)}
    assert with_handlers == set(package.FAMILIES)
