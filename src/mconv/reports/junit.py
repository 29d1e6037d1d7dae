"""JUnit XML, which CI servers show as a list of tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lxml import etree

from mconv.converters import overwriting
from mconv.results.checks import Check
from mconv.support import text

# A check that cannot decide fails a CI job by its exit code, so it must not show as skipped.
_ELEMENTS = {"different": "failure", "undecided": "error", "error": "error"}


@dataclass(frozen=True)
class JunitCase:
    """A test case, which passes unless `status` is "different", "undecided" or "error"."""

    name: str
    status: str
    message: str = ""
    seconds: float = 0


def write_junit(path: Path, suite: str, cases: Sequence[JunitCase]) -> None:
    counts = Counter(_ELEMENTS.get(case.status) for case in cases)
    totals = {"tests": str(len(cases)), "failures": str(counts["failure"]), "errors": str(counts["error"])}
    root = etree.Element("testsuites", totals)
    suite_element = etree.SubElement(root, "testsuite", totals, name=text.printable(suite))
    for case in cases:
        element = etree.SubElement(
            suite_element,
            "testcase",
            classname=text.printable(suite),
            name=text.printable(case.name),
            time=f"{case.seconds:.3f}",
        )
        lines = [*map(text.printable, case.message.split("\n"))]
        if case.status in _ELEMENTS:
            fault = etree.SubElement(element, _ELEMENTS[case.status], message=lines[0], type=case.status)
            fault.text = "\n".join(lines)
        elif case.message:
            etree.SubElement(element, "system-out").text = "\n".join(lines)
    overwriting.write_file(path, etree.tostring(root, xml_declaration=True, encoding="UTF-8", pretty_print=True))


def cases_of(check: Check, seconds: float) -> list[JunitCase]:
    """One test case for each output, or one for a model that gave none."""
    if not check.outputs:
        return [JunitCase("model", check.verdict, check.reason, seconds)]
    cases = []
    for output in check.outputs:
        message = str(output)
        if output.verdict == "different" and check.first_difference:
            message += f"\n{check.first_difference}"
        cases.append(JunitCase(output.name, output.verdict, message, seconds / len(check.outputs)))
    for device in check.deciding_devices:
        lines = [device.reason, *map(str, device.outputs), str(device.first_difference or "")]
        cases.append(JunitCase(f"on {device.device}", device.verdict, "\n".join(filter(None, lines))))
    return cases
