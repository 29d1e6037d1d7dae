"""Writes supported-ops.md from the tables that the converters use, and the table of ops in ir.md.

Usage: python tools/generate_tables.py
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from onnx import defs

from mconv.converters.ncnn import ops as ncnn_ops
from mconv.converters.ncnn.writer import NcnnWriter
from mconv.converters.onnx import ops as onnx_ops
from mconv.converters.openvino.importer import NEWEST_OPSET, OPS, SIZED_BY_DATA
from mconv.converters.paddle import ops as paddle_ops
from mconv.converters.tflite import ops as tflite_ops
from mconv.ir import ops
from mconv.ir.node import Node
from mconv.ir.printer import format_attribute
from mconv.ir.signature import Input
from mconv.schemas.ncnn_layers import LAYER_TYPES, NOT_BUILT

PAGE = Path(__file__).parents[1] / "docs" / "supported-ops.md"
IR_PAGE = PAGE.parent / "internals" / "ir.md"


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names, key=str.lower))


def table(heading: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def ncnn_section() -> list[str]:
    built = set(LAYER_TYPES) - set(NOT_BUILT)
    read = built & {*ncnn_ops.READERS, "Input"}
    return [
        "## ncnn layers",
        f"{len(read)} of the {len(built)} layers that ncnn builds are read:",
        listed(read),
        "All convert to every format, except that a Dequantize or Requantize of a model's int32 input is not "
        "written back to ncnn.",
        f"{' and '.join(NOT_BUILT)} are in ncnn's source but switched off in its builds, so no runtime could confirm "
        "a conversion. For other types, see [Custom layers](custom-layers.md).",
    ]


def openvino_section() -> list[str]:
    groups = defaultdict(list)
    for entry in OPS.values():
        groups[SIZED_BY_DATA if entry.is_sized_by_data else "", entry.limits].append(entry.name)
    plain = groups.pop(("", ""))
    rows = [
        (listed(names), "yes", f"no: {reason}" if reason else "yes", limits)
        for (reason, limits), names in groups.items()
    ]
    return [
        "## OpenVINO ops",
        f"mconv reads {len(OPS)} ops, in their versions up to opset{NEWEST_OPSET}. These convert to every format:",
        listed(plain),
        "These have limits:",
        table(("Op", "To ONNX and IR", "To ncnn", "Limits"), sorted(rows)),
    ]


def onnx_section() -> list[str]:
    others = defaultdict(list)
    standard = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    for name in onnx_ops.READERS.keys() - standard:
        domain, _, op_type = name.rpartition(".")
        others[domain or "None: early exporters and onnxruntime"].append(op_type)
    gaps = defaultdict(list)
    for op, reason in NcnnWriter.unsupported_ops.items():
        if defs.has(op.op_type):
            gaps[reason].append(op.op_type)
    return [
        "## ONNX ops",
        "mconv reads these ops, and any that the standard or the model defines as a function of them:",
        listed(onnx_ops.READERS.keys() & standard),
        "It also reads these, with the limits that [Formats](formats.md#onnx) names:",
        table(("Domain", "Ops"), sorted((domain, listed(names)) for domain, names in others.items())),
        "These are refused for ncnn, unless they fold away or the table of OpenVINO's ops names an exception:",
        table(("Op", "Why"), sorted((listed(names), reason) for reason, names in gaps.items())),
    ]


def render() -> str:
    blocks = [
        "# Supported ops",
        "`make docs` generates this page from the code. `mconv inspect MODEL` tells what stands in the way of each "
        "target for a given model.",
        *ncnn_section(),
        *openvino_section(),
        *onnx_section(),
        "## TFLite ops",
        listed(tflite_ops.READERS),
        "## Paddle ops",
        listed(paddle_ops.READERS),
    ]
    wrapped = (
        block if block.startswith("|") else textwrap.fill(block, 105, break_on_hyphens=False) for block in blocks
    )
    return "\n\n".join(wrapped) + "\n"


def input_name(declared: Input) -> str:
    if declared.is_weight:
        return f"**{declared.name}**"
    if declared.is_variadic:
        return f"{declared.name}..."
    return f"{declared.name}?" if declared.is_optional else declared.name


def ir_row(op: type[Node]) -> list[str]:
    attributes = []
    for name, declared in op.signature.attributes.items():
        if declared.is_required:
            attributes.append(name)
        else:
            attributes.append(f"{name}={format_attribute(getattr(op, name))}")
    abilities = {"folds": op.evaluate is not None, "expands": op.expand is not Node.expand}
    return [
        op.op_type,
        ", ".join(map(input_name, op.signature.inputs)),
        ", ".join(attributes),
        ", ".join(name for name, has in abilities.items() if has),
        op.__doc__.splitlines()[0].replace("*", r"\*"),
    ]


def with_ir_table(page: str) -> str:
    """The text of ir.md with a current table of ops."""
    rows = table(("Op", "Inputs", "Attributes", "It", "Meaning"), map(ir_row, ops.OPS.values()))
    return re.sub(r"^\| Op \|.*\n(\|.*\n)*", lambda _: rows + "\n", page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    IR_PAGE.write_text(with_ir_table(IR_PAGE.read_text(encoding="utf-8")), encoding="utf-8")
