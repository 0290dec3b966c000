"""Write a gate's checks for CI, as JUnit XML and as Markdown."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from quantkit.analysis.records.common import Check
from quantkit.utils.text_files import write_text
from quantkit.utils.units import printable


def error_as_check(error: Exception) -> Check:
    """Return a failed check that stands for an error which stopped the gate."""
    return Check(name="the run", passed=False, found=str(error), limit="a run that can be checked")


def write_checks(
    checks: Sequence[Check],
    junit_file: Path | None,
    markdown_file: Path | None,
    warnings: Sequence[str] = (),
) -> None:
    for path, view in ((junit_file, junit), (markdown_file, markdown)):
        if path:
            write_text(path, view(checks, warnings))


def junit(checks: Sequence[Check], warnings: Sequence[str]) -> str:
    failures = sum(not check.passed for check in checks)
    counts = {"tests": str(len(checks)), "failures": str(failures)}
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", counts, name="quantkit gate")
    for check in checks:
        case = ElementTree.SubElement(
            suite, "testcase", classname="quantkit", name=printable(check.name)
        )
        text = printable(f"{check.found}; the limit is {check.limit}")
        if check.passed:
            ElementTree.SubElement(case, "system-out").text = text
        else:
            ElementTree.SubElement(case, "failure", message=text)
    if warnings:
        ElementTree.SubElement(suite, "system-err").text = "\n".join(map(printable, warnings))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode") + "\n"


def markdown(checks: Sequence[Check], warnings: Sequence[str]) -> str:
    passed = all(check.passed for check in checks)
    lines = [f"### quantkit gate: {'passed' if passed else 'failed'}", ""]
    lines += ["| | check | found | limit |", "|---|---|---|---|"]
    for check in checks:
        cells = " | ".join(map(markdown_text, (check.name, check.found, check.limit)))
        lines.append(f"| {'pass' if check.passed else '**FAIL**'} | {cells} |")
    lines += [f"\nWarning: {markdown_text(warning)}" for warning in warnings]
    return "\n".join(lines) + "\n"


def markdown_text(text: str) -> str:
    """Escape text, so that a name cannot become markup, a link or a mention."""
    return re.sub(
        r"[\\`*_\[\]<>|&~$@#!]|:(?! )", lambda mark: f"&#{ord(mark[0])};", printable(text)
    )
