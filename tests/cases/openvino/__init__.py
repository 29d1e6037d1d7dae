"""One or more cases for every OpenVINO op. A case that ncnn cannot hold says so, and must then be refused."""

from importlib import import_module
from pkgutil import iter_modules

from cases.openvino.table import CASES

__all__ = ["CASES"]

for family in iter_modules(__path__):
    import_module(f"{__name__}.{family.name}")
